"""Does the model need the leading heads?

Zeroing can harm a model that does not use a head at all, by giving it a state that it has never met. So the claim rests
on the mean and on resampling, and on doing more harm than the same ablation of random heads does.
"""

from collections.abc import Iterator

import pandas as pd

from carrylens.report.drawing import Figure, dots, sample_sizes
from carrylens.study.claims import Check, Claim, some
from carrylens.study.experiment import Experiment, Sizes, Unit, Work
from carrylens.study.heads import FOUND, few, found, lead, require_able, share, shares_by, studied_groups
from carrylens.study.record import Record
from carrylens.study.task_settings import TaskSettings

_DONORS = 24


def units(sizes: Sizes, study: TaskSettings) -> Iterator[Unit]:
    def ablate(work: Work) -> pd.DataFrame:
        task = study.sample(work, "test", sizes.pairs)
        others = study.sample(work, "find", _DONORS)
        rows = work.model.tasks.ablate(task, others, few(work.record, found(work.record)), study.seed, work.advance)
        return rows.assign(lost=rows["whole"] - rows["left"])

    yield Unit(
        "task_ablation",
        ablate,
        label="Ablating the leading heads",
        cost=180 * sizes.pairs,
        only_if=found,
    )


def _rows(record: Record, method: str, **wanted: str) -> pd.DataFrame:
    require_able(record)
    return some(record.rows("task_ablation", method=method, **wanted), "head that moves as much as 1% of the change")


def _needed(record: Record) -> Iterator[Check]:
    for method, name in (("mean", "their mean"), ("resample", "another text's activations")):
        lost = share(_rows(record, method, kind="leading"), "lost")
        yield Check(
            f"Share of the difference that is lost when they are given {name}", lost, 0.5, is_share=True, no_effect=0
        )
        yield Check(
            "Its lead over the same for random heads", lead(_rows(record, method), "leading", "random", "lost"), 0.0
        )


def findings(record: Record) -> Iterator[str]:
    zero, mean, resample = (share(_rows(record, each, kind="leading"), "lost") for each in ("zero", "mean", "resample"))
    control = share(_rows(record, "mean", kind="random"), "lost")
    yield (
        f"With the leading heads held at their mean, {mean.percent()} of the difference between the "
        f"texts is lost, and with random heads of the same layers {control.percent()}. Resampling the leaders "
        f"loses {resample.percent()}, and zeroing them {zero.percent()}."
    )


def figures(record: Record) -> Iterator[Figure]:
    rows = record.rows("task_ablation")
    if (table := shares_by(rows, ["method", "kind"], "lost")).empty:
        return
    chart = dots(table, "method", "kind", "share of the difference that is lost", shares=False, rule=0)
    caption = (
        f"The heads {rows['heads'].iloc[0].replace(' ', ', ')} are ablated in both texts, at all positions. Means and "
        "samples come from finding pairs. The pairs take turns among 20 draws of random heads. "
        f"{sample_sizes(table, 'test pairs')}."
    )
    yield Figure("task-ablation", "Without the leading heads", caption, table, chart)


EXPERIMENT = Experiment(
    name="task-ablation",
    title="Ablation",
    question="Does the model need those heads?",
    tables=("task_ablation",),
    needs=FOUND,
    only_if=studied_groups,
    sizes=lambda study: {"pairs": study.pairs},
    units=units,
    figures=figures,
    findings=findings,
    claims=(
        Claim(
            "task-needed",
            "The model needs those heads",
            _needed,
            rule="Their mean, and resampling, each remove over half of the difference between the texts, and more "
            "than for random heads.",
        ),
    ),
)
