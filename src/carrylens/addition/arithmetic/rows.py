"""The columns that describe a problem or a pair in a table."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from carrylens.addition.arithmetic.problem import SIDES, Pair, Problem, split_digits


def describe(problem: Problem) -> dict[str, str]:
    """Operands are text, so that long ones survive other tools."""
    return {"x": str(problem.x), "op": problem.op, "y": str(problem.y)}


def describe_chain(problem: Problem) -> dict[str, str | int | None]:
    return {**describe(problem), "kind": problem.kind[:2], "depth": problem.deciding(0), "width": problem.width}


def describe_pair(pair: Pair) -> dict[str, str | int]:
    return {
        "base": str(pair.base),
        "source": str(pair.source),
        "op": pair.base.op,
        "depth": pair.column - pair.digit,
        "side": pair.side,
    }


def sum_rows(problem: Problem, weights: dict[str, Sequence[float]], panel: str) -> pd.DataFrame:
    """Return a row for each digit of x, y and the answer.

    `weights` has, for x and for y, the attention to each digit.
    """
    rows: list[dict[str, Any]] = []
    for line, number in zip((*SIDES, "answer"), (problem.x, problem.y, problem.answer), strict=True):
        digits = split_digits(str(number), problem.group)
        for at, digit in enumerate(digits):
            place = {"line": line, "column": problem.width - len(digits) + at + 1, "digit": digit}
            rows.append(place | {"attention": weights[line][at] if line in weights else None})
    sign = {"line": "y", "column": min(row["column"] for row in rows) - 1, "digit": problem.op, "attention": None}
    return pd.DataFrame([*rows, sign]).astype({"attention": float}).assign(panel=panel)
