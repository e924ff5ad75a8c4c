"""Intervals stay in their range, and hold the truth about 95 times in 100."""

import numpy as np
import pytest
from scipy import stats

from carrylens.errors import NoEvidence
from carrylens.study.intervals import Estimate

RUNS = 1000


def coverage(estimates, truth):
    return np.mean([each.low <= truth <= each.high for each in estimates])


def test_intervals_agree_with_scipy():
    values = np.random.default_rng(0).normal(size=30)
    assert Estimate.mean(values)[1:3] == pytest.approx(tuple(stats.ttest_1samp(values, 0).confidence_interval()))
    for right in (0, 60, 200):
        wilson = stats.binomtest(right, 200).proportion_ci(method="wilson")
        assert Estimate.proportion(np.arange(200) < right)[1:3] == pytest.approx(tuple(wilson), abs=1e-6)


def test_an_interval_never_leaves_its_range():
    values = [0.13, 0.34]
    assert Estimate.mean(values)[1:3] == pytest.approx((-1.1, 1.57), abs=0.01)
    assert Estimate.change(values)[1:3] == (-1, 1)
    assert Estimate.share(values)[1:3] == (0, 1)
    assert Estimate.mean(values).within(0, np.inf).low == 0
    widest = Estimate.minus(Estimate.proportion([1]), Estimate.proportion([0]))
    assert widest.high == 1 and widest.low > -1


def test_the_paired_interval_covers_the_true_gain():
    draws = np.random.default_rng(0).choice([-1, 0, 1], size=(RUNS, 60), p=[0.05, 0.75, 0.2])
    assert 0.93 < coverage((Estimate.paired(draw > 0, draw < 0) for draw in draws), 0.15) < 0.98


@pytest.mark.parametrize(("first", "second"), [(0.9, 0.5), (0.99, 0.1), (0.3, 0.3)])
def test_proportions_and_their_difference_are_covered(first, second):
    rng = np.random.default_rng(0)
    found = [[Estimate.proportion(rng.random(40) < share) for share in (first, second)] for _ in range(RUNS)]
    assert 0.92 < coverage((each for _, each in found), second) < 0.98
    assert 0.93 < coverage((Estimate.minus(*each) for each in found), first - second) < 0.99


@pytest.mark.parametrize("pairs", [8, 24, 64])
def test_means_and_their_ratio_are_covered_where_effects_are_skewed(pairs):
    rng = np.random.default_rng(0)
    wholes = rng.beta(4, 3, (RUNS, pairs))
    parts = wholes * rng.beta(2, 4, (RUNS, pairs))
    assert 0.92 < coverage(map(Estimate.ratio, parts, wholes), 1 / 3) < 0.97
    means = list(map(Estimate.change, parts))
    assert 0.91 < coverage(means, 4 / 21) < 0.97
    assert 0.93 < coverage(map(Estimate.minus, means, means[1:]), 0) < 0.99


def test_a_ratio_s_ends_are_where_student_s_test_turns():
    part, whole = np.random.default_rng(0).normal([[1], [3]], 1, (2, 12))
    for end in Estimate.ratio(part, whole)[1:3]:
        assert stats.ttest_1samp(part - end * whole, 0).pvalue == pytest.approx(0.05)
    with pytest.raises(NoEvidence, match="not clearly above zero"):
        Estimate.ratio(part, whole - 3)


def test_stopping_at_the_first_look_that_decides_errs_no_more_than_one_look_does():
    samples = np.random.default_rng(0).random((RUNS, 400)) < 0.5

    def misled(looks):
        found = ([Estimate.proportion(sample[:n], looks) for n in (50, 100, 200, 400)] for sample in samples)
        return np.mean([coverage(each, 0.5) < 1 for each in found])

    assert misled(4) < 0.06 < 0.12 < misled(1)
