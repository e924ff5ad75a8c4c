"""What a run has found of single digits: the kinds of mistake, and whether a quantity is a ramp or a step."""

from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
import pandas as pd

from carrylens.addition.arithmetic.mistakes import find_mistake, shuffled_kinds
from carrylens.addition.arithmetic.problem import Problem

# A written digit depends on an operand's digit if changing that takes more than this share of its probability.
DEPENDS = 0.5
Values = Annotated[np.ndarray, "cells"]
_ENOUGH = 0.5
CLEAR_LEAD = 0.1
# The least sum of two digits that makes a carry.
CARRIES_FROM = 10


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
    """Return each answer's mistake by today's rules, whichever release stored it. It is empty for a right one."""
    mistakes = map(find_mistake, _problems(answers), answers["output"])
    return pd.Series([each.kind if each else "" for each in mistakes], answers.index)


def kinds_after_shuffling(answers: pd.DataFrame) -> pd.Series:
    tables = (rows for _, rows in answers.groupby("length"))
    return pd.concat(pd.Series(shuffled_kinds(_problems(rows), list(rows["output"])), rows.index) for rows in tables)


def _problems(rows: pd.DataFrame) -> list[Problem]:
    return [Problem(int(x), int(y), op) for x, y, op in zip(rows["x"], rows["y"], rows["op"], strict=True)]


@dataclass(frozen=True)
class Shape:
    """The shares of an activation's variance that a `line` explains, a `step` at the threshold, and the best step."""

    line: float
    step: float
    best_step: float

    @classmethod
    def of(cls, activations: Values, sums: Values, threshold: float) -> "Shape":
        steps = [_explained(activations, sums >= each) for each in np.unique(sums)]
        return cls(_explained(activations, sums), _explained(activations, sums >= threshold), max(steps))

    @property
    def kind(self) -> Literal["decision", "quantity", "unclear"]:
        if self.step > max(_ENOUGH, self.line + CLEAR_LEAD) and self.step >= self.best_step:
            return "decision"
        if self.line > max(_ENOUGH, self.best_step + CLEAR_LEAD):
            return "quantity"
        return "unclear"


def _explained(values: Values, by: Values) -> float:
    if np.ptp(values) == 0 or np.all(by == by[0]):
        return 0.0
    return float(np.corrcoef(values, by)[0, 1] ** 2)
