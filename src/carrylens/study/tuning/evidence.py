"""What the findings, verdicts and charts of a tuning share: which heads of the circuit are real?"""

from typing import Literal

import pandas as pd

from carrylens.heads import Head
from carrylens.study.evidence import SHORTLIST, can_carry, moves_the_carry
from carrylens.study.folder import Record
from carrylens.study.intervals import Estimate, mean, ratio

Role = Literal["target", "detection"]
# Target heads are looked for at this depth and beyond, as in the paper.
DEEP = 3
# A Target head gives a column this much more of its attention to digits when that column decides.
FOLLOWS = 0.2
# Cutting the Detection heads takes at least this share of the Target heads' attention off the deciding column.
DISRUPTS = 0.1


def trained_depth(record: Record) -> int:
    return record.manifest["training"]["max_depth"]


def before(record: Record) -> Record:
    return record.at(0)


def after(record: Record) -> Record:
    return record.at(record.manifest["steps"])


def candidates(stage: Record, role: Role) -> list[Head]:
    """The best that the finding set gave, not yet confirmed."""
    rows = stage.rows("circuit", role=role)
    return [] if rows.empty else [Head.parse(name) for name in rows["head"]]


def following_scores(rows: pd.DataFrame) -> pd.Series:
    return rows["deciding"] - rows["elsewhere"]


def following(stage: Record, head: Head) -> Estimate:
    """On test problems, widened for the number of candidates."""
    return mean(following_scores(stage.rows("following_confirmation", head=str(head))), SHORTLIST)


def following_gained(record: Record, head: Head) -> Estimate:
    """What tuning added to that head's own score, problem by problem."""
    first, last = (
        following_scores(stage.rows("following_history", head=str(head))).to_numpy()
        for stage in (before(record), after(record))
    )
    return mean(last - first, SHORTLIST)


def deep_effect(stage: Record, head: Head) -> Estimate:
    return mean(_deep_patches(stage, head)["effect"], SHORTLIST)


def _deep_patches(stage: Record, head: Head) -> pd.DataFrame:
    return stage.rows("target_confirmation", layer=head.layer, head=head.head)


def target_heads(stage: Record) -> list[Head]:
    """The candidates that, on test problems, both move deep carries and follow the deciding column."""

    def is_target(head: Head) -> bool:
        return moves_the_carry(_deep_patches(stage, head)) and following(stage, head).low > FOLLOWS

    return [head for head in candidates(stage, "target") if can_carry(stage) and is_target(head)]


def disruption(stage: Record) -> Estimate | None:
    """The share of the Target heads' weight on the deciding column that goes with the Detection heads, and not with
    random ones."""
    rows = stage.rows("circuit_ablation")
    if rows.empty or not candidates(stage, "detection"):
        return None
    rows = rows[rows["depth"] >= DEEP]
    weight = {method: part["target_attention"].to_numpy() for method, part in rows.groupby("method")}
    return ratio(weight["random"] - weight["detection"], weight["baseline"])


def detection_heads(stage: Record) -> list[Head]:
    """They are confirmed together, and only if there are Target heads to watch."""
    found = disruption(stage)
    return candidates(stage, "detection") if target_heads(stage) and found and found.low > DISRUPTS else []
