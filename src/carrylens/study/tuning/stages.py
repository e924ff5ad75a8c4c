"""Studying each stage of a tuning: the tuned model, the untuned one, and the checkpoints between."""

import os
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import pandas as pd

from carrylens.engine.core import Engine
from carrylens.engine.devices import release_memory
from carrylens.engine.loading import open_engine
from carrylens.engine.settings import Loading
from carrylens.errors import CarrylensWarning
from carrylens.progress import Meter, meter
from carrylens.study.agenda import Agenda, cost_left
from carrylens.study.folder import Record, RunFolder
from carrylens.study.tuning.units import Survey, history_units
from carrylens.study.units import Bench, Unit
from carrylens.training.job import Job

Tables = dict[str, pd.DataFrame]
# Opens the model of a step, or gives None if that checkpoint is gone.
Opener = Callable[[int], AbstractContextManager[Engine] | None]

STUDY_IT = "Give the tuned folder to `carrylens study`, which needs no new training"


def opener_for(job: Job, untuned: Any, tokenizer: Any, loading: Loading) -> Opener:
    prompting = job.source.prompter.prompting
    by_name = isinstance(untuned, str | os.PathLike)
    of_folders = replace(loading, revision=None, device=loading.device if by_name else str(job.device))

    def open_step(step: int) -> AbstractContextManager[Engine] | None:
        if step == 0:
            pinned = replace(loading, revision=job.source.revision) if by_name else loading
            return open_engine(untuned, tokenizer, prompting, pinned)
        if step == job.needs.steps:
            return open_engine(job.out, None, prompting, of_folders)
        there = step in job.checkpoints.steps
        return open_engine(job.checkpoints.path(step), None, prompting, of_folders) if there else None

    return open_step


def analyse(job: Job, folder: RunFolder, survey: Survey, units: Sequence[Unit], opener: Opener, quiet: bool) -> Tables:
    """The tuned model comes first, since its heads are the ones that are followed back through training."""
    last = job.needs.steps
    steps = [last, 0, *job.recipe.saved_steps(last)[:-1]]

    def units_of(step: int, tuned: Record | None) -> list[Unit]:
        listed = [*(units if step in (0, last) else ()), *history_units(survey, tuned)]
        return [replace(unit, key=f"{step}-{unit.key}", label=f"Step {step}: {unit.label}") for unit in listed]

    total = sum(cost_left(units_of(step, None), folder) for step in steps)
    stages: dict[int, Record] = {}
    with meter("Analysing", quiet) as progress:
        for step in steps:
            listed = units_of(step, stages.get(last))
            if cost_left(listed, folder):
                if (opening := opener(step)) is None:
                    stages[step] = _from_the_tables(listed, folder, step)
                    continue
                release_memory()
                _run_step(opening, step, listed, folder, progress, total)
            stages[step] = Record({}, Agenda(listed, folder, True, progress).tables)
    names = dict.fromkeys(name for stage in stages.values() for name in stage.tables)
    return {
        name: pd.concat(
            [stage.tables[name].assign(step=step) for step, stage in sorted(stages.items()) if name in stage.tables],
            ignore_index=True,
        )
        for name in names
    }


def _run_step(
    opening: AbstractContextManager[Engine],
    step: int,
    units: Sequence[Unit],
    folder: RunFolder,
    progress: Meter,
    total: float,
) -> None:
    with opening as engine:
        dtypes, own = folder.manifest.get("dtypes", {}), {f"step {step}": engine.dtype_name}
        if own.keys() <= dtypes.keys():
            folder.require(STUDY_IT, dtypes=own)
        folder.update(dtypes=dtypes | own)
        Agenda(units, folder, True, progress, total).work_through(Bench(engine))


def _from_the_tables(units: Sequence[Unit], folder: RunFolder, step: int) -> Record:
    """Once a checkpoint and its units are gone, the joined tables hold the only copy of its rows."""
    tables = {unit.table: rows for unit in units if (rows := folder.read_table(unit.table)) is not None}
    stage = Record({}, tables).at(step)
    if all(rows.empty for rows in stage.tables.values()):
        warnings.warn(f"Step {step} is left out: its checkpoint is gone.", CarrylensWarning, stacklevel=5)
    return stage
