"""The commands on a user's own sums, and their repairs."""

import re
from pathlib import Path
from typing import Annotated

from cyclopts import Group, Parameter

import carrylens
from carrylens.cli import show
from carrylens.cli.flags import Columns, Encoding, Json, Loads, Operator, Prompts, Quiet, Source
from carrylens.defaults import DEFAULT_MODEL
from carrylens.errors import CarrylensError
from carrylens.repair.settings import Calibration, Repair
from carrylens.report.endings import check_ending


def problems(
    file: Source, *, op: Operator = None, columns: Columns = (), encoding: Encoding = None, json: Json = False
) -> None:
    """Show how a file of problems is read. Loads no model.

    Parameters
    ----------
    file
        Text, CSV, TSV, xlsx, JSON, JSON Lines or Parquet, gzipped or not; - is standard input.
    """
    show.problems(carrylens.read_problems(file, op=op, columns=columns, encoding=encoding), json)


def calibrate(
    model: str = DEFAULT_MODEL,
    *,
    repair: Repair,
    out: Path,
    calibration: Annotated[Calibration | None, Parameter(name="*", group=Group("Calibration", sort_key=1))] = None,
    prompting: Prompts = None,
    loading: Loads = None,
    json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Find a repair for a model and save it as a plan. Run it again to resume.

    Parameters
    ----------
    model
        A hub id or a folder.
    repair
        paper is told every carry; redirect and guided the deciding columns; blind only where the digits sit;
        uncopy, which zeroes the heads that copy an operand, nothing.
    out
        The plan's JSON file.
    """
    plan = carrylens.calibrate(
        model, repair, out=out, calibration=calibration, prompting=prompting, loading=loading, quiet=quiet
    )
    show.plan(plan, out, json)


def solve(
    model: str | None = None,
    *,
    problems: Source,
    plan: Path | None = None,
    op: Operator = None,
    columns: Columns = (),
    encoding: Encoding = None,
    prompting: Prompts = None,
    loading: Loads = None,
    json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Let the model answer a file of problems, with a repair if a plan is given.

    Parameters
    ----------
    model
        A hub id or a folder; by default the plan's, or else HuggingFaceTB/SmolLM2-360M.
    problems
        A file with a problem such as 356+247 on each line, or any format that the problems command reads.
    plan
        A plan from calibrate. It brings its own prompt.
    """
    read = carrylens.read_problems(problems, op=op, columns=columns, encoding=encoding)
    show.answers(carrylens.solve(model, read, plan=plan, prompting=prompting, loading=loading, quiet=quiet), json)


def explain(
    problem: str,
    model: str | None = None,
    *,
    plan: Path | None = None,
    heads: tuple[str, ...] = (),
    save: Path | None = None,
    prompting: Prompts = None,
    loading: Loads = None,
    json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Show one problem column by column: the chain, the model's mistake, and where its carry heads looked.

    Parameters
    ----------
    problem
        Such as 633331+266667.
    model
        A hub id or a folder; by default the plan's, or else HuggingFaceTB/SmolLM2-360M.
    plan
        Also answer with this repair.
    heads
        The heads to show, such as L24H0; by default the plan's, or those that a short search finds.
    save
        Also write the sum with their attention on its digits (.svg, .png, .pdf).
    """
    if model and re.fullmatch(r"[0-9 +=-]+", model) and not Path(model).is_dir():
        raise CarrylensError('Give the problem first and in quotes, then the model: explain "44 + 28" my/model.')
    if save:
        check_ending(save)
    found = carrylens.explain(problem, model, plan=plan, heads=heads, prompting=prompting, loading=loading, quiet=quiet)
    show.explanation(found, json)
    if save:
        found.save(save)
