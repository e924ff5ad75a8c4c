"""Reading the interventions on wrong digits: which variable mends one, and which column it was taken from."""

from math import ceil

import numpy as np
import pandas as pd

from carrylens.arithmetic.interchange import Digit
from carrylens.arithmetic.mistakes import find_mistake, shuffled_kinds
from carrylens.arithmetic.problem import Problem

MENDS = ("the carry", "the column's sum", "either", "only both", "neither")
# A written digit depends on an operand's digit if changing that takes more than this share of its probability.
DEPENDS = 0.5
# As a share of the sums.
_TRACED = 1 / 4


def first_wrong(rows: pd.DataFrame) -> pd.DataFrame:
    """Of the table of `mends`, each sum's first wrong digit, with the variable that it is `mended_by`."""
    wrong = rows[~rows["right"]].sort_values("column", kind="stable").drop_duplicates(["x", "y"]).sort_index()
    carry = wrong["with_carry"]
    total = wrong["with_column_sum"]
    cases = [carry & ~total, total & ~carry, carry & total, wrong["with_both"]]
    return wrong.assign(mended_by=np.select(cases, MENDS[:-1], MENDS[-1]))


def digits_to_trace(rows: pd.DataFrame) -> list[Digit]:
    """Of the table of `mends`, some first wrong digits, and for comparison a few right ones. Each takes many passes."""
    count = ceil(len(rows.drop_duplicates(["x", "y"])) * _TRACED)
    right = rows[rows["right"]]
    chosen = pd.concat([first_wrong(rows)[:count], right.sample(min(len(right), ceil(count / 2)), random_state=0)])
    return [Digit(problem, column - 1) for problem, column in zip(_problems(chosen), chosen["column"], strict=True)]


def taken_from(rows: pd.DataFrame) -> pd.DataFrame:
    """Of the table of `dependence`, a row for each written digit, with its `source`."""
    keys = ["width", "x", "y", "column", "right"]
    found = [(*key, _source(own)) for key, own in rows.groupby(keys, sort=False)]
    return pd.DataFrame(found, columns=[*keys, "source"])


def _source(rows: pd.DataFrame) -> str:
    """A right digit may depend on the next column as well, through the carry, so its own column is looked for first."""
    offsets = rows[rows["loss"] > DEPENDS].groupby("side")["offset"].agg(set)
    if offsets.empty:
        return "no digit"
    if not all(0 in own for own in offsets):
        return "another column"
    return "the same column" if len(offsets) == rows[rows["offset"] == 0]["side"].nunique() else "one operand alone"


def kinds_of(answers: pd.DataFrame) -> pd.Series:
    """Each answer's mistake by today's rules, whichever release stored it. It is empty for a right one."""
    mistakes = map(find_mistake, _problems(answers), answers["output"])
    return pd.Series([each.kind if each else "" for each in mistakes], answers.index)


def kinds_after_shuffling(answers: pd.DataFrame) -> pd.Series:
    tables = (rows for _, rows in answers.groupby("length"))
    return pd.concat(pd.Series(shuffled_kinds(_problems(rows), list(rows["output"])), rows.index) for rows in tables)


def _problems(rows: pd.DataFrame) -> list[Problem]:
    return [Problem(int(x), int(y), op) for x, y, op in zip(rows["x"], rows["y"], rows["op"], strict=True)]
