"""Sums as tasks: pairs that trace the carry, and pairs that swap one of a digit's variables."""

import random
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import pandas as pd

from carrylens.addition.arithmetic.problem import Pair, Problem
from carrylens.addition.arithmetic.prompts import Prompt, Prompter
from carrylens.errors import CarrylensError, Unsupported
from carrylens.tasks.task import Answers, Task, TextPair

VariableName = Literal["carry", "borrow", "column-sum"]
CARRY: VariableName = "carry"
COLUMN_SUM: VariableName = "column-sum"
VARIABLES = (CARRY, COLUMN_SUM)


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


def problem_task(problems: Sequence[Problem], prompter: Prompter) -> Task:
    """Return sums as the sources of a task, with the answer's first token as the target.

    Each base is the same sum with another last digit, and has no answer.
    """
    texts = []
    for problem in problems:
        twin = replace(problem, y=problem.y + (1 if problem.y % 10 < 9 else -1))
        target = _as_answer(prompter, prompter.answer_tokens(problem)[0])
        places = _places(prompter.prompt(problem), 0)
        texts.append(TextPair(prompter.text(twin, problem), prompter.text(problem), target, Answers(), places=places))
    return Task(texts, pd.DataFrame(each.described for each in problems), "probability", prompter.prompting.chat)


def _as_answer(prompter: Prompter, token: int) -> Answers:
    return Answers((prompter.decode([token]),), (token,))


def _places(prompt: Prompt, written: int) -> tuple[tuple[str, tuple[int, ...]], ...]:
    """Return a prompt's places, counted from the end of a text that has so many tokens after it."""
    end = len(prompt.tokens) + written
    return tuple((name, tuple(at - end for at in own)) for name, own in prompt.places.items())


class Digit(NamedTuple):
    """One column's digit of an answer, about to be written after the right ones before it."""

    problem: Problem
    column: int = 0

    @property
    def carry(self) -> bool:
        return self.problem.carries_into(self.column)

    @property
    def right(self) -> int:
        return self.given(self.carry)

    @property
    def is_first(self) -> bool:
        return self.column == self.problem.answer_columns[0]

    def tokens_before(self, prompter: Prompter) -> list[int]:
        """Return the columns of the answer."""
        if self.is_first:
            return []
        answer = prompter.answer_tokens(self.problem)
        place = prompter.answer_places(self.problem)[self.problem.answer_columns.index(self.column)]
        if self.problem.group > 1 or answer[place] != prompter.digit_tokens[self.right]:
            raise Unsupported("Later digits are followed only where each is the token that it would be as the first.")
        return answer[:place]

    def given(self, carry: bool) -> int:
        return self.problem.digit(self.column, carry)

    def value(self, name: VariableName) -> int:
        return self.given(carry=False) if name == COLUMN_SUM else int(self.carry)

    def with_value_of(self, name: VariableName, source: "Digit") -> int:
        return source.given(self.carry) if name == COLUMN_SUM else self.given(source.carry)


def in_words(name: str) -> str:
    return "the column's sum" if name == COLUMN_SUM else f"the {name}"


def sources_for(name: VariableName, base: Digit, digits: Sequence[Digit], idle: bool = False) -> list[Digit]:
    """In `idle` pairs, the source has the base's value of the variable."""
    if idle:
        return [each for each in digits if each.value(name) == base.value(name) and each.right != base.right]
    return [each for each in digits if base.with_value_of(name, each) not in (base.right, each.right)]


def interchange_task(
    name: VariableName,
    places: Sequence[Problem | Digit],
    prompter: Prompter,
    sources_each: int,
    seed: int,
    idle: bool = False,
) -> Task:
    """A problem stands for its first digit. The column `value` is the source's value of the variable."""
    rng = random.Random(seed)
    digits = [each if isinstance(each, Digit) else Digit(each) for each in places]
    texts = {digit: prompter.text(digit.problem) + prompter.decode(digit.tokens_before(prompter)) for digit in digits}
    pairs = []
    values = []
    for base in digits:
        fitting = sources_for(name, base, digits, idle)
        for source in rng.sample(fitting, min(sources_each, len(fitting))):
            target = _as_answer(prompter, prompter.digit_tokens[base.with_value_of(name, source)])
            pairs.append(TextPair(texts[base], texts[source], target, Answers()))
            values.append(source.value(name))
    if not pairs and not idle:
        raise CarrylensError("No two of these sums differ as a swap needs. Ask for more of them, with --count.")
    return Task(pairs, pd.DataFrame({"value": values}), "probability", complete=prompter.prompting.chat)


def _described(pair: Pair) -> dict[str, str | int]:
    return {
        "base": str(pair.base),
        "source": str(pair.source),
        "op": pair.base.op,
        "depth": pair.column - pair.digit,
        "side": pair.side,
    }
