"""What a page and a paper say of how a run was made: its details, its command and its methods."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from carrylens.arithmetic.prompting import Prompting
from carrylens.evidence.record import Record
from carrylens.experiments.settings import PARTS, Scope, StudySettings
from carrylens.experiments.tuning import prose
from carrylens.experiments.tuning.settings import Analysis
from carrylens.repair.settings import Calibration
from carrylens.runs.experiment import Experiment

_SETS = "Heads were found, strengths were tuned and results were measured on three disjoint sets of problems."
_INTERVALS = (
    "Intervals are 95%: Wilson's for proportions, Student's for means, and {ratios}. They are not corrected across "
    "figures."
)
_TRAINING_FLAGS = ("max_depth", "steps", "batch", "max_digits", "learning_rate", "bf16", "checkpoints", "seed")


def study_details(experiments: Sequence[Experiment], record: Record) -> dict[str, str]:
    study, sizes, minutes = record.manifest["study"], record.manifest["sizes"], record.manifest["seconds"] / 60
    ran = {*sizes["parts"], *["fits"] * (not record.rows("plans", repair="blind").empty)}
    left = [f"{what} ({part})" for each in experiments for part, what in each.parts.items() if part not in ran]
    usual = asdict(Calibration(seed=study["seed"], strength=study.get("strength", Calibration.strength)))
    own = {name: value for name, value in record.manifest["calibration"].items() if value != usual.get(name)}
    own.pop("depths", None)
    return (
        {
            "Study": f"{study['preset']} preset, {sizes['method']} method, seed {study['seed']}; {minutes:.1f} minutes "
            "of work"
        }
        | {"Verdicts": _rules(record)}
        | ({"Calibration": f"Set in Python or by a plan, and not by the command below: {own}"} if own else {})
        | ({"Left out": f"{'; '.join(left)}. The same command with --add NAME adds one to this run."} if left else {})
    )


def _rules(record: Record) -> str:
    said = f"Claims were judged by version {record.rules} of the rules."
    if further := record.manifest["sizes"].get("further_looks"):
        said += (
            f" While a claim was open its sample was doubled, up to {further} times, and its intervals are widened "
            f"for {further + 1} looks by Bonferroni's rule."
        )
    return said


def study_command(record: Record) -> str:
    study, parts = record.manifest["study"], set(record.manifest["sizes"]["parts"])
    usual, defaults = set(StudySettings.of(study["preset"], Scope()).parts), asdict(Scope())
    flags = {name: study.get(name) for name in defaults if study.get(name, defaults[name]) != defaults[name]}
    flags |= {
        name: [part for part in PARTS if part in own] for name, own in (("add", parts - usual), ("skip", usual - parts))
    }
    flags["plan"] = [
        f"YOUR-{name}-PLAN.json" for name in study["plans"] if name != "guided" or "blind" not in study["plans"]
    ]
    return _command("study", record, {"preset": study["preset"]} | flags | {"dtype": record.manifest["model"]["dtype"]})


def study_methods(record: Record) -> str:
    sizes, sentences = record.manifest["sizes"], [_model(record), _SETS]
    if "effects" in record.tables:
        which = (
            "every head" if sizes["method"] == "exact" else f"the {sizes['candidates']} heads that a gradient nominated"
        )
        sentences.append(
            f"At depths {', '.join(map(str, sizes['depths']))}, we took {sizes['pairs']} pairs of sums that differ in "
            "one "
            f"digit, of which only one carries, and patched the value of {which} at that digit. The effect is the rise "
            f"in the probability of the digit with the carry. The leaders were patched again on {sizes['pairs']} fresh "
            "pairs."
        )
    if "ablation" in record.tables:
        sentences.append(
            f"We ablated the leading heads at the deciding column on {sizes['ablation']} problems with a carry and "
            "as "
            f"many without, {'' if record.manifest['study']['renormalise'] else 'not '}renormalising the attention, "
            "by zeroing, by the mean and by resampling, beside random heads of the same layers."
        )
    if "answers" in record.tables:
        counts = record.rows("answers", repair="none").groupby("length").size()
        listed = ", ".join(f"{count} of {length} digits" for length, count in counts.items())
        sentences.append(f"Whole answers were decoded greedily on uniform sums: {listed}.")
    ratios = "Fieller's for ratios" + ", which in the verdicts have a bootstrap's instead" * (record.rules == 1)
    return " ".join(
        [
            *sentences,
            _INTERVALS.format(ratios=ratios),
            _rules(record),
            f"The seed was {record.manifest['study']['seed']}.",
        ]
    )


def tuning_details(record: Record) -> dict[str, str]:
    return {"Training": _training(record)}


def tuning_command(record: Record) -> str:
    manifest, recipe = record.manifest, record.manifest["training"]
    analysis = (
        {name: manifest["analysis"].get(name) for name in ("problems", "pairs")}
        if "analysis" in manifest
        else {"analyse": False}
    )
    if "growth" in manifest:
        return shlex.join(
            ["carrylens", "grow", "--out", "again", *_flags(manifest["growth"] | analysis | _own(record))]
        )
    flags = {"preset": recipe["preset"]} | {name: recipe.get(name) for name in _TRAINING_FLAGS}
    flags |= {"optimizer": recipe["optimizer"].partition("_")[0], "trained_layers": recipe.get("trained_layers") or 0}
    flags |= {"held": recipe.get("held", 0.0), "close_calls": recipe.get("close_calls", False)}
    if "analysis" in manifest:
        own_text = manifest["analysis"].get("text") not in (None, prose.digest(Analysis().passages()))
        flags |= {"text": "YOUR-TEXT.txt" if own_text else None}
        flags |= {"dtype": manifest.get("dtypes", {}).get(f"step {manifest['steps']}")}
    return _command("finetune", record, flags | analysis)


def tuning_methods(record: Record) -> str:
    sentences = [_model(record), _training(record)]
    if sizes := record.manifest.get("analysis"):
        sentences.append(_SETS.replace("strengths were tuned", "the model was trained"))
        sentences.append(
            f"Each depth was scored on {sizes['problems']} sums with a carry and as many without. Heads were found by "
            f"patching their values on {sizes['pairs']} pairs, and confirmed on as many fresh ones."
        )
    return " ".join([*sentences, _INTERVALS.format(ratios="a bootstrap's for ratios")])


def _training(record: Record) -> str:
    manifest, recipe = record.manifest, record.manifest["training"]
    layers = min(recipe.get("trained_layers") or 0, manifest["model"]["layers"])
    trained = f"the last {layers} layers" if layers else "every weight"
    optimizer = "Muon" if recipe["optimizer"] == "muon" else "AdamW"
    held = f" for {recipe['held']:.0%} of the steps, before it fell linearly" if recipe.get("held") else ""
    return (
        f"{optimizer} trained {trained} for {manifest['steps']:,} steps of {recipe['batch']} sums, about "
        f"{manifest['tokens']:,} tokens, of up to {recipe['max_digits']} digits and depth {recipe['max_depth']}. The "
        f"learning rate was {recipe['learning_rate']}{held}. The seed was {recipe['seed']}"
        f"{', and the arithmetic was bfloat16' * recipe['bf16']}."
        + " Many columns of the random sums were made to come to 8, 9 or 10."
        * recipe.get("close_calls", False)
    )


def _model(record: Record) -> str:
    model, spelling = record.manifest["model"], record.manifest.get("spelling")
    revision = f", revision {model['revision'][:12]}" if model["revision"] else ""
    return (
        f"The model was {model['name']}{revision}, with {model['layers']} layers of {model['heads']} heads, in "
        f"{model['dtype']}. A prompt was “{record.manifest['example_prompt']}”"
        + (f", with numbers {spelling['rule']}." if spelling else ".")
    )


def _own(record: Record) -> dict[str, list[str]]:
    return {
        "experiment": [
            f"YOUR-{name}-EXPERIMENT.py"
            for name, entry in record.manifest.get("experiments", {}).items()
            if "code" in entry
        ]
    }


def _command(name: str, record: Record, flags: Mapping[str, Any]) -> str:
    model, usual = record.manifest["model"], Prompting().settled(paper=flags["preset"] == "paper").stored()
    prompt = {key: value for key, value in record.manifest["prompting"].items() if value != usual.get(key)}
    every = {**flags, **prompt, "revision": model["revision"], **_own(record)}
    return shlex.join(["carrylens", name, model["name"], "--out", "again", *_flags(every)])


def _flags(values: Mapping[str, Any]) -> Iterator[str]:
    for name, value in values.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        elif value is not None and value != []:
            yield from (f"--{flag}", *map(str, value if isinstance(value, list) else [value]))
