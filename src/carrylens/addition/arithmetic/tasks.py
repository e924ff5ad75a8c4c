"""Sums as tasks: pairs that trace the carry, and the hypothesis that a digit is its column's sum plus a carry."""

import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, Literal

import pandas as pd

from carrylens.addition.arithmetic.notation import Op
from carrylens.addition.arithmetic.problem import Pair, Problem, State, column_state
from carrylens.addition.arithmetic.prompts import Prompt, Prompter
from carrylens.addition.arithmetic.sampling import digit_grid, draw_chain, join_columns
from carrylens.errors import CarrylensError
from carrylens.tasks.hypothesis import Hypothesis, Values
from carrylens.tasks.task import Answers, Task, TextPair


def carry_task(pairs: Sequence[Pair], prompter: Prompter) -> Task:
    """Return pairs of sums as a task, with their places. The answers are the traced digit's token.

    The base's own digits before that digit follow both prompts.
    """
    texts = []
    for pair in pairs:
        # It raises unless the two prompts have their digits at the same positions.
        prompt, _ = prompter.pair(pair)
        answer = prompter.answer_tokens(pair.base)
        at = prompter.answer_places(pair.base)[pair.digit] if pair.digit else 0
        target = prompter.digit_tokens[pair.target] if pair.control else prompter.answer_tokens(pair.source)[at]
        if target == answer[at]:
            raise CarrylensError(
                f"The answers of {pair.base} and {pair.source} start with the same token, so a patch could show "
                "nothing. Use operands that fill whole tokens."
            )
        written = prompter.decode(answer[:at])
        base = prompter.text(pair.base) + written
        source = prompter.text(pair.source, like=pair.base) + written
        targets, foils = (_as_answer(prompter, token) for token in (target, answer[at]))
        texts.append(TextPair(base, source, targets, foils, places=_places(prompt, at)))
    return Task(texts, pd.DataFrame(map(_described, pairs)), complete=prompter.prompting.chat)


def problem_task(problems: Sequence[Problem], prompter: Prompter, digit: int = 0) -> Task:
    """Return sums as the sources of a task, with one `digit` of the answer, counted from 0, as the target.

    The right digits before it follow each sum. Each base is the same sum with another last digit, and has no answer.
    """
    texts = []
    for problem in problems:
        twin = replace(problem, y=problem.y + (1 if problem.y % 10 < 9 else -1))
        before = prompter.tokens_before(problem, digit)
        target = _as_answer(prompter, prompter.answer_tokens(problem)[len(before)])
        base, source = (prompter.text(each, problem) + prompter.decode(before) for each in (twin, problem))
        texts.append(TextPair(base, source, target, Answers(), places=_places(prompter.prompt(problem), len(before))))
    return Task(texts, pd.DataFrame(each.described for each in problems), "probability", prompter.prompting.chat)


def grid_task(prompter: Prompter, digit: int, column: int, width: int) -> Task:
    """Return that task for every two digits in one column, which are its `x_digit` and `y_digit`."""
    grid = digit_grid(prompter.group, column, width)
    task = problem_task(list(grid.values()), prompter, digit)
    return replace(task, columns=pd.DataFrame(list(grid), columns=["x_digit", "y_digit"]))


def _as_answer(prompter: Prompter, token: int) -> Answers:
    return Answers((prompter.decode([token]),), (token,))


def _places(prompt: Prompt, written: int) -> tuple[tuple[str, tuple[int, ...]], ...]:
    """Return a prompt's places, counted from the end of a text that has so many tokens after it."""
    end = len(prompt.tokens) + written
    return tuple((name, tuple(at - end for at in own)) for name, own in prompt.places.items())


VariableName = Literal["carry", "borrow", "column-sum"]
COLUMN_SUM = "column-sum"


def carry_name(op: Op) -> str:
    return "carry" if op == "+" else "borrow"


def digit_inputs(problem: Problem, digit: int) -> Values:
    """Return the inputs of `digit_hypothesis` for one digit of a problem's answer, counted from 1.

    `passed_on` says whether the digits before it hold a carry from its column.
    """
    (x, y), (next_x, next_y), *further = problem.columns[digit - 1 :]
    earlier = {"digit": digit, "earlier": problem.columns[: digit - 1], "passed_on": problem.carries_into(digit - 2)}
    return earlier | {"x": x, "y": y, "next_x": next_x, "next_y": next_y, "further": further}


def problem_of(values: Values, op: Op, group: int) -> Problem:
    """Return the problem that one sample of `digit_hypothesis` stands for."""
    own, following = (values["x"], values["y"]), (values["next_x"], values["next_y"])
    return join_columns([*values["earlier"], own, following, *values["further"]], op, group)


def digit_hypothesis(
    prompter: Prompter, op: Op, width: int, digits: Sequence[int], depths: Sequence[int]
) -> Hypothesis:
    """Return the hypothesis of one of these digits of an answer, counted from 1, after the right ones before it.

    Its carry is decided so many columns further on as one of the `depths` says. No answer overflows, and nothing is
    predicted for a swap that would make an earlier digit wrong, since a model may read that digit.
    """
    group = prompter.group
    base = 10**group
    sign = 1 if op == "+" else -1

    def sample(rng: random.Random) -> Values:
        digit = rng.choice(digits)
        state = rng.choice([State.KILLS, State.GENERATES])
        first, *following = draw_chain(rng, rng.choice(depths), width - digit + 1, state, op, group)
        between = [(rng.randrange(base), rng.randrange(base)) for _ in range(digit - 1)]
        return digit_inputs(join_columns([first, *between, *following], op, group), digit)

    def text(digit: int, earlier: Any, x: int, y: int, next_x: int, next_y: int, further: Any) -> str:
        problem = join_columns([*earlier, (x, y), (next_x, next_y), *further], op, group)
        return prompter.text(problem) + prompter.decode(prompter.tokens_before(problem, digit - 1))

    def carry(next_x: int, next_y: int, further: Any) -> int:
        states = (column_state(x, y, op, base) for x, y in [(next_x, next_y), *further])
        return int(next((state for state in states if state is not State.PASSES), None) is State.GENERATES)

    @cache
    def answer(digit: int, passed_on: bool, total: int) -> Answers | None:
        if digit > 1:
            is_consistent = passed_on != (0 <= total < base)
            return _as_answer(prompter, prompter.later_tokens[total % base]) if is_consistent else None
        # Any other total would change the answer's length.
        return _as_answer(prompter, prompter.digit_tokens[total]) if base // 10 <= total < base else None

    answers: dict[Op, Callable[..., Answers | None]] = {
        "+": lambda digit, passed_on, column_sum, carry: answer(digit, passed_on, column_sum + carry),
        "-": lambda digit, passed_on, column_sum, borrow: answer(digit, passed_on, column_sum - borrow),
    }
    variables: dict[str, Callable[..., int]] = {carry_name(op): carry, COLUMN_SUM: lambda x, y: x + sign * y}
    return Hypothesis(sample=sample, text=text, variables=variables, answer=answers[op], same=["digit"])


def _described(pair: Pair) -> dict[str, str | int]:
    return {
        "base": str(pair.base),
        "source": str(pair.source),
        "op": pair.base.op,
        "depth": pair.column - pair.digit,
        "side": pair.side,
    }
