"""One problem, column by column: what is right, what the model wrote, and where its carry heads looked."""

from collections.abc import Sequence

import pandas as pd

from carrylens.arithmetic.problem import OVERFLOW, Problem
from carrylens.engine.core import Engine
from carrylens.experiments.staircase import attention_by_column
from carrylens.heads import Head


def columns(engine: Engine, problem: Problem, heads: Sequence[Head]) -> pd.DataFrame:
    """A row for each answer digit. Columns count from 1 here, as people do, and the overflow digit's is 0.

    Each head has the column that it gives most attention to, with the right digits so far fed in, and that weight.
    """
    rows = []
    for column, digit in zip(problem.answer_columns, problem.answer, strict=True):
        x, y = ("", "") if column == OVERFLOW else problem.columns[column]
        deciding = problem.deciding(column)
        rows.append(
            {"column": column + 1, "x": str(x), "y": str(y)}
            | {"state": "" if column == OVERFLOW else problem.states[column].value}
            | {"deciding_column": None if deciding is None else deciding + 1}
            | {"carry_in": problem.carries_into(column), "digit": digit}
        )
    table = pd.DataFrame(rows).astype({"deciding_column": "Int64"})
    for _, weights in attention_by_column(engine, [problem], heads) if heads else ():
        for head, by_digit in zip(heads, weights, strict=True):
            table[f"{head}_column"] = (by_digit.argmax(1) + 1).tolist()
            table[f"{head}_weight"] = by_digit.amax(1).tolist()
    return table
