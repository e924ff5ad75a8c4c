"""The algorithm of a sum, and why a digit is wrong, on models whose weights are set by hand."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import planted
import pytest
import slow
import tiny
import torch

import carrylens
from carrylens import CarrylensError, Problem
from carrylens.arithmetic.interchange import Digit, interchange_task
from carrylens.arithmetic.mistakes import find_mistake, shuffled_kinds
from carrylens.arithmetic.sampling import both_kinds, uniform_problems
from carrylens.engine.held import Held, Spot, adding
from carrylens.engine.linear import only_logits_of
from carrylens.evidence.digits import first_wrong, taken_from
from carrylens.evidence.shapes import lead_of_the_step
from carrylens.heads import Head
from carrylens.sites import Component
from carrylens.variables.subspace import Directions

PROMPTING = carrylens.Prompting(template="{x}+{y}=")
STORED = Path(__file__).parents[1] / "stored"
AXES = np.eye(4 * planted.SIZE, dtype=np.float32)
VARIABLES = {
    "carry": Directions("L1ATT", AXES[:, [planted.CARRY]]),
    "column-sum": Directions("L1ATT", AXES[:, [planted.TOTAL]]),
}
SUMS = [problem for depth in (1, 3) for problem in both_kinds(depth, 20, "test", width=planted.WIDTH)]


def opened(stock):
    return carrylens.open_model(stock, tokenizer=tiny.tokenizer(), prompting=PROMPTING)


def test_a_text_that_another_starts_with_is_resumed_as_if_it_were_alone(engine):
    long = tuple(range(3, 14))
    spots = [Spot(long, 10), Spot(long[:8], 7), Spot(long[:9], 6)]
    part, zeroed = Component("residual", 1), Component("head", 1, 2)
    held = Held.record(engine, spots, [part], [zeroed])
    assert len(held.runs) == 1 and len(held.runs[0].tokens) == 1
    vector = torch.randn(1, engine.anatomy.hidden_size, generator=torch.Generator().manual_seed(0))
    found = held.under(engine, spots, lambda _, at: [adding(engine, part, at, vector)], lambda logits, _: logits)
    for (text, position), logits in zip(spots, found, strict=True):

        def edit(site, layer, activation, position=position):
            if (site, layer) == ("residual", 1):
                activation[0, position] += vector[0]
            if (site, layer) == ("head", 1):
                activation[2, 6:] = 0

        torch.testing.assert_close(logits, slow.logits(engine.model, list(text), edit), atol=1e-4, rtol=0)


def test_some_logits_alone_are_those_of_the_whole_vocabulary(engine):
    tokens, cache = engine.split_prefix([tuple(range(3, 9))], 0)
    whole = engine.forward(tokens, cache).logits
    with only_logits_of(engine.model, [2, 7]):
        some = engine.forward(tokens, cache).logits
    torch.testing.assert_close(some[..., [2, 7]], whole[..., [2, 7]])
    assert some[..., 3] < whole.min()


def test_two_planted_variables_swap_alone_and_together_and_crossed_ones_do_not():
    model, digits = opened(planted.with_two_variables()), list(map(Digit, SUMS))
    rows = model.sums.swaps(digits, VARIABLES)
    assert rows.groupby("swapped")["right"].all().to_dict() == dict.fromkeys(["nothing", *VARIABLES, "both"], True)
    for row in rows[rows["swapped"] == "both"].to_dict("records"):
        carry, total = (Problem.parse(row[f"{name} from"]) for name in VARIABLES)
        predicted = str(total.digit(0, carry.carries_into(0)))
        assert predicted not in (carry.answer[0], total.answer[0], str(int(row["x"]) + int(row["y"]))[0])
    crossed = model.sums.swaps(digits, dict(zip(VARIABLES, reversed(VARIABLES.values()), strict=True)))
    assert crossed[crossed["swapped"].isin(list(VARIABLES))]["right"].mean() < 0.25


@pytest.mark.parametrize(("name", "heads"), [("carry", ["L1H2"]), ("column-sum", ["L1H0", "L1H3"])])
def test_the_heads_that_write_a_planted_variable_are_found(name, heads):
    model = opened(planted.with_two_variables())
    writers = model.writers(model.sums.interchanges(name, SUMS, 1, 0), VARIABLES[name])
    leaders = writers.nominate("head", len(heads))
    assert sorted(map(str, leaders)) == heads
    rows = writers.patch(leaders)
    assert rows["effect"].tolist() == pytest.approx(rows["whole"].tolist(), abs=0.01)
    assert writers.patch([Component("head", 1, 1)])["effect"].abs().max() < 1e-4


@pytest.mark.parametrize("sees_past_nines", [True, False])
def test_the_carry_is_read_as_far_ahead_as_it_was_planted(sees_past_nines):
    stock = planted.with_two_variables()
    if not sees_past_nines:
        stock.transformer.h[1].attn.c_attn.weight[planted.DECIDES] = 0
        stock.transformer.h[1].attn.c_attn.weight[planted.Y[1], 6 * planted.SIZE] = 100
    rows = opened(stock).sums.carry_levels(SUMS, VARIABLES["carry"])
    expected = (rows["kind"] == "CC") & (sees_past_nines | (rows["depth"] == 1))
    assert rows["carries"].equals(expected.rename("carries"))
    assert rows["level"].tolist() == pytest.approx(expected.astype(float).tolist(), abs=0.01)


def test_a_step_leads_a_line_only_for_a_decision():
    sums = np.add.outer(np.arange(10), np.arange(10)).flatten()
    assert lead_of_the_step((sums >= 10).astype(float), sums, 10).low > 0.1
    assert lead_of_the_step(sums.astype(float), sums, 10).high < 0


def true_values():
    values = [("carry", 0), ("carry", 1), *(("column-sum", digits) for digits in range(100))]
    return pd.DataFrame(
        {"variable": name, "first": first, "value": at, "axis": 0, "mean": float(sum(divmod(at, 10)))}
        for name, at in values
        for first in (True, False)
    )


@pytest.mark.parametrize(
    ("zeroed", "bias", "cause"),
    [([2], 0, "the carry"), ([0], 0, "the column's sum"), ([0, 2], 0, "only both"), ([], -2, "neither")],
)
def test_a_planted_fault_is_mended_by_its_own_variable(zeroed, bias, cause):
    stock = planted.with_two_variables()
    stock.transformer.h[1].mlp.c_proj.bias[planted.TOTAL] = bias
    carrying = [problem for problem in SUMS if problem.carries_into(0)]
    rows = opened(stock).sums.mends(carrying, VARIABLES, VARIABLES, true_values(), [Head(1, head) for head in zeroed])
    wrong = first_wrong(rows)
    assert len(wrong) == len(carrying) and set(wrong["column"]) == {1} and set(wrong["mended_by"]) == {cause}


@pytest.mark.parametrize("source", ["the same column", "another column", "one operand alone"])
def test_a_slip_of_one_column_and_a_lost_operand_are_told_by_intervention(source):
    stock = planted.circuit()
    attention = stock.transformer.h[1].attn
    attention.c_proj.weight[2 * planted.SIZE] = 0
    if source == "another column":
        attention.c_attn.weight[[planted.Y[0], planted.Y[1]], 7 * planted.SIZE] = torch.tensor([0.0, 30.0])
    if source == "one operand alone":
        attention.c_proj.weight[3 * planted.SIZE] = 0
    rows = opened(stock).sums.dependence([Digit(Problem(x, y)) for x, y in [(312345, 213412), (120033, 431201)]])
    assert set(taken_from(rows)["source"]) == {source}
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


def test_a_planted_copying_head_is_found_and_its_plan_mends_the_first_digit(tmp_path):
    model = opened(with_a_copying_head())
    rows = model.sums.copying_heads(planted.WIDTH, 2, 32, 0)
    assert rows[rows["chosen"]]["head"].tolist() == ["L1H1"]
    assert not opened(planted.with_two_variables()).sums.copying_heads(planted.WIDTH, 2, 32, 0)["chosen"].any()
    plain = [problem for problem in SUMS if not problem.carries_into(0)]
    shares = model.sums.starts(plain, [[], [Head(1, 1)]]).groupby("variant")[["right", "copies"]].mean()
    assert shares.to_numpy().tolist() == [[0, 1], [1, 0]]
    model.sums._calibrator(carrylens.Calibration()).zeroing([Head(1, 1)]).save(path := tmp_path / "uncopy.json")
    assert not carrylens.solve(model, plain[:4]).frame["first_digit"].any()
    assert carrylens.solve(model, plain[:4], plan=path).frame["first_digit"].all()


def test_a_model_that_does_not_copy_gets_no_plan():
    with pytest.raises(CarrylensError, match="may not fail by copying"):
        carrylens.calibrate(opened(tiny.digit_writer()), "uncopy", calibration=carrylens.Calibration(pairs=4))


def test_a_study_opens_with_the_algorithm_and_stores_subspaces_that_explain_uses(algorithm_study, cli):
    study = algorithm_study
    assert re.search(r"two separate variables.* \d+% \[\d+, \d+] of 48 test sums", study.answer)
    page = study.report.read_text()
    assert page.index('data-name="algorithm"') < page.index('data-name="worked-sum"')
    model = carrylens.open_model(study.manifest["model"]["name"])
    carry = carrylens.Subspace.load(study.folder / "variables" / "carry.safetensors")
    without, with_one = model.record([model.prompt("11+22"), model.prompt("17+29")], carry)[str(carry)]
    edit = carrylens.Edit.replace(carry, with_one, at="last")
    assert model.generate(model.prompt("44+23"), edits=edit, max_tokens=1) == "7"
    lost = carrylens.Edit.replace(carry, without, at=len(model.tokens(model.prompt("44+28"))) - 1)
    told = carrylens.explain("44+28", model, study=study.folder, edits=lost, heads="L0H0")
    assert (told.first_wrong_digit, told.mended_by, told.depends_on) == (1, "the carry", {"x": [1], "y": [1]})
    writers = study.tables["writers"].drop_duplicates(["variable", "site", "how"])
    for _, parts in writers[writers["how"] != "alone"].groupby(["variable", "site"])["parts"]:
        assert len(set(" ".join(parts).split())) == len(" ".join(parts).split())
    assert "another model" in cli("explain", "44+28", STORED / "tuning-1", "--study", study.folder, status=2)
    assert "--add wrong-digits" in cli("explain", "44+28", "--study", STORED / "run-2", status=2)


def test_a_grown_adder_s_page_shows_each_variable_forming(whole_tuning):
    shares = whole_tuning.tables["variable_history"].groupby(["variable", "step"])["right"].mean()
    for name in VARIABLES:
        assert shares[name].iloc[0] + 0.3 < shares[name].iloc[-1]
    assert "variables-forming" in whole_tuning.charts


def test_tokens_of_three_digits_swap_and_a_lack_of_idle_pairs_is_no_error():
    sums = both_kinds(1, 4, "test", group=3)
    prompter = SimpleNamespace(digit_tokens=range(1000), text=str, decode=str, prompting=PROMPTING)
    assert not interchange_task("column-sum", sums, prompter, 1, 0, idle=True).pairs
    pairs = interchange_task("carry", sums, prompter, 1, 0).pairs
    assert [pair.targets.ids[0] for pair in pairs] == [each.digit(0, not each.carries_into(0)) for each in sums]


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
