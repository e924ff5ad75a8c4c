"""Calls on finished runs. They need no model, and do not import torch."""

import os
from collections.abc import Sequence
from pathlib import Path

from carrylens.api.inputs import PathLike
from carrylens.api.results import Study, Tuning
from carrylens.errors import CarrylensError
from carrylens.report.export import export_all, export_each_way
from carrylens.report.page import joint_figure, write_page
from carrylens.study.folder import Record


def open_study(folder: PathLike) -> Study:
    """Read a finished run folder. That of a tuning gives a `Tuning`."""
    record = Record.read(folder)
    return (Tuning if record.is_tuning else Study)(Path(folder), record)


def write_report(
    folders: PathLike | Sequence[PathLike], *, out: PathLike | None = None, export: PathLike | None = None
) -> Path:
    """Write one run's page again, or several runs side by side, and return its path.

    The page goes to `out`: by default the run's own report.html, or comparison.html for several. With `export`, every
    chart and table is also written to that folder, in a numbered subfolder for each of several runs.
    """
    paths = [Path(folders)] if isinstance(folders, str | os.PathLike) else [Path(folder) for folder in folders]
    if not paths:
        raise CarrylensError("There is no run to report on. Give the --out folder of a study.")
    if out is not None and Path(out).suffix.lower() not in (".html", ".htm"):
        raise CarrylensError(f"The report is a web page, so it is not written to {out}. End the name with .html.")
    records = [Record.read(path) for path in paths]
    page = Path(out) if out is not None else paths[0] / "report.html" if len(paths) == 1 else Path("comparison.html")
    write_page(records, page)
    if export is not None:
        for number, (path, record) in enumerate(zip(paths, records, strict=True), 1):
            export_all(record, Path(export) / ("" if len(paths) == 1 else f"{number}-{path.resolve().name}"))
        if shared := joint_figure(records):
            export_each_way(shared, Path(export))
    return page
