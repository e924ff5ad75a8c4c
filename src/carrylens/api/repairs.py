"""Calibrating a repair, and solving or explaining problems with or without one."""

import warnings
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from carrylens.api.inputs import (
    PathLike,
    ProblemLike,
    as_heads,
    as_plan,
    as_problem,
    as_problems,
    model_for,
    prompting_for,
)
from carrylens.api.results import Explanation, Result
from carrylens.arithmetic.mistakes import find_mistake
from carrylens.arithmetic.sampling import both_kinds, carry_pairs
from carrylens.engine.core import Engine
from carrylens.engine.loading import open_engine
from carrylens.engine.settings import Loading, Prompting
from carrylens.engine.sweep import sweep
from carrylens.errors import CarrylensError, CarrylensWarning
from carrylens.experiments.behaviour import behaviour
from carrylens.experiments.explanation import columns
from carrylens.experiments.lengths import answers
from carrylens.experiments.staircase import pattern
from carrylens.progress import meter
from carrylens.repair import apply
from carrylens.repair.calibration import Calibrator
from carrylens.repair.checkpoints import discard
from carrylens.repair.plan import Plan
from carrylens.repair.settings import TOP, Calibration, Repair
from carrylens.report.carry_figures import pattern_figure
from carrylens.report.repair_figures import lengths_figure
from carrylens.storage import write_atomically
from carrylens.study.evidence import can_carry
from carrylens.study.folder import Record

_EXPLAIN_PAIRS, _EXPLAIN_CANDIDATES, _SKILL_PROBLEMS = 16, 6, 32


def calibrate(
    model: Any,
    repair: Repair,
    *,
    out: PathLike | None = None,
    calibration: Calibration | None = None,
    tokenizer: Any = None,
    prompting: Prompting | None = None,
    loading: Loading | None = None,
    quiet: bool = False,
) -> Plan:
    """Find a repair for this model and prompt. With `out` it is saved there, and an interrupted run resumes."""
    settings = calibration or Calibration()
    settings.check(repair)
    work = None if out is None else _work_folder(Path(out))
    with open_engine(model, tokenizer, prompting, loading, [settings.widest(repair)]) as engine:
        if work is not None:
            # A place that cannot be written to must fail now, not after the fit.
            write_atomically(work / "README.txt", "The finished steps of a calibration. They go when it ends.\n")
        _warn_unless_it_carries(engine, settings)
        with meter(f"Calibrating {repair}", quiet) as progress:
            calibrator = Calibrator(engine, settings, work)
            plan = engine.budget.within(lambda: calibrator.plan(repair, progress.advance))
    if out is not None and work is not None:
        plan.save(out)
        discard(work, "README.txt")
    return plan


def solve(
    model: Any,
    problems: PathLike | Iterable[ProblemLike],
    *,
    plan: Plan | PathLike | None = None,
    tokenizer: Any = None,
    prompting: Prompting | None = None,
    loading: Loading | None = None,
    quiet: bool = False,
) -> Result:
    """The model's greedy answer to each problem, in a file or a list, with the plan's edits if one is given."""
    chosen, plans = as_problems(problems), [] if plan is None else [as_plan(plan)]
    for each in plans:
        each.check_problems(chosen)
    treatments = {str(each.repair): apply.Treatment(each) for each in plans} or {"none": apply.Treatment()}
    prompting = prompting_for(plans, prompting)
    model, loading = model_for(plans, model, loading)
    with open_engine(model, tokenizer, prompting, loading, chosen) as engine, meter("Solving", quiet) as progress:
        rows = engine.budget.within(lambda: answers(engine, chosen, treatments, advance=progress.advance))
    return Result(rows, lengths_figure(rows, "the problems given"))


def explain(
    problem: ProblemLike,
    model: Any = None,
    *,
    plan: Plan | PathLike | None = None,
    heads: str | Sequence[str] = (),
    tokenizer: Any = None,
    prompting: Prompting | None = None,
    loading: Loading | None = None,
    quiet: bool = False,
) -> Explanation:
    """One problem, column by column. The model and the heads default to the plan's, if there is one."""
    chosen, plans = as_problem(problem), [] if plan is None else [as_plan(plan)]
    if chosen.negative:
        raise CarrylensError(f"{chosen} is negative, so it has no chain of borrows. Put the larger number first.")
    treatments = {"none": apply.Treatment()}
    for each in plans:
        each.check_problems([chosen])
        treatments["repaired"] = apply.Treatment(each)
    model, loading = model_for(plans, model, loading)
    shown = as_heads(heads) if heads else list(plans[0].carry_heads[1]) if plans else []
    with open_engine(model, tokenizer, prompting_for(plans, prompting), loading, [chosen]) as engine:
        solved = engine.budget.within(lambda: apply.solve(engine, [chosen], treatments))
        outputs = {name: decoded.output for name, (decoded,) in solved.items()}
        if not shown:
            _warn_unless_it_carries(engine, Calibration(op=chosen.op))
            with meter("Finding the carry heads", quiet) as progress:
                pairs = carry_pairs(1, _EXPLAIN_PAIRS, "find", op=chosen.op)
                search = partial(sweep, engine, pairs, candidates=_EXPLAIN_CANDIDATES, advance=progress.advance)
                shown = engine.budget.within(search).ranked()[:TOP]
        table, figure = columns(engine, chosen, shown), pattern_figure(pattern(engine, chosen, shown), {"heads": shown})
    mistake = find_mistake(chosen, outputs["none"])
    return Explanation(
        problem=chosen,
        output=outputs["none"],
        mistake=mistake.kind if mistake else None,
        first_wrong_digit=mistake.index + 1 if mistake else None,
        heads=[str(head) for head in shown],
        repair=plans[0].repair if plans else None,
        repaired=outputs.get("repaired"),
        frame=table,
        _figure=figure,
    )


def _work_folder(out: Path) -> Path:
    if out.exists():
        try:
            Plan.load(out)
        except CarrylensError as error:
            raise CarrylensError(f"{out} exists and is no plan that may be replaced. Choose another --out.") from error
    return out.with_name(out.name + ".work")


def _warn_unless_it_carries(engine: Engine, settings: Calibration) -> None:
    problems = both_kinds(1, _SKILL_PROBLEMS, "find", settings.seed, op=settings.op)
    rows = engine.budget.within(lambda: behaviour(engine, problems))
    if not can_carry(Record({}, {"behaviour": rows}), settings.op):
        warnings.warn(
            f"{engine.name} gets only {rows['first_digit'].mean():.0%} of the easiest first digits right with this "
            "prompt, so the heads found may be noise. Try --shots 3, or another model.",
            CarrylensWarning,
            stacklevel=3,
        )
