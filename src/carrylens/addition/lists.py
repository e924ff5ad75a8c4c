"""The experiments of a study of the carry and of a tuning, in their order, and what their pages say around them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from carrylens.addition.carry_heads import CarryHeads, TrainedHeads
from carrylens.addition.comparison import studies_together, tunings_together
from carrylens.addition.experiments import (
    ablation,
    again,
    attention,
    behaviour,
    confounds,
    copying,
    cuts,
    depths,
    history,
    learning,
    neurons,
    repair_controls,
    repairs,
    sites,
    states,
    targets,
)
from carrylens.addition.source import TrainedSums
from carrylens.addition.training.settings import stored_recipe
from carrylens.experiments import circuit, heads, together, variable, variable_search
from carrylens.study.experiment import Experiment
from carrylens.study.manifest import Manifest
from carrylens.study.record import RunKind
from carrylens.study.units import Unit

(_FEW_HEADS,) = together.experiment.claims
CARRY = RunKind(
    experiments=[
        behaviour.experiment,
        behaviour.tokens,
        replace(heads.experiment, question="Which heads move the carry?"),
        depths.experiment,
        replace(
            together.experiment,
            claims=[replace(_FEW_HEADS, paper="Section 3.2. Mistral-7B: one head moves up to 50 points")],
        ),
        depths.worked,
        attention.experiment,
        ablation.experiment,
        circuit.experiment,
        neurons.experiment,
        copying.experiment,
        sites.experiment,
        states.experiment,
        confounds.experiment,
        repairs.experiment,
        repair_controls.loop,
        repair_controls.experiment,
        repair_controls.counts,
        again.subtraction,
        again.robustness,
    ],
    heads=CarryHeads,
    heading="How {} carries digits",
    opening=("worked-sum", "circuit"),
    subject="sums",
    # Each stage is enough for a true page: the leading head, and then the proof.
    first=(("behaviour/add-1", "effects/add-1-*", "confirmation/add-1", "worked/1"), ("ablation/add-1-*",)),
    joint_figures=studies_together,
)


_OF_VARIABLES = (variable_search.experiment, variable.experiment)
_VARIABLE_TABLES = tuple(table for each in _OF_VARIABLES for table in each.tables)


def _variable_searches(_: Any, study: TrainedSums) -> Iterator[Unit]:
    """Yield the units of the search for the variables of a grown adder."""
    source = replace(study.variables, written=frozenset(_VARIABLE_TABLES))
    units = [unit for each in _OF_VARIABLES for unit in each.listed(source.sizes, source)]
    # The same adder with random weights is its own first checkpoint, and the page does not tell the inputs apart.
    wanted = [unit for unit in units if not unit.matches(["*-untrained", "variable_inputs/*"])]
    for unit in [] if study.tuned else wanted:
        yield replace(unit, only_if=lambda run: run.heads.is_able)


def _training(manifest: Manifest) -> dict[str, str]:
    return {"Training": stored_recipe(manifest).in_words(manifest.model.layers, manifest.steps, manifest.tokens)}


TRAINING = RunKind(
    experiments=[
        learning.training,
        learning.experiment,
        replace(heads.experiment, name="maps", question="Which heads move the carry now?"),
        replace(attention.experiment, name="staircase", claims=()),
        learning.before,
        targets.experiment,
        cuts.patterns,
        cuts.experiment,
        history.experiment,
        Experiment("variables", "Variables", tables=_VARIABLE_TABLES, needs=("behaviour",), units=_variable_searches),
        history.forming,
        learning.cost,
    ],
    heads=TrainedHeads,
    heading="What training teaches {} about carries",
    opening=("design", "circuit-digits", "forming", "variables-forming"),
    subject="sums",
    joint_figures=tunings_together,
    label=lambda manifest: f"depth {stored_recipe(manifest).max_depth}, seed {stored_recipe(manifest).seed}",
    details=_training,
)
