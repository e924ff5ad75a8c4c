"""How do the roles' heads know which column to fetch? The hypothesis is that their queries say so.

Given the queries of another digit, the model should write that digit. The rival is that the queries hold the digit
itself, so they are also taken from another sum, and the model must still write its own sum's.
"""

import random
from collections.abc import Iterator

import numpy as np
import pandas as pd
from pandas import DataFrame

from carrylens import (
    Check,
    DoesNotApply,
    Edit,
    Estimate,
    Experiment,
    Figure,
    Finding,
    Record,
    dots,
    sample_sizes,
    summarise,
)
from carrylens.addition import Sums

experiment = Experiment(
    "pointer", "Pointer", "How do those heads find their column?", needs_skill=True, parts={"algorithm": ""}
)
_OWN = "the same sum's queries"
_OTHER = "another sum's queries"
_RANDOM = "random heads' queries"
_UNTOUCHED = "untouched"
_SHIFTED = "one position further on"
_REWRITTEN = "after another digit"
# A cue moves the pointer if the heads' own column loses this share of its attention.
_MOVES = 0.5


def _elsewhere(steps: DataFrame, seed: int) -> DataFrame:
    """Return, by step, a step of the same sum with another digit to write, and that step's twin in another sum.

    That step's column does not come to 9, where the digit before it would tell the carry.
    """
    rng = random.Random(seed)
    frame = steps.assign(sum=steps.groupby(["x", "y"]).ngroup())
    chosen = {}
    for step in frame.itertuples():
        options = frame[(frame["sum"] == step.sum) & (frame["target"] != step.target) & ~frame["passes"]]
        if len(options):
            own = frame.loc[rng.choice(options.index)]
            twins = frame[(frame["digit"] == own["digit"]) & (frame["target"] != own["target"])]
            chosen[step.Index] = {_OWN: own.name, _OTHER: rng.choice(list(twins.index) or [own.name])}
    return DataFrame.from_dict(chosen, orient="index")


@experiment.table(
    cost=2, method="The roles' heads were given the queries that they had at another digit, after the rotary step."
)
def pointer_swaps(study: Sums, role_parts: DataFrame, role_sums: int) -> DataFrame:
    roles = study.roles(role_sums).with_rows(role_parts)
    steps = roles.steps("test")
    if not roles.heads("column") or (donors := _elsewhere(steps.frame, study.seed)).empty:
        raise DoesNotApply("This takes whole heads that fetch the column, in sums of three columns or more.")

    def asking(heads: list[str], donor: str) -> list[Edit]:
        queries = {head: steps.record(f"{head}.q")[list(donors[donor]), None] for head in heads}
        return [Edit.replace(f"{head}.q", own, at="last") for head, own in queries.items()]

    heads = list(dict.fromkeys(roles.heads("column") + roles.heads("carry")))
    conditions = {_OWN: asking(heads, _OWN), _OTHER: asking(heads, _OTHER)}
    conditions |= {_RANDOM: asking(study.others(heads)[0], _OWN), _UNTOUCHED: []}
    return steps.select(donors.index).measure(conditions, list(steps.frame["target"][donors[_OWN]]))


@experiment.table(
    each=lambda detail_sums: [("all",)] if detail_sums else [],
    cost=2,
    method="The column's heads were read again with the writing token one position further on, and after another "
    "digit.",
)
def pointer_cues(study: Sums, role_parts: DataFrame, role_sums: int) -> DataFrame:
    """Return each step's attention to its own column and to the next, as shares of that to all digits."""
    roles = study.roles(role_sums).with_rows(role_parts)
    steps = roles.steps("test").select("digit > 1")
    if not (steps and roles.heads("column")):
        raise DoesNotApply("This takes whole heads that fetch the column, in sums of three columns or more.")
    base = 10**study.group
    others = [(last + base // 2) % base or base // 2 + 1 for last in steps.frame["last"]]
    readings = {
        _UNTOUCHED: steps.read(roles.heads("column")),
        _SHIFTED: steps.read(roles.heads("column"), shift=1),
        _REWRITTEN: steps.read(roles.heads("column"), after=others),
    }
    tables = []
    for cue, (looks, _) in readings.items():
        by_column = looks.sum((1, 2))
        shares = by_column / by_column.sum(1, keepdims=True)
        own, following = (shares[np.arange(len(steps)), steps.frame["column"] + ahead] for ahead in (0, 1))
        tables.append(steps.frame.assign(cue=cue, own=own, following=following))
    return pd.concat(tables)


def _written(run: Record, condition: str) -> pd.Series:
    return run.some("pointer_swaps", condition=condition)["right"]


@experiment.claim("pointer", "Those heads' queries choose the column")
def chooses(run: Record, bar: float = 0.5, margin: float = 0.2) -> Iterator[Check]:
    """With another digit's queries, the model writes that digit in over {bar:.0%} of cases. With the same step's
    queries from another sum, it does so over {margin:points} more often than with random heads' queries.
    """
    share = Estimate.proportion(_written(run, _OWN))
    yield Check("Steps that write the other digit, given its queries", share, bar, is_share=True)
    lead = Estimate.paired(_written(run, _OTHER), _written(run, _RANDOM))
    yield Check("Lead of another sum's queries over random heads' queries", lead, margin)


@experiment.finding
def another_digit(run: Record) -> Finding:
    own, other, drawn = (Estimate.proportion(_written(run, each)) for each in (_OWN, _OTHER, _RANDOM))
    return Finding(
        f"Given the queries that those heads had at another digit, the model writes that digit in {own.percent()} of "
        f"cases. With queries from another sum it is {other.percent()}, and with random heads' {drawn.value:.0%}.",
        own,
    )


@experiment.finding
def position_or_content(run: Record) -> Finding:
    own = {cue: run.some("pointer_cues", cue=cue)["own"] for cue in (_UNTOUCHED, _SHIFTED, _REWRITTEN)}
    kept = {cue: Estimate.ratio(own[cue], own[_UNTOUCHED]) for cue in (_SHIFTED, _REWRITTEN)}
    moves = {"position": kept[_SHIFTED].high < _MOVES, "the digit last written": kept[_REWRITTEN].high < _MOVES}
    cues = " and ".join(cue for cue, does in moves.items() if does)
    return Finding(
        (f"The pointer goes by {cues}." if cues else "Neither position nor the last digit alone moves the pointer.")
        + f" The right column has {own[_UNTOUCHED].mean():.0%} of the heads' attention to digits. It has "
        f"{own[_SHIFTED].mean():.0%} when the writing token is one position further on, and "
        f"{own[_REWRITTEN].mean():.0%} when the digit last written is changed.",
        kept[_SHIFTED],
        "pointer-cues",
    )


@experiment.figure
def swapped_queries(pointer_swaps: DataFrame) -> Figure:
    table = summarise(pointer_swaps, ["condition"], "right")
    caption = (
        "The roles' heads get the queries that they had while another digit of the answer was written. "
        f"{sample_sizes(table, 'test digits')}."
    )
    chart = dots(table, "condition", None, "steps that write that other digit")
    return Figure("pointer", "Making the model write another column's digit", caption, table, chart)


@experiment.figure
def cues(pointer_cues: DataFrame) -> Figure:
    columns = {"own": "the column being written", "following": "the next column"}
    rows = pointer_cues.melt("cue", list(columns), "looks_at", "share").replace({"looks_at": columns})
    table = summarise(rows, ["cue", "looks_at"], "share", Estimate.share)
    caption = (
        "A pointer that counts positions moves on by a column when the position does, with all tokens the same. One "
        f"that follows content moves when the last digit changes. {sample_sizes(table, 'test digits')}."
    )
    chart = dots(table, "cue", "looks_at", "share of the column's heads' attention to digits")
    return Figure("pointer-cues", "Position or content?", caption, table, chart)
