"""When do the tuned model's heads and roles form? They are measured in every checkpoint.

The roles' heads are those of the last model. Where a role is a subspace, each checkpoint gets a fit of its own at that
site and rank, since the directions turn during training.
"""

from collections.abc import Iterator
from typing import Any, cast

import altair as alt
import pandas as pd
from pandas import DataFrame

from carrylens import (
    Component,
    Estimate,
    Experiment,
    Figure,
    Finding,
    Heads,
    Problem,
    Record,
    addition,
    curves,
    sample_sizes,
    summarise,
)
from carrylens.addition import Sums, TrainedHeads, TrainedSums

experiment = Experiment("history", "Checkpoints", "When does the circuit form?", every_checkpoint=True)
forming = Experiment("forming", "Roles forming", "When does each role form?", every_checkpoint=True)
# A depth counts as learnt, and a role as held, from the checkpoint on which its curve stays above this.
_LEARNT = 0.9
_HELD = 0.6
_REFIT_STEPS = 60


def _at_every_depth(study: Sums, groups: list[int], pairs: int) -> Iterator[tuple[Any, ...]]:
    yield "all", [problem for depth in groups for problem in study.problems(depth, pairs)]


@experiment.table(each=_at_every_depth, method="The last model's heads were measured again in each checkpoint.")
def accuracy_history(sums: list[Problem], study: Sums) -> DataFrame:
    return addition.first_digits(study.model, sums)


@experiment.table(cost=8)
def history(study: TrainedSums, heads: TrainedHeads, pairs: int, trained_depth: int) -> DataFrame:
    tuned = study.tuned or heads
    leaders = ({} if tuned.targets else tuned.by_depth(trained_depth)) | {1: tuned.shortlist()[0]}
    tables = [
        study.patch(study.draw("test", pairs, [depth]), [leaders[depth]]).assign(role=f"depth {depth}")
        for depth in sorted(leaders)
    ]
    if targets := sorted(tuned.candidates("target"), key=Component.parse):
        tables.insert(1, study.patch(study.deep_pairs(), targets).assign(role="target"))
    return pd.concat(tables)


@experiment.table(cost=8)
def following_history(study: TrainedSums, heads: TrainedHeads) -> DataFrame:
    return addition.following(study.model, *study.twinned("test"), (study.tuned or heads).candidates("target"))


@experiment.table(cost=4)
def pairing_history(study: TrainedSums, heads: TrainedHeads) -> DataFrame:
    sums, _ = study.twinned("test")
    detectors = (study.tuned or heads).candidates("detection")
    weights = zip(sums, addition.within_columns(study.model, sums), strict=True)
    rows = [(str(problem), head, own[Component.parse(head)[1:]]) for problem, own in weights for head in detectors]
    return DataFrame(rows, columns=["problem", "head", "weight"]).astype({"weight": float})


def _accuracy(accuracy_history: DataFrame) -> DataFrame:
    rows = accuracy_history.assign(curve=accuracy_history["depth"].map("depth {}".format))
    return summarise(rows, ["curve", "step"], "first_digit")


def _attention(run: Record, heads: TrainedHeads, *roles: str) -> DataFrame:
    """Return the curves of the heads in these roles, of which there may be none."""
    scores = {"target": ("following_history", "deciding - elsewhere"), "detection": ("pairing_history", "weight")}
    tables = [DataFrame()]
    for role in (role for role in roles if role in heads.roles):
        table, score = scores[role]
        if len(rows := run.rows(table)):
            rows = rows.assign(curve=f"{heads.roles[role]} " + rows["head"], score=rows.eval(score))
            tables.append(summarise(rows, ["curve", "step"], "score", Estimate.change))
    return pd.concat(tables)


def stays_above(table: DataFrame, curve: str, bar: float) -> int | None:
    """Return the first checkpoint from which the curve never falls to the bar again."""
    points = table[table["curve"] == curve].sort_values("step", ascending=False)
    steps = points["step"][(points["value"] > bar).cummin()]
    return None if steps.empty else int(steps.min())


def _effects(heads: TrainedHeads, history: DataFrame) -> DataFrame:
    rows = Heads.named(history if heads.roles else history.query("role != 'target'"))
    curve = rows["part"] + ", " + rows["role"].replace({"target": "deep chains"})
    return summarise(rows.assign(curve=curve), ["curve", "step"], "effect", Estimate.change)


def _half_formed(table: DataFrame, curve: str) -> int | None:
    return stays_above(table, curve, table[table["curve"] == curve]["value"].iloc[-1] / 2)


@experiment.finding
def when(run: Record, heads: TrainedHeads, accuracy_history: DataFrame, history: DataFrame) -> Iterator[Finding]:
    heads.require_able()
    attention = _attention(run, heads, "target", "detection")
    effects = _effects(heads, history)
    events = {
        f"first digits at depth {depth} are over {_LEARNT:.0%} right": stays_above(
            _accuracy(accuracy_history), f"depth {depth}", _LEARNT
        )
        for depth in (1, heads.recipe.max_depth)
    }
    for head in heads.targets:
        events[f"{head} follows the deciding column"] = stays_above(attention, f"Target {head}", heads.FOLLOWS)
    for head in heads.detectors:
        events[f"{head} has half of its final attention within columns"] = _half_formed(attention, f"Detection {head}")
    for depth, head in heads.by_depth(heads.recipe.max_depth).items():
        if (curve := f"{head}, depth {depth}") in set(effects["curve"]):
            events[f"{head} has over half of its final effect at depth {depth}"] = _half_formed(effects, curve)
    last = accuracy_history["step"].max()
    if dated := sorted((step, what) for what, step in events.items() if step is not None):
        listed = "; ".join(
            f"{'only at the last' if step == last else f'from step {step:,} on'}, {what}" for step, what in dated
        )
        yield Finding(f"Among the checkpoints, {listed}.", figure="forming", weight=5)


@experiment.figure
def circuit_forming(run: Record, heads: TrainedHeads, accuracy_history: DataFrame) -> Figure:
    heads.require_able()
    accuracy = _accuracy(accuracy_history)
    panels = [curves(accuracy, "step", "curve", "first digit right, by depth", rule=0.5, width=340)]
    caption = (
        f"Each checkpoint's accuracy; a guess gets 50%, and training showed depths up to {heads.recipe.max_depth}. "
        f"{sample_sizes(accuracy, 'test problems')} at each point."
    )
    if len(attention := _attention(run, heads, "target", "detection")):
        panels.append(curves(attention, "step", "curve", "attention", shares=False, width=340))
        caption += (
            " The second panel has the heads that the last model uses. For one that reads deep chains, it is how much "
            "more attention a column gets when it decides. For one that pairs digits, it is the attention from a "
            f"column's second digit to its first. {sample_sizes(attention, 'test problems')}."
        )
    return Figure(
        "forming",
        "Accuracy and attention during training",
        caption,
        pd.concat([accuracy, attention]),
        alt.hconcat(*panels).resolve_scale(color="independent"),
    )


@experiment.figure
def effects_forming(heads: TrainedHeads, history: DataFrame) -> Figure:
    heads.require_able()
    table = _effects(heads, history)
    caption = f"The tuned model's leading heads, patched in each checkpoint. {sample_sizes(table, 'fresh test pairs')}."
    chart = curves(table, "step", "curve", "effect", unit="points", shares=False, rule=0)
    return Figure("history", "The heads' effects over the steps", caption, table, chart)


@forming.table(cost=3, method="The roles were swapped again in each checkpoint.")
def variable_history(study: TrainedSums, run: Record, role_sums: int) -> DataFrame:
    roles = study.roles(role_sums).with_rows((study.tuned.run if study.tuned else run).some("role_parts"))
    tables = []
    for role, parts in roles.parts.items():
        if not roles.heads(role):
            finding, tuning = (roles.swaps(role, split, parts) for split in ("find", "tune"))
            parts = [finding.fit(own.component, own.rank, tuning, _REFIT_STEPS) for own in cast(Any, parts)]
        tables.append(roles.swaps(role, "test", parts).test(parts).assign(variable=role))
    return pd.concat(tables)


def _curves(variable_history: DataFrame) -> DataFrame:
    curve = "the " + variable_history["variable"].str.removesuffix("-sum")
    return summarise(variable_history.assign(curve=curve), ["curve", "step"], "right")


@forming.finding
def when_roles_form(variable_history: DataFrame) -> Finding:
    table = _curves(variable_history)
    steps = {curve: stays_above(table, curve, _HELD) for curve in table["curve"].unique()}
    dated = (f"of {curve} {'never do' if step is None else f'from step {step:,} on'}" for curve, step in steps.items())
    return Finding(
        f"Among the checkpoints, over {_HELD:.0%} of swaps keep working: those {', and those '.join(dated)}.",
        figure="variables-forming",
    )


@forming.figure
def roles_forming(variable_history: DataFrame) -> Figure:
    table = _curves(variable_history)
    caption = (
        "A swap gives a role's parts the outputs that they have in another sum, and works if the digit changes as the "
        "arithmetic predicts. A role counts as formed above the dashed line. "
        f"{sample_sizes(table, 'test swaps')}."
    )
    chart = curves(table, "step", "curve", "swaps that work", rule=_HELD)
    return Figure("variables-forming", "The two roles forming", caption, table, chart)
