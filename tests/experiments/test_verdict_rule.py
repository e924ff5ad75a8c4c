"""The one rule that turns a check into a verdict, and which claims a tally counts."""

import re
from pathlib import Path

import numpy as np
import pytest

import carrylens
from carrylens import Check, Claim, Estimate
from carrylens.study.record import Record


def outcome(check):
    return Claim("claim", "A claim", lambda _: [check]).verdict(Record(None, {})).verdict


def between(low, high):
    return Estimate((low + high) / 2, low, high, 100)


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [
        (0.31, 0.5, "supported"),
        (0.2, 0.4, "not enough data"),
        (0.11, 0.29, "holds, but weaker"),
        (-0.05, 0.25, "not enough data"),
        (0.02, 0.09, "contradicted"),
        (-0.3, -0.1, "contradicted"),
    ],
)
def test_only_an_interval_that_rules_out_a_third_of_the_bar_contradicts(low, high, expected):
    assert outcome(Check("Gain", between(low, high), bar=0.3)) == expected
    assert outcome(Check("Loss", between(-high, -low), bar=-0.3, above=False)) == expected
    kept = Check("Share kept", between(1 - high, 1 - low), bar=0.7, above=False, is_share=True, no_effect=1)
    assert outcome(kept) == expected


def test_a_share_s_bar_and_a_limit_on_harm_are_plain_thresholds():
    assert outcome(Check("Right", between(0.5, 0.7), bar=0.9, is_share=True)) == "contradicted"
    assert outcome(Check("Change", between(-0.3, -0.15), bar=-0.1)) == "contradicted"


def gain_of_half_the_bar(rng, size):
    before = rng.random(size) < 0.4
    after = rng.random(size) < 0.4 + 0.1
    return Check("Gain", Estimate.paired(after, before), bar=0.2)


def share_of_half_the_bar(rng, size):
    whole = rng.normal(1, 0.2, size)
    part = rng.normal(0.25 * whole, 0.5)
    return Check("Share", Estimate.ratio(part, whole), bar=0.5, is_share=True, no_effect=0)


@pytest.mark.parametrize("size", [8, 24, 48, 100, 400, 3000])
@pytest.mark.parametrize("draw", [gain_of_half_the_bar, share_of_half_the_bar])
def test_a_true_effect_of_half_its_bar_is_contradicted_at_most_one_time_in_twenty(draw, size):
    rng = np.random.default_rng(size)
    outcomes = [outcome(draw(rng, size)) for _ in range(400)]
    assert outcomes.count("contradicted") <= 20


def test_a_claim_that_was_not_measured_names_its_flag_and_is_in_no_tally(cli, tmp_path):
    folder = Path(__file__).parents[1] / "stored" / "run-3-with-variables"
    verdicts = carrylens.open_study(folder).verdicts.set_index("name")
    unmeasured = verdicts[verdicts["verdict"] == "not measured"]["evidence"].map(" ".join)
    assert "--add sites" in unmeasured["mlps"]
    assert "--add probes" in unmeasured["gradual"]
    assert "--depths 1 2 4" in unmeasured["reweighting"]
    assert all(re.search("give --|its command again", sentence) for sentence in unmeasured)
    cli("report", folder, "--out", tmp_path / "page.html")
    assert f">{len(verdicts) - len(unmeasured)} claims:" in (tmp_path / "page.html").read_text()
