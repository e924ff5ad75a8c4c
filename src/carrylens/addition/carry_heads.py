"""What a run on sums has found so far: whether the model can add, and its heads before and after a training."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any, ClassVar

import pandas as pd
from pandas import DataFrame

from carrylens.addition.training.settings import Recipe, stored_recipe
from carrylens.errors import DoesNotApply, NoEvidence
from carrylens.sites import Component
from carrylens.study.claims import Check
from carrylens.study.heads import Heads
from carrylens.study.intervals import Estimate
from carrylens.study.record import Record

# How many of a depth's best heads are edited.
TOP = 2
# Target heads are looked for at this depth and beyond, as in the paper.
TARGET_DEPTH = 3


class CarryHeads(Heads):
    """The heads of the carry, by depth. A head's value is patched at the changed digit, as in the paper."""

    grouped_by = "depth"
    main = 1
    site = "value"
    moved = "the carry"
    shortlists: ClassVar = {"value": (3, 0)}
    least_effect = 0.005
    measure = ("effect", Estimate.change, "points")

    @property
    def skill(self) -> Estimate:
        """Return the accuracy of first digits at depth 1, over as many CC as OC problems."""
        return Estimate.proportion(self.run.some("behaviour", depth=1)["first_digit"])

    def can_do(self, group: Any) -> bool:
        """Say whether the model carries. One that ignores the carry gets at most half of the first digits right."""
        return len(self.run.rows("behaviour", depth=1)) > 0 and self.skill.low > 0.5

    def require_able(self) -> None:
        if self.skill.low <= 0.5:
            raise DoesNotApply(
                f"The model does not {'borrow' if self.run.where['op'] == '-' else 'carry'} reliably even at depth 1."
            )

    def size(self, rows: DataFrame) -> str:
        return Estimate.change(rows["effect"]).points()

    def effect(self, head: str = "", depth: int = 1) -> Estimate:
        """Return a head's effect on test pairs. By default it is that of the best head on the finding pairs."""
        if (rows := self.tested(head or self.shortlist(depth)[0], depth)).empty:
            raise NoEvidence(f"This run has no test of {head} at depth {depth}.")
        return Estimate.change(rows["effect"])

    def best(self, depth: int | None = None) -> list[str]:
        """Return the two best heads of a depth, or of every depth, whether or not they are reliable."""
        found = {head for own in ([depth] if depth else self.groups) for head in self.shortlist(own)[:TOP]}
        return self.shortlist(depth)[:TOP] if depth else sorted(found, key=Component.parse)

    def to_edit(self, depth: int = 1, force: bool = False) -> list[str]:
        """Return the depth's best reliable heads, or else those of the nearest shallower depth, as in the repair.

        With `force`, a model that has none gets its best heads. Otherwise that raises `NoEvidence`.
        """
        serving = [heads for own in self.groups if own <= depth and (heads := self.reliable(own))]
        if not (serving or (force and self.best(depth))):
            raise NoEvidence("No head held up on fresh pairs, so none was edited.")
        return serving[-1][:TOP] if serving else self.best(depth)

    def require_reliable(self, edited: Iterable[str], what: str) -> None:
        """Raise `NoEvidence` if a stored measurement edited a head that today's rule finds unreliable."""
        reliable = {head for depth in self.groups for head in self.reliable(depth)}
        if doubtful := sorted(set(" ".join(edited).split()) - reliable):
            raise NoEvidence(f"This run's {what} edited {doubtful[0]}, which is not reliable. Run its command again.")

    def staircase(self, times_chance: float = 2) -> Check:
        """Return the check that the lead head looks at the next column while the answer is written."""
        rows = self.run.some("staircase", head=self.lead(), offset=1)
        chance = 1 / rows["width"].mean()
        what = f"Share of {self.lead()}'s attention to digits that is on the next column (chance is {chance:.0%})"
        return Check(what, Estimate.share(rows["share"]), times_chance * chance, is_share=True, no_effect=chance)

    def ablations(self, table: str) -> list[dict[str, Any]]:
        """Return the figures of a table of ablations for a run's JSON. Random draws of one problem count once."""
        keys = ["depth", "method", "kind"]
        scores = ["first_digit", "whole_answer", "flipped"]
        if (rows := self.run.rows(table)).empty:
            return []
        problems = rows.groupby([*keys, "x", "y"], sort=False)[scores].mean()
        return [
            {"depth": int(depth), "method": method, "kind": kind, "n": len(own), **own.mean().to_dict()}
            | {"first_digit_interval": list(Estimate.proportion(own["first_digit"])[1:3])}
            for (depth, method, kind), own in problems.groupby(keys, sort=False)
        ]


class TrainedHeads(CarryHeads):
    """The heads of a tuned model, with the paper's Target and Detection heads. `before` has the untuned model's."""

    tables = (*CarryHeads.tables, "circuit", "following_confirmation", "target_confirmation", "circuit_ablation")
    # A Target head gives a column this much more of its attention to digits when that column decides.
    FOLLOWS = 0.2
    # Cutting the Detection heads takes at least this share of the Target heads' attention off the deciding column.
    DISRUPTS = 0.1
    DESIGNS = ("one head finds the deciding column", "different heads for different depths", "unclear")

    def __init__(self, run: Record) -> None:
        super().__init__(run.of(step=run.manifest.steps) if run._manifest and "step" not in run.where else run)

    @cached_property
    def before(self) -> TrainedHeads:
        return TrainedHeads(self.run.of(step=0))

    @cached_property
    def recipe(self) -> Recipe:
        return stored_recipe(self.run.manifest)

    def both_stages(self, table: str) -> DataFrame:
        """Return a table's rows with the column `model`, which is `untuned` or `tuned`."""
        return pd.concat(
            [self.before.run.some(table).assign(model="untuned"), self.run.some(table).assign(model="tuned")]
        )

    def candidates(self, role: str) -> list[str]:
        """Return the best heads of the finding set for the role `target` or `detection`, not yet confirmed."""
        return list(self.run.rows("circuit", role=role).get("head", ()))

    def following(self, head: str) -> Estimate:
        """Return how well the head follows the deciding column on test problems, widened for three candidates."""
        return Estimate.change(self.run.some("following_confirmation", head=head).eval("deciding - elsewhere"), 3)

    def deep_patches(self, head: str) -> DataFrame:
        """Return the test pairs of deep chains on which the head was patched."""
        _, layer, index = Component.parse(head)
        return self.run.rows("target_confirmation", layer=layer, head=index)

    @cached_property
    def targets(self) -> list[str]:
        """Return the candidates that, on test problems, both move deep carries and follow the deciding column."""
        moving = [head for head in self.candidates("target") if self.is_able and self.holds_up(self.deep_patches(head))]
        return [head for head in moving if self.following(head).low > self.FOLLOWS]

    @cached_property
    def disruption(self) -> Estimate | None:
        """Return the share of the Target heads' weight on the deciding column that cutting the others takes away."""
        with suppress(NoEvidence):
            self.run.some("circuit", role="detection")
            rows = self.run.some("circuit_ablation").query(f"depth >= {TARGET_DEPTH}")
            weight = {method: own["target_attention"].to_numpy() for method, own in rows.groupby("method")}
            return Estimate.ratio(weight["random"] - weight["detection"], weight["baseline"])
        return None

    @property
    def detectors(self) -> list[str]:
        """Return the Detection heads. They are confirmed together, and only if there are Target heads to watch."""
        are_confirmed = self.targets and self.disruption and self.disruption.low > self.DISRUPTS
        return self.candidates("detection") if are_confirmed else []

    @property
    def roles(self) -> dict[str, str]:
        """Return what the candidates may be called. Only a confirmed head is a Target or a Detection head.

        Candidates that do not even move deep carries reliably are noise, and have no role to be shown in.
        """
        if not self.targets:
            moving = [self.holds_up(self.deep_patches(head)) for head in self.candidates("target")]
            return {"target": "deep-chain"} if self.is_able and moving and all(moving) else {}
        if not self.candidates("detection"):
            return {"target": "Target"}
        return {"target": "Target", "detection": "Detection" if self.detectors else "unconfirmed pairing"}

    def by_depth(self, deepest: int) -> dict[int, str]:
        """Return the leading reliable head of each depth that has one, up to the `deepest`."""
        return {depth: heads[0] for depth in self.groups if depth <= deepest and (heads := self.reliable(depth))}

    def require_targets(self) -> None:
        """Raise `DoesNotApply` unless the tuned model carries, and has a Target head."""
        self.require_able()
        if not self.targets:
            raise DoesNotApply("No Target head was found.")
