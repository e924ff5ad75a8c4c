"""Charts as SVG, PNG and PDF, and tables as CSV and LaTeX, for a paper of one's own."""

from dataclasses import asdict, replace
from pathlib import Path

import pandas as pd
import vl_convert

from carrylens.report.drawing import Figure
from carrylens.report.endings import CHARTS, TABLES, check_ending
from carrylens.report.fitting import fitted
from carrylens.report.latex import escaped, floating, references, tabular
from carrylens.report.write_up import RunReport
from carrylens.storage import write_atomically

_CHARTS = {
    ".svg": vl_convert.vegalite_to_svg,
    ".png": lambda spec: vl_convert.vegalite_to_png(spec, scale=2),
    ".pdf": vl_convert.vegalite_to_pdf,
}


# So many pixels to the millimetre set the charts' text at 7 points.
_PIXELS = 72 / 25.4 * 12 / 7
_TALLEST = 2.2


def export_all(run: RunReport, folder: Path, column_width: float | None = None) -> None:
    """With a `column_width` in millimetres, a chart is laid out for one column, or for two if it is too tall."""
    table = pd.DataFrame(asdict(verdict) | {"evidence": " ".join(verdict.evidence)} for verdict in run.verdicts)
    table = table.drop(columns=["figure", "checks"], errors="ignore")
    verdicts = Figure("verdicts", "Verdicts", "Each check's figure has its 95% interval in brackets.", table)
    floats = [export_each_way(figure, folder, column_width) for figure in run.figures]
    export(verdicts, folder / "verdicts.csv")
    verdicts = replace(verdicts, table=table.reindex(columns=["claim", "verdict", "evidence"]))
    export(verdicts, folder / "verdicts.tex")
    write_atomically(folder / "figures.tex", "\n".join([floating(verdicts, False), *floats]))
    cited = r"We used carrylens~\cite{carrylens}, which implements the methods of~\cite{stochastic-parrot}."
    write_atomically(folder / "methods.tex", f"{cited}\n{escaped(run.methods)}\n")
    write_atomically(folder / "references.bib", references())


def export_each_way(figure: Figure, folder: Path, column_width: float | None = None) -> str:
    """It returns the figure's float."""
    is_wide = column_width is None
    if column_width is not None and figure.chart is not None:
        spec, height = fitted(figure.spec, width := column_width * _PIXELS)
        if is_wide := height > _TALLEST * width or figure.spec.get("usermeta", {}).get("least_width", 0) > width:
            spec = fitted(figure.spec, 2 * width)[0]
        figure = replace(figure, chart=spec)
    for suffix in TABLES + CHARTS * (figure.chart is not None):
        export(figure, folder / f"{figure.name}{suffix}", short=True)
    return floating(figure, is_wide)


def export(figure: Figure, path: Path, short: bool = False) -> None:
    """The path's ending chooses the format. `short` cuts a table in LaTeX to what fits a page."""
    suffix = check_ending(path, figure.chart is not None)
    if suffix in TABLES:
        write_atomically(path, as_csv(figure.table) if suffix == ".csv" else tabular(figure.table, short))
    else:
        write_atomically(path, _CHARTS[suffix](figure.spec))  # type: ignore[operator]


def as_csv(table: pd.DataFrame) -> str:
    return table.map(_as_text).to_csv(index=False)


def _as_text(cell: object) -> object:
    """A spreadsheet would run a cell that starts like a formula."""
    is_formula = isinstance(cell, str) and len(cell.strip()) > 1 and cell.lstrip()[0] in "=+-@"
    return f"'{cell}" if is_formula and not str(cell)[1:].isdigit() else cell
