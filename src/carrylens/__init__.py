"""carrylens: find, test and repair the attention heads that carry digits in a language model's addition.

The names below are the whole public interface. Each is imported when it is first used, since torch is slow to load.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from carrylens.api.analysis import ablate, attention, behaviour, trace
    from carrylens.api.repairs import calibrate, explain, solve
    from carrylens.api.results import Explanation, Result, Study, Tuning
    from carrylens.api.stored import open_study, write_report
    from carrylens.api.studies import forecast_study, run_study
    from carrylens.api.tuning import finetune
    from carrylens.arithmetic.files.reader import read_problems
    from carrylens.arithmetic.problem import Problem
    from carrylens.engine.settings import Loading, Prompting
    from carrylens.errors import CarrylensError, CarrylensWarning
    from carrylens.repair.plan import Plan
    from carrylens.repair.settings import Calibration
    from carrylens.study.settings import Scope
    from carrylens.study.tuning.settings import Analysis
    from carrylens.training.settings import Training

_HOMES = {
    "api.analysis": ("ablate", "attention", "behaviour", "trace"),
    "api.repairs": ("calibrate", "explain", "solve"),
    "api.results": ("Explanation", "Result", "Study", "Tuning"),
    "api.stored": ("open_study", "write_report"),
    "api.studies": ("forecast_study", "run_study"),
    "api.tuning": ("finetune",),
    "arithmetic.files.reader": ("read_problems",),
    "arithmetic.problem": ("Problem",),
    "engine.settings": ("Loading", "Prompting"),
    "errors": ("CarrylensError", "CarrylensWarning"),
    "repair.plan": ("Plan",),
    "repair.settings": ("Calibration",),
    "study.settings": ("Scope",),
    "study.tuning.settings": ("Analysis",),
    "training.settings": ("Training",),
}
__all__ = [
    "Analysis", "Calibration", "CarrylensError", "CarrylensWarning", "Explanation", "Loading", "Plan", "Problem",
    "Prompting", "Result", "Scope", "Study", "Training", "Tuning", "ablate", "attention", "behaviour", "calibrate",
    "explain", "finetune", "forecast_study", "open_study", "read_problems", "run_study", "solve", "trace",
    "write_report",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"carrylens.{home}"), name)
    raise AttributeError(f"module 'carrylens' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
