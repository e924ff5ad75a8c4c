"""The roles, the pointer, the carry and the ladder, on adders whose weights are set by hand."""

import json
from functools import cache
from pathlib import Path

import planted
import pytest
import slow
import tiny
import torch

import carrylens
from carrylens import CarrylensError, Edit, Problem
from carrylens.addition.algorithm import rungs
from carrylens.addition.algorithm.ladder import Ladder, cause_of
from carrylens.addition.algorithm.roles import Roles
from carrylens.addition.algorithm.steps import Steps
from carrylens.addition.arithmetic.sampling import uniform_problems
from carrylens.addition.opening import SumOpening
from carrylens.addition.source import Sums

pytestmark = pytest.mark.xdist_group("algorithm")
PROMPTING = carrylens.Prompting(template="{x}+{y}=")
SMALL = {"role_sums": 24, "detail_sums": 12, "top_rung_sums": 0, "copying_sums": 16}


@pytest.fixture(scope="module")
def studied(tmp_path_factory):
    @cache
    def study(fault):
        sizes = SMALL | ({"detail_sums": 0} if fault else {}) | ({"top_rung_sums": 12} if fault == "pointer" else {})
        presets = Sums.PRESETS | {name: ("", size, size, size) for name, size in sizes.items()}
        scope = carrylens.Scope(
            depths=(1,), pairs=2, lengths=(6,), sums=16, add=("copying",) * (fault == "copying"), force=True,
            skip=("states", "repairs"),
        )  # fmt: skip
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Sums, "PRESETS", presets)
            patch.setattr(Sums, "problems", with_six_columns(Sums.problems))
            out = tmp_path_factory.mktemp("runs") / "run"
            return carrylens.run_study(opened(fault), out=out, scope=scope, quiet=True)

    return study


def with_six_columns(problems):
    """The planted adders read one width, so that is where their skill must be tested."""
    return lambda study, depth, count, split="test", width=None: problems(study, depth, count, split, planted.WIDTH)


def opened(fault=""):
    return carrylens.open_model(planted.adder(fault), tokenizer=tiny.tokenizer(), prompting=PROMPTING)


def said(study, start):
    return next(sentence for sentence in study.findings if sentence.startswith(start))


def test_the_planted_roles_are_found_at_every_digit_and_open_the_page(studied):
    study = studied("")
    assert study.to_json()["roles"] == {"column": ["L0H0", "L0H1"], "carry": ["L0H2"], "copy": []}
    swaps = study.tables["role_tests"].query("swapped == 'its parts'")
    assert swaps["right"].all() and set(swaps["role"]) == {"column", "carry", "both", "x", "y"}
    assert set(swaps["digit"]) == {1, 2, 3, 4, 5} and swaps["held_out"].any()
    assert study.tables["role_tests"].query("swapped != 'its parts'")["right"].mean() < 0.1
    assert "The search found 2 heads for the column, and head L0H2 for the carry" in study.answer
    assert "are fetched by different heads" in said(study, "The two digits")


def test_the_layers_that_add_and_that_decide_the_carry_are_found(studied):
    assert said(studied(""), "The digits stop").startswith("The digits stop being separable in layer 1,")
    ramp = said(studied(""), "The next column's sum")
    assert "step in layer 1, at a sum of 10," in ramp and "In layer 0, a ramp explains 100%" in ramp


def test_a_pointer_that_counts_positions_is_told_from_one_that_follows_content(studied):
    study = studied("")
    written = study.tables["pointer_swaps"].groupby("condition")["right"].mean()
    assert written["the same sum's queries"] == written["another sum's queries"] == 1 > 0 == written["untouched"]
    assert said(study, "The pointer goes").startswith("The pointer goes by position. ")


def test_a_model_that_looks_one_column_ahead_is_not_said_to_look_further(studied):
    assert "does not clearly look further ahead: 50%" in said(studied(""), "Behind a column of 9")


@pytest.mark.parametrize("fault", ["pointer", "carry", "copying"])
def test_each_planted_fault_gets_its_own_cause_and_no_other(studied, fault):
    rows = studied(fault).tables["ladder"]
    # Behind a column of 9, every one of these models lacks the carry too.
    wrong = rows.query("condition == 'nothing' and not right and next_sum != 9")
    assert len(wrong) > 3 and set(wrong["cause"]) == {fault}
    rungs = {rung["given"]: rung for rung in studied(fault).to_json()["ladder"]["6"]}
    assert rungs["pointer + carry + uncopy"]["whole"] == 1 > rungs["nothing"]["whole"]
    assert rungs["wrong pointer + carry + uncopy"]["digits"] < 0.3


@pytest.mark.parametrize("fault", ["pointer", "shares"])
def test_a_head_that_weighs_a_column_s_digits_unequally_keeps_its_shares_when_pointed(fault):
    with SumOpening(opened(fault)).open() as (model, engine):
        roles = Roles(model, 6, 16, 0, {"column": ["L0H0", "L0H1"], "carry": ["L0H2"]})
        ladder = rungs.lower(roles, 6, 16)
        rows = Steps.of(engine, uniform_problems(6, 16, "test", overflow=False)).climb(ladder)
    right = rows.groupby("condition")["right"].mean()
    assert ladder.keeps_shares == (fault == "shares")
    assert right["pointer + carry"] == 1 > right["carry"] and right["wrong pointer + carry + uncopy"] < 0.3


def test_a_head_is_called_copying_only_if_the_digit_follows_x_through_it(studied):
    study = studied("copying")
    assert study.to_json()["roles"]["copy"] == study.to_json()["copying_heads"] == ["L2H1"]
    assert "copying x's first digit for L2H1." in said(study, "Given their outputs")
    with SumOpening(opened("copying")).open() as (_, engine):
        sums, twins = ([Problem(x, 212121)] for x in (312345, 712345))
        given = Steps.of(engine, twins, digits=1)
        conditions = {head: [Edit.replace(head, given.record(head), at="last")] for head in ("L0H0", "L2H1")}
        assert list(Steps.of(engine, sums, digits=1).measure(conditions, [7])["right"]) == [False, True]


def test_the_top_rung_is_a_plan_that_solves_and_explains(studied, tmp_path, cli):
    path = studied("pointer").folder / "plans" / "ladder.json"
    plan, model = carrylens.Plan.load(path), opened("pointer")
    assert plan.to_text() == path.read_text() and plan.to_json()["format"] == 4
    sums = uniform_problems(6, 12, "test", overflow=False)
    assert carrylens.solve(model, sums, plan=path).frame["correct"].all()
    assert carrylens.solve(model, sums).frame["correct"].mean() < 0.5
    told = carrylens.explain("121213+212156", model, plan=path)
    assert (told.cause, told.first_wrong_digit, told.repaired) == ("pointer", 6, "333369")
    assert list(told.frame["cause"]) == [""] * 5 + ["pointer"]
    stored = json.loads(path.read_text())
    stored["ladder"]["pointers"] = {"L0H0": "elsewhere"}
    (tmp_path / "damaged.json").write_text(json.dumps(stored))
    with pytest.raises(CarrylensError, match="cannot be pointed"):
        carrylens.Plan.load(tmp_path / "damaged.json")


def test_calibrating_a_ladder_resumes_and_a_model_that_cannot_add_has_none(adder, tmp_path, cli, monkeypatch):
    flags = ["--repair", "ladder", "--pairs", 12, "--template", tiny.ADDER_TEMPLATE, "--out", tmp_path / "plan.json"]
    with monkeypatch.context() as stopped:
        stopped.setattr("carrylens.addition.algorithm.rungs.top", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        cli("calibrate", adder, *flags, status=130)
    monkeypatch.setattr(Roles, "find", None)
    monkeypatch.setattr("carrylens.addition.algorithm.rungs._TOP", carrylens.addition.algorithm.steps.Zeroing(0.1, 2))
    assert cli("calibrate", adder, *flags, "--json")["ladder"]["zeroed"].keys() >= {"first token", "end"}
    with pytest.raises(CarrylensError, match="no ladder"):
        carrylens.calibrate(tiny.digit_writer(), "ladder", tokenizer=tiny.tokenizer())


def test_roles_that_share_a_head_are_found_as_subspaces():
    with SumOpening(Path(__file__).parents[1] / "adders" / "eight-digits").open() as (model, _):
        roles = Roles(model, 6, 32, 0)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(carrylens.Interchanges, "choose", lambda *_: ["L0H0"])
            (subspace,) = found = roles.find("carry")
        stored = roles.with_rows(roles.as_rows("carry", found)).parts["carry"]
        assert subspace.rank == 4 and roles.swaps("carry", "test", stored).test(stored)["right"].mean() > 0.8


def test_steps_of_several_lengths_share_a_pass_and_equal_plain_hooks(engine):
    problems = uniform_problems(4, 3, "test")
    size = Steps.of(engine, problems).record("L1H2").shape[1]
    means = {"L1H2": tuple(torch.randn(2, size, generator=torch.Generator().manual_seed(0)).tolist())}
    ladder = Ladder({"L1H0": "x", "L2H1": "next column"}, means, ["L2H3"])
    rows = Steps.of(engine, problems).measure({"": ladder.edits("pointer", "carry", "uncopy")})
    for row in rows.itertuples():
        problem = Problem(int(row.x), int(row.y))
        prompt = engine.prompter.before_digit(problem, row.digit - 1)
        looked_at = {(1, 0): prompt.layout.column(row.column)[:1], (2, 1): prompt.layout.column(row.column + 1)}

        def edit(site, layer, activation, row=row, looked_at=looked_at):
            for (own, head), keys in looked_at.items():
                if (site, layer) == ("pattern", own) and keys:
                    activation[head, -1] = torch.zeros(activation.shape[2]).index_fill(
                        0, torch.tensor(keys), 1 / len(keys)
                    )
            if (site, layer) == ("head", 1):
                activation[2, -1] = torch.tensor(means["L1H2"][row.carry])
            if (site, layer, row.digit) == ("head", 2, 1):
                activation[3, -1] = 0

        expected = slow.logits(engine.model, list(prompt.tokens), edit).softmax(0)
        assert row.probability == pytest.approx(float(expected[engine.prompter.digit_tokens[row.target]]), abs=1e-4)


@pytest.mark.parametrize(
    ("mending", "cause"),
    [
        ({"nothing", "carry"}, ""),
        ({"carry", "pointer + carry"}, "carry"),
        ({"pointer", "carry"}, "pointer or carry"),
        ({"pointer + uncopy", "pointer + carry + uncopy"}, "pointer and copying"),
        ({"wrong pointer + carry + uncopy"}, "unexplained"),
    ],
)
def test_a_cause_is_the_least_that_mends_a_digit(mending, cause):
    assert cause_of(mending) == cause


def test_ablate_attention_and_circuit_follow_a_later_digit():
    model = opened()
    rows = carrylens.ablate(model, "L0H2", digit=3, width=6, count=8).frame
    right = rows.groupby(["method", "kind"])[["first_digit", "whole_answer"]].mean()
    assert list(right["first_digit"]["zero"]) == [0, 1] and list(right["first_digit"]["baseline"]) == [1, 1]
    assert right["whole_answer"]["baseline"].min() > 0.7 and set(rows["depth"]) == {1}
    slipping = opened("pointer")
    shares = [carrylens.attention(slipping, "L0H1", digit=digit, count=4).summary["value"][0] for digit in (5, 6)]
    assert shares[0] > 0.5 > shares[1]
    found = carrylens.circuit(model, level="nodes", digit=3, width=6, count=8, steps=0, quiet=True).parts
    assert "L0H2" in set(found[found["in_circuit"]]["node"]) and "L0H0" not in set(found[found["in_circuit"]]["node"])
    with pytest.raises(CarrylensError, match="no digit 7"):
        carrylens.attention(model, "L0H1", digit=7)
