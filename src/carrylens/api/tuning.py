"""Fine-tuning, with its analysis and report."""

from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

from carrylens.api.inputs import PathLike
from carrylens.api.results import Tuning
from carrylens.api.stored import finish, open_study
from carrylens.api.upgrade import store_upgrade, upgrade_tuning
from carrylens.arithmetic.prompting import Prompting
from carrylens.engine.settings import Loading
from carrylens.errors import CarrylensError
from carrylens.experiments.lists import TUNING_EXPERIMENTS
from carrylens.experiments.tuning.settings import Analysis
from carrylens.experiments.tuning.stages import TuningSettings
from carrylens.runs.design import Design
from carrylens.runs.folder import claim
from carrylens.runs.manifest import TUNING
from carrylens.runs.own_code import ExperimentLike, as_experiments
from carrylens.training.settings import Training, TrainingPreset


def finetune(
    model: Any,
    *,
    out: PathLike,
    preset: TrainingPreset = "laptop",
    training: Training | None = None,
    analysis: Analysis | None = None,
    experiments: ExperimentLike | Iterable[ExperimentLike] = (),
    tokenizer: Any = None,
    prompting: Prompting | None = None,
    loading: Loading | None = None,
    ray: str | None = None,
    quiet: bool = False,
) -> Tuning | None:
    """Train a copy of the model into the folder `out`, or go on with the run that is there; study it; write its report.

    `experiments` and `ray` are as in a study, and apply to the analysis.
    Under torchrun every process makes this call. The first keeps the folder and analyses; the others get None.
    """
    analysis, loading, own = analysis or Analysis(), loading or Loading(), as_experiments(experiments)
    if (own or ray) and not analysis.analyse:
        raise CarrylensError("Experiments and Ray are for the analysis. Leave them out, or leave out --no-analyse.")
    recipe = (training or Training()).recipe(preset)
    asked = TuningSettings(
        preset, recipe.max_depth, recipe.test_width, analysis.problems, analysis.pairs, analysis.passages()
    )
    design = Design(TUNING_EXPERIMENTS, own, asked)
    if analysis.analyse:
        # Listed now, so that a sample that does not exist is refused before the training.
        _ = design.entries
    from carrylens.runs.opening import Opening
    from carrylens.runs.tuning import train_and_measure
    from carrylens.sums.opening import find_model
    from carrylens.training.job import Job

    prompting = find_model(model, tokenizer, prompting, loading)[1].settled(paper=preset == "paper")
    job = Job(model, tokenizer, prompting, loading, recipe, Path(out))
    if job.processes.rank:
        if not job.trained:
            job.train(job.weights(), quiet=True)
        return None
    settings = {"training": {"preset": preset, **asdict(recipe)}, "prompting": asdict(prompting)}
    with claim(Path(out), TUNING) as folder:
        folder.require(**settings)
        upgrade_tuning(folder, design)
        store_upgrade(folder)
        untuned = Opening(model, tokenizer, prompting, loading)
        tables = train_and_measure(job, design if analysis.analyse else None, settings, untuned, folder, ray, quiet)
        if not analysis.analyse:
            return cast(Tuning, open_study(out) if folder.manifest.get("tables") else finish(folder, (), tables))
        kept = analysis.keep_checkpoints or folder.manifest.get("keep_checkpoints", False)
        sizes = {name: size for each in design.built_in for name, size in each.sizes(asked).items()}
        found = finish(folder, own, tables, analysis=sizes, keep_checkpoints=kept)
        if not kept:
            job.checkpoints.discard()
    return cast(Tuning, found)
