"""The main job."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from carrylens.api.early import EarlyPage
from carrylens.api.inputs import PathLike, as_plan
from carrylens.api.results import Study
from carrylens.api.stored import finish
from carrylens.api.tasks import Given, Prepare, prepare_task
from carrylens.arithmetic.prompting import Prompting
from carrylens.circuits.settings import Ablation
from carrylens.engine.settings import Loading
from carrylens.errors import CarrylensError
from carrylens.experiments.lists import STUDY_EXPERIMENTS, STUDY_FIRST, TASK_EXPERIMENTS
from carrylens.experiments.settings import Preset, Scope, StudySettings
from carrylens.experiments.task_settings import TaskSettings
from carrylens.model.opening import Opening
from carrylens.repair.plan import Plan
from carrylens.repair.settings import Calibration
from carrylens.runs.design import Design, joined
from carrylens.runs.folder import RunFolder, claim
from carrylens.runs.manifest import STUDY, TASK, Asked, Manifest
from carrylens.runs.own_code import ExperimentLike, as_experiments
from carrylens.storage import as_json
from carrylens.tasks.reading import PairsLike
from carrylens.tasks.task import OwnMetric

if TYPE_CHECKING:
    from carrylens.runs.forecast import Forecast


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
    given = Given(task, columns, spans, by, metric, bos, encoding, ablation, hold_out)
    design, kind, prepare = _planned(given, preset, scope or Scope(), plans, calibration, experiments, prompting)
    with claim(Path(out), kind) as folder:
        design, opening, sections = prepare(folder, design, Opening(model, tokenizer, prompting, loading), quiet)
        from carrylens.runs.study import measure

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
    """What `run_study` would still have to do, its memory, and its time from a short measurement. Writes nothing."""
    given = Given(task, columns, spans, by, metric, bos, encoding, ablation, hold_out)
    design, kind, prepare = _planned(given, preset, scope or Scope(), plans, calibration, experiments, prompting)
    folder = RunFolder(Path(out), kind)
    design, opening, _ = prepare(folder, design, Opening(model, tokenizer, prompting, loading), True)
    from carrylens.runs.study import dry_run

    return dry_run(design, opening, folder)


def _planned(
    given: Given,
    preset: Preset,
    scope: Scope,
    plans: Sequence[Plan | PathLike],
    calibration: Calibration | None,
    experiments: ExperimentLike | Iterable[ExperimentLike],
    prompting: Prompting | None,
) -> tuple[Design, str, Prepare]:
    """All that can be checked before the folder is touched, and the kind of that folder."""
    if given.task is None:
        given.require_nothing()
        study = StudySettings.of(preset, scope, calibration, [as_plan(plan) for plan in plans])
        design = Design(STUDY_EXPERIMENTS, as_experiments(experiments), study, STUDY_FIRST)
        return design, STUDY, partial(_prepare, calibration)
    if plans or calibration or prompting not in (None, Prompting()):
        raise CarrylensError(
            "Plans and prompts are for the carry's study. A task's texts are taken as they are written."
        )
    task = given.read()
    settings = TaskSettings.of(task, preset, scope, given.ablation)
    return Design(TASK_EXPERIMENTS, as_experiments(experiments), settings), TASK, partial(prepare_task, given, task)


def _prepare(
    calibration: Calibration | None, folder: RunFolder, design: Design, opening: Opening, _quiet: bool
) -> tuple[Design, Opening, dict[str, Any]]:
    design, opening = _with_the_model(folder, _continuing(folder, design, calibration), opening)
    return design, opening, _manifest_sections(design, opening)


def _continuing(folder: RunFolder, design: Design, calibration: Calibration | None) -> Design:
    """With the folder's parts, and its calibration unless one is given, if no results would be mixed by that."""
    if not folder.is_new:
        folder.require(study={"seed": design.study.seed})
        asked = folder.manifest.asked
        study = design.study.with_parts(asked.parts)
        if calibration is None and "guided" not in study.plans:
            study = replace(study, calibration=replace(asked.calibration, strength=study.scope.strength))
        design = replace(design, study=replace(study, begun=_begun(folder.manifest, study)))
    joined(folder, design.entries)
    return design


def _begun(manifest: Manifest, study: StudySettings) -> dict[str, dict[str, Any]]:
    """The sizes that the preset gave the folder, if it is asked for in the same way. Presets change with releases."""
    asked = manifest.asked
    scope = {name: value for name, value in as_json(study.scope).items() if name not in ("add", "skip", "force")}
    if asked.preset != study.preset or any(asked.scope.get(name) != value for name, value in scope.items()):
        return {}
    return {
        name: {key: size for key, size in entry.sizes.items() if key != "calibration" and not key.endswith(" plan")}
        for name, entry in manifest.experiments.items()
        if not entry.code
    }


def _with_the_model(folder: RunFolder, design: Design, opening: Opening) -> tuple[Design, Opening]:
    """The design in this tokenizer's columns, and the opening with its prompt settled."""
    opening = opening.with_plans(list(design.study.plans.values()))
    prompting = opening.found[1].settled(paper=design.study.preset == "paper")
    opening = replace(opening, prompting=prompting)
    if opening.group > 1:
        design = replace(design, study=replace(design.study, group=opening.group))
    folder.require(prompting=prompting)
    return design, opening


def _manifest_sections(design: Design, opening: Opening) -> dict[str, Any]:
    study = design.study
    asked = Asked(
        preset=study.preset,
        seed=study.seed,
        scope=as_json(study.scope),
        parts=list(study.parts),
        plans=list(study.plans),
        calibration=study.calibration,
    )
    return {"study": asked, "prompting": opening.found[1]}
