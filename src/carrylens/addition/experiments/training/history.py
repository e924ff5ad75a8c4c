"""When do the tuned model's heads form? They are measured in every checkpoint."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import pandas as pd

from carrylens.addition.analysis import TuningSettings
from carrylens.addition.arithmetic.problem import Pair
from carrylens.addition.arithmetic.prompts import tokens_in
from carrylens.addition.arithmetic.sampling import carry_pairs
from carrylens.addition.evidence.carry import CONFIRMED, can_carry, found_heads, with_head_names
from carrylens.addition.evidence.training import (
    CIRCUIT,
    FOLLOWS,
    after,
    candidates,
    depth_heads,
    detection_heads,
    following_scores,
    roles,
    stays_above,
    target_heads,
    trained_depth,
)
from carrylens.progress import part_of
from carrylens.report.drawing import POINTS, Figure, curves, sample_sizes, side_by_side
from carrylens.study.experiment import Experiment, Sizes, Unit, Work
from carrylens.study.intervals import mean_change, summarise
from carrylens.study.record import Record

# A depth counts as learnt from the checkpoint on which its accuracy stays above this.
_LEARNT = 0.9


def units(_: Sizes, tuning: TuningSettings) -> Iterator[Unit]:
    def pairs_at(depth: int) -> list[Pair]:
        return carry_pairs(depth, tuning.pairs, "test", tuning.seed, tuning.width, group=tuning.group)

    shallow = pairs_at(1)
    deep = tuning.deep_pairs() if tuning.deep else []
    chains = [problem for depth in tuning.depths for problem in tuning.chains(depth, tuning.pairs, "test")]

    def effects(work: Work) -> pd.DataFrame:
        stage = tuning.tuned or work.record
        parts = {"depth 1": (shallow, found_heads(stage, 1)[:1]), "target": (deep, candidates(stage, "target"))}
        if not target_heads(stage):
            leaders = depth_heads(stage, tuning.trained_depth)
            parts |= {f"depth {depth}": (pairs_at(depth), [head]) for depth, head in leaders.items() if depth > 1}
        tables = (
            work.model.sums.patch(pairs, sorted(heads), advance=part_of(work.advance, 1 / len(parts))).assign(role=role)
            for role, (pairs, heads) in parts.items()
            if heads
        )
        return pd.concat(tables, ignore_index=True)

    def follow(work: Work) -> pd.DataFrame:
        return work.model.sums.following(*tuning.twinned("test"), candidates(tuning.tuned or work.record, "target"))

    def pair_up(work: Work) -> pd.DataFrame:
        problems = tuning.twinned("test")[0]
        heads = candidates(tuning.tuned or work.record, "detection")
        weights = zip(problems, work.model.sums.within_columns(problems), strict=True)
        rows = [(str(problem), str(head), float(own[head])) for problem, own in weights for head in heads]
        return pd.DataFrame(rows, columns=["problem", "head", "weight"]).astype({"weight": float})

    tokens = tokens_in(shallow[0].base)
    yield Unit(
        "accuracy_history",
        lambda work: work.model.sums.first_digits(chains),
        label="Scoring each depth",
        cost=len(chains) * tokens,
    )
    yield Unit("history", effects, label="Patching over checkpoints", cost=2 * len(shallow + deep) * tokens)
    if deep:
        yield Unit("following_history", follow, label="Attention over checkpoints", cost=4 * len(deep) * tokens)
        yield Unit("pairing_history", pair_up, label="Attention over checkpoints", cost=2 * len(deep) * tokens)


def figures(record: Record) -> Iterator[Figure]:
    if not can_carry(after(record)):
        return
    if not (accuracy := _accuracy(record)).empty:
        yield _forming(record, accuracy)
    rows = with_head_names(record.rows("history"))
    if not roles(after(record)):
        rows = rows[rows["role"] != "target"]
    role = rows["role"].replace({"target": "deep chains"})
    table = summarise(rows.assign(curve=rows["head"] + ", " + role), ["curve", "step"], "effect", mean_change)
    chart = _over_the_steps(table, "effect", unit=POINTS, shares=False, rule=0)
    caption = f"The tuned model's leading heads, patched in each checkpoint. {sample_sizes(table, 'fresh test pairs')}."
    if not (scores := _attention(record, "Target")).empty:
        right = _over_the_steps(scores, "following score", shares=False, rule=FOLLOWS)
        chart = side_by_side(chart, right)
        table = pd.concat([table, scores])
        caption += f" On the right, how well they follow the deciding column; {sample_sizes(scores, 'test problems')}."
    yield Figure("history", "The heads' effects over the steps", caption, table, chart)


def _over_the_steps(table: pd.DataFrame, title: str, **options: Any) -> Any:
    return curves(table, "step", "curve", title, width=340, **options)


def _accuracy(record: Record) -> pd.DataFrame:
    if (rows := record.rows("accuracy_history")).empty:
        return rows
    return summarise(rows.assign(curve="depth " + rows["depth"].astype(str)), ["curve", "step"], "first_digit")


def _attention(record: Record, role: str) -> pd.DataFrame:
    called = roles(after(record)).get("target" if role == "Target" else "detection")
    if not called or (rows := record.rows("following_history" if role == "Target" else "pairing_history")).empty:
        return pd.DataFrame()
    scores = following_scores(rows) if role == "Target" else rows["weight"]
    return summarise(
        rows.assign(curve=f"{called} " + rows["head"], score=scores), ["curve", "step"], "score", mean_change
    )


def _forming(record: Record, accuracy: pd.DataFrame) -> Figure:
    panels = [_over_the_steps(accuracy, "first digit right, by depth", rule=0.5)]
    caption = (
        f"Each checkpoint's accuracy; a guess gets 50%, and training showed depths up to "
        f"{trained_depth(record)}. {sample_sizes(accuracy, 'test problems')} at each point."
    )
    if not (attention := pd.concat([_attention(record, "Target"), _attention(record, "Detection")])).empty:
        panels.append(_over_the_steps(attention, "attention", shares=False))
        caption += (
            " The second panel has the heads that the last model uses. For one that reads deep chains, it is how much "
            "more attention a column gets when it decides. For one that pairs digits, it is the attention from a "
            f"column's second digit to its first. {sample_sizes(attention, 'test problems')}."
        )
    chart = side_by_side(*panels)
    return Figure("forming", "The circuit forming", caption, pd.concat([accuracy, attention]), chart)


def findings(record: Record) -> Iterator[str]:
    if (accuracy := _accuracy(record)).empty or not (targets := target_heads(after(record))):
        return
    following = _attention(record, "Target")
    deepest = f"depth {trained_depth(record)}"
    events = {
        f"first digits at {depth} stay above {_LEARNT:.0%}": stays_above(accuracy, depth, _LEARNT)
        for depth in dict.fromkeys(["depth 1", deepest])
    }
    for head in targets:
        events[f"{head} follows the deciding column"] = stays_above(following, f"Target {head}", FOLLOWS)
    pairing = _attention(record, "Detection")
    for head in detection_heads(after(record)):
        last = pairing[pairing["curve"] == f"Detection {head}"]["value"].iloc[-1]
        events[f"{head} has half of its final attention within columns"] = stays_above(
            pairing, f"Detection {head}", last / 2
        )
    if dated := sorted((step, what) for what, step in events.items() if step is not None):
        yield f"Among the checkpoints, {'; '.join(f'from step {step:,} on, {what}' for step, what in dated)}."


EXPERIMENT = Experiment(
    name="history",
    title="Checkpoints",
    question="When does the circuit form?",
    tables=("accuracy_history", "history", "following_history", "pairing_history"),
    needs=(*CONFIRMED, *CIRCUIT),
    sizes=TuningSettings.sizes,
    units=units,
    figures=figures,
    findings=findings,
    every_checkpoint=True,
)
