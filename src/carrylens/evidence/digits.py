"""Reading wrong answers: the kind of each mistake, and which column a wrong digit was taken from."""

import pandas as pd

from carrylens.arithmetic.mistakes import find_mistake, shuffled_kinds
from carrylens.arithmetic.problem import Problem

# A written digit depends on an operand's digit if changing that takes more than this share of its probability.
DEPENDS = 0.5


def taken_from(rows: pd.DataFrame) -> str:
    """Say in words which column a written digit was taken from, given its table of `dependence`.

    A right digit may depend on the next column as well, through the carry, so its own column is looked for first.
    """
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
