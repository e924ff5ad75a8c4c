"""Figures with their 95% intervals."""

from collections.abc import Callable, Sequence
from math import hypot, inf, sqrt
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

_Z = 1.959964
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


def proportion(outcomes: Any) -> Estimate:
    """Wilson's interval. Outcomes between 0 and 1, such as means over random draws, make it conservative."""
    n, share = len(outcomes), float(np.mean(outcomes))
    centre = (share + _Z**2 / (2 * n)) / (1 + _Z**2 / n)
    half = _Z * sqrt(share * (1 - share) / n + _Z**2 / (4 * n**2)) / (1 + _Z**2 / n)
    return Estimate(share, max(0.0, min(share, centre - half)), min(1.0, max(share, centre + half)), n)


def mean(values: Any, comparisons: int = 1) -> Estimate:
    """Student's interval, widened by Bonferroni's rule if it is one of several `comparisons`."""
    n, centre = len(values), float(np.mean(values))
    half = inf if n < 2 else float(stats.t.ppf(1 - 0.025 / comparisons, n - 1) * np.std(values, ddof=1) / sqrt(n))
    return Estimate(centre, centre - half, centre + half, n)


def paired(after: Any, before: Any) -> Estimate:
    """The gain in a yes-or-no outcome on the same problems: Agresti and Min's interval, which is sound at 0 of n."""
    change = np.asarray(after, dtype=float) - np.asarray(before, dtype=float)
    n, value = len(change), float(change.mean())
    centre = change.sum() / (n + 2)
    half = _Z * sqrt(((change**2).sum() + 1) / (n + 2) - centre**2) / sqrt(n + 2)
    return Estimate(value, max(-1.0, min(value, centre - half)), min(1.0, max(value, centre + half)), n)


def difference(first: Estimate, second: Estimate) -> Estimate:
    """`first - second` for independent samples, by Newcombe's method."""
    value = first.value - second.value
    below = hypot(first.value - first.low, second.high - second.value)
    above = hypot(first.high - first.value, second.value - second.low)
    return Estimate(value, value - below, value + above, first.n + second.n)


def ratio(part: Any, whole: Any) -> Estimate | None:
    """The ratio of two means over the same problems, by the bootstrap. None unless `whole` is clearly positive."""
    part, whole = np.asarray(part, dtype=float), np.asarray(whole, dtype=float)
    if not mean(whole).low > 0:
        return None
    picks = resamples(len(part))
    low, high = np.quantile(part[picks].mean(1) / np.maximum(whole[picks].mean(1), 1e-12), [0.025, 0.975])
    return Estimate(float(part.mean() / whole.mean()), float(low), float(high), len(part))


def resamples(n: int) -> np.ndarray:
    """Indices of shape `[resamples n]`, the same each time, so that a report never changes by itself."""
    return np.random.default_rng(0).integers(n, size=(_RESAMPLES, n))


def summarise(
    rows: pd.DataFrame, by: Sequence[str], column: str, estimator: Callable[[Any], Estimate] = proportion
) -> pd.DataFrame:
    """The columns `by`, then value, low, high and n, with groups in the order that they first appear."""
    groups = rows.groupby(list(by), sort=False)[column]
    return pd.DataFrame(
        [(*key, *estimator(values.to_numpy())) for key, values in groups], columns=[*by, *Estimate._fields]
    )
