"""What a page and a paper say of how a run on sums was made: its details, its command and its methods."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any, cast

from carrylens.addition.analysis import Analysis, text_digest
from carrylens.addition.figures.comparison import studies_together, tunings_together
from carrylens.addition.lists import STUDY_EXPERIMENTS, TUNING_EXPERIMENTS
from carrylens.addition.repair.settings import Calibration, stored_calibration
from carrylens.addition.settings import StudySettings
from carrylens.addition.training.settings import stored_recipe
from carrylens.prompting import Prompting
from carrylens.report.accounts import RunKind, as_flags, own_experiments, the_model
from carrylens.study.experiment import Experiment
from carrylens.study.intervals import METHODS
from carrylens.study.manifest import FORMAT, STUDY, TUNING, Manifest
from carrylens.study.record import Record
from carrylens.study.scope import PARTS, Preset, Scope

_SETS = "Heads were found, strengths were tuned and results were measured on three disjoint sets of problems."
_TRAINING_FLAGS = (
    "preset",
    "max_depth",
    "steps",
    "batch",
    "max_digits",
    "learning_rate",
    "bf16",
    "checkpoints",
    "seed",
)


def study_details(experiments: Sequence[Experiment], record: Record) -> dict[str, str]:
    manifest = record.manifest
    study = manifest.asked
    method = manifest.sizes.get("method", "no")
    minutes = manifest.seconds / 60
    details = {"Study": f"{study.preset} preset, {method} method, seed {study.seed}; {minutes:.1f} minutes of work"}
    if manifest.format < FORMAT:
        details["Stored"] = "An earlier release measured this run. Its claims are judged here by today's rules."
    usual = asdict(Calibration(seed=study.seed, strength=study.scope["strength"]))
    if own := {
        name: value
        for name, value in asdict(stored_calibration(manifest)).items()
        if value != usual[name] and name != "depths"
    }:
        details["Calibration"] = f"Set in Python or by a plan, and not by the command below: {own}"
    ran = study.parts if record.rows("plans", repair="blind").empty else [*study.parts, "fits"]
    parts = {part: what for each in experiments for part, what in each.parts.items()}
    if left := [f"{what} ({part})" for part, what in parts.items() if part not in ran]:
        details["Left out"] = f"{'; '.join(left)}. The same command with --add NAME adds one to this run."
    return details


def study_command(manifest: Manifest) -> str:
    study = manifest.asked
    usual = StudySettings.of(cast(Preset, study.preset), Scope()).parts
    flags = {
        name: study.scope[name]
        for name, default in asdict(Scope()).items()
        if study.scope.get(name, default) != default
    }
    flags["add"] = [part for part in PARTS if part in study.parts and part not in usual]
    flags["skip"] = [part for part in usual if part not in study.parts]
    flags["plan"] = [f"YOUR-{name}-PLAN.json" for name in study.plans if name != "guided" or "blind" not in study.plans]
    return _command("study", manifest, {"preset": study.preset} | flags | {"dtype": manifest.model.dtype})


def study_methods(record: Record) -> str:
    manifest = record.manifest
    sizes = manifest.sizes
    sentences = [the_model(manifest), _SETS]
    if "effects" in record.tables:
        which = (
            "every head"
            if sizes["method"] == "exact"
            else f"at least {sizes['candidates']} heads that a gradient nominated"
        )
        sentences.append(
            f"At depths {', '.join(map(str, sizes['depths']))}, we took {sizes['pairs']} pairs of sums that differ in "
            f"one digit, of which only one carries, and patched the value of {which} at that digit. The effect is the "
            f"rise in the probability of the digit with the carry. The leaders were patched again on {sizes['pairs']} "
            "fresh pairs."
        )
    if "ablation" in record.tables:
        sentences.append(
            f"We ablated the leading heads at the deciding column on {sizes['ablation']} problems with a carry and as "
            f"many without, {'' if sizes['renormalise'] else 'not '}renormalising the attention, by zeroing, by the "
            "mean and by resampling, beside random heads of the same layers."
        )
    if "answers" in record.tables:
        counts = record.rows("answers", repair="none").groupby("length").size()
        listed = ", ".join(f"{count} of {length} digits" for length, count in counts.items())
        sentences.append(f"Whole answers were decoded greedily on uniform sums: {listed}.")
        sentences.append("A repair's interval leaves out the choice of heads.")
    if "copying_heads" in record.tables:
        sentences.append(
            "A gradient nominated the heads that copy an operand, and up to four were chosen greedily on tuning sums."
        )
    sentences += [
        METHODS,
        f"The seed was {manifest.asked.seed}.",
    ]
    return " ".join(sentences)


def tuning_details(record: Record) -> dict[str, str]:
    return {"Training": _training(record.manifest)}


def tuning_command(manifest: Manifest) -> str:
    recipe = stored_recipe(manifest)
    sizes = manifest.sizes
    analysis = {name: sizes.get(name) for name in ("problems", "pairs")} if sizes else {"analyse": False}
    if manifest.growth:
        return shlex.join(
            ["carrylens", "grow", "--out", "again", *as_flags(manifest.growth | analysis | own_experiments(manifest))]
        )
    flags = {name: getattr(recipe, name) for name in _TRAINING_FLAGS}
    flags |= {"optimizer": recipe.optimizer.partition("_")[0], "trained_layers": recipe.trained_layers or 0}
    flags |= {"held": recipe.held, "close_calls": recipe.close_calls}
    if sizes.get("text") not in (None, text_digest(Analysis().passages())):
        flags["text"] = "YOUR-TEXT.txt"
    flags["dtype"] = manifest.dtypes.get(f"step {manifest.steps}")
    return _command("finetune", manifest, flags | analysis)


def tuning_methods(record: Record) -> str:
    sentences = [the_model(record.manifest), _training(record.manifest)]
    if "problems" in (sizes := record.manifest.sizes):
        sentences.append(_SETS.replace("strengths were tuned", "the model was trained"))
        sentences.append(
            f"Each depth was scored on {sizes['problems']} sums with a carry and as many without. Heads were found by "
            f"patching their values on {sizes['pairs']} pairs, and confirmed on as many fresh ones."
        )
    return " ".join([*sentences, METHODS])


def _training(manifest: Manifest) -> str:
    return stored_recipe(manifest).in_words(manifest.model.layers, manifest.steps, manifest.tokens)


def _command(name: str, manifest: Manifest, flags: Mapping[str, Any]) -> str:
    usual = asdict(Prompting().settled(paper=flags["preset"] == "paper"))
    prompt = {key: value for key, value in asdict(manifest.prompting).items() if value != usual[key]}
    every = {**flags, **prompt, "revision": manifest.model.revision, **own_experiments(manifest)}
    return shlex.join(["carrylens", name, manifest.model.name, "--out", "again", *as_flags(every)])


KINDS = {
    STUDY: RunKind(
        experiments=STUDY_EXPERIMENTS,
        heading="How {} carries digits",
        opening=("worked-sum", "circuit"),
        variant=lambda run: f"{run.asked.preset}, seed {run.asked.seed}",
        group=lambda run: f"the {run.asked.preset} preset",
        details=partial(study_details, STUDY_EXPERIMENTS),
        command=study_command,
        methods=study_methods,
        joint_figures=studies_together,
    ),
    TUNING: RunKind(
        experiments=TUNING_EXPERIMENTS,
        heading="What training teaches {} about carries",
        opening=("design", "circuit-digits", "forming", "variables-forming"),
        variant=lambda run: f"depth {stored_recipe(run).max_depth}, seed {stored_recipe(run).seed}",
        group=lambda run: f"training to depth {stored_recipe(run).max_depth}",
        details=tuning_details,
        command=tuning_command,
        methods=tuning_methods,
        joint_figures=tunings_together,
    ),
}
