"""Figures with their 95% intervals.

An interval that is one of several `comparisons` is widened by Bonferroni's rule, so that all of them hold together.
"""

from collections.abc import Callable, Sequence
from math import hypot, inf, sqrt
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

METHODS = (
    "Intervals are 95%: Wilson's for proportions, Student's for means, Agresti and Min's for paired gains, Newcombe's "
    "for differences between samples, and Fieller's for ratios. That of a cut's share of attention is a "
    "bootstrap's. They are not corrected across figures."
)
_RESAMPLES = 2000


class Estimate(NamedTuple):
    """A figure, its 95% interval, and the size of its sample."""

    value: float
    low: float
    high: float
    n: int

    @staticmethod
    def mean(values: Any, comparisons: int = 1) -> "Estimate":
        return mean(values, comparisons)

    @staticmethod
    def proportion(outcomes: Any) -> "Estimate":
        return proportion(outcomes)

    def percent(self) -> str:
        return f"{self.value:z.0%} [{self.low * 100:z.0f}, {self.high * 100:z.0f}]"

    def points(self) -> str:
        return f"{self.value * 100:+z.1f} points [{self.low * 100:+z.1f}, {self.high * 100:+z.1f}]"


def proportion(outcomes: Any, comparisons: int = 1) -> Estimate:
    """Return a share with Wilson's interval.

    Outcomes between 0 and 1, such as means over random draws, make it conservative.
    """
    n = len(outcomes)
    share = float(np.mean(outcomes))
    z = _normal_reach(comparisons)
    centre = (share + z**2 / (2 * n)) / (1 + z**2 / n)
    half = z * sqrt(share * (1 - share) / n + z**2 / (4 * n**2)) / (1 + z**2 / n)
    return _within(Estimate(share, centre - half, centre + half, n), 0.0, 1.0)


def mean(values: Any, comparisons: int = 1, within: tuple[float, float] = (-inf, inf)) -> Estimate:
    """Return a mean with Student's interval, cut to the range that the quantity lies `within`.

    A single value has none.
    """
    n = len(values)
    centre = float(np.mean(values))
    if n < 2:
        return Estimate(centre, -inf, inf, n)
    half = float(_student_reach(n, comparisons) * np.std(values, ddof=1) / sqrt(n))
    return _within(Estimate(centre, centre - half, centre + half, n), *within)


def mean_share(values: Any, comparisons: int = 1) -> Estimate:
    """Return the mean of a probability, or of a share of attention."""
    return mean(values, comparisons, (0.0, 1.0))


def mean_change(values: Any, comparisons: int = 1) -> Estimate:
    """Return the mean of a change in a probability or a share, such as a patch's effect."""
    return mean(values, comparisons, (-1.0, 1.0))


def mean_lead(values: Any, comparisons: int = 1) -> Estimate:
    """Return the mean of one such change minus another."""
    return mean(values, comparisons, (-2.0, 2.0))


def mean_loss(values: Any) -> Estimate:
    return mean(values, within=(0.0, inf))


def paired(after: Any, before: Any, comparisons: int = 1) -> Estimate:
    """Return the gain in a yes-or-no outcome on the same problems: Agresti and Min's interval, which is sound at 0 of
    n.
    """
    change = np.asarray(after, dtype=float) - np.asarray(before, dtype=float)
    n = len(change)
    value = float(change.mean())
    centre = change.sum() / (n + 2)
    half = _normal_reach(comparisons) * sqrt(((change**2).sum() + 1) / (n + 2) - centre**2) / sqrt(n + 2)
    return _within(Estimate(value, centre - half, centre + half, n), -1.0, 1.0)


def over_seeds(values: Sequence[float], pooled: Estimate) -> Estimate:
    """Widen a figure's interval to hold Student's interval of its `values` in seeds that each chose their own heads.

    A few seeds may agree by luck, so the interval is never narrower than that of the `pooled` problems.
    """
    spread = mean(values)
    return spread._replace(low=min(spread.low, pooled.low), high=max(spread.high, pooled.high))


def difference(first: Estimate, second: Estimate) -> Estimate:
    """Return `first - second` for independent samples, by Newcombe's method."""
    value = first.value - second.value
    below = hypot(first.value - first.low, second.high - second.value)
    above = hypot(first.high - first.value, second.value - second.low)
    return Estimate(value, value - below, value + above, first.n + second.n)


def ratio(part: Any, whole: Any, comparisons: int = 1) -> Estimate | None:
    """Return the ratio of two means over the same problems, by Fieller's method.

    None unless `whole` is clearly positive.

    The interval holds each r for which Student's interval of `part - r * whole` includes zero.
    """
    part = np.asarray(part, dtype=float)
    whole = np.asarray(whole, dtype=float)
    if not mean(whole, comparisons).low > 0:
        return None
    n = len(part)
    value = float(part.mean() / whole.mean())
    spread = np.cov(part - value * whole, whole) * _student_reach(n, comparisons) ** 2 / n
    certain = whole.mean() ** 2 - spread[1, 1]
    centre = value - spread[0, 1] / certain
    half = sqrt(spread[0, 1] ** 2 + certain * spread[0, 0]) / certain
    return Estimate(value, float(centre - half), float(centre + half), n)


def bootstrap_ratio(part: Any, whole: Any) -> Estimate | None:
    """Do as `ratio` does, by resampling. With fewer than about 60 problems it is too narrow."""
    part = np.asarray(part, dtype=float)
    whole = np.asarray(whole, dtype=float)
    if not mean(whole).low > 0:
        return None
    picks = resamples(len(part))
    low, high = np.quantile(part[picks].mean(1) / np.maximum(whole[picks].mean(1), 1e-12), [0.025, 0.975])
    return Estimate(float(part.mean() / whole.mean()), float(low), float(high), len(part))


def _normal_reach(comparisons: int) -> float:
    return NormalDist().inv_cdf(1 - 0.025 / comparisons)


def _student_reach(n: int, comparisons: int) -> float:
    return float(stats.t.ppf(1 - 0.025 / comparisons, n - 1))


def _within(found: Estimate, least: float, most: float) -> Estimate:
    """The figure itself stays inside, even where rounding has taken it just out of its range."""
    low = min(found.value, max(least, found.low))
    high = max(found.value, min(most, found.high))
    return found._replace(low=float(low), high=float(high))


def resamples(n: int) -> np.ndarray:
    """Return indices of shape `[resamples n]`, the same each time, so that a report never changes by itself."""
    return np.random.default_rng(0).integers(n, size=(_RESAMPLES, n))


def summarise(
    rows: pd.DataFrame, by: Sequence[str], column: str, estimator: Callable[[Any], Estimate] = proportion
) -> pd.DataFrame:
    """Return the columns `by`, then value, low, high and n, with groups in the order that they first appear."""
    groups = rows.groupby(list(by), sort=False)[column]
    return pd.DataFrame(
        [(*key, *estimator(values.to_numpy())) for key, values in groups], columns=[*by, *Estimate._fields]
    )


def shares_of_the_whole(rows: pd.DataFrame, by: Sequence[str], comparisons: int = 1) -> pd.DataFrame:
    """Do as `summarise` does, with each group's `effect` over its `whole`.

    One whose whole is not clear of zero is left out.
    """
    groups = () if rows.empty else rows.groupby(list(by))
    shares = ((key, ratio(part["effect"], part["whole"], comparisons)) for key, part in groups)
    return pd.DataFrame([(*key, *share) for key, share in shares if share], columns=[*by, *Estimate._fields])
