"""Where in the texts, and at which layer, is the difference held? The residual is patched at each place in turn."""

from collections.abc import Iterator

import pandas as pd

from carrylens.report.drawing import Figure, sample_sizes
from carrylens.report.tasks import share_map
from carrylens.study.experiment import Experiment, Sizes, Unit, Work
from carrylens.study.heads import shares_by, studied_groups
from carrylens.study.record import Record
from carrylens.study.task_settings import TaskSettings


def units(sizes: Sizes, study: TaskSettings) -> Iterator[Unit]:
    def patch(work: Work) -> pd.DataFrame:
        task = study.sample(work, "find", sizes.mapped)
        return work.model.tasks.patch(task, advance=work.advance, site="residual", by_place=True)

    yield Unit("task_layers", patch, label="Mapping layers against places", cost=200 * sizes.mapped)


def _table(record: Record) -> pd.DataFrame:
    return shares_by(record.rows("task_layers"), ["position", "place", "layer"]).sort_values(["position", "layer"])


def findings(record: Record) -> Iterator[str]:
    table = _table(record)
    if table.empty:
        return
    held = table[table["low"] > 0.5].groupby("place", sort=False)["layer"].agg(["min", "max"])
    stays = [
        f"at “{place}” in layer {first}" if first == last else f"at “{place}” between layers {first} and {last}"
        for place, (first, last) in held.sort_values("min", kind="stable").iterrows()
    ]
    if stays:
        yield f"Most of the difference enters a layer {', and then '.join(stays)}."
    else:
        yield "No one place clearly holds most of the difference in any layer."


def figures(record: Record) -> Iterator[Figure]:
    if (table := _table(record)).empty:
        return
    caption = (
        "Each cell is the state that enters a layer at one place, taken from the source and put into the base. Red "
        f"means that the model then answers as it does after the source. {sample_sizes(table, 'finding pairs')}."
    )
    if most := record.rows("task_layers")["left_out"].max():
        caption += f" Up to {most} pairs lack a place in one of their texts, and are left out there."
    chart = share_map(table, "layer", "place")
    yield Figure("task-layers", "Layers against places", caption, table.drop(columns="position"), chart)


EXPERIMENT = Experiment(
    name="task-layers",
    title="Layers",
    question="Where is the difference held?",
    tables=("task_layers",),
    needs=("task_behaviour",),
    only_if=studied_groups,
    sizes=lambda study: {"mapped": max(2, study.pairs // 2)},
    units=units,
    figures=figures,
    findings=findings,
)
