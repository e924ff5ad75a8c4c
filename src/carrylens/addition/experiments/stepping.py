"""What happens in a few long sums, digit by digit? Where do the heads look, and what mends a wrong digit?"""

import json
from typing import Any

import altair as alt
import pandas as pd
from pandas import DataFrame

from carrylens import Experiment, Figure

experiment = Experiment("stepping", "Steps")
_WIDTH = 12
_SUMS = 4
_LEAST_WEIGHT = 0.03
_LINES = {"x": "", "y": "+", "target": "sum", "wrote": "model"}
_ROLES = {"column": "the column's heads look here", "carry": "the carry's heads look here"}
_REMEDIES = {"pointer": "pointing the heads", "carry": "giving the carry", "uncopy": "zeroing the copying heads"}
_INK = "#1c2430"


def _chosen(ladder: DataFrame, ladder_looks: DataFrame) -> DataFrame:
    """Return the untouched steps of the first sums at the width nearest 12, and of a right one if any was watched."""
    watched = ladder_looks[["x", "y"]].drop_duplicates()
    steps = ladder.query("condition == 'nothing'").merge(watched)
    steps["sum"] = steps["x"] + " + " + steps["y"]
    # A token of several digits is written with its leading zeros.
    digits_in_a_column = len(ladder["x"].iloc[0]) // ladder["width"].iloc[0]
    for name in ("x_digit", "y_digit", "target"):
        steps[name] = steps[name].astype(str).str.zfill(digits_in_a_column)
    is_right = steps.groupby("sum", sort=False)["right"].all()
    width = min(steps["width"], key=lambda own: abs(own - _WIDTH))
    sums = [*steps.loc[steps["width"] == width, "sum"].unique()[: _SUMS - 1], *is_right.index[is_right][:1]]
    return pd.concat(steps[steps["sum"] == each] for each in dict.fromkeys(sums))


def _in_words(step: Any) -> list[str]:
    written = f"Digit {step.digit}: the model writes {step.wrote.strip() or 'a space'}"
    if step.right:
        return [f"{written}, which is right.", " "]
    remedy = " ".join(_REMEDIES.get(word, word) for word in step.cause.split())
    mended = "No remedy mends it." if step.cause == "unexplained" else f"It is mended by {remedy}."
    return [f"{written}, but {step.target} is right.", mended]


@experiment.figure
def a_sum_by_steps(ladder: DataFrame, ladder_looks: DataFrame) -> Figure:
    steps = _chosen(ladder, ladder_looks)
    cells = steps.assign(x=steps["x_digit"], y=steps["y_digit"]).melt(["sum", "digit", "right"], list(_LINES), "line")
    cells = cells.rename(columns={"digit": "column"}).astype({"value": str})
    looks = ladder_looks.merge(steps[["x", "y", "digit", "sum"]]).query(f"weight > {_LEAST_WEIGHT}")
    looks = looks.assign(column=looks["looks_at"] + 1, line=looks["side"], role=looks["role"].map(_ROLES))
    looks = looks[["sum", "digit", "line", "column", "role", "weight"]].round(2)

    first = steps.sort_values("right", kind="stable").query("digit > 1 or width == 1").iloc[0]
    sums = alt.param("sum", first["sum"], alt.binding_select(options=list(steps["sum"].unique()), name="Sum "))
    slider = alt.binding_range(min=1, max=int(steps["digit"].max()), step=1, name="Digit ")
    digit = alt.param("digit", int(first["digit"]), slider)
    names = alt.Axis(labelExpr=f"{json.dumps(_LINES)}[datum.value]", ticks=False, domain=False, title=None)
    place: dict[str, Any] = {
        "x": alt.X("column:O", axis=None),
        "y": alt.Y("line:O", scale=alt.Scale(domain=list(_LINES)), axis=names),
    }
    of_the_sum = alt.Chart(cells).transform_filter("datum.sum == sum").encode(**place)
    shades = alt.Scale(domain=list(_ROLES.values()), range=["#56b4e9", "#e69f00"])
    attention = alt.Chart(looks).transform_filter("datum.sum == sum && datum.digit == digit").mark_circle(opacity=0.7)
    attention = attention.encode(
        **place,
        size=alt.Size("weight:Q", scale=alt.Scale(domain=[0, 1], range=[0, 1500]), legend=None),
        color=alt.Color("role:N", scale=shades, legend=alt.Legend(title=None, columns=1, orient="bottom")),
        tooltip=["role", alt.Tooltip("weight", title="attention", format=".0%")],
    )
    frame = of_the_sum.transform_filter("datum.column == digit").mark_rect(color="#e6eaee")
    is_wrong = "datum.line == 'wrote' && !datum.right"
    digits = of_the_sum.mark_text(fontSize=20, fontWeight="bold").encode(
        text="value:N", fill=alt.condition(is_wrong, alt.value("#c1121f"), alt.value(_INK))
    )
    rule = alt.Chart(DataFrame({"rule": [1]})).mark_rule(color=_INK).encode(y=alt.value(84))
    said = {f"{step.sum} {step.digit}": _in_words(step) for step in steps.itertuples()}
    heading = alt.ExprRef(f"{json.dumps(said)}[sum + ' ' + digit] || ['This sum has no such digit.', ' ']")
    title = alt.TitleParams(heading, anchor="start", fontWeight="normal", fontSize=14, limit=470)
    chart = (
        alt.layer(frame, attention, digits, rule).add_params(sums, digit).properties(width=420, height=168, title=title)
    )
    caption = (
        "The model writes from left to right, and is given the right digits so far. A larger circle is more attention, "
        "and a red digit is wrong. Choose a test sum, and move through its digits with the slider or the arrow keys."
    )
    table = steps[["sum", "digit", "target", "wrote", "cause"]]
    return Figure("stepping", "Step through a sum", caption, table, chart)
