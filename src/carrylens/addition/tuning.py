"""Running a tuning: the model is trained, and then measured tuned, untuned and at the checkpoints between."""

import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import pandas as pd

from carrylens.addition.carry_heads import TrainedHeads
from carrylens.addition.opening import SumOpening
from carrylens.addition.sums.engine import SumEngine
from carrylens.addition.training.job import Job
from carrylens.addition.tuning_source import TrainedSums
from carrylens.engine.devices import release_memory
from carrylens.engine.loading import find_source, open_engine
from carrylens.engine.settings import Loading
from carrylens.errors import CarrylensWarning
from carrylens.methods.opening import Opening
from carrylens.progress import meter
from carrylens.study.design import Design, joined, left_tables
from carrylens.study.folder import RunFolder
from carrylens.study.manifest import TUNING, Provenance
from carrylens.study.record import Record
from carrylens.study.running import WorkThrough, begin, provenance, stored_identity, workplace
from carrylens.study.units import Agenda, Unit, units_left

Tables = dict[str, pd.DataFrame]
# Training is what teaches a model its prompt and gives it heads to find.
_OF_AN_UNTRAINED_MODEL = "Only .* of the probability|.* was tuned with another prompt"
STUDY_IT = "Give the tuned folder to `carrylens study`, which needs no new training"


def measure_stages(
    design: Design,
    saved: Sequence[int],
    opening_at: Callable[[int], Opening | None],
    folder: RunFolder,
    work_through: WorkThrough,
    quiet: bool,
) -> Tables:
    """`saved` are the steps with a checkpoint, and `opening_at` gives None for one that is gone.

    The tuned model comes first, since its heads are the ones that are followed back through training.
    """
    last = saved[-1]
    steps = [last, 0, *saved[:-1]]

    def units_of(step: int, tuned: Tables | None) -> list[Unit]:
        study = replace(
            cast(TrainedSums, design.study), tuned=TrainedHeads(Record(None, tuned, TUNING)) if tuned else None
        )
        listed = Design(study, design.own, only_every_checkpoint=step not in (0, last)).units()
        return [replace(unit, key=f"{step}-{unit.key}", label=f"Step {step}: {unit}") for unit in listed]

    total = sum(unit.cost for step in steps for unit in units_left(units_of(step, None), folder))
    stages: dict[int, Tables] = {}
    with meter("Analysing", quiet) as progress:
        for step in steps:
            agenda = Agenda(units := units_of(step, stages.get(last)), folder, progress, total)
            if agenda.has_work:
                if (opening := opening_at(step)) is None:
                    left = units_left(units, folder)
                    stages[step] = agenda.tables | _from_the_tables(left, folder, step)
                    continue
                release_memory()
                with warnings.catch_warnings():
                    if step != last:
                        warnings.filterwarnings("ignore", _OF_AN_UNTRAINED_MODEL, CarrylensWarning)
                    work_through(agenda, opening, partial(_admit, folder, step))
            stages[step] = agenda.tables
    names = dict.fromkeys(name for stage in stages.values() for name in stage)
    return {
        name: pd.concat(
            [stage[name].assign(step=step) for step, stage in sorted(stages.items()) if name in stage],
            ignore_index=True,
        )
        for name in names
    }


def _admit(folder: RunFolder, step: int, here: Provenance) -> None:
    dtypes = folder.manifest.dtypes
    own = {f"step {step}": here.model.dtype}
    if own.keys() <= dtypes.keys():
        folder.require(STUDY_IT, dtypes=own)
    folder.update(dtypes=dtypes | own)


def _from_the_tables(units: Sequence[Unit], folder: RunFolder, step: int) -> Tables:
    """Once a checkpoint and its units are gone, the joined tables hold the only copy of its rows."""
    tables = {}
    for name in dict.fromkeys(unit.table for unit in units):
        if (rows := folder.read_table(name)) is None or (rows := rows[rows["step"] == step]).empty:
            warnings.warn(f"Step {step} is left out of {name}: its checkpoint is gone.", CarrylensWarning, stacklevel=5)
        else:
            tables[name] = rows
    return tables


def train_and_measure(
    job: Job,
    design: Design | None,
    settings: dict[str, Any],
    untuned: SumOpening,
    folder: RunFolder,
    ray: str | None,
    quiet: bool,
    admitted: Callable[[], None],
) -> Tables:
    """Return all the folder's tables, once the work is done. Without a `design`, only those of the training.

    `admitted` is called once the model is known to be the folder's, and before any work.
    """
    entries = {} if design is None else joined(folder, design.entries, STUDY_IT)
    with workplace(ray, untuned) as work_through:
        _train(job, folder, settings, quiet, admitted)
        tables = _training_tables(job, folder)
        if design is None:
            return tables
        folder.update(experiments=entries)
        saved = job.recipe.saved_steps(job.needs.steps)
        opening_at = partial(_opening_at, job, untuned)
        tables |= measure_stages(design, saved, opening_at, folder, work_through, quiet)
    return tables | left_tables(folder, [each.name for each in design.own])


def _opening_at(job: Job, untuned: SumOpening, step: int) -> SumOpening | None:
    loading = untuned.loading or Loading()
    is_shared = job.source.is_shared
    if step == 0:
        return untuned if is_shared else replace(untuned, loading=replace(loading, revision=job.source.revision))
    if step != job.needs.steps and step not in job.checkpoints.steps:
        return None
    folder = job.out if step == job.needs.steps else job.checkpoints.path(step)
    loading = replace(loading, revision=None, device=str(job.device) if is_shared else loading.device)
    return SumOpening(folder, None, untuned.prompting, loading)


def _train(job: Job, folder: RunFolder, settings: dict[str, Any], quiet: bool, admitted: Callable[[], None]) -> None:
    if not job.trained:
        job.needs.check_memory(job.device, job.processes)
        job.needs.check_disk(folder.path)
    weights = job.weights()
    source = job.source
    with open_engine(own := find_source(weights, source.tokenizer)) as engine:
        here = provenance(SumEngine(engine, job.prompter, own), stored_identity(folder))
    here = replace(here, model=replace(here.model, name=source.name, revision=source.revision, device=job.device.type))
    begin(
        folder,
        settings | {"steps": job.needs.steps, "tokens": job.needs.tokens},
        here,
        folder.is_new or not folder.manifest.tables,
    )
    admitted()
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
