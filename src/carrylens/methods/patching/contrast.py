"""A batch of pairs, recorded once, on which any number of patches can then be tried.

The source's activations are lined up with the base's positions as they are read.
"""

from bisect import bisect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Annotated

import torch
from torch import Tensor

from carrylens.batching import grouped
from carrylens.engine.core import Engine, Run, Tokens
from carrylens.engine.edits import Edit, Patch
from carrylens.engine.linear import only_logits_of
from carrylens.methods.patching.metrics import Answers, Metric, Output, logit_difference
from carrylens.methods.patching.pairs import Group, Row, Where
from carrylens.sites import MIXED, Component

BEFORE_THE_SOFTMAX = ("query", "key")
# For a site and a layer, how far each copy of each row moves each head towards the source.
Weights = Mapping[tuple[str, int], Annotated[Tensor, "rows copies width"]]
# The edits that hold in every pass: for texts, the numbers of their pairs, and so many further tokens.
StandingEdits = Callable[[Sequence[Tokens], Sequence[int], int], Sequence[Edit]]


@dataclass(frozen=True)
class Setup:
    """How patches are measured, where they are made, and what is held at the base's activations meanwhile.

    The first metric ranks them. A component that has one of the `bases` is patched only in those directions.
    """

    metrics: tuple[Metric, ...]
    where: Where = "all"
    frozen: Group = ()
    standing: StandingEdits | None = None
    bases: Mapping[Component, Annotated[Tensor, "1 size rank"]] = field(default_factory=dict)


@dataclass(frozen=True)
class Contrast:
    """Rows that agree in the lengths of their texts, in their `start`, and in the first patched `position`."""

    engine: Engine
    setup: Setup
    rows: list[Row]
    position: int
    base: Run
    source: Run

    @property
    def indices(self) -> Annotated[Tensor, "rows"]:
        """Return the indices of the rows' pairs."""
        return torch.tensor([row.index for row in self.rows])

    @property
    def suffix(self) -> int:
        """Return how many tokens a patch can change."""
        return self.base.cache.length - self.position

    @property
    def needs_unpatched_copy(self) -> bool:
        """Return where a batch's shape moves the logits, a patch is compared with a row of its own batch.

        All copies then start at one layer, which an edited residual needs too: it must not be edited twice.
        """
        return self.engine.anatomy.rounds or any(edit.site == "residual" for edit in self.base.standing)

    @cached_property
    def answers(self) -> Answers:
        user_s_source = self.base if self.rows[0].pair.is_turned else self.source
        return Answers.of(self.rows, user_s_source.logits[:, 0])

    @cached_property
    def turned(self) -> "Contrast":
        """Return the contrast with the source's pass as the one that is patched, at all positions."""
        rows = [replace(row, pair=row.pair.turned) for row in self.rows]
        return replace(self, rows=rows, base=self.source, source=self.base)

    def own(self, activation: tuple[str, int]) -> Annotated[Tensor, "rows suffix heads size"]:
        """Return the base's activations, from `position` on."""
        return self.base.kept[activation][:, self.position - self.base.start :]

    def given(self, activation: tuple[str, int]) -> Annotated[Tensor, "rows suffix heads size"]:
        """Return the source's activations, lined up with the base's.

        A token without a counterpart has the base's, if they were kept.
        """
        kept = self.source.kept[activation]
        if (counterparts := self._counterparts) is None:
            return kept[:, self.position - self.source.start :]
        counterparts = counterparts.to(kept.device)
        lined = kept[torch.arange(len(kept), device=kept.device)[:, None], counterparts.clamp_min(0)]
        if activation not in self.base.kept:
            return lined
        return lined.where(counterparts[..., None, None] >= 0, self.own(activation))

    @cached_property
    def _counterparts(self) -> Annotated[Tensor, "rows suffix"] | None:
        """Return places in the source's run, or -1. None if each token's counterpart has its own position."""
        lined = [row.counterparts[self.position :] for row in self.rows]
        if set(lined) == {tuple(range(self.position, self.source.cache.length))}:
            return None
        return torch.tensor([[-1 if its is None else its - self.source.start for its in own] for own in lined])

    @cached_property
    def mask(self) -> Annotated[Tensor, "rows patched_tokens"]:
        """Return 1 where a row is patched, from `position` up to the last such token of any row."""
        wanted = [set(row.positions(self.setup.where)) for row in self.rows]
        span = range(self.position, max(set().union(*wanted), default=self.position) + 1)
        return torch.tensor([[float(at in each) for at in span] for each in wanted])

    def select(self, rows: list[int]) -> "Contrast":
        if len(rows) == len(self.rows):
            return self
        chosen = [self.rows[row] for row in rows]
        return replace(self, rows=chosen, base=self.base.select(rows), source=self.source.select(rows))

    def at(self, where: Where) -> Iterator["Contrast"]:
        """Yield its rows, to be patched at those places. They must have been recorded for all positions."""
        for position, rows in grouped(self.rows, lambda row: row.first_patched(where)).items():
            yield replace(self.select(rows), setup=replace(self.setup, where=where), position=position)

    def output(self, logits: Annotated[Tensor, "rows*copies length vocabulary"]) -> Output:
        return Output(logits.unflatten(0, (len(self.rows), -1)), self.answers)

    def measure(
        self, logits: Annotated[Tensor, "rows*copies length vocabulary"]
    ) -> Annotated[Tensor, "metrics rows copies"]:
        output = self.output(logits)
        return torch.stack([metric(output) for metric in self.setup.metrics]).cpu()

    @cached_property
    def unpatched(self) -> Annotated[Tensor, "metrics rows 1"]:
        return self.measure(self.base.logits)

    @cached_property
    def ends(self) -> Annotated[Tensor, "rows base_and_source"]:
        """Return the first metric of each text."""
        return torch.cat([self.unpatched[0], self.measure(self.source.logits)[0]], 1)

    def changes(
        self, groups: Sequence[Group]
    ) -> tuple[Annotated[Tensor, "metrics rows groups"], Annotated[Tensor, "rows"]]:
        """Return what patching each group changes in each row, and the noise floor: what patching nothing changes.

        The groups come in the order of their lowest layers. A group's copy joins the pass at that layer.
        """
        lowest = [lowest_layer(group) for group in groups]
        no_op = self.needs_unpatched_copy
        copies = len(groups) + 1 if no_op else len(groups)
        all_start = no_op or self.engine.runs_whole(self.base.cache.length)
        weights = {
            (site, layer): torch.zeros(
                len(self.rows),
                copies if all_start else bisect(lowest, layer),
                self.engine.anatomy.width(site, layer),
            )
            for site, layer in {component[:2] for group in groups for component in group}
        }
        for copy, group in enumerate(groups):
            for place, members in grouped(group, lambda component: component[:2]).items():
                weights[place][:, copy, [group[at].head for at in members]] = 1
        present = dict(sorted({layer: weight.shape[1] for (_, layer), weight in weights.items()}.items()))
        counts = pairwise([0, *present.values()])
        joining = {layer: now - before for layer, (before, now) in zip(present, counts, strict=True) if now > before}
        edits = self.patches(weights) + self.freezes(weights)
        unpatched = self.unpatched
        # It spares the bookkeeping of thousands of small operations.
        with torch.inference_mode():
            patched = self.measure(self.resume(joining, edits))
        reference = patched[..., -1:] if no_op else unpatched
        return patched[..., : len(groups)] - reference, (reference - unpatched)[0, :, 0].abs()

    def resume(
        self, joining: Mapping[int, int], edits: Sequence[Patch]
    ) -> Annotated[Tensor, "rows*copies length vocabulary"]:
        with self.only_needed_logits():
            return self.engine.resume(self.base, joining, self.position, edits, self.base.logits.shape[1])

    def only_needed_logits(self) -> AbstractContextManager[None]:
        """A difference between answers of one token needs no more of the vocabulary than their own rows."""
        pairs = [row.pair for row in self.rows]
        answers = {answer for pair in pairs for answer in pair.targets + pair.foils}
        is_a_difference = self.setup.metrics == (logit_difference,) and all(
            each.targets and each.foils for each in pairs
        )
        if not is_a_difference or max(map(len, answers)) > 1 or self.engine.anatomy.is_hooked:
            return nullcontext()
        return only_logits_of(self.engine.model, sorted(token for (token,) in answers))

    def patches(self, weights: Weights, from_base: bool = False) -> list[Patch]:
        """A later layer may have weights for more copies than an earlier one.

        With `from_base`, each step is the source's activation minus the base's, wherever the pass then stands.
        """
        patches = []
        span = self.mask.shape[1]
        for place, weight in weights.items():
            activation = Component(*place).activation
            source = self.given(activation)[:, :span]
            origin = self.own(activation)[:, :span] if from_base else None
            masked = (weight[:, :, None] * self.mask[:, None, :, None]).flatten(0, 1)
            for part, basis in self.setup.bases.items():
                if part[:2] == place:
                    is_it = torch.arange(masked.shape[2]) == part.head
                    patches.append(Patch(*activation, self.position, source, masked * is_it, origin, basis=basis))
                    masked = masked * ~is_it
            patches.append(Patch(*activation, self.position, source, masked, origin))
        return patches

    def through_the_softmax(self, weights: Weights) -> list[Patch]:
        """Return, for weights on queries or keys, steps of the heads' outputs, each to what its whole patch would make
        it.

        One pass finds those outputs for all layers, since each layer hands on the base's outputs and not its own.
        """
        whole = self.patches({place: torch.ones_like(weight[:, :1]) for place, weight in weights.items()})
        everywhere = torch.ones(1, self.suffix, 1)
        layers = [layer for _, layer in weights]
        held = [Patch("head", layer, self.position, self.own(("head", layer)), everywhere) for layer in layers]
        tokens = self.base.tokens[:, self.position - self.base.start :]
        keep = [(MIXED, layer) for layer in layers]
        edits = self.base.with_standing(whole + held, self.position)
        run = self.engine.forward(tokens, self.base.cache.before(self.position), edits, keep, last_tokens=0)
        steps = []
        for (_, layer), weight in weights.items():
            patched = run.kept[MIXED, layer]
            for edit in self.standing_at("head", layer):
                patched = edit.applied(patched, self.position)
            origin = self.own(("head", layer))
            at_each_token = weight.flatten(0, 1)[:, None].expand(-1, self.suffix, -1)
            steps.append(Patch("head", layer, self.position, patched, at_each_token, origin))
        return steps

    def freezes(self, weights: Weights) -> list[Patch]:
        """Return the patches that hold the frozen components in a pass with these weights."""
        patches = []
        for frozen in self.setup.frozen:
            if any(layer <= frozen.layer for _, layer in weights):
                is_it = torch.arange(self.engine.anatomy.width(*frozen[:2])) == frozen.head
                only = is_it.float().expand(1, self.suffix, -1)
                patches.append(Patch(*frozen.activation, self.position, self.own(frozen.activation), only))
        return patches

    def standing_at(self, site: str, layer: int) -> list[Patch]:
        due = [edit for edit in self.base.standing if edit.meets(self.position, self.base.cache.length)]
        return [edit for edit in due if isinstance(edit, Patch) and (edit.site, edit.layer) == (site, layer)]


def lowest_layer(group: Group) -> int:
    return min(component.layer for component in group)
