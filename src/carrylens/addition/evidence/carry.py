"""What a run has found of the carry so far: whether the model can add, and its reliable heads."""

from collections.abc import Iterable
from typing import Any

import pandas as pd

from carrylens.sites import Head
from carrylens.study.claims import Check, DoesNotApply, NoEvidence, measured
from carrylens.study.heads import holds_up
from carrylens.study.intervals import Estimate, mean_change, mean_share, proportion
from carrylens.study.record import Record

# How many of the best heads at each depth are tried on fresh pairs.
SHORTLIST = 3
# How many of them are edited.
TOP = 2
# The least change in a probability that counts, however surely it is measured.
SMALLEST_EFFECT = 0.005
# From this depth on, a chain counts as deep.
DEEP_CHAIN = 4
DEEP_FLAGS = f"--depths 1 2 {DEEP_CHAIN}, with a new --out"
# The fewest columns that hold a deep chain, and so the width that a model is likeliest to align.
FIXED_WIDTH = DEEP_CHAIN + 1
# What an experiment needs to know which heads were found, and which of them are reliable.
CONFIRMED = ("behaviour", "effects", "confirmation")


def skill(record: Record) -> Estimate | None:
    """Return first-digit accuracy at depth 1, over as many CC as OC problems."""
    rows = record.rows("behaviour", depth=1)
    return None if rows.empty else proportion(rows["first_digit"])


def can_carry(record: Record) -> bool:
    """A model that ignores the carry gets at most half of the first digits right."""
    found = skill(record)
    return found is not None and found.low > 0.5


def is_aligned(rows: pd.DataFrame) -> pd.Series:
    """Say whether the first digit is right but for the carry, which shows that the model read the right column."""
    return rows["first_digit"] | rows["flipped"]


def able_rows(record: Record, table: str, what: str, flags: str = "", **wanted: Any) -> pd.DataFrame:
    """Return a claim's rows, if the model can carry. `flags` add them to a run that was not asked for them."""
    measured(record.rows("behaviour"), "problems of that kind")
    if not can_carry(record):
        does = "borrow" if record.where.get("op") == "-" else "carry"
        raise DoesNotApply(f"The model does not {does} reliably even at depth 1.")
    return measured(record.rows(table, **wanted), what, flags)


def per_problem(ablation: pd.DataFrame) -> pd.DataFrame:
    """Return the ablation table with the random draws of each problem averaged, so that N counts problems."""
    keys = ["depth", "method", "kind", "x", "op", "y"]
    return ablation.groupby(keys, sort=False)[["first_digit", "whole_answer", "flipped"]].mean().reset_index()


def ablation_summary(rows: pd.DataFrame) -> dict[str, Any]:
    groups = () if rows.empty else per_problem(rows).groupby(["depth", "method", "kind"], sort=False)
    return {
        "ablation": [
            {"depth": int(depth), "method": method, "kind": kind, "n": len(part)}
            | {name: float(part[name].mean()) for name in ("first_digit", "whole_answer", "flipped")}
            | {"first_digit_interval": list(proportion(part["first_digit"])[1:3])}
            for (depth, method, kind), part in groups
        ]
    }


def ranked(effects: pd.DataFrame) -> list[Head]:
    """Return the exactly patched heads of one map, by mean effect."""
    if effects.empty:
        return []
    means = effects[effects["exact"]].groupby(["layer", "head"])["effect"].mean()
    return [Head(int(layer), int(head)) for layer, head in means.sort_values(ascending=False, kind="stable").index]


def found_heads(record: Record, depth: int) -> list[Head]:
    """Return the ranking on the finding set, not yet confirmed."""
    if (key := (found_heads, depth)) not in record.memo:
        record.memo[key] = ranked(record.rows("effects", depth=depth))
    return list(record.memo[key])


def traced_depths(record: Record) -> list[int]:
    effects = record.rows("effects")
    return [] if effects.empty else sorted(int(depth) for depth in effects["depth"].unique())


def held_out(record: Record, depth: int, head: Head) -> pd.DataFrame:
    """Return one head's rows on the test pairs."""
    return record.rows("confirmation", depth=depth, layer=head.layer, head=head.head)


def moves_the_carry(rows: pd.DataFrame) -> bool:
    return holds_up(rows, SMALLEST_EFFECT, SHORTLIST)


def is_reliable(record: Record, depth: int, head: Head) -> bool:
    if (key := (is_reliable, depth, head)) not in record.memo:
        record.memo[key] = moves_the_carry(held_out(record, depth, head))
    return record.memo[key]


def top_heads(record: Record) -> dict[int, list[Head]]:
    """Return the reliable heads of each depth, in the order that they were found.

    Empty for a model that cannot carry.
    """
    able = can_carry(record)
    return {
        depth: [head for head in found_heads(record, depth)[:SHORTLIST] if able and is_reliable(record, depth, head)]
        for depth in traced_depths(record)
    }


def lead_head(record: Record, depth: int = 1) -> Head | None:
    return next(iter(top_heads(record).get(depth, [])), None)


def heads_to_edit(record: Record, depth: int, force: bool = False) -> list[Head]:
    """Return the depth's best reliable heads, or else those of the nearest shallower depth that has any, as in the
    repair.

    With `force`, a model that has none gets its best heads.
    """
    serving = [heads for traced, heads in top_heads(record).items() if traced <= depth and heads]
    if serving:
        return serving[-1][:TOP]
    return found_heads(record, depth)[:TOP] if force else []


def require_reliable(record: Record, edited: Iterable[str], what: str) -> None:
    """`edited` are lists of heads, as the tables have them."""
    reliable = {str(head) for heads in top_heads(record).values() for head in heads}
    if doubtful := sorted(set(" ".join(edited).split()) - reliable):
        raise NoEvidence(f"This run's {what} edited {doubtful[0]}, which is not reliable. Run its command again.")


def marked(record: Record, depth: int, head: Head) -> str:
    """Return its name in a chart."""
    return str(head) if head in top_heads(record).get(depth, []) else f"{head} (not reliable)"


def best_of_each_depth(record: Record) -> list[Head]:
    return sorted({head for depth in traced_depths(record) for head in found_heads(record, depth)[:TOP]})


def required_lead(record: Record, depth: int = 1) -> Head:
    able_rows(record, "confirmation", f"trace at depth {depth}", depth=depth)
    if (head := lead_head(record, depth)) is None:
        raise NoEvidence(f"No head at depth {depth} held up on fresh pairs.")
    return head


def with_head_names(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.assign(head=[str(Head(*at)) for at in zip(rows["layer"], rows["head"], strict=True)])


def shows_a_staircase(record: Record) -> list[Check]:
    head = required_lead(record)
    rows = able_rows(record, "staircase", "staircase scores", head=str(head), offset=1)
    what = f"Share of {head}'s attention to digits that is on the next column (the bar is twice chance)"
    chance = 1 / float(rows["width"].mean())
    return [Check(what, mean_share(rows["share"]), 2 * chance, is_share=True, no_effect=chance)]


def how_surely(record: Record, head: Head) -> str:
    effect = mean_change(held_out(record, 1, head)["effect"])
    return f"That head alone moves the carry by {effect.points()}, in {effect.n} test pairs."


def heads_summary(record: Record) -> dict[str, Any]:
    found = {"top_heads": {str(depth): list(map(str, heads)) for depth, heads in top_heads(record).items()}}
    if (head := lead_head(record)) is not None:
        answer = f"Head {head} does most to bring the carry from the next column to the first digit."
        return found | {"answer": f"{answer} {how_surely(record, head)}"}
    return found | ({"answer": "This model carries, but no one head does it reliably."} if can_carry(record) else {})
