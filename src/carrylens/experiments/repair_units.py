"""What the repairs and their controls share: the study's calibrator, its stored plans, and units that decode."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import pandas as pd

from carrylens.arithmetic.problem import Problem
from carrylens.arithmetic.prompts import tokens_in
from carrylens.batching import even_chunks
from carrylens.evidence.carry import found_heads, top_heads, traced_depths
from carrylens.evidence.record import Record
from carrylens.experiments.settings import StudySettings
from carrylens.repair.plan import Plan
from carrylens.repair.settings import TOLD, Calibration
from carrylens.runs.experiment import Unit, Work

if TYPE_CHECKING:
    from carrylens.repair.calibration import Calibrator

FITTED = ("guided", "blind")
_UNIT_TOKENS = 6000


def stored_plans(record: Record, table: str = "plans") -> dict[str, Plan]:
    return {row.repair: Plan.from_json(json.loads(row.plan)) for row in record.rows(table).itertuples()}


def plan_row(name: str, plan: Plan) -> pd.DataFrame:
    row = {"op": plan.op, "repair": name, "told": TOLD[name], "fitted": plan.fitted, "heads": len(plan.heads)}
    return pd.DataFrame([row | {"isolate": plan.isolate, "plan": json.dumps(plan.to_json())}])


def fit_cost(settings: Calibration) -> float:
    return 5 * settings.longest_fitted * settings.problems + 320 * settings.steps


def calibrator(work: Work, study: StudySettings) -> Calibrator:
    """It starts from the heads that the study has found."""
    heads = {depth: found_heads(work.record, depth) for depth in traced_depths(work.record)}
    settings = replace(study.calibration, op=study.op, depths=tuple(heads))
    # A calibrator holds its recordings, so only the latest is kept.
    if work.memo.get("calibration") != settings:
        reliable = top_heads(work.record)
        if study.force and not reliable[1]:
            reliable = heads
        calibrator = work.model.sums._calibrator(settings, work.scratch, heads, reliable)
        work.memo.update(calibration=settings, calibrator=calibrator)
    return work.memo["calibrator"]


def answer_units(table: str, key: str, problems: Sequence[Problem], names: Sequence[str]) -> Iterator[Unit]:
    def run(chunk: Sequence[Problem], work: Work) -> pd.DataFrame:
        if set(names) - {"none", "paper", "redirect", "shuffled carries"}:
            work.model.sums.require_fitting()
        plans = stored_plans(work.record)
        chosen = {name: plans.get(name) for name in names if name in (*plans, "none")}
        return work.model.sums.answers(
            chunk, chosen, stop_early=True, advance=work.advance, with_mistakes=table == "answers"
        )

    # An unfitted repair soon goes wrong on a long sum, and is stopped.
    width = problems[0].width
    tokens = tokens_in(problems[0])
    cost = tokens + sum(4 * width if name in FITTED else 2.5 * min(width, 6) for name in names)
    for number, chunk in enumerate(even_chunks(problems, max(1, _UNIT_TOKENS // tokens))):
        yield Unit(
            table,
            partial(run, chunk),
            key=f"{key}-{number}",
            label=f"Decoding {problems[0].digits}-digit problems",
            cost=len(chunk) * cost,
            longest=problems[0],
        )
