"""carrylens: find, test and repair the attention heads that carry digits in a language model's addition.

The names below are the whole public interface. Each is imported when it is first used, since torch is slow to load.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from carrylens.addition.analysis import Analysis
    from carrylens.addition.arithmetic.problem import Problem
    from carrylens.addition.arithmetic.reader import read_problems
    from carrylens.addition.repair.plan import Plan
    from carrylens.addition.repair.settings import Calibration
    from carrylens.addition.training.settings import Growth, Training
    from carrylens.api.analysis import ablate, attention, behaviour, trace
    from carrylens.api.checkup import check
    from carrylens.api.circuits import Circuit, circuit
    from carrylens.api.explanation import Explanation
    from carrylens.api.patching import patch
    from carrylens.api.repairs import calibrate, explain, solve
    from carrylens.api.results import Result, Study, Tuning, Variable
    from carrylens.api.stored import open_study, write_report
    from carrylens.api.studies import forecast_study, run_study
    from carrylens.api.sum_inputs import sample_pairs, sample_problems
    from carrylens.api.tuning import finetune, grow, grow_several
    from carrylens.api.variables import variable
    from carrylens.engine.settings import Loading
    from carrylens.errors import CarrylensError, CarrylensWarning
    from carrylens.methods.editing.edits import Edit
    from carrylens.methods.model import Model
    from carrylens.methods.opening import open_model
    from carrylens.methods.variables.subspace import Subspace
    from carrylens.prompting import Prompting
    from carrylens.report.drawing import Figure
    from carrylens.study.claims import Check, Claim
    from carrylens.study.experiment import Experiment, Unit
    from carrylens.study.intervals import Estimate
    from carrylens.study.scope import Scope
    from carrylens.tasks.reading import read_task
    from carrylens.tasks.task import Task

_HOMES = {
    "api.analysis": ("ablate", "attention", "behaviour", "trace"),
    "api.checkup": ("check",),
    "api.circuits": ("Circuit", "circuit"),
    "api.patching": ("patch",),
    "api.repairs": ("calibrate", "explain", "solve"),
    "api.explanation": ("Explanation",),
    "api.results": ("Result", "Study", "Tuning", "Variable"),
    "api.variables": ("variable",),
    "methods.variables.subspace": ("Subspace",),
    "api.sum_inputs": ("sample_pairs", "sample_problems"),
    "api.stored": ("open_study", "write_report"),
    "api.studies": ("forecast_study", "run_study"),
    "api.tuning": ("finetune", "grow", "grow_several"),
    "addition.arithmetic.problem": ("Problem",),
    "prompting": ("Prompting",),
    "addition.arithmetic.reader": ("read_problems",),
    "engine.settings": ("Loading",),
    "errors": ("CarrylensError", "CarrylensWarning"),
    "study.claims": ("Check", "Claim"),
    "study.intervals": ("Estimate",),
    "study.scope": ("Scope",),
    "addition.analysis": ("Analysis",),
    "methods.editing.edits": ("Edit",),
    "methods.model": ("Model",),
    "methods.opening": ("open_model",),
    "addition.repair.plan": ("Plan",),
    "addition.repair.settings": ("Calibration",),
    "report.drawing": ("Figure",),
    "study.experiment": ("Experiment", "Unit"),
    "tasks.reading": ("read_task",),
    "tasks.task": ("Task",),
    "addition.training.settings": ("Growth", "Training"),
}
__all__ = [
    "Analysis", "Calibration", "CarrylensError", "CarrylensWarning", "Check", "Circuit", "Claim", "Edit", "Estimate",
    "Experiment", "Explanation", "Figure", "Growth", "Loading", "Model", "Plan", "Problem", "Prompting", "Result",
    "Scope", "Study", "Subspace", "Task", "Training", "Tuning", "Unit", "Variable", "ablate", "attention", "behaviour",
    "calibrate", "check", "circuit", "explain", "finetune", "forecast_study", "grow", "grow_several", "open_model",
    "open_study", "patch", "read_problems", "read_task", "run_study", "sample_pairs", "sample_problems", "solve",
    "trace", "variable", "write_report",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"carrylens.{home}"), name)
    raise AttributeError(f"module 'carrylens' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
