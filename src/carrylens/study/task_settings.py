"""What a user asks of a study of any task, and the pairs that its units are given. No torch."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from math import ceil
from typing import TYPE_CHECKING, Literal

import pandas as pd

from carrylens.digest import code_digest
from carrylens.errors import CarrylensError
from carrylens.methods.circuits.settings import Ablation, CircuitSearch
from carrylens.study.experiment import Work
from carrylens.study.heads import ALL, TESTED, HeadSearch, confirmed, found, groups, require_able, studied_groups
from carrylens.study.record import Record
from carrylens.study.scope import Preset, Scope, Size, check_preset
from carrylens.tasks.splitting import leading, make_up, split
from carrylens.tasks.task import Task

if TYPE_CHECKING:
    from carrylens.methods.model import Model

Split = Literal["find", "test"]
# So many pairs of one set and one group, or as many as there are.
Draw = Callable[["Model", Split, int, str], Task]
_SPLITS: tuple[Split, ...] = ("find", "test")
_FOR_ANY_TASK = ("pairs", "method", "add", "skip", "force", "seed")
_MOST_GROUPS = 12
# So many groups share a sample. Further ones add to it, since each must be able to confirm its own heads.
_SHARING = 3
_LEAST_IN_A_SET = 6


@dataclass(frozen=True)
class TaskSettings:
    """What a study of a task was asked for, and the pairs that it draws.

    `groups` is `all` alone for a task that has none. `counts` are the sizes of its two sets.
    """

    preset: Preset
    scope: Scope
    parts: tuple[str, ...]
    groups: tuple[str, ...]
    draw: Draw
    ablation: Ablation = "base"
    counts: tuple[int, ...] = ()
    make_up: tuple[str, ...] = ()

    @classmethod
    def of(cls, task: Task, preset: Preset, scope: Scope, ablation: Ablation) -> TaskSettings:
        _check(task, scope)
        CircuitSearch(ablation=ablation)
        check_preset(preset)
        parts = () if "circuit" in scope.skip else ("circuit",)
        sets = [leading(task, own, len(own)) for own in split(task, (0.5, 0.5), scope.seed)]
        for group in task.groups or [ALL]:
            sizes = [_size(task, own, group) for own in sets]
            if min(sizes) < _LEAST_IN_A_SET:
                which = "The pairs" if group == ALL else f"The pairs of the group {group!r}"
                raise CarrylensError(
                    f"{which} make sets of {sizes[0]} and {sizes[1]} that share no text, and even a model that is "
                    f"always right needs {_LEAST_IN_A_SET} in each to show it. Add pairs with texts of their own: 200 "
                    "in all are a good start."
                )
        counts = tuple(_size(task, own, ALL) for own in sets)
        sentences = (*task.left_out, *make_up(task, dict(zip(("finding", "test"), sets, strict=True))))
        draw = partial(_from_a_file, task, sets)
        return cls(preset, scope, parts, tuple(task.groups or [ALL]), draw, ablation, counts, sentences)

    @property
    def seed(self) -> int:
        return self.scope.seed

    @property
    def force(self) -> bool:
        return self.scope.force

    @property
    def pairs(self) -> int:
        return self.scope.pairs or self.by_preset(48, 128, 512)

    def by_preset(self, quick: Size, standard: Size, paper: Size) -> Size:
        return {"quick": quick, "standard": standard, "paper": paper}[self.preset]

    def with_parts(self, more: Iterable[str]) -> TaskSettings:
        return replace(self, parts=tuple({*self.parts, *more}))

    def sample(self, work: Work, split: Split, count: int, among: Sequence[str] | None = None) -> Task:
        """Return about `count` pairs, as many from each group.

        By default the groups are those that are being studied.
        """
        if among is None:
            among = self.studied(work.record) if "task_behaviour" in work.tables else self.groups
        each = ceil(count / min(len(self.groups), _SHARING))
        first, *others = (self.draw(work.model, split, each, group) for group in among)
        for other in others:
            first = first.joined(other)
        return first

    def studied(self, record: Record) -> list[str]:
        return studied_groups(record) or (groups(record) if self.force else [])


def _size(task: Task, indices: Sequence[int], group: str) -> int:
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


def _from_a_file(task: Task, sets: Sequence[list[int]], _: Model, split: Split, count: int, group: str) -> Task:
    own = [at for at in sets[_SPLITS.index(split)] if group in (ALL, task.pairs[at].group)]
    chosen = task.select(leading(task, own, count))
    return replace(chosen, pairs=[replace(pair, group=group) for pair in chosen.pairs])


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


def _patch_on_test_pairs(study: TaskSettings, work: Work, count: int, sets: Sequence[Sequence[str]]) -> pd.DataFrame:
    return work.model.tasks.patch(study.sample(work, "test", count), sets)


TASK_SEARCH = HeadSearch(
    prefix="task",
    tables=TESTED,
    is_able=studied_groups,
    require_able=require_able,
    nominated=found,
    confirmed=confirmed,
    patch=_patch_on_test_pairs,
)
