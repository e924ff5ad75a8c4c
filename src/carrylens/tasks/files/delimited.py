"""Plain lines, CSV and its kin."""

import csv
import re
from collections.abc import Iterator
from itertools import product

from carrylens.errors import CarrylensError
from carrylens.tasks.files.entries import LINES_FOR_A_HEADER, MAX_RECORDS, Entry, Hints, Unreadable, check_count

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
