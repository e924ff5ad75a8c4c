"""The commands. Each turns its flags into one library call, which is imported only when it runs."""

import re
from pathlib import Path
from typing import Annotated, Any

from cyclopts import App, Group, Parameter

import carrylens
from carrylens.arithmetic.problem import Op
from carrylens.arithmetic.prompting import Prompting
from carrylens.cli import show
from carrylens.defaults import DEFAULT_MODEL
from carrylens.engine.settings import Loading
from carrylens.engine.sites import SiteName
from carrylens.errors import CarrylensError
from carrylens.experiments.settings import Preset, Scope
from carrylens.experiments.tuning.settings import Analysis
from carrylens.patching.pairs import Method, MetricName
from carrylens.repair.settings import Calibration, Repair
from carrylens.report.endings import check_ending
from carrylens.sums.place import At
from carrylens.training.settings import Training, TrainingPreset

app = App(
    name="carrylens",
    help="Find, test and repair the attention heads that carry digits in a language model's addition.",
    help_epilogue="With --settings FILE, a command takes its flags from a TOML file too.",
    help_format="markdown",
    default_parameter=Parameter(negative_iterable=(), negative_none=(), consume_multiple=True),
    suppress_keyboard_interrupt=False,
)

Json = Annotated[bool, Parameter(negative=(), help="Print one JSON document on standard output.")]
Quiet = Annotated[bool, Parameter(negative=(), help="Show no progress.")]
Source = Annotated[str, Parameter(allow_leading_hyphen=True)]
Experiments = Annotated[tuple[Path, ...], Parameter(help="Python files with experiments of your own, to run as well.")]
Encoding = Annotated[str | None, Parameter(help="The file's text encoding, if it is guessed wrongly.")]
Operator = Annotated[Op | None, Parameter(help="The operator of records that give none: + or -.")]
Columns = Annotated[
    tuple[str, ...],
    Parameter(help="Names, or places from 1, of a problem's text; of x and y; or of x, the operator and y."),
]
Switch = Annotated[bool, Parameter(negative=())]
Prompts = Annotated[Prompting | None, Parameter(name="*", group=Group("Prompt", sort_key=2))]
Loads = Annotated[Loading | None, Parameter(name="*", group=Group("Model", sort_key=3))]


@app.command
def study(
    model: str | None = None,
    *,
    out: Path | None = None,
    preset: Preset = "quick",
    plan: tuple[Path, ...] = (),
    experiment: Experiments = (),
    ray: str | None = None,
    dry_run: Switch = False,
    scope: Annotated[Scope | None, Parameter(name="*", group=Group("Changes to the preset", sort_key=1))] = None,
    prompting: Prompts = None,
    loading: Loads = None,
    json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Find the carry heads, test the paper's claims, and write a report. Run it again to resume.

    Parameters
    ----------
    model
        A hub id or a folder; by default the first plan's, or else HuggingFaceTB/SmolLM2-360M.
    out
        The run folder; by default runs/MODEL-PRESET.
    preset
        quick takes minutes on two cores, standard about an hour, and paper needs a GPU.
    plan
        Plans from calibrate, to use instead of calibrating those repairs.
    ray
        Spread the work over a Ray cluster: HOST:PORT of its head, auto on one of its nodes, or local to start one.
    dry_run
        Only print the units of work, the memory needed, and the time estimated from a short measurement.
    """
    model = model or (carrylens.Plan.load(plan[0]).model if plan else DEFAULT_MODEL)
    out = out or Path("runs") / f"{Path(model).name}-{preset}"
    settings: dict[str, Any] = {"preset": preset, "scope": scope, "prompting": prompting, "loading": loading}
    settings["experiments"] = experiment
    if dry_run and ray:
        raise CarrylensError("A dry run measures this machine alone. Leave out --ray.")
    if dry_run:
        show.forecast(carrylens.forecast_study(model, out=out, plans=plan, **settings), json)
    else:
        show.study(carrylens.run_study(model, out=out, plans=plan, ray=ray, quiet=quiet, **settings), json)


@app.command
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
    sample: dict[str, Any] = {"pairs": pairs, "depth": depth, "count": count, "width": width, "op": op, "seed": seed}
    how: dict[str, Any] = {"site": site, "at": at, "method": method, "candidates": candidates, "freeze": freeze}
    result = carrylens.trace(
        model,
        **sample,
        **how,
        heads=heads,
        digit=digit,
        encoding=encoding,
        prompting=prompting,
        loading=loading,
        quiet=quiet,
    )
    show.trace(result, "exact" if heads else method, json)
    if save:
        result.save(save)


@app.command
def patch(
    model: str = DEFAULT_MODEL,
    *,
    pairs: Source,
    site: SiteName = "head",
    at: tuple[str, ...] = ("all",),
    method: Method = "screen",
    metric: MetricName = "logit-difference",
    components: tuple[str, ...] = (),
    together: Switch = False,
    by_position: Switch = False,
    freeze: tuple[str, ...] = (),
    candidates: int = 24,
    bos: Switch = False,
    encoding: Encoding = None,
    save: Path | None = None,
    loading: Loads = None,
    json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Patch each head or layer on pairs of any texts, and show which ones move the answer.

    Parameters
    ----------
    model
        A hub id or a folder.
    pairs
        A file with the columns base, source, target and foil, or clean, corrupted, answers and wrong_answers.
    site
        The activation to patch.
    at
        all, last, changed, or positions such as 3 or -2, counted from 0.
    method
        screen patches the largest of the gradient estimates; exact patches all.
    metric
        The target's logit minus the foil's, the target's probability, or the KL divergence from the source.
    components
        Patch only these, exactly, such as L9H9 L8MLP L8H6.v.
    together
        Patch those components all at once.
    by_position
        Patch each whole layer, or each of those components, at one position after another.
    freeze
        Components that keep the base's activations.
    candidates
        How many components a screen patches exactly.
    bos
        Put a start token before each text, if the tokenizer does not.
    save
        Also write the chart (.svg, .png, .pdf) or its table (.csv, .tex).
    """
    if save:
        check_ending(save)
    words = " ".join(at).replace(",", " ").split()
    where: Any = (
        [int(word) for word in words] if all(re.fullmatch("-?[0-9]+", word) for word in words) else " ".join(words)
    )
    how: dict[str, Any] = {"site": site, "at": where, "method": method, "metric": metric, "candidates": candidates}
    which: dict[str, Any] = {
        "components": components,
        "together": together,
        "by_position": by_position,
        "freeze": freeze,
    }
    result = carrylens.patch(model, pairs, **how, **which, bos=bos, encoding=encoding, loading=loading, quiet=quiet)
    show.patch(result, how | {"method": "exact" if components or by_position else method}, json)
    if save:
        result.save(save)


@app.command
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


@app.command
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
        paper is told every carry; redirect and guided the deciding columns; blind only where the digits sit.
    out
        The plan's JSON file.
    """
    plan = carrylens.calibrate(
        model, repair, out=out, calibration=calibration, prompting=prompting, loading=loading, quiet=quiet
    )
    show.plan(plan, out, json)


@app.command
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


@app.command
def explain(
    problem: str,
    model: str | None = None,
    *,
    plan: Path | None = None,
    heads: tuple[str, ...] = (),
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
    """
    if model and re.fullmatch(r"[0-9 +=-]+", model) and not Path(model).is_dir():
        raise CarrylensError('Give the problem first and in quotes, then the model: explain "44 + 28" my/model.')
    found = carrylens.explain(problem, model, plan=plan, heads=heads, prompting=prompting, loading=loading, quiet=quiet)
    show.explanation(found, json)


@app.command
def finetune(
    model: str,
    *,
    out: Path,
    preset: TrainingPreset = "laptop",
    training: Annotated[Training | None, Parameter(name="*", group=Group("Training", sort_key=0))] = None,
    analysis: Annotated[Analysis | None, Parameter(name="*", group=Group("Analysis", sort_key=1))] = None,
    experiment: Experiments = (),
    ray: str | None = None,
    prompting: Prompts = None,
    loading: Loads = None,
    json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Train a model on addition, look for the circuit that training builds, and write a report. Run it again to resume.

    Parameters
    ----------
    model
        A hub id or a folder. HuggingFaceTB/SmolLM2-135M suits a laptop.
    out
        A new folder, for the tuned model, its tables and its report.
    preset
        laptop is sized for a small model on a CPU; paper has the paper's Table 5, and needs a GPU.
    ray
        Spread the analysis over a Ray cluster, as a study's work is.
    """
    settings: dict[str, Any] = {"training": training, "analysis": analysis, "prompting": prompting, "loading": loading}
    if found := carrylens.finetune(
        model, out=out, preset=preset, experiments=experiment, ray=ray, quiet=quiet, **settings
    ):
        show.study(found, json)


@app.command
def report(*folders: Path, out: Path | None = None, export: Path | None = None, json: Json = False) -> None:
    """Write a run's page again, or several runs side by side. Loads no model.

    Parameters
    ----------
    folders
        The run folders of finished studies, or of finished tunings.
    out
        The HTML file; by default the run's report.html, or comparison.html for several.
    export
        Also write every chart as SVG, PNG and PDF, and every table as CSV and LaTeX, into this folder.
    """
    show.report(carrylens.write_report(folders, out=out, export=export), json, export)
