"""The commands on sums: tracing, solving and repairing them."""

import re
from pathlib import Path
from typing import Annotated

from cyclopts import Group, Parameter

import carrylens
from carrylens.addition.arithmetic.problem import At
from carrylens.addition.arithmetic.signs import Op
from carrylens.addition.repair.settings import Calibration, Repair
from carrylens.cli import show
from carrylens.cli.flags import (
    Encoding,
    Json,
    Loads,
    Prompts,
    Quiet,
    Source,
    passed_on,
)
from carrylens.engine.settings import DEFAULT_MODEL
from carrylens.errors import CarrylensError
from carrylens.methods.patching.pairs import Method
from carrylens.outputs import check_ending, check_not_an_input, input_paths
from carrylens.sites import SiteName

Operator = Annotated[Op | None, Parameter(help="The operator of records that give none: + or -.")]

Columns = Annotated[
    tuple[str, ...],
    Parameter(help="Names, or places from 1, of a problem's text; of x and y; or of x, the operator and y."),
]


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


def trace(
    model: str = DEFAULT_MODEL,
    *,
    pairs: Source | None = None,
    depth: int = 1,
    count: int = 32,
    width: int | None = None,
    op: Op = "+",
    site: SiteName = "value",
    at: At = "digit",
    method: Method = "screen",
    candidates: int = 12,
    heads: tuple[str, ...] = (),
    digit: int = 1,
    freeze: tuple[str, ...] = (),
    seed: int = 0,
    encoding: Encoding = None,
    save: Path | None = None,
    prompting: Prompts = None,
    loading: Loads = None,
    json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Patch each head or layer in turn, and show which ones move the carry.

    Parameters
    ----------
    model
        A hub id or a folder.
    pairs
        A file with the columns base,source, such as 44+23,44+28. Without it, pairs are sampled.
    depth
        The depth of the sampled pairs.
    count
        How many pairs to sample.
    width
        Their digits; by default twice the depth.
    op
        Sample sums (+) or differences (-).
    site
        The activation to patch.
    at
        Patch the changed digit, or the prompt's last token.
    method
        screen patches the leading heads of a gradient estimate; exact patches all.
    candidates
        How many heads a screen patches exactly.
    heads
        Patch only these, exactly: heads such as L24H0, or with --site mlp, MLPs such as L24MLP.
    digit
        The digit of the answer to trace, counted from 1. The base's digits before it are fed in.
    freeze
        Heads or MLPs, such as L24H0 or L24MLP, whose outputs stay the base's.
    seed
        Seeds the sample.
    save
        Also write the map (.svg, .png, .pdf) or its table (.csv, .tex).
    """
    if save:
        check_ending(save)
        check_not_an_input(save, input_paths(pairs))
    result = carrylens.trace(**passed_on(locals(), "save"))
    show.first_pair(result, json, quiet)
    show.trace(result, "exact" if heads else method, json)
    if save:
        result.save(save)


def check(
    model: str = DEFAULT_MODEL,
    *,
    prompting: Prompts = None,
    loading: Loads = None,
    json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Tell what works for this model on this device. Its output is what a bug report needs.

    Parameters
    ----------
    model
        A hub id or a folder.
    """
    show.checkup(carrylens.check(model, prompting=prompting, loading=loading, quiet=quiet), json)
