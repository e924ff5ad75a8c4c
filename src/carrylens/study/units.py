"""The units of work into which an experiment is cut, and the agenda that says which can start. No torch."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from carrylens.batching import grouped
from carrylens.errors import CarrylensError, CarrylensWarning, NoEvidence
from carrylens.progress import Advance, Meter, ignore
from carrylens.storage import check_name
from carrylens.study.folder import RunFolder
from carrylens.study.record import Record

if TYPE_CHECKING:
    from carrylens.methods.model import Model


# Units are listed before the model is known, so the cost of one that patches `every_head` is for so many.
USUAL_HEADS = 500
# A unit that takes less than this share of the usual time has only handed on an earlier result, such as a plan.
_LEAST_OF_THE_USUAL = 0.01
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
    for any other. By default that is all of them. `cost` is roughly in tokens through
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

    def again(self, view: Callable[[Record], Record], name: str = "", prompt: str = "", **columns: Any) -> Unit:
        """Return the same work with one thing changed, such as a seed, a prompt or an operator.

        It reads that `view` of the run, and may put sums with another `prompt`. Its key gains the `name`, and its rows
        the `columns` that tell them from the original's.
        """

        def run(work: Work) -> pd.DataFrame:
            model = work.model.with_prompting(template=prompt) if prompt else work.model
            return self.run(replace(work, model=model, record=view(work.record))).assign(**columns)

        key = f"{name}-{self.key}" if name else self.key
        label = ", ".join([str(self), *(f"with {value}" for value in columns.values())])
        return replace(self, run=run, key=key, label=label, only_if=lambda record: self.is_wanted(view(record)))

    def is_wanted(self, record: Record) -> bool:
        return self.only_if is None or bool(self.only_if(record))

    def matches(self, patterns: Iterable[str]) -> bool:
        return any(fnmatchcase(self.name, pattern) for pattern in patterns)

    def __str__(self) -> str:
        return self.label or f"Measuring {self.table}"


def expected_seconds(
    left: Sequence[Unit], every: Sequence[Unit], unit_seconds: Mapping[str, float]
) -> list[float] | None:
    """Return the seconds for each unit that is `left`, at the pace of its table's units, or else of all.

    None until one is finished.
    """
    if not (timed := [unit for unit in every if unit.name in unit_seconds]):
        return None
    usual = _pace(timed, unit_seconds)
    # Units that did no work of their own would make the rest of their table seem to take no time.
    timed = [unit for unit in timed if unit_seconds[unit.name] > _LEAST_OF_THE_USUAL * usual * unit.cost]
    by_table = grouped(timed, lambda unit: unit.table)
    paces = {table: _pace([timed[at] for at in own], unit_seconds) for table, own in by_table.items() if len(own) > 2}
    return [unit.cost * paces.get(unit.table, usual) for unit in left]


def _pace(timed: Sequence[Unit], unit_seconds: Mapping[str, float]) -> float:
    """Return the seconds for each token of cost.

    It is a median, so that a unit during which the run was paused does not count.
    """
    paces = [unit_seconds[unit.name] / unit.cost for unit in timed]
    return float(np.quantile(paces, 0.5, weights=[unit.cost for unit in timed], method="inverted_cdf"))


def units_left(units: Sequence[Unit], folder: RunFolder) -> list[Unit]:
    left = [unit for unit in units if folder.read_unit(unit.table, unit.key) is None]
    return [unit for unit in left if folder.is_new or unit.name not in folder.manifest.passed_over]


class Agenda:
    """A unit is given the same rows, and the tables get the same order, in whichever order the work is done.

    `total` is the cost of all the work that `progress` shows, if there is more than these units. `watch` is given the
    agenda before each unit starts.
    """

    def __init__(self, units: Sequence[Unit], folder: RunFolder, progress: Meter, total: float | None = None) -> None:
        self._units = units
        self.watch: Callable[[Agenda], None] = lambda _: None
        self.workers = 1
        self._is_all = total is None
        self.folder = folder
        self.progress = progress
        self._places = {(unit.table, unit.key): place for place, unit in enumerate(units)}
        self._rows = [folder.read_unit(unit.table, unit.key) for unit in units]
        self._unfinished = {place for place, rows in enumerate(self._rows) if rows is None}
        self._taken: set[int] = set()
        self._total = total or sum(units[place].cost for place in self._unfinished)
        self._joined: dict[str, tuple[int, pd.DataFrame]] = {}

    @property
    def done(self) -> bool:
        return not self._unfinished

    @property
    def has_work(self) -> bool:
        """Say whether any unit is left that an earlier command did not pass over."""
        return self.folder.is_new or any(
            self._units[at].name not in self.folder.manifest.passed_over for at in self._unfinished
        )

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        return self.tables_before(len(self._units))

    @property
    def finished_up_to(self) -> int:
        """Return how many of the first units are finished, or were passed over."""
        return min(self._unfinished, default=len(self._units))

    def tables_before(self, place: int) -> dict[str, pd.DataFrame]:
        return self._before(place, None)

    def left(self) -> list[Unit]:
        """Return, for a forecast, the unfinished units, without those that the finished ones already rule out."""
        list(iter(self.take, None))
        passed_over = {} if self.folder.is_new else self.folder.manifest.passed_over
        return [self._units[at] for at in sorted(self._unfinished) if self._units[at].name not in passed_over]

    def share(self, unit: Unit) -> float:
        return unit.cost / self._total

    def take(self) -> tuple[Unit, Record] | None:
        """Return the first unit that waits for no other, and what it reads. One whose `only_if` fails is dropped."""
        awaited: set[str] = set()
        for place in sorted(self._unfinished):
            unit = self._units[place]
            if place in self._taken or (awaited if unit.reads is None else awaited.intersection(unit.reads)):
                awaited.add(unit.table)
                continue
            manifest = None if self.folder.is_new else self.folder.manifest
            record = Record(manifest, _Declared(self._before(place, unit.reads), unit.reads), self.folder.kind)
            if unit.is_wanted(record):
                self._taken.add(place)
                self.watch(self)
                self._expect()
                return unit, record
            self._unfinished.remove(place)
            self.progress.advance(self.share(unit))
        return None

    def put_back(self, unit: Unit) -> None:
        self._taken.remove(self._places[unit.table, unit.key])

    def finish(self, unit: Unit, rows: pd.DataFrame | Exception, seconds: float) -> None:
        """Store a unit's rows, or the reason why it has none."""
        place = self._places[unit.table, unit.key]
        manifest = self.folder.manifest
        if isinstance(rows, pd.DataFrame):
            manifest.passed_over.pop(unit.name, None)
            self.folder.write_unit(unit.table, unit.key, rows)
            self.folder.add_seconds(seconds, unit.name)
            self._rows[place] = rows
        elif isinstance(rows, NoEvidence):
            self.folder.update(passed_over=manifest.passed_over | {unit.name: str(rows)})
        elif str(rows) not in manifest.left_out:
            warnings.warn(f"A part is left out. {rows}", CarrylensWarning, stacklevel=2)
            self.folder.update(left_out=[*manifest.left_out, str(rows)])
        self._unfinished.remove(place)

    def _expect(self) -> None:
        if not self._is_all or self.folder.is_new:
            return
        left = [self._units[place] for place in self._unfinished]
        if seconds := expected_seconds(left, self._units, self.folder.manifest.unit_seconds):
            self.progress.expect(sum(seconds) / self.workers)

    def _before(self, place: int, tables: Collection[str] | None) -> dict[str, pd.DataFrame]:
        parts: dict[str, list[pd.DataFrame]] = {}
        for unit, rows in zip(self._units[:place], self._rows, strict=False):
            if rows is not None and (tables is None or unit.table in tables):
                parts.setdefault(unit.table, []).append(rows)
        for table, found in parts.items():
            if table not in self._joined or self._joined[table][0] != len(found):
                self._joined[table] = len(found), pd.concat(found, ignore_index=True)
        return {table: self._joined[table][1] for table in parts}


class _Declared(Mapping[str, pd.DataFrame]):
    """A table that a unit forgot to declare would otherwise look empty."""

    def __init__(self, tables: dict[str, pd.DataFrame], reads: Collection[str] | None) -> None:
        self._tables = tables
        self._reads = reads

    def __getitem__(self, table: str) -> pd.DataFrame:
        if self._reads is not None and table not in self._reads:
            raise CarrylensError(f"A unit reads the table {table}, which is not among its `reads`. Add it there.")
        return self._tables[table]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tables)

    def __len__(self) -> int:
        return len(self._tables)
