"""Charts as SVG, PNG and PDF, and tables as CSV and LaTeX, for a paper of one's own."""

from dataclasses import asdict
from pathlib import Path

import pandas as pd
import vl_convert

from carrylens.report.drawing import Figure
from carrylens.report.endings import CHARTS, TABLES, check_ending
from carrylens.report.write_up import RunReport
from carrylens.storage import write_atomically

_CHARTS = {
    ".svg": vl_convert.vegalite_to_svg,
    ".png": lambda spec: vl_convert.vegalite_to_png(spec, scale=2),
    ".pdf": vl_convert.vegalite_to_pdf,
}


def export_all(run: RunReport, folder: Path) -> None:
    table = pd.DataFrame(asdict(verdict) | {"evidence": " ".join(verdict.evidence)} for verdict in run.verdicts)
    for figure in (Figure("verdicts", "Verdicts", "", table), *run.figures):
        export_each_way(figure, folder)


def export_each_way(figure: Figure, folder: Path) -> None:
    for suffix in TABLES + CHARTS * (figure.chart is not None):
        export(figure, folder / f"{figure.name}{suffix}")


def export(figure: Figure, path: Path) -> None:
    """The path's ending chooses the format."""
    suffix = check_ending(path, figure.chart is not None)
    if suffix == ".csv":
        write_atomically(path, figure.table.map(_as_text).to_csv(index=False))
    elif suffix == ".tex":
        style = figure.table.style.format(precision=4, na_rep="", escape="latex").format_index(escape="latex", axis=1)
        write_atomically(path, style.hide().to_latex(hrules=True))
    else:
        write_atomically(path, _CHARTS[suffix](figure.spec))  # type: ignore[operator]


def _as_text(cell: object) -> object:
    """A spreadsheet would run a cell that starts like a formula."""
    is_formula = isinstance(cell, str) and len(cell.strip()) > 1 and cell.lstrip()[0] in "=+-@"
    return f"'{cell}" if is_formula and not str(cell)[1:].isdigit() else cell
