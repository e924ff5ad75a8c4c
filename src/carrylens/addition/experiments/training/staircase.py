"""Does the depth-1 staircase form in training, or remain after it? (The paper's Figure 20.)"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pandas as pd

from carrylens.addition.analysis import TuningSettings
from carrylens.addition.evidence.carry import CONFIRMED, TOP, found_heads, lead_head, shows_a_staircase, traced_depths
from carrylens.addition.evidence.training import after, before, tuned_and_able
from carrylens.addition.figures.attention import pattern_figure, staircase_figure
from carrylens.addition.units import STAIRCASE_WIDTH, staircase_units
from carrylens.report.drawing import Figure, about
from carrylens.study.claims import Check, Claim
from carrylens.study.experiment import Experiment, Sizes, Unit
from carrylens.study.intervals import mean_share
from carrylens.study.record import Record
from carrylens.study.verdicts import verdict


def sizes(tuning: TuningSettings) -> dict[str, Any]:
    return tuning.sizes() | {"staircase": 2 * tuning.pairs}


def units(sizes: Sizes, tuning: TuningSettings) -> Iterator[Unit]:
    return staircase_units(min(STAIRCASE_WIDTH, tuning.width), sizes, tuning)


def figures(record: Record) -> Iterator[Figure]:
    stage = after(record)
    if lead_head(stage) is None:
        return
    groups = {f"depth {depth}": found_heads(stage, depth)[:TOP] for depth in traced_depths(stage)[:2]}
    yield pattern_figure(stage.rows("pattern"), groups, "The paper's Figure 20.")
    parts = [
        each.rows("staircase", head=str(head)).assign(head=f"{name}: {head}")
        for name, each in (("tuned", stage), ("untuned", before(record)))
        for head in found_heads(each, 1)[:TOP]
    ]
    figure = staircase_figure(pd.concat(parts))
    doubt = (
        "" if lead_head(before(record)) else " The untuned model has no reliable head, so its best two may be noise."
    )
    yield replace(figure, title="The depth-1 staircase, before and after", caption=figure.caption + doubt)


def findings(record: Record) -> Iterator[str]:
    def score(stage: Record) -> str:
        if (head := lead_head(stage)) is None:
            return "there is no reliable head"
        share = mean_share(stage.rows("staircase", head=str(head), offset=1)["share"])
        return f"{head} leads, with {share.percent()} of its attention to digits on the next column"

    yield about("staircase", f"At depth 1, before tuning {score(before(record))}; after it {score(after(record))}.")
    if verdict(_CLAIM, record).verdict == "supported":
        was_there = verdict(replace(_CLAIM, checks=shows_a_staircase), before(record)).verdict == "supported"
        yield about("staircase", f"So a staircase {'remains after' if was_there else 'forms in'} training.")


def _staircase_stays(record: Record) -> list[Check]:
    return shows_a_staircase(tuned_and_able(record))


_CLAIM = Claim(
    "staircase-stays",
    "After training, the depth-1 head shows a staircase",
    _staircase_stays,
    "Appendix D and Figure 20: one example, without a score",
    rule="As `staircase`.",
)
EXPERIMENT = Experiment(
    name="staircase",
    title="Staircase",
    question="Is there a staircase after training?",
    tables=("staircase", "pattern"),
    needs=CONFIRMED,
    sizes=sizes,
    units=units,
    figures=figures,
    findings=findings,
    claims=(_CLAIM,),
)
