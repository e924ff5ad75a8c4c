"""What a page says of each kind of run, around its experiments."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from carrylens.evidence.record import Record
from carrylens.experiments import accounts, task_accounts
from carrylens.experiments.lists import (
    CIRCUIT_EXPERIMENTS,
    STUDY_EXPERIMENTS,
    TASK_EXPERIMENTS,
    TUNING_EXPERIMENTS,
    VARIABLE_EXPERIMENTS,
)
from carrylens.report.comparison import studies_together, tunings_together
from carrylens.report.drawing import Figure
from carrylens.report.tasks import tasks_together
from carrylens.runs.experiment import Experiment
from carrylens.runs.manifest import CIRCUIT, STUDY, TASK, TUNING, VARIABLE, Manifest


@dataclass(frozen=True, kw_only=True)
class RunKind:
    """`heading` has a place for the model's name, and the page opens with the figures named in `opening`.

    `group` is the same for seeds of one setting, and `variant` tells runs of one model apart. `joint_figures` draws
    several runs, with their labels, in the same charts.
    """

    experiments: Sequence[Experiment]
    heading: str
    opening: tuple[str, ...]
    variant: Callable[[Manifest], str]
    group: Callable[[Manifest], str]
    details: Callable[[Record], dict[str, str]]
    command: Callable[[Manifest], str]
    methods: Callable[[Record], str]
    joint_figures: Callable[[Sequence[Record], Sequence[str]], Iterable[Figure]]
    subject: str = "sums"


KINDS = {
    STUDY: RunKind(
        experiments=STUDY_EXPERIMENTS,
        heading="How {} carries digits",
        opening=("worked-sum", "circuit"),
        variant=lambda run: f"{run.asked.preset}, seed {run.asked.seed}",
        group=lambda run: f"the {run.asked.preset} preset",
        details=partial(accounts.study_details, STUDY_EXPERIMENTS),
        command=accounts.study_command,
        methods=accounts.study_methods,
        joint_figures=studies_together,
    ),
    TASK: RunKind(
        experiments=TASK_EXPERIMENTS,
        heading="How {} does this task",
        opening=("task-pair", "task-heads"),
        variant=task_accounts.variant,
        group=lambda run: run.tasked.name,
        details=task_accounts.details,
        command=task_accounts.command,
        methods=task_accounts.methods,
        joint_figures=tasks_together,
        subject="task",
    ),
    CIRCUIT: RunKind(
        experiments=CIRCUIT_EXPERIMENTS,
        heading="A circuit in {}",
        opening=("circuit",),
        variant=task_accounts.variant,
        group=lambda run: run.tasked.name,
        details=lambda record: {"Pairs": record.manifest.tasked.name},
        command=partial(task_accounts.search_command, "circuit"),
        methods=task_accounts.circuit_methods,
        joint_figures=lambda records, labels: (),
        subject="task",
    ),
    VARIABLE: RunKind(
        experiments=VARIABLE_EXPERIMENTS,
        heading="A variable in {}",
        opening=("variable",),
        variant=task_accounts.variant,
        group=lambda run: run.tasked.name,
        details=lambda record: {"Variable": record.manifest.tasked.name},
        command=partial(task_accounts.search_command, "variable"),
        methods=task_accounts.variable_methods,
        joint_figures=lambda records, labels: (),
        subject="variable",
    ),
    TUNING: RunKind(
        experiments=TUNING_EXPERIMENTS,
        heading="What training teaches {} about carries",
        opening=("design", "circuit-digits", "forming", "variables-forming"),
        variant=lambda run: f"depth {run.recipe.max_depth}, seed {run.recipe.seed}",
        group=lambda run: f"training to depth {run.recipe.max_depth}",
        details=accounts.tuning_details,
        command=accounts.tuning_command,
        methods=accounts.tuning_methods,
        joint_figures=tunings_together,
    ),
}
