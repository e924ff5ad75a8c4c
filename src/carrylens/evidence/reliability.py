"""Whether a part's effect holds up on fresh pairs, and what a source of tasks says of its leading heads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from carrylens.evidence.intervals import mean
from carrylens.evidence.record import Record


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
