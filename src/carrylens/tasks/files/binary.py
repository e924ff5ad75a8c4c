"""Workbooks and Parquet. Their libraries are imported when they are needed, since they are slow to load."""

import io
import zipfile
from collections.abc import Iterator
from typing import Any

from carrylens.errors import CarrylensError
from carrylens.tasks.files.entries import MAX_BYTES, Document, Entry, Formatted, check_count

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
