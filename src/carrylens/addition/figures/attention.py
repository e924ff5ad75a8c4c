"""Charts of where heads look."""

from typing import Any

import altair as alt
import pandas as pd

from carrylens.report.drawing import BLUE, GREY, RED, Figure, curves, data, sample_sizes
from carrylens.sites import Head
from carrylens.study.intervals import mean_share, summarise

_READING_A_STAIRCASE = (
    "A staircase is two diagonals in the bottom rows, one through each operand. The paper's Figure 5."
)
_FAINTEST_LINE = 0.05


def pattern_figure(rows: pd.DataFrame, groups: dict[str, list[Head]], reading: str = _READING_A_STAIRCASE) -> Figure:
    """Draw a panel for each head of each group. Rows that name a `group` belong to that one alone."""
    owner = rows["group"].fillna("") if "group" in rows else pd.Series("", rows.index)
    keys = ["query", "key", "query_token", "key_token", "writes"]
    table = pd.concat(
        rows[(rows["head"] == str(head)) & (owner == (name if (owner == name).any() else ""))][
            [*keys, "weight"]
        ].assign(panel=f"{head} ({name})")
        for name, heads in groups.items()
        for head in heads
    )
    # Tokens repeat, so each label carries its position, which the axis then hides.
    shown = data(table).assign(
        row=[
            f"{r.query:04}{r.query_token.strip() or '␣'}{' → ' + r.writes if r.writes else ''}"
            for r in table.itertuples()
        ],
        column=[f"{r.key:04}{r.key_token.strip() or '␣'}" for r in table.itertuples()],
    )
    axis = alt.Axis(labelExpr="substring(datum.value, 4)", labelAngle=0, ticks=False, domain=False, labelPadding=4)
    side = min(330, 16 * table["key"].nunique())
    chart = (
        alt.Chart(shown)
        .mark_rect()
        .encode(
            x=alt.X("column:O", axis=axis, title="token looked at"),
            y=alt.Y("row:O", axis=axis, title="looking token → digit written"),
            color=alt.Color(
                "weight:Q",
                scale=alt.Scale(type="sqrt", range=["#f4f7fa", "#08306b"], zero=True, interpolate="lab"),
                legend=alt.Legend(title="attention", format=".0%"),
            ),
            tooltip=[
                alt.Tooltip("query_token", title="looking token"),
                alt.Tooltip("key_token", title="token looked at"),
                alt.Tooltip("weight", format=".1%", title="attention"),
            ],
        )
        .properties(width=side, height=side)
        .facet(alt.Facet("panel:N", sort=list(table["panel"].unique()), title=None), columns=2)
        .resolve_axis(x="independent")
    )
    first = rows.iloc[0]
    caption = (
        f"Each head's attention on the one problem {first['x']} {first['op']} {first['y']} with its right "
        f"answer fed in. {reading}"
    )
    return Figure("pattern", "Where the heads look", caption, table, chart)


def staircase_figure(rows: pd.DataFrame) -> Figure:
    table = summarise(
        rows.rename(columns={"offset": "columns_to_the_right"}), ["head", "columns_to_the_right"], "share", mean_share
    )
    chart = curves(table, "columns_to_the_right", "head", "share of attention to digits", rule=1 / rows["width"].mean())
    caption = (
        "How a head's attention to the operands is spread, counted from the column being written. A peak at 1 is the "
        f"paper's staircase; the dashed line is an even spread. {sample_sizes(table, 'test problems')}."
    )
    return Figure("staircase", "The staircase, scored over many problems", caption, table, chart)


def lines_between_tokens(weights: pd.DataFrame, tokens: pd.DataFrame) -> Any:
    """Draw the `tokens` twice in each `panel`, with a line from each query below to each key above that it sees."""
    scale = alt.Scale(domain=[-0.5, len(tokens) - 0.5], nice=False)
    colour = alt.condition("datum.decides", alt.value(RED), alt.value(GREY))
    text = alt.Chart(tokens).mark_text(fontSize=16, fontWeight="bold")
    text = text.encode(x=alt.X("key:Q", scale=scale, axis=None), text="key_token:N", color=colour)
    panels = []
    for name, own in weights.groupby("panel", sort=False):
        lines = (
            alt.Chart(data(own[own["weight"] > _FAINTEST_LINE]))
            .mark_rule(color=BLUE, strokeWidth=3)
            .encode(
                x=alt.X("query:Q", scale=scale, axis=None),
                x2="key:Q",
                y=alt.value(88),
                y2=alt.value(22),
                opacity=alt.Opacity("weight:Q", scale=alt.Scale(domain=[0, 1], range=[0, 1]), legend=None),
                tooltip=[alt.Tooltip("weight:Q", format=".0%", title="attention")],
            )
        )
        layers = [lines, text.encode(y=alt.value(10)), text.encode(y=alt.value(100))]
        panels.append(alt.LayerChart(layer=layers, width=min(330, 18 * len(tokens)), height=110, title=name))
    return alt.concat(*panels, columns=2, spacing=36)
