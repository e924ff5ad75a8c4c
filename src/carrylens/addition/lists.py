"""The order of the experiments in each kind of run."""

from dataclasses import replace

from carrylens.addition.experiments import (
    ablation,
    attention,
    behaviour,
    carry_circuit,
    column_loop,
    confounds,
    copying,
    head_counts,
    heads,
    lean,
    repair_controls,
    repairs,
    robustness,
    sites,
    states,
    subtraction,
    tokens,
    worked,
)
from carrylens.addition.experiments.training import (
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
from carrylens.addition.units import CARRY_SEARCH
from carrylens.experiments import together, variable
from carrylens.study.experiment import usable

_ON_SUMS = usable(
    [
        behaviour.EXPERIMENT,
        tokens.EXPERIMENT,
        heads.EXPERIMENT,
        # The page's answer stays that of the carry's own experiments.
        replace(
            together.experiment(CARRY_SEARCH, "Section 3.2. Mistral-7B: one head moves up to 50 points"),
            is_core=True,
            summary=lambda _: {},
        ),
        worked.EXPERIMENT,
        lean.EXPERIMENT,
        attention.EXPERIMENT,
        ablation.EXPERIMENT,
        carry_circuit.EXPERIMENT,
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
    ]
)
# Each stage is enough for a true page: the leading head, and then the proof.
STUDY_FIRST = (
    ("behaviour/add-1", "effects/add-1-*", "confirmation/add-1", "worked/1"),
    ("ablation/add-1-*",),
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
