"""How far does a plain loop get, which asks the model one column at a time?

It is the fair baseline for a repair in which code lines up the columns: nothing is edited and nothing is fitted.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import product

import pandas as pd

from carrylens.addition.arithmetic.problem import Problem
from carrylens.addition.arithmetic.rows import describe
from carrylens.addition.arithmetic.sampling import uniform_problems
from carrylens.addition.evidence.carry import can_carry
from carrylens.addition.settings import StudySettings
from carrylens.study.experiment import Experiment, Sizes, Unit, Work
from carrylens.study.intervals import proportion
from carrylens.study.record import Record

_LENGTHS = (20, 60)
_SUMS = 200
# What the model says that two numbers come to. A question to which it gave no whole number is missing.
Said = Mapping[tuple[int, int], int]


def units(_: Sizes, study: StudySettings) -> Iterator[Unit]:
    problems = [each for length in _LENGTHS for each in uniform_problems(length, _SUMS, "test", study.seed)]
    yield Unit("column_loop", partial(_measure, problems), label="Asking one column at a time")


def _measure(problems: Sequence[Problem], work: Work) -> pd.DataFrame:
    """Greedy answers never change, so each question is put to the model only once."""
    asked = [Problem(x, y) for x, y in product(range(10), repeat=2)]
    outputs = work.model.sums.answers(asked, {"none": None})["output"]
    said = {(each.x, each.y): int(text) for each, text in zip(asked, outputs, strict=True) if text.isdecimal()}
    return pd.DataFrame(
        describe(each) | {"length": each.digits, "correct": add_by_columns(each, said) == each.answer}
        for each in problems
    )


def add_by_columns(problem: Problem, said: Said) -> str | None:
    """From the right, a column's two digits are one question, and adding a carry to the answer's last digit is another.

    Every question is of two single digits, since a model may never have seen numbers of unequal width.
    """
    digits = ""
    carry = 0
    for column in reversed(problem.columns):
        if (total := said.get(column)) is None:
            return None
        tens, ones = divmod(total, 10)
        if (carried := said.get((ones, 1)) if carry else ones) is None:
            return None
        carry = int(tens > 0 or carried > 9)
        digits = f"{carried % 10}{digits}"
    return f"{carry or ''}{digits}"


def findings(record: Record) -> Iterator[str]:
    rows = record.rows("column_loop")
    scores = (f"{proportion(right).percent()} at {n} digits" for n, right in rows.groupby("length")["correct"])
    yield (
        "For comparison, a plain loop that asks the untouched model one column at a time, and keeps the carry "
        f"itself, gets {' and '.join(scores)}."
    )


EXPERIMENT = Experiment(
    name="column-loop",
    title="Column loop",
    tables=("column_loop",),
    needs=("behaviour",),
    only_if=can_carry,
    parts={"chains": "the repairs on deep chains, and a plain loop over the columns"},
    units=units,
    findings=findings,
)
