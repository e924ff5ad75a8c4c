"""Running a tuning: train, then study the tuned model, the untuned one and the checkpoints. Each part resumes."""

import hashlib
import time
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd

from carrylens.engine.loading import open_engine, usual_prompting
from carrylens.engine.settings import Loading, Prompting
from carrylens.errors import CarrylensWarning
from carrylens.study.folder import TUNING, Record, RunFolder, claim
from carrylens.study.provenance import begin, provenance
from carrylens.study.tuning.settings import Analysis
from carrylens.study.tuning.stages import STUDY_IT, Tables, analyse, opener_for
from carrylens.study.tuning.units import Survey, model_units
from carrylens.training.job import Job
from carrylens.training.settings import Training, TrainingPreset

_OF_THE_PROMPT = "Only .* of the probability|.* was tuned with another prompt"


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
            folder.require(STUDY_IT, analysis=sizes)
        _train(job, folder, settings, quiet)
        tables = _training_tables(job, folder)
        if units:
            kept = analysis.keep_checkpoints or folder.manifest.get("keep_checkpoints", False)
            folder.update(analysis=sizes, keep_checkpoints=kept)
            tables |= analyse(job, folder, survey, units, opener_for(job, model, tokenizer, loading), quiet)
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
