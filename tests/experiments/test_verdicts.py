"""Each claim's rule, on made-up tables that are turned from support to doubt to contradiction."""

import re
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import special
from studies import judged, made_up_manifest, verdicts_of

import carrylens
from carrylens.addition.carry_heads import CarryHeads
from carrylens.addition.experiments.confounds import stability
from carrylens.addition.lists import CARRY
from carrylens.study.intervals import Estimate
from carrylens.study.record import Record

SUPPORTED, OPEN, WEAKER = "supported", "not enough data", "holds, but weaker"
CONTRADICTED, MOOT = "contradicted", "does not apply"
OF_EVERY_DIGIT = {"roles", "pointer", "misalignment", "mistakes", "adding-neurons", "adding-lookups"}


@dataclass
class World:
    """A model in which every claim is supported. L5H0 leads at depth 1, and L4H1 is the deep head."""

    problems: int = 200
    layers: int = 8
    cc4_accuracy: float = 0.2
    oc4_accuracy: float = 0.8
    lead_effect_at_depth_1: float = 0.4
    lead_effect_at_depth_2: float = 0.01
    deep_effect_at_depth_2: float = 0.1
    deep_effect_at_depth_4: float = 0.02
    share_moved_together: float = 0.8
    share_moved_by_random_heads: float = 0.0
    share_kept_by_the_circuit: float = 0.8
    lead_staircase: float = 0.7
    deep_staircase: float = 0.25
    attention_with_a_carry: float = 0.9
    carries_lost_by_zeroing: float = 0.9
    borrows_lost_by_zeroing: float = 0.9
    cc1_after_zeroing: float = 0.0
    cc1_after_reweighting: float = 0.6
    cc4_untouched: float = 0.3
    cc4_right_but_for_the_carry: float = 1.0
    cc4_after_zeroing: float = 0.25
    cc4_after_reweighting: float = 0.6
    key_effect: float = 0.0
    mlp_effect_with_heads_frozen: float = 0.02
    first_mlp_effect: float = 0.0
    effect_before_the_lead_s_layer: float = 0.0
    carry_probe_accuracy: float = 0.5
    steepest_rise_of_the_sum_s_probe: float = 0.2
    probed_layers: int = 8
    carry_mistakes_at_20_digits: float = 0.5
    repaired_at_20_digits: float = 0.4
    repaired_at_60_digits: float = 0.0
    repaired_in_other_seeds: tuple = ()
    missing_among_short_mistakes: float = 0.8
    short_sums_are_right: bool = False
    long_mistakes_that_need_the_pointer: float = 0.9
    carry_swaps_that_work: float = 0.9
    random_swaps_that_work: float = 0.0
    other_digits_written: float = 0.9
    other_digits_written_with_another_sum_s_queries: float = 0.8
    neuron_swaps_that_work: float = 0.9
    loss_where_a_neuron_is_silent: float = 0.0
    rise_of_a_twin_s_first_digit: float = 0.5
    first_digits_without_copying_heads: float = 0.9
    short_sums_without_copying_heads: float = 0.8

    def yes(self, share):
        return np.arange(self.problems) < round(share * self.problems)

    @property
    def jitter(self):
        return np.resize([0.004, -0.004], self.problems)

    def table(self, *parts):
        ids = list(map(str, range(self.problems)))
        about = {"op": "+", "x": ids, "y": ids, "base": ids, "source": ids, "site": "value"}
        return pd.concat(pd.DataFrame(about | part) for part in parts).reset_index(drop=True)

    def first_digits(self):
        accuracy = {(1, "CC"): 0.9, (1, "OC"): 0.9, (4, "CC"): self.cc4_accuracy, (4, "OC"): self.oc4_accuracy}
        return self.table(
            *(
                {"depth": depth, "kind": kind, "first_digit": self.yes(share), "flipped": ~self.yes(share)}
                for (depth, kind), share in accuracy.items()
            )
        )

    def patches(self):
        effects = {
            (1, 5, 0): self.lead_effect_at_depth_1,
            (1, 4, 1): 0.0,
            (2, 5, 0): self.lead_effect_at_depth_2,
            (2, 4, 1): self.deep_effect_at_depth_2,
            (4, 4, 1): self.deep_effect_at_depth_4,
        }
        return self.table(
            *(
                {"depth": depth, "layer": layer, "head": head, "exact": True, "noise": 0.0}
                | {"effect": effect + self.jitter * (-1) ** head, "logit_difference": 4 * effect + self.jitter}
                for (depth, layer, head), effect in effects.items()
            )
        )

    def ablation(self):
        # The shares of first digits that are right, and that have their carry the other way.
        at_depth_1 = {
            "baseline": (0.9, 0),
            "zero": (self.cc1_after_zeroing, self.carries_lost_by_zeroing),
            "random": (0.9, 0),
            "mean": (0.3, 0.6),
            "resample": (0.5, 0.4),
            "reweight": (self.cc1_after_reweighting, 0),
        }
        at_depth_4 = {
            "baseline": (self.cc4_untouched, self.cc4_right_but_for_the_carry),
            "zero": (self.cc4_after_zeroing, 0),
            "reweight": (self.cc4_after_reweighting, 0),
        }
        of_borrows = at_depth_1 | {"zero": (0, self.borrows_lost_by_zeroing)}
        return self.table(
            *(
                {"op": op, "depth": depth, "method": method, "heads": "L5H0", "kind": "CC", "whole_answer": False}
                | {"first_digit": self.yes(right), "flipped": self.yes(flipped)}
                for op, depth, methods in (("+", 1, at_depth_1), ("+", 4, at_depth_4), ("-", 1, of_borrows))
                for method, (right, flipped) in methods.items()
            )
        )

    def long_answers(self, repaired):
        # 318 + 214 is 532, so 522 lacks a carry.
        outputs = np.where(self.yes(self.carry_mistakes_at_20_digits), "522", "987")
        return self.table(
            {"length": 20, "repair": "paper", "correct": self.yes(repaired)},
            {"length": 20, "repair": "none", "correct": False, "x": "318", "y": "214", "output": outputs},
        )

    def answers(self):
        longest = self.table({"length": 60, "repair": "paper", "correct": self.yes(self.repaired_at_60_digits)})
        return pd.concat([self.long_answers(self.repaired_at_20_digits), longest], ignore_index=True)

    def ladder(self):
        """Each sum has one wrong digit, which either the pointer or the true carry mends."""
        needs_the_pointer = {5: np.zeros(self.problems, bool), 12: self.yes(self.long_mistakes_that_need_the_pointer)}
        parts = []
        for width, pointer in needs_the_pointer.items():
            about = {"width": width, "digit": 1, "carry": self.yes(self.missing_among_short_mistakes)}
            about |= {"x": "1" * width, "cause": np.where(pointer, "pointer", "carry")}
            mended = {"nothing": width == 5 and self.short_sums_are_right, "pointer": pointer, "uncopy": False}
            mended |= dict.fromkeys(("carry", "carry + uncopy"), ~pointer)
            parts += [about | {"condition": name, "right": right} for name, right in mended.items()]
        return self.table(*parts)

    def roles(self):
        shares = {"column": 0.9, "carry": self.carry_swaps_that_work, "both": 0.9}
        written = {
            "the same sum's queries": self.other_digits_written,
            "another sum's queries": self.other_digits_written_with_another_sum_s_queries,
            "random heads' queries": 0,
        }
        return {
            "role_tests": self.table(
                *({"role": role, "swapped": "its parts", "right": self.yes(share)} for role, share in shares.items()),
                *(
                    {"role": role, "swapped": "random parts", "right": self.yes(self.random_swaps_that_work)}
                    for role in shares
                ),
            ),
            "pointer_swaps": self.table(
                *({"condition": name, "right": self.yes(share)} for name, share in written.items())
            ),
            "adding_swaps": self.table(
                {"swapped": "these neurons", "right": self.yes(self.neuron_swaps_that_work)},
                {"swapped": "random neurons", "right": False},
            ),
            "adding_needs": self.table(
                {"fires": True, "loss": 0.2 + self.jitter},
                {"fires": False, "loss": self.loss_where_a_neuron_is_silent - self.jitter},
            ),
        }

    def probes(self):
        steepest = self.steepest_rise_of_the_sum_s_probe
        accuracies = np.cumsum([0, steepest, *[(1 - steepest) / 6] * 6])[: self.probed_layers]
        return self.table(
            *(
                {"layer": layer, "carry": self.yes(self.carry_probe_accuracy), "column_sum": self.yes(accuracy)}
                for layer, accuracy in enumerate(accuracies)
            )
        )

    def copying(self):
        first_digits = {"the heads zeroed": self.first_digits_without_copying_heads, "random heads zeroed": 0.1}
        return {
            "copying_heads": pd.DataFrame({"head": ["L1H1"], "chosen": True}),
            "copying_tests": self.table(
                *(
                    {"method": method, "right": self.yes(share), "copies": ~self.yes(share)}
                    for method, share in first_digits.items()
                )
            ),
            "copying_follows": self.table(
                {"condition": "untouched", "probability": 0.01},
                {"condition": "all of them", "probability": 0.01 + self.rise_of_a_twin_s_first_digit + self.jitter},
            ),
            "copying_answers": self.table(
                {"length": 4, "repair": "none", "correct": self.yes(0.8)},
                {"length": 4, "repair": "uncopy", "correct": self.yes(self.short_sums_without_copying_heads)},
            ),
        }

    def record(self, **replaced):
        jitter, table = self.jitter, self.table
        digits = self.first_digits()
        patches = pd.concat([self.patches(), self.patches().assign(op="-")])
        site_effects = {"query": 0.0, "key": self.key_effect, "head": 0.0, "attention": 0.0}
        tables = {
            "behaviour": pd.concat([digits, digits.assign(op="-")]),
            "fixed_width": digits,
            # The finding set flatters, so a rule that read its figures would be caught.
            "effects": patches.assign(effect=5 * patches["effect"] + 0.3 * (patches["depth"] == 4)),
            "confirmation": patches,
            "together": table(
                {"kind": "leading", "effect": self.share_moved_together / 2 + jitter},
                {"kind": "random", "effect": self.share_moved_by_random_heads / 2},
            ).assign(count=4, whole=0.5, pair=lambda rows: rows.groupby("kind").cumcount()),
            "steps": table(
                {"layer": 4, "effect": self.effect_before_the_lead_s_layer, "whole": 0.5},
                {"layer": 5, "effect": 0.45 + jitter, "whole": 0.5},
            ),
            "staircase": table(
                {"head": "L5H0", "offset": 1, "width": 5, "share": self.lead_staircase + jitter},
                {"head": "L4H1", "offset": 1, "width": 5, "share": 0.2},
                {"head": "L4H1", "offset": 2, "width": 5, "share": self.deep_staircase - jitter},
            ),
            "looks": table(
                {"head": "L5H0", "without_carry": 0.8 + jitter, "with_carry": self.attention_with_a_carry - jitter}
            ),
            "ablation": self.ablation(),
            "sites_confirmation": table(
                *({"site": site, "at": "digit", "effect": effect - jitter} for site, effect in site_effects.items())
            ),
            "mediation": table(
                {"layer": 0, "frozen": "", "effect": self.first_mlp_effect},
                {"layer": 0, "frozen": "L5H0", "effect": 0.0},
                {"layer": 3, "frozen": "", "effect": 0.2},
                {"layer": 3, "frozen": "L5H0", "effect": self.mlp_effect_with_heads_frozen + jitter},
            ),
            "edges": table(
                {"kind": "ranked", "metric": self.share_kept_by_the_circuit + jitter}, {"kind": "random", "metric": 0.0}
            ).assign(size=9, total=900, base=0.0, source=1.0, controls="", pair=lambda rows: rows["x"]),
            "states": self.probes(),
            "answers": self.answers(),
            "ladder": self.ladder(),
            **self.roles(),
            **self.copying(),
        }
        if self.repaired_in_other_seeds:
            seeds = enumerate(self.repaired_in_other_seeds)
            varied = pd.concat(self.long_answers(share).assign(variant=f"seed {seed}") for seed, share in seeds)
            tables |= {"varied_behaviour": varied, "varied_answers": varied}
        manifest = made_up_manifest(
            model=SimpleNamespace(layers=self.layers, heads=4), sizes={"ablation_depths": [1, 4]}
        )
        return Record(manifest, tables | replaced)


CLAIMS = {claim.name: claim for each in CARRY.experiments for claim in each.claims}
CASES = [
    ("depth", OPEN, World(cc4_accuracy=0.8)),
    ("depth", WEAKER, World(cc4_accuracy=0.87, problems=2000)),
    ("depth", CONTRADICTED, World(cc4_accuracy=0.98, oc4_accuracy=0.95)),
    ("few-heads", OPEN, World(share_moved_together=0.5)),
    ("few-heads", WEAKER, World(share_moved_together=0.3)),
    ("few-heads", CONTRADICTED, World(share_moved_together=0.05)),
    ("few-heads", CONTRADICTED, World(share_moved_by_random_heads=0.95)),
    ("circuit", OPEN, World(share_kept_by_the_circuit=0.5)),
    ("circuit", CONTRADICTED, World(share_kept_by_the_circuit=0.1)),
    ("late-heads", CONTRADICTED, World(layers=40)),
    ("different-heads", OPEN, World(lead_effect_at_depth_2=0.1)),
    ("different-heads", CONTRADICTED, World(lead_effect_at_depth_2=0.2)),
    ("fading", OPEN, World(deep_effect_at_depth_2=0.4)),
    ("fading", CONTRADICTED, World(deep_effect_at_depth_2=0.5)),
    # The paper's claim is of depths 1 and 2 alone.
    ("fading", SUPPORTED, World(deep_effect_at_depth_4=0.5)),
    ("lean", OPEN, World(cc4_accuracy=0.7)),
    ("lean", WEAKER, World(cc4_accuracy=0.735, problems=2000)),
    ("lean", CONTRADICTED, World(cc4_accuracy=0.8, problems=2000)),
    ("lean", MOOT, World(cc4_accuracy=1, oc4_accuracy=1)),
    ("staircase", OPEN, World(lead_staircase=0.4)),
    ("staircase", WEAKER, World(lead_staircase=0.3)),
    ("staircase", CONTRADICTED, World(lead_staircase=0.2)),
    ("staircase-lost", OPEN, World(deep_staircase=0.45)),
    ("staircase-lost", WEAKER, World(deep_staircase=0.55)),
    # The deep head keeps 91% of the lead head's score above chance.
    ("staircase-lost", CONTRADICTED, World(deep_staircase=0.655)),
    ("staircase-lost", MOOT, World(lead_effect_at_depth_2=0.2, deep_effect_at_depth_4=0.001)),
    ("same-attention", OPEN, World(attention_with_a_carry=0.64)),
    ("same-attention", CONTRADICTED, World(attention_with_a_carry=0.99)),
    ("modular", OPEN, World(carries_lost_by_zeroing=0.45)),
    ("modular", WEAKER, World(carries_lost_by_zeroing=0.3)),
    ("modular", CONTRADICTED, World(carries_lost_by_zeroing=0)),
    ("borrow", OPEN, World(borrows_lost_by_zeroing=0.45)),
    ("borrow", WEAKER, World(borrows_lost_by_zeroing=0.3)),
    ("borrow", CONTRADICTED, World(borrows_lost_by_zeroing=0)),
    ("ablation-fades", OPEN, World(cc4_untouched=0.8, cc4_after_zeroing=0)),
    ("ablation-fades", WEAKER, World(cc4_untouched=0.835, cc4_after_zeroing=0, problems=2000)),
    ("ablation-fades", CONTRADICTED, World(cc4_untouched=0.94, cc4_after_zeroing=0)),
    ("ablation-fades", MOOT, World(cc4_right_but_for_the_carry=0.4)),
    ("ablation-fades", MOOT, World(cc1_after_zeroing=0.9, cc4_after_zeroing=0.3)),
    ("reweighting", OPEN, World(cc1_after_reweighting=0.9)),
    ("reweighting", CONTRADICTED, World(cc4_after_reweighting=0.1)),
    ("reweighting", MOOT, World(deep_effect_at_depth_4=0.001)),
    ("reweighting-limited", OPEN, World(cc4_after_reweighting=0.9)),
    ("reweighting-limited", CONTRADICTED, World(cc4_after_reweighting=1)),
    ("reweighting-limited", MOOT, World(cc4_untouched=1)),
    ("only-values", OPEN, World(key_effect=0.1)),
    ("only-values", WEAKER, World(key_effect=0.2)),
    ("only-values", CONTRADICTED, World(key_effect=0.35)),
    ("mlps", OPEN, World(mlp_effect_with_heads_frozen=0.1)),
    ("mlps", WEAKER, World(mlp_effect_with_heads_frozen=0.15)),
    ("mlps", CONTRADICTED, World(mlp_effect_with_heads_frozen=0.2)),
    # The first MLP acts as the embedding, and decides nothing.
    ("mlps", CONTRADICTED, World(mlp_effect_with_heads_frozen=0.2, first_mlp_effect=2.0)),
    ("sudden", OPEN, World(effect_before_the_lead_s_layer=0.2)),
    ("sudden", WEAKER, World(effect_before_the_lead_s_layer=0.3)),
    ("sudden", CONTRADICTED, World(effect_before_the_lead_s_layer=0.4)),
    # A probe can add two digits by itself, and decides nothing.
    ("sudden", SUPPORTED, World(carry_probe_accuracy=0.98)),
    ("gradual", OPEN, World(steepest_rise_of_the_sum_s_probe=0.5)),
    ("gradual", CONTRADICTED, World(steepest_rise_of_the_sum_s_probe=0.95)),
    ("gradual", MOOT, World(probed_layers=4)),
    ("repair", OPEN, World(repaired_at_20_digits=0.165)),
    ("repair", WEAKER, World(repaired_at_20_digits=0.11, problems=2000)),
    ("repair", CONTRADICTED, World(repaired_at_20_digits=0)),
    ("repair", MOOT, World(carry_mistakes_at_20_digits=0.1)),
    # Other seeds chose other heads, which did far better or far worse.
    ("repair", OPEN, World(repaired_at_20_digits=0, repaired_in_other_seeds=(0.4, 0.0, 0.3, 0.1))),
    ("repair", CONTRADICTED, World(repaired_at_20_digits=0, repaired_in_other_seeds=(0.0, 0.01, 0.0, 0.01))),
    ("repair-limit", OPEN, World(repaired_at_60_digits=0.1)),
    ("repair-limit", CONTRADICTED, World(repaired_at_60_digits=0.4)),
    ("repair-limit", MOOT, World(repaired_at_20_digits=0)),
    ("mistakes", OPEN, World(missing_among_short_mistakes=0.5)),
    ("mistakes", CONTRADICTED, World(missing_among_short_mistakes=0.2)),
    ("mistakes", MOOT, World(short_sums_are_right=True)),
    ("misalignment", OPEN, World(long_mistakes_that_need_the_pointer=0.67)),
    ("misalignment", WEAKER, World(long_mistakes_that_need_the_pointer=0.55)),
    ("misalignment", CONTRADICTED, World(long_mistakes_that_need_the_pointer=0.2)),
    ("roles", OPEN, World(carry_swaps_that_work=0.6)),
    ("roles", CONTRADICTED, World(carry_swaps_that_work=0.3)),
    ("roles", CONTRADICTED, World(random_swaps_that_work=0.9)),
    ("pointer", CONTRADICTED, World(other_digits_written=0.2)),
    # The queries hold the digit itself, so another sum's give that sum's digit.
    ("pointer", CONTRADICTED, World(other_digits_written_with_another_sum_s_queries=0)),
    ("adding-neurons", OPEN, World(neuron_swaps_that_work=0.6)),
    ("adding-neurons", CONTRADICTED, World(neuron_swaps_that_work=0.3)),
    ("adding-lookups", WEAKER, World(loss_where_a_neuron_is_silent=0.1)),
    ("adding-lookups", CONTRADICTED, World(loss_where_a_neuron_is_silent=0.2)),
    # Zeroing the heads helps, but the digit does not follow x through them.
    ("copying", CONTRADICTED, World(rise_of_a_twin_s_first_digit=0)),
    ("copying", OPEN, World(first_digits_without_copying_heads=0.3)),
    ("copying", CONTRADICTED, World(first_digits_without_copying_heads=0.1)),
    ("copying-spares", OPEN, World(short_sums_without_copying_heads=0.7)),
    ("copying-spares", CONTRADICTED, World(short_sums_without_copying_heads=0.4)),
]


def outcomes(record, only=""):
    chosen = [each for each in CARRY.experiments if not only or only in [claim.name for claim in each.claims]]
    return verdicts_of(chosen, record)


def test_every_claim_is_supported_in_the_plain_world():
    assert outcomes(World().record()) == dict.fromkeys(CLAIMS, SUPPORTED)


@pytest.mark.parametrize(("name", "expected", "world"), CASES)
def test_each_rule_gives_each_of_its_answers(name, expected, world):
    assert outcomes(world.record(), name)[name] == expected


def test_every_claim_can_be_contradicted_and_the_paper_s_cite_their_place():
    assert {name for name, expected, _ in CASES if expected == CONTRADICTED} == CLAIMS.keys()
    assert all(re.match("Section|Appendix|Figure", claim.paper) for claim in CLAIMS.values() if claim.paper)


def test_a_confident_model_s_head_is_reliable_though_few_pairs_move_its_probability():
    shifts = np.array([0.5] * 21 + [6, 7, 8]) + np.resize([0.3, -0.3], 24)
    rows = pd.DataFrame({"effect": special.expit(shifts - 6) - special.expit(-6), "noise": 0.0})
    assert Estimate.mean(rows["effect"]).low < 0
    assert CarryHeads.holds_up(rows.assign(logit_difference=shifts))
    assert not CarryHeads.holds_up(rows.assign(logit_difference=shifts - 1))
    assert not CarryHeads.holds_up(rows.assign(logit_difference=shifts, noise=0.2))
    assert not CarryHeads.holds_up(rows.assign(logit_difference=shifts, effect=0.004))


def test_sums_that_are_too_long_for_the_model_do_not_hide_its_lean():
    world = World()
    lost = [{"depth": 4, "kind": kind, "first_digit": False, "flipped": False} for kind in ("CC", "OC") * 11]
    found = outcomes(world.record(fixed_width=pd.concat([world.first_digits(), world.table(*lost)])))
    assert (found["lean"], found["depth"]) == (SUPPORTED, MOOT)


def test_mistakes_of_width_are_not_counted_as_those_of_depth():
    world = World(cc4_accuracy=0.98, oc4_accuracy=0.95)
    lost = world.table({"depth": 12, "kind": "CC", "first_digit": False, "flipped": False})
    assert outcomes(world.record(behaviour=pd.concat([world.first_digits(), lost])))["depth"] == CONTRADICTED


def test_only_reliable_heads_are_edited():
    record = World(deep_effect_at_depth_4=0.001, lead_effect_at_depth_2=0.001).record()
    edited = {depth: record.heads.to_edit(depth) for depth in (1, 2, 4)}
    assert edited == {1: ["L5H0"], 2: ["L4H1"], 4: ["L4H1"]}
    with pytest.raises(carrylens.NoEvidence):
        World(lead_effect_at_depth_1=0.001).record().heads.to_edit()


def test_an_open_claim_says_how_many_more_problems_would_decide_it():
    world = World(cc4_accuracy=0.65)
    (said,) = CLAIMS["lean"].verdict(world.record()).evidence
    more = int(re.search(r"about ([\d,]+) more", said)[1].replace(",", ""))
    times = 1 + more // (2 * world.problems)

    def with_copies(count):
        return outcomes(world.record(fixed_width=pd.concat([world.first_digits()] * count)))["lean"]

    assert (with_copies(times - 1), with_copies(times + 1)) == (OPEN, SUPPORTED)


def test_no_claim_of_the_paper_applies_to_a_model_that_cannot_carry():
    guessing = World().record().tables["behaviour"].assign(first_digit=lambda rows: rows["kind"] == "OC")
    found = outcomes(World().record(behaviour=guessing))
    assert {found[name] for name, claim in CLAIMS.items() if claim.paper} == {MOOT}


def test_a_model_that_adds_but_cannot_subtract_is_said_not_to_borrow():
    rows = World().record().tables["behaviour"]
    guessing = rows.assign(first_digit=(rows["op"] == "+") | (rows["kind"] == "OC"))
    found = judged(CARRY.experiments, World().record(behaviour=guessing))["borrow"]
    assert (found.verdict, found.evidence) == (MOOT, ["The model does not borrow reliably even at depth 1."])


@pytest.mark.parametrize(("n", "figure"), [(1, "100%;"), (64, "100% [100, 100], N = 64;")])
def test_a_measured_share_keeps_its_n_even_if_all_problems_agree(n, figure):
    check = carrylens.Check("Share", Estimate(1.0, 1.0, 1.0, n), 0.5, is_share=True)
    (said,) = carrylens.Claim("same", "All agree", lambda _: [check]).verdict(World().record()).evidence
    assert said.startswith(f"Share: {figure}")


def test_without_a_reliable_head_no_claim_about_heads_is_judged():
    record = World(lead_effect_at_depth_1=0.001).record()
    assert record.heads.reliable() == []
    decided = {name for name, outcome in outcomes(record).items() if outcome != OPEN}
    assert decided == {"depth", "lean", "gradual", "copying", "copying-spares", "circuit"} | OF_EVERY_DIGIT


def test_missing_tables_give_no_verdict():
    record = World().record()
    kept = {name: record.tables[name] for name in ("behaviour", "effects", "confirmation")}
    found = outcomes(Record(record.manifest, kept))
    assert {name for name in found if found[name] == SUPPORTED} == {"different-heads", "fading", "late-heads"}


def test_an_estimate_is_never_ranked():
    world = World()
    rows = world.table(*({"layer": 0, "head": at, "effect": at + world.jitter, "exact": at < 2} for at in range(3)))
    assert CarryHeads.ranking(rows) == ["L0H1", "L0H0"]
    assert stability(rows)[["head", "first"]].to_numpy().tolist() == [["L0H1", 1.0], ["L0H0", 0.0]]
