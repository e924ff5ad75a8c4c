"""Running a tuning: train, then study the tuned model, the untuned one and the checkpoints. Each part resumes."""

import hashlib
import os
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import pandas as pd

from carrylens.engine.core import Engine
from carrylens.engine.devices import release_memory
from carrylens.engine.loading import open_engine, usual_prompting
from carrylens.engine.settings import Loading, Prompting
from carrylens.errors import CarrylensWarning
from carrylens.progress import Meter, meter
from carrylens.study.agenda import Agenda, cost_left
from carrylens.study.folder import TUNING, Record, RunFolder, claim
from carrylens.study.provenance import begin, provenance
from carrylens.study.tuning.settings import Analysis
from carrylens.study.tuning.units import Survey, history_units, model_units
from carrylens.study.units import Bench, Unit
from carrylens.training.job import Job
from carrylens.training.settings import Training, TrainingPreset

Tables = dict[str, pd.DataFrame]
# Opens the model of a step, or gives None if that checkpoint is gone.
Opener = Callable[[int], AbstractContextManager[Engine] | None]

_OF_THE_PROMPT = "Only .* of the probability|.* was tuned with another prompt"
_STUDY_IT = "Give the tuned folder to `carrylens study`, which needs no new training"


def run_tuning(
    model: Any,
    tokenizer: Any,
    out: Path,
    preset: TrainingPreset,
    training: Training,
    analysis: Analysis,
    prompting: Prompting | None,
    loading: Loading,
    quiet: bool,
) -> Record | None:
    """Of several processes, the first keeps the folder and does the analysis; the others only train, and get None."""
    recipe, passages = training.recipe(preset), analysis.passages()
    prompting = (prompting or usual_prompting(model, loading)).settled(paper=preset == "paper")
    survey = Survey(recipe.max_depth, recipe.test_width, analysis.problems, analysis.pairs)
    # Listed now, so that a sample that does not exist is refused before the training.
    units = list(model_units(survey, passages)) if analysis.analyse else []
    job = Job(model, tokenizer, prompting, loading, recipe, out)
    if job.processes.rank:
        if not job.trained:
            job.train(job.weights(), quiet=True)
        return None
    settings = {"training": {"preset": preset, **asdict(recipe)}, "prompting": asdict(prompting)}
    sizes = asdict(survey) | {"text": hashlib.sha256(repr(passages).encode()).hexdigest()[:16]}
    with claim(out, TUNING) as folder:
        folder.require(**settings)
        if units and "analysis" in folder.manifest:
            folder.require(_STUDY_IT, analysis=sizes)
        _train(job, folder, settings, quiet)
        tables = _training_tables(job, folder)
        if units:
            kept = analysis.keep_checkpoints or folder.manifest.get("keep_checkpoints", False)
            folder.update(analysis=sizes, keep_checkpoints=kept)
            tables |= _analyse(job, folder, survey, units, _opener(job, model, tokenizer, loading), quiet)
        if units or not folder.manifest.get("tables"):
            folder.finish(tables)
        if units and not folder.manifest["keep_checkpoints"]:
            job.checkpoints.discard()
    return Record.read(out)


def _train(job: Job, folder: RunFolder, settings: dict[str, Any], quiet: bool) -> None:
    if not job.trained:
        job.needs.check_memory(job.device, job.processes)
        job.needs.check_disk(folder.path)
    weights, source = job.weights(), job.source
    with warnings.catch_warnings():
        # Training is what teaches a model its prompt.
        warnings.filterwarnings("ignore", _OF_THE_PROMPT, CarrylensWarning)
        with open_engine(weights, source.prompter.tokenizer, source.prompter.prompting) as engine:
            here = provenance(engine)
            here["model"] |= {"name": source.name, "revision": source.revision, "device": job.device.type}
            begin(folder, settings | {"steps": job.needs.steps, "tokens": job.needs.tokens}, here)
    if not job.trained:
        started = time.monotonic()
        try:
            job.train(weights, quiet)
        except KeyboardInterrupt:
            folder.add_seconds(time.monotonic() - started)
            raise
        folder.add_seconds(time.monotonic() - started)
    if not job.published:
        job.checkpoints.publish(folder.path)
        job.checkpoints.drop_optimizer(job.needs.steps)


def _training_tables(job: Job, folder: RunFolder) -> Tables:
    tables = {}
    for table, read in (("loss", job.checkpoints.losses), ("held_out", job.checkpoints.scores)):
        if (rows := folder.read_unit(table, "all")) is None and job.needs.steps in job.checkpoints.steps:
            folder.write_unit(table, "all", rows := pd.DataFrame(read()).assign(op="+"))
        if rows is not None or (rows := folder.read_table(table)) is not None:
            tables[table] = rows
    return tables


def _opener(job: Job, untuned: Any, tokenizer: Any, loading: Loading) -> Opener:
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


def _analyse(job: Job, folder: RunFolder, survey: Survey, units: Sequence[Unit], opener: Opener, quiet: bool) -> Tables:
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
            stages[step] = _stored(listed, folder)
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
            folder.require(_STUDY_IT, dtypes=own)
        folder.update(dtypes=dtypes | own)
        Agenda(units, folder, True, progress, total).work_through(Bench(engine))


def _from_the_tables(units: Sequence[Unit], folder: RunFolder, step: int) -> Record:
    """Once a checkpoint and its units are gone, the joined tables hold the only copy of its rows."""
    tables = {unit.table: rows for unit in units if (rows := folder.read_table(unit.table)) is not None}
    stage = Record({}, tables).at(step)
    if all(rows.empty for rows in stage.tables.values()):
        warnings.warn(f"Step {step} is left out: its checkpoint is gone.", CarrylensWarning, stacklevel=5)
    return stage


def _stored(units: Sequence[Unit], folder: RunFolder) -> Record:
    parts: dict[str, list[pd.DataFrame | None]] = {}
    for unit in units:
        parts.setdefault(unit.table, []).append(folder.read_unit(unit.table, unit.key))
    return Record({}, {table: pd.concat(found, ignore_index=True) for table, found in parts.items()})
