"""Charts and tables of first digits, on sums with a carry and without."""

from typing import Any

import pandas as pd

from carrylens.addition.evidence.carry import per_problem
from carrylens.report.drawing import BLUE, GREY, RED, SKY, Figure, curves, dots, sample_sizes, side_by_side
from carrylens.study.intervals import mean_share, proportion, summarise

KIND_COLOURS = {"CC": RED, "OC": BLUE}
STAGE_COLOURS = {"untuned": GREY, "tuned": BLUE}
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
    names = {
        ("CC", "p_right"): "CC: right digit",
        ("CC", "p_flipped"): "CC: carry left out",
        ("OC", "p_right"): "OC: right digit",
        ("OC", "p_flipped"): "OC: carry put in",
    }
    long = pd.concat(
        rows[rows["kind"] == kind].assign(curve=name, p=rows[column]) for (kind, column), name in names.items()
    )
    probability = summarise(long, ["curve", "depth"], "p", mean_share)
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
    chart = side_by_side(left, right)
    return Figure("behaviour", "The first digit, by the depth of its carry", caption, table, chart)


def by_kind(
    rows: pd.DataFrame, label: str, panel: str | None = None, rule: float | None = None
) -> tuple[pd.DataFrame, Any]:
    """Return the table and the chart of first-digit accuracy on CC, on OC and on both, for each `label`."""
    keys = [*([panel] if panel else []), label, "kind"]
    table = summarise(pd.concat([rows, rows.assign(kind=BOTH)]), keys, "first_digit")
    shades = KIND_COLOURS | {BOTH: GREY}
    return table, dots(table, label, "kind", "first-digit accuracy", panel=panel, rule=rule, fixed=shades)


def percentages_by_kind(rows: pd.DataFrame, *columns: str) -> dict[str, str]:
    """Return the cells of one line of an ablation table."""
    return {
        f"{kind} {_MEASURES[column]}": proportion(of_kind[column]).percent()
        for kind, of_kind in rows.groupby("kind")
        for column in columns
    }


def ablation_figure(rows: pd.DataFrame) -> Figure:
    table, chart = by_kind(_named(rows), "method", panel="heads")
    caption = (
        "Each panel's heads, edited at the deciding column in the prompt's last row. A push "
        "towards carrying raises CC and lowers OC, so only their mean shows skill. "
        f"{sample_sizes(table[table['kind'] != BOTH], 'test problems')} of each kind; random heads are "
        f"{rows['draw'].max() + 1} draws from the same layers."
    )
    if "attention" in rows and not (matched := rows[rows["method"] == "matched"]).empty:
        others = matched.iloc[0]
        own = rows[(rows["method"] == "zero") & (rows["depth"] == matched["depth"].iloc[0])]
        caption += (
            f" In the first panel, the heads that look as much are {others['heads']}. They give that column "
            f"{others['attention']:.0%} of their attention, and the panel's heads {own['attention'].iloc[0]:.0%}."
        )
    return Figure("ablation", "Ablating and re-weighting the heads", caption, table, chart)


def ablation_table(rows: pd.DataFrame) -> Figure:
    table = pd.DataFrame(
        {"depth": depth, "method": method, "N": len(part) // part["kind"].nunique()}
        | percentages_by_kind(part, "first_digit", "whole_answer", "flipped")
        for (depth, method), part in _named(rows).groupby(["depth", "method"], sort=False)
    )
    caption = (
        "The paper's Table 1. “Carry flipped” is how often the first digit is exactly the one with the carry the other "
        "way, which for CC is plain modular arithmetic (the paper's Figure 6)."
    )
    return Figure("ablation-table", "The same in figures", caption, table)


def _named(rows: pd.DataFrame) -> pd.DataFrame:
    problems = per_problem(rows)
    heads = rows[rows["method"] == "zero"].groupby("depth")["heads"].first()
    ordered = pd.concat(problems[problems["method"] == method].assign(method=name) for method, name in _METHODS.items())
    ordered = ordered.sort_values("depth", kind="stable")
    return ordered.assign(heads=[f"depth {depth}: {heads[depth]}" for depth in ordered["depth"]])
