"""Fine-tuning, with its analysis and report."""

from pathlib import Path
from typing import Any

from carrylens.api.inputs import PathLike
from carrylens.api.results import Tuning
from carrylens.engine.settings import Loading, Prompting
from carrylens.report.page import write_page
from carrylens.study.tuning.runner import run_tuning
from carrylens.study.tuning.settings import Analysis
from carrylens.training.settings import Training, TrainingPreset


def finetune(
    model: Any,
    *,
    out: PathLike,
    preset: TrainingPreset = "laptop",
    training: Training | None = None,
    analysis: Analysis | None = None,
    tokenizer: Any = None,
    prompting: Prompting | None = None,
    loading: Loading | None = None,
    quiet: bool = False,
) -> Tuning | None:
    """Train a copy of the model into the folder `out`, or go on with the run that is there; study it; write its report.

    Under torchrun every process makes this call, and all but the first get None.
    """
    training, analysis, loading = training or Training(), analysis or Analysis(), loading or Loading()
    record = run_tuning(model, tokenizer, Path(out), preset, training, analysis, prompting, loading, quiet)
    if record is None:
        return None
    tuning = Tuning(Path(out), record)
    write_page([record], tuning.report)
    return tuning
