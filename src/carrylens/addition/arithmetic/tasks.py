"""Sums as tasks: pairs that trace the carry, and pairs that swap one of a digit's variables."""

import random
from collections.abc import Sequence
from typing import Literal, NamedTuple

import pandas as pd

from carrylens.addition.arithmetic.problem import Pair, Problem
from carrylens.addition.arithmetic.prompts import Prompter
from carrylens.addition.arithmetic.rows import describe_pair
from carrylens.errors import CarrylensError, Unsupported
from carrylens.tasks.task import Answers, Task, TextPair

VariableName = Literal["carry", "borrow", "column-sum"]
CARRY: VariableName = "carry"
COLUMN_SUM: VariableName = "column-sum"
VARIABLES = (CARRY, COLUMN_SUM)


def carry_task(pairs: Sequence[Pair], prompter: Prompter) -> Task:
    """The answers are the traced digit's token. The base's own digits before it follow both prompts."""

    def as_answer(token: int) -> Answers:
        return Answers((prompter.decode([token]),), (token,))

    texts = []
    for pair in pairs:
        # It raises unless the two prompts have their digits at the same positions.
        prompter.pair(pair)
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
        texts.append(TextPair(base, source, as_answer(target), as_answer(answer[at])))
    return Task(texts, pd.DataFrame(map(describe_pair, pairs)), complete=prompter.prompting.chat)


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
            token = prompter.digit_tokens[base.with_value_of(name, source)]
            target = Answers((prompter.decode([token]),), (token,))
            pairs.append(TextPair(texts[base], texts[source], target, Answers()))
            values.append(source.value(name))
    if not pairs and not idle:
        raise CarrylensError("No two of these sums differ as a swap needs. Ask for more of them, with --count.")
    return Task(pairs, pd.DataFrame({"value": values}), "probability", complete=prompter.prompting.chat)
