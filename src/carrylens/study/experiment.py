"""An experiment, its units of work, and the files in which a user's experiments come. No torch."""

from __future__ import annotations

import os
import runpy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import pandas as pd

from carrylens.errors import CarrylensError
from carrylens.progress import Advance, ignore
from carrylens.storage import check_name
from carrylens.study.claims import Claim, NoEvidence
from carrylens.study.record import Record

if TYPE_CHECKING:
    from carrylens.methods.model import Model
    from carrylens.report.drawing import Figure

# What an experiment's `sizes` returned, as attributes.
Sizes = SimpleNamespace
# Units are listed before the model is known, so the cost of one that patches `every_head` is for so many.
USUAL_HEADS = 500
# Among the units, the folder in which long work keeps its steps.
SCRATCH = "fits"


@dataclass(frozen=True)
class Work:
    """What a unit is given: the `model`, the `tables` that it reads, and `advance(share)` to show its progress.

    Long work keeps its steps in the folder `scratch`, if there is one. `memo` lasts from one unit to the next.
    """

    model: Model
    record: Record = field(default_factory=lambda: Record(None, {}))
    advance: Advance = ignore
    scratch: Path | None = None
    memo: dict[str, Any] = field(default_factory=dict)

    @property
    def tables(self) -> Mapping[str, pd.DataFrame]:
        return self.record.tables


@dataclass(frozen=True)
class Unit:
    """Rows for one table, which `run` measures. They are stored as one file, and never measured again.

    Units of one table need a `key` each. A unit `reads` those tables of the units listed before it, and need not wait
    for any other. By default that is all of them, or what its experiment declares. `cost` is roughly in tokens through
    the whole model.

    It is passed over unless `only_if` holds of what it reads. `longest` is its widest problem, which is checked against
    the context before any weights load.
    """

    table: str
    run: Callable[[Work], pd.DataFrame]
    _: KW_ONLY
    key: str = "all"
    label: str = ""
    reads: tuple[str, ...] | None = None
    cost: float = 1000
    only_if: Callable[[Record], object] | None = None
    longest: Any = None
    every_head: bool = False

    def __post_init__(self) -> None:
        check_name(self.table, "table")
        check_name(self.key, "unit")
        if not callable(self.run) or isinstance(self.reads, str) or not self.cost > 0:
            raise CarrylensError(
                f"A unit of {self.table} needs a function to run, a tuple of the tables that it reads, and a cost "
                "above 0. Write it as Unit('table', function, reads=('other',))."
            )

    @property
    def name(self) -> str:
        return f"{self.table}/{self.key}"

    def again(
        self,
        view: Callable[[Record], Record],
        name: str = "",
        model: Callable[[Model], Model] | None = None,
        **columns: Any,
    ) -> Unit:
        """Return the same work with one thing changed, such as a seed, a prompt or an operator.

        It reads that `view` of the run, and may be given another `model`. Its key gains the `name`, and its rows the
        `columns` that tell them from the original's.
        """

        def run(work: Work) -> pd.DataFrame:
            changed = replace(work, model=model(work.model) if model else work.model, record=view(work.record))
            return self.run(changed).assign(**columns)

        key = f"{name}-{self.key}" if name else self.key
        label = ", ".join([str(self), *(f"with {value}" for value in columns.values())])
        return replace(self, run=run, key=key, label=label, only_if=lambda record: self.is_wanted(view(record)))

    def is_wanted(self, record: Record) -> bool:
        return self.only_if is None or bool(self.only_if(record))

    def matches(self, patterns: Iterable[str]) -> bool:
        return any(fnmatchcase(self.name, pattern) for pattern in patterns)

    def __str__(self) -> str:
        return self.label or f"Measuring {self.table}"


def _nothing(*_: object) -> dict[Any, Any]:
    return {}


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """One question, from its samples to its verdicts.

    `sizes(study)` gives the settings that its measurements depend on, by name. `units(sizes, study)` lists the work.
    `figures`, `findings` and the checks of its `claims` are each given the finished run.

    It may declare the `tables` that it writes, and those that it `needs` from experiments before it. Each unit then
    reads those that it needs, and its own earlier ones, and it has findings and figures only once it has rows.
    Unless the study is forced, it runs `only_if` that holds of those tables. One that `is_core` is run again on
    differences, and under other seeds and prompts.

    One with `parts`, names and what they add, runs only if one of them is chosen. In a tuning, it measures the model
    before and after, and with `every_checkpoint` also between. `summary` adds to the run's JSON, where the last
    `answer` and `proviso` open the page, and `files` to its folder. Its section is headed by its `question`, or else
    its `title`.
    """

    name: str
    title: str
    question: str = ""
    tables: tuple[str, ...] = ()
    needs: tuple[str, ...] = ()
    only_if: Callable[[Record], object] | None = None
    is_core: bool = False
    sizes: Callable[[Any], Mapping[str, Any]] = _nothing
    units: Callable[[Sizes, Any], Iterable[Unit]] = _nothing
    figures: Callable[[Record], Iterable[Figure]] = _nothing
    findings: Callable[[Record], Iterable[str]] = _nothing
    claims: Sequence[Claim] = ()
    parts: Mapping[str, str] = field(default_factory=dict)
    every_checkpoint: bool = False
    summary: Callable[[Record], Mapping[str, Any]] = _nothing
    files: Callable[[Record], Mapping[str, str | bytes]] = _nothing

    def __post_init__(self) -> None:
        check_name(self.name, "experiment")
        for name in ("sizes", "units", "figures", "findings"):
            if not callable(getattr(self, name)):
                raise CarrylensError(f"The {name} of the experiment {self.name} must be a function. See the manual.")

    def sized(self, study: Any) -> Mapping[str, Any]:
        """Return its sizes. A folder keeps those that it has `begun` with, even if the preset has changed since."""
        sizes = self.sizes(study)
        begun = getattr(study, "begun", {}).get(self.name, {})
        return {name: begun.get(name, size) for name, size in sizes.items()} if begun else sizes

    def listed(self, sizes: Sizes, study: Any) -> Iterator[Unit]:
        """Yield its units, each with all that it reads, and with the experiment's own condition."""
        given: Any = self.units(sizes, study)
        tables: list[str] = []
        for unit in [given] if isinstance(given, Unit) else given or ():
            if not isinstance(unit, Unit):
                raise CarrylensError(
                    f"The units of {self.name} must each be a carrylens.Unit. Yield Unit('table', function)."
                )
            tables.append(unit.table)
            reads = unit.reads
            if self.tables or reads is not None:
                earlier = tables[: tables.index(unit.table)] if self.tables else []
                reads = tuple(dict.fromkeys([*self.needs, *earlier, *(reads or ())]))
            is_gated = self.only_if is not None and not study.force
            yield replace(unit, reads=reads, only_if=partial(self._wants, unit) if is_gated else unit.only_if)

    def _wants(self, unit: Unit, record: Record) -> bool:
        return self._applies(record) and unit.is_wanted(record)

    def _applies(self, record: Record) -> bool:
        return self.only_if is None or bool(self.only_if(record))

    def _has_rows(self, record: Record) -> bool:
        return not self.tables or any(not record.rows(table).empty for table in self.tables)

    def said(self, record: Record) -> list[str]:
        """Return its findings. It has none on a model that it was only forced to measure."""
        is_due = self._has_rows(record) and self._applies(record)
        return _collected(self.findings, record) if is_due else []

    def drawn(self, record: Record) -> list[Figure]:
        return _collected(self.figures, record) if self._has_rows(record) else []

    def is_among(self, parts: Iterable[str]) -> bool:
        return not self.parts or not self.parts.keys().isdisjoint(parts)


def usable(experiments: Iterable[Experiment], written: Iterable[str] = ()) -> list[Experiment]:
    """Return the experiments, without those that need a table which no earlier one writes, and which is not `written`
    already.
    """
    tables = set(written)
    kept = []
    for experiment in experiments:
        if tables.issuperset(experiment.needs):
            tables.update(experiment.tables)
            kept.append(experiment)
    return kept


def _collected(source: Callable[[Record], Any], record: Record) -> list[Any]:
    """Return what a function yields, up to the first thing for which the run has no evidence."""
    found: list[Any] = []
    with suppress(NoEvidence):
        given = source(record) or ()
        found.extend(given if isinstance(given, Iterable) and not isinstance(given, str) else [given])
    return found


ExperimentLike = Experiment | str | os.PathLike[str]


def as_experiments(given: ExperimentLike | Iterable[ExperimentLike]) -> list[Experiment]:
    found: list[Experiment] = []
    for each in given if isinstance(given, Iterable) and not isinstance(given, str) else [given]:
        if not isinstance(each, Experiment | str | os.PathLike):
            raise CarrylensError(f"{each!r} is no experiment. Give a carrylens.Experiment, or a file that makes one.")
        found += [each] if isinstance(each, Experiment) else _in_file(Path(each))
    return found


def _in_file(path: Path) -> list[Experiment]:
    if not path.is_file():
        raise CarrylensError(f"Cannot read {path}: there is no such file. Give the Python file of an experiment.")
    try:
        # Its module is not importable afterwards, so Ray sends the functions themselves to its workers.
        names = runpy.run_path(str(path), run_name="carrylens_experiment")
    except SyntaxError as error:
        raise CarrylensError(f"{path} is not valid Python: {error}. Mend it, and run the command again.") from error
    found = {id(value): value for value in names.values() if isinstance(value, Experiment)}
    if not found:
        raise CarrylensError(f"{path} makes no experiment. End it with EXPERIMENT = carrylens.Experiment(...).")
    return list(found.values())
