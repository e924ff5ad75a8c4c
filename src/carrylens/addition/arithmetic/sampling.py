"""Seeded samplers.

A problem's split depends on the problem alone, not on the seed or the sampler, so nothing that was used for finding
or tuning can turn up in a test. Asking for more problems extends a sample and leaves its start as it was.

A width counts columns, each of `group` digits. Operands fill their columns, so each column is one token.
"""

import hashlib
import random
from collections.abc import Callable, Hashable
from functools import cache
from itertools import product
from typing import Literal, TypeVar

from carrylens.addition.arithmetic.notation import MAX_DIGITS, Op, checked_op
from carrylens.addition.arithmetic.problem import SIDES, Pair, Problem, Side, State, column_state
from carrylens.errors import CarrylensError

Split = Literal["find", "tune", "test"]
SPLITS: tuple[Split, ...] = ("find", "tune", "test")
MAX_DEPTH = 15

Item = TypeVar("Item", bound=Hashable)
Column = tuple[int, int]

# After this many draws in a row that bring nothing new, the space has run out.
_PATIENCE = 20_000
# What a column is drawn to be: one of the states, or fit to be the first.
Role = State | Literal["first"]
_CLOSE_COLUMNS = [(x, y) for x, y in product(range(10), repeat=2) if x + y in (8, 10)]
_SHARE_CLOSE = 0.3
_DIGITS_OF_BOTH_KINDS = "345678"
_STREAMS = {"+": "sums", "-": "differences"}


def stable_hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


def split_of(problem: Problem) -> Split:
    """Return the set that a problem belongs to. Swapping the operands does not change it."""
    low, high = sorted((problem.x, problem.y))
    return SPLITS[stable_hash(f"{low}{problem.op}{high}") % len(SPLITS)]


def check_depth(depth: int, width: int | None = None) -> int:
    """Refuse an impossible shape, and return the width: twice the depth unless one is given."""
    if not 1 <= depth <= MAX_DEPTH:
        raise CarrylensError(f"Depth {depth} is out of range. Choose depths from 1 to {MAX_DEPTH}.")
    if width is not None and not depth < width <= MAX_DIGITS:
        raise CarrylensError(f"Width {width} does not suit depth {depth}. Choose {depth + 1} to {MAX_DIGITS} digits.")
    return 2 * depth if width is None else width


def chain_problems(
    depth: int,
    carry: bool,
    count: int,
    split: Split,
    seed: int = 0,
    width: int | None = None,
    op: Op = "+",
    group: int = 1,
) -> list[Problem]:
    """Sample CC problems (`carry`) or OC problems of one depth."""
    digits = check_depth(depth, width)
    state = State.GENERATES if carry else State.KILLS

    def draw(rng: random.Random, _index: int) -> Problem | None:
        problem = join_columns(draw_chain(rng, depth, digits, state, op, group), op, group)
        return problem if split_of(problem) == split else None

    kind = f"{'CC' if carry else 'OC'}{depth}"
    stream = f"{kind} {_STREAMS[checked_op(op)]} of {digits} digits"
    return _distinct(draw, count, stream, split, seed, f"{digits}-digit {kind} problems")


def both_kinds(
    depth: int,
    count: int,
    split: Split,
    seed: int = 0,
    width: int | None = None,
    op: Op = "+",
    group: int = 1,
    digit: int = 0,
) -> list[Problem]:
    """Sample `count` CC problems and as many OC problems, by turns, for one `digit` of the answer, counted from 0."""
    if digit:
        pairs = carry_pairs(depth, count, split, seed, width, op, digit=digit, group=group)
        return [problem for pair in pairs for problem in (pair.source, pair.base)]
    kinds = [chain_problems(depth, carry, count, split, seed, width, op, group) for carry in (True, False)]
    return [problem for couple in zip(*kinds, strict=True) for problem in couple]


def balanced_problems(count: int, split: Split, seed: int = 0, width: int = 3, group: int = 1) -> list[Problem]:
    """Sample CC1 and OC1 sums by turns, in couples with one first digit, so that it says nothing of the carry."""

    def draw(rng: random.Random, index: int) -> Problem | None:
        columns = draw_chain(rng, 1, width, State.KILLS if index % 2 else State.GENERATES, "+", group)
        wanted = _DIGITS_OF_BOTH_KINDS[index // 2 % len(_DIGITS_OF_BOTH_KINDS)] * group
        if group > 1:
            # Too few draws would come to the wanted token by chance.
            total = int(wanted) - (index + 1) % 2
            least = 10 ** (group - 1)
            columns[0] = (x := rng.randint(least, total - least)), total - x
        problem = join_columns(columns, "+", group)
        return problem if problem.answer.startswith(wanted) and split_of(problem) == split else None

    return _distinct(draw, count, f"balanced sums of {width} digits", split, seed, f"{width}-digit sums for probes")


def carry_pairs(
    depth: int,
    count: int,
    split: Split,
    seed: int = 0,
    width: int | None = None,
    op: Op = "+",
    control: bool = False,
    digit: int = 0,
    group: int = 1,
) -> list[Pair]:
    """Sample an OC base and a CC source that differ in the deciding column, in x and in y by turns.

    A `control`'s source is OC too: its digit changes, and its carry does not. The chain starts at the answer's `digit`,
    counted from 0, and so many columns come before it. None of them gets a carry.
    """
    digits = check_depth(depth, width) + (digit if width is None else 0)
    op = checked_op(op)
    if not 0 <= digit < min(digits, MAX_DIGITS) - depth:
        raise CarrylensError(
            f"Digit {digit + 1} of an answer of {digits} has no carry of depth {depth}. Choose an earlier digit, "
            "counted from 1, or a larger width."
        )
    role = State.KILLS if control else State.GENERATES

    def draw(rng: random.Random, index: int) -> Pair | None:
        before = [draw_column(rng, "first", op, group) for _ in range(digit)]
        base = before + draw_chain(rng, depth, digits - digit, State.KILLS, op, group)
        return _pair(rng, base, digit + depth, SIDES[index % 2], role, split, op, control, digit, group)

    stream = f"pairs of depth-{depth} {_STREAMS[op]} of {digits} digits"
    return _distinct(draw, count, stream, split, seed, f"{digits}-digit pairs of depth {depth}")


def fetch_pairs(side: Side, count: int, split: Split, seed: int = 0, width: int = 3) -> list[Pair]:
    """Sample pairs that differ in the first column itself, which find the heads that fetch a column's digits."""

    def draw(rng: random.Random, _index: int) -> Pair | None:
        return _pair(rng, draw_chain(rng, 1, width, State.KILLS, "+"), 0, side, "first", split, "+", False)

    return _distinct(draw, count, f"{side}-side fetch pairs of {width} digits", split, seed, f"{width}-digit pairs")


def uniform_problems(
    width: int, count: int, split: Split, seed: int = 0, op: Op = "+", group: int = 1, overflow: bool = True
) -> list[Problem]:
    """Sample two numbers drawn uniformly from those of that width. A difference is never negative.

    Without `overflow`, the answer is as long as the operands. So it is in groups: one digit more or less would shift
    all the tokens of a tokenizer that groups from the left.
    """
    if not 1 <= width * group <= MAX_DIGITS:
        raise CarrylensError(f"A length of {width} digits is out of range. Choose 1 to {MAX_DIGITS}.")

    def draw(rng: random.Random, _index: int) -> Problem | None:
        x, y = (rng.randrange(10 ** (width * group - 1), 10 ** (width * group)) for _ in SIDES)
        problem = Problem(x, y, op, group=group)
        fits = (overflow and group == 1) or len(problem.answer) == problem.digits
        return problem if fits and split_of(problem) == split and not problem.negative else None

    stream = f"{_STREAMS[checked_op(op)]} of {width} digits"
    return _distinct(draw, count, stream, split, seed, f"{width}-digit problems")


def digit_grid(group: int = 1, column: int = 1, width: int = 2, first: Column = (3, 2)) -> dict[Column, Problem]:
    """Return a sum for every two digits in one column, counted from 0. Each other column is like the `first`.

    A first column has only the digits that neither shorten nor overflow it. In a token of several digits, all are
    alike.
    """
    ones = int("1" * group)
    grid = {}
    for x, y in product(range(10), repeat=2):
        if column or (min(x, y) > 0 and x + y < 10):
            columns = [(x, y) if at == column else first for at in range(width)]
            grid[x, y] = join_columns([(own * ones, its * ones) for own, its in columns], "+", group)
    return grid


def single_carries(place: int | None, count: int, split: Split, seed: int, group: int) -> list[Problem]:
    """Sample sums of two columns with one carry, which the digit at `place` generates, or with none."""

    def draw(rng: random.Random, _index: int) -> Problem | None:
        roles: list[Role] = [State.GENERATES if at == place else State.KILLS for at in range(1, 2 * group)]
        problem = join_columns([draw_column(rng, role, "+") for role in ("first", *roles)], "+").in_groups(group)
        return problem if split_of(problem) == split else None

    return _distinct(draw, count, f"one carry at {place}", split, seed, "sums with one carry")


def close_calls(x_width: int, y_width: int, count: int, split: Split, seed: int = 0) -> list[Problem]:
    """Sample sums in which many columns come to 8 or 10, where a carry is hardest to judge."""

    def draw(rng: random.Random, _index: int) -> Problem | None:
        columns = [
            rng.choice(_CLOSE_COLUMNS) if rng.random() < _SHARE_CLOSE else (rng.randrange(10), rng.randrange(10))
            for _ in range(max(x_width, y_width))
        ]
        whole = join_columns(columns, "+")
        problem = Problem(whole.x % 10**x_width, whole.y % 10**y_width)
        has_widths = (len(str(problem.x)), len(str(problem.y))) == (x_width, y_width)
        return problem if has_widths and split_of(problem) == split else None

    stream = f"close sums of {x_width} and {y_width} digits"
    return _distinct(draw, count, stream, split, seed, "sums to fit on")


def _suits(column: Column, role: Role, op: Op, base: int) -> bool:
    """Say whether a first column, with or without a carry, neither overflows nor shrinks, so that the first token
    written is its own.
    """
    if role != "first":
        return column_state(*column, op, base) is role
    x, y = column
    return min(x, y) >= base // 10 and (x + y < base - 1 if op == "+" else x - y > base // 10)


@cache
def _decimal_columns(role: Role, op: Op) -> list[Column]:
    return [(x, y) for x, y in product(range(10), repeat=2) if _suits((x, y), role, op, 10)]


def draw_column(rng: random.Random, role: Role, op: Op, group: int = 1) -> Column:
    if group == 1:
        return rng.choice(_decimal_columns(role, op))
    while True:
        x = rng.randrange(base := 10**group)
        y = rng.randrange(base)
        column = (x, y) if role is not State.PASSES else (x, base - 1 - x if op == "+" else x)
        if _suits(column, role, op, base):
            return column


def draw_chain(rng: random.Random, depth: int, width: int, deciding: State, op: Op, group: int = 1) -> list[Column]:
    passing = [draw_column(rng, State.PASSES, op, group) for _ in range(depth - 1)]
    tail = [(rng.randrange(10**group), rng.randrange(10**group)) for _ in range(width - depth - 1)]
    return [draw_column(rng, "first", op, group), *passing, draw_column(rng, deciding, op, group), *tail]


def join_columns(columns: list[Column], op: Op, group: int = 1) -> Problem:
    x, y = (int("".join(str(digit).zfill(group) for digit in digits)) for digits in zip(*columns, strict=True))
    return Problem(x, y, op, group=group)


def _pair(
    rng: random.Random,
    base: list[Column],
    column: int,
    side: Side,
    role: Role,
    split: Split,
    op: Op,
    control: bool,
    digit: int = 0,
    group: int = 1,
) -> Pair | None:
    x, y = base[column]
    changed = ((other, y) if side == "x" else (x, other) for other in range(10**group))
    if not (options := [option for option in changed if option != (x, y) and _suits(option, role, op, 10**group)]):
        return None
    source = [*base[:column], rng.choice(options), *base[column + 1 :]]
    pair = Pair(join_columns(base, op, group), join_columns(source, op, group), control, digit)
    return pair if split_of(pair.base) == split_of(pair.source) == split else None


def _distinct(
    draw: Callable[[random.Random, int], Item | None], count: int, stream: str, split: Split, seed: int, what: str
) -> list[Item]:
    """`stream` is part of the seed and must never change. `what` names the sample in messages."""
    if count < 1:
        raise CarrylensError(f"Cannot sample {count} {what}. Ask for at least 1.")
    rng = random.Random(f"{stream}/{split}/{seed}")
    found: dict[Item, None] = {}
    misses = 0
    while len(found) < count and misses <= _PATIENCE:
        item = draw(rng, len(found))
        if item is None or item in found:
            misses += 1
        else:
            found[item] = None
            misses = 0
    if len(found) < count:
        raise CarrylensError(
            f"The {split} set has only about {len(found)} {what}, and {count} were asked for. "
            "Ask for fewer, or for more digits."
        )
    return list(found)
