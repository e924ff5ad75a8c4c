"""The two operations, and the longest operand."""

from typing import Literal

from carrylens.errors import CarrylensError

Op = Literal["+", "-"]

OPS: tuple[Op, Op] = ("+", "-")

MAX_DIGITS = 1000


def checked_op(op: Op) -> Op:
    if op not in OPS:
        raise CarrylensError(f"The operator {op!r} is not supported. Use '+' or '-'.")
    return op
