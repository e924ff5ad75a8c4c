"""What the repairs and their controls share: the study's calibrator, its stored plans, and units that decode."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from math import ceil
from typing import TYPE_CHECKING

import pandas as pd

from carrylens.arithmetic.problem import Problem
from carrylens.arithmetic.prompts import tokens_in
from carrylens.batching import even_chunks
from carrylens.evidence.record import Record
from carrylens.experiments.heads import (
    found_heads,
    top_heads,
    traced_depths,
)
from carrylens.experiments.settings import StudySettings
from carrylens.repair.plan import Plan
from carrylens.repair.settings import CONTROLS, TOLD, Calibration, Control
from carrylens.runs.experiment import Unit, Work

if TYPE_CHECKING:
    from carrylens.repair.calibration import Calibrator

FITTED = ("guided", "blind")
_UNIT_TOKENS = 6000


def stored_plans(record: Record) -> dict[str, Plan]:
    return {row.repair: Plan.from_json(json.loads(row.plan)) for row in record.rows("plans").itertuples()}


def as_control(name: str) -> Control | None:
    return name if name in CONTROLS else None


def plan_row(name: str, plan: Plan) -> pd.DataFrame:
    row = {"op": plan.op, "repair": name, "told": TOLD[name], "fitted": plan.fitted, "heads": len(plan.heads)}
    return pd.DataFrame([row | {"isolate": plan.isolate, "plan": json.dumps(plan.to_json())}])


def fit_cost(settings: Calibration) -> float:
    return 3 * settings.longest_fitted * settings.problems + 200 * settings.steps


def calibrator(work: Work, study: StudySettings, share: float = 1.0) -> Calibrator:
    """It starts from the heads that the study has found, and takes a `share` of the usual problems and steps."""
    from carrylens.repair.calibration import Calibrator

    heads, usual = {depth: found_heads(work.record, depth) for depth in traced_depths(work.record)}, study.calibration
    problems, steps = ceil(share * usual.problems), ceil(share * usual.steps)
    settings = replace(usual, op=study.op, depths=tuple(heads), problems=problems, steps=steps)
    # A calibrator holds its recordings, so only the latest is kept.
    if work.memo.get("calibration") != settings:
        reliable = top_heads(work.record)
        if study.rules == 1 or (study.force and not reliable[1]):
            reliable = heads
        calibrator = Calibrator(work.engine, settings, work.scratch, heads, reliable)
        work.memo.update(calibration=settings, calibrator=calibrator)
    return work.memo["calibrator"]


def answer_units(table: str, key: str, problems: Sequence[Problem], names: Sequence[str]) -> Iterator[Unit]:
    def run(chunk: Sequence[Problem], work: Work) -> pd.DataFrame:
        from carrylens.repair.answers import answers
        from carrylens.repair.apply import Treatment

        if set(names) - {"none", "paper", "redirect", "shuffled carries"}:
            work.engine.require_fitting()
        plans = stored_plans(work.record)
        treatments = {name: Treatment(plans.get(name), as_control(name)) for name in names if name in (*plans, "none")}
        return answers(work.engine, chunk, treatments, stop_early=True, advance=work.advance)

    # An unfitted repair soon goes wrong on a long sum, and is stopped.
    width, tokens = problems[0].width, tokens_in(problems[0])
    cost = tokens + sum(2 * width if name in FITTED else 2.5 * min(width, 6) for name in names)
    for number, chunk in enumerate(even_chunks(problems, max(1, _UNIT_TOKENS // tokens))):
        yield Unit(
            table,
            partial(run, chunk),
            key=f"{key}-{number}",
            label=f"Decoding {problems[0].digits}-digit problems",
            cost=len(chunk) * cost,
            longest=problems[0],
            reads=("plans",),
        )
