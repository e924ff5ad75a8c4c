"""Seeded samplers.

A problem's split depends on the problem alone, not on the seed or the sampler, so nothing that was used for finding
or tuning can turn up in a test. Asking for more problems extends a sample and leaves its start as it was.
"""

import hashlib
import random
from collections.abc import Callable, Hashable
from functools import cache
from itertools import product
from typing import Literal, TypeVar

from carrylens.arithmetic.problem import MAX_DIGITS, SIDES, Op, Pair, Problem, Side, State, checked_op, column_state
from carrylens.errors import CarrylensError

Split = Literal["find", "tune", "test"]
SPLITS: tuple[Split, ...] = ("find", "tune", "test")
MAX_DEPTH = 15

Item = TypeVar("Item", bound=Hashable)
Column = tuple[int, int]

# After this many draws in a row that bring nothing new, the space has run out.
_PATIENCE = 20_000
# With or without a carry, these neither overflow nor come to zero, so the first digit written is their own.
_FIRST_COLUMNS = {
    "+": [(x, y) for x, y in product(range(1, 10), repeat=2) if x + y <= 8],
    "-": [(x, y) for x, y in product(range(1, 10), repeat=2) if x - y >= 2],
}
_CLOSE_COLUMNS = [(x, y) for x, y in product(range(10), repeat=2) if x + y in (8, 10)]
_SHARE_CLOSE = 0.3
_DIGITS_OF_BOTH_KINDS = "345678"
_STREAMS = {"+": "sums", "-": "differences"}


def stable_hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


def split_of(problem: Problem) -> Split:
    """The set that a problem belongs to. Swapping the operands does not change it."""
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
    depth: int, carry: bool, count: int, split: Split, seed: int = 0, width: int | None = None, op: Op = "+"
) -> list[Problem]:
    """CC problems (`carry`) or OC problems of one depth."""
    digits = check_depth(depth, width)
    state = State.GENERATES if carry else State.KILLS

    def draw(rng: random.Random, _index: int) -> Problem | None:
        problem = join_columns(draw_chain(rng, depth, digits, state, op), op)
        return problem if split_of(problem) == split else None

    kind = f"{'CC' if carry else 'OC'}{depth}"
    stream = f"{kind} {_STREAMS[checked_op(op)]} of {digits} digits"
    return _distinct(draw, count, stream, split, seed, f"{digits}-digit {kind} problems")


def both_kinds(
    depth: int, count: int, split: Split, seed: int = 0, width: int | None = None, op: Op = "+"
) -> list[Problem]:
    """`count` CC problems and as many OC problems, by turns."""
    kinds = [chain_problems(depth, carry, count, split, seed, width, op) for carry in (True, False)]
    return [problem for couple in zip(*kinds, strict=True) for problem in couple]


def balanced_problems(count: int, split: Split, seed: int = 0, width: int = 3) -> list[Problem]:
    """CC1 and OC1 sums by turns, each couple with one first answer digit, which so tells nothing of the carry."""

    def draw(rng: random.Random, index: int) -> Problem | None:
        problem = join_columns(draw_chain(rng, 1, width, State.KILLS if index % 2 else State.GENERATES, "+"), "+")
        wanted = _DIGITS_OF_BOTH_KINDS[index // 2 % len(_DIGITS_OF_BOTH_KINDS)]
        return problem if problem.answer[0] == wanted and split_of(problem) == split else None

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
) -> list[Pair]:
    """An OC base and a CC source that differ in the deciding column, in x and in y by turns.

    A `control`'s source is OC too: its digit changes, and its carry does not. The chain starts at the answer's `digit`,
    counted from 0, and so many columns come before it. None of them gets a carry.
    """
    digits, op = check_depth(depth, width) + digit * (width is None), checked_op(op)
    if not 0 <= digit < min(digits, MAX_DIGITS) - depth:
        raise CarrylensError(
            f"Digit {digit + 1} of an answer of {digits} has no carry of depth {depth}. Choose an earlier digit, "
            "counted from 1, or a larger width."
        )
    allowed = _columns_that(State.KILLS if control else State.GENERATES, op)

    def draw(rng: random.Random, index: int) -> Pair | None:
        before = [rng.choice(_FIRST_COLUMNS[op]) for _ in range(digit)]
        base = before + draw_chain(rng, depth, digits - digit, State.KILLS, op)
        return _pair(rng, base, digit + depth, SIDES[index % 2], allowed, split, op, control, digit)

    stream = f"pairs of depth-{depth} {_STREAMS[op]} of {digits} digits"
    return _distinct(draw, count, stream, split, seed, f"{digits}-digit pairs of depth {depth}")


def fetch_pairs(side: Side, count: int, split: Split, seed: int = 0, width: int = 3) -> list[Pair]:
    """Pairs that differ in the first column itself: patching them finds the heads that fetch a column's digits."""

    def draw(rng: random.Random, _index: int) -> Pair | None:
        return _pair(rng, draw_chain(rng, 1, width, State.KILLS, "+"), 0, side, _FIRST_COLUMNS["+"], split, "+", False)

    return _distinct(draw, count, f"{side}-side fetch pairs of {width} digits", split, seed, f"{width}-digit pairs")


def uniform_problems(width: int, count: int, split: Split, seed: int = 0, op: Op = "+") -> list[Problem]:
    """Two numbers drawn uniformly from those with `width` digits. A difference is never negative."""
    if not 1 <= width <= MAX_DIGITS:
        raise CarrylensError(f"A length of {width} digits is out of range. Choose 1 to {MAX_DIGITS}.")

    def draw(rng: random.Random, _index: int) -> Problem | None:
        x, y = (rng.randrange(10 ** (width - 1), 10**width) for _ in SIDES)
        problem = Problem(x, y, op)
        return problem if split_of(problem) == split and not problem.negative else None

    stream = f"{_STREAMS[checked_op(op)]} of {width} digits"
    return _distinct(draw, count, stream, split, seed, f"{width}-digit problems")


def close_calls(x_width: int, y_width: int, count: int, split: Split, seed: int = 0) -> list[Problem]:
    """Sums in which many columns come to 8 or 10, where a carry is hardest to judge."""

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


@cache
def _columns_that(state: State, op: Op) -> list[Column]:
    return [(x, y) for x, y in product(range(10), repeat=2) if column_state(x, y, op) is state]


def draw_chain(rng: random.Random, depth: int, width: int, deciding: State, op: Op) -> list[Column]:
    passing = [rng.choice(_columns_that(State.PASSES, op)) for _ in range(depth - 1)]
    tail = [(rng.randrange(10), rng.randrange(10)) for _ in range(width - depth - 1)]
    return [rng.choice(_FIRST_COLUMNS[op]), *passing, rng.choice(_columns_that(deciding, op)), *tail]


def join_columns(columns: list[Column], op: Op) -> Problem:
    x, y = (int("".join(map(str, digits))) for digits in zip(*columns, strict=True))
    return Problem(x, y, op)


def _pair(
    rng: random.Random,
    base: list[Column],
    column: int,
    side: Side,
    allowed: list[Column],
    split: Split,
    op: Op,
    control: bool,
    digit: int = 0,
) -> Pair | None:
    kept = 1 - SIDES.index(side)
    options = [option for option in allowed if option[kept] == base[column][kept] and option != base[column]]
    if not options:
        return None
    source = [*base[:column], rng.choice(options), *base[column + 1 :]]
    pair = Pair(join_columns(base, op), join_columns(source, op), control, digit)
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
    while len(found) < count:
        item = draw(rng, len(found))
        if item is not None and item not in found:
            found[item], misses = None, 0
        elif (misses := misses + 1) > _PATIENCE:
            raise CarrylensError(
                f"The {split} set has only about {len(found)} {what}, and {count} were asked for. "
                "Ask for fewer, or for more digits."
            )
    return list(found)
