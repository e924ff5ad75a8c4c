"""Pairs of any texts, from this project's files and from those of EAP-IG and auto-circuit. Texts stay as written."""

import ast
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import pandas as pd

from carrylens.errors import CarrylensError
from carrylens.files.entries import Hints, Unreadable
from carrylens.files.records import read_document

# The clean text is the one whose answer a patch should bring out, so it is the source.
_COLUMNS = {
    "base": ("base", "corrupted", "corrupt"),
    "source": ("source", "clean"),
    "target": ("target", "answers", "answer", "correct_idx"),
    "foil": ("foil", "wrong_answers", "wrong_answer", "incorrect_idx"),
}
_FIX = "Use the columns base, source, target and foil, or clean, corrupted, answers and wrong_answers."

# An answer's text, or its one token's number.
Answer = str | int
PairsLike: TypeAlias = str | os.PathLike[str] | pd.DataFrame | Iterable[Mapping[str, Any] | tuple[Any, ...] | list[Any]]


@dataclass(frozen=True)
class TextPair:
    """`columns` are all that its record held, for a metric of the user's own."""

    base: str
    source: str
    targets: tuple[Answer, ...]
    foils: tuple[Answer, ...]
    columns: Mapping[str, Any] = field(repr=False)


def as_text_pairs(pairs: PairsLike, encoding: str | None = None) -> list[TextPair]:
    """From a file, a data frame, dicts, or `(base, source, target, foil)` tuples."""
    if isinstance(pairs, str | os.PathLike):
        records: Iterable[Any] = _read(os.fspath(pairs), encoding)
    else:
        records = pairs.to_dict("records") if isinstance(pairs, pd.DataFrame) else pairs
    if not (found := [_pair(number, record) for number, record in enumerate(records, 1)]):
        raise CarrylensError(f"No pairs were given. {_FIX}")
    return found


def _read(source: str, encoding: str | None) -> Iterator[Any]:
    """A damaged row is refused, not skipped: the pairs are the experiment."""
    hints = Hints(_is_header, lambda cells: isinstance(cells, dict) and _is_header(cells), keeps_spaces=True)
    for line, cells in read_document(source, hints, encoding).entries:
        if isinstance(cells, Unreadable):
            raise CarrylensError(f"Cannot read line {line} of {source}: {cells}. Mend it, or remove it.")
        if not isinstance(cells, dict):
            raise CarrylensError(f"{source} has no header that says which text is the base. {_FIX}")
        yield cells


def columns_of(pairs: Sequence[TextPair]) -> pd.DataFrame:
    """A row for each pair. A file holds only text, so its further columns become numbers where they can."""
    table, texts = (
        pd.DataFrame([pair.columns for pair in pairs]),
        {name for names in _COLUMNS.values() for name in names if not name.endswith("_idx")},
    )
    for name in (name for name in table if str(name).strip().lower() not in texts):
        with suppress(ValueError, TypeError):
            table[name] = pd.to_numeric(table[name])
    return table


def _is_header(names: Iterable[Any]) -> bool:
    plain = {str(name).strip().lower() for name in names}
    return all(plain.intersection(_COLUMNS[role]) for role in ("base", "source"))


def _pair(number: int, record: Any) -> TextPair:
    if isinstance(record, tuple | list) and 2 <= len(record) <= len(_COLUMNS):
        record = dict(zip(_COLUMNS, record, strict=False))
    if not isinstance(record, Mapping) or not _is_header(record):
        raise CarrylensError(f"Pair {number} does not hold a base and a source. {_FIX}")
    plain = {str(name).strip().lower(): value for name, value in record.items()}
    names = {role: next((name for name in known if name in plain), role) for role, known in _COLUMNS.items()}
    base, source = plain[names["base"]], plain[names["source"]]
    if not (isinstance(base, str) and isinstance(source, str) and base and source):
        raise CarrylensError(f"In pair {number} the base or the source is missing, or is no text. Give both.")
    targets, foils = (_answers(number, names[role], plain.get(names[role])) for role in ("target", "foil"))
    return TextPair(base, source, targets, foils, record)


def _answers(number: int, column: str, cell: Any) -> tuple[Answer, ...]:
    """The columns that are named in the plural hold lists, which a CSV file has as JSON or as Python prints them."""
    if isinstance(cell, str) and column.endswith("answers") and cell.startswith("["):
        try:
            cell = ast.literal_eval(cell)
        except (ValueError, SyntaxError) as error:
            raise CarrylensError(f'In pair {number}, {column} is no list. Write it like [" Mary"].') from error
    listed = [each for each in (cell if pd.api.types.is_list_like(cell) else [cell]) if not _is_empty(each)]
    if column.endswith("_idx"):
        if not all(str(each).strip().isdecimal() for each in listed):
            raise CarrylensError(f"In pair {number}, {column} is {cell!r}. Give the number of a token.")
        return tuple(dict.fromkeys(map(int, listed)))
    if not all(isinstance(each, str) or pd.api.types.is_integer(each) for each in listed):
        raise CarrylensError(f"In pair {number}, {column} is {cell!r}. Give it as text, with its leading space.")
    return tuple(dict.fromkeys(map(str, listed)))


def _is_empty(cell: Any) -> bool:
    return pd.api.types.is_scalar(cell) and (pd.isna(cell) or cell == "")
