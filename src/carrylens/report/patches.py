"""The summary and the chart of patches on pairs of texts."""

import altair as alt
import numpy as np
import pandas as pd

from carrylens.report.drawing import Figure, dots, heatmap, map_axis, sample_sizes
from carrylens.study.intervals import mean, mean_change, mean_share, ratio, summarise

_TOKENS_NAMED = 2
MEASURES = {
    "logit-difference": "logit difference",
    "probability": "probability of the target",
    "log-probability": "log-probability of the target",
    "kl": "KL divergence from the source",
    "own": "metric",
}


def patch_summary(rows: pd.DataFrame, metric: str) -> pd.DataFrame:
    """Return, for each component, and position if there are any, the mean effect, and its share of the whole change."""
    keys = [name for name in ("component", "position") if name in rows]
    groups = rows.groupby(keys, sort=False)
    about = groups[[name for name in ("site", "layer", "head", "neuron", "place", "exact") if name in rows]].first()
    if "token" in rows:
        about.insert(len(about.columns) - 1, "token", groups["token"].agg(_tokens_there))
    shares = []
    for _, part in groups:
        # A share is the same whichever way the metric runs.
        sign = np.sign(part["whole"].mean())
        found = ratio(sign * part["effect"], sign * part["whole"])
        single = part["effect"].iloc[0] / part["whole"].iloc[0] if len(part) == 1 and sign else np.nan
        shares.append(found[:3] if found else (single, np.nan, np.nan))
    table = summarise(rows, keys, "effect", mean_change if metric == "probability" else mean).join(about, on=keys)
    table[["share", "share_low", "share_high"]] = shares
    table["noise"] = groups["noise"].mean().to_numpy()
    table["left_out"] = groups["left_out"].first().to_numpy()
    order = table.assign(size=table["value"].abs()).sort_values(["exact", "size"], ascending=False, kind="stable")
    return table.loc[order.index].reset_index(drop=True)


def patch_figure(rows: pd.DataFrame, metric: str, direction: str, is_map: bool) -> Figure:
    table = patch_summary(rows, metric)
    measure = MEASURES[metric]
    whole = mean(rows.groupby("pair")["whole"].first())
    unit = ".1~%" if metric == "probability" else ".3~g"
    title = f"change in the {measure}"
    own, other = ("source", "base") if direction == "noise" else ("base", "source")
    caption = (
        f"The change in the {measure} when the {own}'s pass is given the {other}'s activation. The {other} itself "
        f"changes it by {whole.value:+.3g}. {sample_sizes(table, 'pairs')}. {left_out(table)}"
    ).rstrip()
    shown = table[[name for name in table if name in ("low", "high") or table[name].notna().any()]]
    if "position" in table:
        # Tokens repeat, so each label starts with its position.
        if "place" not in shown:
            shown["place"] = shown["position"].astype(str) + " " + shown["token"].str.replace(r"\s", "␣", regex=True)
        places = list(shown.sort_values("position")["place"].unique())
        y = alt.Y("layer:O", sort="descending", axis=map_axis()) if is_map else alt.Y("component:N", title=None)
        x = alt.X("place:O", sort=places, axis=map_axis(every_label=True, angle=-60))
        chart = heatmap(
            shown,
            x.title("place" if "place" in table else f"position, and the {own}s' tokens there"),
            y,
            title,
            unit,
            ["component", "place"],
        )
        width = max(200, 24 * len(places))
        height = max(40, 18 * table["component"].nunique())
        chart = chart.properties(width=min(900, width), height=min(480, height))
    elif is_map and "head" in shown:
        chart = heatmap(
            shown, alt.X("layer:O", axis=map_axis()), alt.Y("head:O", axis=map_axis()), title, unit, ["component"]
        )
        chart = chart.properties(width=420, height=min(420, max(60, 24 * shown["head"].nunique())))
    else:
        ordered = table.sort_values("layer", kind="stable") if is_map else table
        kinds = ordered.assign(patch=np.where(ordered["exact"], "exact", "estimated"))
        chart = dots(kinds, "component", "patch", title, shares=False, rule=0, unit=unit)
    if "head" in shown and is_map and not table["exact"].all():
        caption += " Boxed cells are exact patches; the rest are gradient estimates."
    return Figure("patches", "What each patch changes", caption, table, chart)


def left_out(table: pd.DataFrame) -> str:
    if not (most := table["left_out"].max()):
        return ""
    count = f"Up to {most}" if table["left_out"].nunique() > 1 else str(most)
    return f"{count} of the pairs lack the place in one of their texts, and are left out there."


def _tokens_there(tokens: pd.Series) -> str:
    """Return the token that all bases have at a position, or else the commonest few."""
    counts = tokens.value_counts()
    names = sorted(counts.index, key=lambda token: (-counts[token], token))
    if len(names) > _TOKENS_NAMED:
        names = [*names[:_TOKENS_NAMED], "…"]
    return "|".join(names)


def conditions_figure(rows: pd.DataFrame, metric: str) -> Figure:
    """Draw each condition's mean metric. Its `change` is from the first condition, on the same texts.

    A pair that repeats another, with the same outcomes, counts once.
    """
    outcomes = rows.assign(metric=rows["metric"].round(4)).groupby("pair")[["base", "source", "metric"]].agg(tuple)
    distinct = outcomes.drop_duplicates()
    rows = rows[rows["pair"].isin(distinct.index)]
    table = summarise(rows, ["condition"], "metric", mean_share if metric == "probability" else mean)
    changes = rows.assign(change=rows["metric"] - rows.groupby("pair")["metric"].transform("first"))
    estimates = summarise(changes, ["condition"], "change", mean_change if metric == "probability" else mean)
    table[["change", "change_low", "change_high"]] = estimates[["value", "low", "high"]]
    if rows["top"].notna().all():
        table[["top", "top_low", "top_high"]] = summarise(rows, ["condition"], "top")[["value", "low", "high"]]
    measure = MEASURES[metric]
    untouched = float(table["value"].iloc[0])
    chart = dots(
        table.assign(measure=measure), "condition", "measure", measure, shares=False, rule=untouched, unit=".3~g"
    )
    caption = f"The mean {measure} after the source texts, with 95% intervals. {sample_sizes(table, 'texts')}."
    return Figure("conditions", "The task under each condition", caption, table, chart)
