"""The order of rows, and repeats among them, change no result; and no problem counts twice."""

import random
from pathlib import Path

import pytest
import tiny
from pandas.testing import assert_frame_equal

import carrylens
from carrylens import CarrylensError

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
