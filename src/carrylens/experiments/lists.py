"""The order of the experiments in each kind of run."""

from carrylens.evidence.variables import SEARCHED
from carrylens.experiments import further, one_circuit
from carrylens.experiments.addition import (
    ablation,
    algorithm,
    attention,
    behaviour,
    carry_circuit,
    column_loop,
    confounds,
    copying,
    head_counts,
    heads,
    lean,
    lookahead,
    repair_controls,
    repairs,
    robustness,
    shares,
    sites,
    states,
    subtraction,
    tokens,
    variables,
    worked,
    writers,
    wrong_digits,
)
from carrylens.experiments.any_task import ablation as task_ablation
from carrylens.experiments.any_task import attention as task_attention
from carrylens.experiments.any_task import behaviour as task_behaviour
from carrylens.experiments.any_task import circuit as task_circuit
from carrylens.experiments.any_task import layers, parts, together, variable
from carrylens.experiments.task_settings import on_the_carry
from carrylens.experiments.training import (
    circuit,
    controls,
    cuts,
    design,
    forming,
    generalisation,
    history,
    maps,
    patterns,
    prose,
    staircase,
    training,
)
from carrylens.runs.experiment import usable

TASK_EXPERIMENTS = usable(
    [
        task_behaviour.EXPERIMENT,
        layers.EXPERIMENT,
        parts.EXPERIMENT,
        together.EXPERIMENT,
        task_attention.EXPERIMENT,
        task_ablation.EXPERIMENT,
        task_circuit.EXPERIMENT,
    ]
)
VARIABLE_EXPERIMENTS = [variable.EXPERIMENT]
CIRCUIT_EXPERIMENTS = [one_circuit.EXPERIMENT]
_ON_SUMS = usable(
    [
        behaviour.EXPERIMENT,
        tokens.EXPERIMENT,
        heads.EXPERIMENT,
        worked.EXPERIMENT,
        shares.EXPERIMENT,
        lean.EXPERIMENT,
        attention.EXPERIMENT,
        ablation.EXPERIMENT,
        carry_circuit.EXPERIMENT,
        variables.searching(variable.EXPERIMENT),
        writers.EXPERIMENT,
        lookahead.EXPERIMENT,
        algorithm.EXPERIMENT,
        wrong_digits.EXPERIMENT,
        copying.EXPERIMENT,
        sites.EXPERIMENT,
        states.EXPERIMENT,
        confounds.EXPERIMENT,
        repairs.EXPERIMENT,
        column_loop.EXPERIMENT,
        repair_controls.EXPERIMENT,
        head_counts.EXPERIMENT,
    ]
)
STUDY_EXPERIMENTS = usable(
    [
        *_ON_SUMS,
        subtraction.repeating(_ON_SUMS),
        robustness.repeating(_ON_SUMS),
        further.sampling(_ON_SUMS),
        *map(on_the_carry, TASK_EXPERIMENTS),
    ]
)
# Each stage is enough for a true page: the leading head, then the proof, then the algorithm.
STUDY_FIRST = (
    ("behaviour/add-1", "effects/add-1-*", "confirmation/add-1", "worked/1"),
    ("ablation/add-1-*",),
    tuple(f"{table}/*" for table in (*SEARCHED, "variable_layers", "writers", "transfers")),
)
TUNING_EXPERIMENTS = usable(
    [
        training.EXPERIMENT,
        generalisation.EXPERIMENT,
        maps.EXPERIMENT,
        staircase.EXPERIMENT,
        circuit.EXPERIMENT,
        design.EXPERIMENT,
        patterns.EXPERIMENT,
        cuts.EXPERIMENT,
        controls.EXPERIMENT,
        history.EXPERIMENT,
        forming.searching(variable.EXPERIMENT),
        forming.EXPERIMENT,
        prose.EXPERIMENT,
    ]
)
