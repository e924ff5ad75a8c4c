"""Figures with their 95% intervals.

An interval that is one of several `comparisons` is widened by Bonferroni's rule, so that all of them hold together.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from math import hypot, inf, sqrt
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
from pandas import DataFrame
from scipy import stats

from carrylens.errors import NoEvidence

_used: ContextVar[set[str] | None] = ContextVar("used", default=None)


@contextmanager
def methods_used(names: set[str]) -> Iterator[None]:
    """Add to `names` each kind of interval that is made meanwhile, so that a run's methods cite no other."""
    before = _used.set(names)
    try:
        yield
    finally:
        _used.reset(before)


def _cite(method: str) -> None:
    if (names := _used.get()) is not None:
        names.add(method)


class Estimate(NamedTuple):
    """A figure, its 95% interval, and the size of its sample."""

    value: float
    low: float
    high: float
    n: int

    @classmethod
    def proportion(cls, outcomes: Any, comparisons: int = 1) -> Estimate:
        """Return the share of outcomes that are true, with Wilson's interval.

        Outcomes between 0 and 1, such as means over random draws, make it conservative.
        """
        _cite("Wilson's for proportions")
        n = len(outcomes)
        share = float(np.mean(outcomes))
        z = _normal_reach(comparisons)
        centre = (share + z**2 / (2 * n)) / (1 + z**2 / n)
        half = z * sqrt(share * (1 - share) / n + z**2 / (4 * n**2)) / (1 + z**2 / n)
        return cls(share, centre - half, centre + half, n).within(0, 1)

    @classmethod
    def mean(cls, values: Any, comparisons: int = 1) -> Estimate:
        """Return a mean with Student's interval. A single value has none."""
        _cite("Student's for means")
        n = len(values)
        centre = float(np.mean(values))
        half = inf if n < 2 else float(_student_reach(n, comparisons) * np.std(values, ddof=1) / sqrt(n))
        return cls(centre, centre - half, centre + half, n)

    @classmethod
    def share(cls, values: Any, comparisons: int = 1) -> Estimate:
        """Return the mean of a probability, or of a share of attention."""
        return cls.mean(values, comparisons).within(0, 1)

    @classmethod
    def change(cls, values: Any, comparisons: int = 1) -> Estimate:
        """Return the mean of a change in a probability or a share, such as a patch's effect."""
        return cls.mean(values, comparisons).within(-1, 1)

    @classmethod
    def paired(cls, after: Any, before: Any) -> Estimate:
        """Return the gain in a yes-or-no outcome on the same problems, with Agresti and Min's interval."""
        _cite("Agresti and Min's for paired gains")
        change = np.asarray(after, dtype=float) - np.asarray(before, dtype=float)
        n = len(change)
        centre = change.sum() / (n + 2)
        half = _normal_reach(1) * sqrt(((change**2).sum() + 1) / (n + 2) - centre**2) / sqrt(n + 2)
        return cls(float(change.mean()), centre - half, centre + half, n).within(-1, 1)

    @classmethod
    def ratio(cls, part: Any, whole: Any, what: str = "The whole change", comparisons: int = 1) -> Estimate:
        """Return the ratio of two means over the same problems, by Fieller's method.

        It raises `NoEvidence` unless the `whole`, which `what` names, is clearly positive.
        """
        part = np.asarray(part, dtype=float)
        whole = np.asarray(whole, dtype=float)
        if not cls.mean(whole, comparisons).low > 0:
            raise NoEvidence(f"{what} is not clearly above zero, so no share of it can be taken.")
        _cite("Fieller's for ratios")
        n = len(part)
        value = float(part.mean() / whole.mean())
        # The interval holds each r for which Student's interval of `part - r * whole` includes zero.
        spread = np.cov(part - value * whole, whole) * _student_reach(n, comparisons) ** 2 / n
        certain = whole.mean() ** 2 - spread[1, 1]
        centre = value - spread[0, 1] / certain
        half = sqrt(spread[0, 1] ** 2 + certain * spread[0, 0]) / certain
        return cls(value, float(centre - half), float(centre + half), n)

    @classmethod
    def of_whole(cls, rows: DataFrame, column: str = "effect", minus: DataFrame | None = None) -> Estimate:
        """Return a column's share of the `whole` change, or its lead over that of other rows of the same pairs.

        The rows of one pair are averaged first, so that N counts pairs.
        """
        own = _by_pair(rows, column)
        return cls.ratio(own[column] - (0 if minus is None else _by_pair(minus, column)[column]), own["whole"])

    def minus(self, other: Estimate) -> Estimate:
        """Return the difference from the figure of an independent sample, by Newcombe's method."""
        _cite("Newcombe's for differences between samples")
        value = self.value - other.value
        below = hypot(self.value - self.low, other.high - other.value)
        above = hypot(self.high - self.value, other.value - other.low)
        return Estimate(value, value - below, value + above, self.n + other.n)

    def over_seeds(self, values: Sequence[float]) -> Estimate:
        """Return the mean of the `values` that seeds gave this figure, with an interval that also holds this one.

        A few seeds may agree by luck, so their interval must not be narrower than that of their pooled problems.
        """
        spread = Estimate.mean(values)
        return spread._replace(low=min(spread.low, self.low), high=max(spread.high, self.high))

    def within(self, least: float, most: float) -> Estimate:
        """Cut the interval to the range that the quantity can have. A single value still has none."""
        if self.high == inf:
            return self
        # The figure itself stays inside, even where rounding has taken it just out of its range.
        low = min(self.value, max(least, self.low))
        high = max(self.value, min(most, self.high))
        return self._replace(low=float(low), high=float(high))

    def percent(self) -> str:
        return f"{self.value:z.0%} [{self.low * 100:z.0f}, {self.high * 100:z.0f}]"

    def points(self) -> str:
        return f"{self.value * 100:+z.1f} points [{self.low * 100:+z.1f}, {self.high * 100:+z.1f}]"


def summarise(
    rows: DataFrame, by: Sequence[str], column: str, estimator: Callable[..., Estimate] = Estimate.proportion
) -> DataFrame:
    """Return a row for each group of rows, with the columns `by`, and then value, low, high and n of its `column`.

    A group whose estimate raises `NoEvidence` is left out.
    """
    found = []
    groups = rows.groupby(list(by), sort=False)
    is_of_rows = estimator == Estimate.of_whole
    for key, own in groups if is_of_rows else groups[column]:
        with suppress(NoEvidence):
            found.append((*key, *(estimator(own, column) if is_of_rows else estimator(own.to_numpy()))))
    if not found:
        raise NoEvidence(f"This run has no figure for {column}.")
    return DataFrame(found, columns=[*by, *Estimate._fields])


def _by_pair(rows: DataFrame, column: str) -> DataFrame:
    if rows.empty:
        raise NoEvidence("This run has no such patches to compare.")
    return rows.groupby("pair" if "pair" in rows else ["base", "source"])[[column, "whole"]].mean()


def _normal_reach(comparisons: int) -> float:
    return NormalDist().inv_cdf(1 - 0.025 / comparisons)


def _student_reach(n: int, comparisons: int) -> float:
    return float(stats.t.ppf(1 - 0.025 / comparisons, n - 1))
