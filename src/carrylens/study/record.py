"""The tables of a run, from which all findings, verdicts and charts are made, and the kinds of run that there are."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from pandas import DataFrame

from carrylens.errors import NoEvidence, NotMeasured
from carrylens.study.manifest import CIRCUIT, STUDY, TASK, TUNING, VARIABLE, Manifest

if TYPE_CHECKING:
    from carrylens.report.drawing import Figure
    from carrylens.study.experiment import Experiment
    from carrylens.study.heads import Heads

# Before the name of a table, for the rows of another seed or prompt.
VARIED = "varied_"
# Each is imported only when it is needed, so that a task is studied without any of addition's code.
_KINDS = {
    STUDY: "carrylens.addition.lists:CARRY",
    TUNING: "carrylens.addition.lists:TRAINING",
    TASK: "carrylens.experiments.lists:TASK",
    CIRCUIT: "carrylens.experiments.lists:CIRCUIT",
    VARIABLE: "carrylens.experiments.lists:VARIABLE",
}


@dataclass(frozen=True, kw_only=True)
class RunKind:
    """One kind of run: its experiments in the `sections` of its page, and what that page says around them.

    `heads` reads its search for heads. The tables of shared experiments may be `stored_as` other names. The units that
    a reader needs `first` are named by patterns, in stages. `heading` has places for the `model` and the `task`. The
    page opens with the first two figures of `opening` that it has, and with the `doubt` unless a finding has one. It
    explains these `words` beside the usual ones. `joint_figures` draws several runs, with their labels, in the same
    charts. `label` tells runs of one model apart, and `details` describes what only this kind of run has. `reworded`
    fits a sentence or a caption to the run's model.
    """

    sections: Sequence[Sequence[Experiment]]
    heads: type[Heads]
    heading: str
    opening: tuple[str, ...]
    doubt: str
    words: Mapping[str, str] = field(default_factory=dict)
    stored_as: Mapping[str, str] = field(default_factory=dict)
    first: Sequence[Sequence[str]] = ()
    joint_figures: Callable[[Sequence[Record], Sequence[str]], Iterable[Figure]] = lambda records, labels: ()
    label: Callable[[Manifest], str] = lambda manifest: manifest.label
    details: Callable[[Manifest], dict[str, str]] = lambda manifest: {}
    reworded: Callable[[Manifest, str], str] = lambda manifest, text: text

    @property
    def experiments(self) -> list[Experiment]:
        return [each for section in self.sections for each in section]

    def table(self, name: str) -> str:
        """Return the name under which this kind of run stores a table."""
        return self.stored_as.get(name, name)


def kind_named(name: str) -> RunKind:
    return resolve_name(_KINDS[name])


@dataclass(frozen=True)
class Record:
    """The `tables` of a run, or a view of them. It is the `run` that an experiment's functions are given."""

    _manifest: Manifest | None
    tables: Mapping[str, DataFrame]
    _kind: str = STUDY
    # A view has only the rows that match these, in the tables that have such a column.
    where: Mapping[str, Any] = field(default_factory=lambda: {"op": "+"})
    # A page asks for the same rows hundreds of times.
    _memo: dict[Hashable, DataFrame] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def manifest(self) -> Manifest:
        assert self._manifest is not None, "These tables belong to no run."
        return self._manifest

    @property
    def kind(self) -> RunKind:
        return kind_named(self._manifest.kind if self._manifest else self._kind)

    @cached_property
    def heads(self) -> Heads:
        return self.kind.heads(self)

    def rows(self, table: str, **wanted: Any) -> DataFrame:
        """Return the rows whose columns equal `wanted`. There are none if the run lacks the table or a column."""
        if (key := (table, *wanted.items())) not in self._memo:
            rows = self.tables.get(self.kind.table(table), DataFrame())
            conditions = {column: value for column, value in self.where.items() if column in rows} | wanted
            for column, value in conditions.items():
                rows = rows[rows[column] == value] if column in rows else rows[:0]
            self._memo[key] = rows
        return self._memo[key].copy(deep=False)

    def some(self, table: str, flags: str = "", **wanted: Any) -> DataFrame:
        """Return those rows, or raise `NoEvidence` with the reason why there are none. `flags` would measure them."""
        if not (rows := self.rows(table, **wanted)).empty:
            return rows
        table = self.kind.table(table)
        for unit, reason in self._manifest.passed_over.items() if self._manifest else ():
            if unit.startswith(f"{table}/"):
                raise NoEvidence(reason)
        which = "".join(f" for {column} {value}" for column, value in wanted.items())
        fix = f" To measure that, give {flags}." if flags else " If an earlier release made it, run its command again."
        raise NotMeasured(f"This run has no rows of the table {table}{which}.{fix}")

    def of(self, **where: Any) -> Record:
        """Return the same run seen for another operation, or at one step of its training."""
        return replace(self, where={**self.where, **where})

    def variants(self) -> dict[str, Record]:
        """Return each other seed and prompt that the run has tried, as a run of its own."""
        return {name: self.variant(name) for name in dict.fromkeys(self.rows(VARIED + "behaviour").get("variant", ()))}

    def variant(self, name: str) -> Record:
        """Return the tables of one other seed or prompt, under their plain names."""
        varied = [table for table in self.tables if table.startswith(VARIED)]
        return replace(self, tables={table.removeprefix(VARIED): self.rows(table, variant=name) for table in varied})
