"""What a claim is made of: figures with intervals, and the bars that they must clear."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import pandas as pd

from carrylens.study.intervals import Estimate, ratio
from carrylens.study.record import Record


class NoEvidence(Exception):
    """The run holds nothing that bears on the claim. The message says why."""


class DoesNotApply(NoEvidence):
    """A premise of the claim fails in this model, or its test is at floor or ceiling. No larger sample would help."""


class NotMeasured(NoEvidence):
    """The run did not measure what the claim rests on. The message says which flag would."""


@dataclass(frozen=True)
class Check:
    """The claim needs `estimate` to lie above `bar`, or below it if not `above`.

    It is shown in percentage points, as a percentage if it `is_share`, or as it is if it has a `unit`. `no_effect` is
    the value that would show not even the claim's direction. By default that is 0 for a difference, while a share's
    bar is a plain threshold.
    """

    what: str
    estimate: Estimate
    bar: float
    above: bool = True
    is_share: bool = False
    unit: str | None = None
    no_effect: float | None = None

    @property
    def worthwhile(self) -> float:
        """Return the least effect that would still be worth reporting: a third of the way from no effect to the bar."""
        no_effect = self.no_effect
        if no_effect is None:
            asks_for_a_size = not self.is_share and (self.bar > 0) == self.above
            no_effect = 0 if asks_for_a_size else self.bar
        return no_effect + (self.bar - no_effect) / 3


@dataclass(frozen=True)
class Claim:
    """A statement, and the checks by which a run judges it.

    `paper` is what the claim's source reports, if anything. With no checks, there is not enough data.

    The page links it to the `figure` of that name, or else to its experiment's first. The `rule` says in words what its
    checks ask. It is measured only in a run that has its `part`, which is by default its experiment's first.
    """

    name: str
    statement: str
    checks: Callable[[Record], Iterable[Check]]
    paper: str = ""
    figure: str = ""
    rule: str = ""
    part: str = ""


def some(rows: pd.DataFrame, what: str) -> pd.DataFrame:
    """Return the rows, or raise if the run found none of `what`."""
    if rows.empty:
        raise NoEvidence(f"This run has no {what}.")
    return rows


def measured(rows: pd.DataFrame, what: str, flags: str = "") -> pd.DataFrame:
    """Return the rows, or raise if the run did not measure `what`, which these `flags` would add."""
    if rows.empty:
        raise NotMeasured(f"This run has no {what}." + (f" To measure that, give {flags}." if flags else ""))
    return rows


def share_of(part: pd.Series, whole: pd.Series, what: str) -> Estimate:
    share = ratio(part, whole)
    if share is None:
        raise NoEvidence(f"{what} is not clearly above zero, so no share of it can be taken.")
    return share
