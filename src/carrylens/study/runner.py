"""Running a study: list its units, check them, load the model, and do each unit that the folder does not hold yet."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from carrylens.engine.loading import open_engine, usual_prompting
from carrylens.engine.settings import Loading, Prompting
from carrylens.errors import CarrylensError
from carrylens.progress import meter
from carrylens.repair.apply import check_plan
from carrylens.repair.plan import Plan
from carrylens.repair.settings import REPAIRS, Calibration
from carrylens.study.carry_units import carry_units
from carrylens.study.causal_units import causal_units
from carrylens.study.execution import begin, cost_left, describe, run_units
from carrylens.study.folder import Record, claim
from carrylens.study.repair_units import repair_units, stored_plans
from carrylens.study.settings import Preset, Scope, Sizes
from carrylens.study.units import Bench, Unit


def run_study(
    model: Any,
    tokenizer: Any,
    out: Path,
    preset: Preset,
    scope: Scope,
    prompting: Prompting | None,
    loading: Loading,
    calibration: Calibration | None,
    plans: Sequence[Plan],
    quiet: bool,
) -> Record:
    sizes, given = scope.sizes(preset), _by_repair(plans)
    if "repairs" not in sizes.parts and (given or {"fits", "controls"} & set(scope.add)):
        raise CarrylensError("Plans, fits and controls belong to the repairs part. Do not skip it, or leave them out.")
    prompting = (prompting or usual_prompting(model, loading)).settled(paper=preset == "paper")
    calibration = calibration or _calibration(given, scope)
    units = list_units(sizes, scope, calibration, given)
    settings = {
        "study": {"preset": preset, **asdict(scope), "plans": {name: _digest(plan) for name, plan in given.items()}},
        "sizes": asdict(sizes),
        "prompting": asdict(prompting),
        "calibration": asdict(calibration),
    }
    longest = [unit.longest for unit in units if unit.longest is not None]
    with claim(out) as folder:
        folder.require(**settings)
        with open_engine(model, tokenizer, prompting, loading, longest) as engine, meter("Starting", quiet) as progress:
            for plan in given.values():
                check_plan(plan, engine)
            begin(folder, engine, describe(engine), settings)
            bench = Bench(engine, out, calibration, given)
            run_units(units, bench, folder, scope.force, progress, cost_left(units, folder))
            record = bench.record
        for op, suffix in (("+", ""), ("-", "-subtraction")):
            for name, plan in stored_plans(record.rows("plans", op)).items():
                if name in REPAIRS:
                    plan.save(out / "plans" / f"{name}{suffix}.json")
        folder.finish(record.tables)
        return Record(folder.manifest, record.tables)


def list_units(sizes: Sizes, scope: Scope, calibration: Calibration, given: Mapping[str, Plan]) -> list[Unit]:
    """In the order of work: a unit reads only the tables of those before it."""
    units = [*carry_units(sizes, scope, "+"), *causal_units(sizes, scope.seed)]
    if "repairs" in sizes.parts:
        units += repair_units(sizes, scope.seed, "+", calibration, given)
    if "subtraction" in sizes.parts:
        units += carry_units(fewer := _for_subtraction(sizes), scope, "-")
        if "repairs" in sizes.parts:
            units += repair_units(fewer, scope.seed, "-", calibration, given)
    return units


def _for_subtraction(sizes: Sizes) -> Sizes:
    shortest = sorted(sizes.lengths)[:1] + [length for length in sizes.lengths if length <= 10]
    return replace(
        sizes,
        behaviour_depths=tuple(depth for depth in sizes.behaviour_depths if depth <= 6),
        depths=sizes.depths[:2],
        ablation_depths=sizes.depths[:1],
        lengths={length: max(2, sizes.lengths[length] // 2) for length in shortest},
    )


def _by_repair(plans: Sequence[Plan]) -> dict[str, Plan]:
    given: dict[str, Plan] = {plan.repair: plan for plan in plans}
    if len(given) < len(plans):
        raise CarrylensError("Two of the plans are for the same repair. Give at most one of each.")
    if "blind" in given:
        given.setdefault("guided", given["blind"].without_questions())
    return given


def _calibration(given: Mapping[str, Plan], scope: Scope) -> Calibration:
    """A control must be the same fit as the plan that it is compared with."""
    if "guided" not in given:
        return Calibration(seed=scope.seed, strength=scope.strength)
    stored = given["guided"].calibration
    known: dict[str, Any] = {field.name: stored[field.name] for field in fields(Calibration) if field.name in stored}
    return replace(Calibration(**known), depths=(1,), strength=scope.strength)


def _digest(plan: Plan) -> str:
    return hashlib.sha256(json.dumps(plan.to_json()).encode()).hexdigest()[:16]
