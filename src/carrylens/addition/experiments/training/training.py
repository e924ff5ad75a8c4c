"""How did the training go? Its tables come from the checkpoints, so it has no units of its own."""

from __future__ import annotations

from collections.abc import Iterator

import pandas as pd

from carrylens.addition.evidence.training import after, trained_depth
from carrylens.addition.training.settings import stored_recipe
from carrylens.report.drawing import Figure, curves, sample_sizes, side_by_side
from carrylens.study.experiment import Experiment
from carrylens.study.intervals import mean_loss, proportion, summarise
from carrylens.study.record import Record

_LOSS_POINTS = 40


def figures(record: Record) -> Iterator[Figure]:
    loss = record.rows("loss")
    scores = record.rows("held_out")
    if loss.empty or scores.empty:
        return
    size = -(-len(loss) // _LOSS_POINTS)
    loss = loss.assign(step=loss.groupby((loss["step"] - 1) // size)["step"].transform("max"), curve="loss")
    loss = summarise(loss, ["curve", "step"], "loss", mean_loss)
    scores = scores.melt("step", ["first_digit", "whole_answer"], "curve").replace({"curve": {"_": " "}}, regex=True)
    scores = summarise(scores, ["curve", "step"], "value")
    left = curves(loss.assign(low=loss["low"].clip(0)), "step", "curve", "loss", shares=False, unit=".2~f", width=340)
    right = curves(scores, "step", "curve", "held-out accuracy", width=340)
    chart = side_by_side(left, right)
    caption = (
        f"The loss on answer tokens, in nats, averaged over {size} steps, and each checkpoint's accuracy on problems "
        f"of the training mixture that training never shows. {sample_sizes(scores, 'finding problems')}."
    )
    yield Figure("training", "Loss and held-out accuracy", caption, pd.concat([loss, scores]), chart)


def findings(record: Record) -> Iterator[str]:
    if not (rows := after(record).rows("held_out")).empty:
        yield (
            f"After {record.manifest.steps:,} steps on sums of up to {stored_recipe(record.manifest).max_digits} "
            f"digits and depth {trained_depth(record)}, {proportion(rows['whole_answer']).percent()} of held-out sums "
            "of that kind are right."
        )


EXPERIMENT = Experiment(
    name="training",
    title="Training",
    question="How did the training go?",
    tables=("loss", "held_out"),
    figures=figures,
    findings=findings,
)
