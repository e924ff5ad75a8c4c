"""Calibrating a repair, and solving or explaining problems with or without one."""

import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from carrylens.addition.arithmetic.mistakes import Mistake, find_mistake
from carrylens.addition.arithmetic.problem import OVERFLOW, Problem, as_problem
from carrylens.addition.figures import lengths_figure, pattern_figure, sum_picture
from carrylens.addition.opening import SumOpening
from carrylens.addition.repair.plan import Calibration, Plan, Repair
from carrylens.api.results import Explanation, Result
from carrylens.api.sum_inputs import ProblemLike, Problems, as_plan, as_problems, some_heads
from carrylens.engine.settings import Loading
from carrylens.errors import CarrylensError, CarrylensWarning
from carrylens.methods.editing.edits import Edits, as_edits
from carrylens.progress import meter
from carrylens.prompting import Prompting
from carrylens.report.drawing import Figure
from carrylens.sites import Head
from carrylens.storage import PathLike, input_paths, write_atomically

if TYPE_CHECKING:
    from carrylens.addition.sums.engine import SumEngine

_EXPLAIN_PAIRS = 16
_WORK_NOTE = "carrylens-calibration.txt"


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
    from carrylens.addition.repair.calibration import Calibrator
    from carrylens.study.checkpoints import discard

    opening = SumOpening(model, tokenizer, prompting, loading)
    with opening.open([settings.widest(repair).in_groups(opening.group)]) as (_, engine):
        if work is not None:
            # A place that cannot be written to must fail now, not after the fit.
            write_atomically(work / _WORK_NOTE, "The finished steps of a calibration. They go when it ends.\n")
        with meter(f"Calibrating {repair}", quiet) as progress:
            calibrator = Calibrator(engine, settings, work)
            plan = engine.budget.within(lambda: calibrator.plan(repair, progress.advance))
    if out is not None and work is not None:
        plan.save(out)
        discard(work, _WORK_NOTE)
    return plan


def solve(
    model: Any,
    problems: Problems,
    *,
    plan: Plan | PathLike | None = None,
    edits: Edits = (),
    tokenizer: Any = None,
    prompting: Prompting | None = None,
    loading: Loading | None = None,
    quiet: bool = False,
) -> Result:
    """Return the model's greedy answer to each problem, in a file or a list, with the plan's edits if one is given."""
    chosen = as_problems(problems)
    plans = [] if plan is None else [as_plan(plan)]
    for each in plans:
        each.check_problems(chosen)
    opening = SumOpening(model, tokenizer, prompting, loading, edits=as_edits(edits)).with_plans(plans)
    named: dict[str, Plan | None] = {each.repair: each for each in plans} or {"none": None}
    from carrylens.addition.repair.apply import answers

    with opening.open(chosen) as (opened, _), meter("Solving", quiet) as progress:
        rows = answers(opened, chosen, named, advance=progress.advance)
    distinct = rows.drop_duplicates(["x", "op", "y"])
    return Result(rows, partial(lengths_figure, distinct, "the problems given"), input_paths(problems))


def explain(
    problem: ProblemLike,
    model: Any = None,
    *,
    plan: Plan | PathLike | None = None,
    heads: str | Sequence[str] = (),
    edits: Edits = (),
    tokenizer: Any = None,
    prompting: Prompting | None = None,
    loading: Loading | None = None,
    quiet: bool = False,
) -> Explanation:
    """Explain one problem, column by column. The model and the heads default to the plan's, if there is one.

    With a `ladder` plan, each digit that is wrong after the right ones gets its cause.
    """
    chosen = as_problem(problem)
    plans = [] if plan is None else [as_plan(plan)]
    if chosen.negative:
        raise CarrylensError(f"{chosen} is negative, so it has no chain of borrows. Put the larger number first.")
    for each in plans:
        each.check_problems([chosen])
    opening = SumOpening(model, tokenizer, prompting, loading, edits=as_edits(edits)).with_plans(plans)
    shown = some_heads(heads) if heads else list(plans[0].carry_heads.get(1, ())) if plans else []
    from carrylens.addition.algorithm.steps import Steps
    from carrylens.addition.repair.apply import answers
    from carrylens.addition.repair.calibration import Calibrator
    from carrylens.addition.sums.attention import on_the_digits, pattern

    named: dict[str, Plan | None] = {"none": None, "repaired": plans[0]} if plans else {"none": None}
    with opening.open([chosen]) as (_, engine):
        outputs = answers(engine, [chosen], named).set_index("repair")["output"]
        has_columns = engine.prompter.has_columns(chosen)
        chosen = chosen.in_groups(engine.prompter.group)
        if not has_columns:
            message = f"The tokens {engine.prompter.pieces(chosen)} are not columns, so none is named for a head."
            warnings.warn(message, CarrylensWarning, stacklevel=2)
        if not shown and engine.prompter.spelling.regular:
            with meter("Finding the carry heads", quiet) as progress:
                calibrator = Calibrator(engine, Calibration(op=chosen.op, pairs=_EXPLAIN_PAIRS))
                shown = list(engine.budget.within(lambda: calibrator.reliable_heads(1, progress.advance)))
        table = _columns(engine, chosen, shown if has_columns else [])
        figure = pattern_figure(pattern(engine, chosen, shown), {"heads": shown}) if shown else None
        rows = on_the_digits(engine, chosen, shown) if shown and has_columns else None
        mistake = find_mistake(chosen, outputs["none"])
        causes = _causes(engine, chosen, mistake) if has_columns and engine.prompter.is_plain else {}
        if has_columns and plans and (ladder := plans[0].ladder):
            table["cause"] = Steps.of(engine, [chosen]).climb(ladder)["cause"]
    picture = None if rows is None else Figure("worked-sum", "Where the heads look", "", rows, sum_picture(rows))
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
        _sum=picture,
        **causes,
    )


def _causes(engine: "SumEngine", problem: Problem, mistake: Mistake | None) -> dict[str, Any]:
    """Find which of the operands' digits the first wrong digit depends on, if it has a column."""
    columns = problem.answer_columns
    if mistake is None or mistake.index >= len(columns) or columns[mistake.index] < 0:
        return {}
    column = columns[mistake.index]
    from carrylens.addition.sums.digits import DEPENDS, dependence, taken_from

    rows = dependence(engine, problem, column)
    needed = rows[rows["loss"] > DEPENDS]
    return {
        "depends_on": {side: list(column + 1 + own["offset"]) for side, own in needed.groupby("side")},
        "taken_from": taken_from(rows),
    }


def _columns(engine: "SumEngine", problem: Problem, heads: Sequence[Head]) -> pd.DataFrame:
    """Return a row for each answer digit. Columns count from 1 here, as people do, and the overflow digit's is 0.

    Each head has the column that it gives most attention to, with the right digits so far fed in, and that weight.
    """
    from carrylens.addition.sums.attention import attention_by_column

    rows = []
    for column, digit in zip(problem.answer_columns, problem.answer_digits, strict=True):
        x, y = ("", "") if column == OVERFLOW else problem.columns[column]
        deciding = problem.deciding(column)
        rows.append(
            {"column": column + 1, "x": str(x), "y": str(y)}
            | {"state": "" if column == OVERFLOW else problem.states[column].value}
            | {"deciding_column": None if deciding is None else deciding + 1}
            | {"carry_in": problem.carries_into(column), "digit": digit}
        )
    table = pd.DataFrame(rows).astype({"deciding_column": "Int64"})
    for weights in attention_by_column(engine, [problem], heads) if heads else ():
        for head, by_digit in zip(heads, weights, strict=True):
            table[f"{head}_column"] = (by_digit.argmax(1) + 1).tolist()
            table[f"{head}_weight"] = by_digit.amax(1).tolist()
    return table


def _work_folder(out: Path) -> Path:
    if out.exists():
        try:
            Plan.load(out)
        except CarrylensError as error:
            raise CarrylensError(f"{out} exists and is no plan that may be replaced. Choose another --out.") from error
    return out.with_name(out.name + ".work")
