"""A run's experiments with their sizes and units, and how they join those that its folder has already. No torch."""

import json
import warnings
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pandas as pd

from carrylens.errors import CarrylensError, CarrylensWarning
from carrylens.identity import code_digest
from carrylens.study.experiment import PROVIDED, Experiment
from carrylens.study.folder import RunFolder
from carrylens.study.manifest import Entry
from carrylens.study.record import VARIED
from carrylens.study.source import Source
from carrylens.study.units import SCRATCH, Unit
from carrylens.user_code import needed_by

Entries = dict[str, Entry]


@dataclass(frozen=True)
class Design:
    """The experiments of a `study`, with the user's `own`, and their units in the order of work."""

    study: Source
    own: Sequence[Experiment] = ()
    only_every_checkpoint: bool = False

    def __post_init__(self) -> None:
        for name, count in Counter(each.name for each in self.experiments).items():
            if count > 1:
                raise CarrylensError(f"Two experiments are called {name}. Give yours another name.")
        known = {*PROVIDED, *self.study.sizes, *self._written, *(VARIED + table for table in self._written)}
        for experiment in self.own:
            for _, function in experiment._declared:
                if unknown := set(needed_by(function)) - known - experiment.sizes(self.study).keys():
                    raise CarrylensError(
                        f"{function.__name__} in {experiment.name} asks for {min(unknown)}, which is no table and no "
                        f"size. Give it a default, or name one of {', '.join(sorted(known))}."
                    )

    @cached_property
    def experiments(self) -> list[Experiment]:
        return in_order(self.study.kind.experiments, self.own)

    def units(self) -> list[Unit]:
        """Return the units in the order of work: a unit reads only the tables of those before it."""
        return [unit for stage in self.stages for unit in stage]

    @cached_property
    def stages(self) -> list[list[Unit]]:
        """Return the units that a reader needs first, and then what is left of each experiment."""
        listed = [units for _, units in self._listed.values()]
        first = self.study.kind.first
        early = [[unit for units in listed for unit in units if unit.matches(patterns)] for patterns in first]
        taken = {unit.name for stage in early for unit in stage}
        return early + [[unit for unit in units if unit.name not in taken] for units in listed]

    @cached_property
    def owners(self) -> dict[str, str]:
        """Return, by the name of a unit, that of its experiment."""
        return {unit.name: name for name, (_, units) in self._listed.items() for unit in units}

    @cached_property
    def entries(self) -> Entries:
        """Return what a manifest holds of each experiment."""
        codes = {each.name: code_digest(each._measurements or each.units) for each in self.own}
        entries = {
            name: Entry(sizes, list(dict.fromkeys(unit.table for unit in units)), codes.get(name, ""))
            for name, (sizes, units) in self._listed.items()
        }
        # The built-in experiments read their tables by name, even in a run that skips them.
        kind = self.study.kind
        reserved = {SCRATCH, *(kind.table(table) for each in kind.experiments for table in each.tables)}
        added = {each.name for each in self.experiments[len(kind.experiments) :]}
        writers = Counter(table for entry in entries.values() for table in entry.tables)
        for name in added & entries.keys():
            for table in entries[name].tables:
                if writers[table] > 1 or table.removeprefix(VARIED) in reserved:
                    raise _written_twice(name, table)
        return entries

    @property
    def _written(self) -> frozenset[str]:
        return frozenset(table for each in self.experiments for table in each.tables)

    @cached_property
    def _listed(self) -> dict[str, tuple[dict[str, Any], list[Unit]]]:
        study = replace(self.study, written=self._written)
        chosen = [each for each in self.experiments if each.is_among(study.parts)]
        if self.only_every_checkpoint:
            chosen = [each for each in chosen if each.every_checkpoint]
        return {each.name: _sizes_and_units(each, study) for each in chosen}


def in_order(built_in: Sequence[Experiment], own: Sequence[Experiment]) -> list[Experiment]:
    """Return a run's experiments. A copy of a built-in one, with its title and its tables, takes that one's place."""
    copies = {(each.title, each.tables or each.name): each for each in own}
    listed = [copies.get((each.title, each.tables or each.name), each) for each in built_in]
    return listed + [each for each in own if each not in listed]


def _sizes_and_units(experiment: Experiment, study: Source) -> tuple[dict[str, Any], list[Unit]]:
    name = experiment.name
    sizes = experiment.sized(study)
    try:
        stored = json.loads(json.dumps(sizes, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise CarrylensError(
            f"The sizes of {name} cannot be stored: {error}. Return a dictionary of numbers, texts and lists."
        ) from error
    units = list(experiment.listed(sizes, study))
    for (table, key), count in Counter((unit.table, unit.key) for unit in units).items():
        if count > 1:
            raise CarrylensError(f"{name} has two units of {table} with the key {key}. Give each a key of its own.")
    return stored, units


def _written_twice(name: str, table: str) -> CarrylensError:
    return CarrylensError(f"{name} writes the table {table}, as another experiment does. Rename that table.")


def joined(folder: RunFolder, entries: Entries, otherwise: str = "Choose another --out") -> Entries:
    """Return these entries and the folder's others, unless an experiment's results would be mixed.

    A size that the folder does not know is new in this release, and stops nothing.
    """
    stored = {} if folder.is_new else folder.manifest.experiments
    for name in (name for name in entries if name in stored):
        if (difference := _difference(stored[name], entries[name])) is None:
            continue
        places = [folder.units_of(table) for table in stored[name].tables]
        if not stored[name].code:
            fix = f"{otherwise}, or go back to the earlier settings"
        elif measured := [str(place) for place in places if any(place.glob("*.parquet"))]:
            fix = f"To measure it again, delete {' and '.join(measured)}. Or give it another name and other tables"
        else:
            continue
        raise CarrylensError(f"{folder.path} holds a run whose experiment {name} {difference}. {fix}.")
    others = {name: entry for name, entry in stored.items() if name not in entries}
    kept = {table for entry in others.values() if entry.code for table in entry.tables}
    for name, entry in entries.items():
        if taken := kept.intersection(entry.tables):
            raise _written_twice(name, min(taken))
    return entries | others


def _difference(stored: Entry, entry: Entry) -> str | None:
    for key, size in stored.sizes.items():
        # A built-in experiment may have handed a size on to another, which then holds the folder to it.
        if entry.sizes.get(key, None if entry.code else size) != size:
            return f"has {key} = {size!r}, and this one has {entry.sizes.get(key)!r}"
    return None if stored.code == entry.code else "was measured by other code"


def left_tables(folder: RunFolder, running: Collection[str]) -> dict[str, pd.DataFrame]:
    """Return the tables of the user's experiments that the folder has finished, and that are not given this time."""
    tables = {}
    for name, entry in folder.manifest.experiments.items():
        if not entry.code or name in running:
            continue
        for table in (table for table in entry.tables if table in folder.manifest.tables):
            if (rows := folder.read_table(table)) is None:
                message = f"The table {table} is damaged, so {name} is left out. Give its --experiment to mend it."
                warnings.warn(message, CarrylensWarning, stacklevel=4)
            else:
                tables[table] = rows
    return tables
