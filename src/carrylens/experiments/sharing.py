"""Do the groups of a task share their heads?

A list for all groups would hold each group's own heads even if they shared none, so each group is tried with the heads
that only the others found.
"""

from collections.abc import Iterator

import pandas as pd

from carrylens.report.drawing import Figure, dots, sample_sizes
from carrylens.report.tasks import SHARE
from carrylens.study.claims import Check, Claim, NotMeasured, share_of, some
from carrylens.study.experiment import Experiment, Sizes, Unit, Work
from carrylens.study.heads import (
    FOUND,
    able_groups,
    effects,
    few,
    groups,
    leaders,
    require_able,
    shares_by,
    studied_groups,
)
from carrylens.study.record import Record
from carrylens.study.task_settings import TaskSettings


def units(sizes: Sizes, study: TaskSettings) -> Iterator[Unit]:
    def across(work: Work) -> pd.DataFrame:
        return pd.concat(
            work.model.tasks.patch(study.sample(work, "test", sizes.pairs, [group]), [heads]).assign(kind=kind)
            for group, kinds in _heads_by_group(work.record).items()
            for kind, heads in kinds.items()
        )

    label = "Trying each group with the others' heads"
    yield Unit("task_sharing", across, label=label, cost=50 * sizes.pairs, only_if=_heads_by_group)


def _heads_by_group(record: Record) -> dict[str, dict[str, list[str]]]:
    rows = effects(record, "task_effects", site="head")
    able = able_groups(record)
    chosen = {}
    for group in able:
        own = leaders(rows[rows["group"] == group])
        others = leaders(rows[rows["group"].isin(able) & (rows["group"] != group)])
        if own and others:
            chosen[group] = {"its own heads": few(record, own), "the other groups' heads": few(record, others)}
    return chosen


def _shared(record: Record) -> Iterator[Check]:
    if len(groups(record)) < 2:
        raise NotMeasured("This run has no groups. To measure that, give --by with a column that sorts the pairs.")
    require_able(record)
    rows = some(record.rows("task_sharing"), "two groups in which the model does the task")
    for group, own in rows.groupby("group"):
        by_pair = own.pivot_table("effect", "pair", "kind")
        kept = share_of(by_pair["the other groups' heads"], by_pair["its own heads"], f"The effect in {group}")
        yield Check(
            f"What the other groups' heads move in {group}, beside its own", kept, 0.5, is_share=True, no_effect=0
        )


def figures(record: Record) -> Iterator[Figure]:
    if not (table := shares_by(record.rows("task_sharing"), ["group", "kind"])).empty:
        chart = dots(table, "group", "kind", SHARE, shares=False, rule=0)
        caption = (
            "Each group is patched with the heads that its own pairs found, and with those that only the other groups "
            f"found. {sample_sizes(table, 'test pairs')}."
        )
        yield Figure("task-sharing", "Whether the groups share their heads", caption, table, chart)


EXPERIMENT = Experiment(
    name="task-sharing",
    title="Sharing",
    question="Do the groups share their heads?",
    tables=("task_sharing",),
    needs=FOUND,
    only_if=studied_groups,
    sizes=lambda study: {"pairs": study.pairs},
    units=units,
    figures=figures,
    claims=(
        Claim(
            "task-shared",
            "The groups share those heads",
            _shared,
            rule="In each group, the other groups' heads move over half of what its own do.",
        ),
    ),
)
