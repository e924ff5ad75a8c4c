"""How far does the model add, untouched and repaired, and how does it fail? (Section 4: Figures 7 and 18, Table 2.)

Each repair is calibrated, and then the same test problems are decoded under all of them.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from typing import Any, cast

import pandas as pd

from carrylens.arithmetic.mistakes import KINDS
from carrylens.arithmetic.sampling import both_kinds, uniform_problems
from carrylens.evidence.carry import CONFIRMED, able_rows, can_carry, require_reliable, required_lead
from carrylens.evidence.claims import Check, Claim, some
from carrylens.evidence.digits import with_kinds
from carrylens.evidence.intervals import paired, proportion
from carrylens.evidence.record import Record
from carrylens.experiments.repair_units import FITTED, answer_units, calibrator, fit_cost, plan_row, stored_plans
from carrylens.experiments.settings import StudySettings
from carrylens.experiments.units import needs_carrying
from carrylens.repair.plan import Plan, plan_text
from carrylens.repair.settings import REPAIRS, Repair
from carrylens.report.repairs import repair_figures
from carrylens.runs.experiment import Experiment, Sizes, Unit, Work

_CHAIN_DEPTH = 4
_CHAIN_WIDTH = 5
_SHORT = 5
_LONG = 10
_LONGEST_REPAIRED = 20
_READ_BY: dict[str | None, list[str]] = {"repair": ["none", "paper"], "mistakes": ["none"]}


def sizes(study: StudySettings) -> dict[str, Any]:
    """`lengths` maps digits to a number of sums."""
    usual = study.by_preset(
        {3: 48, 5: 48, 10: 32},
        {3: 200, 5: 200, 10: 200, 20: 200, 30: 100, 60: 100},
        dict.fromkeys((*range(3, 21), 30, 40, 50, 60), 9000),
    )
    scope = study.scope
    calibration = asdict(study.calibration)
    return {
        "lengths": {n: scope.sums or usual.get(n, max(usual.values())) for n in sorted(scope.lengths or usual)},
        "side_problems": study.side_problems,
        # A study brings its own operation and depths.
        "calibration": {name: value for name, value in calibration.items() if name not in ("op", "depths")},
    } | {f"{name} plan": _digest(study.plans.get(name)) for name in _repairs(study)}


def _repairs(study: StudySettings) -> list[str]:
    fitted = [name for name in FITTED if name in study.plans or "fits" in study.parts]
    return ["paper", "redirect", *fitted] if study.op == "+" else ["paper"]


def _digest(plan: Plan | None) -> str | None:
    return None if plan is None else hashlib.sha256(json.dumps(plan.to_json()).encode()).hexdigest()[:16]


@needs_carrying
def units(sizes: Sizes, study: StudySettings) -> Iterator[Unit]:
    repairs = _repairs(study)
    seed = study.seed
    op = study.op
    group = study.group
    costs = {"redirect": 1500, "guided": fit_cost(study.calibration), "blind": fit_cost(study.calibration) / 5}
    for name in repairs:
        cost = 1 if name in study.plans and op == "+" else costs.get(name, 1)
        reads = ("plans", *CONFIRMED) if name == "blind" else CONFIRMED
        run = partial(_calibrate, name, study)
        yield Unit("plans", run, key=study.unit_key(name), label=f"Calibrating {name}", cost=cost, reads=reads)
    # Lengths are in digits, and are rounded up to whole columns.
    for length, count in {-(-digits // group): count for digits, count in sizes.lengths.items()}.items():
        if not _is_read_by(study.claim, length * group):
            continue
        problems = uniform_problems(length, count, "test", seed, op, group)
        yield from answer_units(
            "answers", study.unit_key(length), problems, _READ_BY.get(study.claim, ["none", *repairs[:2]])
        )
        # In units of their own, so that a folder can gain them.
        for name in repairs[2:]:
            yield from answer_units("answers", study.unit_key(name, length), problems, [name])
    if op == "+":
        problems = both_kinds(_CHAIN_DEPTH, sizes.side_problems, "test", seed, _CHAIN_WIDTH, group=group)
        yield from answer_units("chains", "add", problems, ["none", "paper", "redirect"])


def _is_read_by(claim: str | None, digits: int) -> bool:
    if claim == "repair":
        return _LONG <= digits <= _LONGEST_REPAIRED
    return claim != "mistakes" or not _SHORT < digits < _LONG


def _calibrate(name: str, study: StudySettings, work: Work) -> pd.DataFrame:
    if name in FITTED:
        work.model.sums.require_fitting()
    if name in study.plans and study.plans[name].op == study.op:
        plan = study.plans[name]
    elif name == "blind":
        plan = calibrator(work, study).blind(stored_plans(work.record)["guided"], work.advance)
    else:
        plan = calibrator(work, study).plan(cast(Repair, name), work.advance)
    return plan_row(name, plan)


def plan_files(record: Record) -> dict[str, str]:
    return {
        f"plans/{name}{suffix}.json": plan_text(plan)
        for op, suffix in (("+", ""), ("-", "-subtraction"))
        for name, plan in stored_plans(record.of(op=op)).items()
        if name in REPAIRS
    }


def findings(record: Record) -> Iterator[str]:
    rows = record.rows("answers")
    if rows.empty or not can_carry(record):
        return
    correct = dict(list(rows.groupby(["repair", "length"])["correct"]))
    lengths = sorted(rows["length"].unique())
    near = {target: min(lengths, key=lambda length: abs(length - target)) for target in (5, 20)}
    short = near[5]
    untouched = correct["none", near[5]]
    gains = {name: paired(after, untouched).points() for (name, length), after in correct.items() if length == short}
    sentence = f"Untouched, the model gets {proportion(untouched).percent()} of {short}-digit sums right."
    if {"paper", "redirect"} <= gains.keys():
        sentence += (
            f" The paper's repair, told every carry, changes that by {gains['paper']}; redirect, told only where to "
            f"look, by {gains['redirect']}."
        )
    yield sentence
    fitted = [name for name in ("guided", "blind") if (name, short) in correct]
    for length in sorted({near[20], lengths[-1]}) if fitted else ():
        scores = " and ".join(f"{name} {proportion(correct[name, length]).percent()}" for name in fitted)
        yield f"At {length} digits the untouched model scores {correct['none', length].mean():.0%}, {scores}."


def _repair_helps(record: Record) -> list[Check]:
    rows = able_rows(record, "answers", "repairs")
    required_lead(record)
    if (plan := stored_plans(record).get("paper")) and not record.manifest.sizes.get("paper plan"):
        require_reliable(record, map(str, plan.heads), "repair")
    rows = some(
        rows[rows["length"].between(_LONG, _LONGEST_REPAIRED)], f"sums of {_LONG} to {_LONGEST_REPAIRED} digits"
    )
    after, before = (
        some(rows[rows["repair"] == name], "repair of the paper's")["correct"] for name in ("paper", "none")
    )
    what = f"Gain from the paper's repair on sums of {_LONG} to {_LONGEST_REPAIRED} digits"
    return [Check(what, paired(after, before, record.looks), 0.02)]


def _mistakes(record: Record) -> list[Check]:
    rows = with_kinds(able_rows(record, "answers", "kinds of mistake", repair="none", correct=False))
    checks = []
    for kind, part, sums in (
        ("missing carry", rows[rows["length"] <= _SHORT], f"sums of up to {_SHORT} digits"),
        ("misalignment", rows[rows["length"] >= _LONG], f"sums of {_LONG} digits or more"),
    ):
        mistakes = some(part, f"mistakes on {sums}")["mistake"]
        rival = max((other for other in KINDS if other != kind), key=list(mistakes).count)
        lead = paired(mistakes == kind, mistakes == rival, record.looks)
        checks.append(Check(f"Share of {kind} minus that of {rival}, among mistakes on {sums}", lead, 0.0))
    return checks


EXPERIMENT = Experiment(
    name="repairs",
    title="Repair",
    question="Can long sums be repaired?",
    tables=("plans", "answers", "chains"),
    needs=CONFIRMED,
    is_core=True,
    parts={
        "repairs": "accuracy by length, the kinds of mistake, and the paper and redirect repairs",
        "fits": "fitting the guided and blind repairs",
    },
    sizes=sizes,
    units=units,
    figures=repair_figures,
    findings=findings,
    claims=(
        Claim(
            "repair",
            "The paper's repair helps long sums",
            _repair_helps,
            "Mistral-7B: from 2.98% to 38.21% at 20 digits",
            rests_on=("answers/add-[0-9]*",),
        ),
        Claim(
            "mistakes",
            "Missing carries dominate short sums, and misalignment long ones",
            _mistakes,
            "Mistral-7B: a chart, and no figure",
            "mistakes",
            rests_on=("answers/add-[0-9]*",),
        ),
    ),
    files=plan_files,
)
