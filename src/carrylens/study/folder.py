"""The run folder: a manifest, a Parquet file for each finished unit of work, and the joined tables. No torch."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock, Timeout

from carrylens.errors import CarrylensError
from carrylens.storage import PARTIAL, read_versioned, write_atomically

FORMAT = 1
STUDY, TUNING = "carrylens run", "carrylens tuning"
_COMMANDS = {STUDY: "study", TUNING: "finetune"}
MANIFEST = "manifest.json"
_LOCK = ".lock"


@dataclass(frozen=True)
class Record:
    """A finished study or tuning: all that findings, verdicts and charts are made from."""

    manifest: Mapping[str, Any]
    tables: Mapping[str, pd.DataFrame]

    def rows(self, table: str, op: str = "+", **wanted: Any) -> pd.DataFrame:
        """The rows of one operation whose columns equal `wanted`; none if the study left the table out."""
        frame = self.tables.get(table)
        if frame is None:
            return pd.DataFrame()
        for column, value in {"op": op, **wanted}.items():
            frame = frame[frame[column] == value]
        return frame

    @property
    def is_tuning(self) -> bool:
        return self.manifest.get("kind") == TUNING

    def at(self, step: int) -> "Record":
        """A tuning's rows for the model as it was after `step`."""
        return Record(self.manifest, {name: rows[rows["step"] == step] for name, rows in self.tables.items()})

    @classmethod
    def read(cls, folder: str | os.PathLike[str]) -> "Record":
        path = Path(folder)
        if not (path / MANIFEST).is_file():
            raise CarrylensError(f"{path} is no run folder: it has no {MANIFEST}. Give the --out folder of a study.")
        manifest = read_versioned(path / MANIFEST, STUDY, FORMAT, TUNING)
        if not manifest.get("tables"):
            raise CarrylensError(f"The run in {path} is not finished. Run its command again, and it will go on.")
        tables = {}
        for name in manifest["tables"]:
            if (table := _read_table(path / "tables" / f"{name}.parquet")) is None:
                raise CarrylensError(f"The table {name} in {path} is damaged. Run its command again to mend it.")
            tables[name] = table
        return cls(manifest, tables)


class RunFolder:
    """A folder that this process alone is writing to."""

    def __init__(self, path: Path, kind: str) -> None:
        self.path, self.kind = path, kind
        self.manifest = read_versioned(path / MANIFEST, STUDY, FORMAT, TUNING) if (path / MANIFEST).exists() else {}
        if (stored := self.manifest.get("kind", kind)) != kind:
            raise CarrylensError(f"{path} is the folder of a {_COMMANDS[stored]} command. Choose another --out.")

    def require(self, otherwise: str = "Choose another --out", /, **sections: Mapping[str, Any]) -> None:
        """Refuse to go on with a run whose stored values differ from these, so that results are never mixed."""
        for section, wanted in json.loads(json.dumps(sections)).items() if self.manifest else ():
            for key, value in wanted.items():
                if (stored := self.manifest.get(section, {}).get(key)) != value:
                    raise CarrylensError(
                        f"{self.path} holds a run whose {section} has {key} = {stored!r}, and this one has "
                        f"{value!r}. {otherwise}, or go back to the earlier settings."
                    )

    def update(self, **entries: Any) -> None:
        self.manifest = json.loads(json.dumps({"kind": self.kind, "format": FORMAT, **self.manifest, **entries}))
        write_atomically(self.path / MANIFEST, json.dumps(self.manifest, indent=1) + "\n")

    def add_seconds(self, seconds: float) -> None:
        self.update(seconds=round(self.manifest["seconds"] + seconds, 1))

    def read_table(self, table: str) -> pd.DataFrame | None:
        return _read_table(self.path / "tables" / f"{table}.parquet")

    def read_unit(self, table: str, key: str) -> pd.DataFrame | None:
        """None if the unit is missing or damaged, in which case it is done again."""
        return _read_table(self.path / "units" / table / f"{key}.parquet")

    def write_unit(self, table: str, key: str, rows: pd.DataFrame) -> None:
        write_atomically(self.path / "units" / table / f"{key}.parquet", _parquet(rows))

    def finish(self, tables: Mapping[str, pd.DataFrame]) -> None:
        for name, rows in tables.items():
            write_atomically(self.path / "tables" / f"{name}.parquet", _parquet(rows))
        self.update(tables=list(tables))


@contextmanager
def claim(path: Path, kind: str = STUDY) -> Iterator[RunFolder]:
    """Lock a folder that is new, empty or a run folder. One that is still empty at the end is removed."""
    try:
        made = not path.exists()
        path.mkdir(parents=True, exist_ok=True)
        names = {entry.name for entry in path.iterdir()} - {_LOCK, MANIFEST + PARTIAL}
        if names and MANIFEST not in names:
            raise CarrylensError(f"{path} holds files that are not a run's. Choose a new or empty --out folder.")
        lock = FileLock(path / _LOCK)
        lock.acquire(timeout=0)
    except Timeout as error:
        raise CarrylensError(f"Another run is at work in {path}. Wait for it, or choose another --out.") from error
    except OSError as error:
        raise CarrylensError(f"Cannot use {path} as a run folder: {error.strerror}. Choose another --out.") from error
    try:
        yield RunFolder(path, kind)
    finally:
        lock.release()
        if made and not (path / MANIFEST).exists():
            (path / _LOCK).unlink(missing_ok=True)
            path.rmdir()


def _parquet(rows: pd.DataFrame) -> bytes:
    return rows.to_parquet(index=False, compression="zstd", write_page_checksum=True)


def _read_table(path: Path) -> pd.DataFrame | None:
    try:
        return pd.read_parquet(path, page_checksum_verification=True)
    except (OSError, ValueError):
        return None
