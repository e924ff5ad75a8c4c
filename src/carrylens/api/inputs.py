"""The forms in which the public calls take problems, pairs, heads and plans."""

import os
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from carrylens.arithmetic.files.reader import Reading, read_pairs, read_problems
from carrylens.arithmetic.problem import Pair, Problem
from carrylens.engine.settings import DEFAULT_MODEL, Loading, Prompting
from carrylens.errors import CarrylensError, CarrylensWarning
from carrylens.heads import Head
from carrylens.repair.plan import Plan

PathLike = str | os.PathLike[str]
ProblemLike = Problem | str
Item = TypeVar("Item")

_SKIPS_SHOWN = 5


def as_problem(problem: ProblemLike) -> Problem:
    return problem if isinstance(problem, Problem) else Problem.parse(str(problem))


def as_problems(problems: PathLike | Iterable[ProblemLike]) -> list[Problem]:
    if isinstance(problems, str | os.PathLike):
        return _warned(read_problems(problems))
    return _not_empty([as_problem(problem) for problem in problems], "problems")


def as_pairs(pairs: PathLike | Iterable[tuple[ProblemLike, ProblemLike]]) -> list[Pair]:
    if isinstance(pairs, str | os.PathLike):
        return _warned(read_pairs(pairs))
    return _not_empty([Pair(as_problem(base), as_problem(source)) for base, source in pairs], "pairs")


def as_heads(heads: str | Sequence[str]) -> list[Head]:
    names = heads.replace(",", " ").split() if isinstance(heads, str) else heads
    return _not_empty(list(dict.fromkeys(Head.parse(name) for name in names)), "heads")


def as_plan(plan: Plan | PathLike) -> Plan:
    return plan if isinstance(plan, Plan) else Plan.load(plan)


def prompting_for(plans: Sequence[Plan], prompting: Prompting | None) -> Prompting | None:
    """A plan brings its own prompt; one that is given as well must be the same."""
    if not plans:
        return prompting
    chosen = prompting or plans[0].prompting
    for plan in plans:
        plan.check_prompting(chosen)
    return chosen


def model_for(plans: Sequence[Plan], model: Any, loading: Loading | None) -> tuple[Any, Loading | None]:
    """Without a model, the plan's, at the revision that it was calibrated on."""
    if not plans:
        return DEFAULT_MODEL if model is None else model, loading
    plan, loading = plans[0], loading or Loading()
    model = plan.model if model is None else model
    is_same_id = isinstance(model, str) and model == plan.model and not Path(model).is_dir()
    return model, replace(loading, revision=loading.revision or plan.revision) if is_same_id else loading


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
