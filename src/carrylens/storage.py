"""Writing files: never half of one, never over an input or another run's file. And reading versioned JSON."""

import glob
import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import psutil
from filelock import FileLock, Timeout

from carrylens.errors import CarrylensError

PathLike = str | os.PathLike[str]
PARTIAL = ".carrylens.partial"
Shape = TypeVar("Shape")


def check_name(name: object, what: str) -> None:
    """Refuse a name that cannot become a file's."""
    if not (isinstance(name, str) and re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,79}", name)):
        raise CarrylensError(f"{name!r} cannot name the {what}. Use up to 80 small letters, digits, - and _.")


def write_atomically(path: Path, content: bytes | str) -> None:
    partial = path.with_name(f"{path.name}.{os.getpid()}{PARTIAL}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove_leftovers(path)
        try:
            with partial.open("wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise CarrylensError(
            f"Cannot write {path}: {error.strerror}. Free some space or choose another place, then run the same "
            "command again; finished work is kept."
        ) from error


def _remove_leftovers(path: Path) -> None:
    """Remove the partial copies of this file whose writers were killed."""
    for leftover in path.parent.glob(f"{glob.escape(path.name)}.*{PARTIAL}"):
        writer = leftover.name.removesuffix(PARTIAL).rpartition(".")[2]
        if writer.isdecimal() and not psutil.pid_exists(int(writer)):
            leftover.unlink(missing_ok=True)


def read_versioned(path: Path, kind: str, newest: int, *others: str) -> dict[str, Any]:
    """Return the JSON object in `path`, if it is of this `kind` or the `others`, and of a known format version."""
    try:
        stored = json.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise CarrylensError(f"Cannot read {path}: {error.strerror}. Give the path of a {kind}.") from error
    except (ValueError, RecursionError) as error:
        raise CarrylensError(f"{path} is damaged or is not JSON. Give a {kind}, or make it again.") from error
    if (
        not isinstance(stored, dict)
        or stored.get("kind") not in (kind, *others)
        or type(stored.get("format")) is not int
    ):
        raise CarrylensError(f"{path} is not a {kind}. Give a file that carrylens wrote.")
    if stored["format"] > newest:
        raise CarrylensError(
            f"{path} has format version {stored['format']}, and this release reads up to {newest}. Upgrade carrylens."
        )
    return stored


def validated(document: Any, shape: type[Shape], name: object, fix: str) -> Shape:
    """Return a stored document, or its JSON in bytes, as the dataclass that says what it must hold."""
    try:
        return (
            msgspec.json.decode(document, type=shape)
            if isinstance(document, bytes)
            else msgspec.convert(document, shape)
        )
    except (msgspec.MsgspecError, CarrylensError) as error:
        raise CarrylensError(f"{name} is damaged: {str(error).rstrip('.')}. {fix}.") from error


def as_json(value: object) -> Any:
    """Return a value as it is once it has been stored and read back: dataclasses are dictionaries, and tuples are
    lists.
    """
    return json.loads(json.dumps(value, default=asdict))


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
