"""Which units of a run are left, which can start, the tables that each is given, and how long they will take."""

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import numpy as np
import pandas as pd

from carrylens.batching import grouped
from carrylens.errors import CarrylensError, CarrylensWarning
from carrylens.progress import Meter
from carrylens.study.experiment import Unit
from carrylens.study.folder import RunFolder
from carrylens.study.record import Record


def expected_seconds(
    left: Sequence[Unit], every: Sequence[Unit], unit_seconds: Mapping[str, float]
) -> list[float] | None:
    """Return the seconds for each unit that is `left`, at the pace of its table's units, or else of all.

    None until one is finished.
    """
    if not (timed := [unit for unit in every if unit.name in unit_seconds]):
        return None
    usual = _pace(timed, unit_seconds)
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
    return [unit for unit in units if folder.read_unit(unit.table, unit.key) is None]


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
        return [self._units[place] for place in sorted(self._unfinished)]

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
            record = Record(
                None if self.folder.is_new else self.folder.manifest,
                _Declared(self._before(place, unit.reads), unit.reads),
            )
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

    def finish(self, unit: Unit, rows: pd.DataFrame | str, seconds: float) -> None:
        """In place of rows, a unit may give the reason why it is left out."""
        place = self._places[unit.table, unit.key]
        reasons = self.folder.manifest.left_out
        if not isinstance(rows, str):
            self.folder.write_unit(unit.table, unit.key, rows)
            self.folder.add_seconds(seconds, unit.name)
            self._rows[place] = rows
        elif rows not in reasons:
            warnings.warn(f"A part is left out. {rows}", CarrylensWarning, stacklevel=2)
            self.folder.update(left_out=[*reasons, rows])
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
