"""What a tuning has found so far: its stages, and the Target and Detection heads of each."""

from typing import Literal

import pandas as pd

from carrylens.addition.evidence.carry import SHORTLIST, can_carry, moves_the_carry, top_heads
from carrylens.addition.training.settings import stored_recipe
from carrylens.sites import Head
from carrylens.study.claims import DoesNotApply, measured, some
from carrylens.study.intervals import Estimate, bootstrap_ratio, mean_change, mean_lead
from carrylens.study.record import Record

# Target heads are looked for at this depth and beyond, as in the paper.
TARGET_DEPTH = 3
# The tables of the search for the two kinds of head.
CIRCUIT = ("following", "pairing", "circuit", "following_confirmation", "target_confirmation", "circuit_ablation")
Role = Literal["target", "detection"]
# A Target head gives a column this much more of its attention to digits when that column decides.
FOLLOWS = 0.2
# Cutting the Detection heads takes at least this share of the Target heads' attention off the deciding column.
DISRUPTS = 0.1
TARGET = "one head finds the deciding column"
BY_DEPTH = "different heads for different depths"
UNCLEAR = "unclear"
DESIGNS = (TARGET, BY_DEPTH, UNCLEAR)


def trained_depth(record: Record) -> int:
    return stored_recipe(record.manifest).max_depth


def before(record: Record) -> Record:
    return record.of(step=0)


def after(record: Record) -> Record:
    return record.of(step=record.manifest.steps)


def both_stages(record: Record, table: str) -> pd.DataFrame:
    stages = {"untuned": before(record), "tuned": after(record)}
    return pd.concat(stage.rows(table).assign(model=name) for name, stage in stages.items())


def tuned_and_able(record: Record) -> Record:
    measured(record.rows("behaviour"), "analysis", "--analyse")
    if not can_carry(after(record)):
        raise DoesNotApply("The tuned model does not carry reliably even at depth 1.")
    return after(record)


def untrained_rows(rows: pd.DataFrame, record: Record) -> pd.DataFrame:
    return some(rows[rows["depth"] > trained_depth(record)], "depth beyond the trained ones")


def candidates(stage: Record, role: Role) -> list[Head]:
    """Return the best that the finding set gave, not yet confirmed."""
    rows = stage.rows("circuit", role=role)
    return [] if rows.empty else [Head.parse(name) for name in rows["head"]]


def following_scores(rows: pd.DataFrame) -> pd.Series:
    return rows["deciding"] - rows["elsewhere"]


def following(stage: Record, head: Head) -> Estimate:
    """Return how well the head follows the deciding column on test problems, widened for the number of candidates."""
    return mean_change(following_scores(stage.rows("following_confirmation", head=str(head))), SHORTLIST)


def following_gained(record: Record, head: Head) -> Estimate:
    """Return what tuning added to that head's own score, problem by problem."""
    first, last = (
        following_scores(stage.rows("following_history", head=str(head))).to_numpy()
        for stage in (before(record), after(record))
    )
    return mean_lead(last - first, SHORTLIST)


def deep_effect(stage: Record, head: Head) -> Estimate:
    return mean_change(_deep_patches(stage, head)["effect"], SHORTLIST)


def _deep_patches(stage: Record, head: Head) -> pd.DataFrame:
    return stage.rows("target_confirmation", layer=head.layer, head=head.head)


def target_heads(stage: Record) -> list[Head]:
    """Return the candidates that, on test problems, both move deep carries and follow the deciding column."""

    def is_target(head: Head) -> bool:
        return moves_the_carry(_deep_patches(stage, head)) and following(stage, head).low > FOLLOWS

    return [head for head in candidates(stage, "target") if can_carry(stage) and is_target(head)]


def disruption(stage: Record) -> Estimate | None:
    """Return the share of the Target heads' weight on the deciding column that goes with the Detection heads, and not
    with random ones.
    """
    rows = stage.rows("circuit_ablation")
    if rows.empty or not candidates(stage, "detection"):
        return None
    rows = rows[rows["depth"] >= TARGET_DEPTH]
    weight = {method: part["target_attention"].to_numpy() for method, part in rows.groupby("method")}
    return bootstrap_ratio(weight["random"] - weight["detection"], weight["baseline"])


def detection_heads(stage: Record) -> list[Head]:
    """Return the Detection heads. They are confirmed together, and only if there are Target heads to watch."""
    found = disruption(stage)
    return candidates(stage, "detection") if target_heads(stage) and found and found.low > DISRUPTS else []


def was_searched(stage: Record) -> bool:
    return can_carry(stage) and bool(candidates(stage, "target"))


def roles(stage: Record) -> dict[Role, str]:
    """Return what the candidates may be called. Only a confirmed head is a Target or a Detection head.

    Candidates that do not even move deep carries reliably are noise, and have no role to be shown in.
    """
    if not was_searched(stage):
        return {}
    if not target_heads(stage):
        carry_deep = all(moves_the_carry(_deep_patches(stage, head)) for head in candidates(stage, "target"))
        return {"target": "deep-chain"} if carry_deep else {}
    if not candidates(stage, "detection"):
        return {"target": "Target"}
    return {"target": "Target", "detection": "Detection" if detection_heads(stage) else "unconfirmed pairing"}


def depth_heads(stage: Record, deepest: int) -> dict[int, Head]:
    """Return the leading reliable head of each depth that has one."""
    return {depth: heads[0] for depth, heads in top_heads(stage).items() if heads and depth <= deepest}


def design(stage: Record, deepest: int) -> str:
    if target_heads(stage):
        return TARGET
    return BY_DEPTH if len(set(depth_heads(stage, deepest).values())) > 1 else UNCLEAR


def with_targets(record: Record) -> Record:
    if not target_heads(stage := tuned_and_able(record)):
        raise DoesNotApply("No Target head was found.")
    return stage


def stays_above(table: pd.DataFrame, curve: str, bar: float) -> int | None:
    """Return the first checkpoint from which the curve never falls to the bar again."""
    points = table[table["curve"] == curve].sort_values("step", ascending=False)
    steps = points["step"][(points["value"] > bar).cummin()]
    return None if steps.empty else int(steps.min())
