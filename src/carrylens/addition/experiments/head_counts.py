"""Are a few heads at fault in long sums? `guided` is fitted afresh for several numbers of heads.

Isolation edits every head, so only the fits without it bear on that question.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any

import pandas as pd

from carrylens.addition.arithmetic.problem import Problem
from carrylens.addition.arithmetic.prompts import tokens_in
from carrylens.addition.arithmetic.sampling import uniform_problems
from carrylens.addition.evidence.carry import CONFIRMED, can_carry
from carrylens.addition.settings import StudySettings
from carrylens.addition.units import calibrator, fit_cost
from carrylens.progress import part_of
from carrylens.report.drawing import BLUE, GREY, Figure, curves, sample_sizes
from carrylens.study.experiment import Experiment, Sizes, Unit, Work
from carrylens.study.intervals import proportion, summarise
from carrylens.study.record import Record

# About evenly spaced on a logarithmic axis.
_COUNTS = (2, 6, 16, 40, 96)
_LENGTH = 20
_FITS = {False: "without isolation", True: "with isolation"}


def sizes(study: StudySettings) -> dict[str, Any]:
    most = study.calibration.heads
    return {
        "head_counts": [*(count for count in _COUNTS if count < most), most],
        "head_count_length": study.length_near(_LENGTH),
        "head_count_sums": study.scope.sums or study.by_preset(100, 200, 1000),
    }


def units(sizes: Sizes, study: StudySettings) -> Iterator[Unit]:
    problems = uniform_problems(sizes.head_count_length, sizes.head_count_sums, "test", study.seed, group=study.group)
    for isolate, heads in product(_FITS, sizes.head_counts):
        yield Unit(
            "head_counts",
            partial(_fit_and_solve, problems, study, heads, isolate),
            key=study.unit_key(heads, "isolated" if isolate else "alone"),
            label=f"Fitting {heads} heads {_FITS[isolate]}",
            cost=fit_cost(study.calibration) + len(problems) * tokens_in(problems[0]),
            longest=problems[0],
        )


def _fit_and_solve(
    problems: Sequence[Problem], study: StudySettings, heads: int, isolate: bool, work: Work
) -> pd.DataFrame:
    work.model.sums.require_fitting()
    plan = calibrator(work, study).guided(part_of(work.advance, 0.7), heads=heads, isolate=isolate)
    rows = work.model.sums.answers(problems, {"guided": plan}, True, part_of(work.advance, 0.3))
    return rows.assign(
        heads=len(plan.heads), isolate=isolate, fitted=plan.fitted, pointed=" ".join(map(str, plan.heads))
    )


def _measured(record: Record) -> pd.DataFrame:
    """A small model has fewer heads than several of the counts, which then all give one fit."""
    return record.rows("head_counts").drop_duplicates(["isolate", "heads", "x", "y"])


def figures(record: Record) -> Iterator[Figure]:
    rows = _measured(record)
    table = summarise(rows.assign(fit=rows["isolate"].map(_FITS)), ["fit", "heads"], "correct")
    caption = (
        f"Sums of {rows['length'].iloc[0]} digits; {sample_sizes(table, 'test problems')}. Each point is a guided fit "
        "of its own, which is told the deciding columns and the answer's length, but no carry."
    )
    shades = dict(zip(_FITS.values(), (BLUE, GREY), strict=True))
    chart = curves(table, "heads", "fit", "whole answers right", log_x=True, fixed=shades)
    yield Figure("head-counts", "Accuracy by the number of pointed heads", caption, table, chart)


def findings(record: Record) -> Iterator[str]:
    rows = _measured(record)
    alone = rows[~rows["isolate"]]
    scores = (f"{proportion(right).percent()} with {count}" for count, right in alone.groupby("heads")["correct"])
    yield (
        f"With fitted pointers on some heads, and all others left as they are, {rows['length'].iloc[0]}-digit sums are "
        f"right in {', '.join(scores)} heads."
    )


EXPERIMENT = Experiment(
    name="head-counts",
    title="Head counts",
    question="Are a few heads at fault in long sums?",
    tables=("head_counts",),
    needs=CONFIRMED,
    only_if=can_carry,
    parts={"head-counts": "accuracy by the number of heads that a repair points"},
    sizes=sizes,
    units=units,
    figures=figures,
    findings=findings,
)
