"""Digits of sums that can tell one variable from the other.

A digit is its column's sum plus the carry. A base and a source differ in both, so the digit that mixes them is neither
the base's own nor the source's.
"""

import random
from collections.abc import Sequence
from typing import Literal, NamedTuple

import pandas as pd

from carrylens.arithmetic.problem import Problem
from carrylens.arithmetic.prompts import Prompter
from carrylens.errors import CarrylensError
from carrylens.tasks.task import Answers, Task, TextPair

VariableName = Literal["carry", "borrow", "column-sum"]
CARRY: VariableName = "carry"
COLUMN_SUM: VariableName = "column-sum"
VARIABLES = (CARRY, COLUMN_SUM)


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


def two_sources(base: Digit, digits: Sequence[Digit], rng: random.Random) -> dict[VariableName, Digit]:
    """One for each variable, such that the predicted digit is that of none of the three sums. There may be none."""
    if not (carrying := sources_for(CARRY, base, digits)):
        return {}
    carry = rng.choice(carrying)
    summing = [
        each
        for each in digits
        if each.value(COLUMN_SUM) != base.value(COLUMN_SUM)
        if each.given(carry.carry) not in (base.right, carry.right, each.right)
    ]
    return {CARRY: carry, COLUMN_SUM: rng.choice(summing)} if summing else {}


def interchange_task(
    name: VariableName,
    problems: Sequence[Problem],
    prompter: Prompter,
    sources_each: int,
    seed: int,
    idle: bool = False,
) -> Task:
    """On first digits. The column `value` is the source's value of the variable."""
    rng = random.Random(seed)
    digits = list(map(Digit, problems))
    pairs = []
    values = []
    for base in digits:
        fitting = sources_for(name, base, digits, idle)
        for source in rng.sample(fitting, min(sources_each, len(fitting))):
            token = prompter.digit_tokens[base.with_value_of(name, source)]
            target = Answers((prompter.decode([token]),), (token,))
            pairs.append(TextPair(prompter.text(base.problem), prompter.text(source.problem), target, Answers()))
            values.append(source.value(name))
    if not pairs:
        raise CarrylensError("No two of these sums differ as a swap needs. Ask for more of them, with --count.")
    return Task(pairs, pd.DataFrame({"value": values}), "probability", complete=prompter.prompting.chat)
