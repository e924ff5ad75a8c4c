"""Where does the next column's sum become a carry, and how does a carry cross a column of 9?

What each layer adds to the last token's state is read for every two digits in the next column. Along the direction
between low and high sums, a quantity is a ramp, and a decision is a step. The state itself keeps the ramp to the end,
so it could not show where a step is made.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from pandas import DataFrame

from carrylens import (
    Component,
    DoesNotApply,
    Estimate,
    Experiment,
    Figure,
    Finding,
    Record,
    curves,
    dots,
    heatmap,
    sample_sizes,
    summarise,
)
from carrylens.addition import Sums

experiment = Experiment(
    "threshold", "Threshold", "Where is the carry decided?", needs_skill=True, parts={"algorithm": ""}
)
# The first columns of the sums that are read. Each has a direction of its own, since it leads to other digits.
_FIRST_COLUMNS = ((1, 2), (3, 1), (2, 4), (4, 3))
_LOW = 5
_HIGH = 13
# A layer follows the next column's sum once a ramp or a step explains this share of its variance.
_FOLLOWS = 0.7
_AHEAD = "the deciding column, two ahead"
_OPERANDS = "the deciding column, against the last digit"
_LAST = "the last digit, against the deciding column"


def _each_first_column(detail_sums: int) -> list[tuple[Any, ...]]:
    return [(f"{x}-{y}", (x, y)) for x, y in _FIRST_COLUMNS if detail_sums]


@experiment.table(
    each=_each_first_column,
    method="What each layer adds to the last token's state was projected on the difference between its means for low "
    "and for high next columns, and a line and the best step were fitted to that.",
)
def carry_ramp(first: tuple[int, int], study: Sums, role_parts: DataFrame) -> DataFrame:
    """Return the `level` of what each layer adds from the carry's on, for each two digits in the second column."""
    sums = study.grid_sums(int(role_parts["width"].iloc[0]), first)
    steps = study.steps(list(sums.values()), digits=1)
    totals = np.sum(list(sums), 1)
    tables = []
    arrival = min(Component.parse(part).layer for part in role_parts.query("role == 'carry'")["part"])
    for layer in range(arrival, study.model.layers):
        states = (steps.record(f"L{layer + 1}RES") - steps.record(f"L{layer}RES")).double().numpy()
        low, high = states[totals <= _LOW].mean(0), states[totals >= _HIGH].mean(0)
        level = (states - low) @ (high - low) / (np.square(high - low).sum() or 1)
        tables.append(DataFrame({"first_column": str(first), "layer": layer, "next_sum": totals, "level": level}))
    return pd.concat(tables)


@experiment.table(
    each=lambda detail_sums: [("all",)] if detail_sums else [],
    cost=2,
    method="Behind a column of 9, the digit last written was changed so that it contradicted the deciding column.",
)
def behind_nines(study: Sums, role_parts: DataFrame, detail_sums: int) -> DataFrame:
    """Return whether each digit `follows` a `source` of its carry. Digits wrong by more than a carry are left out."""
    if (width := int(role_parts["width"].iloc[0])) < 4:
        raise DoesNotApply("Sums of under four columns have no room for two columns of 9.")
    base = 10**study.group
    ahead = study.steps(study.problems(2, detail_sums, width=width), digits=1)
    # The second digit's own column is a 9 too, so the first digit has already shown whether the carry comes.
    behind = study.steps(study.problems(3, detail_sums, width=width), digits=2).select("digit == 2")
    heads = [f"L{study.model.layers - 1}H0"]
    tables = []
    for source, steps in {_AHEAD: ahead, _OPERANDS: behind}.items():
        frame = steps.frame
        flip = np.where(frame["carry"], -1, 1)
        _, wrote = steps.read(heads, after=list(frame["last"] + flip) if steps is behind else None)
        written = pd.to_numeric(pd.Series(wrote), errors="coerce")
        is_aligned = (written == frame["target"]) | (written == (frame["target"] + flip) % base)
        tables.append(frame.assign(source=source, follows=written == frame["target"])[is_aligned])
    return pd.concat([*tables, tables[-1].assign(source=_LAST, follows=~tables[-1]["follows"])])


def shapes(carry_ramp: DataFrame) -> DataFrame:
    """Return, for each layer and first column, the variance that a ramp and the best step explain, and that step."""
    rows = []
    for (layer, first), own in carry_ramp.groupby(["layer", "first_column"]):
        if own["level"].std() > 0:
            steps = {at: own["level"].corr(own["next_sum"] >= at) ** 2 for at in range(1, 19)}
            best = max(steps, key=steps.__getitem__)
            ramp = own["level"].corr(own["next_sum"]) ** 2
            rows.append({"layer": layer, "first_column": first, "ramp": ramp, "step": steps[best], "threshold": best})
    if not rows:
        raise DoesNotApply("The last token's state does not depend on the next column.")
    return DataFrame(rows)


@experiment.finding
def ramp_to_step(carry_ramp: DataFrame) -> Finding:
    found = shapes(carry_ramp)
    means = found.groupby("layer")[["ramp", "step"]].mean()
    if (stepping := means.query(f"step > ramp and step > {_FOLLOWS}")).empty:
        layer = means["step"].idxmax()
        return Finding(
            f"No layer turns the next column's sum into a step. The nearest is layer {layer}, where a step explains "
            f"{means['step'][layer]:.0%} of what it adds, and a ramp {means['ramp'][layer]:.0%}."
        )
    layer = stepping.index.min()
    thresholds = found.query(f"layer == {layer}")["threshold"]
    at = " to ".join(map(str, sorted({thresholds.min(), thresholds.max()})))
    ramps = means.query(f"layer < {layer} and ramp > {_FOLLOWS}")["ramp"]
    before = f" In layer {ramps.idxmax()}, a ramp explains {ramps.max():.0%}." if len(ramps) else ""
    return Finding(
        f"The next column's sum first becomes a step in layer {layer}, at a sum of {at}, where the arithmetic has 10. "
        f"A step explains {means['step'][layer]:.0%} of what that layer adds, and a ramp "
        f"{means['ramp'][layer]:.0%}.{before}"
    )


@experiment.finding
def across_a_nine(run: Record) -> Finding:
    ahead, last = (Estimate.proportion(run.some("behind_nines", source=each)["follows"]) for each in (_AHEAD, _LAST))
    looks = "looks at least somewhat" if ahead.low > 0.5 else "does not clearly look"
    if last.low > 0.5:
        conflict = "it reads the carry off that digit"
    else:
        conflict = "it goes by the operands" if last.high < 0.5 else "neither clearly wins"
    return Finding(
        f"Behind a column of 9, the model {looks} further ahead: {ahead.percent()} of digits follow the deciding "
        f"column, where a guess gives 50%. Where the digit just written contradicts that column, {conflict}: "
        f"{last.percent()} follow the digit.",
        last,
        "nines",
    )


@experiment.figure
def by_layer(carry_ramp: DataFrame) -> Iterator[Figure]:
    rows = shapes(carry_ramp).melt("layer", ["ramp", "step"], "shape", "explained")
    table = summarise(rows, ["shape", "layer"], "explained", Estimate.share)
    caption = (
        "What each layer adds to the last token's state, along the direction between low and high next columns, over "
        "all 100 pairs of their digits. A perfect ramp gives a step about 70%, and the reverse. "
        f"{sample_sizes(table, 'first columns')}."
    )
    chart = curves(table, "layer", "shape", "variance explained")
    yield Figure("threshold", "From a ramp to a step", caption, table, chart)

    table = summarise(carry_ramp, ["layer", "next_sum"], "level", Estimate.mean)
    caption = f"The same level by the next column's sum: 0 for low sums, and 1 for high. {sample_sizes(table, 'sums')}."
    chart = heatmap(table.assign(value=table["value"] - 0.5), "next_sum", "layer", "level, less a half", unit=".1f")
    yield Figure("threshold-levels", "What each layer adds", caption, table, chart)


@experiment.figure
def nines(behind_nines: DataFrame) -> Figure:
    table = summarise(behind_nines, ["source"], "follows")
    caption = (
        "In the first row, the next column comes to 9. In the others, so does the digit's own, and the digit before it "
        "is changed so that it implies the other carry. Only digits that are right but for the carry count. "
        f"{sample_sizes(table, 'test digits')}."
    )
    chart = dots(table, "source", None, "digits that follow it", rule=0.5)
    return Figure("nines", "What a carry follows behind a column of 9", caption, table, chart)
