"""Pictures of sums, grids of digits, maps of states and grids of verdicts."""

import json
from collections.abc import Mapping
from typing import Any

import altair as alt
import pandas as pd

from carrylens.addition.arithmetic.problem import SIDES
from carrylens.report.drawing import BLUE, GREY, PALETTE, RED, SKY, data, map_axis

_VERDICT_MARKS = {
    "supported": (BLUE, "circle"),
    "holds, but weaker": (SKY, "diamond"),
    "contradicted": (RED, "triangle-down"),
    "does not apply": (GREY, "cross"),
    "not enough data": (GREY, "square"),
    "not measured": (GREY, "stroke"),
}
_CELL = 50


def digit_grids(rows: pd.DataFrame) -> Any:
    """Draw, for each `neuron`, its `activation` by `x_digit` and `y_digit`, on a scale of its own."""
    cells = alt.Chart(data(rows)).mark_rect().properties(width=190, height=190)
    cells = cells.encode(
        x=alt.X("x_digit:O", title="x's deciding digit", axis=map_axis(every_label=True)),
        y=alt.Y("y_digit:O", title="y's deciding digit", sort="descending", axis=map_axis(every_label=True)),
        tooltip=[
            alt.Tooltip("x_digit", title="x"),
            alt.Tooltip("y_digit", title="y"),
            alt.Tooltip("activation", format=".3g"),
        ],
    )
    panels = []
    for name, activations in rows.groupby("neuron", sort=False)["activation"]:
        most = float(activations.abs().max()) or 1
        scale = alt.Scale(domain=[-most, 0, most], range=[BLUE, "#f7f7f7", RED], interpolate="lab")
        own = cells.encode(color=alt.Color("activation:Q", scale=scale))
        panels.append(own.transform_filter(alt.datum.neuron == name).properties(title=name))
    return alt.concat(*panels, columns=3).resolve_scale(color="independent")


def state_map(points: pd.DataFrame, first_shown: int) -> Any:
    """Draw the points `u`, `v` of one `layer` at a time, coloured by their `kind` or their `answer_digit`."""
    slider = alt.binding_range(min=0, max=int(points["layer"].max()), step=1, name="Layer ")
    choice = alt.binding_radio(options=["kind", "answer_digit"], labels=["carry", "first digit"], name="Colour by ")
    scale = alt.Scale(domain=[-1.05, 1.05], nice=False)
    return (
        alt.Chart(data(points))
        .transform_filter("datum.layer == shown")
        .transform_calculate(label="datum[colouring]")
        .mark_circle(size=50, opacity=0.8)
        .encode(
            x=alt.X("u:Q", scale=scale, axis=None),
            y=alt.Y("v:Q", scale=scale, axis=None),
            color=alt.Color("label:N", title=None, scale=alt.Scale(range=[RED, BLUE, *PALETTE[2:]])),
            tooltip=["x", "y", "kind", alt.Tooltip("answer_digit", title="first digit")],
        )
        .add_params(
            alt.param("shown", value=first_shown, bind=slider), alt.param("colouring", value="kind", bind=choice)
        )
        .properties(width=440, height=340, view=alt.ViewBackground(stroke="#dde1e6"))
    )


def verdict_grid(table: pd.DataFrame) -> Any:
    """Draw a mark for the `verdict` on each `claim` in each `variant`."""
    kinds = list(_VERDICT_MARKS)
    shades, shapes = (alt.Scale(domain=kinds, range=list(own)) for own in zip(*_VERDICT_MARKS.values(), strict=True))
    return (
        alt.Chart(table.assign(row=table["variant"] + ": " + table["leading_head"]))
        .mark_point(filled=True, size=170, opacity=1)
        .encode(
            x=alt.X("claim:N", sort=None, title=None, axis=map_axis(every_label=True, angle=-40)),
            y=alt.Y("row:N", sort=None, title=None, axis=alt.Axis(ticks=False, domain=False, labelPadding=8)),
            color=alt.Color("verdict:N", scale=shades, legend=alt.Legend(title=None, columns=2)),
            shape=alt.Shape("verdict:N", scale=shapes),
            tooltip=["variant", alt.Tooltip("leading_head", title="leading head"), "claim", "verdict", "evidence"],
        )
        .properties(width=28 * table["claim"].nunique(), height=38 * table["variant"].nunique())
    )


def sum_picture(rows: pd.DataFrame) -> Any:
    """Draw a panel for each `panel`. The answer's first digit, which is being written, is red."""
    shown = data(rows).assign(writing=(rows["line"] == "answer") & (rows["line"].shift() != "answer"))
    base = alt.Chart().encode(x=alt.X("column:O", axis=None), y=alt.Y("line:O", sort=[*SIDES, "answer"], axis=None))
    read = base.transform_filter("isValid(datum.attention)")
    tip = alt.Tooltip("attention:Q", format=".1%")
    shade = alt.Fill(
        "attention:Q", scale=alt.Scale(domain=[0, 0.6], range=["#f4f7fa", "#56b4e9"], clamp=True), legend=None
    )
    cells = read.mark_rect(cornerRadius=6, stroke="white", strokeWidth=3).encode(fill=shade, tooltip=["digit:N", tip])
    colour = alt.condition("datum.writing", alt.value(RED), alt.value("#1c2430"))
    digits = base.mark_text(fontSize=22, dy=-6, fontWeight="bold").encode(text="digit:N", color=colour)
    shares = read.mark_text(fontSize=12, dy=14, color="#1c2430").encode(text=alt.Text("attention:Q", format=".0%"))
    shares = shares.transform_filter("datum.attention >= 0.05")
    line = alt.Chart().mark_rule(color="#1c2430", strokeWidth=1.5).encode(y=alt.value(2 * _CELL + 3))
    width = min(340, (_CELL + 12 * (rows["digit"].str.len().max() - 1)) * rows["column"].nunique())
    layers = alt.layer(cells, digits, shares, line, data=shown).properties(width=int(width), height=3 * _CELL)
    panels = alt.Facet("panel:N", sort=list(rows["panel"].unique()), title=None)
    return layers.facet(panels, columns=2, spacing=40).resolve_scale(x="independent")


def sum_chooser(rows: pd.DataFrame, headings: Mapping[str, str]) -> Any:
    """Draw the picture of one `choice` at a time, under its heading."""
    choices = list(headings)
    chosen = alt.param("chosen", value=choices[0], bind=alt.binding_select(options=choices, name="Head "))
    heading = alt.ExprRef(f"{json.dumps(headings)}[chosen]")
    title = alt.TitleParams(heading, anchor="start", fontSize=12, fontWeight="normal")
    return sum_picture(rows).transform_filter("datum.choice == chosen").properties(title=title, params=[chosen.param])
