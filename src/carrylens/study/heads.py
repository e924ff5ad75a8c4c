"""What a run has found of any task so far: whether the model does it, and which parts hold up on fresh pairs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from carrylens.study.claims import NoEvidence, some
from carrylens.study.intervals import Estimate, mean, proportion, ratio
from carrylens.study.record import Record

ALL = "all"
DIRECTIONS = ("denoise", "noise")
# What a unit reads to know the parts that were found.
FOUND = ("task_behaviour", "task_effects")
# And to know which of them held up.
TESTED = (*FOUND, "task_tests")
# The share of pairs in which the source must clearly raise the metric. Chance gives half.
_ABLE = 0.6
# The least share of the whole change that counts.
_SMALLEST = 0.01
# By site, how many helping and opposing parts are tried on fresh pairs.
_SHORTLISTS = {"head": (12, 4), "mlp": (3, 2), "neuron": (5, 2)}


def holds_up(rows: pd.DataFrame, least: float, comparisons: int) -> bool:
    """Say whether one part's `effect` exceeds `least` and rounding, and is no chance among so many `comparisons`.

    Chance is judged on the logit difference, where the rows have one. A confident model's probability hardly moves in
    most pairs and leaps in a few, and an interval for such a mean reaches zero even when nearly all point one way.
    """
    if rows.empty or rows["effect"].mean() <= max(least, rows["noise"].mean()):
        return False
    return bool(mean(rows.get("logit_difference", rows["effect"]), comparisons).low > 0)


@dataclass(frozen=True, kw_only=True)
class HeadSearch:
    """What a source of tasks gives to the experiments that start from its leading heads.

    The search wrote these `tables`, and the source's own names start with its `prefix`. The heads that it `nominated`
    are in the order of the finding pairs, and those that it `confirmed` held up on fresh ones. `patch(study, work,
    count, sets)` patches each set of heads together on so many test pairs, at the source's own site and place.
    """

    prefix: str
    tables: tuple[str, ...]
    is_able: Callable[[Record], object]
    require_able: Callable[[Record], object]
    nominated: Callable[[Record], list[str]]
    confirmed: Callable[[Record], list[str]]
    patch: Callable[[Any, Any, int, Sequence[Sequence[str]]], pd.DataFrame]

    def name(self, name: str) -> str:
        return f"{self.prefix}-{name}" if self.prefix else name

    def table(self, name: str) -> str:
        return self.name(name).replace("-", "_")


def skills(rows: pd.DataFrame, comparisons: int = 1) -> dict[str, tuple[Estimate, float]]:
    """Return what doing the task takes, each with its bar."""
    found = {"the source raises the metric": (proportion(rows["in_source"] > rows["in_base"], comparisons), _ABLE)}
    if rows["metric"].iloc[0] == "logit-difference":
        found["the target beats the foil"] = (proportion(rows["in_source"] > 0, comparisons), 0.5)
    return found


def _is_done(rows: pd.DataFrame, comparisons: int = 1) -> bool:
    return not rows.empty and all(share.low > bar for share, bar in skills(rows, comparisons).values())


def groups(record: Record) -> list[str]:
    rows = record.rows("task_behaviour")
    return [] if rows.empty else sorted(rows["group"].unique())


def able_groups(record: Record) -> list[str]:
    every = groups(record)
    return [group for group in every if _is_done(record.rows("task_behaviour", group=group), len(every))]


def studied_groups(record: Record) -> list[str]:
    """Return the groups that `all` stands for: every one if the model does the task as a whole, and else those that it
    does.
    """
    return groups(record) if _is_done(record.rows("task_behaviour")) else able_groups(record)


def require_able(record: Record) -> None:
    if not studied_groups(record):
        raise NoEvidence("The model does not do this task, so nothing is judged.")


def effects(record: Record, table: str, group: str = ALL, **wanted: Any) -> pd.DataFrame:
    """Return the rows with the signs of noising turned, so that a part which helps has a positive effect in both
    directions.
    """
    rows = record.rows(table, **wanted)
    if rows.empty:
        return rows
    sign = np.where(rows["direction"] == "noise", -1, 1)
    rows = rows.assign(effect=sign * rows["effect"], whole=sign * rows["whole"])
    return rows if group == ALL else rows[rows["group"] == group]


def shares_found(rows: pd.DataFrame) -> pd.Series:
    """Return each part's share of the whole change. Estimates count too, since this only nominates."""
    sums = rows.groupby("component", sort=False)[["effect", "whole"]].sum()
    return (sums["effect"] / sums["whole"].abs()).sort_values(ascending=False, kind="stable")


def leaders(rows: pd.DataFrame, opposing: bool = False) -> list[str]:
    """Return the shortlist, from one site's rows on finding pairs."""
    if rows.empty:
        return []
    most_helping, most_opposing = _SHORTLISTS[rows["site"].iloc[0]]
    shares = shares_found(rows)
    if opposing:
        return list(shares[shares < -_SMALLEST].index[::-1][:most_opposing])
    return list(shares[shares > _SMALLEST].index[:most_helping])


def found(record: Record, site: str = "head", group: str = ALL, opposing: bool = False) -> list[str]:
    return leaders(effects(record, "task_effects", group, site=site), opposing)


def few(record: Record, heads: Sequence[str]) -> list[str]:
    """Return the first of them: up to a tenth of the model's heads, but to no fewer than two and no more than ten."""
    model = record.manifest.model
    return list(heads[: max(2, min(10, model.layers * model.heads // 10))])


def holds_in(record: Record, site: str, group: str = ALL, opposing: bool = False) -> dict[str, list[str]]:
    """Return, for each part of the shortlist, the directions in which fresh pairs bear it out."""
    listed = found(record, site, group, opposing)
    rows = effects(record, "task_tests", group, site=site)
    sign = -1 if opposing else 1

    def holds(part: str, direction: str) -> bool:
        own = rows[(rows["component"] == part) & (rows["direction"] == direction)]
        return holds_up(own.assign(effect=sign * own["effect"]), _SMALLEST * abs(own["whole"].mean()), len(listed))

    return {part: [each for each in DIRECTIONS if not rows.empty and holds(part, each)] for part in listed}


def confirmed(record: Record, site: str = "head", group: str = ALL, opposing: bool = False) -> list[str]:
    """Return the parts that held up in both directions, in the order that they were found.

    None where the model does not do the task.
    """
    if not (studied_groups(record) if group == ALL else group in able_groups(record)):
        return []
    return [part for part, ways in holds_in(record, site, group, opposing).items() if len(ways) == len(DIRECTIONS)]


def share(rows: pd.DataFrame, part: str = "effect") -> Estimate:
    """Return an effect's share of the whole change. The rows of one pair are averaged first, so that N counts pairs."""
    by_pair = some(rows, "such measurement").groupby("pair")[[part, "whole"]].mean()
    if (estimate := ratio(by_pair[part], by_pair["whole"])) is None:
        raise NoEvidence("On the test pairs the source does not clearly raise the metric, so no share can be taken.")
    return estimate


def shares_by(rows: pd.DataFrame, keys: Sequence[str], part: str = "effect") -> pd.DataFrame:
    """Return a row for each value of `keys` that has a share."""
    found = []
    for key, own in () if rows.empty else rows.groupby(list(keys), sort=False):
        try:
            found.append((*key, *share(own, part)))
        except NoEvidence:
            continue
    return pd.DataFrame(found, columns=[*keys, *Estimate._fields])


def lead(rows: pd.DataFrame, kind: str, over: str, part: str = "effect") -> Estimate:
    """Return the lead of one `kind` of heads over another, as a share of the whole change."""
    by_pair = some(rows, "such measurement").pivot_table(part, "pair", "kind")
    if over not in by_pair:
        raise NoEvidence("These layers have no other heads to compare with.")
    whole = rows.groupby("pair")["whole"].first()
    return share(pd.DataFrame({"effect": by_pair[kind] - by_pair[over], "whole": whole}).reset_index())


def in_words(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
