"""A repair as a small JSON file, tied to one model's weights and one way of prompting. No torch."""

import json
import math
import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from carrylens.arithmetic.problem import Op, Problem
from carrylens.arithmetic.prompting import Prompting
from carrylens.errors import CarrylensError
from carrylens.heads import Head
from carrylens.repair.settings import REPAIRS, TOLD, Repair
from carrylens.storage import read_versioned, write_atomically

FORMAT = 1
KIND = "carrylens plan"

# What a row is doing. Only `blind` has the last two, its questions to the model.
WRITING_ROLES = ("overflow", "digit", "end")
ASKING_ROLES = ("ask column", "ask overflow")
ROLES = WRITING_ROLES + ASKING_ROLES
# A pointed row is `(1 + own) * the head's own row`, plus a weight on each of five tokens.
SLOTS = ("own", "x", "y", "deciding x", "deciding y", "first token")

Pointers = dict[str, dict[Head, tuple[float, ...]]]


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A calibrated repair. `carrylens.calibrate` makes one, and `carrylens.solve` applies it."""

    repair: Repair
    model: str
    revision: str | None
    fingerprint: str
    prompting: Prompting
    carry_heads: dict[int, tuple[Head, ...]]
    op: Op = "+"
    strength: float = 0.0
    ablate: str = "next"
    isolate: bool = False
    pointers: Pointers = field(default_factory=dict, repr=False)
    calibration: dict[str, Any] = field(default_factory=dict, repr=False)

    @property
    def told(self) -> str:
        """What the repair knows of each problem."""
        return TOLD[self.repair]

    @property
    def heads(self) -> list[Head]:
        """The heads that are re-weighted or pointed."""
        groups = self.pointers.values() if self.pointers else self.carry_heads.values()
        return sorted({head for group in groups for head in group})

    @property
    def fitted(self) -> int:
        """How many numbers were tuned on problems. `redirect` shares two among its heads."""
        weights = [weight for heads in self.pointers.values() for pointer in heads.values() for weight in pointer]
        return 2 if self.repair == "redirect" else sum(weight != 0 for weight in weights)

    def check_prompting(self, prompting: Prompting) -> None:
        if prompting.settled() != self.prompting.settled():
            raise CarrylensError(
                f"The plan was calibrated with {self.prompting}. Leave out the prompt options, so that the plan's are "
                "used, or calibrate again with yours."
            )

    def check_problems(self, problems: Iterable[Problem]) -> None:
        for problem in problems:
            if problem.op != self.op or problem.negative:
                covered = "sums" if self.op == "+" else "differences that are not negative"
                raise CarrylensError(f"The plan repairs {covered}, so not {problem}. Solve that without this plan.")

    def without_questions(self) -> "Plan":
        """The `guided` plan that a `blind` one was built on."""
        return replace(self, repair="guided", pointers={role: self.pointers[role] for role in WRITING_ROLES})

    def to_json(self) -> dict[str, Any]:
        return {
            "kind": KIND,
            "format": FORMAT,
            "told": self.told,
            "fitted": self.fitted,
            **asdict(self),
            "carry_heads": {str(depth): [str(head) for head in heads] for depth, heads in self.carry_heads.items()},
            "pointers": {role: {str(h): list(w) for h, w in heads.items()} for role, heads in self.pointers.items()},
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        write_atomically(Path(path), plan_text(self))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Plan":
        return cls.from_json(read_versioned(Path(path), KIND, FORMAT))

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Plan":
        try:
            plan = cls(
                **{name: stored[name] for name in ("repair", "model", "revision", "fingerprint", "op", "calibration")},
                prompting=Prompting(**stored["prompting"]),
                carry_heads={int(d): tuple(map(Head.parse, heads)) for d, heads in stored["carry_heads"].items()},
                strength=_finite(stored["strength"]),
                ablate=stored["ablate"],
                isolate=bool(stored["isolate"]),
                pointers={
                    role: {Head.parse(head): tuple(map(_finite, weights)) for head, weights in heads.items()}
                    for role, heads in stored["pointers"].items()
                },
            )
            plan._check()
        except (KeyError, TypeError, ValueError, AttributeError, CarrylensError) as error:
            raise CarrylensError(f"The plan is damaged ({error!r}). Run carrylens calibrate again.") from error
        return plan

    def _check(self) -> None:
        if self.repair not in REPAIRS or self.ablate not in ("next", "deciding") or self.op not in ("+", "-"):
            raise ValueError("unknown repair, ablation or operation")
        if not self.carry_heads[1] or (self.repair != "paper" and not self.heads):
            raise ValueError("no heads")
        roles = {"paper": (), "blind": ROLES}.get(self.repair, WRITING_ROLES)
        if set(self.pointers) != set(roles):
            raise ValueError(f"a {self.repair} plan has the roles {roles}")
        if any(len(weights) != len(SLOTS) for heads in self.pointers.values() for weights in heads.values()):
            raise ValueError(f"a pointer has {len(SLOTS)} numbers")


def plan_text(plan: Plan) -> str:
    lines = [f" {json.dumps(key)}: {json.dumps(value)}" for key, value in plan.to_json().items()]
    return "{\n" + ",\n".join(lines) + "\n}\n"


def _finite(value: Any) -> float:
    if not math.isfinite(number := float(value)):
        raise ValueError("a weight is not finite")
    return number
