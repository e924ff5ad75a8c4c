"""Where do the carry heads look while the answer is written? (The paper's Figures 5 and 20.)"""

from collections.abc import Iterator
from typing import Any

import pandas as pd
from pandas import DataFrame

from carrylens import (
    Check,
    Component,
    DoesNotApply,
    Estimate,
    Experiment,
    Figure,
    Finding,
    NoEvidence,
    NotMeasured,
    Problem,
    Record,
    addition,
    attention,
)
from carrylens.addition import CarryHeads, Sums

experiment = Experiment("attention", "Attention", "Where do those heads look?", needs_skill=True, is_core=True)
_WIDTH = 6
_AHEAD = {1, 2, 3}
# The example of the paper's Figure 5, and a difference of the same size.
_EXAMPLES = {"+": Problem(34316, 24352), "-": Problem(58668, 24352, "-")}
_IN_THE_PAPER = "Section 3.3 and Figure 5: one example, without a score"


def _sums(study: Sums, staircase_sums: int) -> Iterator[tuple[Any, ...]]:
    yield study.operation, study.uniform(min(_WIDTH, study.width or _WIDTH) * study.group, staircase_sums)


@experiment.table(
    each=_sums, method="The leaders' attention was read while the right answers of uniform sums were fed in."
)
def staircase(sums: list[Problem], study: Sums, heads: CarryHeads) -> DataFrame:
    watched = sorted({*heads.best(), *heads.shortlist()}, key=Component.parse)
    return attention(study.model, watched, width=sums[0].width, count=len(sums), op=study.op, seed=study.seed).frame


@experiment.table(each=_sums, cost=0.1)
def pattern(sums: list[Problem], study: Sums, heads: CarryHeads) -> DataFrame:
    return addition.pattern(study.model, _EXAMPLES[study.op] if study.group == 1 else sums[0], heads.best())


@experiment.finding
def on_the_next_column(heads: CarryHeads, lead: str) -> Finding:
    check = heads.staircase()
    return Finding(
        f"While the answer is written, {check.estimate.percent()} of {lead}'s attention to digits is on the next "
        f"column; an even spread would put {check.no_effect:.0%} there.",
        check.estimate,
        "staircase",
    )


@experiment.figure
def pattern_and_score(heads: CarryHeads) -> Iterator[Figure]:
    shown = {
        f"depth {depth}": [head for head in heads.reliable(depth)[:2] if head in heads.best()] for depth in heads.groups
    }
    if names := dict.fromkeys(head for own in shown.values() for head in own):
        yield addition.pattern_figure(heads.run.some("pattern"), shown)
        yield addition.staircase_figure(pd.concat(heads.run.some("staircase", head=name) for name in names))


@experiment.claim("staircase", "The carry heads show a staircase", _IN_THE_PAPER, "staircase")
def is_shown(heads: CarryHeads, times_chance: float = 2) -> Check:
    """The lead head's staircase score is over {times_chance:g} times an even spread."""
    return heads.staircase(times_chance)


@experiment.claim("staircase-lost", "The heads of deeper chains lose most of the staircase", _IN_THE_PAPER, "staircase")
def is_lost(run: Record, heads: CarryHeads, bar: float = 0.5) -> Check:
    """A deeper leading head has under {bar:.0%} of that score above chance, at any offset up to three.

    A staircase at any offset counts, since a deeper head would look farther ahead.
    """

    def above_chance(head: str, offset: int) -> pd.Series:
        return run.some("staircase", head=head, offset=offset).eval("share - 1 / width")

    if heads.groups == [1]:
        raise NotMeasured("This run has no deeper chains. To measure that, give --depths 1 2, with a new --out.")
    first = heads.lead()
    rows = run.some("staircase")
    deeper = [head for depth in heads.groups[1:] for head in heads.reliable(depth)[:1]]
    if set(deeper) == {first}:
        raise DoesNotApply(f"{first} leads in deeper chains too, so there is no other head to compare it with.")
    if not (head := next((head for head in deeper if head != first and head in set(rows["head"])), "")):
        raise NoEvidence("No deeper chain has a reliable leading head of its own.")
    offset = max(set(rows["offset"]) & _AHEAD, key=lambda at: above_chance(head, at).mean())
    share = Estimate.ratio(above_chance(head, offset), above_chance(first, 1), "The depth-1 head's staircase")
    what = f"{head}'s best staircase, {offset} ahead, as a share of {first}'s; both are counted above chance"
    return Check(what, share, bar, above=False, is_share=True, no_effect=1)
