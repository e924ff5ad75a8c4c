"""The columns that describe a problem or a pair in a table."""

from carrylens.arithmetic.problem import Pair, Problem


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
