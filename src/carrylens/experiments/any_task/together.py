"""Are a few heads enough, and do the groups share them?

The heads are those of the finding pairs, confirmed or not, so that the test pairs have no say in their choice. Any
heads of the right layers might do as well, so random ones stand beside them. A list for all groups would hold each
group's own heads even if they shared none, so each group is tried with the heads that only the others found.
"""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from carrylens.evidence.claims import Check, Claim, NoEvidence, NotMeasured, share_of, some
from carrylens.evidence.record import Record
from carrylens.evidence.tasks import (
    FOUND,
    TESTED,
    able_groups,
    confirmed,
    effects,
    few,
    found,
    groups,
    in_words,
    lead,
    leaders,
    require_able,
    share,
    shares_by,
    studied_groups,
)
from carrylens.experiments.task_settings import TaskSettings, needs_the_task_done
from carrylens.heads import Head, other_heads
from carrylens.report.drawing import Figure, dots, sample_sizes
from carrylens.report.tasks import SHARE
from carrylens.runs.experiment import Experiment, Sizes, Unit, Work

_COUNTS = (1, 2, 4)


@needs_the_task_done
def units(sizes: Sizes, study: TaskSettings) -> Iterator[Unit]:
    def jointly(work: Work) -> pd.DataFrame:
        task = study.sample(work, "test", sizes.pairs)
        heads = few(work.record, found(work.record))
        counts = sorted({min(count, len(heads)) for count in (*_COUNTS, len(heads))})
        draws = other_heads(list(map(Head.parse, heads)), work.model.heads, study.seed)
        kinds = {"leading": [heads[:count] for count in counts]}
        kinds["random"] = [list(map(str, draw)) for draw in draws if draw]
        rows = pd.concat(work.model.tasks.patch(task, own).assign(kind=kind) for kind, own in kinds.items() if own)
        return rows.assign(count=rows["component"].str.split().str.len().where(rows["kind"] == "leading", len(heads)))

    def across(work: Work) -> pd.DataFrame:
        parts = []
        for group, kinds in _heads_by_group(work.record).items():
            if task := study.sample(work, "test", sizes.pairs, [group]):
                parts += [work.model.tasks.patch(task, [heads]).assign(kind=kind) for kind, heads in kinds.items()]
        return pd.concat(parts) if parts else pd.DataFrame(columns=["group", "kind"])

    yield Unit(
        "task_together",
        jointly,
        label="Patching the leading heads together",
        cost=120 * sizes.pairs,
        reads=FOUND,
        only_if=lambda record: bool(found(record)),
    )
    yield Unit(
        "task_sharing",
        across,
        label="Trying each group with the others' heads",
        cost=50 * sizes.pairs,
        reads=FOUND,
        only_if=lambda record: bool(_heads_by_group(record)),
    )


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


def _all_of_them(record: Record) -> pd.DataFrame:
    require_able(record)
    rows = some(record.rows("task_together"), "head that moves as much as 1% of the change")
    return rows[rows["count"] == rows["count"].max()]


def _few_heads(record: Record) -> list[Check]:
    rows = _all_of_them(record)
    what = f"Share of the whole change that the {rows['count'].max()} leading heads move together"
    return [
        Check(what, share(rows[rows["kind"] == "leading"]), 0.5, is_share=True, no_effect=0),
        Check("Their lead over random heads of the same layers", lead(rows, "leading", "random"), 0.0),
    ]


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


def _answer(record: Record) -> str | None:
    try:
        rows = _all_of_them(record)
        together = share(rows[rows["kind"] == "leading"])
    except NoEvidence:
        return None
    patched = few(record, found(record))
    if not (heads := [head for head in confirmed(record) if head in patched]):
        return None
    model = record.manifest.model
    moved = f"{together.percent()} of the difference between a pair's texts, in {together.n} test pairs"
    if len(patched) == 1:
        return f"Of the model's {model.layers * model.heads} heads, {heads[0]} alone moves {moved}."
    return (
        f"Of the model's {model.layers * model.heads} heads, {len(patched)} together move {moved}, led by "
        f"{in_words(heads[:3])}."
    )


def findings(record: Record) -> Iterator[str]:
    if answer := _answer(record):
        control = shares_by(record.rows("task_together", kind="random"), ["kind"])["value"]
        yield answer + "".join(
            f" In the leading heads' place, random ones of their layers move {value:z.0%}." for value in control
        )


def summary(record: Record) -> dict[str, Any]:
    if not studied_groups(record):
        return {}
    return {"answer": _answer(record) or "The model does this task, but no head held up on fresh pairs."}


def figures(record: Record) -> Iterator[Figure]:
    if not (table := shares_by(record.rows("task_together"), ["count", "kind"])).empty:
        table["heads"] = [f"{count} head{'' if count == 1 else 's'}" for count in table.pop("count")]
        chart = dots(table, "heads", "kind", SHARE, shares=False, rule=1)
        caption = (
            "The leading heads are patched together, beside 20 draws of other heads of the same layers. A share passes "
            f"100% if heads that work against the answer are left out. {sample_sizes(table, 'test pairs')}."
        )
        yield Figure("task-together", "How many heads it takes", caption, table, chart)
    if not (table := shares_by(record.rows("task_sharing"), ["group", "kind"])).empty:
        chart = dots(table, "group", "kind", SHARE, shares=False, rule=0)
        caption = (
            "Each group is patched with the heads that its own pairs found, and with those that only the other groups "
            f"found. {sample_sizes(table, 'test pairs')}."
        )
        yield Figure("task-sharing", "Whether the groups share their heads", caption, table, chart)


EXPERIMENT = Experiment(
    name="task-together",
    title="Together",
    question="Are a few heads enough?",
    tables=("task_together", "task_sharing"),
    needs=TESTED,
    sizes=lambda study: {"pairs": study.pairs},
    units=units,
    figures=figures,
    findings=findings,
    claims=(
        Claim(
            "task-few-heads",
            "A few heads carry it",
            _few_heads,
            figure="task-together",
            rule="The leading heads together move over half of the change, and more than random heads.",
        ),
        Claim(
            "task-shared",
            "The groups share those heads",
            _shared,
            figure="task-sharing",
            rule="In each group, the other groups' heads move over half of what its own do.",
        ),
    ),
    summary=summary,
)
