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

from carrylens.arithmetic.problem import MAX_DIGITS, SIDES, Pair, Problem, Side, State, column_state
from carrylens.errors import CarrylensError

Split = Literal["find", "tune", "test"]
SPLITS: tuple[Split, ...] = ("find", "tune", "test")
MAX_DEPTH = 15

Item = TypeVar("Item", bound=Hashable)
Column = tuple[int, int]

# After this many draws in a row that bring nothing new, the space has run out.
_PATIENCE = 20_000
# A first column that sums to at most 8 cannot overflow, so the first digit written is its own.
_FIRST_COLUMNS = [(x, y) for x, y in product(range(1, 10), repeat=2) if x + y <= 8]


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
    depth: int, carry: bool, count: int, split: Split, seed: int = 0, width: int | None = None
) -> list[Problem]:
    """CC problems (`carry`) or OC problems of one depth."""
    digits = check_depth(depth, width)
    state = State.GENERATES if carry else State.KILLS

    def draw(rng: random.Random, _index: int) -> Problem | None:
        problem = _join(_chain(rng, depth, digits, state))
        return problem if split_of(problem) == split else None

    return _distinct(draw, count, f"{'CC' if carry else 'OC'}{depth} problems of {digits} digits", split, seed)


def carry_pairs(depth: int, count: int, split: Split, seed: int = 0, width: int | None = None) -> list[Pair]:
    """An OC base and a CC source that differ in the deciding column, in x and in y by turns."""
    digits = check_depth(depth, width)

    def draw(rng: random.Random, index: int) -> Pair | None:
        base = _chain(rng, depth, digits, State.KILLS)
        return _pair(rng, base, depth, SIDES[index % 2], _columns_that(State.GENERATES), split)

    return _distinct(draw, count, f"depth-{depth} pairs of {digits} digits", split, seed)


def fetch_pairs(side: Side, count: int, split: Split, seed: int = 0, width: int = 3) -> list[Pair]:
    """Pairs that differ in the first column itself: patching them finds the heads that fetch a column's digits."""

    def draw(rng: random.Random, _index: int) -> Pair | None:
        return _pair(rng, _chain(rng, 1, width, State.KILLS), 0, side, _FIRST_COLUMNS, split)

    return _distinct(draw, count, f"{side}-side fetch pairs of {width} digits", split, seed)


def uniform_problems(width: int, count: int, split: Split, seed: int = 0, y_width: int | None = None) -> list[Problem]:
    """Sums of two numbers drawn uniformly from those with `width` digits (or `y_width` for y)."""
    widths = (width, width if y_width is None else y_width)
    if not all(1 <= digits <= MAX_DIGITS for digits in widths):
        raise CarrylensError(f"A length of {width} digits is out of range. Choose 1 to {MAX_DIGITS}.")

    def draw(rng: random.Random, _index: int) -> Problem | None:
        x, y = (rng.randrange(10 ** (digits - 1), 10**digits) for digits in widths)
        return Problem(x, y) if split_of(Problem(x, y)) == split else None

    return _distinct(draw, count, f"sums of {widths[0]} and {widths[1]} digits", split, seed)


@cache
def _columns_that(state: State) -> list[Column]:
    return [(x, y) for x, y in product(range(10), repeat=2) if column_state(x, y) is state]


def _chain(rng: random.Random, depth: int, width: int, deciding: State) -> list[Column]:
    passing = [rng.choice(_columns_that(State.PASSES)) for _ in range(depth - 1)]
    tail = [(rng.randrange(10), rng.randrange(10)) for _ in range(width - depth - 1)]
    return [rng.choice(_FIRST_COLUMNS), *passing, rng.choice(_columns_that(deciding)), *tail]


def _join(columns: list[Column]) -> Problem:
    x, y = (int("".join(map(str, digits))) for digits in zip(*columns, strict=True))
    return Problem(x, y)


def _pair(
    rng: random.Random, base: list[Column], column: int, side: Side, allowed: list[Column], split: Split
) -> Pair | None:
    kept = 1 - SIDES.index(side)
    options = [option for option in allowed if option[kept] == base[column][kept] and option != base[column]]
    if not options:
        return None
    pair = Pair(_join(base), _join([*base[:column], rng.choice(options), *base[column + 1 :]]))
    return pair if split_of(pair.base) == split_of(pair.source) == split else None


def _distinct(
    draw: Callable[[random.Random, int], Item | None], count: int, what: str, split: Split, seed: int
) -> list[Item]:
    if count < 1:
        raise CarrylensError(f"Cannot sample {count} {what}. Ask for at least 1.")
    rng = random.Random(f"{what}/{split}/{seed}")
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
