"""Finishing a run's folder, and the calls on finished ones. They need no model, and do not import torch."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from carrylens.api.results import Study, Tuning, Variable
from carrylens.errors import CarrylensError
from carrylens.report.export import Files, all_files, figure_files, laid_out
from carrylens.report.page import labels, page_of
from carrylens.report.write_up import RunReport, WriteUp
from carrylens.storage import Destination, PathLike, check_name, write_atomically
from carrylens.study.design import in_order
from carrylens.study.experiment import Experiment
from carrylens.study.folder import RunFolder, read_run
from carrylens.study.manifest import CIRCUIT, STUDY, TASK, TUNING, VARIABLE, keep_as_stored
from carrylens.study.record import Record, kind_named

PAGE = "report.html"
_COMPARISON = "comparison.html"
_RESULTS = {STUDY: Study, TASK: Study, CIRCUIT: Study, VARIABLE: Variable, TUNING: Tuning}


def open_study(folder: PathLike) -> Study:
    """Read a finished run folder. That of a tuning gives a `Tuning`."""
    path = Path(folder)
    record = read_run(folder)
    return _RESULTS[record.manifest.kind](path, record, partial(stored_report, path, record))


def write_report(
    folders: PathLike | Sequence[PathLike],
    *,
    out: PathLike | None = None,
    export: PathLike | None = None,
    column_width: float | None = None,
) -> Path:
    """Write one run's page again, or several runs in the same charts, and return its path.

    The page goes to `out`: by default the run's own report.html, or comparison.html for several. With `export`, every
    chart and table is also written to that folder, in a numbered subfolder for each of several runs. With
    a `column_width` in millimetres, the charts are laid out so that their text is legible at that width.
    """
    paths = [Path(folders)] if isinstance(folders, str | os.PathLike) else [Path(folder) for folder in folders]
    if not paths:
        raise CarrylensError("There is no run to report on. Give the --out folder of a study.")
    if out is not None and Path(out).suffix.lower() not in (".html", ".htm"):
        raise CarrylensError(f"The report is a web page, so it is not written to {out}. End the name with .html.")
    if column_width is not None and (export is None or not 50 <= column_width <= 400):
        raise CarrylensError(
            "A column's width is for --export, and is given in millimetres, from 50 to 400, such as 84."
        )
    records = [read_run(path) for path in paths]
    if len(kinds := {record.manifest.kind for record in records}) > 1:
        raise CarrylensError(
            "These runs are of different kinds, and have no figures in common. To compare a tuned model with another, "
            "study each of them in the same way."
        )
    reports = list(map(stored_report, paths, records))
    if len({report.folder for report in reports}) < len(paths):
        raise CarrylensError("One run is named twice. Give each folder once.")
    joint = list(kind_named(kinds.pop()).joint_figures(records, labels(reports))) if len(paths) > 1 else []
    owner = " ".join(sorted(report.id for report in reports))
    files: Files = {}
    if export is not None:
        for number, (path, report) in enumerate(zip(paths, reports, strict=True), 1):
            place = "" if len(paths) == 1 else f"{number}-{path.resolve().name}/"
            files |= {place + name: content for name, content in all_files(report, column_width).items()}
        for figure in joint:
            files |= figure_files(laid_out(figure, column_width)[0])
        Destination(Path(export), owner).check(files)
    if out is not None:
        page = Path(out)
        if page.resolve() == (paths[0] / PAGE).resolve():
            keep_as_stored(RunFolder(paths[0]))
        write_atomically(page, page_of(reports, joint))
    elif len(paths) > 1:
        page = Path(_COMPARISON)
        Destination(Path(), owner).write({_COMPARISON: page_of(reports, joint)})
    else:
        page = paths[0] / PAGE
        RunFolder(paths[0]).write_files({PAGE: page_of(reports)})
    if export is not None:
        Destination(Path(export), owner).write(files)
    return page


def finish(folder: RunFolder, own: Sequence[Experiment], tables: Mapping[str, pd.DataFrame], **sections: Any) -> Study:
    """Store the tables and what each experiment makes of them, then write the page."""
    folder.finish(tables, **sections)
    record = Record(folder.manifest, tables)
    report = stored_report(folder.path, record, own)
    running = {each.name for each in own}
    # Drawn before anything more is stored, so that figures whose names clash are refused.
    _ = report.figures
    experiments = in_order(record.kind.experiments, own)
    files = {
        name: content
        for each in experiments
        for made in each.results("files", record)
        for name, content in made.items()
    }
    folder.write_files({**files, PAGE: page_of([report])})
    for name, entry in folder.manifest.experiments.items():
        if name in report.write_ups and (name in running or not entry.code):
            report.write_ups[name].save(_write_up_path(folder.path, name))
    return _RESULTS[folder.manifest.kind](folder.path, record, lambda: report)


def stored_report(path: Path, record: Record, own: Sequence[Experiment] = ()) -> RunReport:
    """An experiment whose code is at hand speaks from the tables. For any other, the folder has what it said."""
    manifest = record.manifest
    running = {each.name for each in own}
    users = {name for name, entry in manifest.experiments.items() if entry.code}
    at_hand = in_order([each for each in record.kind.experiments if each.name not in users - running], own)
    try:
        write_ups = {each.name: WriteUp.of(each, record) for each in at_hand}
    except KeyError as error:
        if manifest.id:
            raise
        # Without an id the tables have no stamp, so one that was swapped shows only in the columns that it lacks.
        raise CarrylensError(f"A table in {path} lacks {error}. Run its command again to mend it.") from error
    for name in manifest.experiments:
        is_finished = set(manifest.experiments[name].tables) <= set(record.tables)
        if name in users - write_ups.keys() and is_finished and (stored := _write_up_path(path, name)).exists():
            write_ups[name] = WriteUp.load(stored)
    return RunReport(manifest, write_ups, folder=path.resolve())


def _write_up_path(folder: Path, name: str) -> Path:
    check_name(name, "experiment")
    return folder / "experiments" / f"{name}.json"
