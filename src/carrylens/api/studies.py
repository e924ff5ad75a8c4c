"""The main job."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from carrylens.api.inputs import PathLike, as_plan, model_for, prompting_for
from carrylens.api.results import Study
from carrylens.api.stored import finish
from carrylens.api.upgrade import calibration_as_begun, store_upgrade, upgrade_study
from carrylens.arithmetic.prompting import Prompting
from carrylens.engine.settings import Loading
from carrylens.evidence.record import Record
from carrylens.experiments.lists import STUDY_EXPERIMENTS, STUDY_TABLES
from carrylens.experiments.settings import Preset, Scope, StudySettings
from carrylens.repair.plan import Plan
from carrylens.repair.settings import Calibration
from carrylens.runs.design import Design, joined
from carrylens.runs.folder import RunFolder, claim
from carrylens.runs.manifest import STUDY
from carrylens.runs.own_code import ExperimentLike, as_experiments

if TYPE_CHECKING:
    from carrylens.runs.forecast import Forecast
    from carrylens.runs.opening import Opening


def run_study(
    model: Any = None,
    *,
    out: PathLike,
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

    `plans` are used instead of calibrating those repairs; `calibration` sets the fits that the study makes itself.
    `experiments` are your own, or their files. A folder keeps the parts and experiments that it has, and gains these.
    Without a model, it is the first plan's, or else the default.
    `ray` is the address of a Ray cluster to spread the work over, or `local` to start one.
    """
    design = _design(preset, scope, plans, calibration, experiments)
    with claim(Path(out)) as folder:
        design = _continuing(folder, design)
        design, opening = _with_the_model(folder, design, model, tokenizer, prompting, loading)
        from carrylens.runs.study import measure, require_model

        if folder.manifest.get("format") == 1:
            # The earlier release cannot go on with an upgraded folder, so a refused run must leave it as it is.
            require_model(opening, folder)
            store_upgrade(folder)
        settings = _manifest_sections(design, opening)
        tables = measure(design, settings, opening, folder, ray, quiet)
        return finish(folder, design.own, tables, **settings)


def forecast_study(
    model: Any = None,
    *,
    out: PathLike,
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
    folder = RunFolder(Path(out), STUDY)
    design = _continuing(folder, _design(preset, scope, plans, calibration, experiments))
    design, opening = _with_the_model(folder, design, model, tokenizer, prompting, loading)
    from carrylens.runs.study import dry_run

    return dry_run(design, opening, folder)


def _design(
    preset: Preset,
    scope: Scope | None,
    plans: Sequence[Plan | PathLike],
    calibration: Calibration | None,
    experiments: ExperimentLike | Iterable[ExperimentLike],
) -> Design:
    study = StudySettings.of(preset, scope or Scope(), calibration, [as_plan(plan) for plan in plans])
    return Design(STUDY_EXPERIMENTS, as_experiments(experiments), study, STUDY_TABLES)


def _continuing(folder: RunFolder, design: Design) -> Design:
    """With the parts that the folder has already, unless its results would be mixed with others."""
    folder.require(study={"seed": design.study.seed})
    upgrade_study(folder, design)
    if folder.manifest:
        rules, calibration = Record(folder.manifest, {}).rules, calibration_as_begun(folder, design.study.calibration)
        design = replace(design, study=replace(design.study, rules=rules, calibration=calibration))
    design = replace(design, study=design.study.with_parts(folder.manifest.get("sizes", {}).get("parts", ())))
    joined(folder, design.entries)
    return design


def _with_the_model(
    folder: RunFolder, design: Design, model: Any, tokenizer: Any, prompting: Prompting | None, loading: Loading | None
) -> tuple[Design, Opening]:
    """The design in this tokenizer's columns, and how the model is opened."""
    plans = list(design.study.plans.values())
    (model, loading), prompting = model_for(plans, model, loading), prompting_for(plans, prompting)
    from carrylens.repair.apply import check_plan
    from carrylens.runs.opening import Opening
    from carrylens.sums.opening import find_model, group_for

    source, prompting = find_model(model, tokenizer, prompting, loading)
    prompting = prompting.settled(paper=design.study.preset == "paper")
    if (group := group_for(source, None, prompting, None)) > 1:
        design = replace(design, study=replace(design.study, group=group))
    folder.require(prompting=prompting.stored())
    return design, Opening(
        model, tokenizer, prompting, loading or Loading(), checks=[partial(check_plan, plan) for plan in plans]
    )


def _manifest_sections(design: Design, opening: Opening) -> dict[str, Any]:
    """What was asked, for a reader. Only each experiment's own sizes are ever compared."""
    study = design.study
    sizes = {name: size for each in reversed(design.built_in) for name, size in each.sizes(study).items()}
    plans = {name: sizes[f"{name} plan"] for name in study.plans}
    return {
        "rules": study.rules,
        "study": {"preset": study.preset, **asdict(study.scope), "plans": plans},
        "sizes": sizes | {"parts": study.parts},
        "prompting": opening.prompting.stored(),
        "calibration": asdict(study.calibration),
    }
