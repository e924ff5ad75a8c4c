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
    return [Digit(Problem(int(row.x), int(row.y), row.op), row.column - 1) for row in chosen.itertuples()]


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
    return "its own column" if len(offsets) == rows[rows["offset"] == 0]["side"].nunique() else "one operand alone"


def with_kinds(wrong: pd.DataFrame) -> pd.DataFrame:
    """Rows of wrong answers, with each `mistake` and its null by today's rule, whichever release stored them."""
    tables = []
    for _, rows in wrong.groupby("length", sort=False):
        problems = [Problem(int(row.x), int(row.y), row.op) for row in rows.itertuples()]
        mistakes = map(find_mistake, problems, rows["output"])
        kinds = [each.kind if each else "" for each in mistakes]
        tables.append(rows.assign(mistake=kinds, shuffled_mistake=shuffled_kinds(problems, list(rows["output"]))))
    return pd.concat(tables)
