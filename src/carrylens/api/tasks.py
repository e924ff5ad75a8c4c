"""Making a run of a user's task ready: its pairs are read, checked against the folder, and shown."""

import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from carrylens.engine.settings import DEFAULT_MODEL
from carrylens.errors import CarrylensError
from carrylens.methods.circuits.settings import Ablation
from carrylens.methods.opening import Opening
from carrylens.methods.patching.pairs import in_words
from carrylens.progress import meter
from carrylens.storage import as_json
from carrylens.study.design import Design, joined
from carrylens.study.folder import RunFolder
from carrylens.study.manifest import TaskRequest
from carrylens.study.scope import Scope
from carrylens.study.task_settings import task_digest
from carrylens.tasks.reading import PairsLike, read_task
from carrylens.tasks.task import OwnMetric, Task

# Given whether to be quiet, it settles the design and the opening for that folder, and gives the manifest's sections.
Prepare = Callable[[RunFolder, Design, Opening, bool], tuple[Design, Opening, dict[str, Any]]]


@dataclass(frozen=True)
class TaskInput:
    """A task as a call or a command gives it."""

    task: PairsLike | None = None
    columns: Sequence[str] = ()
    spans: Sequence[str] = ()
    by: str | None = None
    metric: str | OwnMetric | None = None
    bos: bool = False
    encoding: str | None = None
    ablation: Ablation = "base"
    hold_out: str | None = None

    def require_nothing(self) -> None:
        if chosen := self._chosen():
            raise CarrylensError(
                f"--{min(chosen).replace('_', '-')} is for pairs of your own. Give those too, or leave it out."
            )

    def read(self) -> Task:
        how: dict[str, Any] = {name: value for name, value in self._chosen().items() if name != "ablation"}
        return read_task(self.task, **how)

    @property
    def name(self) -> str:
        return Path(self.task).name if isinstance(self.task, str | os.PathLike) else "YOUR-PAIRS.csv"

    def flags(self, task: Task) -> dict[str, Any]:
        """Return the flags that would give this task again."""
        flags = {name: value for name, value in self._chosen().items() if name != "metric"}
        if task.metric != "logit-difference":
            flags["metric"] = "YOUR-METRIC.py" if callable(task.metric) else task.metric
        flags |= {"hold_out": task.hold_out} if task.hold_out else {}
        return as_json(flags | ({"spans": task.spans} if task.spans else {}) | ({"bos": True} if task.bos else {}))

    def _chosen(self) -> dict[str, Any]:
        given = {each.name: getattr(self, each.name) for each in fields(self)[1:]}
        return {name: value for name, value in given.items() if value and value != getattr(TaskInput, name)}


def prepare_task(
    given: TaskInput, task: Task, folder: RunFolder, design: Design, opening: Opening, quiet: bool
) -> tuple[Design, Opening, dict[str, Any]]:
    digest = task_digest(task)
    if not folder.is_new:
        require_same_task(folder, digest, design.study.seed)
        folder.require(task={"counts": design.study.counts})
        design = replace(design, study=design.study.with_parts(folder.manifest.tasked.parts))
    joined(folder, design.entries)
    opening = checked_on(task, design.study.make_up, opening, quiet)
    study = design.study
    usual = asdict(Scope())
    flags = given.flags(task) | {"preset": study.preset}
    flags |= {name: value for name, value in asdict(study.scope).items() if value != usual[name]}
    flags |= {"add": [], "skip": [] if "circuit" in study.parts else ["circuit"]}
    tasked = TaskRequest(
        name=given.name,
        digest=digest,
        seed=study.seed,
        counts=list(study.counts),
        parts=list(study.parts),
        flags=flags,
        make_up=list(study.make_up),
    )
    return design, opening, {"task": tasked}


def require_same_task(folder: RunFolder, digest: str, seed: int) -> None:
    if folder.manifest.tasked.digest != digest:
        raise CarrylensError(
            f"{folder.path} holds a run with other pairs, spans, groups or metric. Choose another --out."
        )
    folder.require(task={"seed": seed})


def checked_on(task: Task, make_up: Sequence[str], opening: Opening, quiet: bool) -> Opening:
    """Every pair is tokenized before any weights load, so that a fault is reported with its row in the file."""
    from carrylens.methods.patching.tokens import TokenizedTask

    opening = replace(opening, model=DEFAULT_MODEL if opening.model is None else opening.model)
    with meter("", quiet) as progress:
        progress.say(
            "\n".join([*in_words(TokenizedTask.of(replace(task, left_out=()), opening.found[0]).first_pair), *make_up])
        )
    return opening
