"""What a run has found of a variable: its site, its rank and its directions, and whether they stood up."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from carrylens.arithmetic.interchange import VARIABLES, VariableName
from carrylens.evidence.claims import Check, Claim, DoesNotApply, share_of, some
from carrylens.evidence.intervals import Estimate, paired, proportion
from carrylens.evidence.record import Record
from carrylens.evidence.verdicts import verdict
from carrylens.variables.subspace import Directions

# What a unit reads to know the subspaces, and whether they were found.
SEARCHED = ("variable_sites", "variable_ranks", "subspace", "variable_tests")
ITSELF = "the subspace"
NOTHING = "no swap"
RANDOM = "a random subspace"
SHUFFLED = "a fit to shuffled targets"
NATURAL = "only where texts vary"
# More than this share of the swaps must give their target.
HOLDS_IT = 0.6
# A site or a rank is nearly as good as the best if it is within so much of it.
_NEARLY = 0.05


def site(record: Record) -> str:
    """The first that was tried of those that are nearly the best."""
    scores = record.rows("variable_sites").groupby(["component", "rank"], sort=False)["right"].mean()
    return str(scores.index[scores >= scores.max() - _NEARLY][0][0])


def rank(record: Record) -> int:
    return smallest_good_rank(record.rows("variable_ranks"))


def smallest_good_rank(trials: pd.DataFrame) -> int:
    scores = trials.groupby("rank")["right"].mean()
    return int(scores.index[scores >= scores.max() - _NEARLY][0])


def directions(record: Record) -> Directions:
    return Directions(site(record), _basis(record.rows("subspace")))


def _basis(rows: pd.DataFrame) -> np.ndarray:
    return rows.filter(regex="^[0-9]+$").dropna(axis=1).to_numpy(np.float32)


def outcomes(record: Record, swapped: str) -> pd.Series:
    return some(record.rows("variable_tests", swapped=swapped), f"test of {swapped}")["right"]


def accuracy(record: Record) -> Estimate:
    return proportion(outcomes(record, ITSELF))


def _holds(record: Record) -> Iterator[Check]:
    yield Check("Share of the swaps that give their target", accuracy(record), HOLDS_IT, is_share=True)
    for control in (NOTHING, RANDOM, SHUFFLED):
        yield Check(f"Its lead over {control}", paired(outcomes(record, ITSELF), outcomes(record, control)), 0.2)


HOLDS = Claim(
    "variable",
    "A small subspace holds the variable",
    _holds,
    rule="Over 60% of swaps give their target, which is over 20 points more than no swap, a random subspace and "
    "shuffled targets do.",
)


def is_found(record: Record) -> bool:
    return verdict(HOLDS, record).verdict == "supported"


def found_outcomes(record: Record) -> pd.Series:
    if not is_found(record):
        some(record.rows("variable_tests"), "search for the variable")
        raise DoesNotApply("No subspace was found.")
    return outcomes(record, ITSELF)


def _used(record: Record) -> list[Check]:
    nothing = outcomes(record, NOTHING).to_numpy(float)
    gains = [pd.Series(own.to_numpy(float) - nothing) for own in (outcomes(record, NATURAL), found_outcomes(record))]
    kept = share_of(gains[0], gains[1], "The subspace's gain")
    return [
        Check("Share of its gain that is left without the directions that texts leave still", kept, 0.5, is_share=True)
    ]


USED = Claim(
    "variable-used", "The model uses it by itself", _used, rule="Over half of its gain is left where texts vary."
)


def may_be_woken(record: Record) -> bool:
    """Whether most of the swap's gain needs directions that real texts hardly move."""
    return verdict(USED, record).verdict == "contradicted"


def found_variables(record: Record) -> dict[VariableName, Directions]:
    """Those of a sum's digit."""
    if found_variables not in record.memo:
        views = {name: record.of(variable=name) for name in VARIABLES}
        record.memo[found_variables] = {name: directions(own) for name, own in views.items() if is_found(own)}
    return dict(record.memo[found_variables])
