"""Problems and pairs of sums for the public calls: sampled, or in the forms in which a user gives them."""

import os
import warnings
from collections.abc import Iterable, Sequence
from typing import TypeVar, get_args

from carrylens.addition.arithmetic.notation import MAX_DIGITS, Op
from carrylens.addition.arithmetic.problem import Pair, Problem, as_pair, as_problem
from carrylens.addition.arithmetic.reader import Reading, read_pairs, read_problems
from carrylens.addition.arithmetic.sampling import Split, both_kinds, carry_pairs, chain_problems, uniform_problems
from carrylens.addition.repair.plan import Plan
from carrylens.errors import CarrylensError, CarrylensWarning, check_choice, check_size
from carrylens.sites import Head, as_heads
from carrylens.storage import PathLike

ProblemLike = Problem | str
Problems = PathLike | Iterable[ProblemLike] | Reading[Problem]
Item = TypeVar("Item")
_SKIPS_SHOWN = 5


def as_problems(problems: Problems) -> list[Problem]:
    if isinstance(problems, Reading):
        return _warned(problems)
    if isinstance(problems, str | os.PathLike):
        return _warned(read_problems(problems))
    return _not_empty([as_problem(problem) for problem in problems], "problems")


def as_pairs(
    pairs: PathLike | Iterable[tuple[ProblemLike, ProblemLike]], digit: int, encoding: str | None
) -> list[Pair]:
    """Return each pair once, since a repeat would only make an interval too narrow."""
    if isinstance(pairs, str | os.PathLike):
        found = _warned(read_pairs(pairs, digit, encoding))
    else:
        found = _not_empty([as_pair(as_problem(base), as_problem(source), digit) for base, source in pairs], "pairs")
    losing = [pair for pair in found if pair.base.carries_into(digit) > pair.source.carries_into(digit)]
    gaining = [pair for pair in found if pair.base.carries_into(digit) < pair.source.carries_into(digit)]
    if losing and gaining:
        raise CarrylensError(
            f"The pairs run in both directions: in {gaining[0].base},{gaining[0].source} only the source carries, and "
            f"in {losing[0].base},{losing[0].source} only the base. Giving a carry and taking one away have other "
            "effects, so swap the columns of one kind, or trace each kind by itself."
        )
    return list(dict.fromkeys(found))


def pairs_in_groups(pairs: Sequence[Pair], group: int, skipping: bool) -> list[Pair]:
    """Return the pairs as this tokenizer sees them.

    With `skipping`, as for a file, one that is then no pair is left out.
    """
    kept = []
    reasons = []
    for pair in pairs:
        try:
            kept.append(pair.in_groups(group))
        except CarrylensError as reason:
            reasons.append(reason)
    if reasons and not (skipping and kept):
        raise reasons[0]
    if reasons:
        warnings.warn(f"Skipped {len(reasons)} of the pairs. {reasons[0]}", CarrylensWarning, stacklevel=3)
    return kept


def check_digit(digit: int, width: int = MAX_DIGITS) -> None:
    if not 1 <= digit <= width:
        raise CarrylensError(f"An answer has no digit {digit}. Count them from 1, from the left.")


def some_heads(heads: str | Sequence[str]) -> list[Head]:
    return _not_empty(as_heads(heads), "heads")


def as_plan(plan: Plan | PathLike) -> Plan:
    return plan if isinstance(plan, Plan) else Plan.load(plan)


def _not_empty(items: list[Item], what: str) -> list[Item]:
    if not items:
        raise CarrylensError(f"No {what} were given. Give at least one.")
    return items


def _warned(reading: Reading[Item]) -> list[Item]:
    notes = [f"Skipped line {line}: {reason}" for line, reason in reading.skipped[:_SKIPS_SHOWN]]
    if len(reading.skipped) > _SKIPS_SHOWN:
        notes.append(f"Skipped {len(reading.skipped) - _SKIPS_SHOWN} more lines.")
    for note in notes + reading.warnings:
        warnings.warn(note, CarrylensWarning, stacklevel=4)
    return reading.items


def sample_problems(
    count: int,
    *,
    depth: int | None = None,
    carry: bool | None = None,
    width: int | None = None,
    op: Op = "+",
    split: Split = "test",
    seed: int = 0,
    group: int = 1,
) -> list[Problem]:
    """Sample so many problems of one `depth`: with a `carry`, without, or both by turns. Without it, uniform ones.

    `depth` and `width` count columns, each of `group` digits.
    """
    _check(count, split, group)
    if depth is not None and carry is not None:
        return chain_problems(depth, carry, count, split, seed, width, op, group=group)
    if depth is not None:
        return both_kinds(depth, -(-count // 2), split, seed, width, op, group=group)[:count]
    if width is None or carry is not None:
        raise CarrylensError("Give a depth for CC and OC problems, or only a width for uniform ones.")
    return uniform_problems(width, count, split, seed, op, group=group)


def sample_pairs(
    count: int,
    *,
    depth: int = 1,
    width: int | None = None,
    op: Op = "+",
    split: Split = "find",
    seed: int = 0,
    group: int = 1,
) -> list[tuple[Problem, Problem]]:
    """Sample `(base, source)` pairs that differ in one digit of the deciding column. Only the source carries."""
    _check(count, split, group)
    return [(pair.base, pair.source) for pair in carry_pairs(depth, count, split, seed, width, op, group=group)]


def _check(count: int, split: Split, group: int) -> None:
    check_choice(split, get_args(Split))
    check_size("count", count)
    if group not in (1, 2, 3):
        raise CarrylensError(f"A column cannot hold {group} digits. Choose 1, 2 or 3.")
