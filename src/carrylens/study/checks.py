"""What a claim is made of: figures with intervals, and the bars that they must clear."""

from collections.abc import Callable
from dataclasses import dataclass

import pandas as pd

from carrylens.study.folder import Record
from carrylens.study.intervals import Estimate


class NoEvidence(Exception):
    """The run holds nothing that bears on the claim. The message says why."""


@dataclass(frozen=True)
class Check:
    """The claim needs `estimate` to lie above `bar`, or below it if not `above`."""

    what: str
    estimate: Estimate
    bar: float
    above: bool = True
    is_share: bool = False


@dataclass(frozen=True)
class Claim:
    name: str
    statement: str
    paper: str
    checks: Callable[[Record], list[Check]]


def some(rows: pd.DataFrame, what: str) -> pd.DataFrame:
    if rows.empty:
        raise NoEvidence(f"This run has no {what}.")
    return rows
