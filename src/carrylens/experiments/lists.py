"""A study and a tuning, as two lists of experiments and the words that introduce them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from carrylens.evidence.record import FURTHER, Record
from carrylens.experiments import (
    ablation,
    accounts,
    attention,
    behaviour,
    carry_circuit,
    column_loop,
    comparison,
    confounds,
    further,
    head_counts,
    heads,
    lean,
    repair_controls,
    repairs,
    robustness,
    shares,
    sites,
    states,
    subtraction,
    tokens,
    worked,
)
from carrylens.experiments.tuning import (
    circuit,
    controls,
    cuts,
    generalisation,
    history,
    maps,
    patterns,
    prose,
    staircase,
    training,
)
from carrylens.report.drawing import Figure
from carrylens.runs.experiment import Experiment
from carrylens.runs.manifest import STUDY, TUNING

# They are also run on differences.
_FOR_EITHER_OPERATION = ("behaviour", "heads", "attention", "ablation", "repairs")

_ON_SUMS = [
    behaviour.EXPERIMENT,
    tokens.EXPERIMENT,
    heads.EXPERIMENT,
    worked.EXPERIMENT,
    shares.EXPERIMENT,
    lean.EXPERIMENT,
    attention.EXPERIMENT,
    ablation.EXPERIMENT,
    carry_circuit.EXPERIMENT,
    sites.EXPERIMENT,
    states.EXPERIMENT,
    confounds.EXPERIMENT,
    repairs.EXPERIMENT,
    column_loop.EXPERIMENT,
    repair_controls.EXPERIMENT,
    head_counts.EXPERIMENT,
]
STUDY_EXPERIMENTS = [
    *_ON_SUMS,
    subtraction.repeating([each for each in _ON_SUMS if each.name in _FOR_EITHER_OPERATION]),
    robustness.repeating([each for each in _ON_SUMS if each.name in (*_FOR_EITHER_OPERATION, "lean")]),
    further.sampling(_ON_SUMS),
]
TUNING_EXPERIMENTS = [
    training.EXPERIMENT,
    generalisation.EXPERIMENT,
    maps.EXPERIMENT,
    staircase.EXPERIMENT,
    circuit.EXPERIMENT,
    patterns.EXPERIMENT,
    cuts.EXPERIMENT,
    controls.EXPERIMENT,
    history.EXPERIMENT,
    prose.EXPERIMENT,
]
# The built-in experiments read these by name, so a user's experiment may not write one, even where they are skipped.
_ON_SUMS_TABLES = (
    *("ablation", "answers", "behaviour", "chains", "confirmation", "control_patch", "controls", "edges", "effects"),
    *("fits", "grid", "looks", "mediation", "neuron_ablation", "neuron_grid", "neuron_mediation", "neuron_tests"),
    *("neurons", "pattern", "plans", "prompts", "sites", "sites_confirmation", "staircase", "states", "together"),
    *("column_loop", "fixed_width", "head_counts", "shares", "steps", "tokens", "worked"),
)
STUDY_TABLES = tuple(prefix + table for prefix in ("", FURTHER, robustness.VARIED) for table in _ON_SUMS_TABLES)
TUNING_TABLES = (
    *("accuracy_history", "answers", "behaviour", "circuit", "circuit_ablation", "circuit_pattern", "confirmation"),
    *("cut_controls", "effects", "following", "following_confirmation", "following_history", "held_out", "history"),
    *("loss", "pairing", "pairing_history", "pattern", "prose", "staircase", "target_confirmation"),
)
# A folder of format 1 keeps the claims that it had.
NEW_IN_FORMAT_2 = (controls.EXPERIMENT.name,)


@dataclass(frozen=True, kw_only=True)
class RunKind:
    """`heading` has a place for the model's name, and the page opens with the figures named in `opening`.

    `variant` tells runs of one model apart, and `group` is the same for seeds of one setting. `joint_figures` draws
    several runs, with their labels, in the same charts.
    """

    experiments: Sequence[Experiment]
    heading: str
    opening: tuple[str, ...]
    variant: Callable[[Record], str]
    group: Callable[[Record], str]
    details: Callable[[Record], dict[str, str]]
    command: Callable[[Record], str]
    methods: Callable[[Record], str]
    joint_figures: Callable[[Sequence[Record], Sequence[str]], Iterable[Figure]]


KINDS = {
    STUDY: RunKind(
        experiments=STUDY_EXPERIMENTS,
        heading="How {} carries digits",
        opening=("worked-sum", "circuit"),
        variant=lambda run: "{preset}, seed {seed}".format(**run.manifest["study"]),
        group=lambda run: "the {preset} preset".format(**run.manifest["study"]),
        details=partial(accounts.study_details, STUDY_EXPERIMENTS),
        command=accounts.study_command,
        methods=accounts.study_methods,
        joint_figures=comparison.joint_figures,
    ),
    TUNING: RunKind(
        experiments=TUNING_EXPERIMENTS,
        heading="What training teaches {} about carries",
        opening=("circuit-digits", "forming"),
        variant=lambda run: "depth {max_depth}, seed {seed}".format(**run.manifest["training"]),
        group=lambda run: "training to depth {max_depth}".format(**run.manifest["training"]),
        details=accounts.tuning_details,
        command=accounts.tuning_command,
        methods=accounts.tuning_methods,
        joint_figures=generalisation.joint_figures,
    ),
}
