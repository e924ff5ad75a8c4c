"""Whether an activation is a decision or a quantity, from how it varies with a column's sum.

Either shape explains much of the other: over all pairs of digits, a step at 10 explains 67% of the plain sum. So a good
fit shows nothing by itself, and a shape is named only where it clearly beats its rival.
"""

from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np

Values = Annotated[np.ndarray, "cells"]
_ENOUGH = 0.5
CLEAR_LEAD = 0.1
# The least sum of two digits that makes a carry.
CARRIES_FROM = 10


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
