"""The charts of sums that several experiments and calls share: first digits, whole answers and attention. No torch."""

from collections.abc import Mapping, Sequence
from typing import Any

import altair as alt
import pandas as pd

from carrylens.addition.arithmetic.problem import SIDES
from carrylens.report.drawing import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    PINK,
    RED,
    SKY,
    Figure,
    curves,
    data,
    dots,
    heatmap,
    sample_sizes,
)
from carrylens.sites import MANY, has_heads
from carrylens.study.heads import Heads
from carrylens.study.intervals import Estimate, summarise

KIND_COLOURS = {"CC": RED, "OC": BLUE}
BOTH = "mean of both"
_MEASURES = {"first_digit": "first digit", "whole_answer": "whole answer", "flipped": "carry flipped"}
_METHODS = {
    "baseline": "untouched",
    "zero": "zero ablation",
    "mean": "mean ablation",
    "resample": "resample ablation",
    "random": "random heads zeroed",
    "matched": "heads that look as much, zeroed",
    "reweight": "re-weighting",
}


def behaviour_figure(rows: pd.DataFrame) -> Figure:
    """Return the paper's Figure 2, from a table of `first_digits`."""
    names = {
        ("CC", "p_right"): "CC: right digit",
        ("CC", "p_flipped"): "CC: carry left out",
        ("OC", "p_right"): "OC: right digit",
        ("OC", "p_flipped"): "OC: carry put in",
    }
    long = pd.concat(
        rows[rows["kind"] == kind].assign(curve=name, p=rows[column]) for (kind, column), name in names.items()
    )
    probability = summarise(long, ["curve", "depth"], "p", Estimate.share)
    accuracy = summarise(rows.assign(curve=rows["kind"]), ["curve", "depth"], "first_digit")
    shades = dict(zip(names.values(), (RED, "#f2a673", BLUE, SKY), strict=True))
    left = curves(probability, "depth", "curve", "mean probability", width=340, fixed=shades)
    right = curves(accuracy, "depth", "curve", "first-digit accuracy", rule=0.5, width=340, fixed=KIND_COLOURS)
    caption = (
        "Depth is the distance from the first column to the one that decides its carry. CC problems have that carry, "
        f"and OC problems do not. {sample_sizes(accuracy, 'test problems')} of each kind at each depth. The paper's "
        "Figure 2."
    )
    table = pd.concat([probability, accuracy.assign(curve=accuracy["curve"] + ": accuracy")])
    chart = alt.hconcat(left, right).resolve_scale(color="independent")
    return Figure("behaviour", "The first digit, by the depth of its carry", caption, table, chart)


def by_kind(
    name: str,
    title: str,
    caption: str,
    rows: pd.DataFrame,
    label: str,
    panel: str | None = None,
    rule: float | None = None,
) -> Figure:
    """Return the figure of first-digit accuracy on CC, on OC and on both, for each `label`."""
    keys = [*([panel] if panel else []), label, "kind"]
    table = summarise(pd.concat([rows, rows.assign(kind=BOTH)]), keys, "first_digit")
    shades = KIND_COLOURS | {BOTH: GREY}
    measure = f"accuracy of digit {rows['digit'].iloc[0]}" if "digit" in rows else "first-digit accuracy"
    chart = dots(table, label, "kind", measure, panel=panel, rule=rule, fixed=shades)
    sizes = sample_sizes(table[table["kind"] != BOTH], "test problems")
    return Figure(name, title, f"{caption} {sizes} of each kind.", table, chart)


def in_figures(name: str, caption: str, rows: pd.DataFrame) -> Figure:
    """Return the table of each depth's and method's scores on CC and on OC problems, as the paper gives them."""
    table = pd.DataFrame(
        {"depth": depth, "method": method, "N": len(own) // own["kind"].nunique()}
        | {
            f"{kind} {words}": Estimate.proportion(of_kind[column]).percent()
            for kind, of_kind in own.groupby("kind")
            for column, words in _MEASURES.items()
        }
        for (depth, method), own in rows.groupby(["depth", "method"], sort=False)
    )
    return Figure(name, "The same in figures", caption, table)


def ablation_figures(rows: pd.DataFrame) -> tuple[Figure, Figure]:
    """Return the chart of a table of `ablations`, and the paper's Table 1."""
    caption = (
        "Each panel's heads, edited at the deciding column in the prompt's last row. A push "
        "towards carrying raises CC and lowers OC, so only their mean shows skill. "
        f"Random heads are {rows['draw'].max() + 1} draws from the same layers."
    )
    if "attention" in rows and not (matched := rows[rows["method"] == "matched"]).empty:
        others = matched.iloc[0]
        own = rows[(rows["method"] == "zero") & (rows["depth"] == matched["depth"].iloc[0])]
        caption += (
            f" In the first panel, the heads that look as much are {others['heads']}. They give that column "
            f"{others['attention']:.0%} of their attention, and the panel's heads {own['attention'].iloc[0]:.0%}."
        )
    named = _named(rows).assign(**rows.filter(["digit"]).iloc[0])
    flipped = (
        "The paper's Table 1. “Carry flipped” is how often the first digit is exactly the one with the carry the other "
        "way, which for CC is plain modular arithmetic (the paper's Figure 6)."
    )
    chart = by_kind("ablation", "Ablating and re-weighting the heads", caption, named, "method", panel="heads")
    return chart, in_figures("ablation-table", flipped, named)


def _named(rows: pd.DataFrame) -> pd.DataFrame:
    # The random draws of each problem are averaged, so that N counts problems.
    problems = (
        rows.groupby(["depth", "method", "kind", "x", "op", "y"], sort=False)[list(_MEASURES)].mean().reset_index()
    )
    heads = rows[rows["method"] == "zero"].groupby("depth")["heads"].first()
    ordered = pd.concat(problems[problems["method"] == method].assign(method=name) for method, name in _METHODS.items())
    ordered = ordered.sort_values("depth", kind="stable")
    return ordered.assign(heads=[f"depth {depth}: {heads[depth]}" for depth in ordered["depth"]])


IDEAL = "ideal one-column adder"
UNTOUCHED = "untouched"
_SHADES = {UNTOUCHED: "#222222", "paper": ORANGE, "redirect": PINK, "guided": BLUE, "blind": GREEN, IDEAL: GREY}


def _with_ideal(rows: pd.DataFrame) -> pd.DataFrame:
    """An adder that looks one column ahead is right exactly when no carry travels farther."""
    once = rows[rows["repair"] == rows["repair"].iloc[0]]
    ideal = once.assign(repair=IDEAL, correct=once["deepest_chain"] < 2, fallbacks=0)
    return pd.concat([rows, ideal]).replace({"repair": {"none": UNTOUCHED}})


def lengths_figure(
    rows: pd.DataFrame, problems: str = "uniform problems that no calibration saw", by: str = "digits"
) -> Figure:
    """Return the paper's Figure 7, from a table of answers."""
    table = summarise(_with_ideal(rows).rename(columns={"length": "digits"}), ["repair", by], "correct")
    caption = (
        f"Free greedy decoding, exact match with the answer's end, on {problems}. "
        f"{sample_sizes(table, 'test problems')} at each length, the same for every line. The paper's Figure 7."
    )
    chart = curves(table, by, "repair", "whole answers right", log_x=by == "digits", fixed=_SHADES)
    if by == "digits" and table[by].nunique() == 1:
        chart = dots(table, "repair", "repair", f"whole answers right, at {table[by].iloc[0]} {by}", fixed=_SHADES)
    return Figure("lengths", "Accuracy by length", caption, table, chart)


def map_figure(rows: pd.DataFrame) -> Figure:
    """Return the figure of a trace. Its table has each part's effect, and its mean for each side, exact ones first."""
    site = rows["site"].iloc[0]
    keys = ["site", "layer", "head"] if site == "feature" else ["layer", "head"]
    sides = rows.pivot_table("effect", keys, "side").reindex(columns=["x", "y"]).add_suffix("_side")
    rest = rows.groupby(keys).agg({"logit_difference": "mean", "exact": "all", "noise": "mean"})
    table = summarise(rows, keys, "effect", Estimate.change).join(sides.join(rest), on=keys)
    table = table.sort_values(["exact", "value"], ascending=False, ignore_index=True)
    shown = Heads.named(table.assign(site=table.get("site", site)))
    caption = (
        f"Each is one {site} activation, taken from the sum with a carry and put into the sum without. An "
        "effect is the "
        f"rise in the probability of the digit with the carry. {sample_sizes(table, 'pairs')}."
    )
    if site in MANY:
        chart = dots(shown, "part", None, "effect", unit="points", shares=False, rule=0)
        return Figure(f"{site}s", f"The leading {site}s", caption, table.rename(columns={"head": site}), chart)
    caption += " If some cells are boxed, the others are only estimates."
    chart = heatmap(shown, "layer", "head", "effect", unit="points", about=["part"])
    return Figure(
        "maps", "Where a patch moves the carry", caption, table if has_heads(site) else table.assign(head=None), chart
    )


_READING_A_STAIRCASE = (
    "A staircase is two diagonals in the bottom rows, one through each operand. The paper's Figure 5."
)


def pattern_figure(
    rows: pd.DataFrame, groups: Mapping[str, Sequence[Any]], reading: str = _READING_A_STAIRCASE
) -> Figure:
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
                legend=alt.Legend(title="attention (square-root scale)", format=".0%"),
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


def _of_the_same_digits(rows: pd.DataFrame) -> pd.DataFrame:
    """Return shares that add up: each of all the digits that have a next column, with 0 for the columns up to there.

    A row as measured is a mean over only those digits that have a column so far ahead.
    """
    keys = ["head", "x", "y"]
    ahead = rows[rows["offset"] > 0]
    farthest = ahead.groupby(keys)["offset"].transform("max")
    ahead = ahead.assign(share=ahead["share"] * (farthest + 1 - ahead["offset"]) / farthest)
    rest = rows[rows["offset"] == 0].join(ahead.groupby(keys)["share"].sum().rename("ahead"), on=keys)
    return pd.concat([rest.assign(share=1 - rest["ahead"].fillna(0)), ahead])


def staircase_figure(rows: pd.DataFrame, of_one_digit: bool = False) -> Figure:
    """Return the chart of which columns heads look at, counted from the one being written."""
    shares = (rows if of_one_digit else _of_the_same_digits(rows)).rename(columns={"offset": "columns_to_the_right"})
    table = summarise(shares, ["head", "columns_to_the_right"], "share", Estimate.share)
    chart = curves(table, "columns_to_the_right", "head", "share of attention to digits", rule=1 / rows["width"].mean())
    caption = (
        "How a head's attention to the operands is spread. At 0 is the column being "
        f"written{'' if of_one_digit else ', with all before it'}. A peak "
        f"at 1 is the paper's staircase; the dashed line is an even spread. {sample_sizes(table, 'test problems')}."
    )
    return Figure("staircase", "The staircase, scored over many problems", caption, table, chart)


_CELL = 50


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
