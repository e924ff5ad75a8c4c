"""What a page and a paper say of how a run was made: its details, its command and its methods."""

import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from carrylens.report.drawing import Figure
from carrylens.report.patches import MEASURES
from carrylens.study.experiment import Experiment
from carrylens.study.intervals import METHODS
from carrylens.study.manifest import Manifest
from carrylens.study.record import Record


def variant(manifest: Manifest) -> str:
    revision = manifest.model.revision
    return Path(manifest.tasked.name).stem + (f", revision {revision[:7]}" if revision else "")


def details(record: Record) -> dict[str, str]:
    manifest = record.manifest
    task = manifest.tasked
    return {
        "Task": f"{task.name}, split into {task.counts[0]} finding pairs and {task.counts[1]} test pairs",
        "Study": f"{task.flags['preset']} preset, seed {task.seed}; {manifest.seconds / 60:.1f} minutes of work",
    }


def command(manifest: Manifest) -> str:
    model = manifest.model
    flags = {"task": manifest.tasked.name, **manifest.tasked.flags, "dtype": model.dtype, "revision": model.revision}
    return shlex.join(
        ["carrylens", "study", model.name, "--out", "again", *as_flags(flags | own_experiments(manifest))]
    )


def methods(record: Record) -> str:
    manifest = record.manifest
    task = manifest.tasked
    sentences = [
        the_model(manifest),
        f"The pairs of texts were split into a finding set of {task.counts[0]} and a test set of {task.counts[1]}, "
        "which shared no text.",
        f"We measured the {MEASURES[record.rows('task_behaviour')['metric'].iloc[0]]}, and give each effect as a share "
        "of its change from one text of a pair to the other.",
    ]
    if not (rows := record.rows("task_tests")).empty:
        is_exact = record.rows("task_effects", site="head")["exact"].all()
        which = "every head" if is_exact else "the heads that a gradient nominated"
        sentences.append(
            f"On finding pairs we patched the output of {which}, at all positions and in both directions. The leading "
            f"heads, MLPs and neurons were patched again on {rows['pair'].nunique()} test pairs, and count as "
            "confirmed if both directions held after Bonferroni's correction for their number."
        )
    if "task_ablation" in record.tables:
        sentences.append(
            "We ablated the leading heads in both texts, by zeroing, by their mean and by resampling, beside random "
            "heads of the same layers."
        )
    if "task_circuit" in record.tables:
        carried = "their mean" if "ablation" in record.tables["task_circuit"] else "their activations in the other text"
        sentences.append(
            f"A circuit was ranked by integrated gradients on finding pairs, and run on test pairs while all else "
            f"carried {carried}."
        )
    return " ".join([*sentences, METHODS, f"The seed was {task.seed}."])


def search_command(name: str, manifest: Manifest) -> str:
    """Return the command that repeats a search, or nothing if only Python can ask for it."""
    if "edits" in manifest.tasked.flags:
        return ""
    flags = manifest.tasked.flags | {"dtype": manifest.model.dtype, "revision": manifest.model.revision}
    return shlex.join(["carrylens", name, manifest.model.name, "--out", "again", *as_flags(flags)])


def circuit_methods(record: Record) -> str:
    finding, testing = record.manifest.tasked.counts
    how = f"Gradients on {finding} pairs of texts ranked the parts of the model, and the circuit was run on {testing}."
    return " ".join([the_model(record.manifest), how, METHODS])


def variable_methods(record: Record) -> str:
    manifest = record.manifest
    how = (
        f"With the model frozen, we fitted an orthonormal subspace by distributed alignment search, in "
        f"{manifest.sizes['steps']} steps of Adam. Its site and rank were chosen on a second set of pairs, and it was "
        f"tested on a third, and no text was in two sets. Intervals are Wilson's, at 95%. "
        f"The seed was {manifest.tasked.seed}."
    )
    return f"{the_model(manifest)} {how}"


def time_taken(manifest: Manifest) -> dict[str, str]:
    seconds: dict[str, float] = {}
    for unit, own in manifest.unit_seconds.items():
        table = unit.partition("/")[0]
        seconds[table] = seconds.get(table, 0) + own
    listed = [f"{table} {seconds[table]:.1f}" for table in sorted(seconds, key=seconds.__getitem__, reverse=True)]
    return {"Seconds, by table": f"{', '.join(listed)}. The manifest has each unit's."} if listed else {}


def the_model(manifest: Manifest) -> str:
    model = manifest.model
    revision = f", revision {model.revision[:12]}" if model.revision else ""
    spelling = f", with numbers {manifest.spelling.rule}" if manifest.spelling else ""
    prompt = f" A prompt was “{manifest.example_prompt}”{spelling}." if manifest.example_prompt else ""
    return (
        f"The model was {model.name}{revision}, with {model.layers} layers of {model.heads} heads, in "
        f"{model.dtype}.{prompt}"
    )


def own_experiments(manifest: Manifest) -> dict[str, list[str]]:
    return {"experiment": [f"YOUR-{name}-EXPERIMENT.py" for name, entry in manifest.experiments.items() if entry.code]}


def as_flags(values: Mapping[str, Any]) -> Iterator[str]:
    for name, value in values.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        elif value is not None and value != []:
            yield from (f"--{flag}", *map(str, value if isinstance(value, list) else [value]))


@dataclass(frozen=True, kw_only=True)
class RunKind:
    """One kind of run: its experiments, and what its page says around them.

    `heading` has a place for the model's name, and the page opens with the figures named in `opening`. `group` is the
    same for seeds of one setting, and `variant` tells runs of one model apart. `joint_figures` draws several runs, with
    their labels, in the same charts.
    """

    experiments: Sequence[Experiment]
    heading: str
    opening: tuple[str, ...]
    variant: Callable[[Manifest], str]
    group: Callable[[Manifest], str]
    details: Callable[[Record], dict[str, str]]
    command: Callable[[Manifest], str]
    methods: Callable[[Record], str]
    joint_figures: Callable[[Sequence[Record], Sequence[str]], Iterable[Figure]]
    subject: str = "sums"
