"""Robustness and controls, on the tiny adder."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import tiny

import carrylens
from carrylens import Plan, Problem, Prompting, Scope
from carrylens.addition.arithmetic.sampling import uniform_problems
from carrylens.addition.experiments.again import gain_over_seeds
from carrylens.addition.experiments.repair_controls import add_by_columns
from carrylens.addition.experiments.states import after_shuffling
from carrylens.prompting import PAPER_PREFIXES, other_question
from carrylens.study.intervals import Estimate
from carrylens.study.record import Record

pytestmark = pytest.mark.xdist_group("evidence")
SCOPE = Scope(
    depths=(1, 2),
    pairs=16,
    problems=6,
    lengths=(2,),
    sums=8,
    skip=("circuit", "algorithm"),
    add=("robustness",),
)
PROMPTING = Prompting(template=tiny.ADDER_TEMPLATE)


@pytest.fixture(scope="module")
def study(adder, tmp_path_factory):
    return carrylens.run_study(
        adder, prompting=PROMPTING, out=tmp_path_factory.mktemp("runs") / "evidence", scope=SCOPE
    )


def test_no_ablation_or_plan_has_a_head_that_is_not_reliable(study):
    reliable = {head for heads in study.top_heads.values() for head in heads}
    ablated = study.tables["ablation"].query("method == 'zero'")["heads"].str.split().explode()
    plans = [Plan.load(study.folder / "plans" / f"{name}.json") for name in ("paper", "redirect")]
    planned = {str(head) for plan in plans for heads in plan.carry_heads.values() for head in heads}
    assert set() < set(ablated) <= reliable >= planned > set()


def test_the_matched_control_takes_the_head_that_looks_most_alike(study):
    rows = study.tables["ablation"].query("depth == 1").drop_duplicates(["method", "draw"]).set_index("method")
    own, matched = rows.loc["zero"], rows.loc["matched"]
    assert set(own["heads"].split()).isdisjoint(matched["heads"].split())
    gaps = (rows.loc["random", "attention"] - own["attention"]).abs()
    assert abs(matched["attention"] - own["attention"]) <= gaps.min() + 1e-6 < gaps.max()


def test_the_last_token_s_patches_start_at_nothing_and_end_at_the_whole_change(study):
    steps = study.tables["steps"].groupby("layer")[["effect", "whole"]].mean()
    assert steps["effect"].iloc[0] == pytest.approx(0, abs=1e-6)
    assert steps["effect"].iloc[-1] == steps["whole"].iloc[-1] > 0.5


def test_each_variant_has_problems_or_a_prompt_of_its_own(study):
    rows = study.tables["varied_behaviour"]
    problems = {variant: set(zip(part["x"], part["y"], strict=True)) for variant, part in rows.groupby("variant")}
    assert problems["seed B"] != problems["seed A"] == problems["a word problem"]
    right = rows.groupby("variant")["first_digit"].mean()
    assert right["seed A"] > 0.8 > right["a word problem"]
    leaders = next(each for each in study._said.figures if each.name == "robustness").table
    leaders = leaders.set_index("variant")["leading head"]
    head = study.top_heads[1][0]
    again = leaders.str.startswith(f"{head},")
    assert leaders["a word problem"] == "cannot carry"
    assert f"{head} leads again in {again.sum()} of 4 other seeds, and under 0 of 3" in " ".join(study.findings)
    assert "or a word problem (" in next(each for each in study.findings if "of ignoring the carry" in each)
    assert set(study.tables["varied_plans"]["variant"]) >= set(leaders.index[again]) > set()


@pytest.mark.parametrize("seed", range(5))
def test_a_probe_that_learns_from_shuffled_labels_is_at_chance_on_clustered_states(seed):
    rng, labels = np.random.default_rng(seed), np.arange(400) % 2
    seen, unseen = 10 * labels[:, None] + rng.normal(size=(2, 400, 30))
    assert 0.42 < np.mean(after_shuffling(seen, labels, unseen, 1e4, rng) == labels) < 0.58
    unshuffled = SimpleNamespace(permutation=lambda given: given)
    assert after_shuffling(seen, labels, unseen, 1e4, unshuffled).tolist() == labels.tolist()


def test_a_repair_s_interval_holds_the_spread_between_seeds_that_each_chose_their_heads():
    def gain(*right):
        rows = pd.DataFrame(
            {"variant": f"seed {seed}", "repair": repair, "correct": repair != "none" and problem < count}
            for seed, count in enumerate(right)
            for repair in ("none", "redirect")[: 1 + (count is not None)]
            for problem in range(200)
        )
        return gain_over_seeds(Record(None, {"varied_behaviour": rows, "varied_answers": rows}), "redirect")

    assert gain(40, 20, 30, None) == pytest.approx(Estimate.change([0.2, 0.1, 0.15, 0]))
    assert gain(30, 30, 30, 30)[:3] == pytest.approx((0.15, 0.125, 0.175), abs=0.002)


@pytest.mark.parametrize(
    "template",
    [
        "{x} * {y} = ",
        "{x} + {y} + 10 = ",
        "2*({x}+{y})=",
        "What is {x} times {y}? ",
        "Subtract {y} from {x}: ",
        "{x}/{y}=",
        "{x} \N{MINUS SIGN} {y} = ",
        "{x}\N{EN DASH}{y}=",
        "{x} : {y} = ",
        "{x}\n* {y}\n= ",
        "${x}$ \\times ${y}$ = ",
    ],
)
def test_a_template_that_asks_another_question_is_refused(template, adder):
    with pytest.raises(carrylens.CarrylensError, match="would count as a mistake"):
        carrylens.solve(adder, ["44+28"], prompting=Prompting(template=template))


def test_the_column_loop_is_as_good_as_the_answers_that_it_is_given():
    said, problems = {(x, y): x + y for x in range(10) for y in range(10)}, uniform_problems(20, 50, "test")
    assert all(add_by_columns(problem, said) == problem.answer for problem in problems)
    wrong = [add_by_columns(problem, said | {(7, 8): 14}) != problem.answer for problem in problems]
    assert wrong == [(7, 8) in problem.columns for problem in problems] != [False] * 50
    assert add_by_columns(problems[0], {}) is None
    assert add_by_columns(Problem(95, 15), said | {(0, 1): 3}) == "130"


def test_templates_that_ask_for_the_sum_are_not():
    usual = [
        "Problem 1 - {x} + {y} = ",
        "1+2=3\n{x}+{y}=",
        "Problem 3: {x} plus {y} is ",
        "**{x}** + **{y}** = ",
        "x = {x}, y = {y}, x + y = ",
    ]
    assert not any(map(other_question, [*usual, *(f"{prefix} {{x}} {{op}} {{y}} = " for prefix in PAPER_PREFIXES)]))


@pytest.mark.parametrize("repair", ["paper", "redirect"])
def test_no_plan_and_no_explanation_is_made_from_heads_that_may_be_noise(repair, random_model, tmp_path):
    with pytest.raises(carrylens.CarrylensError, match="none does so reliably"):
        carrylens.calibrate(random_model, repair, out=tmp_path / "plan.json")
    assert not (tmp_path / "plan.json").exists()
    assert carrylens.explain("44+28", random_model).heads == []
