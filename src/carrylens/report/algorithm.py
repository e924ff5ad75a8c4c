"""One sum's first digit as a picture: from its digits, through heads, to the two variables and the answer."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import altair as alt
import pandas as pd

from carrylens.arithmetic.interchange import CARRY, VariableName, in_words
from carrylens.arithmetic.problem import Problem
from carrylens.evidence.intervals import Estimate
from carrylens.report.drawing import BLUE, GREY, RED
from carrylens.variables.subspace import Directions

_INK = "#1c2430"
_WIDTH = 560
_LINE = 17
_GAP = 24
_PADDING = 10
# The left and right edges of the two lanes, and of a box that spans both.
_LANES = {"sum": (0.0, 0.485), "carry": (0.515, 1.0), "both": (0.0, 1.0)}
_SHADES = {"sum": BLUE, "carry": RED, "both": _INK}


class Step(NamedTuple):
    """One variable: the `heads` that write it and their share, and how often its `directions` swap it."""

    name: VariableName
    heads: Sequence[str]
    written: Estimate | None
    directions: Directions
    swaps: Estimate


def algorithm_picture(problem: Problem, steps: Sequence[Step], both: Estimate) -> tuple[pd.DataFrame, Any]:
    """Its table, and the chart. The first line of each box is bold."""
    lanes = {"carry" if step.name == CARRY else "sum": step for step in steps}
    carry = int(problem.carries_into(0))
    total = problem.digit(0, carry=False)
    columns = {"sum": ("first column", problem.columns[0]), "carry": ("next column", problem.columns[1])}
    values = {"sum": f"column's sum = {total}", "carry": f"carry = {carry}"}
    result = [f"first digit = {total} + {carry} = {total + carry}", "swapping both, from two other sums,"]
    levels = [
        {"both": [f"{problem.x} + {problem.y} = {problem.answer}"]},
        {lane: [f"{x} + {y}", f"in the {place}"] for lane, (place, (x, y)) in columns.items()},
        {lane: _heads(step) for lane, step in lanes.items()},
        {lane: [values[lane], *_subspace(step)] for lane, step in lanes.items()},
        {"both": [*result, f"works in {both.percent()}"]},
    ]
    figures = [(f"swapping {in_words(step.name)}", step.swaps) for step in steps] + [("swapping both", both)]
    figures += [(f"the heads' share of {in_words(step.name)}", step.written) for step in steps if step.written]
    return pd.DataFrame({"step": name, **figure._asdict()} for name, figure in figures), _flow(levels)


def _heads(step: Step) -> list[str]:
    if step.written is None:
        return ["heads", "were not traced"]
    rows = [", ".join(step.heads[at : at + 2]) for at in range(0, len(step.heads), 2)]
    return [f"{len(step.heads)} heads", *rows, f"write {step.written.percent()}"]


def _subspace(step: Step) -> list[str]:
    rank = step.directions.rank
    where = f"{rank} direction{'s' if rank > 1 else ''}, {step.directions.component}"
    return [where, "a swap works in", step.swaps.percent()]


def _flow(levels: Sequence[dict[str, list[str]]]) -> Any:
    """Boxes in rows, with an arrow down each lane between them."""
    boxes = []
    texts = []
    arrows = []
    top = 0
    for level in levels:
        bottom = top + 2 * _PADDING + _LINE * max(map(len, level.values()))
        for lane, lines in level.items():
            left, right = _LANES[lane]
            boxes.append({"left": left, "right": right, "top": top, "bottom": bottom, "shade": _SHADES[lane]})
            for at, line in enumerate(lines):
                height = top + _PADDING + _LINE * (at + 0.5)
                texts.append({"across": (left + right) / 2, "top": height, "line": line, "first": at == 0})
        if top:
            arrows += [
                {"across": sum(_LANES[lane]) / 2, "top": top - 6, "bottom": top - _GAP} for lane in ("sum", "carry")
            ]
        top = bottom + _GAP

    def across(field: str) -> alt.X:
        return alt.X(f"{field}:Q", scale=alt.Scale(domain=[0, 1]), axis=None)

    down = alt.Y("top:Q", scale=alt.Scale(domain=[bottom, 0], nice=False), axis=None)
    frames = alt.Chart(pd.DataFrame(boxes)).mark_rect(cornerRadius=8, fillOpacity=0.07, strokeWidth=1.5)
    shades = {"fill": alt.Fill("shade:N", scale=None), "stroke": alt.Stroke("shade:N", scale=None)}
    words = alt.Chart(pd.DataFrame(texts)).encode(x=across("across"), y=down, text="line:N")
    pointing = alt.Chart(pd.DataFrame(arrows)).encode(x=across("across"), y=down)
    return alt.layer(
        frames.encode(x=across("left"), x2="right:Q", y=down, y2="bottom:Q", **shades),
        pointing.mark_rule(color=GREY, strokeWidth=2).encode(y2="bottom:Q"),
        pointing.mark_point(shape="triangle-down", filled=True, color=GREY, opacity=1, size=110),
        words.transform_filter("datum.first").mark_text(fontSize=14, fontWeight="bold", color=_INK),
        words.transform_filter("!datum.first").mark_text(fontSize=12.5, color=_INK),
    ).properties(width=_WIDTH, height=bottom)
