"""Single experiments. `model` is a hub id, a folder, an opened model, or a loaded model with its `tokenizer`."""

import os
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, get_args

import pandas as pd

from carrylens.addition.arithmetic.problem import At, Problem
from carrylens.addition.arithmetic.sampling import MAX_DEPTH, both_kinds, carry_pairs, check_depth, uniform_problems
from carrylens.addition.arithmetic.signs import Op
from carrylens.addition.evidence.carry import is_aligned
from carrylens.addition.figures.attention import staircase_figure
from carrylens.addition.figures.first_digits import ablation_figure, behaviour_figure
from carrylens.addition.figures.maps import map_figure, map_table
from carrylens.addition.opening import SumOpening
from carrylens.addition.repair.settings import check_strength
from carrylens.api.inputs import PathLike, check_choice, check_sweep
from carrylens.api.results import Result
from carrylens.api.sum_inputs import ProblemLike, Problems, as_heads, as_pairs, as_problems, pairs_in_groups
from carrylens.batching import grouped
from carrylens.engine.settings import Loading
from carrylens.errors import CarrylensError, CarrylensWarning, check_size
from carrylens.methods.editing.edits import Edits, Names, as_components, as_edits
from carrylens.methods.patching.pairs import Method, in_words, warn_of_idle_freezes
from carrylens.outputs import input_paths
from carrylens.progress import meter
from carrylens.prompting import Prompting
from carrylens.report.drawing import Figure
from carrylens.sites import SiteName, has_heads, place_name


def trace(
    model: Any,
    *,
    pairs: PathLike | Iterable[tuple[ProblemLike, ProblemLike]] | None = None,
    depth: int = 1,
    count: int = 32,
    width: int | None = None,
    op: Op = "+",
    site: SiteName = "value",
    at: At = "digit",
    method: Method = "screen",
    candidates: int = 12,
    heads: Names = (),
    digit: int = 1,
    freeze: Names = (),
    seed: int = 0,
    encoding: str | None = None,
    edits: Edits = (),
    tokenizer: Any = None,
    prompting: Prompting | None = None,
    loading: Loading | None = None,
    quiet: bool = False,
) -> Result:
    """Return the effect of patching each head, or each layer, over `pairs` or over `count` sampled pairs of one depth.

    `heads` are patched exactly, in place of all. `digit` is the one of the answer that is traced, counted from 1. The
    components in `freeze` keep the base's activations. The summary lists the exact values first, largest first.
    """
    check_sweep(site, method, candidates)
    check_choice(at, get_args(At))
    check_size("count", count)
    if digit < 1:
        raise CarrylensError(f"An answer has no digit {digit}. Count them from 1, from the left.")
    sample = partial(carry_pairs, depth, count, "find", seed, width, op, digit=digit - 1)
    chosen = sample() if pairs is None else as_pairs(pairs, digit - 1, encoding)
    named = as_components(heads, site) if heads else ()
    frozen = as_components(freeze) if freeze else ()
    if others := [component for component in named if component.site != site]:
        raise CarrylensError(f"{others[0]} is not at the {site} site. Add --site {others[0].site}, or leave it out.")
    warn_of_idle_freezes(site, named, frozen)
    opening = SumOpening(model, tokenizer, prompting, loading, edits=as_edits(edits))
    if pairs is None:
        chosen = sample(group=opening.group)
    else:
        chosen = pairs_in_groups(chosen, opening.group, isinstance(pairs, str | os.PathLike))
    from carrylens.addition.sums.tracing import tokenized

    with opening.open([pair.base for pair in chosen]) as (opened, engine), meter("Patching", quiet) as progress:
        first_pair = None if pairs is None else tokenized(engine, chosen[:1], "probability").first_pair
        if first_pair:
            progress.say("\n".join(in_words(first_pair)))
        how: dict[str, Any] = {"site": site, "at": at, "frozen": frozen, "method": method, "candidates": candidates}
        rows = opened.sums.patch(chosen, named, **how, advance=progress.advance)
    _warn_if_lost(rows["on_task"].mean())
    summary = map_table(rows, []).sort_values(["exact", "value"], ascending=False, ignore_index=True)
    if not has_heads(site):
        summary["head"] = None
    if site != "neuron":
        return Result(rows, replace(map_figure(rows), table=summary), input_paths(pairs), first_pair)
    named_rows = rows.assign(leader=[place_name(site, *at) for at in zip(rows["layer"], rows["head"], strict=True)])
    figure = Figure.of_means(
        "neurons", "The leading neurons", "Exact patches.", named_rows, by="leader", column="effect"
    )
    rows, summary = (table.rename(columns={"head": "neuron"}) for table in (rows, summary))
    return Result(rows, replace(figure, table=summary), input_paths(pairs), first_pair)


def behaviour(
    model: Any,
    *,
    depths: int | Sequence[int] = (1, 2, 3, 4),
    count: int = 50,
    width: int | None = None,
    op: Op = "+",
    seed: int = 0,
    edits: Edits = (),
    tokenizer: Any = None,
    prompting: Prompting | None = None,
    loading: Loading | None = None,
    quiet: bool = False,
) -> Result:
    """Return the first digit's accuracy and probabilities on `count` CC and as many OC problems of each depth."""
    check_size("count", count)
    if not (listed := [depths] if isinstance(depths, int) else list(dict.fromkeys(depths))):
        raise CarrylensError("No depths were given. Give at least one.")
    for depth in listed:
        check_depth(depth, width)
    opening = SumOpening(model, tokenizer, prompting, loading, edits=as_edits(edits))
    groups = [both_kinds(depth, count, "test", seed, width, op, opening.group) for depth in listed]
    widest = [problems[0] for problems in groups]
    tables = []
    with opening.open(widest) as (opened, _), meter("Scoring", quiet) as progress:
        for problems in groups:
            tables.append(opened.sums.first_digits(problems))
            progress.advance(problems[0].width / sum(problem.width for problem in widest))
    rows = pd.concat(tables, ignore_index=True)
    return Result(rows, behaviour_figure(rows))


def ablate(
    model: Any,
    heads: str | Sequence[str],
    *,
    problems: Problems | None = None,
    depth: int = 1,
    count: int = 50,
    width: int | None = None,
    op: Op = "+",
    strength: float = 0.6,
    renormalise: bool = False,
    seed: int = 0,
    edits: Edits = (),
    tokenizer: Any = None,
    prompting: Prompting | None = None,
    loading: Loading | None = None,
) -> Result:
    """Zero, mean and resample ablation and re-weighting of `heads` at the deciding column, beside random heads.

    They are scored on `problems`, a file or a list, or else on `count` sampled ones of each kind.
    """
    check_strength(strength)
    check_size("count", count)
    named = as_heads(heads)
    check_depth(depth, width)
    given = [] if problems is None else sorted(set(as_problems(problems)), key=str)
    opening = SumOpening(model, tokenizer, prompting, loading, edits=as_edits(edits))
    if given:
        chosen = _with_a_chain([problem.in_groups(opening.group) for problem in given])
    else:
        chosen = both_kinds(depth, count, "test", seed, width, op, opening.group)
    alike = grouped(chosen, lambda problem: (problem.deciding(0), problem.width, problem.op)).values()
    with opening.open(chosen) as (opened, _):
        tables = [
            opened.sums.ablate([chosen[at] for at in group], named, strength, renormalise, seed) for group in alike
        ]
    rows = pd.concat(tables, ignore_index=True)
    _warn_if_lost(is_aligned(rows[rows["method"] == "baseline"]).mean())
    return Result(rows, ablation_figure(rows), input_paths(problems))


def attention(
    model: Any,
    heads: str | Sequence[str],
    *,
    width: int = 6,
    count: int = 32,
    op: Op = "+",
    seed: int = 0,
    edits: Edits = (),
    tokenizer: Any = None,
    prompting: Prompting | None = None,
    loading: Loading | None = None,
) -> Result:
    """Return the staircase score: which columns `heads` look at, counted from the one being written."""
    check_size("count", count)
    chosen = as_heads(heads)
    opening = SumOpening(model, tokenizer, prompting, loading, edits=as_edits(edits))
    problems = uniform_problems(width, count, "test", seed, op, opening.group)
    with opening.open(problems) as (opened, _):
        rows = opened.sums.staircase(problems, chosen)
    return Result(rows, staircase_figure(rows))


def _with_a_chain(problems: Sequence[Problem]) -> list[Problem]:
    """Return those whose first digit is their first column's, and is decided by a column within reach."""
    fit = [
        problem
        for problem in problems
        if problem.kind != "none" and len(problem.answer) == problem.digits and int(problem.kind[2:]) <= MAX_DEPTH
    ]
    why = f"an answer as long as its longer operand, whose first digit's carry is decided within {MAX_DEPTH} columns"
    if not fit:
        raise CarrylensError(f"None of the problems can be ablated. Each needs {why}, as 44+28 has.")
    if len(fit) < len(problems):
        first = next(problem for problem in problems if problem not in fit)
        message = f"{len(problems) - len(fit)} of the problems are left out, the first being {first}. Each needs {why}."
        warnings.warn(message, CarrylensWarning, stacklevel=3)
    return fit


def _warn_if_lost(on_task: float) -> None:
    """A carry's effect means little in a model that writes neither the digit with it nor the one without."""
    if on_task < 0.5:
        warnings.warn(
            f"The untouched model's first digit is right, carry aside, in only {on_task:.0%} of these problems, so the "
            "result may be noise. Check the template, or try more shots, fewer digits or another model.",
            CarrylensWarning,
            stacklevel=3,
        )
