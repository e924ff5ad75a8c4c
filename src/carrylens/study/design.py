"""A run's experiments with their sizes and units, and how they join those that its folder has already. No torch."""

import json
import warnings
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pandas as pd

from carrylens.digest import code_digest
from carrylens.errors import CarrylensError, CarrylensWarning
from carrylens.study.experiment import SCRATCH, Experiment, Sizes, Unit
from carrylens.study.folder import RunFolder
from carrylens.study.manifest import Entry
from carrylens.study.record import VARIED

Entries = dict[str, Entry]


@dataclass(frozen=True)
class Design:
    """The experiments of a run, and their units in the order of work.

    `own` are the user's experiments. `study` holds the settings from which each takes its sizes. The units that a
    reader needs `first` are named by patterns, in stages.
    """

    built_in: Sequence[Experiment]
    own: Sequence[Experiment]
    study: Any
    first: Sequence[Sequence[str]] = ()

    def __post_init__(self) -> None:
        for name, count in Counter(each.name for each in (*self.built_in, *self.own)).items():
            if count > 1:
                raise CarrylensError(f"Two experiments are called {name}. Give yours another name.")

    def units(self) -> list[Unit]:
        """Return the units in the order of work: a unit reads only the tables of those before it."""
        return [unit for stage in self.stages for unit in stage]

    @cached_property
    def stages(self) -> list[list[Unit]]:
        """Return the units that come `first`, and then what is left of each experiment."""
        listed = [units for _, units in self._listed.values()]
        early = [[unit for units in listed for unit in units if unit.matches(patterns)] for patterns in self.first]
        taken = {unit.name for stage in early for unit in stage}
        return early + [[unit for unit in units if unit.name not in taken] for units in listed]

    @cached_property
    def owners(self) -> dict[str, str]:
        """Return, by the name of a unit, that of its experiment."""
        return {unit.name: name for name, (_, units) in self._listed.items() for unit in units}

    @cached_property
    def entries(self) -> Entries:
        codes = {each.name: code_digest(each.units) for each in self.own}
        entries = {
            name: Entry(sizes, list(dict.fromkeys(unit.table for unit in units)), codes.get(name, ""))
            for name, (sizes, units) in self._listed.items()
        }
        # The built-in experiments read their tables by name, even in a run that skips them.
        declared = [table for each in self.built_in for table in (*each.tables, SCRATCH)]
        _check_tables(entries, {prefix + table for prefix in ("", VARIED) for table in declared})
        return entries

    def between_checkpoints(self) -> "Design":
        built_in, own = ([each for each in listed if each.every_checkpoint] for listed in (self.built_in, self.own))
        return replace(self, built_in=built_in, own=own)

    @cached_property
    def _listed(self) -> dict[str, tuple[dict[str, Any], list[Unit]]]:
        chosen = [each for each in (*self.built_in, *self.own) if each.is_among(self.study.parts)]
        return {each.name: _sizes_and_units(each, self.study) for each in chosen}


def _sizes_and_units(experiment: Experiment, study: Any) -> tuple[dict[str, Any], list[Unit]]:
    name = experiment.name
    sizes = experiment.sized(study)
    try:
        given = Sizes(**sizes)
        stored = json.loads(json.dumps(dict(sizes), allow_nan=False))
    except (TypeError, ValueError) as error:
        raise CarrylensError(
            f"The sizes of {name} cannot be stored: {error}. Return a dictionary of numbers, texts and lists."
        ) from error
    units = list(experiment.listed(given, study))
    for (table, key), count in Counter((unit.table, unit.key) for unit in units).items():
        if count > 1:
            raise CarrylensError(f"{name} has two units of {table} with the key {key}. Give each a key of its own.")
    return stored, units


def _check_tables(entries: Entries, reserved: Collection[str] = ()) -> None:
    writers = Counter([*reserved, *(table for entry in entries.values() for table in entry.tables)])
    for name, entry in entries.items():
        if entry.code and (taken := [table for table in entry.tables if writers[table] > 1]):
            raise CarrylensError(f"{name} writes the table {taken[0]}, as another experiment does. Rename that table.")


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
    _check_tables(both := entries | {name: entry for name, entry in stored.items() if name not in entries})
    return both


def _difference(stored: Entry, entry: Entry) -> str | None:
    for key, size in stored.sizes.items():
        if entry.sizes.get(key) != size:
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
