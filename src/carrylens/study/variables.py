"""What a run has found of a variable: its site, its rank and its directions, and whether they stood up."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pandas as pd

from carrylens.methods.variables.subspace import Directions
from carrylens.study.claims import Check, Claim, DoesNotApply, measured, share_of
from carrylens.study.intervals import Estimate, difference, paired, proportion
from carrylens.study.record import Record
from carrylens.study.verdicts import verdict

# What a unit reads to know the subspaces, and whether they were found.
SEARCHED = ("variable_sites", "variable_ranks", "subspace", "variable_tests")
ITSELF = "the subspace"
NOTHING = "no swap"
RANDOM = "a random subspace"
SHUFFLED = "a fit to shuffled targets"
WHOLE = "the whole state"
COPYING = "the source itself"
UNTRAINED = "a fit on random weights"
NATURAL = "only where texts vary"
IDLE = "swaps that should change nothing"
BEFORE_IDLE = "the same bases, with no swap"
REAL = "the real text, for its own answer"
CONTROLS = (NOTHING, COPYING, WHOLE, RANDOM, SHUFFLED, UNTRAINED)
# A subspace must lead each control by so much, and may lose so much to idle swaps or to the real text.
_MARGIN = 0.2
# More than this share of the swaps must give their target.
HOLDS_IT = 0.6
# A site or a rank is nearly as good as the best if it is within so much of it.
_NEARLY = 0.05


def site(record: Record) -> str:
    """Return the first that was tried of those that are nearly the best."""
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


def outcomes(record: Record, swapped: str, column: str = "right") -> pd.Series:
    return measured(record.rows("variable_tests", swapped=swapped), f"test of {swapped}")[column]


def has(record: Record, swapped: str) -> bool:
    return not record.rows("variable_tests", swapped=swapped).empty


def accuracy(record: Record) -> Estimate:
    return proportion(outcomes(record, ITSELF))


def real_text(record: Record) -> Estimate | None:
    """Return how often the untouched model's top answer to a base is that base's own, where the pairs say which."""
    known = [name for name in (REAL, BEFORE_IDLE) if has(record, name) and "top" in record.tables["variable_tests"]]
    return proportion(outcomes(record, known[0], "top")) if known else None


def _require_pairs_that_could_show_it(record: Record, swap_works: bool) -> None:
    for control in (COPYING, WHOLE):
        if has(record, control) and (share := outcomes(record, control).mean()) > 1 - _MARGIN:
            raise DoesNotApply(
                f"These pairs cannot show a variable: {control} gives the target in {share:.0%} of them, so a subspace "
                "may hold the answer and not the variable. Let the two texts differ in other things too, so that the "
                "target is not the source's own answer, or name a site that holds more with --component."
            )
    if swap_works and not has(record, IDLE):
        raise DoesNotApply(
            "These pairs cannot show that a swap between equal values changes nothing, since no two test pairs have "
            "the same target and foil, and the place in both bases. Give foils, and more pairs with the same answers."
        )


def _beats_its_controls(record: Record) -> Iterator[Check]:
    yield Check("Share of the swaps that give their target", accuracy(record), HOLDS_IT, is_share=True)
    for control in (name for name in CONTROLS if has(record, name)):
        yield lead_over(record, control)
    if has(record, REAL) and (real := real_text(record)):
        top = proportion(outcomes(record, ITSELF, "top"))
        yield Check(
            "How often its target is the top answer, minus the real text's rate", difference(top, real), -_MARGIN
        )


def lead_over(record: Record, control: str) -> Check:
    own, its = outcomes(record, ITSELF), outcomes(record, control)
    is_paired = control not in (COPYING, SHUFFLED, UNTRAINED)
    lead = paired(own, its) if is_paired else difference(proportion(own), proportion(its))
    return Check(f"Its lead over {control}", lead, _MARGIN)


def _is_not_dormant(record: Record) -> Check:
    nothing = outcomes(record, NOTHING).to_numpy(float)
    natural, whole = (pd.Series(outcomes(record, name).to_numpy(float) - nothing) for name in (NATURAL, ITSELF))
    what = "Share of its gain that is left if it may use only the directions in which real texts differ"
    return Check(what, share_of(natural, whole, "The subspace's gain"), 0.5, is_share=True)


def _leaves_idle_swaps_alone(record: Record) -> Check:
    change = paired(outcomes(record, IDLE), outcomes(record, BEFORE_IDLE))
    return Check("What a swap between texts of one value does to right answers", change, -_MARGIN)


def _holds(record: Record) -> Iterator[Check]:
    works = accuracy(record).value > HOLDS_IT
    _require_pairs_that_could_show_it(record, works)
    yield from _beats_its_controls(record)
    if works:
        yield _is_not_dormant(record)
        yield _leaves_idle_swaps_alone(record)


def _once_it_works(check: Callable[[Record], Check], record: Record) -> list[Check]:
    _require_pairs_that_could_show_it(record, swap_works=False)
    if accuracy(record).low <= HOLDS_IT:
        raise DoesNotApply("No subspace clearly swaps the variable.")
    return [check(record)]


HOLDS = Claim(
    "variable",
    "A small subspace holds the variable",
    _holds,
    rule="Over 60% of swaps give their target, which is over 20 points more than each control does. As the top answer "
    "it is under 20 points behind the real text, and the two claims on its use are supported too.",
)
CLAIMS = (
    HOLDS,
    Claim(
        "variable-learnt",
        "Training put it there",
        partial(_once_it_works, partial(lead_over, control=UNTRAINED)),
        rule="It leads a fit on random weights by over 20 points.",
    ),
    Claim(
        "variable-used",
        "The model uses it by itself",
        partial(_once_it_works, _is_not_dormant),
        rule="Over half of the swap's gain is left if it may use only the directions in which real texts differ.",
    ),
    Claim(
        "variable-alone",
        "It holds little else of the answer",
        partial(_once_it_works, _leaves_idle_swaps_alone),
        rule="Swaps that should change nothing lose under 20 points.",
    ),
)


def is_found(record: Record) -> bool:
    return verdict(HOLDS, record).verdict == "supported"
