"""Charts as SVG, PNG and PDF that fit their column, and tables as CSV and LaTeX, for a paper of one's own."""

import re
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import pandas as pd
import vl_convert

from carrylens.report.characters import escaped
from carrylens.report.drawing import Figure
from carrylens.report.latex import floating, references, tabular
from carrylens.report.write_up import RunReport
from carrylens.storage import CHARTS, check_ending, write_atomically

Spec = dict[str, Any]
# Breaks a label into lines of about so many letters.
_WRAPPED = r"split(trim(replace(datum.label, regexp('(.{1,17})( |$)', 'g'), '$1\n')), '\n')"
_TRIES = 4


def stacked(spec: Any) -> Any:
    """Return the chart with its panels one under another, its row labels wrapped, and its legends in short rows."""
    if isinstance(spec, list):
        return list(map(stacked, spec))
    if not isinstance(spec, dict):
        return spec
    found = {key: part if key in ("datasets", "data") else stacked(part) for key, part in spec.items()}
    if "hconcat" in found:
        found["vconcat"] = found.pop("hconcat")
    if "concat" in found or "facet" in found:
        found["columns"] = 1
    if isinstance(legend := found.get("legend"), dict) and "field" in found:
        longest = max(map(len, map(str, found.get("scale", {}).get("domain", [""]))))
        found["legend"] = legend | ({"columns": 1 if longest > 18 else 2} if "columns" in legend else {})
    if found.get("type") == "nominal" and (axis := found.get("axis")) and "labelPadding" in axis:
        found["axis"] = {"labelExpr": _WRAPPED} | axis
    if "config" in found:
        found["config"] = found["config"] | {
            "legend": found["config"].get("legend", {}) | {"layout": {"top": {"direction": "vertical"}}}
        }
    return found


def scaled(spec: Any, factor: float) -> Any:
    """Only the plots' widths change."""
    if isinstance(spec, list):
        return [scaled(part, factor) for part in spec]
    if not isinstance(spec, dict):
        return spec
    found = {key: part if key in ("datasets", "data", "mark") else scaled(part, factor) for key, part in spec.items()}
    return found | ({"width": round(found["width"] * factor)} if isinstance(found.get("width"), int | float) else {})


def size_of(spec: Spec) -> tuple[float, float]:
    found = re.search(r'width="([0-9.]+)" height="([0-9.]+)"', vl_convert.vegalite_to_svg(spec))
    assert found is not None
    return float(found[1]), float(found[2])


def fitted(spec: Spec, width: float) -> tuple[Spec, float]:
    """Return the specification for a place of so many pixels, and its height there."""
    spec = stacked(spec) if size_of(spec)[0] > 1.15 * width else spec
    for _ in range(_TRIES):
        if (size := size_of(spec))[0] <= width:
            break
        spec = scaled(spec, (width / size[0]) ** 1.3 * 0.99)
    return spec, size[1]


# Contents by file name.
Files = dict[str, bytes | str]
_CHARTS: dict[str, Any] = {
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
    judged = [each for each in run.verdicts if each.verdict != "not measured"]
    brief = [(each.claim, each.verdict, each.checks[0].reading if each.checks else "") for each in judged]
    caption = "The figure is that of each claim's first check, with its 95% interval."
    verdicts = Figure("verdicts", "Verdicts", caption, pd.DataFrame(brief, columns=["claim", "verdict", "figure"]))
    files: Files = {"verdicts.csv": as_csv(table, run.model_name), "verdicts.tex": tabular(verdicts.table, short=True)}
    floats = [floating(verdicts, False)]
    for figure in run.figures:
        figure, is_wide = laid_out(figure, column_width)
        files |= figure_files(figure, run.model_name)
        floats.append(floating(figure, is_wide))
    source = (
        r", which implements the methods of~\cite{stochastic-parrot}"
        if any(each.paper for each in run.verdicts)
        else ""
    )
    cited = rf"We used carrylens~\cite{{carrylens}}{source}."
    files["figures.tex"] = "\n".join(floats)
    files["methods.tex"] = f"{cited}\n{escaped(run.methods)}\n"
    files["references.bib"] = references()
    return files


def figure_files(figure: Figure, model: str = "") -> Files:
    """Return the figure in each of its formats. Its table in LaTeX is cut to what fits a float."""
    charts = {figure.name + suffix: _CHARTS[suffix](figure.spec) for suffix in CHARTS if figure.chart is not None}
    tables = {
        f"{figure.name}.csv": as_csv(figure.table, model),
        f"{figure.name}.tex": tabular(figure.table, short=True),
    }
    return tables | charts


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
    """Write the chart or its whole table, in the format that the path's ending names."""
    suffix = check_ending(path, figure.chart is not None)
    if suffix in CHARTS:
        write_atomically(path, _CHARTS[suffix](figure.spec))
    else:
        write_atomically(path, as_csv(figure.table) if suffix == ".csv" else tabular(figure.table))


def as_csv(table: pd.DataFrame, model: str = "") -> str:
    """Return a table's text. A last column names the `model`, since a file travels without its page."""
    named = table.assign(of_model=model) if model else table
    return named.map(_as_text).rename(columns=_as_text).to_csv(index=False)


def _as_text(cell: object) -> object:
    """A spreadsheet would run a cell that starts like a formula."""
    is_formula = isinstance(cell, str) and len(cell.strip()) > 1 and cell.lstrip()[0] in "=+-@"
    return f"'{cell}" if is_formula and not str(cell)[1:].isdigit() else cell
