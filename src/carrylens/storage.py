"""Writing files so that a crash or a full disk never leaves half of one, and reading versioned JSON."""

import glob
import json
import os
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import psutil

from carrylens.errors import CarrylensError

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
