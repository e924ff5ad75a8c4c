"""The search for Detection and Target heads, and the verdicts of a tuning, on a circuit that is known to be there."""

from collections import Counter

import numpy as np
import pandas as pd
import planted
import pytest
import tiny
from studies import made_up_manifest, verdicts_of

from carrylens import Loading, Prompting, Scope
from carrylens.addition.experiments import cuts, targets
from carrylens.addition.lists import TRAINING
from carrylens.addition.opening import SumOpening
from carrylens.addition.training.settings import StoredRecipe, Training
from carrylens.addition.tuning_source import TrainedSums
from carrylens.progress import ignore
from carrylens.study.design import Design
from carrylens.study.manifest import TUNING
from carrylens.study.record import Record
from carrylens.study.running import do
from carrylens.study.units import Work

SIZES = {"trained_depth": 4, "problems": 40, "pairs": 16, "groups": list(range(1, planted.WIDTH)), "staircase_sums": 32}
SETTINGS = TrainedSums(
    preset="laptop", scope=Scope(force=True), width=planted.WIDTH, passages=["One line.", "And another."], fixed=SIZES
)


def surveyed(model):
    tables = {}
    with SumOpening(model, tiny.tokenizer(), Prompting(template=tiny.ADDER_TEMPLATE), Loading()).open() as (
        opened,
        engine,
    ):
        for unit in (unit for unit in Design(SETTINGS).units() if not unit.table.startswith(("role_", "variable_"))):
            rows, _ = do(engine, Work(opened), unit, Record(None, tables, TUNING), ignore)
            tables[unit.table] = pd.concat([tables.get(unit.table), rows], ignore_index=True)
    return Record(None, tables, TUNING)


@pytest.fixture(scope="module")
def found():
    return surveyed(planted.circuit())


@pytest.fixture(scope="module")
def noise():
    return surveyed(tiny.digit_writer())


def tuning(untuned, tuned, followed_already=False, **tables):
    tuned = tuned.tables | tables
    joined = {name: pd.concat([untuned.tables[name].assign(step=0), tuned[name].assign(step=1)]) for name in tuned}
    late = tuned["following_confirmation"]
    early = late if followed_already else late.assign(deciding=late["elsewhere"])
    joined["following_history"] = pd.concat([early.assign(step=0), late.assign(step=1)])
    joined = {name: rows.reset_index(drop=True) for name, rows in joined.items()}
    recipe = StoredRecipe(**vars(Training(max_depth=4).recipe("laptop")), preset="laptop")
    return Record(made_up_manifest(TUNING, steps=1, training=recipe), joined)


def outcomes(record):
    return verdicts_of(TRAINING.experiments, record)


def test_the_planted_heads_are_found_and_the_decoy_is_not(found):
    assert found.rows("behaviour")["first_digit"].all()
    assert found.rows("pairing", layer=0, head=0)["weight"].mean() > 0.99
    assert found.heads.targets == ["L1H2"]
    assert found.heads.detectors == ["L0H1"]


def test_cutting_the_planted_heads_loses_the_carry_and_random_cuts_of_the_same_edges_do_not(found):
    rows = found.rows("circuit_ablation", depth=4)
    right = rows.groupby(["method", "kind"])["first_digit"].mean()
    assert right["baseline"].tolist() == right["random"].tolist() == [1, 1]
    assert right["target"].tolist() == right["combined"].tolist() == [0, 1]
    assert right["detection", "CC"] == 0
    assert set(rows.query("method == 'random'").groupby("draw")["kind"].nunique()) == {2}
    weight = rows.groupby("method")["target_attention"].mean()
    assert weight["baseline"] > 0.99 > 0.1 > weight["detection"]
    last = found.rows("circuit_pattern", head="L1H2", query=2 * planted.WIDTH + 1, key=planted.WIDTH + 5)
    assert last.sort_values("cut")["weight"].round().tolist() == [1, 0]


def test_a_head_that_always_looks_at_one_column_is_no_target():
    model = planted.circuit()
    keys = model.transformer.h[1].attn.c_attn.weight[:, 6 * planted.SIZE]
    keys.zero_()
    keys[planted.Y[3]] = 30
    record = surveyed(model)
    assert record.rows("following", head="L1H2", depth=3)["deciding"].min() > 0.99
    assert record.heads.following(record.heads.candidates("target")[0]).high < record.heads.FOLLOWS


def test_a_random_model_has_no_circuit(noise):
    assert noise.heads.targets == noise.heads.detectors == []
    assert "supported" not in outcomes(tuning(noise, noise)).values()
    assert outcomes(tuning(noise, noise))["learns"] == "contradicted"


def test_the_planted_circuit_s_verdicts(found, noise):
    """It serves every depth alike, with one mechanism."""
    judged = outcomes(tuning(noise, found))
    assert [judged[name] for name in ("learns", "targets", "detection")] == ["supported"] * 3
    assert judged["stops"] != "supported"
    assert {judged[name] for name in ("two-mechanisms", "target-cut", "detection-cut")} == {"contradicted"}
    assert outcomes(tuning(found, found))["targets"] == "not enough data"
    assert outcomes(tuning(noise, found, followed_already=True))["targets"] != "supported"


def test_a_picture_names_a_head_for_its_role_only_if_that_was_confirmed(found, noise):
    def titles(record):
        return list(cuts.patterns.results("figures", record)[0].table["panel"].unique())

    assert titles(tuning(noise, found)) == ["Detection head L0H1", "Target head L1H2"]
    fixed = found.rows("following_confirmation").assign(deciding=lambda rows: rows["elsewhere"])
    doubted = tuning(noise, found, following_confirmation=fixed)
    assert titles(doubted) == ["deep-chain head L1H2"]
    idle = found.rows("target_confirmation").assign(effect=0.0)
    assert not cuts.patterns.results(
        "figures", tuning(noise, found, following_confirmation=fixed, target_confirmation=idle)
    )


def test_a_model_with_a_head_for_each_depth_is_said_to_have_that_design(found, noise):
    assert targets.heads_found(tuning(noise, found).heads)["design"] == "one head finds the deciding column"
    fixed = found.rows("following_confirmation").assign(deciding=lambda rows: rows["elsewhere"])
    moved = {
        name: rows.assign(head=rows["head"].where(rows["depth"] > 1, 3 - rows["head"]))
        for name, rows in found.tables.items()
        if name in ("effects", "confirmation")
    }
    record = tuning(noise, found, following_confirmation=fixed, **moved)
    assert "L1H1 at depth 1; L1H2 at depths 2, 3" in targets.experiment.results("findings", record)[0].sentence
    drawn = [
        figure
        for each in (targets.experiment, cuts.patterns, cuts.experiment)
        for figure in each.results("figures", record)
    ][1:]
    assert drawn[0].name == "design"
    assert not [each.name for each in drawn if "Target" in each.title + each.caption + each.table.to_csv()]


def test_the_verdicts_turn_with_the_tables(found, noise):
    behaviour, effects, ablated, stairs, following = (
        found.tables[name]
        for name in ("behaviour", "confirmation", "circuit_ablation", "staircase", "following_confirmation")
    )
    fading = {
        "behaviour": behaviour.assign(first_digit=behaviour["depth"] <= 4),
        "confirmation": effects.assign(effect=effects["effect"].where(effects["depth"] <= 4, 0)),
        "circuit_ablation": ablated.assign(first_digit=ablated["first_digit"] | (ablated["depth"] == 1)),
        "staircase": stairs.assign(share=0.9),
        "cut_controls": found.tables["cut_controls"].eval("first_digit = first_digit or depth == 1"),
    }
    assert set(outcomes(tuning(noise, found, **fading)).values()) == {"supported"}
    contrary = {
        "confirmation": effects.assign(effect=effects["effect"].where(effects["depth"] != 4, 0)),
        "circuit_ablation": ablated.assign(target_attention=1.0),
        "staircase": stairs.assign(share=0.1),
    }
    judged = outcomes(tuning(noise, found, **contrary))
    assert [judged[name] for name in ("effect-falls", "detection", "staircase-stays")] == ["contradicted"] * 3
    static = following.assign(elsewhere=following["deciding"])
    judged = outcomes(tuning(noise, found, following_confirmation=static))
    assert (judged["targets"], judged["detection"]) == ("contradicted", "does not apply")


def test_each_claim_of_a_tuning_can_stay_open_be_weaker_or_not_apply(found, noise):
    def judged(**tables):
        return outcomes(tuning(noise, found, **tables))

    def mostly(rows, one_in):
        return np.arange(len(rows)) // 2 % one_in > 0

    names = ("behaviour", "confirmation", "circuit_ablation", "staircase", "cut_controls")
    behaviour, effects, ablated, stairs, cut = (found.tables[name] for name in names)
    spared = (ablated["method"] == "random") | (ablated["depth"] == 1) & (ablated["x"].rank(method="dense") % 10 > 0)
    alone = cut["first_digit"] | (cut["depth"] == 1) & (cut["x"].rank(method="dense") % 10 > 0)
    moved = np.where(ablated["method"] == "detection", np.resize([0.5, 0.7, 1.1, 1.3], len(ablated)), 1)
    doubts = {
        "learns": {"behaviour": behaviour.assign(first_digit=mostly(behaviour, 5))},
        "stops": {"behaviour": behaviour.assign(first_digit=(behaviour["depth"] <= 4) | mostly(behaviour, 10))},
        "effect-falls": {
            "confirmation": effects.assign(effect=0.5 + np.random.default_rng(0).normal(0, 0.1, len(effects)))
        },
        "staircase-stays": {
            "staircase": stairs.assign(share=(2 + np.random.default_rng(0).normal(0, 0.3, len(stairs))) / 6)
        },
        "detection": {"circuit_ablation": ablated.assign(target_attention=moved)},
        "two-mechanisms": {"circuit_ablation": ablated.assign(first_digit=spared)},
        "target-cut": {"cut_controls": cut.assign(first_digit=alone)},
        "detection-cut": {"cut_controls": cut.assign(first_digit=alone)},
    }
    assert {name: judged(**tables)[name] for name, tables in doubts.items()} == dict.fromkeys(doubts, "not enough data")
    many = pd.concat([behaviour] * 10)
    weaker = judged(
        behaviour=many.assign(first_digit=(many["depth"] <= 4) | mostly(many, 20)), staircase=stairs.assign(share=0.25)
    )
    assert weaker["stops"] == weaker["staircase-stays"] == "holds, but weaker"
    assert Counter(outcomes(tuning(noise, noise)).values()) == {"does not apply": 8, "contradicted": 1}
