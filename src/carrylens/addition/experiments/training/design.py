"""Which design has training built: one head that finds the deciding column, or a head for each depth?"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import pandas as pd

from carrylens.addition.evidence.carry import CONFIRMED, can_carry, held_out
from carrylens.addition.evidence.training import (
    BY_DEPTH,
    TARGET,
    after,
    depth_heads,
    design,
    detection_heads,
    following,
    target_heads,
    trained_depth,
    was_searched,
)
from carrylens.report.drawing import POINTS, Figure, dots, sample_sizes
from carrylens.sites import Head
from carrylens.study.experiment import Experiment
from carrylens.study.intervals import mean_change, summarise
from carrylens.study.record import Record


def _leaders(record: Record) -> dict[int, Head]:
    return depth_heads(after(record), trained_depth(record))


def _design(record: Record) -> str:
    return design(after(record), trained_depth(record))


def _who_serves_what(leaders: dict[int, Head]) -> str:
    depths = {head: [str(depth) for depth, own in leaders.items() if own == head] for head in leaders.values()}
    return "; ".join(f"{head} at depth{'s' if len(own) > 1 else ''} {', '.join(own)}" for head, own in depths.items())


def figures(record: Record) -> Iterator[Figure]:
    if _design(record) != BY_DEPTH:
        return
    rows = pd.concat(
        held_out(after(record), depth, head).assign(chains=f"depth {depth}", leader=str(head))
        for depth, head in _leaders(record).items()
    )
    table = summarise(rows, ["chains", "leader"], "effect", mean_change)
    caption = (
        "The depth is how many columns away the carry is decided. The effect is the rise in the probability of the "
        f"digit with a carry, when that head alone reads a sum that has one. {sample_sizes(table, 'fresh test pairs')}."
    )
    chart = dots(table, "chains", "leader", "effect", unit=POINTS, shares=False, rule=0)
    yield Figure("design", "The head that leads at each depth", caption, table, chart)


def findings(record: Record) -> Iterator[str]:
    if leaders := _leaders(record):
        yield f"Its design is: {_design(record)}. The leading reliable heads are {_who_serves_what(leaders)}."


def _answer(record: Record) -> str:
    stage = after(record)
    if _design(record) == TARGET:
        head = target_heads(stage)[0]
        follows = following(stage, head)
        needs = "".join(
            f" It needs head {own} to pair each column's digits first." for own in detection_heads(stage)[:1]
        )
        return (
            f"After training, head {head} looks up the column that decides a carry, wherever it is. A column that "
            f"decides gets {follows.points()} more of its attention, in {follows.n} test sums.{needs}"
        )
    if _design(record) == BY_DEPTH:
        leaders = _leaders(record)
        weakest = min(mean_change(held_out(stage, depth, head)["effect"]) for depth, head in leaders.items())
        return (
            f"After training, different heads carry at different depths: {_who_serves_what(leaders)}. The weakest of "
            f"them moves the carry by {weakest.points()}, in {weakest.n} test pairs."
        )
    return "No head was confirmed that finds the deciding column of a deep chain."


def summary(record: Record) -> dict[str, Any]:
    stage = after(record)
    found = {"design": _design(record), "depth_heads": {str(at): str(head) for at, head in _leaders(record).items()}}
    return found | ({"answer": _answer(record)} if can_carry(stage) and was_searched(stage) else {})


EXPERIMENT = Experiment(
    name="design",
    title="Design",
    question="Which design does it have?",
    needs=(*CONFIRMED, "circuit"),
    figures=figures,
    findings=findings,
    summary=summary,
)
