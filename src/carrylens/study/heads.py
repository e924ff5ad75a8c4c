"""What a run's search has found: whether the model does the task, and which parts hold up on fresh pairs."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from pandas import DataFrame

from carrylens.errors import NoEvidence
from carrylens.sites import Component
from carrylens.study.intervals import Estimate
from carrylens.study.record import Record

# The group of all a task's pairs.
ALL = "all"


class Heads(ABC):
    """The parts that a run ranked on finding pairs, and tried again on test pairs.

    A `group` is a depth of the carry, or a group of a task. Without one, a method answers for the `main` group, and
    without a `site` for the heads. Parts are names, such as `L24H0`.
    """

    tables: ClassVar[tuple[str, ...]] = ("behaviour", "effects", "confirmation")
    # The column that has the groups, the site at which heads are patched, and what a patch moves.
    grouped_by: ClassVar[str]
    main: ClassVar[Any]
    site: ClassVar[str]
    moved: ClassVar[str]
    directions: ClassVar[tuple[str, ...]] = ("denoise",)
    # By site, how many helping and how many opposing parts are tried on fresh pairs.
    shortlists: ClassVar[Mapping[str, tuple[int, int]]]
    # The least effect that counts, however surely it is measured: as it is, and as a share of the whole change.
    least_effect: ClassVar[float] = 0.0
    least_share: ClassVar[float] = 0.0
    # How a chart gives an effect: its name, its estimator and its unit.
    measure: ClassVar[tuple[str, Any, str]]

    def __init__(self, run: Record) -> None:
        self.run = run
        self._memo: dict[tuple[Any, ...], Any] = {}

    @abstractmethod
    def can_do(self, group: Any) -> bool:
        """Say whether the model does the task well enough for that group's heads to mean something."""

    @abstractmethod
    def size(self, rows: DataFrame) -> str:
        """Return the effect of one part's patches, in words."""

    @cached_property
    def is_able(self) -> bool:
        return self.can_do(self.main)

    @property
    def groups(self) -> list[Any]:
        """Return the groups that were searched. The main one is the first."""
        return sorted(map(int, set(self.run.rows("effects").get(self.grouped_by, ()))))

    @abstractmethod
    def require_able(self) -> None:
        """Raise `DoesNotApply` unless the model does the task."""

    def searched(self, group: Any = None, site: str = "") -> DataFrame:
        """Return the rows of the finding pairs. A part that helps has a positive effect in both directions."""
        return self._patches("effects", group or self.main, site or self.site)

    def tested(self, part: str = "", group: Any = None, site: str = "") -> DataFrame:
        """Return the rows of the test pairs, of one `part` or of all."""
        rows = self._patches("confirmation", group or self.main, site or self.site)
        return rows[rows["part"] == part] if part else rows

    def ranked(self, group: Any = None) -> list[str]:
        """Return the heads that were patched exactly on finding pairs, with the most helpful first."""
        return self.ranking(self.searched(group))

    def shortlist(self, group: Any = None, site: str = "", opposing: bool = False) -> list[str]:
        """Return the parts that are tried on fresh pairs: those that help most, or work most against the answer."""
        if (key := ("shortlist", group, site, opposing)) not in self._memo:
            leaders = self.leaders(self.searched(group, site), opposing)
            self._memo[key] = leaders[: self.shortlists[site or self.site][opposing]]
        return list(self._memo[key])

    def leaders(self, rows: DataFrame, opposing: bool = False) -> list[str]:
        """Return the ranking of these rows from either end, as far as each part moves the least share that counts."""
        sign = -1 if opposing else 1
        ranked = self.ranking(rows)[::sign]
        if not (self.least_share and ranked):
            return ranked
        sums = rows.groupby("part")[["effect", "whole"]].sum()
        shares = sign * sums["effect"] / sums["whole"].abs()
        return [part for part in ranked if shares[part] > self.least_share]

    def held_in(self, group: Any = None, site: str = "", opposing: bool = False) -> dict[str, list[str]]:
        """Return, for each part of the shortlist, the directions in which test pairs bear it out."""
        if (key := ("held", group, site, opposing)) not in self._memo:
            listed = self.shortlist(group, site, opposing)
            rows = self.tested("", group, site)
            rows = rows.assign(effect=-rows["effect"]) if opposing else rows
            self._memo[key] = {
                part: [
                    way
                    for way, own in rows[rows["part"] == part].groupby("direction")
                    if self.holds_up(own, len(listed))
                ]
                for part in listed
            }
        return self._memo[key]

    def reliable(self, group: Any = None, site: str = "", opposing: bool = False) -> list[str]:
        """Return the parts that held up in every direction, in their order. A model that cannot do it has none."""
        held = self.held_in(group, site, opposing) if self.can_do(group or self.main) else {}
        return [part for part, ways in held.items() if len(ways) == len(self.directions)]

    def lead(self, group: Any = None) -> str:
        """Return the first reliable head, or raise `NoEvidence`."""
        self.require_able()
        if not (heads := self.reliable(group)):
            raise NoEvidence(f"No head held up on fresh pairs{f' at {self.grouped_by} {group}' if group else ''}.")
        return heads[0]

    def few(self, ranked: Sequence[str] = ()) -> list[str]:
        """Return the leaders: up to a tenth of the model's heads, but no fewer than two and no more than ten."""
        model = self.run.manifest.model
        if not (ranked := ranked or self.leaders(self.searched())):
            raise NoEvidence(f"No head moves as much as {self.least_share:.0%} of the change.")
        return list(ranked[: max(2, min(10, model.layers * model.heads // 10))])

    def marked(self, part: str, group: Any = None, site: str = "") -> str:
        """Return a part's name in a chart, which says whether it is reliable."""
        is_reliable = part in self.reliable(group, site) + self.reliable(group, site, opposing=True)
        return part if is_reliable else f"{part} (not reliable)"

    @classmethod
    def holds_up(cls, rows: DataFrame, comparisons: int = 3) -> bool:
        """Say whether one part's effect counts, exceeds rounding, and is no chance among so many `comparisons`.

        Chance is judged on the logit difference, where the rows have one. A confident model's probability hardly moves
        in most pairs and leaps in a few, and an interval for such a mean reaches zero even when nearly all point one
        way.
        """
        if rows.empty:
            return False
        least = cls.least_share * abs(rows["whole"].mean()) if cls.least_share else cls.least_effect
        is_large = rows["effect"].mean() > max(least, rows["noise"].mean())
        return bool(is_large and Estimate.mean(rows.get("logit_difference", rows["effect"]), comparisons).low > 0)

    @classmethod
    def named(cls, rows: DataFrame) -> DataFrame:
        """Return rows of single patches with the column `part`. A head's value goes by the name of the head."""
        places = zip(rows["site"], rows["layer"], rows["head"].fillna(0), strict=True)
        return rows.assign(part=[str(Component(*place)).removesuffix(".v") for place in places])

    @classmethod
    def ranking(cls, rows: DataFrame) -> list[str]:
        """Return the parts that these rows patch exactly, by their mean effect."""
        if rows.empty:
            return []
        parts = (rows if "part" in rows else cls.named(rows)).sort_values(["layer", "head"]).groupby("part", sort=False)
        return list(parts["effect"].mean()[parts["exact"].any()].sort_values(ascending=False, kind="stable").index)

    def _patches(self, table: str, group: Any, site: str) -> DataFrame:
        if (key := (table, group, site)) in self._memo:
            return self._memo[key]
        rows = self.run.rows(table, site=site, **({} if group == ALL else {self.grouped_by: group}))
        if rows.empty:
            return DataFrame(columns=["part", "effect", "direction"])
        rows = self.named(rows).assign(direction=rows.get("direction", "denoise"))
        if "pair" in rows:
            sign = np.where(rows["direction"] == "noise", -1, 1)
            # Each group numbers its pairs from zero.
            pairs = rows.groupby([self.grouped_by, "pair"]).ngroup()
            rows = rows.assign(effect=sign * rows["effect"], whole=sign * rows["whole"], pair=pairs)
        self._memo[key] = rows
        return rows
