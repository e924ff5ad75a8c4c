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

from carrylens.addition.arithmetic.mistakes import KINDS
from carrylens.addition.arithmetic.sampling import both_kinds, uniform_problems
from carrylens.addition.evidence.carry import CONFIRMED, able_rows, can_carry, require_reliable, required_lead
from carrylens.addition.evidence.digits import kinds_of
from carrylens.addition.figures.repairs import repair_figures
from carrylens.addition.repair.plan import Plan, plan_text
from carrylens.addition.repair.settings import REPAIRS, Repair
from carrylens.addition.settings import StudySettings
from carrylens.addition.units import FITTED, answer_units, calibrator, fit_cost, plan_row, stored_plans
from carrylens.study.claims import Check, Claim, DoesNotApply, measured, share_of, some
from carrylens.study.experiment import Experiment, Sizes, Unit, Work
from carrylens.study.intervals import over_seeds, paired, proportion
from carrylens.study.record import Record

_CHAIN_DEPTH = 4
_CHAIN_WIDTH = 5
_SHORT = 5
_LONG = 10
_VERY_LONG = 40
# The share of right answers below which a repair has stopped working.
_FEW = 0.1
# Carries are what fails at a length if their mistakes are so common.
_OF_THE_SUMS = 0.1
_OF_THE_MISTAKES = 1 / 3
_LONGEST_REPAIRED = 20


def sizes(study: StudySettings) -> dict[str, Any]:
    """Return the sizes, of which `lengths` maps digits to a number of sums."""
    usual = study.by_preset(
        {5: 40},
        {3: 200, 5: 400, 10: 100, 20: 100, 60: 40},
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


def units(sizes: Sizes, study: StudySettings) -> Iterator[Unit]:
    repairs = _repairs(study)
    seed = study.seed
    op = study.op
    group = study.group
    costs = {"redirect": 1500, "guided": fit_cost(study.calibration), "blind": fit_cost(study.calibration) / 5}
    for name in repairs:
        cost = 1 if name in study.plans and op == "+" else costs.get(name, 1)
        reads = ("plans",) if name == "blind" else ()
        run = partial(_calibrate, name, study)
        yield Unit("plans", run, key=study.unit_key(name), label=f"Calibrating {name}", cost=cost, reads=reads)
    # Lengths are in digits, and are rounded up to whole columns.
    for length, count in {-(-int(digits) // group): count for digits, count in sizes.lengths.items()}.items():
        problems = uniform_problems(length, count, "test", seed, op, group)
        yield from answer_units("answers", study.unit_key(length), problems, ["none", *repairs[:2]])
        # In units of their own, so that a folder can gain them.
        for name in repairs[2:]:
            yield from answer_units("answers", study.unit_key(name, length), problems, [name])
    if op == "+" and "chains" in study.parts:
        problems = both_kinds(_CHAIN_DEPTH, sizes.side_problems, "test", seed, _CHAIN_WIDTH, group=group)
        yield from answer_units("chains", "add", problems, ["none", "paper", "redirect"])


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
    if "paper" in gains:
        yield "A repair's interval is of this run's sums, and leaves out the choice of heads."
    fitted = [name for name in ("guided", "blind") if (name, short) in correct]
    for length in sorted({near[20], lengths[-1]}) if fitted else ():
        scores = " and ".join(f"{name} {proportion(correct[name, length]).percent()}" for name in fitted)
        yield f"At {length} digits the untouched model scores {correct['none', length].mean():.0%}, {scores}."


def _where_carries_fail(record: Record) -> list[int]:
    """Return the lengths at which enough of the untouched model's mistakes are of the kind that the paper's repair is
    for.
    """
    if (rows := record.rows("answers", repair="none")).empty:
        return []
    lengths = []
    for length, own in rows[rows["length"].between(_SHORT, _LONGEST_REPAIRED)].groupby("length"):
        carries = _is_of_a_carry(own).sum()
        if carries >= max(len(own) * _OF_THE_SUMS, (~own["correct"]).sum() * _OF_THE_MISTAKES):
            lengths.append(int(length))
    return lengths


def _is_of_a_carry(rows: pd.DataFrame) -> pd.Series:
    return kinds_of(rows).isin(["missing carry", "extra carry"])


def _repaired(record: Record) -> pd.DataFrame:
    rows = able_rows(record, "answers", "repairs")
    required_lead(record)
    if (plan := stored_plans(record).get("paper")) and not record.manifest.sizes.get("paper plan"):
        require_reliable(record, map(str, plan.heads), "repair")
    return rows


def _gains_and_carry_mistakes(rows: pd.DataFrame) -> pd.DataFrame:
    """Return what the paper's repair gains on each sum. A seed that found no head to edit gains nothing."""
    before = rows[rows["repair"] == "none"]
    after = rows[rows["repair"] == "paper"]
    gain = 0 if after.empty else after["correct"].to_numpy(float) - before["correct"].to_numpy(float)
    return pd.DataFrame({"gain": gain, "carry_mistake": _is_of_a_carry(before).to_numpy(float)})


def _repair_helps(record: Record) -> list[Check]:
    rows = _repaired(record)
    span = f"{_SHORT} to {_LONGEST_REPAIRED} digits"
    measured(rows[rows["length"].between(_SHORT, _LONGEST_REPAIRED)], f"sums of {span}", _flags_for(_SHORT))
    if not (lengths := _where_carries_fail(record)):
        raise DoesNotApply(f"The repair mends only carries, and at no length of {span} are those what fails.")
    some(rows[rows["repair"] == "paper"], "repair of the paper's")
    tables = [rows, *(run.rows("answers") for run in record.variants().values())]
    judged = [own[own["length"].isin(lengths)] for own in tables if not own.empty]
    seeds = [_gains_and_carry_mistakes(own) for own in judged if not own.empty]
    pooled = pd.concat(seeds)
    share = share_of(pooled["gain"], pooled["carry_mistake"], "The share of sums with a carry mistake")
    heads = "the interval leaves out the choice of heads, which --add robustness would put in"
    if len(seeds) > 1:
        share = over_seeds([own["gain"].mean() / pooled["carry_mistake"].mean() for own in seeds], share)
        heads = "N counts seeds, each of which chose its own heads"
    what = (
        f"Whole answers gained at {' and '.join(map(str, lengths))} digits, as a share of the sums that had a carry "
        f"mistake ({heads})"
    )
    return [Check(what, share, 1 / 3, is_share=True, no_effect=0)]


def _flags_for(digits: int) -> str:
    return f"--lengths with {digits} among them, and a new --out"


def _has_a_limit(record: Record) -> list[Check]:
    """A repair that mends no long sum at all is at floor, where it has no limit to reach."""
    rows = able_rows(record, "answers", "repairs")
    longest = rows[rows["length"] >= _VERY_LONG]
    measured(longest, f"sums of {_VERY_LONG} digits or more", _flags_for(_VERY_LONG))
    repaired = some(_repaired(record).query("repair == 'paper'"), "repair of the paper's")
    shorter = repaired[repaired["length"].between(_LONG, _VERY_LONG - 1)]
    measured(shorter, f"sums of {_LONG} to {_VERY_LONG - 1} digits", _flags_for(_LONG))
    if not any(proportion(own).low > _FEW for _, own in shorter.groupby("length")["correct"]):
        raise DoesNotApply(
            f"Even at {shorter['length'].min()} digits, the repaired model does not clearly get over {_FEW:.0%} right."
        )
    right = proportion(repaired[repaired["length"] >= _VERY_LONG]["correct"])
    what = f"Repaired sums of {_VERY_LONG} digits or more that are right"
    return [Check(what, right, _FEW, above=False, is_share=True, no_effect=shorter["correct"].mean().clip(_FEW))]


def _mistakes(record: Record) -> list[Check]:
    """Digits that no rule explains are no rival: they may be of any kind."""
    rows = able_rows(record, "answers", "kinds of mistake", repair="none")
    rows = measured(rows[rows["length"] <= _SHORT], f"sums of up to {_SHORT} digits", _flags_for(_SHORT))
    if (wrong := rows[~rows["correct"]]).empty:
        raise DoesNotApply(f"The model made no mistake in {len(rows)} sums of up to {_SHORT} digits.")
    kinds = kinds_of(wrong)
    rival = max((other for other in KINDS if other not in ("missing carry", "unexplained")), key=list(kinds).count)
    lead = paired(kinds == "missing carry", kinds == rival)
    what = f"Share of missing carries minus that of {rival}, among mistakes on sums of up to {_SHORT} digits"
    return [Check(what, lead, 0.0)]


EXPERIMENT = Experiment(
    name="repairs",
    title="Repair",
    question="Can long sums be repaired?",
    tables=("plans", "answers", "chains"),
    needs=CONFIRMED,
    only_if=can_carry,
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
            "The paper's repair helps where carries are what fails",
            _repair_helps,
            "Section 4.2. Mistral-7B: from 2.98% to 38.21% at 20 digits, which is 36% of its mistakes",
            rule="It gains more answers than a third of the sums with a carry mistake, at the lengths from 5 to 20 "
            "digits where those are a tenth of the sums and a third of the mistakes. With other seeds, the interval "
            "is over their choices of heads.",
        ),
        Claim(
            "repair-limit",
            "The paper's repair does not mend very long sums",
            _has_a_limit,
            "Section 4.2 and Table 2. Mistral-7B: 4.63% at 40 digits, and 0.22% at 60",
            rule="Under 10% of repaired sums of 40 digits or more are right. It applies only if more than that "
            "are right at some length from 10 digits on.",
        ),
        Claim(
            "mistakes",
            "Missing carries are the commonest mistake in short sums",
            _mistakes,
            "Appendix C and Figure 18: a chart, and no figure",
            "mistakes",
            rule="Up to 5 digits, they are commoner than any other explained kind.",
        ),
    ),
    files=plan_files,
)
