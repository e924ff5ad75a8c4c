"""Where do the carry heads look while the answer is written? (The paper's Figure 5.)"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import pandas as pd

from carrylens.addition.evidence.carry import (
    CONFIRMED,
    TOP,
    able_rows,
    best_of_each_depth,
    can_carry,
    lead_head,
    required_lead,
    shows_a_staircase,
    top_heads,
    traced_depths,
)
from carrylens.addition.figures.attention import pattern_figure, staircase_figure
from carrylens.addition.settings import StudySettings
from carrylens.addition.units import STAIRCASE_WIDTH, staircase_units
from carrylens.report.drawing import Figure, about
from carrylens.sites import Head
from carrylens.study.claims import Check, Claim, DoesNotApply, NoEvidence, NotMeasured, share_of
from carrylens.study.experiment import Experiment, Sizes, Unit
from carrylens.study.intervals import mean_share
from carrylens.study.record import Record

_AHEAD = (1, 2, 3)


def sizes(study: StudySettings) -> dict[str, Any]:
    return {"staircase": study.by_preset(24, 64, 200)}


def units(sizes: Sizes, study: Any) -> Iterator[Unit]:
    return staircase_units(STAIRCASE_WIDTH, sizes, study)


def figures(record: Record) -> Iterator[Figure]:
    recorded = best_of_each_depth(record)
    shown = {depth: [head for head in real[:TOP] if head in recorded] for depth, real in top_heads(record).items()}
    if groups := {depth: heads for depth, heads in shown.items() if heads}:
        yield pattern_figure(record.rows("pattern"), {f"depth {depth}": heads for depth, heads in groups.items()})
        names = list(dict.fromkeys(str(head) for heads in groups.values() for head in heads))
        rows = record.rows("staircase")
        yield staircase_figure(pd.concat([rows[rows["head"] == name] for name in names]))


def findings(record: Record) -> Iterator[str]:
    if head := lead_head(record):
        rows = record.rows("staircase", head=str(head), offset=1)
        yield about(
            "staircase",
            f"While the answer is written, {mean_share(rows['share']).percent()} of {head}'s attention to digits is "
            f"on the next column; an even spread would put {1 / rows['width'].mean():.0%} there.",
        )


def _is_lost(record: Record) -> list[Check]:
    """A staircase at any offset counts, since a deeper head would look farther ahead."""
    if traced_depths(record) == [1]:
        raise NotMeasured("This run has no deeper chains. To measure that, give --depths 1 2, with a new --out.")
    first = required_lead(record)
    rows = able_rows(record, "staircase", "staircase scores")
    deeper = [head for depth, heads in top_heads(record).items() if depth > 1 for head in heads[:1]]
    if set(deeper) == {first}:
        raise DoesNotApply(f"{first} leads in deeper chains too, so there is no other head to compare it with.")
    if not (scored := [head for head in deeper if head != first and str(head) in set(rows["head"])]):
        raise NoEvidence("No deeper chain has a reliable leading head of its own.")

    def above_chance(head: Head, offset: int) -> pd.Series:
        own = rows[(rows["head"] == str(head)) & (rows["offset"] == offset)]
        return own["share"] - 1 / own["width"]

    head = scored[0]
    offset = max(set(rows["offset"]) & set(_AHEAD), key=lambda at: above_chance(head, at).mean())
    share = share_of(above_chance(head, offset), above_chance(first, 1), "The depth-1 head's staircase")
    what = f"{head}'s best staircase, {offset} ahead, as a share of {first}'s; both are counted above chance"
    return [Check(what, share, 0.5, above=False, is_share=True, no_effect=1)]


EXPERIMENT = Experiment(
    name="attention",
    title="Attention",
    question="Where do those heads look?",
    tables=("staircase", "pattern"),
    needs=CONFIRMED,
    only_if=can_carry,
    is_core=True,
    sizes=sizes,
    units=units,
    figures=figures,
    findings=findings,
    claims=(
        Claim(
            "staircase",
            "The carry heads show a staircase",
            shows_a_staircase,
            "Section 3.3 and Figure 5: one example, without a score",
            "staircase",
            rule="The lead head's staircase score is over twice an even spread.",
        ),
        Claim(
            "staircase-lost",
            "The heads of deeper chains lose most of the staircase",
            _is_lost,
            "Section 3.3 and Figure 5: one example, without a score",
            "staircase",
            rule="A deeper leading head has under half of that score above chance, at any offset up to three.",
        ),
    ),
)
