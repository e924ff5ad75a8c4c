"""The map of every head's effect on the carry."""

from collections.abc import Iterator
from dataclasses import replace

import altair as alt
import numpy as np
import pandas as pd

from carrylens.addition.evidence.carry import SHORTLIST, can_carry, found_heads, held_out, marked, top_heads
from carrylens.report.drawing import POINTS, Figure, dots, heatmap, map_axis, sample_sizes
from carrylens.sites import has_heads, place_name
from carrylens.study.intervals import mean_change, summarise
from carrylens.study.record import Record

_EITHER = "x or y"


def map_table(rows: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    """Return, for each head, the mean effect with its interval, each side's mean, and whether it is exact."""
    keys = [*by, "layer", "head"]
    table = summarise(rows, keys, "effect", mean_change).set_index(keys)
    sides = rows.pivot_table("effect", keys, "side").reindex(columns=["x", "y"]).add_suffix("_side")
    rest = rows.groupby(keys).agg(
        logit_difference=("logit_difference", "mean"), exact=("exact", "all"), noise=("noise", "mean")
    )
    return table.join(sides).join(rest).reset_index()


def map_figure(rows: pd.DataFrame) -> Figure:
    table = map_table(rows, ["depth"])
    site = rows["site"].iloc[0]
    keys = ["depth", "layer", "head", "exact", "side"]
    shown = summarise(pd.concat([rows.assign(side=_EITHER), rows]), keys, "effect", mean_change)
    shown["part"] = [place_name(site, *at) for at in zip(shown["layer"], shown["head"], strict=True)]
    choice = alt.binding_radio(options=[_EITHER, *np.unique(rows["side"])], name="The changed digit is in ")
    x = alt.X("layer:O", axis=map_axis())
    y = alt.Y("head:O", axis=map_axis() if has_heads(site) else None)
    cells = heatmap(shown, x, y, "effect", POINTS, ["part", "depth"])
    cells = cells.properties(width=340, height=min(320, max(30, 11 * table["head"].nunique())))
    chart = cells.facet(
        alt.Facet("depth:O", header=alt.Header(labelExpr="'depth ' + datum.value"), title=None), columns=2
    )
    chart = chart.transform_filter("datum.side == chosen_side").resolve_axis(x="independent")
    caption = (
        f"Each cell is one {site} activation, taken from the sum with a carry and put into the sum without. Red means "
        "that the digit with the carry then becomes likelier. "
    )
    if not table["exact"].all():
        caption += "Only the boxed cells were patched exactly; the rest are estimates, and are never ranked. "
    caption += f"The colour scale is a square root. {sample_sizes(table, 'finding pairs')}."
    if table["noise"].max() > 0:
        caption += f" Rounding alone moves the probability by {100 * table['noise'].mean():.2f} points."
    chart = chart.add_params(alt.param("chosen_side", value=_EITHER, bind=choice))
    return Figure("maps", "Where a patch moves the carry", caption, table, chart)


def head_figures(record: Record) -> Iterator[Figure]:
    rows = record.rows("effects")
    maps = map_figure(rows)
    if not can_carry(record):
        warning = "Warning: this model cannot add reliably, so this map may be noise, and no head in it is reliable."
        yield replace(maps, title=f"{maps.title} (forced)", caption=f"{warning} {maps.caption}")
        return
    yield maps
    yield _confirmation(record)


def _confirmation(record: Record) -> Figure:
    parts = []
    for depth in top_heads(record):
        for head in found_heads(record, depth)[:SHORTLIST]:
            rows = held_out(record, depth, head)
            rows = rows.assign(head=marked(record, depth, head), depth=f"depth {depth}")
            parts += [rows.assign(side="x and y"), rows.sort_values("side")]
    table = summarise(pd.concat(parts), ["depth", "head", "side"], "effect", mean_change)
    chart = dots(
        table, "head", "side", "effect", unit=POINTS, shares=False, rule=0, panel="depth", fixed={"x and y": "#222222"}
    )
    caption = (
        "The best of hundreds of heads always looks good, so the leaders are patched again on pairs that played no "
        "part in finding them. Reliability is judged on the logits, so a reliable head's bar may touch zero. Each "
        "panel has its own scale. "
        f"{sample_sizes(table[table['side'] == 'x and y'], 'test pairs')}."
    )
    return Figure("confirmation", "The leading heads on fresh pairs", caption, table, chart)
