"""The order of rows, and repeats among them, change no result; and no problem counts twice."""

import pickle
import random
from pathlib import Path

import pandas as pd
import pytest
import tiny
from pandas.testing import assert_frame_equal

import carrylens
from carrylens import CarrylensError
from carrylens.arithmetic.sampling import carry_pairs, chain_problems
from carrylens.evidence.record import Record
from carrylens.experiments import further
from carrylens.experiments.addition import repairs
from carrylens.experiments.settings import StudySettings
from carrylens.runs.design import Design

ADDER = Path(__file__).parents[1] / "adders" / "seed-5"
SUMS = carrylens.sample_pairs(24, width=5)


@pytest.fixture(scope="module")
def model():
    return carrylens.open_model(ADDER)


def as_texts(model):
    return [(model.prompt(base), model.prompt(source), source.answer[0], base.answer[0]) for base, source in SUMS]


def muddled(rows):
    rows = [*rows, *rows[:3] * 10]
    return random.Random(0).sample(rows, len(rows))


CALLS = {
    "patch": lambda model, mix: carrylens.patch(model, mix(as_texts(model)), candidates=4).summary,
    "positions": lambda model, mix: carrylens.patch(model, mix(as_texts(model)), site="mlp", by_position=True).summary,
    "path": lambda model, mix: carrylens.patch(model, mix(as_texts(model)), path="L1H0 L2MLP").summary,
    "circuit": lambda model, mix: carrylens.circuit(model, mix(as_texts(model)), steps=4).faithfulness,
    "trace": lambda model, mix: carrylens.trace(model, pairs=mix(SUMS), candidates=4).summary,
    "ablate": lambda model, mix: carrylens.ablate(model, "L2H0", problems=mix([s for _, s in SUMS])).summary,
    "solve": lambda model, mix: carrylens.solve(model, mix([s for _, s in SUMS])).summary,
}


@pytest.mark.parametrize("call", CALLS)
def test_order_and_repeats_change_no_result(call, model):
    plain, mixed = (CALLS[call](model, mix) for mix in (list, muddled))
    keys = [name for name in ("component", "position", "layer", "head") if name in plain]
    if keys:
        plain, mixed = (table.sort_values(keys, ignore_index=True) for table in (plain, mixed))
    assert_frame_equal(plain, mixed, atol=1e-3)


def test_a_metric_of_one_s_own_decides_which_rows_are_repeats():
    rows = [{"base": "a", "source": "b", "row": row, "token": token} for row, token in enumerate([5, 6, 5, 7])]

    def metric(logits, pairs):
        return (logits[range(len(pairs)), pairs["token"].tolist()] > 99).float()

    found = carrylens.patch(tiny.model(), rows, tokenizer=tiny.tokenizer(), metric=metric, components="L0H0")
    assert list(found.frame["pair"]) == [0, 1, 3]


def test_a_circuit_is_found_in_a_file_that_alternates_two_kinds(model):
    assert [base.x == source.x for base, source in SUMS[:4]] == [False, True, False, True]
    assert carrylens.circuit(model, as_texts(model), steps=0).summary["kept"] > 0.6


def test_few_pairs_are_still_split(model):
    found = carrylens.circuit(model, as_texts(model)[:5], size=8, steps=0).summary
    assert (found["fresh"], found["pairs"]) == (True, 2)
    alone = carrylens.circuit(model, as_texts(model)[:1] * 3, size=8, steps=0)
    assert (alone.summary["fresh"], alone.summary["kept_low"]) == (False, None)
    assert "no test" in str(alone)


def test_pairs_in_both_directions_are_refused(model, tmp_path):
    (tmp_path / "pairs.csv").write_text("44+23,44+28\n31+39,31+35")
    for pairs in (tmp_path / "pairs.csv", [SUMS[0], SUMS[1][::-1]]):
        with pytest.raises(CarrylensError, match="both directions"):
            carrylens.trace(model, pairs=pairs)
    assert len(carrylens.trace(model, pairs=[pair[::-1] for pair in SUMS[:2]], heads="L0H0").frame) == 2


@pytest.mark.parametrize("purpose", [None, "shares"])
def test_further_samples_hold_only_new_pairs(purpose):
    study = StudySettings.of("standard", carrylens.Scope())
    studies = [study, *(study.further("few-heads", sample) for sample in range(1, 8))]
    seeds = [(each.reseeded(purpose) if purpose else each).seed for each in studies]
    drawn = [pair for seed in pickle.loads(pickle.dumps(seeds)) for pair in carry_pairs(1, 64, "test", seed)]
    assert len(set(drawn)) == len(drawn) == 512


def test_a_space_that_runs_out_counts_each_problem_once():
    study = StudySettings.of("standard", carrylens.Scope())
    seeds = [study.seed, *(study.further("modular", sample).seed for sample in range(1, 8))]
    first, *later = (
        pd.DataFrame(
            {"x": problem.x, "y": problem.y, "method": method}
            for problem in chain_problems(1, True, 100, "test", seed)
            for method in ("baseline", "zero")
        )
        for seed in seeds
    )
    added = pd.concat(rows.assign(claim="modular", look=n.bit_length(), sample=n) for n, rows in enumerate(later, 1))
    rows = Record(None, {"ablation": first, "further_ablation": added}).for_claim("modular").rows("ablation")
    assert not rows.duplicated(["x", "y", "method"]).any()
    assert len(rows) == 2 * len(pd.concat([first, added]).drop_duplicates(["x", "y"])) < 1000


@pytest.mark.parametrize(("group", "digits"), [(1, {5, 10, 20}), (3, {6, 12})])
def test_further_looks_draw_the_lengths_that_the_claim_reads(group, digits):
    study = StudySettings("standard", carrylens.Scope(), ("repairs",), carrylens.Calibration(), {}, group=group)
    units = Design([further.sampling([repairs.EXPERIMENT])], (), study).units()
    assert {unit.longest.digits for unit in units if unit.key.startswith("repair-")} == digits
