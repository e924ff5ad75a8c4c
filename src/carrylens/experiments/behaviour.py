"""Does the model do the task at all? If it does not, nothing else is measured or judged."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from carrylens.report.drawing import Figure, about, dots, sample_sizes
from carrylens.report.patches import MEASURES
from carrylens.study.experiment import Experiment, Sizes, Unit, Work
from carrylens.study.heads import ALL, able_groups, groups, in_words, skills, studied_groups
from carrylens.study.intervals import Estimate, mean, proportion
from carrylens.study.record import Record
from carrylens.study.task_settings import TaskSettings


def sizes(study: TaskSettings) -> dict[str, Any]:
    return {"scored": 2 * study.pairs}


def units(sizes: Sizes, study: TaskSettings) -> Iterator[Unit]:
    def score(work: Work) -> pd.DataFrame:
        return work.model.tasks.behaviour(study.sample(work, "find", sizes.scored, study.groups))

    yield Unit("task_behaviour", score, label="Scoring the task", cost=22 * sizes.scored)


def _shares(rows: pd.DataFrame) -> dict[str, Estimate]:
    """Return how often the model is right: first by its top answer, and then in the ways that the study asks for."""
    top = rows.get("top", pd.Series()).dropna()
    leading = {"the target is the top answer": proportion(top.astype(bool))} if len(top) else {}
    return leading | {what: share for what, (share, _) in skills(rows).items()}


def _skill(rows: pd.DataFrame) -> str:
    return f"{in_words([f'{what} in {share.percent()}' for what, share in _shares(rows).items()])} of {len(rows)} pairs"


def findings(record: Record) -> Iterator[str]:
    rows = record.rows("task_behaviour")
    if not (studied := studied_groups(record)):
        yield f"The model does not clearly do this task, so nothing is judged: {_skill(rows)}."
        if proportion(rows["in_source"] > rows["in_base"]).high < 0.5:
            yield "The metric mostly falls instead. The target should be the source's answer, so check the columns."
        return
    rows = rows[rows["group"].isin(studied)]
    change = mean(rows["in_source"] - rows["in_base"])
    where = "" if studied == groups(record) else f" in the groups {in_words(studied)}, and only those are studied"
    yield about(
        "task-behaviour",
        f"The model does this task{where}: {_skill(rows)}. From the base to the source, the "
        f"{MEASURES[rows['metric'].iloc[0]]} rises by {change.value:.3g} [{change.low:.3g}, {change.high:.3g}].",
    )
    if failed := [group for group in groups(record) if group not in able_groups(record)]:
        yield f"It does not clearly do it in {in_words(failed)}, so no heads are named there."
    if unequal := int(rows["is_unequal"].sum()):
        yield f"In {unequal} of these pairs the texts differ in length. A token without a counterpart is not patched."


def figures(record: Record) -> Iterator[Figure]:
    rows = record.rows("task_behaviour")
    first = rows[rows["group"].isin(studied_groups(record) or groups(record))].iloc[0]
    measure = MEASURES[first["metric"]]
    shown = pd.DataFrame(
        {"role": role, "text": first[role], "its answer": first[answer], "the likeliest token": first[f"after_{role}"]}
        | {measure: f"{first[f'in_{role}']:+.3g}"}
        for role, answer in (("source", "target"), ("base", "foil"))
    )
    shown = shown if first["target"] else shown.drop(columns="its answer")
    caption = (
        "A hash chose this pair, so it is no better than the others. A part matters if it carries their difference."
    )
    yield Figure("task-pair", "One of the pairs", caption, shown)
    parts = dict(iter(rows.groupby("group"))) | {ALL: rows}
    table = pd.DataFrame(
        {"group": group, "test": what, **share._asdict()}
        for group, own in parts.items()
        for what, share in _shares(own).items()
    )
    chart = dots(table, "group", "test", "share of the pairs", rule=0.5)
    caption = (
        "The top answer is the whole of what greedy decoding writes. On the other tests, a model that ignored the "
        f"difference would be at the dashed line. {sample_sizes(table, 'finding pairs')}."
    )
    yield Figure("task-behaviour", "How often the model is right", caption, table, chart)


EXPERIMENT = Experiment(
    name="task-behaviour",
    title="Behaviour",
    question="Does the model do the task?",
    tables=("task_behaviour",),
    sizes=sizes,
    units=units,
    figures=figures,
    findings=findings,
    summary=lambda record: {"does_the_task": bool(studied_groups(record))},
)
