"""The tables of a run, from which all findings, verdicts and charts are made."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import and_
from typing import TYPE_CHECKING, Any

import pandas as pd

if TYPE_CHECKING:
    from carrylens.study.manifest import Manifest

# Before the name of a table, for the rows of another seed or prompt.
VARIED = "varied_"


@dataclass(frozen=True)
class Record:
    """The tables of a run, or a view of them.

    `rows` gives only those that match `where`, in the tables that have such a column: at first, those of sums.
    """

    _manifest: Manifest | None
    tables: Mapping[str, pd.DataFrame]
    where: Mapping[str, Any] = field(default_factory=lambda: {"op": "+"})
    # A page asks for the same rows, and the same reliable heads, hundreds of times.
    memo: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def manifest(self) -> Manifest:
        """Tables that belong to no run have none."""
        assert self._manifest is not None
        return self._manifest

    def rows(self, table: str, **wanted: Any) -> pd.DataFrame:
        """Return the rows whose columns equal `wanted`; none if the run left the table out."""
        frame = self.tables.get(table)
        if frame is None:
            return pd.DataFrame()
        if (key := (table, *wanted.items())) not in self.memo:
            conditions = {column: value for column, value in self.where.items() if column in frame} | wanted
            matches = [frame[column] == value for column, value in conditions.items()]
            self.memo[key] = frame[reduce(and_, matches)] if matches else frame
        return self.memo[key].copy(deep=False)

    def of(self, **where: Any) -> Record:
        """Return the same run seen for another operation, or at one step of its training."""
        return replace(self, where={**self.where, **where})

    def variants(self) -> dict[str, Record]:
        """Return each other seed and prompt that the run has tried, as a run of its own."""
        rows = self.rows(VARIED + "behaviour")
        return {} if rows.empty else {name: self.variant(name) for name in rows["variant"].unique()}

    def variant(self, name: str) -> Record:
        varied = [table for table in self.tables if table.startswith(VARIED)]
        return Record(self._manifest, {table.removeprefix(VARIED): self.rows(table, variant=name) for table in varied})
