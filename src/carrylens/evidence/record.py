"""The tables of a run, from which all findings, verdicts and charts are made."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd


@dataclass(frozen=True)
class Record:
    """`rows` gives only those that match `where`, in the tables that have such a column: at first, those of sums."""

    manifest: Mapping[str, Any]
    tables: Mapping[str, pd.DataFrame]
    where: Mapping[str, Any] = field(default_factory=lambda: {"op": "+"})

    def rows(self, table: str, **wanted: Any) -> pd.DataFrame:
        """The rows whose columns equal `wanted`; none if the run left the table out."""
        frame = self.tables.get(table)
        if frame is None:
            return pd.DataFrame()
        for column, value in {**self.where, **wanted}.items():
            if column in wanted or column in frame:
                frame = frame[frame[column] == value]
        return frame

    def of(self, **where: Any) -> "Record":
        """The same run seen for another operation, or at one step of its training."""
        return replace(self, where={**self.where, **where})
