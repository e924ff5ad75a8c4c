"""The commands that write a run folder, or read one."""

from pathlib import Path
from typing import Annotated, Any

from cyclopts import Group, Parameter

import carrylens
from carrylens.arithmetic.interchange import VariableName
from carrylens.circuits.settings import Ablation
from carrylens.cli import show
from carrylens.cli.flags import (
    Bos,
    Encoding,
    Experiments,
    HoldOut,
    Json,
    Loads,
    Metric,
    PairColumns,
    Prompts,
    Quiet,
    Source,
    Spans,
    Switch,
)
from carrylens.defaults import DEFAULT_MODEL
from carrylens.errors import CarrylensError
from carrylens.experiments.analysis import Analysis
from carrylens.experiments.settings import Preset, Scope
from carrylens.training.settings import Growth, Training, TrainingPreset


def study(
    model: str | None = None,
    *,
    out: Path | None = None,
    task: Source | None = None,
    columns: PairColumns = (),
    spans: Spans = (),
    hold_out: HoldOut = None,
    by: str | None = None,
    metric: Metric | None = None,
    bos: Bos = False,
    encoding: Encoding = None,
    ablation: Ablation = "base",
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
    """Find how a model carries digits, or does a task of yours, and write a report. Run it again to resume.

    Parameters
    ----------
    model
        A hub id or a folder; by default the first plan's, or else HuggingFaceTB/SmolLM2-360M.
    out
        The run folder; by default runs/MODEL-PRESET, or runs/MODEL-TASK-PRESET.
    task
        A file of text pairs to study in the place of the carry.
    by
        A column of that file, whose values sort the pairs into groups.
    ablation
        What is left out of a task's circuit carries what it carried in the base, or its mean.
    preset
        quick takes minutes on two cores, standard an hour or more, and paper needs a GPU.
    plan
        Plans from calibrate, to use instead of calibrating those repairs.
    ray
        Spread the work over a Ray cluster: HOST:PORT of its head, auto on one of its nodes, or local to start one.
    dry_run
        Only print the units of work, the memory needed, and the time estimated from a short measurement.
    """
    model = model or (carrylens.Plan.load(plan[0]).model if plan else DEFAULT_MODEL)
    out = out or Path("runs") / "-".join([Path(model).name, *([Path(task).stem] if task else []), preset])
    settings: dict[str, Any] = {"preset": preset, "scope": scope, "prompting": prompting, "loading": loading}
    settings |= {
        "experiments": experiment,
        "task": task,
        "columns": columns,
        "spans": spans,
        "by": by,
        "hold_out": hold_out,
    }
    settings |= {"metric": metric, "bos": bos, "encoding": encoding, "ablation": ablation}
    if dry_run and ray:
        raise CarrylensError("A dry run measures this machine alone. Leave out --ray.")
    if dry_run:
        show.forecast(carrylens.forecast_study(model, out=out, plans=plan, **settings), json)
    else:
        show.study(carrylens.run_study(model, out=out, plans=plan, ray=ray, quiet=quiet, **settings), json)


def variable(
    model: str = DEFAULT_MODEL,
    *,
    out: Path | None = None,
    name: VariableName | None = None,
    pairs: Source | None = None,
    component: str | None = None,
    at: str = "last",
    rank: int | None = None,
    steps: int = 80,
    count: int = 200,
    width: int | None = None,
    depths: tuple[int, ...] = (1,),
    test_widths: tuple[int, ...] = (),
    columns: PairColumns = (),
    spans: Spans = (),
    hold_out: HoldOut = None,
    bos: Bos = False,
    encoding: Encoding = None,
    seed: int = 0,
    prompting: Prompts = None,
    loading: Loads = None,
    json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Learn the smallest subspace that holds a variable, and test it beside controls. Run it again to resume.

    Parameters
    ----------
    model
        A hub id or a folder.
    out
        The run folder, which gets subspace.safetensors; by default runs/MODEL-NAME.
    name
        A variable of a sum's first digit; by default the carry.
    pairs
        A file of text pairs, whose target is what the base should answer once it has the source's value.
    component
        The activation, such as L25RES; by default every residual, attention block and MLP is searched.
    at
        The token: last, a position, or a span's last token.
    rank
        How many directions; by default the fewest, up to 16, that do nearly as well as any.
    steps
        Steps of each full fit.
    count
        Test pairs, at most.
    width
        The sums' digits; by default twice the deepest depth.
    depths
        How far the sums' carries travel.
    test_widths
        Further widths to test at, with no new fit.
    seed
        Seeds the samples and the fits.
    """
    out = out or Path("runs") / f"{Path(model).name}-{Path(pairs).stem if pairs else name or 'carry'}"
    search: dict[str, Any] = {"component": component, "rank": rank, "steps": steps, "count": count, "seed": seed}
    search["at"] = int(at) if at.removeprefix("-").isdecimal() else at
    sums: dict[str, Any] = {
        "name": name,
        "width": width,
        "depths": depths,
        "test_widths": test_widths,
        "prompting": prompting,
    }
    file: dict[str, Any] = {"columns": columns, "spans": spans, "hold_out": hold_out, "bos": bos, "encoding": encoding}
    show.study(carrylens.variable(model, pairs, out=out, **search, **sums, **file, loading=loading, quiet=quiet), json)


def grow(
    *,
    out: Path,
    growth: Annotated[Growth | None, Parameter(name="*", group=Group("The adder", sort_key=0))] = None,
    seeds: tuple[int, ...] = (),
    depths: tuple[int, ...] = (),
    analysis: Annotated[Analysis | None, Parameter(name="*", group=Group("Analysis", sort_key=1))] = None,
    experiment: Experiments = (),
    device: str = "auto",
    json: Json = False,
    quiet: Quiet = False,
) -> None:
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
    settings: dict[str, Any] = {"out": out, "growth": growth, "analysis": analysis, "device": device, "quiet": quiet}
    if seeds or depths:
        show.several(carrylens.grow_several(seeds=seeds, depths=depths, experiments=experiment, **settings), out, json)
    else:
        show.study(carrylens.grow(experiments=experiment, **settings), json)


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
        laptop suits a small model on a CPU, gentle also keeps its prose, and paper is the paper's Table 5, for a GPU.
    ray
        Spread the analysis over a Ray cluster, as a study's work is.
    """
    settings: dict[str, Any] = {"training": training, "analysis": analysis, "prompting": prompting, "loading": loading}
    if found := carrylens.finetune(
        model, out=out, preset=preset, experiments=experiment, ray=ray, quiet=quiet, **settings
    ):
        show.study(found, json)


def report(
    *folders: Path,
    out: Path | None = None,
    export: Path | None = None,
    column_width: float | None = None,
    json: Json = False,
) -> None:
    """Write a run's page again, or several runs in the same charts. Loads no model.

    Parameters
    ----------
    folders
        The run folders of finished studies, or of finished tunings.
    out
        The HTML file; by default the run's report.html, or comparison.html for several.
    export
        Also write every chart as SVG, PNG and PDF, and every table as CSV and LaTeX, into this folder, with
        captions, a methods paragraph and references.
    column_width
        Lay the exported charts out for a column of so many millimetres, such as 84.
    """
    show.report(carrylens.write_report(folders, out=out, export=export, column_width=column_width), json, export)
