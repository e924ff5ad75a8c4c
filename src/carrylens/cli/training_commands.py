"""The commands that train a model on addition."""

from pathlib import Path
from typing import Annotated, Any

from cyclopts import Group, Parameter

import carrylens
from carrylens.addition.analysis import Analysis
from carrylens.addition.training.settings import Growth, Training, TrainingPreset
from carrylens.cli import show
from carrylens.cli.flags import (
    Experiments,
    Json,
    Loads,
    Prompts,
    Quiet,
)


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
