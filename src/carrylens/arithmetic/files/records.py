"""A file of any supported format becomes numbered records of text. No number passes through a float on the way."""

import codecs
import csv
import io
import json
import re
import sys
import zipfile
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from carrylens.arithmetic.files.notation import Unreadable
from carrylens.errors import CarrylensError

MAX_BYTES = 256 * 2**20
MAX_NESTING = 32
LINES_FOR_A_HEADER = 20

# A record's line (its row in a sheet, its place in a JSON list), and its cells, its fields, or why it cannot be read.
Record = tuple[int, list[str] | dict[str, str] | Unreadable]

_DELIMITERS = "\t;|,"
_BOMS = [(codecs.BOM_UTF32_LE, "utf-32"), (codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16")]
_EXACT_JSON = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)


class Hints(NamedTuple):
    """What the caller is looking for, which settles the delimiter and which JSON list holds the records."""

    is_header: Callable[[list[str]], bool]
    is_usable: Callable[[list[str] | dict[str, str]], bool]


def read_records(source: str, hints: Hints) -> Iterator[Record]:
    """`source` is a path, or `-` for standard input. The content decides the format, since names often lie."""
    try:
        with nullcontext(sys.stdin.buffer) if source == "-" else Path(source).open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise CarrylensError(
            f"Cannot read {source}: {error.strerror}. Give a file, or - for standard input."
        ) from error
    if len(content) > MAX_BYTES:
        raise CarrylensError(f"{source} is larger than {MAX_BYTES // 2**20} MiB. Split it into smaller files.")
    if content.startswith(b"PK\x03\x04"):
        return _sheet_rows(content, source)
    text = _decode(content, source)
    if re.match(r"\s*(?:\{|\[\s*[\[{\"0-9\]-])", text):
        return _json_records(text, source, hints)
    return _text_rows(text, Path(source).suffix.lower(), hints)


def _decode(content: bytes, source: str) -> str:
    encodings = [encoding for mark, encoding in _BOMS if content.startswith(mark)][:1]
    if not encodings and b"\0" in content[:2]:
        encodings = ["utf-16-be" if content[0] == 0 else "utf-16-le"]
    for encoding in encodings or ("utf-8-sig", "cp1252"):
        try:
            if "\0" not in (text := content.decode(encoding)):
                return text.replace("\r\n", "\n").replace("\r", "\n")
        except UnicodeDecodeError:
            continue
    raise CarrylensError(f"{source} is neither text nor an xlsx workbook. Save it as CSV or xlsx.")


def _text_rows(text: str, suffix: str, hints: Hints) -> Iterator[Record]:
    lines = text.split("\n")
    declared = re.fullmatch(r'\s*"?sep=(.)"? *', lines[0], re.IGNORECASE)
    delimiter = declared[1] if declared else _delimiter(lines, suffix, hints)
    if declared:
        lines[0] = ""
    if delimiter is None:
        yield from ((number, [line]) for number, line in enumerate(lines, 1))
        return
    reader = csv.reader((line + "\n" for line in lines), delimiter=delimiter, skipinitialspace=True, strict=False)
    while True:
        first = reader.line_num + 1
        try:
            yield first, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            yield first, Unreadable(f"the row is not valid CSV ({error})")


def _delimiter(lines: list[str], suffix: str, hints: Hints) -> str | None:
    """The mark that gives a header, or else splits at least half of the lines. None for plain lines."""
    filled = [line.strip(" ") for line in lines[:1000] if line.strip()]
    for line, delimiter in product(filled[:LINES_FOR_A_HEADER], _DELIMITERS):
        if delimiter in line and hints.is_header([cell.strip(' "') for cell in line.split(delimiter)]):
            return delimiter
    numbers = [int(found[1]) for line in filled if (found := re.match(r"([0-9]{1,3}),", line))]
    if 1 < len(numbers) == len(filled) and numbers == list(range(numbers[0], numbers[0] + len(numbers))):
        return ","
    sample = [re.sub(r'"[^"]*"', "q", line) for line in filled]
    for delimiter in _DELIMITERS:
        if 2 * sum(delimiter in line and not hints.is_usable([line]) for line in sample) >= len(sample) > 0:
            return delimiter
    # A table of one column has no delimiter, but may still have quotes.
    return "\x1f" if suffix in (".csv", ".tsv") else None


def _json_records(text: str, source: str, hints: Hints) -> Iterator[Record]:
    try:
        document = _EXACT_JSON.decode(text)
    except RecursionError as error:
        raise _too_deep(source) from error
    except ValueError as error:
        lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
        if all(isinstance(_json_line(line), Unreadable) for _, line in lines[:2]):
            raise CarrylensError(f"{source} is not valid JSON or JSON Lines: {error}. Mend that place.") from error
        return ((number, _json_line(line)) for number, line in lines)
    if isinstance(document, dict) and not hints.is_usable(_json_record(document)):
        lists = [found for found in _lists(document, "", 0, source) if found[1]]
        usable = [found for found in lists if any(hints.is_usable(_json_record(item)) for item in found[1])]
        if len(usable) > 1:
            keys = " and ".join(repr(key) for key, _ in usable[:5])
            raise CarrylensError(f"{source} has several lists of records, under {keys}. Save the one you want alone.")
        document = max(usable or lists, key=lambda found: len(found[1]), default=("", document))[1]
    is_one_record = not isinstance(document, list) or (len(document) > 1 and _is_row(document, hints))
    return enumerate(map(_json_record, [document] if is_one_record else document), 1)


def _is_row(items: list[Any], hints: Hints) -> bool:
    """`[12, 34]` is one record, and `["12+34", "5+6"]` may be two."""
    return hints.is_usable(_json_record(items)) and not hints.is_usable(_json_record(items[0]))


def _json_line(line: str) -> list[str] | dict[str, str] | Unreadable:
    try:
        return _json_record(_EXACT_JSON.decode(line))
    except (ValueError, RecursionError):
        return Unreadable("the line is not valid JSON")


def _lists(value: Any, key: str, depth: int, source: str) -> Iterator[tuple[str, list[Any]]]:
    """The lists under an object's keys, at any depth."""
    if depth > MAX_NESTING:
        raise _too_deep(source)
    if isinstance(value, list):
        yield key, value
    for inner_key, inner in value.items() if isinstance(value, dict) else ():
        yield from _lists(inner, inner_key, depth + 1, source)


def _json_record(item: Any) -> list[str] | dict[str, str]:
    if isinstance(item, dict):
        return {key: _json_cell(value) for key, value in item.items()}
    return [_json_cell(value) for value in item] if isinstance(item, list) else [_json_cell(item)]


def _json_cell(value: Any) -> str:
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str):
        return value[0]
    return value if isinstance(value, str) else "" if value is None else f"<{type(value).__name__}>"


def _too_deep(source: str) -> CarrylensError:
    return CarrylensError(f"{source} is nested more than {MAX_NESTING} deep. Put the problems in a plain list.")


def _sheet_rows(content: bytes, source: str) -> Iterator[Record]:
    # Imported here, since it would slow the start of every other format.
    from openpyxl import load_workbook

    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if sum(member.file_size for member in archive.infolist()) > 2 * MAX_BYTES:
                raise CarrylensError(f"{source} unpacks to more than {MAX_BYTES // 2**19} MiB. Split it.")
        sheets = load_workbook(io.BytesIO(content), read_only=True, data_only=True).worksheets
        for sheet in sheets:
            sheet.reset_dimensions()
        filled = [sheet for sheet in sheets if any(any(row) for row in sheet.iter_rows(values_only=True))]
        if len(filled) > 1:
            names = ", ".join(repr(sheet.title) for sheet in filled)
            raise CarrylensError(
                f"{source} has several sheets with data ({names}). Save the one with the problems alone."
            )
        for number, row in enumerate(filled[0].iter_rows(values_only=True) if filled else (), 1):
            yield number, [_sheet_cell(value) for value in row]
    except (zipfile.BadZipFile, KeyError, ValueError, OSError, SyntaxError) as error:
        raise CarrylensError(f"{source} is not a whole xlsx workbook. Save it again, as xlsx or CSV.") from error


def _sheet_cell(value: object) -> str:
    if isinstance(value, int | float) and abs(value) >= 10**15:
        # A numeric cell keeps 15 digits, whatever it shows; in this form it is refused as rounded.
        return f"{value:.5E}"
    return "" if value is None else str(value)
