"""The judgements that a study, its findings and its verdicts share: can the model add, and which heads are real?"""

import numpy as np
import pandas as pd

from carrylens.heads import Head
from carrylens.study.folder import Record
from carrylens.study.intervals import Estimate, mean, proportion, resamples

# How many of the best heads at each depth are tried on fresh pairs.
SHORTLIST = 3
# The least effect that counts, however surely it is measured.
SMALLEST_EFFECT = 0.005


def skill(record: Record, op: str = "+") -> Estimate | None:
    """First-digit accuracy at depth 1, over as many CC as OC problems."""
    rows = record.rows("behaviour", op, depth=1)
    return None if rows.empty else proportion(rows["first_digit"])


def can_carry(record: Record, op: str = "+") -> bool:
    """A model that ignores the carry gets at most half of the first digits right."""
    found = skill(record, op)
    return found is not None and found.low > 0.5


def ranked(effects: pd.DataFrame) -> list[Head]:
    """The exactly patched heads of one map, by mean effect."""
    if effects.empty:
        return []
    means = effects[effects["exact"]].groupby(["layer", "head"])["effect"].mean()
    return [Head(int(layer), int(head)) for layer, head in means.sort_values(ascending=False, kind="stable").index]


def found_heads(record: Record, depth: int, op: str = "+") -> list[Head]:
    """The ranking on the finding set, not yet confirmed."""
    return ranked(record.rows("effects", op, depth=depth))


def traced_depths(record: Record, op: str = "+") -> list[int]:
    effects = record.rows("effects", op)
    return [] if effects.empty else sorted(int(depth) for depth in effects["depth"].unique())


def held_out(record: Record, depth: int, head: Head, op: str = "+") -> pd.DataFrame:
    """One head's rows on the test pairs."""
    return record.rows("confirmation", op, depth=depth, layer=head.layer, head=head.head)


def is_reliable(record: Record, depth: int, head: Head, op: str = "+") -> bool:
    return moves_the_carry(held_out(record, depth, head, op))


def moves_the_carry(rows: pd.DataFrame) -> bool:
    """One head's effect on test pairs is large enough to matter, and no chance after allowing for the shortlist.

    Chance is judged on the logit difference. A confident model's probability hardly moves in most pairs and leaps in a
    few, and an interval for such a mean reaches zero even when nearly every pair points the same way.
    """
    if rows.empty or rows["effect"].mean() <= max(SMALLEST_EFFECT, rows["noise"].mean()):
        return False
    return bool(mean(rows["logit_difference"], comparisons=SHORTLIST).low > 0)


def top_heads(record: Record, op: str = "+") -> dict[int, list[Head]]:
    """The reliable heads of each depth, in the order that they were found. Empty for a model that cannot carry."""
    able = can_carry(record, op)
    return {
        depth: [
            head for head in found_heads(record, depth, op)[:SHORTLIST] if able and is_reliable(record, depth, head, op)
        ]
        for depth in traced_depths(record, op)
    }


def lead_head(record: Record, depth: int = 1, op: str = "+") -> Head | None:
    return next(iter(top_heads(record, op).get(depth, [])), None)


def stability(effects: pd.DataFrame) -> pd.DataFrame:
    """For each exact head, the share of resamples of the pairs in which it ranks first, and in the top two."""
    table = effects[effects["exact"]].pivot_table("effect", ["base", "source"], ["layer", "head"])
    places = (-table.to_numpy()[resamples(len(table))].mean(1)).argsort(1).argsort(1)
    names = [str(Head(*head)) for head in table.columns]
    shares = pd.DataFrame({"head": names, "first": np.mean(places == 0, 0), "top_two": np.mean(places < 2, 0)})
    return shares.sort_values(["top_two", "first"], ascending=False).assign(n=len(table))


def per_problem(ablation: pd.DataFrame) -> pd.DataFrame:
    """The ablation table with the random draws of each problem averaged, so that N counts problems."""
    keys = ["depth", "method", "kind", "x", "y"]
    return ablation.groupby(keys, sort=False)[["first_digit", "whole_answer", "flipped"]].mean().reset_index()
