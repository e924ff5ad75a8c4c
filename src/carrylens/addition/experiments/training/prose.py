"""What did tuning cost on ordinary text?"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from carrylens.addition.analysis import TuningSettings, text_digest
from carrylens.addition.evidence.training import after, before, both_stages
from carrylens.addition.figures.first_digits import STAGE_COLOURS
from carrylens.addition.training.settings import stored_recipe
from carrylens.report.drawing import Figure, dots, sample_sizes
from carrylens.study.experiment import Experiment, Sizes, Unit
from carrylens.study.intervals import mean, mean_loss, summarise
from carrylens.study.record import Record


def sizes(tuning: TuningSettings) -> dict[str, Any]:
    return {"text": text_digest(tuning.passages)}


def units(_: Sizes, tuning: TuningSettings) -> Iterator[Unit]:
    if not tuning.passages:
        return
    cost = sum(len(passage) for passage in tuning.passages) / 2
    yield Unit(
        "prose",
        lambda work: work.model.sums.losses(tuning.passages),
        label="Reading ordinary text",
        cost=cost,
    )


def figures(record: Record) -> Iterator[Figure]:
    table = summarise(both_stages(record, "prose").assign(text="ordinary text"), ["text", "model"], "loss", mean_loss)
    chart = dots(table, "text", "model", "loss in nats a token", shares=False, unit=".2~f", fixed=STAGE_COLOURS)
    mixed = "sums, and text that the untuned model wrote, which is not this text"
    shown = mixed if stored_recipe(record.manifest).passages else "nothing but sums"
    caption = f"Tuning shows the model {shown}. {sample_sizes(table, 'passages')}."
    yield Figure("prose", "Loss on ordinary text", caption, table, chart)


def findings(record: Record) -> Iterator[str]:
    first, last = (stage.rows("prose")["loss"].to_numpy() for stage in (before(record), after(record)))
    rise = mean(last - first)
    yield (
        f"On {rise.n} passages of ordinary text the loss goes from {first.mean():.2f} to {last.mean():.2f} nats a "
        f"token, a change of {rise.value:+.2f} [{rise.low:+.2f}, {rise.high:+.2f}]."
    )


EXPERIMENT = Experiment(
    name="prose",
    title="Cost",
    question="What did tuning cost on ordinary text?",
    tables=("prose",),
    sizes=sizes,
    units=units,
    figures=figures,
    findings=findings,
)
