"""A sum or difference seen as columns, and pairs of problems that differ in one digit.

Columns count from the left, from zero, with the operands right-aligned. Column -1 is the overflow digit's.
A column is what one token holds, so where a tokenizer has three digits to a token, the sum is one in base 1000.
"""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from typing import Any, Literal

from carrylens.addition.arithmetic.notation import MAX_DIGITS, Op, checked_op, read_problem
from carrylens.errors import CarrylensError

Side = Literal["x", "y"]
SIDES: tuple[Side, Side] = ("x", "y")
OVERFLOW = -1
_TOO_LARGE = 10**MAX_DIGITS
# Where a pair is patched: at its changed digit, or at the prompt's last token.
At = Literal["digit", "last"]


class State(Enum):
    """What a column does to a carry (or a borrow) that arrives from its right."""

    KILLS = "kills"
    PASSES = "passes"
    GENERATES = "generates"


def column_state(x_digit: int, y_digit: int, op: Op = "+", base: int = 10) -> State:
    excess = x_digit + y_digit - (base - 1) if checked_op(op) == "+" else y_digit - x_digit
    return State.PASSES if excess == 0 else State.GENERATES if excess > 0 else State.KILLS


def next_deciding(passes: list[bool], column: int) -> int | None:
    """Return the first column to the right of `column` that does not pass."""
    return next((right for right in range(column + 1, len(passes)) if not passes[right]), None)


def split_digits(digits: str, group: int) -> list[str]:
    """Split a number's digits into columns. Only the first may be short."""
    return [digits[max(0, end - group) : end] for end in range(len(digits), 0, -group)][::-1]


@dataclass(frozen=True)
class Problem:
    """Two whole numbers to add or subtract, seen in columns of `group` digits."""

    x: int
    y: int
    op: Op = "+"
    group: int = field(default=1, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        checked_op(self.op)
        for operand in (self.x, self.y):
            if type(operand) is not int or not 0 <= operand < _TOO_LARGE:
                raise CarrylensError(f"Operands must be whole numbers from 0 up, of at most {MAX_DIGITS} digits.")

    @classmethod
    def parse(cls, text: str) -> "Problem":
        """Read one as a line of a file is read, such as `356+247` or `12,000 + 13,000 =`."""
        try:
            return cls(*read_problem(text)[0])
        except ValueError as reason:
            raise CarrylensError(
                f"Cannot read {text[:60]!r} as a problem: {reason}. Write two whole numbers of at most {MAX_DIGITS} "
                "digits with + or - between them, such as 356+247."
            ) from reason

    def __str__(self) -> str:
        return f"{self.x}{self.op}{self.y}"

    @cached_property
    def answer(self) -> str:
        return answer_to(self)

    def in_groups(self, group: int) -> "Problem":
        return self if group == self.group else replace(self, group=group)

    @property
    def base(self) -> int:
        return 10**self.group

    @cached_property
    def digits(self) -> int:
        return len(str(max(self.x, self.y)))

    @cached_property
    def width(self) -> int:
        return -(-self.digits // self.group)

    @cached_property
    def columns(self) -> list[tuple[int, int]]:
        """Return the digit of x and of y in each column; the shorter operand is padded with zeros."""
        x, y = (split_digits(str(each).zfill(self.digits), self.group) for each in (self.x, self.y))
        return [(int(x_digit), int(y_digit)) for x_digit, y_digit in zip(x, y, strict=True)]

    @cached_property
    def states(self) -> list[State]:
        return [column_state(x, y, self.op, self.base) for x, y in self.columns]

    @cached_property
    def passes(self) -> list[bool]:
        return [state is State.PASSES for state in self.states]

    @property
    def negative(self) -> bool:
        return self.op == "-" and self.x < self.y

    @property
    def answer_columns(self) -> range:
        """Return the column of each digit of a non-negative answer, in the order of writing."""
        return range(self.width - len(self.answer_digits), self.width)

    @property
    def answer_digits(self) -> list[str]:
        """Return what a non-negative answer has in each of its columns."""
        return split_digits(self.answer, self.group)

    @property
    def described(self) -> dict[str, str]:
        """Return the columns that name it in a table. Operands are text, so that long ones survive other tools."""
        return {"x": str(self.x), "op": self.op, "y": str(self.y)}

    def described_with_chain(self, column: int = 0) -> dict[str, Any]:
        """Return those columns, with the `kind` and the `depth` of one column's carry, and the problem's `width`."""
        deciding = self.deciding(column)
        kind = "no" if deciding is None or self.negative else "CC" if self.carries_into(column) else "OC"
        chain = {"kind": kind, "depth": deciding and deciding - column, "width": self.width}
        return self.described | chain | ({"digit": column + 1} if column else {})

    def deciding(self, column: int) -> int | None:
        """Return the column that settles whether `column` gets a carry; None if all to its right pass."""
        return next_deciding(self.passes, column)

    def carries_into(self, column: int) -> bool:
        deciding = self.deciding(column)
        return deciding is not None and self.states[deciding] is State.GENERATES

    def digit(self, column: int, carry: bool) -> int:
        """Return the digit that `column` shows if it does, or does not, get a carry."""
        x, y = (0, 0) if column == OVERFLOW else self.columns[column]
        return (x + y + carry if self.op == "+" else x - y - carry) % self.base

    @property
    def kind(self) -> str:
        """Return `CC2` if the first column has a carry from two columns on, `OC2` if that column kills, or `none`."""
        depth = self.deciding(0)
        if depth is None or self.negative:
            return "none"
        return f"{'CC' if self.carries_into(0) else 'OC'}{depth}"

    @property
    def deepest_chain(self) -> int:
        """Return the farthest that any real carry travels, the overflow digit counted; 0 without a carry."""
        deepest = passing = 0
        for state in self.states:
            if state is State.GENERATES:
                deepest = max(deepest, passing + 1)
            passing = passing + 1 if state is State.PASSES else 0
        return deepest


def answer_to(problem: Problem) -> str:
    """Work out the answer without keeping it, which a million problems have no room for."""
    return str(problem.x + problem.y if problem.op == "+" else problem.x - problem.y)


@dataclass(frozen=True)
class Pair:
    """A base and a source that differ in one digit, which changes the answer unless it is a `control`.

    `digit` is the one of the answer that is traced, counted from 0.
    """

    base: Problem
    source: Problem
    control: bool = False
    digit: int = 0

    def __post_init__(self) -> None:
        base = str(self.base)
        source = str(self.source)
        old, new = ([digit for column in each.columns for digit in column] for each in (self.base, self.source))
        is_alike = len(base) == len(source) and base.find(self.base.op) == source.find(self.base.op)
        if not is_alike or sum(a != b for a, b in zip(old, new, strict=True)) != 1:
            one = "digit" if self.base.group == 1 else f"token of {self.base.group} digits"
            raise CarrylensError(f"{base} and {source} are no pair: they must differ in one {one}, as 44+23 and 44+28.")
        if self.base.negative or self.source.negative:
            raise CarrylensError(f"The pair {base}, {source} has a negative answer. Put the larger number first.")
        if self.digit:
            self._check_later_digit()
        elif self.base.answer_digits[0] == self.source.answer_digits[0] and not self.control:
            raise CarrylensError(
                f"The answers of {base} and {source} start with the same digit, so a patch could show nothing. "
                "Change a digit that decides the first column's carry, or trace a later digit of the answer."
            )

    def in_groups(self, group: int) -> "Pair":
        return replace(self, base=self.base.in_groups(group), source=self.source.in_groups(group))

    def _check_later_digit(self) -> None:
        old = self.base.answer_digits
        new = self.source.answer_digits
        at = self.digit
        if not 0 <= at < len(old) == len(new) or old[at] == new[at]:
            raise CarrylensError(
                f"The answers {self.base.answer} and {self.source.answer}, of {self.base} and {self.source}, must be "
                f"equally long and differ in "
                f"digit {at + 1}, or a patch could show nothing. Trace another digit, or change the pair."
            )

    @property
    def target(self) -> int:
        """Return the digit that a patch should bring out: the source's, or for a control the base's with a carry."""
        return self.base.digit(0, carry=True) if self.control else int(self.source.answer_digits[self.digit])

    @property
    def side(self) -> Side:
        return "x" if self.base.x != self.source.x else "y"

    @property
    def column(self) -> int:
        """Return the column of the changed digit. For a carry pair this is its depth plus the traced digit."""
        return [a != b for a, b in zip(self.base.columns, self.source.columns, strict=True)].index(True)


def as_pair(base: Problem, source: Problem, digit: int) -> Pair:
    """Before the tokenizer is known, a pair need only be one for some usual size of token."""
    for group in (1, 3, 2):
        with suppress(CarrylensError):
            return Pair(base.in_groups(group), source.in_groups(group), digit=digit)
    return Pair(base, source, digit=digit)


def as_problem(problem: Problem | str) -> Problem:
    return problem if isinstance(problem, Problem) else Problem.parse(str(problem))
