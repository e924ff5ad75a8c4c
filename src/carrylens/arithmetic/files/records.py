"""A file of any supported format becomes numbered records of text. No number passes through a float on the way."""

import codecs
import csv
import io
import json
import re
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from carrylens.arithmetic.files.notation import Unreadable, read_problem
from carrylens.errors import CarrylensError

MAX_BYTES = 256 * 2**20
MAX_NESTING = 32

# A record's line (its row in a sheet, its place in a JSON list), and its cells, its fields, or why it cannot be read.
Record = tuple[int, list[str] | dict[str, str] | Unreadable]

_BOMS = [(codecs.BOM_UTF32_LE, "utf-32"), (codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16")]
_EXACT_JSON = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)


def read_records(source: str) -> Iterator[Record]:
    """`source` is a path, or `-` for standard input. The content decides the format, since names often lie."""
    try:
        with sys.stdin.buffer if source == "-" else Path(source).open("rb") as file:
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
        return _json_records(text, source)
    return _text_rows(text, Path(source).suffix.lower())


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


def _text_rows(text: str, suffix: str) -> Iterator[Record]:
    lines = text.split("\n")
    declared = re.fullmatch(r'\s*"?sep=(.)"? *', lines[0], re.IGNORECASE)
    delimiter = declared[1] if declared else _delimiter(lines, suffix)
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


def _delimiter(lines: list[str], suffix: str) -> str | None:
    """The mark that splits at least half of the lines, or None for plain lines."""
    sample = [re.sub(r'"[^"]*"', "q", line.strip(" ")) for line in lines[:1000] if line.strip()]
    for delimiter in "\t;|,":
        split = sum(delimiter in line and not _is_one_problem(line, delimiter) for line in sample)
        if 2 * split >= len(sample) > 0:
            return delimiter
    # A table of one column has no delimiter, but may still have quotes.
    return "\x1f" if suffix in (".csv", ".tsv") else None


def _is_one_problem(line: str, delimiter: str) -> bool:
    """`1,200+34` is one problem, but `60+40,100` is a problem and its answer."""
    try:
        read_problem(line)
    except Unreadable:
        return False
    first, _, last = line.rpartition(delimiter)
    try:
        return read_problem(first)[0].answer != last.strip()
    except Unreadable:
        return True


def _json_records(text: str, source: str) -> Iterator[Record]:
    try:
        document = _EXACT_JSON.decode(text)
    except RecursionError as error:
        raise _too_deep(source) from error
    except ValueError as error:
        lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
        if all(isinstance(_json_line(line), Unreadable) for _, line in lines[:2]):
            raise CarrylensError(f"{source} is not valid JSON or JSON Lines: {error}. Mend that place.") from error
        return ((number, _json_line(line)) for number, line in lines)
    items = _record_list(document, 0, source)
    return enumerate(map(_json_record, [document] if items is None else items), 1)


def _json_line(line: str) -> list[str] | dict[str, str] | Unreadable:
    try:
        return _json_record(_EXACT_JSON.decode(line))
    except (ValueError, RecursionError):
        return Unreadable("the line is not valid JSON")


def _record_list(value: Any, depth: int, source: str) -> list[Any] | None:
    """The document's records: itself if it is a list of them, or else the longest such list under its keys."""
    if depth > MAX_NESTING:
        raise _too_deep(source)
    if isinstance(value, list):
        is_one_row = bool(value) and all(
            isinstance(item, str) and not re.search(r"[0-9]\D*[-+a-z]\D*[0-9]", item) for item in value
        )
        return None if is_one_row else value
    found = [_record_list(inner, depth + 1, source) for inner in value.values()] if isinstance(value, dict) else []
    return max(filter(None, found), key=len, default=None)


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
