"""What the tables of all experiments share."""

from typing import Annotated

from torch import Tensor

from carrylens.arithmetic.problem import Pair, Problem
from carrylens.engine.core import Engine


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
        "depth": pair.column,
        "side": pair.side,
    }


def judge_first_digit(
    engine: Engine, problem: Problem, logits: Annotated[Tensor, "vocabulary"]
) -> dict[str, float | bool]:
    """`flipped` is the digit with the carry the other way: left out for CC, put in for OC."""
    digits, carry = engine.prompter.digit_tokens, problem.carries_into(0)
    right, flipped = digits[problem.digit(0, carry)], digits[problem.digit(0, not carry)]
    probability, top = logits.softmax(-1), int(logits.argmax())
    return {
        "first_digit": top == right,
        "flipped": top == flipped,
        "p_right": float(probability[right]),
        "p_flipped": float(probability[flipped]),
        "p_digits": float(probability[list(digits)].sum()),
    }
