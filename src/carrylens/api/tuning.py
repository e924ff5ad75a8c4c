"""Fine-tuning a model or growing one, with the analysis and the report."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from itertools import product
from pathlib import Path
from typing import Any, cast

from carrylens.addition.comparison import overview, tunings_together
from carrylens.addition.opening import SumOpening
from carrylens.addition.training.settings import (
    GROW,
    Analysis,
    Growth,
    Recipe,
    StoredRecipe,
    Training,
    TrainingPreset,
    stored_recipe,
)
from carrylens.addition.tuning_source import TrainedSums
from carrylens.api.jobs import command_of
from carrylens.api.results import Tuning
from carrylens.api.stored import PAGE, finish, open_study, stored_report
from carrylens.engine.settings import Loading
from carrylens.errors import CarrylensError
from carrylens.progress import meter
from carrylens.prompting import Prompting
from carrylens.report.page import page_of
from carrylens.storage import Destination, PathLike
from carrylens.study.design import Design
from carrylens.study.experiment import Experiments, as_experiments
from carrylens.study.folder import RunFolder, claim, read_run
from carrylens.study.manifest import MANIFEST, TUNING
from carrylens.study.source import Scope


def finetune(
    model: Any,
    *,
    out: PathLike,
    preset: TrainingPreset = "laptop",
    training: Training | None = None,
    analysis: Analysis | None = None,
    experiments: Experiments = (),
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
    command = command_of("finetune", finetune, locals())
    analysis = analysis or Analysis()
    training = training or Training()
    own = as_experiments(experiments)
    recipe = _as_begun(RunFolder(Path(out), TUNING), training).recipe(preset)
    design = _design(preset, recipe, analysis, own, ray)
    untuned = SumOpening(model, tokenizer, prompting, loading)
    untuned = replace(untuned, prompting=untuned.found[1].settled(paper=preset == "paper"))
    group = untuned.group if analysis.analyse else untuned.prompter.group
    if group > 1:
        recipe = recipe.in_groups(group, keep_digits=training.max_digits is not None)
        design = _design(preset, recipe, analysis, own, ray)
    return _train(untuned, Path(out), recipe, None, design, analysis, command, ray, quiet)


def grow(
    *,
    out: PathLike,
    growth: Growth | None = None,
    analysis: Analysis | None = None,
    experiments: Experiments = (),
    device: str = "auto",
    quiet: bool = False,
) -> Tuning:
    """Train a small adder from random weights into the folder `out`, and study it as `finetune` does."""
    command = command_of("grow", grow, locals())
    growth = growth or Growth()
    analysis = analysis or Analysis()
    if analysis.text is not None:
        raise CarrylensError("A grown adder has never read ordinary text. Leave out --text.")
    design = _design(GROW, growth.recipe(), analysis, experiments, None)
    from carrylens.addition.training.adder import TEMPLATE, adder_tokenizer, random_adder
    from carrylens.addition.training.job import Processes
    from carrylens.engine.devices import choose_device

    if Processes.launched().count > 1:
        raise CarrylensError("An adder is too small to share between processes. Run grow without a launcher.")
    tokenizer = adder_tokenizer(growth.token_digits)
    model = random_adder(growth, tokenizer).to(choose_device(device))
    untrained = SumOpening(model, tokenizer, Prompting(template=TEMPLATE).settled(), Loading())
    return cast(
        Tuning, _train(untrained, Path(out), growth.recipe(), asdict(growth), design, analysis, command, None, quiet)
    )


def grow_several(
    *,
    out: PathLike,
    seeds: Sequence[int] = (),
    depths: Sequence[int] = (),
    growth: Growth | None = None,
    analysis: Analysis | None = None,
    experiments: Experiments = (),
    device: str = "auto",
    quiet: bool = False,
) -> list[Tuning]:
    """Grow an adder for each seed and training depth, in folders under `out`. `out/report.html` compares them."""
    growth = growth or Growth()
    out = Path(out)
    own = as_experiments(experiments)
    if (out / MANIFEST).exists():
        raise CarrylensError(f"{out} is the folder of one run. Choose another --out for several.")
    destination = Destination(out, "grown adders")
    destination.check([PAGE])
    wanted = product(dict.fromkeys(depths or [growth.max_depth]), dict.fromkeys(seeds or [growth.seed]))
    growths = [replace(growth, max_depth=depth, seed=seed) for depth, seed in wanted]
    grown = []
    for number, each in enumerate(growths, 1):
        folder = out / f"depth-{each.max_depth}-seed-{each.seed}"
        with meter("", quiet) as progress:
            progress.say(f"Adder {number} of {len(growths)}: {folder}")
        grown.append(grow(out=folder, growth=each, analysis=analysis, experiments=own, device=device, quiet=quiet))
    destination.write({PAGE: overview_page([each.folder for each in grown])})
    return grown


def _as_begun(folder: RunFolder, training: Training) -> Training:
    """A preset may change between releases. What is left to it here keeps the folder's value, so a command goes on."""
    if folder.is_new:
        return training
    recipe = stored_recipe(folder.manifest)
    begun: dict[str, Any] = {
        "learning_rate": recipe.learning_rate,
        "held": recipe.held,
        "close_calls": recipe.close_calls,
    }
    begun["trained_layers"] = recipe.trained_layers or 0
    return replace(training, **{name: value for name, value in begun.items() if getattr(training, name) is None})


def _design(preset: str, recipe: Recipe, analysis: Analysis, experiments: Experiments, ray: str | None) -> Design:
    own = as_experiments(experiments)
    passages = [] if preset == GROW else analysis.passages()
    if (own or ray) and not analysis.analyse:
        raise CarrylensError("Experiments and Ray are for the analysis. Leave them out, or leave out --no-analyse.")
    width = recipe.test_width
    sizes: dict[str, Any] = {
        "trained_depth": recipe.max_depth,
        "width": width,
        "problems": analysis.problems,
        "pairs": analysis.pairs,
        "seed": 0,
    }
    sizes |= {
        "groups": list(range(1, width)),
        "method": "screen",
        "candidates": 8,
        "staircase_sums": 2 * analysis.pairs,
    }
    study = TrainedSums(
        preset=preset, scope=Scope(force=True), fixed=sizes, width=width, group=recipe.group, passages=passages
    )
    design = Design(study, own)
    if analysis.analyse:
        # Listed now, so that a sample that does not exist is refused before the training.
        _ = design.entries, study.first_pairs()
    return design


def _train(
    untuned: SumOpening,
    out: Path,
    recipe: Recipe,
    growth: dict[str, int] | None,
    design: Design,
    analysis: Analysis,
    command: Callable[[str], str],
    ray: str | None,
    quiet: bool,
) -> Tuning | None:
    from carrylens.addition.training.job import Job
    from carrylens.addition.tuning import train_and_measure

    _, prompting = untuned.found
    if not (begun := RunFolder(out, TUNING)).is_new:
        # No flag sets this, so a folder goes on with the sums that it began with.
        recipe = replace(recipe, zeros=stored_recipe(begun.manifest).zeros)
    job = Job(untuned.model, untuned.tokenizer, prompting, untuned.loading or Loading(), recipe, out)
    if job.processes.rank:
        if not job.trained:
            job.train(job.weights(), quiet=True)
        return None
    settings: dict[str, Any] = {
        "training": StoredRecipe(**vars(recipe), preset=design.study.preset),
        "prompting": prompting,
        "growth": growth,
    }
    with claim(out, TUNING) as folder:
        if not folder.is_new:
            # Settings that an earlier release lacked get their defaults.
            folder.manifest = replace(folder.manifest, training=stored_recipe(folder.manifest))
        folder.require(**settings)
        settings |= {"kind": TUNING, "command": command}

        def admitted() -> None:
            if analysis.keep_checkpoints:
                folder.update(keep_checkpoints=True)

        wanted = design if analysis.analyse else None
        tables = train_and_measure(job, wanted, settings, untuned, folder, ray, quiet, admitted)
        if not analysis.analyse:
            return cast(Tuning, open_study(out) if folder.manifest.tables else finish(folder, (), tables))
        found = finish(folder, design.own, tables)
        if not folder.manifest.keep_checkpoints:
            job.checkpoints.discard()
    return cast(Tuning, found)


def overview_page(folders: Sequence[Path]) -> str:
    """Return one short page for many runs: what they show together, and none of their own figures."""
    records = [read_run(folder) for folder in folders]
    reports = list(map(stored_report, folders, records))
    joint = list(tunings_together(records, [report.variant for report in reports]))
    return page_of([overview(reports, joint)])
