"""Which files may be written over: the one that the user named, and those that the same run wrote. Never an input."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from carrylens.errors import CarrylensError
from carrylens.storage import PARTIAL, validated, write_atomically

TABLES = (".csv", ".tex")
CHARTS = (".svg", ".png", ".pdf")
LOCK = ".lock"
LEDGER = ".carrylens.json"


def check_ending(path: Path, has_chart: bool = True) -> str:
    endings = CHARTS + TABLES if has_chart else TABLES
    *others, last = endings
    if path.suffix.lower() not in endings:
        raise CarrylensError(f"Cannot save {path}. End the name with {', '.join(others)} or {last}.")
    return path.suffix.lower()


def input_paths(*given: object) -> tuple[Path, ...]:
    """Return the files and folders that a call's arguments name, or that they were `read_from`."""
    names = [os.fspath(each) for each in given if isinstance(each, str | os.PathLike)]
    paths = [Path("/dev/stdin" if name == "-" else name).expanduser() for name in names]
    paths += [path for each in given for path in getattr(each, "read_from", ())]
    return tuple(path.absolute() for path in paths if os.path.exists(path))  # noqa: PTH110


def check_not_an_input(output: Path, inputs: Iterable[Path]) -> None:
    """Links and other spellings of a path count, and so does each file of a model's folder."""
    if not output.is_file():
        return
    for path in inputs:
        if path.is_dir():
            is_read = output.suffix == ".json" and output.parent.samefile(path)
        else:
            is_read = path.exists() and output.samefile(path)
        if is_read:
            raise CarrylensError(f"{output} is an input of this work, and would be lost. Save to another name.")


@dataclass(frozen=True)
class Destination:
    """A folder that may hold the user's files too, and the run, its `owner`, that writes files of fixed names there.

    The folder's ledger has a checksum of each file as its owner wrote it, so one that was edited counts as the user's.
    """

    folder: Path
    owner: str

    def check(self, names: Iterable[str]) -> None:
        ledger = self._ledger()
        for name in names:
            path = self.folder / name
            if not (path.exists() or path.is_symlink()):
                continue
            if not path.is_file() or self._entry(path.read_bytes()) not in ledger.get(name, ()):
                raise CarrylensError(
                    f"{path} would be replaced, but it is not as this run wrote it: it is another run's, or your own. "
                    "Nothing was written. Name another place to write to, or move that file."
                )

    def write(self, files: Mapping[str, bytes | str]) -> None:
        """Write all of them, or none if any may not be written."""
        self.check(files)
        contents = {name: each.encode() if isinstance(each, str) else each for name, each in files.items()}
        ledger = self._ledger()
        for name, content in contents.items():
            # The earlier entries stay, for the case that the writing is cut off.
            ledger[name] = list(dict.fromkeys([*ledger.get(name, ()), self._entry(content)]))
        write_atomically(self.folder / LEDGER, json.dumps(ledger))
        for name, content in contents.items():
            write_atomically(self.folder / name, content)

    def _entry(self, content: bytes) -> str:
        return hashlib.sha256(self.owner.encode() + content).hexdigest()[:16]

    def _ledger(self) -> dict[str, list[str]]:
        path = self.folder / LEDGER
        if not path.is_file():
            return {}
        return validated(path.read_bytes(), dict[str, list[str]], path, "Choose another folder")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make the folder, and keep other runs out of it. One that was made for nothing is removed."""
    is_new = not folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / LOCK)
        lock.acquire(timeout=0)
    except Timeout as error:
        raise CarrylensError(f"Another run is at work in {folder}. Wait for it, or choose another --out.") from error
    except OSError as error:
        raise CarrylensError(f"Cannot use {folder} as a run folder: {error.strerror}. Choose another --out.") from error
    try:
        # No other run is writing here, so a partial file is one that a kill has left.
        for leftover in filter(Path.is_file, list(folder.rglob(f"*{PARTIAL}"))):
            leftover.unlink()
        yield
    finally:
        lock.release()
        if is_new and is_unused(folder):
            for leftover in folder.iterdir():
                leftover.unlink()
            folder.rmdir()


def is_unused(folder: Path) -> bool:
    """Say whether it holds nothing but what a run leaves if it is stopped before its first file."""
    if not folder.is_dir():
        return not folder.exists()
    return all(_is_a_leftover(entry) for entry in folder.iterdir())


def _is_a_leftover(entry: Path) -> bool:
    if entry.name == LOCK:
        return entry.is_file() and not entry.stat().st_size
    return entry.name.endswith(PARTIAL)
