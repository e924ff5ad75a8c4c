"""The experiments of each kind of run that fits any task, in their order, and what its page says around them."""

from dataclasses import replace

from carrylens.experiments import (
    ablation,
    behaviour,
    circuit,
    features,
    heads,
    hypothesis,
    places,
    profiles,
    together,
    variable,
    variable_search,
)
from carrylens.report.circuits import Circuit
from carrylens.report.patches import tasks_together
from carrylens.study.record import RunKind
from carrylens.study.task_source import TaskHeads

# What a task's run calls the experiments, claims and figures that it shares with the carry's.
_FOR_A_TASK = {name: f"task-{name}" for name in ("together", "few-heads", "circuit", "faithfulness")} | {
    "heads": "task-parts",
    "maps": "task-map",
    "confirmation": "task-heads",
}
_OF_A_TASK = (
    [behaviour.experiment],
    [places.layers],
    [heads.experiment, heads.blocks],
    [features.experiment],
    [together.experiment, together.sharing],
    [places.experiment],
    [ablation.experiment],
    [circuit.experiment],
    [profiles.experiment],
)
_OF_PAIRS = (
    "The test pairs are new, but may share templates and words with the finding pairs. So the result holds for pairs "
    "like these, and no more."
)
TASK = RunKind(
    sections=[[each.renamed(_FOR_A_TASK) for each in section] for section in _OF_A_TASK],
    heads=TaskHeads,
    heading="How {model} does the task of {task}",
    opening=("task-pair", "features", "task-heads"),
    doubt=_OF_PAIRS,
    stored_as={name: f"task_{name}" for name in ("behaviour", "effects", "together")}
    | {"confirmation": "task_tests", "edges": "task_circuit"},
    joint_figures=tasks_together,
)
CIRCUIT = RunKind(
    sections=[
        [
            replace(
                circuit.experiment,
                needs_skill=False,
                parts={},
                claims=(),
                summary=lambda run: {"circuit": Circuit(run.some("edges")).summary},
                files=lambda run: Circuit(run.some("edges"))._files(),
            )
        ]
    ],
    heads=TaskHeads,
    heading="A circuit in {model}",
    opening=("circuit", "faithfulness"),
    doubt="A circuit that is enough need not be the only one, or the one that the model relies on in other texts.",
    stored_as={"edges": "circuit"},
)
VARIABLE = RunKind(
    sections=[[variable_search.experiment], [variable.experiment], [hypothesis.experiment]],
    heads=TaskHeads,
    heading="The variables of {task} in {model}",
    opening=("hypothesis", "one-swap", "variable"),
    doubt=_OF_PAIRS,
)
