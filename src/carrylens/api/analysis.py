"""Single experiments. `model` is a hub id, a folder, or a loaded model with its `tokenizer`."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, get_args

import pandas as pd

from carrylens.api.inputs import PathLike, ProblemLike, as_heads, as_pairs
from carrylens.api.results import Result
from carrylens.arithmetic.problem import Op
from carrylens.arithmetic.sampling import both_kinds, carry_pairs, uniform_problems
from carrylens.engine.contrast import Place
from carrylens.engine.loading import open_engine
from carrylens.engine.settings import SITES_WITHOUT_HEADS, At, Loading, Method, Prompting, TraceSite
from carrylens.engine.sweep import sweep
from carrylens.errors import CarrylensError, CarrylensWarning
from carrylens.experiments import ablation, staircase
from carrylens.experiments import behaviour as first_digits
from carrylens.experiments.tracing import effects_table
from carrylens.progress import meter
from carrylens.repair.settings import check_strength
from carrylens.report.carry_figures import ablation_figure, behaviour_figure, map_figure, map_table, staircase_figure


def trace(
    model: Any,
    *,
    pairs: PathLike | Iterable[tuple[ProblemLike, ProblemLike]] | None = None,
    depth: int = 1,
    count: int = 32,
    width: int | None = None,
    op: Op = "+",
    site: TraceSite = "value",
    at: At = "digit",
    method: Method = "screen",
    candidates: int = 12,
    freeze: str | Sequence[str] = (),
    seed: int = 0,
    tokenizer: Any = None,
    prompting: Prompting | None = None,
    loading: Loading | None = None,
    quiet: bool = False,
) -> Result:
    """The effect of patching each head, or each layer, over `pairs` or over `count` sampled pairs of one depth.

    The summary lists the exact values first, largest first. The outputs of the heads in `freeze` stay the base's.
    """
    for value, choices in ((site, TraceSite), (at, At), (method, Method)):
        if value not in get_args(choices):
            raise CarrylensError(f"{value!r} is not a choice here. Choose one of {', '.join(get_args(choices))}.")
    if candidates < 1:
        raise CarrylensError(f"A screen with {candidates} candidates would patch nothing. Ask for at least 1.")
    chosen = carry_pairs(depth, count, "find", seed, width, op) if pairs is None else as_pairs(pairs)
    frozen = as_heads(freeze) if freeze else []
    place = Place(site, at, tuple(("head", head) for head in frozen))
    problems = [pair.base for pair in chosen]
    with open_engine(model, tokenizer, prompting, loading, problems) as engine, meter("Patching", quiet) as progress:
        engine.check_heads(frozen)
        effects = engine.budget.within(lambda: sweep(engine, chosen, place, method, candidates, progress.advance))
    _warn_if_lost(float(effects.on_task.float().mean()))
    rows = effects_table(chosen, effects, place)
    summary = map_table(rows, []).sort_values(["exact", "value"], ascending=False, ignore_index=True)
    if site in SITES_WITHOUT_HEADS:
        summary["head"] = None
    return Result(rows, replace(map_figure(rows), table=summary))


def behaviour(
    model: Any,
    *,
    depths: int | Sequence[int] = (1, 2, 3, 4),
    count: int = 50,
    width: int | None = None,
    op: Op = "+",
    seed: int = 0,
    tokenizer: Any = None,
    prompting: Prompting | None = None,
    loading: Loading | None = None,
    quiet: bool = False,
) -> Result:
    """The first digit's accuracy and probabilities on `count` CC and as many OC problems of each depth."""
    groups = [
        both_kinds(depth, count, "test", seed, width, op) for depth in ([depths] if isinstance(depths, int) else depths)
    ]
    if not groups:
        raise CarrylensError("No depths were given. Give at least one.")
    tables, widest = [], [problems[0] for problems in groups]
    with open_engine(model, tokenizer, prompting, loading, widest) as engine, meter("Scoring", quiet) as progress:
        for problems in groups:
            tables.append(engine.budget.within(partial(first_digits.behaviour, engine, problems)))
            progress.advance(problems[0].width / sum(problem.width for problem in widest))
    rows = pd.concat(tables, ignore_index=True)
    return Result(rows, behaviour_figure(rows))


def ablate(
    model: Any,
    heads: str | Sequence[str],
    *,
    depth: int = 1,
    count: int = 50,
    width: int | None = None,
    op: Op = "+",
    strength: float = 0.6,
    renormalise: bool = False,
    seed: int = 0,
    tokenizer: Any = None,
    prompting: Prompting | None = None,
    loading: Loading | None = None,
) -> Result:
    """Zero, mean and resample ablation and re-weighting of `heads` at the deciding column, beside random heads."""
    check_strength(strength)
    chosen, problems = as_heads(heads), both_kinds(depth, count, "test", seed, width, op)
    donors = both_kinds(depth, ablation.DONORS, "tune", seed, width, op)
    with open_engine(model, tokenizer, prompting, loading, problems) as engine:
        rows = engine.budget.within(
            lambda: ablation.ablation(engine, problems, donors, chosen, strength, renormalise=renormalise, seed=seed)
        )
    untouched = rows[rows["method"] == "baseline"]
    _warn_if_lost((untouched["first_digit"] | untouched["flipped"]).mean())
    return Result(rows, ablation_figure(rows))


def attention(
    model: Any,
    heads: str | Sequence[str],
    *,
    width: int = 6,
    count: int = 32,
    op: Op = "+",
    seed: int = 0,
    tokenizer: Any = None,
    prompting: Prompting | None = None,
    loading: Loading | None = None,
) -> Result:
    """The staircase score: which columns `heads` look at, counted from the one being written."""
    chosen, problems = as_heads(heads), uniform_problems(width, count, "test", seed, op=op)
    with open_engine(model, tokenizer, prompting, loading, problems) as engine:
        rows = engine.budget.within(lambda: staircase.staircase(engine, problems, chosen))
    return Result(rows, staircase_figure(rows))


def _warn_if_lost(on_task: float) -> None:
    """A carry's effect means little in a model that writes neither the digit with it nor the one without."""
    if on_task < 0.5:
        warnings.warn(
            f"The untouched model's first digit is right, carry aside, in only {on_task:.0%} of these problems, so the "
            "result may be noise. Check the template, or try more shots, fewer digits or another model.",
            CarrylensWarning,
            stacklevel=3,
        )
