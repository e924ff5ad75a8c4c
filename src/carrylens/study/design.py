"""A study's design: its settings, checked and filled in, and the units of work that follow from them."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from carrylens.arithmetic.problem import Problem
from carrylens.engine.settings import Prompting
from carrylens.errors import CarrylensError
from carrylens.repair.plan import Plan
from carrylens.repair.settings import Calibration
from carrylens.study.carry_units import carry_units
from carrylens.study.causal_units import causal_units
from carrylens.study.repair_units import repair_units
from carrylens.study.settings import Preset, Scope, Sizes
from carrylens.study.units import Unit


@dataclass(frozen=True)
class Design:
    """`settings` are the manifest's sections that a resumed run must match, and `given` the user's plans by repair."""

    units: list[Unit]
    settings: dict[str, dict[str, Any]]
    prompting: Prompting
    calibration: Calibration
    given: dict[str, Plan]
    force: bool

    @classmethod
    def of(
        cls, preset: Preset, scope: Scope, prompting: Prompting, calibration: Calibration | None, plans: Sequence[Plan]
    ) -> "Design":
        sizes, given = scope.sizes(preset), _by_repair(plans)
        if "repairs" not in sizes.parts and (given or {"fits", "controls"} & set(scope.add)):
            raise CarrylensError(
                "Plans, fits and controls belong to the repairs part. Do not skip it, or leave them out."
            )
        prompting, calibration = prompting.settled(paper=preset == "paper"), calibration or _calibration(given, scope)
        digests = {name: _digest(plan) for name, plan in given.items()}
        settings = {
            "study": {"preset": preset, **asdict(scope), "plans": digests},
            "sizes": asdict(sizes),
            "prompting": asdict(prompting),
            "calibration": asdict(calibration),
        }
        return cls(list_units(sizes, scope, calibration, given), settings, prompting, calibration, given, scope.force)

    @property
    def longest(self) -> list[Problem]:
        return [unit.longest for unit in self.units if unit.longest is not None]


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
