"""The map of every head's effect on the carry."""

import altair as alt
import numpy as np
import pandas as pd

from carrylens.engine.sites import has_heads
from carrylens.evidence.intervals import mean_change, summarise
from carrylens.report.drawing import POINTS, Figure, heatmap, map_axis, sample_sizes
from carrylens.sums.place import place_name

_EITHER = "x or y"


def map_table(rows: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    """For each head: the mean effect with its interval, each side's mean, and whether it is exact."""
    keys = [*by, "layer", "head"]
    table = summarise(rows, keys, "effect", mean_change).set_index(keys)
    sides = rows.pivot_table("effect", keys, "side").reindex(columns=["x", "y"]).add_suffix("_side")
    rest = rows.groupby(keys).agg(
        logit_difference=("logit_difference", "mean"), exact=("exact", "all"), noise=("noise", "mean")
    )
    return table.join(sides).join(rest).reset_index()


def map_figure(rows: pd.DataFrame) -> Figure:
    table, site = map_table(rows, ["depth"]), rows["site"].iloc[0]
    keys = ["depth", "layer", "head", "exact", "side"]
    shown = summarise(pd.concat([rows.assign(side=_EITHER), rows]), keys, "effect", mean_change)
    shown["part"] = [place_name(site, *at) for at in zip(shown["layer"], shown["head"], strict=True)]
    choice = alt.binding_radio(options=[_EITHER, *np.unique(rows["side"])], name="The changed digit is in ")
    x, y = alt.X("layer:O", axis=map_axis()), alt.Y("head:O", axis=map_axis() if has_heads(site) else None)
    cells = heatmap(shown, x, y, "effect", POINTS, ["part", "depth"])
    cells = cells.properties(width=340, height=min(320, max(30, 11 * table["head"].nunique())))
    chart = cells.facet(
        alt.Facet("depth:O", header=alt.Header(labelExpr="'depth ' + datum.value"), title=None), columns=2
    )
    chart = chart.transform_filter("datum.side == chosen_side").resolve_axis(x="independent")
    caption = (
        f"Each cell is one {site} activation, taken from the sum with a carry and put into the sum without. Red means "
        "that the digit with the carry then becomes likelier. "
        + "Only the boxed cells were patched exactly; the rest are estimates, and are never ranked. "
        * (not table["exact"].all())
        + f"The colour scale is a square root. {sample_sizes(table, 'finding pairs')}."
        + f" Rounding alone moves the probability by {100 * table['noise'].mean():.2f} points."
        * bool(table["noise"].max() > 0)
    )
    chart = chart.add_params(alt.param("chosen_side", value=_EITHER, bind=choice))
    return Figure("maps", "Where a patch moves the carry", caption, table, chart)
