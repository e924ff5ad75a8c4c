from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from carrylens import CarrylensError, Problem
from carrylens.addition.arithmetic import sampling
from carrylens.addition.arithmetic.mistakes import cannot_become, find_mistake, is_finished, read_output, shuffled_kinds
from carrylens.addition.arithmetic.problem import Pair

# Few distinct digits make long chains common.
operands = st.one_of(st.integers(0, 10**40), st.text("0459", min_size=1, max_size=12).map(int))


@given(operands, operands, st.sampled_from("+-"))
def test_columns_agree_with_python_integers(x, y, op):
    x, y = (x, y) if op == "+" else (max(x, y), min(x, y))
    problem = Problem(x, y, op)
    digits = [problem.digit(column, problem.carries_into(column)) for column in problem.answer_columns]
    assert "".join(map(str, digits)) == str(x + y if op == "+" else x - y)
    for column in range(-1, problem.width):
        unit = 10 ** (problem.width - 1 - column)
        assert problem.carries_into(column) == (x % unit + y % unit >= unit if op == "+" else x % unit < y % unit)


@pytest.mark.parametrize(
    ("text", "kind"),
    sorted(
        {"44+28": "CC1", "356+247": "CC2", "35556+24447": "CC4", "345+252": "OC2", "46612+33385": "OC4"}.items()
        | {
            "633331+266667": "OC5",
            "45+54": "none",
            "3+4": "none",
            "995+7": "CC2",
            "532-138": "CC2",
            "12-34": "none",
        }.items()
    ),
    ids=repr,
)
def test_kinds(text, kind):
    assert Problem.parse(text).kind == kind


def test_share_of_three_digit_sums_with_a_deep_carry():
    kinds = {(1, 1): (28, 45), (4, 5): (8, 10), (9, 9): (45, 45)}
    deep = 0
    for columns in product(kinds, repeat=3):
        x, y = (int("".join(str(column[side]) for column in columns)) for side in (0, 1))
        deep += (Problem(x, y).deepest_chain >= 2) * kinds[columns[0]][0] * kinds[columns[1]][1] * kinds[columns[2]][1]
    assert deep / 900**2 == pytest.approx(0.0894, abs=5e-5)


@given(st.integers(1, 15), st.integers(0, 99), st.sampled_from("+-"))
def test_sampled_pairs_differ_only_in_the_deciding_column(depth, seed, op):
    pairs = sampling.carry_pairs(depth, 4, "find", seed, op=op)
    assert [pair.side for pair in pairs] == ["x", "y", "x", "y"]
    for pair in pairs:
        assert (pair.base.kind, pair.source.kind, pair.column) == (f"OC{depth}", f"CC{depth}", depth)
        assert {len(str(n)) for n in (pair.base.x, pair.base.y, pair.base.answer, pair.source.answer)} == {2 * depth}
        assert pair.target - int(pair.base.answer[0]) == (1 if op == "+" else -1)


def test_a_control_pair_keeps_its_carry():
    for pair in sampling.carry_pairs(2, 10, "test", control=True):
        assert pair.base.kind == pair.source.kind == "OC2"
        assert pair.target == int(pair.base.answer[0]) + 1


def test_splits_are_disjoint_across_seeds_and_samplers():
    def drawn(split, seed):
        pairs = sampling.carry_pairs(1, 100, split, seed) + sampling.fetch_pairs("x", 50, split, seed, width=2)
        problems = sampling.both_kinds(1, 200, split, seed) + sampling.uniform_problems(2, 500, split, seed)
        problems += sampling.close_calls(2, 2, 100, split, seed)
        return {frozenset((p.x, p.y)) for p in problems + [p for pair in pairs for p in (pair.base, pair.source)]}

    find, tune, test = (drawn(split, seed) for seed, split in enumerate(sampling.SPLITS))
    assert not (find & tune or find & test or tune & test)


def test_samples_are_seeded_distinct_and_extend():
    many = sampling.uniform_problems(20, 50, "test", seed=3)
    assert (
        many[:10] == sampling.uniform_problems(20, 10, "test", seed=3) != sampling.uniform_problems(20, 10, "test", 4)
    )
    assert len(set(many)) == 50


def test_balanced_problems_give_no_hint_in_the_first_digit():
    problems = sampling.balanced_problems(60, "test")
    assert [p.answer[0] for p in problems if p.kind == "CC1"] == [p.answer[0] for p in problems if p.kind == "OC1"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sampling.chain_problems(1, True, 1260, "test"), "only about"),
        (lambda: sampling.carry_pairs(16, 1, "find"), "Depth 16"),
        (lambda: sampling.carry_pairs(3, 1, "find", width=3), "Width 3"),
        (lambda: Pair(Problem(44, 23), Problem(45, 28)), "one digit"),
        (lambda: Pair(Problem(44, 21), Problem(44, 23)), "same digit"),
        (lambda: Problem(-1, 2), "whole numbers"),
        (lambda: Problem(1.0, 2), "whole numbers"),
        (lambda: Problem.parse("1.5+2"), "Cannot read"),
    ],
)
def test_impossible_requests_are_refused(call, message):
    with pytest.raises(CarrylensError, match=message):
        call()


@pytest.mark.parametrize(
    ("text", "output", "finished"),
    [
        ("603", "603", False),
        ("603.", "603", False),
        ("603.\n", "603", True),
        ("603.5 ", "603.5", True),
        ("6030\n", "6030", True),
        ("1,05", "1", False),
        ("1,053\n", "1053", True),
        ("1,0534", "1", True),
        ("603, and", "603", True),
        ("-38\n", "-38", True),
        ("The", "", True),
    ],
)
def test_the_number_that_a_model_wrote(text, output, finished):
    assert (read_output(text), is_finished(text)) == (output, finished)


@given(st.integers(0, 10**9), st.sampled_from(["{}", "{:,}", "{}.", "{},12"]))
def test_a_right_answer_is_never_given_up_on(number, form):
    text = form.format(number)
    assert not any(cannot_become(text[:end], str(number)) for end in range(len(text) + 1))


@pytest.mark.parametrize(
    ("problem", "output", "kind", "index"),
    [
        ("356+247", "593", "missing carry", 0),
        ("633331+266667", "900000", "extra carry", 0),
        ("455+548", "993", "missing carry", 0),
        ("455+542", "1007", "extra carry", 0),
        ("123+456", "1579", "extra carry", 0),
        ("523-498", "125", "missing carry", 0),
        ("950+150", "1000", "missing carry", 1),
        ("12+34", "49", "unexplained", 1),
        ("1203142+3121514", "4334556", "extra carry", 2),
        ("1203142+3121514", "4318282", "misalignment", 2),
        ("12+34", "460", "wrong length", 2),
        ("12+34", "4", "wrong length", 1),
        ("12+34", "", "no number", 0),
        ("532-138", "494", "missing carry", 0),
        ("138-532", "-494", "missing carry", 1),
    ],
)
def test_kinds_of_mistake(problem, output, kind, index):
    mistake = find_mistake(Problem.parse(problem), output)
    assert (mistake.kind, mistake.index) == (kind, index)


def test_shuffling_destroys_a_real_misalignment():
    problems = sampling.uniform_problems(12, 400, "test")
    outputs = [problem.answer[:4] + problem.answer[5:8] for problem in problems]
    found = [find_mistake(problem, output).kind for problem, output in zip(problems, outputs, strict=True)]
    assert found.count("misalignment") > 300 > 20 > shuffled_kinds(problems, outputs).count("misalignment") > 0


def test_a_dropped_overflow_digit_is_a_missing_carry():
    overflowing = [problem for problem in sampling.uniform_problems(10, 200, "test") if len(problem.answer) == 11]
    assert {find_mistake(problem, problem.answer[1:]).kind for problem in overflowing} == {"missing carry"}
