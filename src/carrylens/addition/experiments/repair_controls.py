"""What does each part of a repair do? Each control changes one thing, and meets the same sums."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import pandas as pd

from carrylens.addition.arithmetic.sampling import uniform_problems
from carrylens.addition.evidence.carry import CONFIRMED, can_carry
from carrylens.addition.figures.repairs import UNTOUCHED
from carrylens.addition.repair.settings import CONTROLS, Calibration
from carrylens.addition.settings import StudySettings
from carrylens.addition.units import answer_units, calibrator, fit_cost, plan_row, stored_plans
from carrylens.report.drawing import BLUE, RED, Figure, dots, sample_sizes
from carrylens.study.experiment import Experiment, Sizes, Unit, Work
from carrylens.study.intervals import summarise
from carrylens.study.record import Record

# The shortest is where the paper's repair has a gain that its control could lose.
_LENGTHS = (5, 20, 60)
_SHUFFLED = "shuffled carries"
_RIGHT = "right columns"
_LABELS = {
    "none": UNTOUCHED,
    "paper": "paper",
    _SHUFFLED: "paper with shuffled carries",
    _RIGHT: "a guided fit",
    "wrong columns": "at wrong columns",
    "own positions": "with the digits' own positions",
    "no isolation": "without isolation",
    "no pointers": "without isolation or pointers",
}


def _changes(study: StudySettings) -> dict[str, dict[str, Any]]:
    """Return what each fit changes."""
    usual: Calibration = study.calibration
    further: dict[str, dict[str, Any]] = {"own positions": {"spread": 8.0}} if usual.stacked else {}
    further |= {"no isolation": {"isolate": False}} if usual.isolate else {}
    # An isolated model without pointers could see no digit. A head without pointers has half as many numbers.
    unpointed = {"no pointers": {"isolate": False, "heads": 2 * usual.heads}}
    return {_RIGHT: {}, "wrong columns": {}} | further | unpointed


def sizes(study: StudySettings) -> dict[str, Any]:
    lengths = {study.length_near(length) for length in study.by_preset(_LENGTHS, _LENGTHS[:-1], _LENGTHS)}
    return {"side_problems": study.side_problems, "control_lengths": sorted(lengths)}


def units(sizes: Sizes, study: StudySettings) -> Iterator[Unit]:
    names = [_SHUFFLED, *_changes(study)]
    for name in names:
        run = partial(_calibrate, name, study)
        key = study.unit_key(name.replace(" ", "-"))
        is_at_hand = name == _SHUFFLED or (name == _RIGHT and "fits" in study.parts)
        cost = 1 if is_at_hand else fit_cost(study.calibration)
        yield Unit("plans", run, key=key, label=f"Calibrating {name}", cost=cost)
    for number, length in enumerate(sizes.control_lengths):
        count, key = (sizes.side_problems, study.unit_key("at", length)) if number else (2 * sizes.side_problems, "add")
        problems = uniform_problems(length, count, "test", study.seed, group=study.group)
        yield from answer_units("controls", key, problems, ["none", "paper", *names])


def _calibrate(name: str, study: StudySettings, work: Work) -> pd.DataFrame:
    plans = stored_plans(work.record)
    if name == _SHUFFLED:
        return plan_row(name, plans.get("paper") or calibrator(work, study).plan("paper"))
    if name == _RIGHT and "guided" in plans:
        return plan_row(name, plans["guided"])
    work.model.sums.require_fitting()
    control = name if name in CONTROLS else None
    return plan_row(name, calibrator(work, study).guided(work.advance, control, **_changes(study)[name]))


def figures(record: Record) -> Iterator[Figure]:
    rows = record.rows("controls")
    is_control = ~rows["repair"].isin(["none", "paper", _RIGHT])
    rows = rows.assign(
        role=is_control.map({True: "control", False: "repair, or none"}), sums=rows["length"].map("{} digits".format)
    )
    table = summarise(rows.replace({"repair": _LABELS}), ["sums", "repair", "role"], "correct")
    fitted = {name: plan.fitted for name, plan in stored_plans(record).items()}
    caption = f"{sample_sizes(table, 'test problems')}. Wrong pointers go to random other columns."
    if {_RIGHT, "no pointers"} <= fitted.keys():
        caption += (
            f" The fit without pointers may rescale the heads' own attention, and has {fitted['no pointers']:,} "
            f"numbers, where the guided fit has {fitted[_RIGHT]:,}."
        )
    shades = {"control": RED, "repair, or none": BLUE}
    yield Figure(
        "controls",
        "Controls",
        caption,
        table,
        dots(table, "repair", "role", "whole answers right", panel="sums", fixed=shades),
    )


EXPERIMENT = Experiment(
    name="repair-controls",
    title="Controls",
    question="What does each part of a repair do?",
    tables=("controls",),
    needs=("plans", *CONFIRMED),
    only_if=can_carry,
    parts={"controls": "the repairs' controls"},
    sizes=sizes,
    units=units,
    figures=figures,
)
