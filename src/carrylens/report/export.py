"""Charts as SVG, PNG and PDF, and tables as CSV and LaTeX, for a paper of one's own."""

from dataclasses import asdict, replace
from pathlib import Path

import pandas as pd
import vl_convert

from carrylens.outputs import CHARTS, TABLES, check_ending
from carrylens.report.characters import escaped
from carrylens.report.drawing import Figure
from carrylens.report.fitting import fitted
from carrylens.report.latex import floating, references, tabular
from carrylens.report.write_up import RunReport
from carrylens.storage import write_atomically

# Contents by file name.
Files = dict[str, bytes | str]
_CHARTS = {
    ".svg": vl_convert.vegalite_to_svg,
    ".png": lambda spec: vl_convert.vegalite_to_png(spec, scale=2),
    ".pdf": vl_convert.vegalite_to_pdf,
}


# So many pixels to the millimetre set the charts' text at 7 points.
_PIXELS = 72 / 25.4 * 12 / 7
_TALLEST = 2.2


def all_files(run: RunReport, column_width: float | None = None) -> Files:
    table = pd.DataFrame(asdict(verdict) | {"evidence": " ".join(verdict.evidence)} for verdict in run.verdicts)
    table = table.drop(columns=["figure", "checks"], errors="ignore")
    caption = "Each check's figure has its 95% interval in brackets."
    verdicts = Figure("verdicts", "Verdicts", caption, table.reindex(columns=["claim", "verdict", "evidence"]))
    files: Files = {"verdicts.csv": as_csv(table), "verdicts.tex": tabular(verdicts.table)}
    floats = [floating(verdicts, False)]
    for figure in run.figures:
        figure, is_wide = laid_out(figure, column_width)
        files |= figure_files(figure)
        floats.append(floating(figure, is_wide))
    source = r", which implements the methods of~\cite{stochastic-parrot}" if run.subject == "sums" else ""
    cited = rf"We used carrylens~\cite{{carrylens}}{source}."
    files["figures.tex"] = "\n".join(floats)
    files["methods.tex"] = f"{cited}\n{escaped(run.methods)}\n"
    files["references.bib"] = references()
    return files


def figure_files(figure: Figure) -> Files:
    """Return the figure in each of its formats."""
    suffixes = TABLES if figure.chart is None else TABLES + CHARTS
    return {figure.name + suffix: _content(figure, suffix, short=True) for suffix in suffixes}


def laid_out(figure: Figure, column_width: float | None) -> tuple[Figure, bool]:
    """Return the figure for a column of so many millimetres, and whether it is too tall for one, and so takes two."""
    if column_width is None or figure.chart is None:
        return figure, True
    width = column_width * _PIXELS
    spec, height = fitted(figure.spec, width)
    is_wide = height > _TALLEST * width or figure.spec.get("usermeta", {}).get("least_width", 0) > width
    if is_wide:
        spec = fitted(figure.spec, 2 * width)[0]
    return replace(figure, chart=spec), is_wide


def export(figure: Figure, path: Path) -> None:
    """The path's ending chooses the format."""
    write_atomically(path, _content(figure, check_ending(path, figure.chart is not None), short=False))


def as_csv(table: pd.DataFrame) -> str:
    return table.map(_as_text).rename(columns=_as_text).to_csv(index=False)


def _content(figure: Figure, suffix: str, short: bool) -> bytes | str:
    """Return the content of a figure's file. `short` cuts a table in LaTeX to what fits a page."""
    if suffix in CHARTS:
        return _CHARTS[suffix](figure.spec)  # type: ignore[operator]
    return as_csv(figure.table) if suffix == ".csv" else tabular(figure.table, short)


def _as_text(cell: object) -> object:
    """A spreadsheet would run a cell that starts like a formula."""
    is_formula = isinstance(cell, str) and len(cell.strip()) > 1 and cell.lstrip()[0] in "=+-@"
    return f"'{cell}" if is_formula and not str(cell)[1:].isdigit() else cell
