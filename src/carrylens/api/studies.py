"""The main job."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from carrylens.api.inputs import PathLike, as_plan, model_for, prompting_for
from carrylens.api.results import Study
from carrylens.engine.loading import usual_prompting
from carrylens.engine.settings import Loading, Prompting
from carrylens.repair.plan import Plan
from carrylens.repair.settings import Calibration
from carrylens.report.page import write_page
from carrylens.study import runner
from carrylens.study.design import Design
from carrylens.study.forecast import Forecast
from carrylens.study.settings import Preset, Scope


def run_study(
    model: Any = None,
    *,
    out: PathLike,
    preset: Preset = "quick",
    scope: Scope | None = None,
    plans: Sequence[Plan | PathLike] = (),
    calibration: Calibration | None = None,
    tokenizer: Any = None,
    prompting: Prompting | None = None,
    loading: Loading | None = None,
    ray: str | None = None,
    quiet: bool = False,
) -> Study:
    """Run a study into the folder `out`, or go on with the one that is there, and write its report.

    `plans` are used instead of calibrating those repairs; `calibration` sets the fits that the study makes itself.
    Without a model, it is the first plan's, or else the default.
    `ray` is the address of a Ray cluster to spread the work over, or `local` to start one.
    """
    design, model, loading = _design(model, preset, scope, plans, calibration, prompting, loading)
    record = runner.run_study(design, model, tokenizer, loading, Path(out), ray, quiet)
    study = Study(Path(out), record)
    write_page([record], study.report)
    return study


def forecast_study(
    model: Any = None,
    *,
    out: PathLike,
    preset: Preset = "quick",
    scope: Scope | None = None,
    plans: Sequence[Plan | PathLike] = (),
    calibration: Calibration | None = None,
    tokenizer: Any = None,
    prompting: Prompting | None = None,
    loading: Loading | None = None,
) -> Forecast:
    """What `run_study` would still have to do, its memory, and its time from a short measurement. Writes nothing."""
    design, model, loading = _design(model, preset, scope, plans, calibration, prompting, loading)
    return runner.dry_run(design, model, tokenizer, loading, Path(out))


def _design(
    model: Any,
    preset: Preset,
    scope: Scope | None,
    plans: Sequence[Plan | PathLike],
    calibration: Calibration | None,
    prompting: Prompting | None,
    loading: Loading | None,
) -> tuple[Design, Any, Loading]:
    given = [as_plan(plan) for plan in plans]
    model, loading = model_for(given, model, loading)
    loading = loading or Loading()
    prompting = prompting_for(given, prompting) or usual_prompting(model, loading)
    return Design.of(preset, scope or Scope(), prompting, calibration, given), model, loading
