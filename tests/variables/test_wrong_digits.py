"""Recorded texts, copying heads, and why a digit is wrong, on models whose weights are set by hand."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import planted
import pytest
import slow
import tiny
import torch

import carrylens
from carrylens import CarrylensError, Problem
from carrylens.addition.arithmetic.mistakes import find_mistake, shuffled_kinds
from carrylens.addition.arithmetic.sampling import both_kinds, uniform_problems
from carrylens.addition.experiments.copying import copying_tests
from carrylens.addition.repair.calibration import Calibrator
from carrylens.addition.source import Sums
from carrylens.addition.sums.digits import dependence, taken_from
from carrylens.addition.sums.engine import open_sums
from carrylens.engine.edits import Patch
from carrylens.engine.held import RecordedTexts, Spot
from carrylens.engine.linear import only_logits_of
from carrylens.sites import Component
from carrylens.study.units import Work

PROMPTING = carrylens.Prompting(template="{x}+{y}=")
STORED = Path(__file__).parents[1] / "stored"
SUMS = [problem for depth in (1, 3) for problem in both_kinds(depth, 20, "test", width=planted.WIDTH)]


def opened(stock):
    return carrylens.open_model(stock, tokenizer=tiny.tokenizer(), prompting=PROMPTING)


def test_a_text_that_another_starts_with_is_resumed_as_if_it_were_alone(engine):
    long = tuple(range(3, 14))
    spots = [Spot(long[:8], 7), Spot(long, 10), Spot(long[:9], 6)]
    held = RecordedTexts.record(engine, spots, [Component("residual", 1)])
    assert len(held.runs) == 1 and len(held.runs[0].tokens) == 1
    assert list(held.batches(engine, spots, "resume")) == [[0, 1], [2]]
    vector = torch.randn(1, 1, 1, engine.anatomy.hidden_size, generator=torch.Generator().manual_seed(0))
    found = [
        held.resumed(engine, batch, [Patch("residual", 1, batch[-1].position, vector, torch.ones(1, 1, 1), 0 * vector)])
        for batch in (spots[:2], spots[2:])
    ]
    for (text, position), logits in zip(spots, torch.cat(found), strict=True):

        def edit(site, layer, activation, position=position):
            if (site, layer) == ("residual", 1):
                activation[0, position] += vector.flatten()

        torch.testing.assert_close(logits, slow.logits(engine.model, list(text), edit), atol=1e-4, rtol=0)


def test_some_logits_alone_are_those_of_the_whole_vocabulary(engine):
    tokens, cache = engine.split_prefix([tuple(range(3, 9))], 0)
    whole = engine.forward(tokens, cache).logits
    with only_logits_of(engine.model, [2, 7]):
        some = engine.forward(tokens, cache).logits
    torch.testing.assert_close(some[..., [2, 7]], whole[..., [2, 7]])
    assert some[..., 3] < whole.min()


@pytest.mark.parametrize("source", ["the same column", "another column", "one operand alone"])
def test_a_slip_of_one_column_and_a_lost_operand_are_told_by_intervention(source):
    stock = planted.circuit()
    attention = stock.transformer.h[1].attn
    attention.c_proj.weight[2 * planted.SIZE] = 0
    if source == "another column":
        attention.c_attn.weight[[planted.Y[0], planted.Y[1]], 7 * planted.SIZE] = torch.tensor([0.0, 30.0])
    if source == "one operand alone":
        attention.c_proj.weight[3 * planted.SIZE] = 0
    rows = dependence(opened(stock), Problem(312345, 213412), 0)
    assert taken_from(rows) == source
    needed = set(map(tuple, rows[rows["loss"] > 0.5][["side", "offset"]].to_numpy()))
    assert needed - {("x", 0)} == {"the same column": {("y", 0)}, "another column": {("y", 1)}}.get(source, set())


@pytest.mark.parametrize(
    ("problem", "output", "kind"),
    [
        ("312345+213412", "312345", "copying"),
        ("312345+213412", "525412", "copying"),
        ("812345+713412", "812345", "copying"),
        ("812345+713412", "1525345", "copying"),
        ("44+23", "44", "copying"),
        ("1234999+1", "1234990", "missing carry"),
        ("312345+213412", "385757", "unexplained"),
    ],
)
def test_writing_an_operand_again_is_a_kind_of_mistake(problem, output, kind):
    assert find_mistake(Problem.parse(problem), output).kind == kind


def test_shuffled_outputs_are_seldom_taken_for_copies():
    problems = uniform_problems(12, 200, "test")
    outputs = [str(problem.x) for problem in problems]
    assert np.mean([find_mistake(*each).kind == "copying" for each in zip(problems, outputs, strict=True)]) > 0.95
    assert np.mean(np.array(shuffled_kinds(problems, outputs)) == "copying") < 0.03


def with_a_copying_head():
    """In sums of the planted width, L1H1 takes y's first digit out of the total again. Shorter ones do not reach it."""
    stock = planted.with_two_variables()
    planted.looks(stock.transformer.h[1], 1, planted.ONE, {planted.Y[0]: 30})
    planted.copies(stock.transformer.h[1], 1, planted.DIGIT, planted.TOTAL)
    stock.transformer.h[1].attn.c_proj.weight[planted.SIZE] *= -1
    return stock


def test_the_plan_of_a_planted_copying_head_mends_the_first_digit(tmp_path):
    model = opened(with_a_copying_head())
    rows = pd.DataFrame({"head": ["L1H1"], "chosen": True})
    plain = [problem for problem in SUMS if not problem.carries_into(0)]
    tested = copying_tests(plain, Sums(work=Work(model)), rows)
    shares = tested.query("variant < 2").groupby("variant")[["right", "copies"]].mean()
    assert shares.to_numpy().tolist() == [[0, 1], [1, 0]]
    with open_sums(model) as engine:
        Calibrator(engine, carrylens.Calibration()).zeroing(["L1H1"]).save(path := tmp_path / "uncopy.json")
    assert not carrylens.solve(model, plain[:4]).frame["first_digit"].any()
    assert carrylens.solve(model, plain[:4], plan=path).frame["first_digit"].all()


def test_a_model_that_does_not_copy_gets_no_plan():
    with pytest.raises(CarrylensError, match="may not fail by copying"):
        carrylens.calibrate(opened(tiny.digit_writer()), "uncopy", calibration=carrylens.Calibration(pairs=4))


def test_a_grown_adder_s_page_shows_each_role_forming(whole_tuning):
    shares = whole_tuning.tables["variable_history"].groupby(["variable", "step"])["right"].mean()
    for name in ("carry", "column"):
        assert shares[name].iloc[0] + 0.3 < shares[name].iloc[-1]
    assert "variables-forming" in whole_tuning.charts


def test_a_stored_plan_that_zeroes_heads_opens_whole():
    path = STORED / "plan-uncopy-3.json"
    plan = carrylens.Plan.load(path)
    assert plan.to_json()["zeroed"] == json.loads(path.read_text())["zeroed"] != []
    model, sums = carrylens.open_model(STORED / "tuning-1"), uniform_problems(2, 20, "test")
    zeroed = carrylens.Edit.zero(list(map(str, plan.zeroed)), at="last")
    expected = model.generate(list(map(model.prompt, sums)), edits=zeroed, max_tokens=1)
    wrote = carrylens.solve(model, sums, plan=plan).frame["wrote"]
    assert wrote.str[0].tolist() == expected
    later = model.generate(
        [model.prompt(each) + first for each, first in zip(sums, expected, strict=True)], max_tokens=1
    )
    assert wrote.str[1].tolist() == later


def test_explain_says_which_columns_a_wrong_digit_depends_on():
    stock = planted.circuit()
    stock.transformer.h[1].attn.c_proj.weight[2 * planted.SIZE] = 0
    told = carrylens.explain("381111+241111", opened(stock), heads="L1H2")
    assert (told.first_wrong_digit, told.taken_from, told.depends_on) == (1, "the same column", {"x": [1], "y": [1]})
