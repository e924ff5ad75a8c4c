"""The experiments of a study of the carry and of a tuning, in their order, and what their pages say around them."""

import re
from dataclasses import replace

from carrylens.addition.carry_heads import CarryHeads, TrainedHeads
from carrylens.addition.comparison import studies_together, tunings_together
from carrylens.addition.experiments import (
    ablation,
    adding,
    again,
    attention,
    behaviour,
    confounds,
    copying,
    cuts,
    depths,
    history,
    ladder,
    learning,
    neurons,
    pointer,
    repair_controls,
    repairs,
    roles,
    sites,
    states,
    stepping,
    targets,
    threshold,
)
from carrylens.addition.training.settings import stored_recipe
from carrylens.experiments import circuit, features, heads, profiles, together
from carrylens.study.manifest import Manifest
from carrylens.study.record import RunKind

(_FEW_HEADS,) = together.experiment.claims
_WORDS = {
    r"\bcolumn": "A column is two digits, or tokens of digits, that stand above each other. Its carry comes from "
    "those to its right.",
    r"[Pp]oint(ing|ed)\b": "To point a head is to give all its attention to one column.",
    r"\b[CO]C\d*\b": "As in the paper, a sum is CC if its first digit gets a carry, and OC if it does not.",
    r"\b[Dd]epths?\b|decid": "The deciding column is the first to the right whose sum is not 9, and the depth is "
    "how far away it is: 1 in 44 + 28, and 2 in 356 + 247.",
    r"\b(Target|Detection) ": "A Target head finds the deciding column. A Detection head pairs a column's digits.",
}


def _in_tokens(manifest: Manifest, text: str) -> str:
    """Call a digit of the answer a token, if the model writes several digits at once."""
    has_long_tokens = manifest.spelling and re.search(r"token of \d digits", manifest.spelling.rule)
    return re.sub(r"([Ff]irst|wrong|higher|each|the|% of) digit", r"\1 token", text) if has_long_tokens else text


CARRY = RunKind(
    sections=[
        [roles.experiment, pointer.experiment, threshold.experiment],
        [ladder.experiment, stepping.experiment],
        [behaviour.experiment, behaviour.tokens],
        [
            replace(heads.experiment, question="Which heads move the carry?"),
            depths.experiment,
            replace(
                together.experiment,
                claims=[replace(_FEW_HEADS, paper="Section 3.2. Mistral-7B: one head moves up to 50 points")],
            ),
            depths.worked,
            attention.experiment,
        ],
        [ablation.experiment],
        [circuit.experiment, neurons.experiment, adding.experiment],
        [features.experiment, profiles.experiment],
        [copying.experiment],
        [sites.experiment, states.experiment, confounds.experiment],
        [repairs.experiment, repair_controls.loop, repair_controls.experiment, repair_controls.counts],
        [again.subtraction],
        [again.robustness],
    ],
    heads=CarryHeads,
    heading="How {model} adds numbers",
    opening=("stepping", "ladder", "worked-sum", "behaviour"),
    doubt="Only one wording of the prompt was tried, and another may need other heads, or fail. The number of heads "
    "also varies with the random sample. To try other prompts and samples, add the part “robustness”.",
    words=_WORDS,
    reworded=_in_tokens,
    # Each stage is enough for a true page: the leading head, the proof, and then what the other experiments read.
    first=(("behaviour/add-1", "effects/add-1-*", "confirmation/add-1", "worked/1"), ("ablation/add-1-*",)),
    joint_figures=studies_together,
)


def _training(manifest: Manifest) -> dict[str, str]:
    return {"Training": stored_recipe(manifest).in_words(manifest.model.layers, manifest.steps, manifest.tokens)}


TRAINING = RunKind(
    sections=[
        [learning.training],
        [learning.experiment],
        [
            replace(heads.experiment, name="maps", question="Which heads move the carry now?"),
            replace(attention.experiment, name="staircase", claims=()),
            learning.before,
        ],
        [targets.experiment, cuts.patterns],
        [cuts.experiment],
        [history.experiment],
        [replace(roles.experiment, parts={}, claims=()), history.forming],
        [learning.cost],
    ],
    heads=TrainedHeads,
    heading="What training teaches {model} about carries",
    opening=("tally", "design", "circuit-digits", "forming", "variables-forming"),
    doubt="This is one training run, and another seed may grow other heads.",
    words=_WORDS,
    reworded=_in_tokens,
    joint_figures=tunings_together,
    label=lambda manifest: f"depth {stored_recipe(manifest).max_depth}, seed {stored_recipe(manifest).seed}",
    details=_training,
)
