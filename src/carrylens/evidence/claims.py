"""What a claim is made of: figures with intervals, and the bars that they must clear."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import pandas as pd

from carrylens.evidence.intervals import Estimate, ratio
from carrylens.evidence.record import Record


class NoEvidence(Exception):
    """The run holds nothing that bears on the claim. The message says why."""


class DoesNotApply(NoEvidence):
    """A premise of the claim fails in this model, or its test is at floor or ceiling. No larger sample would help."""


@dataclass(frozen=True)
class Check:
    """The claim needs `estimate` to lie above `bar`, or below it if not `above`.

    It is shown in percentage points, as a percentage if it `is_share`, or as it is if it has a `unit`. Where the bar
    is a size, `no_effect` is the value that would show not even the direction.
    """

    what: str
    estimate: Estimate
    bar: float
    above: bool = True
    is_share: bool = False
    unit: str | None = None
    no_effect: float | None = None


@dataclass(frozen=True)
class Claim:
    """`paper` is what the claim's source reports, if anything. With no checks, there is not enough data.

    The page links it to the `figure` of that name, or else to its experiment's first. While a built-in claim is
    open, a study draws more problems for the units that it `rests_on`, which are patterns of `table/key`.
    The `rule` says in words what its checks ask.
    """

    name: str
    statement: str
    checks: Callable[[Record], Iterable[Check]]
    paper: str = ""
    figure: str = ""
    rests_on: tuple[str, ...] = ()
    rule: str = ""


def some(rows: pd.DataFrame, what: str) -> pd.DataFrame:
    if rows.empty:
        raise NoEvidence(f"This run has no {what}.")
    return rows


def share_of(record: Record, part: pd.Series, whole: pd.Series, what: str) -> Estimate:
    share = ratio(part, whole, record.looks)
    if share is None:
        raise NoEvidence(f"{what} is not clearly above zero, so no share of it can be taken.")
    return share
