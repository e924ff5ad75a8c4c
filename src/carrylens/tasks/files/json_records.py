"""JSON and JSON Lines, in the layouts that people and pandas write."""

import json
import re
from collections.abc import Iterator, Mapping, Sized
from dataclasses import replace
from typing import Any

from carrylens.errors import CarrylensError
from carrylens.tasks.files.entries import MAX_RECORDS, Cells, Document, Hints, Unreadable, check_count
from carrylens.tasks.files.tables import MAX_LINE, split_lines

MAX_NESTING = 32
# What one document may hold. Each list or object costs about 200 bytes once it is parsed, and each value 60.
_MAX_CONTAINERS = 2 * MAX_RECORDS
_MAX_VALUES = 6 * MAX_RECORDS
_RECORDS_TRIED = 200
_EXACT = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)
# Comments, or the fence that comes with text copied from a chat, may stand before the first value.
_OPENING = re.compile(r"((?:\s*+(?:```|//|#).*+){0,20}+)\s*+(?:\{|\[\s*+[\[{\"0-9\]-])")


def looks_like_json(text: str) -> bool:
    return bool(_OPENING.match(text))


def json_document(text: str, source: str, hints: Hints) -> Document:
    """A comment counts as a label, since it may say what the records are."""
    above = opening[1] if (opening := _OPENING.match(text)) else ""
    if not above:
        return _document(text, source, hints)
    bare = "\n" * above.count("\n") + text[len(above) :].rstrip().removesuffix("```")
    document = _document(bare, source, hints)
    return replace(document, labels=[*document.labels, *above.splitlines()])


def _document(text: str, source: str, hints: Hints) -> Document:
    if _is_json_lines(text):
        lines = enumerate(split_lines(text, source), 1)
        return Document((number, _line(line)) for number, line in lines if line.strip())
    if text.count("{") + text.count("[") > _MAX_CONTAINERS or text.count(",") > _MAX_VALUES:
        raise CarrylensError(f"{source} holds too many values for one JSON document. Split it, or use JSON Lines.")
    try:
        document = _EXACT.decode(text)
    except RecursionError as error:
        raise _too_deep(source) from error
    except ValueError as error:
        raise CarrylensError(f"{source} is not valid JSON or JSON Lines: {error}. Mend that place.") from error
    records, labels = _records_of(document, source, hints) if isinstance(document, dict) else (document, [])
    if len(records) > 1 and hints.is_usable(records) and not hints.is_usable(_cells(records[0])):
        # `[12, 34]` is one record, and `["12+34", "5+6"]` may be two.
        records = [records]
    check_count(len(records), source)
    return Document(enumerate(map(_cells, records), 1), labels)


def _is_json_lines(text: str) -> bool:
    """Either of the first two lines is a whole value at the margin, and the text does not open a value around it."""
    first, second, *_ = [*(line for line in text.lstrip()[: 2 * MAX_LINE].split("\n") if line.strip()), "", ""]
    if not isinstance(_line(first), Unreadable):
        return bool(second)
    return (
        first.strip() not in ("[", "{")
        and second[:1] == first[0]
        and not isinstance(_line(second), Unreadable)
        and not first.rstrip().endswith((",", "["))
    )


def _records_of(document: dict[str, Any], source: str, hints: Hints) -> tuple[list[Any], list[str]]:
    """An object is a table by columns or by rows, one record, or the holder of a list of records."""
    values = list(document.values())
    kinds = {type(value) for value in values}
    if hints.is_header(document) and kinds in ({list}, {dict}):
        # Imported here, since it would slow the start of every other layout.
        import pandas as pd

        _check_lengths(document, source)
        check_count(len(values[0]), source)
        if len(values) > 1 or kinds == {list} or all(key.isdecimal() for key in values[0]):
            return pd.DataFrame(document, dtype=object).to_dict("records"), []
    if kinds == {dict} and all(key.isdecimal() for key in document):
        return values, []
    if hints.is_usable(document):
        return [document], []
    labels = [value for value in values if isinstance(value, str)]
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        names = list(map(str, document["columns"]))
        if hints.is_header(names):
            return [dict(zip(names, _cells(row), strict=False)) for row in document["data"]], labels
        return document["data"], labels + names
    lists = [(key, items) for key, items in _lists(document, "", 0, source) if items]
    usable = [found for found in lists if any(hints.is_usable(_cells(item)) for item in found[1][:_RECORDS_TRIED])]
    if len(usable) > 1:
        keys = " and ".join(repr(key) for key, _ in usable[:5])
        raise CarrylensError(f"{source} has several lists of records, under {keys}. Save the one you want alone.")
    columns = {key: items for key, items in lists if isinstance(items[0], str)}
    if not usable and len(columns) > 1:
        # Columns whose names say nothing. Read as one record, they are refused, or chosen by name.
        _check_lengths(columns, source)
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)], labels
    key, items = max(usable or lists, key=lambda found: len(found[1]), default=("", [document]))
    return items, [key, *labels]


def _check_lengths(columns: Mapping[str, Sized], source: str) -> None:
    if len(set(map(len, columns.values()))) > 1:
        lengths = ", ".join(f"{name!r} has {len(column)}" for name, column in columns.items())
        raise CarrylensError(f"The columns of {source} differ in length: {lengths}. Give each a value for every row.")


def _line(line: str) -> Cells | Unreadable:
    try:
        return _cells(_EXACT.decode(line))
    except (ValueError, RecursionError):
        return Unreadable("the line is not valid JSON")


def _lists(value: Any, key: str, depth: int, source: str) -> Iterator[tuple[str, list[Any]]]:
    """Yield the lists under an object's keys, at any depth."""
    if depth > MAX_NESTING:
        raise _too_deep(source)
    if isinstance(value, list):
        yield key, value
    for inner_key, inner in value.items() if isinstance(value, dict) else ():
        yield from _lists(inner, inner_key, depth + 1, source)


def _cells(item: Any) -> Cells:
    return item if isinstance(item, dict | list) else [item]


def _too_deep(source: str) -> CarrylensError:
    return CarrylensError(f"{source} is nested more than {MAX_NESTING} deep. Put the records in a plain list.")
