"""Does the model do the task at all? If it does not, nothing else is measured or judged."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from pandas import DataFrame

from carrylens import CarrylensError, Estimate, Experiment, Figure, Finding, Heads, Source, dots, sample_sizes

experiment = Experiment("task-behaviour", "Behaviour", "Does the model do the task?")
_ANSWERS_SHOWN = 5
_ON_TOP = "the target is the top answer"


_SCORES = {
    "logit-difference": "the target's log-probability minus the foil's, each summed over its tokens",
    "log-probability": "the target's log-probability, summed over its tokens",
    "probability": "the probability of any target",
    "kl": "the next token's divergence from its distribution after the source",
    "own": "a function of our own",
}


def _how_scored(heads: Heads, behaviour: DataFrame) -> Iterator[str]:
    yield f"The metric was {_SCORES[behaviour['metric'].iloc[0]]}."
    yield f"We tested on {len(behaviour)} finding pairs whether the model does the task."
    if heads.is_able:
        yield "We give each effect as a share of the metric's change from one text of a pair to the other."


def _marked(pair: Any, side: str) -> str:
    """Return one text of a pair, with each span in brackets after its name."""
    text = getattr(pair, side)
    for span in sorted(pair.spans, key=lambda span: -getattr(span, side).start):
        if own := getattr(span, side):
            text = f"{text[: own.start]}⟦{span.name}: {text[own.start : own.stop]}⟧{text[own.stop :]}"
    return text


@experiment.table(cost=3, method=_how_scored)
def behaviour(study: Source, pairs: int) -> DataFrame:
    """Return the metric `in_base` and `in_source`, and the token that the model would write after each."""
    model = study.model
    task = study.draw("find", 2 * pairs)
    bases, sources = (model.measure(task, {}, of_bases=side).frame for side in (True, False))
    if not np.isfinite([bases["metric"], sources["metric"]]).all():
        raise CarrylensError("The metric was not finite for some pair. Check the metric.")

    def written(answers: Any) -> str:
        return " |".join(
            (answers.texts or model.tokenizer.batch_decode([[each] for each in answers.ids]))[:_ANSWERS_SHOWN]
        )

    return sources[["pair", "base", "source", "group", "top"]].assign(
        target=[written(pair.targets) for pair in task.pairs],
        foil=[written(pair.foils) for pair in task.pairs],
        in_base=bases["metric"],
        in_source=sources["metric"],
        after_base=bases["next_token"],
        after_source=sources["next_token"],
        is_unequal=[len(model.tokens(pair.base)) != len(model.tokens(pair.source)) for pair in task.pairs],
        metric=task.metric_name,
        **{f"marked_{side}": [_marked(pair, side) for pair in task.pairs] for side in ("base", "source")},
    )


def _shares(heads: Any, rows: DataFrame) -> dict[str, Estimate]:
    """Return how often the model is right: first by its top answer, and then in the ways that the study asks for."""
    top = rows.get("top", pd.Series()).dropna()
    return ({_ON_TOP: Estimate.proportion(top.astype(bool))} if len(top) else {}) | heads.skills(rows)


def _skill(heads: Any, rows: DataFrame) -> str:
    listed = (f"{what} in {share.percent()}" for what, share in _shares(heads, rows).items())
    return f"of {len(rows)} pairs, {', and '.join(listed)}"


@experiment.finding
def skill(heads: Any, behaviour: DataFrame) -> Iterator[str | Finding]:
    if not heads.is_able:
        yield Finding(
            f"The model does not clearly do this task, so nothing is judged: {_skill(heads, behaviour)}.",
            figure="task-behaviour",
        )
        if heads.skills(behaviour)["the source raises the metric"].high < 0.5:
            yield "The metric mostly falls instead. The target should be the source's answer, so check the columns."
        return
    rows = behaviour[behaviour["group"].isin(heads.studied)]
    change = Estimate.mean(rows["in_source"] - rows["in_base"])
    where = (
        "" if len(rows) == len(behaviour) else f" in the groups {', '.join(heads.studied)}, and only those are studied"
    )
    yield Finding(
        f"The model does this task{where}: {_skill(heads, rows)}. From the base to the source, the metric, which is "
        f"the {_measure(rows)}, rises by {change.value:.3g} [{change.low:.3g}, {change.high:.3g}].",
        figure="task-behaviour",
        weight=1,
    )
    if (top := _shares(heads, rows).get(_ON_TOP)) and top.value < 0.5:
        yield Finding(
            f"The target is the top answer in only {top.percent()} of pairs. So these parts shift a preference, and "
            "the model mostly writes something else.",
            figure="task-behaviour",
            doubt=2,
        )
    if failed := sorted(set(behaviour["group"]) - set(heads.able_groups)):
        yield Finding(
            f"The model does not clearly do the task in {' or '.join(failed)}, so no heads are named there.",
            figure="task-behaviour",
            doubt=1,
        )
    if unequal := rows["is_unequal"].sum():
        yield f"In {unequal} of these pairs the texts differ in length. A token without a counterpart is not patched."


def _measure(rows: DataFrame) -> str:
    return rows["metric"].iloc[0].replace("logit-", "logit ").replace("own", "metric")


@experiment.figure
def one_pair(heads: Any, behaviour: DataFrame) -> Figure:
    first = behaviour[behaviour["group"].isin(heads.studied or heads.groups)].iloc[0]
    shown = DataFrame(
        {
            "role": role,
            "text": first.get(f"marked_{role}", first[role]),
            "its answer": first[answer],
            "the likeliest token": first[f"after_{role}"],
        }
        | {_measure(behaviour): f"{first[f'in_{role}']:+.3g}"}
        for role, answer in (("source", "target"), ("base", "foil"))
    )
    caption = "This pair was drawn at random. Any ⟦marks⟧ show its spans, and are no part of the texts."
    return Figure(
        "task-pair", "One of the pairs", caption, shown if first["target"] else shown.drop(columns="its answer")
    )


@experiment.figure
def by_group(heads: Heads, behaviour: DataFrame) -> Figure:
    groups = dict(iter(behaviour.groupby("group"))) | {heads.main: behaviour}
    table = DataFrame(
        {"group": group, "test": what, **share._asdict()}
        for group, rows in groups.items()
        for what, share in _shares(heads, rows).items()
    )
    caption = (
        "The top answer is the whole of what greedy decoding writes. On the other tests, a model that ignored the "
        f"difference would be at the dashed line. {sample_sizes(table, 'finding pairs')}."
    )
    chart = dots(table, "group", "test", "share of the pairs", rule=0.5)
    return Figure("task-behaviour", "How often the model is right", caption, table, chart)


@experiment.json
def does_the_task(heads: Heads) -> dict[str, bool]:
    return {"does_the_task": heads.is_able}
