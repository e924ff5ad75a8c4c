from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from carrylens import CarrylensError, Training
from carrylens.addition.arithmetic.sampling import split_of
from carrylens.addition.training.mixture import mixed_problem, step_problems


@given(st.integers(1, 15), st.integers(1, 65), st.integers(0, 10**9))
def test_no_column_of_any_problem_is_deeper_than_the_training_depth(depth, spare, number):
    problem = mixed_problem(Training(max_depth=depth, max_digits=depth + spare).recipe("laptop"), number)
    nines = "".join("9" if int(x) + int(y) == 9 else "." for x, y in zip(str(problem.x), str(problem.y), strict=True))
    assert "9" * depth not in nines
    assert len(nines) <= depth + spare
    assert split_of(problem) == "tune"


def test_the_mixture_is_40_30_30_over_every_depth_and_width():
    recipe = Training(max_depth=3).recipe("laptop")
    problems = [mixed_problem(recipe, number) for number in range(3000)]
    places = [{problem.kind[:2] for problem in problems[turn::10]} for turn in range(10)]
    assert (places.count({"CC"}), places.count({"OC"})) == (3, 3)
    depths = Counter(problem.kind for problem in problems[1::10])
    assert depths.keys() == {"CC1", "CC2", "CC3"}
    assert min(depths.values()) > 70
    assert {problem.width for problem in problems[::10]} == set(range(1, 9))
    assert any(len(problem.answer) > problem.width for problem in problems[::10])


def test_steps_are_seeded_and_epochs_repeat_the_problems_in_a_new_order():
    recipe = replace(Training(batch=4).recipe("paper"), epochs=2)
    first, second = (
        [p for step in steps for p in step_problems(recipe, 10, step)] for steps in (range(5), range(5, 10))
    )
    assert first != second
    assert Counter(first) == Counter(second)
    assert step_problems(recipe, 10, 0) == first[:4] != step_problems(replace(recipe, seed=1), 10, 0)


def test_the_paper_preset_is_table_5():
    recipe = Training(max_depth=10).recipe("paper")
    assert (recipe.tokens, recipe.epochs, recipe.learning_rate, recipe.seed) == (61_000_000, 15, 5e-5, 42)
    assert (recipe.bf16, recipe.adam_beta2, recipe.optimizer, recipe.max_digits) == (True, 0.999, "adamw_torch", 80)


@pytest.mark.parametrize("wrong", [{"max_depth": 0}, {"max_digits": 4}, {"steps": 0}, {"learning_rate": float("nan")}])
def test_settings_that_cannot_train_are_refused(wrong):
    with pytest.raises(CarrylensError):
        Training(**wrong)


def test_one_digit_sums_hold_zeros_and_no_longer_number_starts_with_one():
    recipe = Training().recipe("laptop")
    problems = [mixed_problem(recipe, number) for number in range(3000)]
    with_a_zero = {problem for problem in problems if 0 in (problem.x, problem.y)}
    assert len(with_a_zero) >= 4
    assert {problem.width for problem in with_a_zero} == {1}
    assert all(problem.x for problem in (mixed_problem(replace(recipe, zeros=False), n) for n in range(3000)))
