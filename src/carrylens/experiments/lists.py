"""The experiments of each kind of run that fits any task, in their order, and what its page says around them."""

from functools import partial

from carrylens.experiments import ablation as task_ablation
from carrylens.experiments import attention as task_attention
from carrylens.experiments import behaviour as task_behaviour
from carrylens.experiments import circuit as task_circuit
from carrylens.experiments import layers, one_circuit, parts, sharing, together, variable
from carrylens.report import accounts as task_accounts
from carrylens.report.accounts import RunKind
from carrylens.report.tasks import tasks_together
from carrylens.study.experiment import usable
from carrylens.study.manifest import CIRCUIT, TASK, VARIABLE
from carrylens.study.task_settings import TASK_SEARCH

TASK_EXPERIMENTS = usable(
    [
        task_behaviour.EXPERIMENT,
        layers.EXPERIMENT,
        parts.EXPERIMENT,
        together.experiment(TASK_SEARCH),
        sharing.EXPERIMENT,
        task_attention.EXPERIMENT,
        task_ablation.EXPERIMENT,
        task_circuit.EXPERIMENT,
    ]
)
VARIABLE_EXPERIMENTS = [variable.EXPERIMENT]
CIRCUIT_EXPERIMENTS = [one_circuit.EXPERIMENT]
_KINDS = {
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
}


def kind_of(name: str) -> RunKind:
    if name in _KINDS:
        return _KINDS[name]
    from carrylens.addition.accounts import KINDS

    return KINDS[name]
