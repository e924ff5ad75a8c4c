"""The run folder: a manifest, a Parquet file for each finished unit of work, and the joined tables. No torch."""

import filecmp
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import pandas as pd
from pyarrow import ArrowException

from carrylens.errors import CarrylensError
from carrylens.storage import Destination, as_json, is_unused, locked, read_versioned, validated, write_atomically
from carrylens.study.manifest import (
    CIRCUIT,
    FORMAT,
    KEPT,
    MANIFEST,
    STUDY,
    TASK,
    TUNING,
    VARIABLE,
    Manifest,
    current,
    keep_as_stored,
)
from carrylens.study.record import Record

_COMMANDS = {STUDY: "study", VARIABLE: "variable", CIRCUIT: "circuit", TASK: "study --task", TUNING: "finetune"}


class RunFolder:
    """Each Parquet file is stamped with the run's id and its own place, so one that was swapped counts as damaged."""

    manifest: Manifest

    def __init__(self, path: Path, kind: str | None = None) -> None:
        self.path = path
        self.kind = kind or STUDY
        self.is_new = not (path / MANIFEST).exists()
        if self.is_new:
            return
        self.manifest = _read_manifest(path / MANIFEST)
        if kind not in (None, self.manifest.kind):
            command = _COMMANDS[self.manifest.kind]
            raise CarrylensError(f"{path} is the folder of a {command} command. Choose another --out.")

    def require(self, otherwise: str = "Choose another --out", /, **sections: Any) -> None:
        """Refuse to go on with a run whose stored values differ from these, so that results are never mixed."""
        if self.is_new:
            return
        for section, wanted in as_json(sections).items():
            known = as_json(getattr(self.manifest, section)) or {}
            for key, value in (wanted or {}).items():
                if known.get(key) != value:
                    raise CarrylensError(
                        f"{self.path} holds a run whose {section} has {key} = {known.get(key)!r}, and this one has "
                        f"{value!r}. {otherwise}, or go back to the earlier settings."
                    )

    def store(self, manifest: Manifest) -> None:
        write_atomically(self.path / MANIFEST, json.dumps(asdict(manifest), indent=1) + "\n")
        self.manifest = manifest
        self.is_new = False

    def update(self, **changes: Any) -> None:
        self.store(replace(self.manifest, **changes))

    def add_seconds(self, seconds: float, unit: str = "training") -> None:
        timed = self.manifest.unit_seconds
        own = {unit: round(timed.get(unit, 0) + seconds, 3)}
        self.update(seconds=round(self.manifest.seconds + seconds, 1), unit_seconds=timed | own)

    def units_of(self, table: str) -> Path:
        return self.path / "units" / table

    def read_table(self, table: str) -> pd.DataFrame | None:
        return self._read(f"tables/{table}")

    def read_unit(self, table: str, key: str) -> pd.DataFrame | None:
        """Return a unit's rows, or None if it is missing or damaged, in which case it is done again."""
        return self._read(f"units/{table}/{key}")

    def write_unit(self, table: str, key: str, rows: pd.DataFrame) -> None:
        self._write(f"units/{table}/{key}", rows)

    def finish(self, tables: Mapping[str, pd.DataFrame], **sections: Any) -> None:
        for name, rows in tables.items():
            self._write(f"tables/{name}", rows)
        self.update(**sections, tables=list(tables))

    def write_files(self, files: Mapping[str, bytes | str]) -> None:
        """Write the run's page, plans or subspaces, unless the user has changed one of them since it was written."""
        keep_as_stored(self)
        for name in files:
            # An earlier release kept no checksums, so its file makes way once an exact copy of it is safe.
            copy = self.path / KEPT / name
            if copy.is_file() and (self.path / name).is_file() and filecmp.cmp(copy, self.path / name, shallow=False):
                (self.path / name).unlink()
        Destination(self.path, self.manifest.id).write(files)

    def _stamp(self, place: str) -> str:
        return f"{self.manifest.id}:{place}"

    def _write(self, place: str, rows: pd.DataFrame) -> None:
        stamped = rows.copy(deep=False)
        stamped.attrs = {"stamp": self._stamp(place)}
        try:
            content = stamped.to_parquet(index=False, compression="zstd", write_page_checksum=True)
        except (ArrowException, ValueError, OverflowError) as error:
            raise CarrylensError(
                f"The rows of {place} cannot be stored: {error}. Give each column one name and one kind of value."
            ) from error
        write_atomically(self.path / f"{place}.parquet", content)

    def _read(self, place: str) -> pd.DataFrame | None:
        if self.is_new:
            return None
        try:
            rows = pd.read_parquet(self.path / f"{place}.parquet", page_checksum_verification=True)
        except (OSError, ValueError, ArrowException):
            return None
        # A run that began in format 1 has no id, and files without a stamp.
        allowed = (self._stamp(place), *([] if self.manifest.id else [None]))
        return rows if rows.attrs.pop("stamp", None) in allowed else None


def _read_manifest(path: Path) -> Manifest:
    fix = "Put back a good copy of it, or choose another --out"
    try:
        document = current(read_versioned(path, STUDY, FORMAT, *_COMMANDS))
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise CarrylensError(f"{path} is damaged ({error!r}). {fix}.") from error
    return validated(document, Manifest, path, fix)


def read_run(path: str | os.PathLike[str]) -> Record:
    folder = RunFolder(Path(path))
    if folder.is_new:
        raise CarrylensError(f"{path} is no run folder: it has no {MANIFEST}. Give the --out folder of a study.")
    if not folder.manifest.tables:
        raise CarrylensError(f"The run in {path} is not finished. Run its command again, and it will go on.")
    tables = {}
    for name in folder.manifest.tables:
        if (table := folder.read_table(name)) is None:
            raise CarrylensError(f"The table {name} in {path} is damaged. Run its command again to mend it.")
        tables[name] = table
    return Record(folder.manifest, tables)


@contextmanager
def claim(path: Path, kind: str = STUDY) -> Iterator[RunFolder]:
    """Lock a folder that is new, empty or a run folder."""
    if RunFolder(path, kind).is_new and not is_unused(path):
        raise CarrylensError(f"{path} holds files that are not a run's. Choose a new or empty --out folder.")
    with locked(path):
        folder = RunFolder(path, kind)
        if not folder.is_new and folder.manifest.task and not (folder.manifest.tables or (path / "units").exists()):
            # Its pairs were refused before any work, so mended ones may have the folder.
            folder.is_new = True
        yield folder
