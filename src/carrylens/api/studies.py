"""The main job."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from carrylens.api.early import EarlyPage
from carrylens.api.inputs import PathLike
from carrylens.api.results import Study
from carrylens.api.stored import finish
from carrylens.api.tasks import Prepare, TaskInput, prepare_task
from carrylens.engine.settings import Loading
from carrylens.errors import CarrylensError
from carrylens.experiments.lists import TASK_EXPERIMENTS
from carrylens.methods.circuits.settings import Ablation
from carrylens.methods.opening import Opening
from carrylens.prompting import Prompting
from carrylens.study.design import Design
from carrylens.study.experiment import ExperimentLike, as_experiments
from carrylens.study.folder import RunFolder, claim
from carrylens.study.manifest import STUDY, TASK
from carrylens.study.scope import Preset, Scope
from carrylens.study.task_settings import TaskSettings
from carrylens.tasks.reading import PairsLike
from carrylens.tasks.task import OwnMetric

if TYPE_CHECKING:
    from carrylens.addition.repair.plan import Plan
    from carrylens.addition.repair.settings import Calibration
    from carrylens.study.forecast import Forecast


def run_study(
    model: Any = None,
    *,
    out: PathLike,
    task: PairsLike | None = None,
    columns: Sequence[str] = (),
    spans: Sequence[str] = (),
    by: str | None = None,
    hold_out: str | None = None,
    metric: str | OwnMetric | None = None,
    bos: bool = False,
    encoding: str | None = None,
    ablation: Ablation = "base",
    preset: Preset = "quick",
    scope: Scope | None = None,
    plans: Sequence[Plan | PathLike] = (),
    calibration: Calibration | None = None,
    experiments: ExperimentLike | Iterable[ExperimentLike] = (),
    tokenizer: Any = None,
    prompting: Prompting | None = None,
    loading: Loading | None = None,
    ray: str | None = None,
    quiet: bool = False,
) -> Study:
    """Run a study into the folder `out`, or go on with the one that is there, and write its report.

    With a `task`, it studies those pairs, which are read as by `read_task`. Without one, it studies the carry.
    `plans` are used instead of calibrating those repairs; `calibration` sets the fits that the study makes itself.
    `experiments` are your own, or their files. A folder keeps the parts and experiments that it has, and gains these.
    Without a model, it is the first plan's, or else the default.
    `ray` is the address of a Ray cluster to spread the work over, or `local` to start one.
    """
    given = TaskInput(task, columns, spans, by, metric, bos, encoding, ablation, hold_out)
    design, kind, prepare = _planned(given, preset, scope or Scope(), plans, calibration, experiments, prompting)
    with claim(Path(out), kind) as folder:
        design, opening, sections = prepare(folder, design, Opening(model, tokenizer, prompting, loading), quiet)
        from carrylens.study.running import measure

        tables = measure(design, {"kind": kind, **sections}, opening, folder, ray, quiet, EarlyPage(design))
        return finish(folder, design.own, tables, **sections)


def forecast_study(
    model: Any = None,
    *,
    out: PathLike,
    task: PairsLike | None = None,
    columns: Sequence[str] = (),
    spans: Sequence[str] = (),
    by: str | None = None,
    hold_out: str | None = None,
    metric: str | OwnMetric | None = None,
    bos: bool = False,
    encoding: str | None = None,
    ablation: Ablation = "base",
    preset: Preset = "quick",
    scope: Scope | None = None,
    plans: Sequence[Plan | PathLike] = (),
    calibration: Calibration | None = None,
    experiments: ExperimentLike | Iterable[ExperimentLike] = (),
    tokenizer: Any = None,
    prompting: Prompting | None = None,
    loading: Loading | None = None,
) -> Forecast:
    """Return what `run_study` would still have to do, its memory, and its time from a short measurement.

    Writes nothing.
    """
    given = TaskInput(task, columns, spans, by, metric, bos, encoding, ablation, hold_out)
    design, kind, prepare = _planned(given, preset, scope or Scope(), plans, calibration, experiments, prompting)
    folder = RunFolder(Path(out), kind)
    design, opening, _ = prepare(folder, design, Opening(model, tokenizer, prompting, loading), True)
    from carrylens.study.running import dry_run

    return dry_run(design, opening, folder)


def _planned(
    given: TaskInput,
    preset: Preset,
    scope: Scope,
    plans: Sequence[Plan | PathLike],
    calibration: Calibration | None,
    experiments: ExperimentLike | Iterable[ExperimentLike],
    prompting: Prompting | None,
) -> tuple[Design, str, Prepare]:
    """Return all that can be checked before the folder is touched, and the kind of that folder."""
    if given.task is None:
        given.require_nothing()
        from carrylens.api.carry_study import carry_design, prepare_carry

        design = carry_design(preset, scope, plans, calibration, as_experiments(experiments))
        return design, STUDY, partial(prepare_carry, calibration)
    if plans or calibration or prompting not in (None, Prompting()):
        raise CarrylensError(
            "Plans and prompts are for the carry's study. A task's texts are taken as they are written."
        )
    task = given.read()
    settings = TaskSettings.of(task, preset, scope, given.ablation)
    return Design(TASK_EXPERIMENTS, as_experiments(experiments), settings), TASK, partial(prepare_task, given, task)
