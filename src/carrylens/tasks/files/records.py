"""A file of any supported format becomes numbered records. The content decides the format, since names often lie."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from carrylens.tasks.files.entries import LINES_FOR_A_HEADER, Document, Entry, Hints, Unreadable, decode, read_bytes
from carrylens.tasks.files.json_records import json_document, looks_like_json
from carrylens.tasks.files.tables import parquet, split_lines, text_rows, workbook


def read_document(source: str, hints: Hints, encoding: str | None = None) -> Document:
    """`source` is a path, or `-` for standard input. Rows under a header come as records, and its title as a label."""
    content = read_bytes(source)
    if content.startswith(b"PK\x03\x04"):
        document = workbook(content, source)
    elif content.startswith(b"PAR1"):
        document = parquet(content, source)
    else:
        text, encoding = decode(content, source, encoding)
        del content
        if looks_like_json(text):
            document = json_document(text, source, hints)
        else:
            document = Document(
                text_rows(split_lines(text, source), Path(source.removesuffix(".gz")).suffix.lower(), hints)
            )
        document = replace(document, encoding=encoding)
    filled = (entry for entry in document.entries if not isinstance(entry[1], list) or any(map(_is_filled, entry[1])))
    opening = list(islice(filled, LINES_FOR_A_HEADER))
    rows = [
        cells if isinstance(cells, list) and all(isinstance(cell, str) for cell in cells) else None
        for _, cells in opening
    ]
    if (at := next((at for at, row in enumerate(rows) if row and hints.is_header(row)), None)) is None:
        return replace(document, entries=chain(opening, filled))
    # A title is passed over in silence, but not a line that may be a record.
    above = [entry for entry, row in zip(opening[:at], rows, strict=False) if row is None or hints.is_usable(row)]
    titles = [" ".join(row) for row in rows[:at] if row and not hints.is_usable(row)]
    entries = chain(above, _under(rows[at] or [], chain(opening[at + 1 :], filled)))
    return replace(document, entries=entries, labels=document.labels + titles)


def _under(header: list[str], entries: Iterator[Entry]) -> Iterator[Entry]:
    # Of two columns with one name, the first keeps it.
    first = {name: at for at, name in reversed(list(enumerate(header)))}
    names = [name if first[name] == at else f"{name} ({at + 1})" for at, name in enumerate(header)]
    for line, cells in entries:
        if not isinstance(cells, list):
            yield line, cells
        elif any(map(_is_filled, cells[len(header) :])):
            yield line, Unreadable("the row has more cells than the header; quote cells that hold commas")
        elif cells != header:
            yield line, dict(zip(names, chain(cells, [""] * len(names)), strict=False))


def _is_filled(cell: Any) -> bool:
    return bool(cell.strip()) if isinstance(cell, str) else cell is not None
