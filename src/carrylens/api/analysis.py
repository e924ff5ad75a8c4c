"""Single experiments on sums, and the check of what works for one model on one device."""

import os
import platform
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, get_args

import pandas as pd

from carrylens.addition.arithmetic.notation import Op
from carrylens.addition.arithmetic.problem import At, Problem
from carrylens.addition.arithmetic.sampling import MAX_DEPTH, both_kinds, carry_pairs, check_depth, uniform_problems
from carrylens.addition.carry_heads import CarryHeads
from carrylens.addition.figures import ablation_figures, behaviour_figure, map_figure, staircase_figure
from carrylens.addition.opening import SumOpening
from carrylens.addition.repair.plan import check_strength
from carrylens.api.patching import check_sweep, site_and_dictionaries
from carrylens.api.results import Result
from carrylens.api.sum_inputs import (
    ProblemLike,
    Problems,
    as_pairs,
    as_problems,
    check_digit,
    pairs_in_groups,
    some_heads,
)
from carrylens.batching import grouped
from carrylens.engine.dictionaries import Dictionaries, Dictionary
from carrylens.engine.settings import Loading
from carrylens.errors import CarrylensError, CarrylensWarning, check_choice, check_size
from carrylens.methods.editing.edits import Edits, Names, as_components, as_edits
from carrylens.methods.patching.pairs import Method, pair_in_words, warn_of_idle_freezes
from carrylens.progress import meter
from carrylens.prompting import Prompting
from carrylens.sites import MANY, USUAL_SITES, SiteName
from carrylens.storage import PathLike, as_json, input_paths
from carrylens.study.record import Record


def trace(
    model: Any,
    *,
    pairs: PathLike | Iterable[tuple[ProblemLike, ProblemLike]] | None = None,
    depth: int = 1,
    count: int = 32,
    width: int | None = None,
    op: Op = "+",
    site: SiteName | Dictionary = "value",
    at: At = "digit",
    method: Method = "screen",
    candidates: int = 12,
    heads: Names = (),
    digit: int = 1,
    freeze: Names = (),
    seed: int = 0,
    encoding: str | None = None,
    edits: Edits = (),
    dictionary: Dictionaries = (),
    tokenizer: Any = None,
    prompting: Prompting | None = None,
    loading: Loading | None = None,
    quiet: bool = False,
) -> Result:
    """Return the effect of patching each head, or each layer, over `pairs` or over `count` sampled pairs of one depth.

    `heads` are patched exactly, in place of all. `digit` is the one of the answer that is traced, counted from 1. The
    components in `freeze` keep the base's activations. The summary lists the exact values first, largest first.
    """
    site, dictionaries = site_and_dictionaries(site, dictionary)
    check_sweep(site, method, candidates)
    check_choice(at, get_args(At))
    check_size("count", count)
    check_digit(digit)
    sample = partial(carry_pairs, depth, count, "find", seed, width, op, digit=digit - 1)
    chosen = sample() if pairs is None else as_pairs(pairs, digit - 1, encoding)
    named = as_components(heads, site) if heads else ()
    frozen = as_components(freeze) if freeze else ()
    if others := [component for component in named if component.site != site]:
        raise CarrylensError(f"{others[0]} is not at the {site} site. Add --site {others[0].site}, or leave it out.")
    warn_of_idle_freezes(site, named, frozen)
    opening = SumOpening(model, tokenizer, prompting, loading, dictionaries=dictionaries, edits=as_edits(edits))
    if pairs is None:
        chosen = sample(group=opening.group)
    else:
        chosen = pairs_in_groups(chosen, opening.group, isinstance(pairs, str | os.PathLike))
    from carrylens.addition.sums.digits import as_task, carry_patches
    from carrylens.methods.patching.tokens import TokenizedTask

    with opening.open([pair.base for pair in chosen]) as (opened, engine), meter("Patching", quiet) as progress:
        task = as_task(opened, chosen)
        first_pair = None if pairs is None else TokenizedTask.of(task.select([0]), engine.source).first_pair
        if first_pair:
            progress.say("\n".join(pair_in_words(first_pair)))
        how: dict[str, Any] = {"site": site, "at": at, "method": method, "candidates": candidates}
        rows = carry_patches(opened, task, map(str, named), progress.advance, frozen=list(map(str, frozen)), **how)
    _warn_if_lost(rows["on_task"].mean())
    figure = map_figure(rows)
    if site in MANY:
        rows = rows.rename(columns={"head": site})
    return Result(rows, lambda: figure, input_paths(pairs), first_pair)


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
    from carrylens.addition.sums.digits import first_digits

    tables = []
    with opening.open(widest) as (opened, _), meter("Scoring", quiet) as progress:
        for problems in groups:
            tables.append(first_digits(opened, problems))
            progress.advance(problems[0].width / sum(problem.width for problem in widest))
    rows = pd.concat(tables, ignore_index=True)
    return Result(rows, partial(behaviour_figure, rows.copy()))


def ablate(
    model: Any,
    heads: str | Sequence[str],
    *,
    problems: Problems | None = None,
    depth: int = 1,
    count: int = 50,
    width: int | None = None,
    op: Op = "+",
    digit: int = 1,
    strength: float = 0.6,
    renormalise: bool = False,
    seed: int = 0,
    edits: Edits = (),
    tokenizer: Any = None,
    prompting: Prompting | None = None,
    loading: Loading | None = None,
) -> Result:
    """Zero, mean and resample ablation and re-weighting of `heads` at the deciding column, beside random heads.

    They are scored on `problems`, a file or a list, or else on `count` sampled ones of each kind. `digit` is the one of
    the answer that is scored, counted from 1.
    """
    check_digit(digit)
    check_strength(strength)
    check_size("count", count)
    named = some_heads(heads)
    check_depth(depth, width)
    given = [] if problems is None else sorted(set(as_problems(problems)), key=str)
    opening = SumOpening(model, tokenizer, prompting, loading, edits=as_edits(edits))
    if given:
        chosen = _with_a_chain([problem.in_groups(opening.group) for problem in given], digit - 1)
    else:
        chosen = both_kinds(depth, count, "test", seed, width, op, opening.group, digit - 1)
    alike = grouped(chosen, lambda problem: (problem.deciding(digit - 1), problem.width, problem.op)).values()
    from carrylens.addition.sums.digits import ablations

    with opening.open(chosen) as (opened, _):
        tables = [
            ablations(opened, [chosen[at] for at in group], named, strength, renormalise, seed, digit - 1)
            for group in alike
        ]
    rows = pd.concat(tables, ignore_index=True)
    _warn_if_lost(rows.query("method == 'baseline'").eval("first_digit or flipped").mean())
    chart, _ = ablation_figures(rows)
    return Result(rows, lambda: chart, input_paths(problems))


def attention(
    model: Any,
    heads: str | Sequence[str],
    *,
    width: int = 6,
    digit: int | None = None,
    count: int = 32,
    op: Op = "+",
    seed: int = 0,
    edits: Edits = (),
    tokenizer: Any = None,
    prompting: Prompting | None = None,
    loading: Loading | None = None,
) -> Result:
    """Return the staircase score: which columns `heads` look at, counted from the one being written.

    It is a mean over the answer's digits, unless `digit` names one by its column, counted from 1.
    """
    check_digit(1 if digit is None else digit, width)
    check_size("count", count)
    chosen = some_heads(heads)
    opening = SumOpening(model, tokenizer, prompting, loading, edits=as_edits(edits))
    problems = uniform_problems(width, count, "test", seed, op, opening.group)
    from carrylens.addition.sums.attention import staircases

    with opening.open(problems) as (opened, _):
        rows = staircases(opened, problems, chosen, digit and digit - 1)
    return Result(rows, partial(staircase_figure, rows.copy(), digit is not None))


def _with_a_chain(problems: Sequence[Problem], column: int) -> list[Problem]:
    """Return those whose digits are their columns', and in which this one's carry is decided within reach."""
    fit = [
        problem
        for problem in problems
        if len(problem.answer) == problem.digits
        and 0 < (problem.deciding(column) or column) - column <= MAX_DEPTH
        and not problem.negative
    ]
    why = f"an answer as long as its longer operand, with the digit's carry decided within {MAX_DEPTH} columns"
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


_PROBLEMS = 32


@dataclass(frozen=True)
class Checkup:
    """What works for one model on this device.

    `sites` has each site's `status`, and its `gap` to plain hooks beside the `effect` on which that was seen.
    `noise_floor` is how far a patch of nothing moves the logits. `first_digit` is the accuracy on the easiest sums,
    with its interval; it and the speed are None under a spelling without columns.
    """

    model: dict[str, Any]
    system: dict[str, str]
    spelling: dict[str, Any]
    shortcuts: str
    sites: list[dict[str, Any]]
    noise_floor: float
    can_add: bool | None
    first_digit: dict[str, float] | None
    tokens_per_second: float | None
    memory_gib: float

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def check(
    model: Any,
    *,
    tokenizer: Any = None,
    prompting: Prompting | None = None,
    loading: Loading | None = None,
    quiet: bool = False,
) -> Checkup:
    """Try the spelling, each site against plain hooks, the easiest sums, and the speed."""
    import torch

    from carrylens.addition.sums.digits import first_digits
    from carrylens.methods.patching.agreement import agreement
    from carrylens.study.running import measured_rate, memory_needed, provenance

    with (
        SumOpening(model, tokenizer, prompting, loading).open() as (_, engine),
        meter("Checking", quiet) as progress,
    ):
        prompter = engine.prompter
        device = engine.model.device
        here = provenance(engine)
        sites = []
        for site in USUAL_SITES:
            sites.append(agreement(engine, site))
            progress.advance(0.08)
        heads = None
        rate = None
        if prompter.spelling.regular:
            rows = first_digits(engine, both_kinds(1, _PROBLEMS, "find", group=prompter.group))
            heads = CarryHeads(Record(None, {"behaviour": rows}))
            rate = measured_rate(engine)
        reason = engine.anatomy.runs_whole_because
        if differing := [row["site"] for row in sites if row["status"] == "DIFFERS"]:
            message = f"Patches at {', '.join(differing)} are refused on this model. Please report this output."
            warnings.warn(message, CarrylensWarning, stacklevel=2)
        processor = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
        return Checkup(
            model=asdict(here.model) | {"family": engine.model.config.model_type},
            system=here.versions | {"python": platform.python_version(), "os": platform.system(), "on": processor},
            spelling=as_json(here.spelling) | {"name": prompter.spelling.name, "digits_in_a_token": prompter.group},
            shortcuts=f"off, since {reason}" if reason else "on",
            sites=sites,
            noise_floor=max(row.get("noise", 0.0) for row in sites),
            can_add=heads.is_able if heads else None,
            first_digit=heads.skill._asdict() if heads else None,
            tokens_per_second=rate,
            memory_gib=memory_needed(engine),
        )
