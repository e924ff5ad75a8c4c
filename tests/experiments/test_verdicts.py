"""Each claim's rule, on made-up tables that are turned from support to doubt to contradiction."""

import re
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import special
from studies import verdicts_of

import carrylens
from carrylens.evidence import intervals
from carrylens.evidence.carry import heads_to_edit, ranked, top_heads
from carrylens.evidence.claims import Check, Claim
from carrylens.evidence.record import Record
from carrylens.evidence.reliability import moves_the_carry
from carrylens.evidence.verdicts import is_open, verdict
from carrylens.experiments.addition.confounds import stability
from carrylens.experiments.lists import STUDY_EXPERIMENTS
from carrylens.experiments.settings import Scope, StudySettings

N = 200
IDS = [str(i) for i in range(N)]
JITTER = np.resize([0.004, -0.004], N)

SUPPORTING = {
    "deep_cc": 0.2, "deep_oc": 0.8, "together": 0.8, "layers": 8, "first_at_2": 0.01, "second_at_2": 0.1,
    "at_4": 0.02, "stair": 0.7, "flipped": 0.9, "reweighted_4": 0.6, "reweighted_1": 0.6, "key": 0.0, "frozen": 0.02,
    "probe_before": 0.5, "repaired": 0.4, "missing": 0.8, "misaligned": 0.8, "first_at_1": 0.4,
    "whole_at_4": 0.5, "step_before": 0.0, "embedding": 0.0, "deep_stair": 0.25, "with_carry": 0.9, "borrow": 0.9,
    "untouched_4": 0.3, "aligned_4": 1.0, "zeroed_4": 0.25, "steepest": 0.2, "carries": 0.5, "at_60": 0.0,
    "right_slips": 0.0, "short_right": False, "probed_layers": 8, "zeroed_1": 0,
}  # fmt: skip


def yes(share):
    return np.arange(N) < round(share * N)


def table(*parts):
    return pd.concat(
        pd.DataFrame({"op": "+", "x": IDS, "y": IDS, "base": IDS, "source": IDS} | part) for part in parts
    ).reset_index(drop=True)


def lost_carries(share):
    """That share of the wrong answers lack a carry, and the rest have one too many."""
    return {"x": "318", "y": np.where(yes(share), "214", "211"), "output": np.where(yes(share), "522", "539")}


def traced(right, share):
    """That share of these digits depend on the next column of y, and the rest on their own."""
    parts = [("x", 0, 1.0), ("y", 0, 1.0 - yes(share)), ("y", 1, 1.0 * yes(share))]
    return table(
        *(
            {"width": 12, "column": 1 + right, "right": right, "side": side, "offset": at, "loss": loss}
            for side, at, loss in parts
        )
    )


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
    ablated = {(1, "baseline"): (0.9, 0), (1, "zero"): (k["zeroed_1"], k["flipped"]), (1, "random"): (0.9, 0)}
    ablated |= {
        (1, "mean"): (0.3, 0.6),
        (1, "resample"): (0.5, 0.4),
        (1, "reweight"): (k["reweighted_1"], 0),
        (4, "baseline"): (k["untouched_4"], k["aligned_4"]),
        (4, "zero"): (k["zeroed_4"], 0),
        (4, "reweight"): (k["reweighted_4"], 0),
    }
    ablated = {("+", *key): shares for key, shares in ablated.items()}
    ablated |= {("-", 1, method): shares for (_, depth, method), shares in ablated.items() if depth == 1}
    ablated["-", 1, "zero"] = 0, k["borrow"]
    probed = np.cumsum([0, k["steepest"], *[(1 - k["steepest"]) / 6] * 6])[: k["probed_layers"]]
    untouched = {"x": "318", "y": "214", "output": np.where(yes(k["carries"]), "522", "987")}
    digits = table(
        *({"depth": d, "kind": kind, "first_digit": yes(p), "flipped": ~yes(p)} for (d, kind), p in accuracy.items())
    )
    both = pd.concat([patches, patches.assign(op="-")])
    tables = {
        "behaviour": pd.concat([digits, digits.assign(op="-")]),
        "fixed_width": digits,
        "shares": table(
            {"depth": 1, "heads": "L5H0", "effect": k["first_at_1"] + JITTER, "whole": 0.5},
            {"depth": 4, "heads": "L4H1", "effect": k["at_4"] - JITTER, "whole": k["whole_at_4"] + JITTER[::-1]},
        ),
        "steps": table(
            *(
                {"layer": i, "effect": e + JITTER * (i - 4), "whole": 0.5}
                for i, e in {4: k["step_before"], 5: 0.45}.items()
            )
        ),
        # The finding set flatters, so a rule that read its figures would be caught.
        "effects": both.assign(effect=5 * both["effect"] + 0.3 * (both["depth"] == 4)),
        "confirmation": both,
        "together": table({"count": 4, "effect": k["together"] / 2 + JITTER, "whole": 0.5}),
        "staircase": table(
            {"head": "L5H0", "offset": 1, "width": 5, "share": k["stair"] + JITTER},
            {"head": "L4H1", "offset": 1, "width": 5, "share": 0.2},
            {"head": "L4H1", "offset": 2, "width": 5, "share": k["deep_stair"] - JITTER},
        ),
        "looks": table({"head": "L5H0", "without_carry": 0.8 + JITTER, "with_carry": k["with_carry"] - JITTER}),
        "dependence": pd.concat([traced(False, k["misaligned"]), traced(True, k["right_slips"])]),
        "ablation": table(
            *(
                {
                    "op": op,
                    "depth": d,
                    "method": method,
                    "heads": "L5H0",
                    "kind": "CC",
                    "first_digit": yes(p),
                    "whole_answer": False,
                    "flipped": yes(flipped),
                }
                for (op, d, method), (p, flipped) in ablated.items()
            )
        ),
        "sites_confirmation": table(
            *(
                {"site": site, "at": "digit", "effect": k.get(site, 0.0) - JITTER}
                for site in ("query", "key", "head", "attention")
            )
        ),
        "mediation": table(
            {"layer": 0, "frozen": "", "effect": k["embedding"]},
            {"layer": 0, "frozen": "L5H0", "effect": 0.0},
            {"layer": 3, "frozen": "", "effect": 0.2},
            {"layer": 3, "frozen": "L5H0", "effect": k["frozen"] + JITTER},
        ),
        "states": table(
            *({"layer": i, "carry": yes(k["probe_before"]), "column_sum": yes(p)} for i, p in enumerate(probed))
        ),
        "answers": table(
            {"length": 20, "repair": "paper", "correct": yes(k["repaired"])},
            {"length": 60, "repair": "paper", "correct": yes(k["at_60"])},
            {"length": 20, "repair": "none", "correct": False} | untouched,
            {"length": 3, "repair": "none", "correct": k["short_right"]} | lost_carries(k["missing"]),
        ),
    }
    return Record(SimpleNamespace(model=SimpleNamespace(layers=k["layers"]), sizes={}), tables)


def outcomes(record):
    return verdicts_of(STUDY_EXPERIMENTS, record)


OPEN, WEAKER, AGAINST, MOOT = "not enough data", "holds, but weaker", "contradicted", "does not apply"
# For each claim, the changes that give each of its other answers.
TURNS = {
    "depth": {OPEN: {"deep_cc": 0.8}, AGAINST: {"deep_cc": 0.9, "deep_oc": 0.9}},
    "few-heads": {OPEN: {"together": 1 / 3}, WEAKER: {"together": 0.1}, AGAINST: {"layers": 40}},
    "different-heads": {OPEN: {"first_at_2": 0.1}, AGAINST: {"first_at_2": 0.2}},
    "fading": {OPEN: {"at_4": 0.4}, AGAINST: {"at_4": 0.5}},
    "lean": {OPEN: {"deep_cc": 0.7}, AGAINST: {"deep_cc": 0.8}, MOOT: {"deep_cc": 1, "deep_oc": 1}},
    "staircase": {OPEN: {"stair": 0.4}, WEAKER: {"stair": 0.3}, AGAINST: {"stair": 0.2}},
    "staircase-lost": {
        OPEN: {"deep_stair": 0.45},
        WEAKER: {"deep_stair": 0.6},
        AGAINST: {"deep_stair": 0.8},
        MOOT: {"first_at_2": 0.2, "at_4": 0.001},
    },
    "same-attention": {OPEN: {"with_carry": 0.64}, AGAINST: {"with_carry": 0.99}},
    "modular": {OPEN: {"flipped": 0.45}, WEAKER: {"flipped": 0.2}, AGAINST: {"flipped": 0}},
    "borrow": {OPEN: {"borrow": 0.45}, WEAKER: {"borrow": 0.2}, AGAINST: {"borrow": 0}},
    "ablation-fades": {
        OPEN: {"untouched_4": 0.8, "zeroed_4": 0},
        AGAINST: {"untouched_4": 0.94, "zeroed_4": 0},
        MOOT: {"aligned_4": 0.4},
    },
    "reweighting": {OPEN: {"reweighted_1": 0.9}, AGAINST: {"reweighted_4": 0.1}, MOOT: {"at_4": 0.001}},
    "reweighting-limited": {OPEN: {"reweighted_4": 0.9}, AGAINST: {"reweighted_4": 1}, MOOT: {"untouched_4": 1}},
    "only-values": {OPEN: {"key": 0.1}, AGAINST: {"key": 0.3}},
    "mlps": {OPEN: {"frozen": 0.1}, WEAKER: {"frozen": 0.15}, AGAINST: {"frozen": 0.2}},
    "sudden": {OPEN: {"step_before": 0.2}, AGAINST: {"step_before": 0.4}},
    "gradual": {OPEN: {"steepest": 0.5}, AGAINST: {"steepest": 0.9}, MOOT: {"probed_layers": 4}},
    "repair": {OPEN: {"repaired": 0.165}, WEAKER: {"repaired": 0.06}, AGAINST: {"repaired": 0}, MOOT: {"carries": 0.1}},
    "repair-limit": {OPEN: {"at_60": 0.1}, AGAINST: {"at_60": 0.4}},
    "mistakes": {OPEN: {"missing": 0.5}, AGAINST: {"missing": 0.2}, MOOT: {"short_right": True}},
    "misalignment": {OPEN: {"misaligned": 0.5}, AGAINST: {"misaligned": 0.2}, MOOT: {"right_slips": 0.5}},
}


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
    digits = pd.concat([record.tables["fixed_width"], table(*lost).assign(depth=4)])
    found = outcomes(Record(record.manifest, record.tables | {"fixed_width": digits}))
    assert (found["lean"], found["depth"]) == ("supported", MOOT)


@pytest.mark.parametrize(
    ("name", "changes", "outcome"),
    [
        ("mlps", {"embedding": 2.0, "frozen": 0.2}, "contradicted"),
        ("sudden", {"probe_before": 0.98}, "supported"),
        ("ablation-fades", {"zeroed_1": 0.9, "zeroed_4": 0.3}, MOOT),
        ("fading", {"whole_at_4": 0.0}, "not enough data"),
        ("fading", {"whole_at_4": 0.02}, "contradicted"),
    ],
)
def test_the_embedding_a_probe_and_a_flat_model_decide_no_claim(name, changes, outcome):
    assert verdict(claim_of(name), made_up(**changes)).verdict == outcome


def test_mistakes_of_width_are_not_counted_as_those_of_depth():
    record = made_up(deep_cc=0.9, deep_oc=0.9)
    lost = table({"depth": 12, "kind": "CC", "first_digit": False, "flipped": False})
    tables = record.tables | {"behaviour": pd.concat([record.tables["behaviour"], lost])}
    assert outcomes(Record(record.manifest, tables))["depth"] == "contradicted"


def test_only_reliable_heads_are_edited():
    record, study = made_up(at_4=0.001, first_at_2=0.001), StudySettings.of("quick", Scope())
    assert {depth: list(map(str, heads_to_edit(record, depth, study.force))) for depth in (1, 2, 4)} == {
        1: ["L5H0"],
        2: ["L4H1"],
        4: ["L4H1"],
    }
    assert heads_to_edit(made_up(first_at_1=0.001), 1) == []


def claim_of(name):
    return next(claim for each in STUDY_EXPERIMENTS for claim in each.claims if claim.name == name)


def test_an_open_claim_says_how_many_more_problems_would_decide_it():
    record = made_up(deep_cc=0.65)
    (said,) = verdict(claim_of("lean"), record).evidence
    times = 1 + int(re.search(r"about ([\d,]+) more", said)[1].replace(",", "")) / (2 * N)

    def with_copies(count):
        return Record(
            record.manifest, record.tables | {"fixed_width": pd.concat([record.tables["fixed_width"]] * count)}
        )

    assert outcomes(with_copies(int(times) - 1))["lean"] == "not enough data"
    assert outcomes(with_copies(int(times) + 1))["lean"] == "supported"


def test_further_rows_count_for_their_claim_alone_and_widen_its_interval():
    record = made_up(deep_cc=0.65)
    more = pd.concat([record.rows("fixed_width", depth=4)] * 7).assign(claim="lean", look=1)
    more["x"] = range(-len(more), 0)
    manifest = SimpleNamespace(model=record.manifest.model, sizes={"further_looks": 3})
    further = Record(manifest, record.tables | {"further_fixed_width": more})
    assert (outcomes(record)["lean"], outcomes(further)["lean"]) == ("not enough data", "supported")
    assert verdict(claim_of("lean"), further, before=1).verdict == "not enough data"
    once, often = (verdict(claim_of("depth"), each).checks[0] for each in (record, further))
    assert once.value == often.value
    assert (often.high - often.low) / (once.high - once.low) == pytest.approx(2.498 / 1.96, abs=0.01)


@pytest.mark.parametrize("name", TURNS)
def test_each_rule_gives_each_of_its_answers(name):
    turns = {"supported": {}} | TURNS[name]
    assert [verdict(claim_of(name), made_up(**changes)).verdict for changes in turns.values()] == list(turns)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("depth", {"deep_cc": 0.9}),
        ("lean", {"deep_cc": 0.75}),
        ("ablation-fades", {"untouched_4": 0.85, "zeroed_4": 0}),
    ],
)
def test_a_gap_of_five_points_is_weaker_in_a_sample_that_can_tell_it_from_none_and_from_ten(name, changes, monkeypatch):
    for key, value in {"N": 10 * N, "IDS": list(map(str, range(10 * N))), "JITTER": np.resize(JITTER, 10 * N)}.items():
        monkeypatch.setitem(globals(), key, value)
    assert verdict(claim_of(name), made_up(**changes)).verdict == WEAKER


def test_no_claim_of_the_paper_applies_to_a_model_that_cannot_carry():
    record = made_up()
    guessing = record.tables["behaviour"].assign(first_digit=lambda rows: rows["kind"] == "OC")
    found = outcomes(Record(record.manifest, record.tables | {"behaviour": guessing}))
    assert {found[name] for name in TURNS.keys() - {"misalignment"}} == {MOOT}


def test_a_model_that_adds_but_cannot_subtract_is_said_not_to_borrow():
    record = made_up()
    guessing = record.tables["behaviour"].assign(first_digit=lambda rows: (rows["op"] == "+") | (rows["kind"] == "OC"))
    found = verdict(claim_of("borrow"), Record(record.manifest, record.tables | {"behaviour": guessing}))
    assert (found.verdict, found.evidence) == (MOOT, ["The model does not borrow reliably even at depth 1."])


@pytest.mark.parametrize(("n", "figure"), [(1, "100%;"), (64, "100% [100, 100], N = 64;")])
def test_a_measured_share_keeps_its_n_even_if_all_problems_agree(n, figure):
    check = carrylens.Check("Share", intervals.Estimate(1.0, 1.0, 1.0, n), 0.5, is_share=True)
    (said,) = verdict(carrylens.Claim("same", "All agree", lambda _: [check]), made_up()).evidence
    assert said.startswith(f"Share: {figure}")


def test_every_claim_of_the_paper_is_turned_and_cites_its_place():
    cited = {claim.name: claim.paper for each in STUDY_EXPERIMENTS for claim in each.claims if claim.paper}
    assert cited.keys() == TURNS.keys()
    assert all(re.match("Section|Appendix|Figure", place) for place in cited.values())


@pytest.mark.parametrize("truth", [0.0, 0.1])
def test_with_four_looks_a_claim_is_wrongly_decided_at_most_one_time_in_twenty(truth):
    """The gain is none, or lies exactly on the bar."""
    rng, wrong = np.random.default_rng(0), 0
    for _ in range(1000):
        before, after = rng.random((2, 8 * 48)) < [[0.4], [0.4 + truth]]
        for size in (48, 96, 192, 384):
            check = Check("", intervals.paired(after[:size], before[:size], 4), 0.1, no_effect=0)
            if (found := verdict(Claim("", "", lambda _, check=check: [check]), Record(None, {})).verdict) != OPEN:
                wrong += bool(truth) or found != AGAINST
                break
    assert wrong <= 50


@pytest.mark.parametrize(
    ("values", "share_drawn", "goes_on"),
    [
        ([0.6], 1 / 2, True),
        ([0.2], 1 / 2, False),
        ([0.2], 1 / 8, True),
        ([0.6, 0.2], 1 / 2, False),
        ([-0.6, 0.2], 1 / 2, True),
    ],
)
def test_sampling_stops_once_the_rest_of_it_could_hardly_decide_a_claim(values, share_drawn, goes_on):
    checks = [Check("", intervals.Estimate(value, value - 1, value + 1, 50), 0) for value in values]
    assert is_open(Claim("", "", lambda _: checks), Record(None, {}), 1, share_drawn) == goes_on


def test_without_a_reliable_head_no_claim_about_heads_is_judged():
    record = made_up(first_at_1=0.001)
    assert top_heads(record)[1] == []
    judged = {name for name, outcome in outcomes(record).items() if outcome != "not enough data"}
    assert judged == {"depth", "lean", "mistakes", "misalignment", "gradual"}


def test_missing_tables_give_no_verdict():
    record = made_up()
    found = outcomes(
        Record(record.manifest, {name: record.tables[name] for name in ("behaviour", "effects", "confirmation")})
    )
    assert {name for name in found if found[name] == "supported"} == {"different-heads"}


def test_an_estimate_is_never_ranked():
    rows = table(*({"layer": 0, "head": h, "effect": h + JITTER, "exact": h < 2} for h in range(3)))
    assert [str(head) for head in ranked(rows)] == ["L0H1", "L0H0"]
    assert stability(rows)[["head", "first"]].to_numpy().tolist() == [["L0H1", 1.0], ["L0H0", 0.0]]
