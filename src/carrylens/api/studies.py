"""The main job."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from carrylens.api.inputs import PathLike, as_plan, prompting_for
from carrylens.api.results import Study
from carrylens.engine.settings import DEFAULT_MODEL, Loading, Prompting
from carrylens.repair.plan import Plan
from carrylens.repair.settings import Calibration
from carrylens.report.page import write_page
from carrylens.study import runner
from carrylens.study.settings import Preset, Scope


def run_study(
    model: Any = DEFAULT_MODEL,
    *,
    out: PathLike,
    preset: Preset = "quick",
    scope: Scope | None = None,
    plans: Sequence[Plan | PathLike] = (),
    calibration: Calibration | None = None,
    tokenizer: Any = None,
    prompting: Prompting | None = None,
    loading: Loading | None = None,
    quiet: bool = False,
) -> Study:
    """Run a study into the folder `out`, or go on with the one that is there, and write its report.

    `plans` are used instead of calibrating those repairs; `calibration` sets the fits that the study makes itself.
    """
    given = [as_plan(plan) for plan in plans]
    record = runner.run_study(
        model,
        tokenizer,
        Path(out),
        preset,
        scope or Scope(),
        prompting_for(given, prompting),
        loading or Loading(),
        calibration,
        given,
        quiet,
    )
    study = Study(Path(out), record)
    write_page([record], study.report)
    return study
