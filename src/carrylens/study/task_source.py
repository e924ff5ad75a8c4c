"""A user's pairs as the source of a run, and the reading of what its search found. No torch."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from math import ceil
from typing import TYPE_CHECKING, Any, ClassVar, Self, cast

from pandas import DataFrame

from carrylens.engine.settings import DEFAULT_MODEL
from carrylens.errors import CarrylensError, DoesNotApply, NoEvidence
from carrylens.identity import code_digest
from carrylens.methods.circuits.settings import Ablation, CircuitSearch
from carrylens.methods.opening import Opening
from carrylens.methods.patching.pairs import pair_in_words
from carrylens.progress import say
from carrylens.study.heads import ALL, Heads
from carrylens.study.intervals import Estimate
from carrylens.study.manifest import TASK
from carrylens.study.source import Scope, Source, check_preset
from carrylens.tasks.task import Task, leading, make_up, split

if TYPE_CHECKING:
    from carrylens.methods.patching.tokens import TokenizedTask

_FOR_ANY_TASK = ("pairs", "method", "add", "skip", "force", "seed")
_MOST_GROUPS = 12
# So many groups share a sample. Further ones add to it, since each must be able to confirm its own heads.
_SHARING = 3
_LEAST_IN_A_SET = 6
_SET_NAMES = {"find": "finding", "tune": "tuning", "test": "test"}
# The share of pairs in which the source must clearly raise the metric. Chance gives half.
_ABLE = 0.6


class TaskHeads(Heads):
    """The heads, MLPs and neurons of a task. Each is patched at all positions, and must hold in both directions."""

    grouped_by = "group"
    main = ALL
    site = "head"
    moved = "the difference between a pair's texts"
    directions = ("denoise", "noise")
    shortlists: ClassVar = {"head": (12, 4), "mlp": (3, 2), "neuron": (5, 2)}
    least_share = 0.01
    measure = ("share of the whole change", Estimate.of_whole, ".0%")

    def can_do(self, group: Any) -> bool:
        """Say whether the model does the task in a group, or for `all`, in any that is studied."""
        return bool(self.studied) if group == ALL else group in self.able_groups

    def require_able(self) -> None:
        self.run.some("behaviour")
        if not self.is_able:
            raise DoesNotApply("The model does not do this task reliably, so nothing is judged.")

    def size(self, rows: DataFrame) -> str:
        return Estimate.of_whole(rows).percent()

    @cached_property
    def able_groups(self) -> list[str]:
        every = self._scored
        return [group for group in every if self._is_done(self.run.rows("behaviour", group=group), len(every))]

    @cached_property
    def studied(self) -> list[str]:
        """Return the groups that `all` stands for: each if the model does the task as a whole, else those it does."""
        return self._scored if self._is_done(self.run.rows("behaviour")) else self.able_groups

    @property
    def groups(self) -> list[Any]:
        return list(dict.fromkeys([ALL, *self._scored]))

    @staticmethod
    def skills(rows: DataFrame, comparisons: int = 1) -> dict[str, Estimate]:
        """Return how often the model passes each test of doing the task."""
        tests = {"the source raises the metric": rows["in_source"] > rows["in_base"]}
        if rows["metric"].iloc[0] == "logit-difference":
            tests["the target beats the foil"] = rows["in_source"] > 0
        return {what: Estimate.proportion(passed, comparisons) for what, passed in tests.items()}

    def _is_done(self, rows: DataFrame, comparisons: int = 1) -> bool:
        if rows.empty:
            return False
        rises, *wins = self.skills(rows, comparisons).values()
        return rises.low > _ABLE and all(share.low > 0.5 for share in wins)

    @property
    def _scored(self) -> list[str]:
        return sorted(set(self.run.rows("behaviour").get("group", ())))


@dataclass(frozen=True, kw_only=True)
class TaskSource(Source):
    """A `task`, split into `sets` that share no text. Each set has the indices of its pairs."""

    PRESETS: ClassVar = {
        "pairs": ("pairs", 48, 128, 512),
        "method": ("method", "screen", "screen", "exact"),
        "candidates": ("", 24, 32, 32),
        "mask_steps": ("", 0, 80, 200),
    }

    task: Task
    sets: Mapping[str, list[int]]

    @classmethod
    def of(cls, task: Task, name: str, shares: Mapping[str, float], digest: str = "", **settings: Any) -> TaskSource:
        """Split a task into sets with these `shares` of its pairs. Its digest gains that of what else was asked."""
        seed = settings.get("scope", Scope()).seed
        dealt = dict(zip(shares, split(task, list(shares.values()), seed), strict=True))
        sets = {own: leading(task, indices, len(indices)) for own, indices in dealt.items()}
        about = {
            "name": name,
            "digest": f"{task_digest(task)} {digest}".strip(),
            "counts": [distinct_pairs(task, indices, ALL) for indices in sets.values()],
            "make_up": [*task.left_out, *make_up(task, {_SET_NAMES[own]: indices for own, indices in sets.items()})],
        }
        return cls(task=task, sets=sets, about=about, **settings)

    @classmethod
    def for_a_study(cls, task: Task, name: str, preset: str, scope: Scope, ablation: Ablation) -> TaskSource:
        _check(task, scope)
        check_preset(preset)
        study = cls.of(
            task,
            name,
            {"find": 0.5, "test": 0.5},
            kind_name=TASK,
            preset=preset,
            scope=scope,
            parts=() if "circuit" in scope.skip else ("circuit",),
            fixed={"left_out": ablation},
            search=CircuitSearch(ablation=ablation, candidates=24, largest_share=0.05, shares=(0.001,)),
        )
        for group in task.groups or [ALL]:
            sizes = [distinct_pairs(task, own, group) for own in study.sets.values()]
            if min(sizes) < _LEAST_IN_A_SET:
                which = "The pairs" if group == ALL else f"The pairs of the group {group!r}"
                raise CarrylensError(
                    f"{which} make sets of {sizes[0]} and {sizes[1]} that share no text, and even a model that is "
                    f"always right needs {_LEAST_IN_A_SET} in each to show it. Add pairs with texts of their own: 200 "
                    "in all are a good start."
                )
        return study

    @classmethod
    def for_a_circuit(cls, task: Task, name: str, digest: str, **settings: Any) -> TaskSource:
        """Return the source of one circuit. A single pair serves both to find it and to run it."""
        if distinct_pairs(task, range(len(task)), ALL) > 1:
            return cls.of(task, name, {"find": 0.5, "test": 0.5}, digest, **settings)
        alone = cls.of(task, name, {"find": 1}, digest, **settings)
        about = {**alone.about, "make_up": list(task.left_out), "counts": [1, 1]}
        return replace(alone, sets=dict.fromkeys(("find", "test"), alone.sets["find"]), about=about)

    def draw(self, split: str, count: int, groups: Sequence[Any] = ()) -> Task:
        """Return about `count` pairs, as many from each group. The usual groups are those that are being studied."""
        every = self.sizes["groups"]
        heads = cast(TaskHeads, self._work.record.heads)
        is_scored = self.kind.table("behaviour") in set(self._work.tables)
        studied = (heads.studied if is_scored else every) or (every if self.force else [])
        if not (chosen := [group for group in groups or every if group in studied]):
            raise NoEvidence("The model does not do the task in these pairs.")
        each = ceil(count / min(len(every), _SHARING))
        indices: list[int] = []
        for group in chosen:
            own = [at for at in self.sets[split] if group in (ALL, self.task.pairs[at].group)]
            indices += leading(self.task, own, each)
        task = self.task.select(indices)
        is_grouped = self.kind_name == TASK
        return (
            replace(task, pairs=[replace(pair, group=pair.group or ALL) for pair in task.pairs]) if is_grouped else task
        )

    def opened(self, opening: Opening, quiet: bool) -> tuple[Self, Opening]:
        opening, tokens = as_written(self.task, opening, self.about["make_up"], quiet)
        return replace(self, about={**self.about, "metric_scores": tokens.scores_digest(opening.found[0])}), opening

    def _derived(self, sizes: dict[str, Any]) -> dict[str, Any]:
        groups = self.task.groups if self.kind_name == TASK else []
        return sizes | {"groups": groups or [ALL], "circuit_pairs": ceil(sizes["pairs"] * 2 / 3)}


def as_written(task: Task, opening: Opening, make_up: Sequence[str], quiet: bool) -> tuple[Opening, TokenizedTask]:
    """Tokenize every pair before any weights load, so that a fault is reported with its row, and show the first."""
    from carrylens.methods.patching.tokens import TokenizedTask

    opening = replace(opening, prompting=None, model=DEFAULT_MODEL if opening.model is None else opening.model)
    tokens = TokenizedTask.of(replace(task, left_out=()), opening.found[0])
    say("\n".join([*pair_in_words(tokens.first_pair), *make_up]), quiet)
    return opening, tokens


def distinct_pairs(task: Task, indices: Iterable[int], group: str = ALL) -> int:
    pairs = [task.pairs[at] for at in indices]
    return len({(pair.base, pair.source) for pair in pairs if group in (ALL, pair.group)})


def _check(task: Task, scope: Scope) -> None:
    usual = asdict(Scope())
    of_sums = [name for name, value in asdict(scope).items() if value != usual[name] and name not in _FOR_ANY_TASK]
    of_sums += [part for part in (*scope.add, *scope.skip) if part != "circuit"]
    if of_sums:
        raise CarrylensError(f"The setting or part {of_sums[0]} is for the carry's study. With a task, leave it out.")
    if task.metric == "kl":
        raise CarrylensError(
            "A divergence cannot tell whether the model does the task. Give answers, or a metric of your own that is "
            "higher after the source."
        )
    if len(task.groups) > _MOST_GROUPS:
        raise CarrylensError(
            f"--by gives {len(task.groups)} groups, and each is searched by itself. Choose a column with at most "
            f"{_MOST_GROUPS} values."
        )


def task_digest(task: Task) -> str:
    """Return a digest of all that a result can depend on. The order of the pairs is no part of it."""
    rows = list(map(repr, task.pairs))
    if callable(task.metric):
        rows = [f"{pair} {known}" for pair, known in zip(rows, task.columns.to_dict("records"), strict=True)]
    if task.hold_out:
        held = map(sorted, task.values_of(task.hold_out))
        rows = [f"{row} {values}" for row, values in zip(rows, held, strict=True)]
    metric = code_digest(task.metric) if callable(task.metric) else task.metric
    return hashlib.sha256(repr((sorted(set(rows)), metric, task.bos)).encode()).hexdigest()[:16]
