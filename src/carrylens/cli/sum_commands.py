"""The commands on sums: tracing, solving and repairing them, and training a model on them."""

import re
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

import carrylens
from carrylens.addition.arithmetic.notation import Op
from carrylens.cli import show
from carrylens.cli.flags import Encoding, FileName, Json, check_saving, with_flags_of
from carrylens.engine.settings import DEFAULT_MODEL
from carrylens.errors import CarrylensError

Operator = Annotated[Op | None, Parameter(help="The operator of records that give none: + or -.")]
Columns = Annotated[
    tuple[str, ...],
    Parameter(help="Names, or places from 1, of a problem's text; of x and y; or of x, the operator and y."),
]


def problems(
    file: FileName, *, op: Operator = None, columns: Columns = (), encoding: Encoding = None, json: Json = False
) -> None:
    """Show how a file of problems is read. Loads no model.

    Parameters
    ----------
    file
        Text, CSV, TSV, xlsx, JSON, JSON Lines or Parquet, gzipped or not; - is standard input.
    """
    show.problems(carrylens.read_problems(file, op=op, columns=columns, encoding=encoding), json)


@with_flags_of(carrylens.calibrate)
def calibrate(model: str = DEFAULT_MODEL, *, json: Json = False, **flags: Any) -> None:
    """Find a repair for a model and save it as a plan. Run it again to resume.

    Parameters
    ----------
    model
        A hub id or a folder.
    repair
        paper is told every carry; redirect and guided the deciding columns; blind only where the digits sit;
        uncopy, which zeroes heads for the first digit, nothing; ladder the columns, the carries and the length.
    out
        The plan's JSON file.
    """
    show.plan(carrylens.calibrate(model, **flags), flags["out"], json)


@with_flags_of(carrylens.solve)
def solve(
    model: str | None = None,
    *,
    problems: FileName,
    op: Operator = None,
    columns: Columns = (),
    encoding: Encoding = None,
    json: Json = False,
    **flags: Any,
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
    show.answers(carrylens.solve(model, read, **flags), json)


@with_flags_of(carrylens.explain)
def explain(
    problem: str, model: str | None = None, *, save: Path | None = None, json: Json = False, **flags: Any
) -> None:
    """Show one problem column by column: the chain, the model's mistake, and where its carry heads looked.

    Parameters
    ----------
    problem
        Such as 633331+266667.
    model
        A hub id or a folder; by default the plan's, or else HuggingFaceTB/SmolLM2-360M.
    plan
        Also answer with this repair. A ladder plan also gives the cause of each wrong digit.
    heads
        The heads to show, such as L24H0; by default the plan's, or those that a short search finds.
    save
        Also write the sum with their attention on its digits (.svg, .png, .pdf).
    """
    if model and re.fullmatch(r"[0-9 +=-]+", model) and not Path(model).is_dir():
        raise CarrylensError('Give the problem first and in quotes, then the model: explain "44 + 28" my/model.')
    check_saving(save)
    found = carrylens.explain(problem, model, **flags)
    show.explanation(found, json)
    if save:
        found.save(save)


@with_flags_of(carrylens.trace)
def trace(model: str = DEFAULT_MODEL, *, save: Path | None = None, json: Json = False, **flags: Any) -> None:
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
    check_saving(save, flags.get("pairs"))
    result = carrylens.trace(model, **flags)
    show.first_pair(result, json, flags.get("quiet", False))
    show.trace(result, "exact" if flags.get("heads") else flags.get("method", "screen"), json)
    if save:
        result.save(save)


@with_flags_of(carrylens.check)
def check(model: str = DEFAULT_MODEL, *, json: Json = False, **flags: Any) -> None:
    """Tell what works for this model on this device. Its output is what a bug report needs.

    Parameters
    ----------
    model
        A hub id or a folder.
    """
    show.checkup(carrylens.check(model, **flags), json)


@with_flags_of(carrylens.grow_several)
def grow(*, json: Json = False, **flags: Any) -> None:
    """Train a small adder from random weights, and watch its circuit form. Downloads nothing. Run it again to resume.

    Parameters
    ----------
    out
        A new folder, for the model, its tables and its report.
    seeds
        Grow an adder for each of these seeds, and report how often each claim holds.
    depths
        Grow an adder for each of these training depths, and compare them.
    device
        A torch device such as cpu or cuda.
    """
    if flags.keys() & {"seeds", "depths"}:
        show.several(carrylens.grow_several(**flags), flags["out"], json)
    else:
        show.study(carrylens.grow(**flags), json)


@with_flags_of(carrylens.finetune)
def finetune(model: str, *, json: Json = False, **flags: Any) -> None:
    """Train a model on addition, look for the circuit that training builds, and write a report. Run it again to resume.

    Parameters
    ----------
    model
        A hub id or a folder. HuggingFaceTB/SmolLM2-135M suits a laptop.
    out
        A new folder, for the tuned model, its tables and its report.
    preset
        laptop suits a small model on a CPU, gentle also keeps its prose, and paper is the paper's Table 5, for a GPU.
    ray
        Spread the analysis over a Ray cluster, as a study's work is.
    """
    if found := carrylens.finetune(model, **flags):
        show.study(found, json)
