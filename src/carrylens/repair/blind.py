"""The aims of the `blind` repair, from the model's own answers to two kinds of question.

1. For each column, point the heads at it alone: does the model write a 9? Then the column passes.
2. Point them at the first column that does not pass: does the model write a 1? Then the sum overflows.

This module is given a layout and a way to put those yes-or-no questions. It never sees a token or a digit, and it
never learns whether any other column carries: the model works that out as it writes.
"""

from collections.abc import Callable, Sequence

from carrylens.arithmetic.problem import OVERFLOW, next_deciding
from carrylens.repair.pointers import Aim, answer_aims

# For `aims[row][question]`, whether the model's next token is the given digit.
Ask = Callable[[Sequence[Sequence[Aim]], int], list[list[bool]]]


def column_questions(width: int) -> list[Aim]:
    return [Aim("ask column", column) for column in range(width)]


def overflow_question(passes: list[bool], column: int = OVERFLOW) -> Aim:
    return Aim("ask overflow", None, next_deciding(passes, column))


def blind_aims(rows: int, width: int, ask: Ask) -> list[list[Aim]]:
    passes = ask([column_questions(width)] * rows, 9)
    overflows = ask([[overflow_question(row)] for row in passes], 1)
    return [answer_aims(row, width + overflow) for row, (overflow,) in zip(passes, overflows, strict=True)]
