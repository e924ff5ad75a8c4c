"""Each claim's rule, on made-up tables that are turned from support to doubt to contradiction."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from studies import verdicts_of

from carrylens.evidence import intervals
from carrylens.evidence.record import Record
from carrylens.experiments.confounds import stability
from carrylens.experiments.heads import moves_the_carry, ranked, top_heads
from carrylens.experiments.lists import STUDY_EXPERIMENTS

N = 200
IDS = [str(i) for i in range(N)]
JITTER = np.resize([0.004, -0.004], N)

SUPPORTING = {
    "deep_cc": 0.2, "deep_oc": 0.8, "together": 0.8, "layers": 8, "first_at_2": 0.01, "second_at_2": 0.1,
    "at_4": 0.02, "stair": 0.7, "flipped": 0.9, "reweighted_4": 0.6, "reweighted_1": 0.6, "key": 0.0, "frozen": 0.02,
    "probe_before": 0.5, "repaired": 0.4, "missing": 0.8, "misaligned": 0.8, "first_at_1": 0.4,
}  # fmt: skip


def yes(share):
    return np.arange(N) < round(share * N)


def table(*parts):
    return pd.concat(pd.DataFrame({"op": "+", "x": IDS, "y": IDS, "base": IDS, "source": IDS} | part) for part in parts)


def made_up(**changes):
    """L5H0 leads at depth 1, and L4H1 beyond."""
    k = SUPPORTING | changes
    effects = {(1, 5, 0): k["first_at_1"], (1, 4, 1): 0.0, (2, 5, 0): k["first_at_2"], (2, 4, 1): k["second_at_2"]}
    effects |= {(4, 4, 1): k["at_4"]}
    patches = table(
        *(
            {
                "depth": depth,
                "layer": layer,
                "head": head,
                "effect": effect + JITTER * (-1) ** head,
                "logit_difference": 4 * effect + JITTER,
                "exact": True,
                "noise": 0.0,
            }
            for (depth, layer, head), effect in effects.items()
        )
    )
    accuracy = {(1, "CC"): 0.9, (1, "OC"): 0.9, (4, "CC"): k["deep_cc"], (4, "OC"): k["deep_oc"]}
    ablated = {(1, "baseline"): (0.9, 0), (1, "zero"): (0, k["flipped"]), (1, "random"): (0.9, 0)}
    ablated |= {
        (1, "reweight"): (k["reweighted_1"], 0),
        (4, "baseline"): (0.3, 0),
        (4, "reweight"): (k["reweighted_4"], 0),
    }
    mistakes = {3: ("missing carry", k["missing"]), 20: ("misalignment", k["misaligned"])}
    tables = {
        "behaviour": table(
            *(
                {"depth": d, "kind": kind, "first_digit": yes(p), "flipped": ~yes(p)}
                for (d, kind), p in accuracy.items()
            )
        ),
        # The finding set flatters, so a rule that read its figures would be caught.
        "effects": patches.assign(effect=5 * patches["effect"] + 0.3 * (patches["depth"] == 4)),
        "confirmation": patches,
        "together": table({"count": 4, "effect": k["together"] / 2 + JITTER, "whole": 0.5}),
        "staircase": table({"head": "L5H0", "offset": 1, "width": 5, "share": k["stair"] + JITTER}),
        "ablation": table(
            *(
                {
                    "depth": d,
                    "method": method,
                    "kind": "CC",
                    "first_digit": yes(p),
                    "whole_answer": False,
                    "flipped": yes(flipped),
                }
                for (d, method), (p, flipped) in ablated.items()
            )
        ),
        "sites_confirmation": table(
            *(
                {"site": site, "at": "digit", "effect": k.get(site, 0.0) - JITTER}
                for site in ("query", "key", "head", "attention")
            )
        ),
        "mediation": table({"frozen": "", "effect": 0.2}, {"frozen": "L5H0", "effect": k["frozen"] + JITTER}),
        "states": table(*({"layer": i, "carry": yes(p)} for i, p in {4: k["probe_before"], 5: 1, 7: 1}.items())),
        "answers": table(
            {"length": 20, "repair": "paper", "correct": yes(k["repaired"]), "mistake": ""},
            *(
                {"length": n, "repair": "none", "correct": False, "mistake": np.where(yes(p), kind, "column sum")}
                for n, (kind, p) in mistakes.items()
            ),
        ),
    }
    return Record({"model": {"layers": k["layers"]}}, tables)


def outcomes(record):
    return verdicts_of(STUDY_EXPERIMENTS, record)


# For each claim: changes that leave its figure on the bar, and changes that put it clearly on the wrong side.
TURNS = [
    ("depth", {"deep_cc": 0.8}, {"deep_cc": 0.9, "deep_oc": 0.9}),
    ("few-heads", {"together": 1 / 3}, {"together": 0.1}),
    ("few-heads", {"together": 1 / 3}, {"layers": 40}),
    ("different-heads", {"first_at_2": 0.1}, {"first_at_2": 0.2}),
    ("fading", {"at_4": 0.4}, {"at_4": 0.5}),
    ("lean", {"deep_cc": 0.7}, {"deep_cc": 0.8}),
    ("staircase", {"stair": 0.4}, {"stair": 0.2}),
    ("modular", {"flipped": 0.45}, {"flipped": 0.1}),
    ("reweighting", {"reweighted_4": 0.3}, {"reweighted_4": 0.1}),
    ("reweighting", {"reweighted_1": 0.9}, {"reweighted_1": 1.0}),
    ("only-values", {"key": 0.1}, {"key": 0.3}),
    ("mlps", {"frozen": 0.1}, {"frozen": 0.19}),
    ("sudden", {"probe_before": 0.75}, {"probe_before": 0.98}),
    ("repair", {"repaired": 0.02}, {"repaired": 0.0}),
    ("mistakes", {"missing": 0.5}, {"missing": 0.2}),
    ("mistakes", {"misaligned": 0.5}, {"misaligned": 0.2}),
]


def test_a_confident_model_s_head_is_reliable_though_few_pairs_move_its_probability():
    shifts = np.array([0.5] * 21 + [6, 7, 8]) + np.resize([0.3, -0.3], 24)
    rows = pd.DataFrame({"effect": special.expit(shifts - 6) - special.expit(-6), "noise": 0.0})
    assert intervals.mean(rows["effect"]).low < 0
    assert moves_the_carry(rows.assign(logit_difference=shifts))
    assert not moves_the_carry(rows.assign(logit_difference=shifts - 1))
    assert not moves_the_carry(rows.assign(logit_difference=shifts, noise=0.2))
    assert not moves_the_carry(rows.assign(logit_difference=shifts, effect=0.004))


def test_sums_that_are_too_long_for_the_model_do_not_hide_its_lean():
    record = made_up()
    lost = [{"depth": d, "kind": k, "first_digit": False, "flipped": False} for d in range(5, 16) for k in ("CC", "OC")]
    behaviour = pd.concat([record.tables["behaviour"], table(*lost)])
    assert outcomes(Record(record.manifest, record.tables | {"behaviour": behaviour}))["lean"] == "supported"


@pytest.mark.parametrize(("name", "doubt", "contradiction"), TURNS)
def test_each_rule_has_all_three_outcomes(name, doubt, contradiction):
    found = [outcomes(made_up(**changes))[name] for changes in ({}, doubt, contradiction)]
    assert found == ["supported", "not enough data", "contradicted"]


def test_every_claim_is_turned():
    assert {name for name, _, _ in TURNS} == {claim.name for each in STUDY_EXPERIMENTS for claim in each.claims}


def test_without_a_reliable_head_no_claim_about_heads_is_judged():
    record = made_up(first_at_1=0.001)
    assert top_heads(record)[1] == []
    judged = {name for name, outcome in outcomes(record).items() if outcome != "not enough data"}
    assert judged == {"depth", "lean", "repair", "mistakes"}


def test_missing_tables_give_no_verdict():
    record = made_up()
    found = outcomes(
        Record(record.manifest, {name: record.tables[name] for name in ("behaviour", "effects", "confirmation")})
    )
    assert {name for name in found if found[name] == "supported"} == {"depth", "lean", "different-heads", "fading"}


def test_an_estimate_is_never_ranked():
    rows = table(*({"layer": 0, "head": h, "effect": h + JITTER, "exact": h < 2} for h in range(3)))
    assert [str(head) for head in ranked(rows)] == ["L0H1", "L0H0"]
    assert stability(rows)[["head", "first"]].to_numpy().tolist() == [["L0H1", 1.0], ["L0H0", 0.0]]


def test_intervals_agree_with_scipy():
    values = np.random.default_rng(0).normal(size=30)
    assert intervals.mean(values)[1:3] == pytest.approx(tuple(stats.ttest_1samp(values, 0).confidence_interval()))
    for share in (0, 0.3, 1):
        wilson = stats.binomtest(round(share * N), N).proportion_ci(method="wilson")
        assert intervals.proportion(yes(share))[1:3] == pytest.approx(tuple(wilson), abs=1e-6)


def test_the_paired_interval_covers_the_true_gain():
    draws = np.random.default_rng(0).choice([-1, 0, 1], size=(1000, 60), p=[0.05, 0.75, 0.2])
    found = [intervals.paired(draw > 0, draw < 0) for draw in draws]
    assert 0.93 < np.mean([each.low <= 0.15 <= each.high for each in found]) < 0.98
