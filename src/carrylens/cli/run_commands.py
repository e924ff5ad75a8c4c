"""The commands that write a run folder, or read one."""

from pathlib import Path
from typing import Annotated, Any

from cyclopts import Group, Parameter

import carrylens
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
    passed_on,
)
from carrylens.engine.settings import DEFAULT_MODEL
from carrylens.errors import CarrylensError
from carrylens.methods.circuits.settings import Ablation
from carrylens.study.scope import Preset, Scope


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
    settings: dict[str, Any] = passed_on(locals(), "plan", "experiment", "dry_run") | {
        "plans": plan,
        "experiments": experiment,
    }
    if not dry_run:
        show.study(carrylens.run_study(**settings), json)
    elif ray:
        raise CarrylensError("A dry run measures this machine alone. Leave out --ray.")
    else:
        show.forecast(carrylens.forecast_study(**passed_on(settings, "ray", "quiet")), json)


def variable(
    model: str = DEFAULT_MODEL,
    *,
    out: Path | None = None,
    name: str | None = None,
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
        A variable of a sum's first digit: carry (the default), borrow or column-sum.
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
    settings: dict[str, Any] = passed_on(locals()) | {"at": int(at) if at.removeprefix("-").isdecimal() else at}
    show.study(carrylens.variable(**settings), json)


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
