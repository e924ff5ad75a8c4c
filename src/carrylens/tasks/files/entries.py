"""A file's content, and the entries that its readers make of it."""

import gzip
import io
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from ftfy import guess_bytes

from carrylens.errors import CarrylensError

MAX_BYTES = 256 * 2**20
_PIECE = 2**20
MAX_RECORDS = 1_000_000
LINES_FOR_A_HEADER = 20
# A row's cells, or a record's fields by name. Numbers are text, so that none passes through a float.
Cells = list[Any] | dict[str, Any]


def read_bytes(source: str) -> bytes:
    """`source` is a path, or `-` for standard input."""
    try:
        with nullcontext(sys.stdin.buffer) if source == "-" else Path(source).open("rb") as file:
            content = _within_the_limit(file, source, "is larger than")
    except OSError as error:
        raise CarrylensError(
            f"Cannot read {source}: {error.strerror}. Give a file, or - for standard input."
        ) from error
    if not content.startswith(b"\x1f\x8b"):
        return content
    try:
        return _within_the_limit(gzip.GzipFile(fileobj=io.BytesIO(content)), source, "unpacks to more than")
    except (OSError, EOFError, zlib.error) as error:
        raise CarrylensError(f"{source} is not a whole gzip file ({error}). Fetch or pack it again.") from error


def _within_the_limit(file: IO[bytes] | gzip.GzipFile, source: str, exceeds: str) -> bytes:
    """Read piece by piece, since one large read would set that much memory aside for any file."""
    content = io.BytesIO()
    for piece in iter(partial(file.read, _PIECE), b""):
        if content.write(piece) and content.tell() > MAX_BYTES:
            raise CarrylensError(f"{source} {exceeds} {MAX_BYTES // 2**20} MiB. Split it into smaller files.")
    return content.getvalue()


def decode(content: bytes, source: str, encoding: str | None) -> tuple[str, str]:
    """Return the text, with plain line ends, and its encoding.

    In one that is given, a bad byte spoils only its own line.
    """
    no_text = CarrylensError(
        f"{source} is neither text in UTF-8, Windows-1252 or UTF-16 with its byte order mark, nor xlsx or Parquet. "
        "Save it as one of those, or give its --encoding."
    )
    try:
        text, encoding = guess_bytes(content) if encoding is None else (content.decode(encoding, "replace"), encoding)
    except LookupError as error:
        raise CarrylensError(f"There is no text encoding {encoding!r}. Give one such as utf-8 or cp1252.") from error
    except UnicodeError as error:
        raise no_text from error
    if "\0" in text:
        raise no_text
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n"), encoding.removeprefix("sloppy-")


class Unreadable(ValueError):
    """The message is the reason for skipping a record."""


class Formatted(str):
    """A cell that was stored as a number, a date or the like, so that its user may have seen another text than this."""


# Its line (its row in a sheet, its place in a JSON list), and its cells or why it cannot be read.
Entry = tuple[int, Cells | Unreadable]


@dataclass(frozen=True)
class Document:
    """The records of a file.

    `labels` are the words around the records, such as a sheet's name or the key that holds a list.
    """

    entries: Iterator[Entry]
    labels: list[str] = field(default_factory=list)
    encoding: str | None = None


class Hints(NamedTuple):
    """What the caller is looking for, which settles the delimiter and which JSON list holds the records.

    Where the text `is_verbatim`, spaces after a delimiter belong to the cell, and a stray quote is an error.
    """

    is_header: Callable[[Iterable[str]], bool]
    is_usable: Callable[[Cells], bool]
    is_verbatim: bool = False


def check_count(records: int, source: str) -> None:
    """It leaves room for a header and its title."""
    if records > MAX_RECORDS + LINES_FOR_A_HEADER:
        raise CarrylensError(f"{source} has more than {MAX_RECORDS:,} records. Split it into smaller files.")
