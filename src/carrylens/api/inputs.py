"""The forms in which the public calls take problems, pairs, heads and plans."""

import os
import warnings
from collections.abc import Collection, Iterable, Sequence
from typing import Any, TypeVar, cast, get_args

from carrylens.arithmetic.problem import Pair, Problem, as_pair, as_problem
from carrylens.arithmetic.reader import Reading, read_pairs, read_problems
from carrylens.editing.places import Place
from carrylens.errors import CarrylensError, CarrylensWarning
from carrylens.heads import Head
from carrylens.patching.pairs import Method, Where
from carrylens.repair.plan import Plan
from carrylens.sites import SITES

PathLike = str | os.PathLike[str]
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
    """Each pair once, since a repeat would only make an interval too narrow."""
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
    """As this tokenizer sees them. With `skipping`, as for a file, one that is then no pair is left out."""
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


def as_heads(heads: str | Sequence[str]) -> list[Head]:
    names = heads.replace(",", " ").split() if isinstance(heads, str) else heads
    return _not_empty(list(dict.fromkeys(Head.parse(name) for name in names)), "heads")


def as_place(at: Any) -> Where:
    listed = [at] if isinstance(at, str) else list(at) if isinstance(at, list | tuple) else []
    names = tuple(each for each in listed if isinstance(each, str))
    if len(listed) == 1 and names in (("all",), ("last",), ("changed",)):
        return cast(Where, listed[0])
    if "all" in names or "changed" in names:
        raise CarrylensError("all and changed cannot be joined with other places. Give one of them alone.")
    numbers = [each for each in listed if not isinstance(each, str)] if names else at
    if names and not numbers:
        return names
    if not (place := Place.of(numbers)).is_fixed:
        raise CarrylensError("A patch has the same place in every pair. Give names, or numbers such as range(4, 9).")
    return (*names, *(part for part in place.parts if isinstance(part, int)))


def as_plan(plan: Plan | PathLike) -> Plan:
    return plan if isinstance(plan, Plan) else Plan.load(plan)


def check_choice(value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise CarrylensError(f"{value!r} is not a choice here. Choose one of {', '.join(choices)}.")


def check_sweep(site: str, method: str, candidates: int) -> None:
    check_choice(site, SITES)
    check_choice(method, get_args(Method))
    if candidates < 1:
        raise CarrylensError(f"A screen with {candidates} candidates would patch nothing. Ask for at least 1.")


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
