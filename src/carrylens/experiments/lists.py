"""A study and a tuning, as two lists of experiments and the words that introduce them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from carrylens.evidence.record import Record
from carrylens.experiments import (
    ablation,
    attention,
    behaviour,
    carry_circuit,
    confounds,
    heads,
    lean,
    repairs,
    sites,
    states,
    subtraction,
    tokens,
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
    lean.EXPERIMENT,
    attention.EXPERIMENT,
    ablation.EXPERIMENT,
    carry_circuit.EXPERIMENT,
    sites.EXPERIMENT,
    states.EXPERIMENT,
    confounds.EXPERIMENT,
    repairs.EXPERIMENT,
]
STUDY_EXPERIMENTS = [
    *_ON_SUMS,
    subtraction.repeating([each for each in _ON_SUMS if each.name in _FOR_EITHER_OPERATION]),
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
# A folder of format 1 keeps the claims that it had.
NEW_IN_FORMAT_2 = (controls.EXPERIMENT.name,)


@dataclass(frozen=True)
class RunKind:
    """`heading` has a place for the model's name. `variant` tells runs of one model apart, and `details` describe one.

    `joint_figure` draws several runs, with their labels, in one chart. `group` is the same for seeds of one setting.
    """

    experiments: Sequence[Experiment]
    heading: str
    variant: Callable[[Record], str]
    details: Callable[[Record], dict[str, str]]
    joint_figure: Callable[[Sequence[Record], Sequence[str]], Figure | None] = lambda _records, _labels: None
    group: Callable[[Record], str] = lambda _record: "these settings"


def _study_details(record: Record) -> dict[str, str]:
    study, sizes, minutes = record.manifest["study"], record.manifest["sizes"], record.manifest["seconds"] / 60
    work = f"{minutes:.1f} minutes of work"
    ran = {*sizes["parts"], *["fits"] * (not record.rows("plans", repair="blind").empty)}
    left = [f"{what} ({part})" for each in STUDY_EXPERIMENTS for part, what in each.parts.items() if part not in ran]
    return {
        "Study": f"{study['preset']} preset, {sizes['method']} method, seed {study['seed']}; {work}",
        "Problems": "Heads are found, strengths are tuned and results are measured on three disjoint sets.",
    } | ({"Left out": f"{'; '.join(left)}. The same command with --add NAME adds one to this run."} if left else {})


def _tuning_details(record: Record) -> dict[str, str]:
    manifest, recipe = record.manifest, record.manifest["training"]
    trained = f"the last {layers} layers" if (layers := recipe.get("trained_layers")) else "every weight"
    return {
        "Training": (
            f"{recipe['preset']} preset; depth up to {recipe['max_depth']}, up to {recipe['max_digits']} digits; "
            f"{manifest['steps']} steps of {recipe['batch']} problems, about {manifest['tokens']:,} tokens; "
            f"{recipe['optimizer'].partition('_')[0]} on {trained}; learning "
            f"rate {recipe['learning_rate']}; {'bfloat16 arithmetic; ' * recipe['bf16']}seed {recipe['seed']}"
        ),
        "Problems": "The model is trained, heads are found and results are measured on three disjoint sets.",
    }


KINDS = {
    STUDY: RunKind(
        STUDY_EXPERIMENTS, "How {} carries digits", lambda run: run.manifest["study"]["preset"], _study_details
    ),
    TUNING: RunKind(
        TUNING_EXPERIMENTS,
        "What training teaches {} about carries",
        lambda run: "depth {max_depth}, seed {seed}".format(**run.manifest["training"]),
        _tuning_details,
        generalisation.joint_figure,
        lambda run: "training to depth {max_depth}".format(**run.manifest["training"]),
    ),
}
