"""A figure, and the few kinds of chart that most figures are. Every frame has value, low, high and n columns."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from html import escape
from math import ceil
from typing import Any

import altair as alt
import numpy as np
import pandas as pd
import vl_convert

from carrylens.errors import CarrylensError
from carrylens.report.characters import drawable
from carrylens.storage import check_name
from carrylens.study.intervals import Estimate, summarise

WIDTH = 680
_NAMES_ACROSS = 16
# Altair refuses to write a chart of a longer data frame, but not one that holds its data already.
_MOST_ROWS_FOR_ALTAIR = 5000
# A unit, like a number's format: hundredths of probability.
POINTS = "points"
# Okabe and Ito's colours, which stay apart for colour-blind readers.
BLUE = "#0072b2"
RED = "#d55e00"
GREEN = "#009e73"
ORANGE = "#e69f00"
PINK = "#cc79a7"
SKY = "#56b4e9"
GREY = "#7b8490"
_BY_NAME = {"blue": BLUE, "red": RED, "green": GREEN, "orange": ORANGE, "pink": PINK, "sky": SKY, "grey": GREY}
PALETTE = (BLUE, RED, GREEN, ORANGE, PINK, SKY, "#222222", GREY)
_FONT = "Helvetica, Arial, Liberation Sans, sans-serif"
_THEME = {
    "font": _FONT,
    "view": {"stroke": None},
    "concat": {"spacing": 30},
    "title": {"fontSize": 13},
    "axis": {
        "labelFontSize": 12,
        "titleFontSize": 12,
        "titleFontWeight": "normal",
        "gridColor": "#eceff2",
        "labelLimit": 320,
        "labelSeparation": 4,
    },
    "legend": {"labelFontSize": 12, "titleFontSize": 12, "orient": "top", "labelLimit": 320, "symbolOpacity": 1},
    "header": {"labelFontSize": 13, "labelFontWeight": "bold", "title": None, "labelLimit": 400},
}


@dataclass(frozen=True)
class Figure:
    """A chart with its caption and its table.

    `table` holds the numbers behind `chart`, an Altair chart. A figure without a chart is shown as its table.
    """

    name: str
    title: str
    caption: str
    table: pd.DataFrame
    chart: Any = None

    def __post_init__(self) -> None:
        check_name(self.name, "figure")
        if not isinstance(self.table, pd.DataFrame) or not isinstance(self.chart, alt.TopLevelMixin | dict | None):
            raise CarrylensError(
                f"The figure {self.name} needs a data frame as its table, and an Altair chart or None."
            )

    @classmethod
    def of_means(cls, name: str, title: str, caption: str, rows: pd.DataFrame, *, by: str, column: str) -> "Figure":
        """Draw a dot and a 95% interval for the mean of `column`, for each value of `by`."""
        # A chart reads a dot, a colon or a quote in a column's name as syntax, so it gets names of its own.
        means = summarise(
            pd.DataFrame({"label": rows[by], "measured": rows[column]}), ["label"], "measured", Estimate.mean
        )
        shown = means.assign(measure=column)
        chart = dots(shown, "label", "measure", column, shares=False, rule=0, unit=".3~g", label_title=by)
        table = means.rename(columns={"label": f"by {by}" if by in means.columns[1:] else by})
        return cls(name, title, f"{caption} {sample_sizes(means, 'rows')}.", table, chart)

    @property
    def themed(self) -> Any:
        """Return the figure as an Altair chart. A stored figure has only its specification."""
        if isinstance(self.chart, dict) or len(self.table) > _MOST_ROWS_FOR_ALTAIR or self.spec != self._as_given:
            return alt.Chart.from_dict(self.spec)
        return self.chart.properties(config=_THEME)

    def holds(self, value: float | None, low: float | None, high: float | None) -> bool:
        """Say whether this is one of the estimates that the figure shows."""
        # Unrelated figures are often all or nothing, so those must agree in their intervals too.
        wanted = {"value": value} | ({"low": low, "high": high} if value in (0, 1) else {})
        shown = self.table.rename(columns={} if "value" in self.table else {"effect": "value"})
        shown = shown.reindex(columns=list(wanted)).apply(pd.to_numeric, errors="coerce")
        return bool(np.isclose(shown, np.array(list(wanted.values()), float), rtol=1e-9, atol=1e-12).all(1).any())

    def as_html(self) -> str:
        """Return the figure for a notebook."""
        return f"<h4>{escape(self.title)}</h4>{vl_convert.vegalite_to_svg(self.spec)}<p>{escape(self.caption)}</p>"

    @cached_property
    def spec(self) -> dict[str, Any]:
        return drawable(self._as_given)

    @cached_property
    def _as_given(self) -> dict[str, Any]:
        if isinstance(self.chart, dict):
            return {"config": _THEME} | self.chart
        with alt.data_transformers.enable("default", max_rows=None):
            return self.chart.properties(config=_THEME).to_dict(validate=False)


def sample_sizes(table: pd.DataFrame, unit: str) -> str:
    """Return the words for a caption that say how many of that `unit` the table's figures rest on."""
    least = table["n"].min()
    most = table["n"].max()
    return f"N = {least if least == most else f'{least} to {most}'} {unit}"


def data(table: pd.DataFrame) -> pd.DataFrame:
    """Return the table rounded, to keep the page small; the interval of a single value is endless, which JSON cannot
    hold.
    """
    return table.replace([np.inf, -np.inf], np.nan).round(5)


def colours(
    table: pd.DataFrame, column: str, fixed: dict[str, str] | None = None, width: int = WIDTH, least: int = 2
) -> alt.Color:
    """Give each series a colour, and if there are at `least` so many, a legend."""
    names = list(table[column].unique())
    shades = [(fixed or {}).get(name, PALETTE[index % len(PALETTE)]) for index, name in enumerate(names)]
    shades = [_BY_NAME.get(shade, shade) for shade in shades]
    across = max(1, min(4, width // (30 + 6 * max(len(str(name)) for name in names))))
    legend = alt.Legend(columns=across, title=None) if len(names) >= least else None
    return alt.Color(f"{column}:N", scale=alt.Scale(domain=names, range=shades), legend=legend)


def with_readings(table: pd.DataFrame, unit: str) -> pd.DataFrame:
    """Return a chart's table, with each value and its interval as one text, in the axis's unit."""

    def written(number: float) -> str:
        return f"{number * 100:+z.1f}" if unit == POINTS else f"{number:z.1%}" if "%" in unit else f"{number:z.3g}"

    suffix = " points" if unit == POINTS else ""
    readings = [
        written(value) + suffix + (f" [{written(low)}, {written(high)}]" if np.isfinite(low) else "")
        for value, low, high in table[["value", "low", "high"]].to_numpy(float)
    ]
    return data(table).assign(reading=readings)


def tooltip(names: Iterable[str], title: str) -> list[alt.Tooltip]:
    named = [alt.Tooltip(f"{name}:N", title=name.replace("_", " ")) for name in dict.fromkeys(names)]
    return [*named, alt.Tooltip("reading:N", title=title), alt.Tooltip("n:Q", title="N")]


def _ticks(unit: str) -> dict[str, Any]:
    return {"labelExpr": "format(datum.value * 100, '~g')"} if unit == POINTS else {"format": unit}


def _titled(title: str, unit: str) -> str:
    return f"{title}, in points" if unit == POINTS else title


def curves(
    table: pd.DataFrame,
    x: str,
    series: str,
    title: str,
    *,
    shares: bool = True,
    rule: float | None = None,
    edge: float | None = None,
    unit: str = ".0%",
    log_x: bool = False,
    width: int = WIDTH,
    fixed: dict[str, str] | None = None,
) -> Any:
    """Draw lines with a band or a bar for each interval. `shares` fixes the axis at 0 to 100%.

    `rule` is a dashed line across the chart, and `edge` an upright one. `unit` is a number's format, or `points`.
    `fixed` gives some series their colours, such as `grey` or `#222222`.
    """
    ticks = sorted(int(tick) for tick in table[x].unique())
    scale = alt.Scale(type="log" if log_x else "linear", domain=[ticks[0], ticks[-1]], nice=False, padding=12)
    axis = alt.Axis(values=ticks if len(ticks) <= 16 else alt.Undefined, format="d", grid=False, labelOverlap="greedy")
    # Many bands on top of each other turn to mud, so they become bars, each moved a little aside.
    count = table[series].nunique()
    names = list(table[series].unique())
    crowded = (count > 4 and len(ticks) < 12) or bool((table.groupby(series).size() == 1).any())
    apart = 3.0 if crowded else 0.0
    aside = table[series].map(lambda name: apart * (names.index(name) - (count - 1) / 2)).to_numpy()
    tips = tooltip([series, x], title)
    title = _titled(title, unit)
    moved = alt.ExprRef("datum.aside")
    base = alt.Chart(with_readings(table, unit).assign(aside=aside)).encode(
        x=alt.X(f"{x}:Q", scale=scale, axis=axis, title=x.replace("_", " "))
    )
    base = base.encode(color=colours(table, series, fixed, width, least=1 if isinstance(names[0], str) else 2))
    y_scale = alt.Scale(domain=[0, 1], clamp=True) if shares else alt.Scale()
    y = alt.Y("value:Q", title=title, scale=y_scale, axis=alt.Axis(**_ticks(unit)))
    bars = base.mark_rule(opacity=0.5, strokeWidth=1.5, xOffset=moved)
    intervals = bars if crowded else base.mark_area(opacity=0.13)
    # With many points as well, only the tooltips have the intervals.
    drawn = [] if count > 4 and not crowded else [intervals.encode(y=alt.Y("low:Q", title=title), y2="high:Q")]
    layers = [
        *drawn,
        base.mark_line(strokeWidth=2, xOffset=moved).encode(y=y),
        base.mark_circle(size=40, opacity=1, xOffset=moved).encode(y=y, tooltip=tips),
    ]
    if rule is not None:
        layers.append(_rule().encode(y=alt.datum(rule)))
    if edge is not None and edge < ticks[-1]:
        layers.append(_rule().encode(x=alt.datum(edge)))
    return alt.layer(*layers).properties(width=width, height=200)


def dots(
    table: pd.DataFrame,
    label: str,
    series: str | None,
    title: str,
    *,
    shares: bool = True,
    rule: float | None = None,
    unit: str = ".1~%",
    panel: str | None = None,
    fixed: dict[str, str] | None = None,
    overlaid: bool = False,
    label_title: str | None = None,
    width: int = 460,
) -> Any:
    """Draw a dot and a bar for each interval, with a row for each label and a panel for each value of `panel`.

    The dots of a label are stacked, or if `overlaid` share a line, where they are drawn faintly.
    """
    if series is None:
        series = "series"
        table = table.assign(series="")
    per_label = 1 if overlaid else int(table.groupby([label] if panel is None else [panel, label]).size().max())
    scale = alt.Scale(domain=[0, 1], clamp=True) if shares else alt.Scale()
    named = [label, series] if table[series].nunique() > 1 else [label]
    tips = tooltip([*named, "heads"] if overlaid else named, title)
    if label_title is not None:
        tips[0] = alt.Tooltip(f"{label}:N", title=label_title)
    title = _titled(title, unit)
    x = alt.X("value:Q", title=title, scale=scale, axis=alt.Axis(**_ticks(unit), tickCount=5, labelOverlap="greedy"))

    def draw(rows: pd.DataFrame, width: int) -> Any:
        labels = list(rows[label].unique())
        # Lines part the labels, so that a dot is not taken for a neighbour's.
        axis = alt.Axis(ticks=False, domain=False, labelPadding=8, grid=per_label > 1, tickBand="extent")
        y = alt.Y(f"{label}:N", sort=labels, title=None, axis=axis)
        base = alt.Chart(with_readings(rows, unit)).encode(y=y, color=colours(table, series, fixed))
        if per_label > 1:
            base = base.encode(yOffset=alt.YOffset(f"{series}:N", sort=list(table[series].unique())))
        bars = base.mark_rule(strokeWidth=2, opacity=0.2 if overlaid else 0.55)
        has_intervals = np.isfinite(rows["low"].astype(float)).any()
        layers = [
            *([bars.encode(x=alt.X("low:Q", title=title), x2="high:Q")] if has_intervals else []),
            base.mark_circle(size=55, opacity=0.7 if overlaid else 1).encode(x=x, tooltip=tips),
            *([] if rule is None else [_rule().encode(x=alt.datum(rule))]),
        ]
        # In a narrow place, a label is broken into lines of about 14 letters.
        lines = ceil(max(len(str(each)) for each in labels) / 14)
        return alt.layer(*layers).properties(width=width, height=len(labels) * max(18 + 9 * per_label, 12 * lines))

    if panel is None:
        return draw(table, width)
    groups = table.groupby(panel, sort=False)
    panels = [draw(rows, 280 if len(groups) > 1 else width).properties(title=str(name)) for name, rows in groups]
    return alt.concat(*panels, columns=2, spacing=28)


def heatmap(
    table: pd.DataFrame,
    x: str,
    y: str,
    title: str,
    *,
    unit: str = ".0%",
    about: Sequence[str] = (),
    y_order: Sequence[Any] = (),
    panel: str | None = None,
    boxed: str = "patched exactly",
) -> Any:
    """Draw a cell for each row, coloured by its `value` on a square-root scale, with a `panel` for each value of that.

    Names stand in the order of the table, and numbers in their own. A cell tells the columns `about` it when it is
    pointed at. If the table has the column `exact` and only some cells are, those are boxed.
    """

    if not pd.api.types.is_numeric_dtype(table[x]) and table[x].nunique() > max(_NAMES_ACROSS, table[y].nunique()):
        # So many names would overprint side by side.
        x, y, y_order = y, x, ()

    def along(column: str, order: Sequence[Any] = (), angle: int = 0) -> dict[str, Any]:
        if pd.api.types.is_numeric_dtype(table[column]):
            return {
                "sort": list(order) or "ascending",
                "axis": _map_axis("parity", 0),
                "title": column.replace("_", " "),
            }
        return {"sort": list(order or table[column].unique()), "axis": _map_axis(False, angle), "title": None}

    reach = max(float(table["value"].abs().max()), 1e-6)
    scale = alt.Scale(type="sqrt", domain=[-reach, 0, reach], range=[BLUE, "#f7f7f7", "#b2182b"], interpolate="lab")
    if table["value"].min() >= 0:
        scale = alt.Scale(type="sqrt", domain=[0, reach], range=["#f7f7f7", "#b2182b"], interpolate="lab")
    key_title = f"{_titled(title, unit)} (square-root scale)"
    legend = alt.Legend(
        title=key_title, titleLimit=400, gradientLength=240, tickCount=5, labelSeparation=8, **_ticks(unit)
    )
    named = list(dict.fromkeys(filter(None, [*about, panel, y, x])))
    shown = with_readings(table.reindex(columns=[*named, "value", "low", "high", "n"]), unit).drop(
        columns=["low", "high"]
    )
    plain = "estimated" if boxed == "patched exactly" else f"not {boxed}"
    if "exact" in table:
        shown = shown.assign(exact=table["exact"], how=np.where(table["exact"], boxed, plain))
        named.append("how")
    chart = (
        alt.Chart(shown)
        .mark_rect(strokeWidth=0.9)
        .encode(
            x=alt.X(f"{x}:O", **along(x, angle=-45)),
            y=alt.Y(f"{y}:O", **along(y, y_order)),
            fill=alt.Fill("value:Q", scale=scale, legend=legend),
            tooltip=tooltip(named, title),
        )
    )
    if "exact" in table and (plain != "estimated" or not table["exact"].all()):
        key = alt.Legend(title=None, values=[boxed], symbolType="square", symbolFillColor="#f7f7f7")
        boxes = alt.Scale(domain=[boxed, plain], range=["#333333", "transparent"])
        chart = chart.encode(stroke=alt.Stroke("how:N", scale=boxes, legend=key), order="exact:O")
    most_width, most_height = (340, 240) if panel else (640, 480)
    width = min(most_width, max(160, 24 * table[x].nunique()))
    height = max(30, 20 * table[y].nunique())
    least_height = 0 if pd.api.types.is_numeric_dtype(table[y]) else 14 * table[y].nunique()
    chart = chart.properties(width=width, height=max(least_height, min(most_height, height)))
    if panel is None:
        return chart
    prefix = f"{panel} " if pd.api.types.is_numeric_dtype(table[panel]) else ""
    header = alt.Header(labelExpr=f"'{prefix}' + datum.value")
    return chart.facet(alt.Facet(f"{panel}:O", header=header, title=None), columns=2).resolve_axis(x="independent")


def _map_axis(overlap: Any, angle: int) -> alt.Axis:
    return alt.Axis(labelAngle=angle, labelOverlap=overlap, labelSeparation=4, ticks=False)


def _rule() -> Any:
    return alt.Chart(alt.InlineData(values=[{"rule": 1}])).mark_rule(color=GREY, strokeDash=[4, 4])
