"""Plain lines, CSV and its kin, workbooks and Parquet. A slow library is imported only when it is needed."""

import csv
import io
import re
import zipfile
from collections.abc import Iterator
from itertools import product
from typing import Any

from carrylens.errors import CarrylensError
from carrylens.tasks.files.entries import (
    LINES_FOR_A_HEADER,
    MAX_BYTES,
    MAX_RECORDS,
    Document,
    Entry,
    Formatted,
    Hints,
    Unreadable,
    check_count,
)

MAX_LINE = 2**17
_DELIMITERS = "\t;|,"
_LINES_SAMPLED = 200
_QUOTED_TSV = re.compile(r'(?:(?:"(?:[^"]|"")*+"|[^"\t\n]*+)(?:[\t\n]|\Z))*+')


def split_lines(text: str, source: str) -> list[str]:
    """The limits are checked first, since they are what keeps the rest quick."""
    if text.count("\n") > 3 * MAX_RECORDS:
        raise CarrylensError(f"{source} has more than {3 * MAX_RECORDS:,} lines. Split it into smaller files.")
    lines = text.split("\n")
    check_count(sum(bool(line.strip()) for line in lines), source)
    if len(longest := max(lines, key=len)) > MAX_LINE:
        raise CarrylensError(
            f"Line {lines.index(longest) + 1} of {source} has more than {MAX_LINE:,} characters. Put each record on a "
            "line of its own."
        )
    return lines


def text_rows(lines: list[str], suffix: str, hints: Hints) -> Iterator[Entry]:
    declared = re.fullmatch(r'\s*"?sep=(.)"? *', lines[0], re.IGNORECASE)
    delimiter = declared[1] if declared else _delimiter(lines, suffix, hints)
    if declared:
        lines[0] = ""
    if delimiter is None:
        yield from ((number, [line]) for number, line in enumerate(lines, 1))
        return
    if delimiter == "\t" and hints.is_verbatim and _quotes_are_text(lines):
        yield from ((number, line.split("\t")) for number, line in enumerate(lines, 1))
        return
    ended = (line + "\n" for line in lines)
    reader = csv.reader(ended, delimiter=delimiter, skipinitialspace=not hints.is_verbatim, strict=hints.is_verbatim)
    while True:
        first = reader.line_num + 1
        try:
            yield first, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            yield first, Unreadable(f"the row is not valid CSV ({error}); inside a quoted cell, write each quote twice")


def _quotes_are_text(lines: list[str]) -> bool:
    """Programs quote the cells of a TSV file as they do those of a CSV file, and people do not."""
    if not _QUOTED_TSV.fullmatch("\n".join(lines)):
        return True
    rows = [line.split("\t") for line in lines if line]
    if len(set(map(len, rows))) > 1 or any(cell.startswith('"') for cell in rows[0]):
        return False
    quoted = [cell for row in rows for cell in row if cell.startswith('"')]
    if any(len(cell) == 1 or not cell.endswith('"') for cell in quoted):
        return True
    if needless := [cell for cell in quoted if not re.search(r'^ | $|[",]|^$', cell[1:-1])]:
        raise CarrylensError(
            f"The cell {needless[0][:60]} may be a quoted cell, or a text in quotation marks. Save the file as CSV."
        )
    return False


def _delimiter(lines: list[str], suffix: str, hints: Hints) -> str | None:
    """Return the mark that gives a header, or else splits at least half of the lines. None for plain lines."""
    filled = [line.strip(" ") for line in lines[:1000] if line.strip()][:_LINES_SAMPLED]
    for line, delimiter in product(filled[:LINES_FOR_A_HEADER], _DELIMITERS):
        if delimiter in line and hints.is_header([cell.strip(' "') for cell in line.split(delimiter)]):
            return delimiter
    # Rows that count up start with their number, unless a second comma shows that commas group digits.
    numbers = [int(found[1]) for line in filled if (found := re.fullmatch(r"([0-9]{1,3}),(?!0[0-9])[^,]*", line))]
    if 1 < len(numbers) == len(filled) and numbers == list(range(numbers[0], numbers[0] + len(numbers))):
        return ","
    sample = [re.sub(r'"[^"]*"', "q", line) for line in filled]
    for delimiter in _DELIMITERS:
        if 2 * sum(delimiter in line and not hints.is_usable([line]) for line in sample) >= len(sample) > 0:
            return delimiter
    # A table of one column has no delimiter, but may still have quotes.
    return "\x1f" if suffix in (".csv", ".tsv") else None


# A spreadsheet shows a longer number with an exponent.
_DIGITS_SHOWN = 11


def workbook(content: bytes, source: str) -> Document:
    from openpyxl import load_workbook

    damage = (zipfile.BadZipFile, KeyError, ValueError, OSError, SyntaxError)
    damaged = CarrylensError(f"{source} is not a whole xlsx workbook. Save it again, as xlsx or CSV.")

    def rows(sheet: Any) -> Iterator[Entry]:
        try:
            for number, row in enumerate(sheet.iter_rows(), 1):
                check_count(number, source)
                yield number, list(map(_shown, row))
        except damage as error:
            raise damaged from error

    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            _check_unpacked(sum(member.file_size for member in archive.infolist()), source)
        sheets = load_workbook(io.BytesIO(content), read_only=True, data_only=True).worksheets
    except damage as error:
        raise damaged from error
    for sheet in sheets:
        sheet.reset_dimensions()
    filled = [sheet for sheet in sheets if any(any(cells) for _, cells in rows(sheet))]  # type: ignore[arg-type]
    if len(filled) > 1:
        names = ", ".join(repr(sheet.title) for sheet in filled)
        raise CarrylensError(f"{source} has several sheets with data ({names}). Save the one you want alone.")
    return Document(rows(filled[0]), [filled[0].title]) if filled else Document(iter(()))


def parquet(content: bytes, source: str) -> Document:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    def rows() -> Iterator[dict[str, Any]]:
        try:
            about = (file := ParquetFile(io.BytesIO(content))).metadata
            check_count(about.num_rows, source)
            _check_unpacked(sum(about.row_group(at).total_byte_size for at in range(about.num_row_groups)), source)
            unpacked = 0
            for batch in file.iter_batches(256):
                # A value that repeats is stored once, so only reading shows the true size.
                _check_unpacked(unpacked := unpacked + batch.nbytes, source)
                yield from map(_as_text, batch.to_pylist())
        except (pyarrow.ArrowException, OSError) as error:
            raise CarrylensError(f"{source} is not a whole Parquet file. Fetch or save it again.") from error

    return Document(enumerate(rows(), 1))


def _check_unpacked(size: int, source: str) -> None:
    if size > MAX_BYTES:
        raise CarrylensError(f"{source} unpacks to more than {MAX_BYTES // 2**20} MiB. Split it into smaller files.")


def _shown(cell: Any) -> str:
    """Read a workbook's cell. Only a text, or a short whole number without a format, is shown just as it is stored."""
    from openpyxl.utils.escape import unescape

    if isinstance(cell.value, str) and cell.data_type != "e":
        return unescape(cell.value).replace("\r\n", "\n")
    text = _as_text(cell.value, is_float=True)
    is_plain = cell.data_type == "n" and cell.number_format in ("General", "@", "0") and len(text) <= _DIGITS_SHOWN
    return text if is_plain or not text else Formatted(text)


def _as_text(value: Any, is_float: bool = False) -> Any:
    """With `is_float`, a whole number has been stored as a float too."""
    if isinstance(value, dict):
        return {str(key): _as_text(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_as_text, value))
    if isinstance(value, int | float) and (is_float or isinstance(value, float)) and abs(value) >= 10**15:
        # A float keeps 15 digits, whatever it shows; in this form it is refused as rounded.
        return Formatted(f"{value:.5E}")
    if value is None:
        return ""
    return str(value) if type(value) in (str, int) else Formatted(value)
