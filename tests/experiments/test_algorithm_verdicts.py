"""The rules of the algorithm's claims and the copying heads', on made-up tables."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from studies import verdicts_of

from carrylens.evidence.record import Record
from carrylens.experiments.addition import algorithm
from carrylens.experiments.lists import STUDY_EXPERIMENTS, VARIABLE_EXPERIMENTS

N = 200
IDS = [str(i) for i in range(N)]
JITTER = np.resize([0.04, -0.04], N)
NAMES = ("carry", "column-sum")
KINDS = ("digits", "widths", "prompts", "subtraction")
EXPERIMENTS = [each for each in STUDY_EXPERIMENTS if each.parts.keys() & {"algorithm", "copying"}]
SUPPORTING = dict.fromkeys([*NAMES, *KINDS, "both", "own", "natural", "writes", "at_2", "at_4", "zeroed"], 0.9)
SUPPORTING |= {"below": 0.1, "step": 1.0, "short": 0.8, "prose": 0.5}


def yes(share):
    return np.arange(N) < round(share * N)


def table(parts):
    return pd.concat(pd.DataFrame({"x": IDS, "y": IDS} | part) for part in parts)


def made_up(**changes):
    k = SUPPORTING | changes
    controls = dict.fromkeys(["no swap", "a random subspace", "a fit to shuffled targets"], 0.0)
    x, y = np.divmod(np.arange(100), 10)
    level = k["step"] * (x + y >= 10) + (1 - k["step"]) * (x + y) / 8
    starts = {"untouched": 0.1, "random heads zeroed": 0.1, "the heads zeroed": k["zeroed"]}
    tables = {
        "variable_sites": table({"variable": name, "component": "L3RES", "rank": 1, "right": True} for name in NAMES),
        "subspace": pd.DataFrame({"0": 1.0, "variable": NAMES}),
        "variable_tests": table(
            {"variable": name, "swapped": swapped, "right": yes(share)}
            for name in NAMES
            for swapped, share in (controls | {"the subspace": k[name], "only where texts vary": k["natural"]}).items()
        ),
        "variable_layers": table(
            {"variable": name, "layer": at, "right": yes(p)}
            for name in NAMES
            for at, p in {2: k["below"], 3: 0.9}.items()
        ),
        "writers": table(
            {"variable": name, "site": "head", "how": how, "parts": "L2H0", "effect": share + JITTER, "whole": 1.0}
            for name in NAMES
            for how, share in {"together": k["writes"], "random": np.roll(JITTER, 1) * yes(0.5)}.items()
        ),
        "carry_grid": pd.DataFrame({"x": [f"3{each}" for each in x], "y": [f"2{each}" for each in y], "level": level}),
        "lookahead": table(
            {"depth": depth, "kind": kind, "carries": yes(k[f"at_{depth}"] if kind == "CC" else 0.1)}
            for depth in (2, 4)
            for kind in ("CC", "OC")
        ),
        "transfers": table(
            {"op": "-" if of == "subtraction" else "+", "of": of, "setting": of, "swapped": swapped}
            | {"right": yes(k["own"] if swapped == "nothing" else k.get(of, k["both"]))}
            for of in ("as fitted", *KINDS)
            for swapped in ("nothing", *NAMES, "both")
        ),
        "copying_heads": pd.DataFrame({"head": ["L1H1"], "chosen": True}),
        "copying_tests": table({"method": name, "right": yes(p), "copies": ~yes(p)} for name, p in starts.items()),
        "copying_answers": table(
            {"length": 4, "repair": name, "correct": yes(p)} for name, p in {"none": 0.8, "uncopy": k["short"]}.items()
        ),
        "copying_prose": table([{"passage": range(N), "weight": k["prose"] + JITTER, "others": 0.0}]),
    }
    return Record(SimpleNamespace(sizes={}), tables)


# For each claim: changes that leave its figure on the bar, and changes that put it clearly on the wrong side.
TURNS = [
    *((f"{name}-variable", {name: 0.6}, {name: 0.3}) for name in NAMES),
    *((f"{name}-variable-used", {"natural": 0.45}, {"natural": 0.1}) for name in NAMES),
    *((f"{name}-appears", {"below": 0.7}, {"below": 0.85}) for name in NAMES),
    *((f"{name}-writers", {"writes": 0.5}, {"writes": 0.2}) for name in NAMES),
    ("carry-decides", {"step": 0.6}, {"step": 0.0}),
    ("carry-past-a-nine", {"at_2": 0.3}, {"at_2": 0.1}),
    ("carry-far", {"at_4": 0.3}, {"at_4": 0.1}),
    ("both-variables", {"both": 0.6}, {"both": 0.3}),
    *((f"serve-{kind}", {kind: 0.6}, {kind: 0.3}) for kind in KINDS),
    ("copying", {"zeroed": 0.3}, {"zeroed": 0.1}),
    ("copying-spares", {"short": 0.7}, {"short": 0.4}),
    ("copying-prose", {"prose": 0.1}, {"prose": 0.02}),
]


@pytest.mark.parametrize(("name", "doubt", "contradiction"), TURNS)
def test_each_rule_has_all_three_outcomes(name, doubt, contradiction):
    (own,) = [each for each in EXPERIMENTS if name in [claim.name for claim in each.claims]]
    found = [verdicts_of([own], made_up(**changes))[name] for changes in ({}, doubt, contradiction)]
    assert found == ["supported", "not enough data", "contradicted"]


def test_every_claim_is_turned():
    assert {name for name, _, _ in TURNS} == {claim.name for each in EXPERIMENTS for claim in each.claims}


def test_without_its_subspace_or_its_heads_a_claim_does_not_apply():
    record = made_up(**dict.fromkeys(NAMES, 0.3))
    tables = record.tables | {"copying_heads": record.tables["copying_heads"].assign(chosen=False)}
    found = verdicts_of(EXPERIMENTS, Record(record.manifest, tables))
    assert {name for name in found if found[name] != "does not apply"} == {f"{name}-variable" for name in NAMES}


@pytest.mark.parametrize(
    ("claim", "control", "shares"),
    [
        ("variable-learnt", "a fit on random weights", (0.1, 0.7, 0.9)),
        ("variable-alone", "swaps that should change nothing", (0.9, 0.7, 0.3)),
    ],
)
def test_the_rules_of_a_search_for_any_variable(claim, control, shares):
    def judged(share, found=0.9):
        record = made_up(carry=found)
        more = {control: share, "the same bases, with no swap": 0.9}
        rows = table({"variable": "carry", "swapped": name, "right": yes(own)} for name, own in more.items())
        tables = record.tables | {"variable_tests": pd.concat([record.tables["variable_tests"], rows])}
        return verdicts_of(VARIABLE_EXPERIMENTS, Record(record.manifest, tables).of(variable="carry"))[claim]

    assert list(map(judged, shares)) == ["supported", "not enough data", "contradicted"]
    assert judged(shares[0], found=0.3) == "does not apply"


def test_a_setting_in_which_the_model_cannot_add_contradicts_nothing():
    assert verdicts_of([algorithm.EXPERIMENT], made_up(own=0.2, prompts=0.1))["serve-prompts"] == "does not apply"


def test_the_page_opens_with_the_algorithm_only_if_both_variables_were_found_and_work_together():
    summary = algorithm.EXPERIMENT.summary
    assert "two separate variables" in summary(made_up())["answer"]
    assert summary(made_up(carry=0.3)) == {
        "proviso": "No subspace was found for the carry, so the algorithm is not shown."
    }
    assert list(summary(made_up(both=0.4))) == ["proviso"]
    assert "algorithm" not in [figure.name for figure in algorithm.EXPERIMENT.figures(made_up(carry=0.3))]


def test_the_opening_says_when_a_fit_may_have_woken_a_direction():
    (summary,) = [each.summary for each in EXPERIMENTS if each.name == "variables"]

    def of(**changes):
        record = made_up(**changes)
        whole = table({"variable": name, "swapped": "the whole state", "right": False} for name in NAMES)
        tests = pd.concat([record.tables["variable_tests"], whole])
        ranks = record.tables["variable_sites"]
        return summary(Record(record.manifest, record.tables | {"variable_tests": tests, "variable_ranks": ranks}))

    assert "proviso" not in of()
    assert "the fit for the carry and for the column's sum leans on" in of(natural=0.1)["proviso"]
