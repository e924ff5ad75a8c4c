"""A repair as a small JSON file, tied to one model's weights and one way of prompting. No torch."""

import json
import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from carrylens.addition.arithmetic.problem import Problem
from carrylens.addition.arithmetic.signs import Op
from carrylens.addition.repair.settings import TOLD, Repair, check_strength
from carrylens.errors import CarrylensError
from carrylens.identity import Identity
from carrylens.prompting import Prompting
from carrylens.sites import Head
from carrylens.storage import read_versioned, validated, write_atomically

FORMAT = 3
KIND = "carrylens plan"

# What a row is doing. Only `blind` has the last two, its questions to the model.
WRITING_ROLES = ("overflow", "digit", "end")
ASKING_ROLES = ("ask column", "ask overflow")
ROLES = WRITING_ROLES + ASKING_ROLES
# A pointed row is `(1 + own) * the head's own row`, plus a weight on each of five tokens.
SLOTS = ("own", "x", "y", "deciding x", "deciding y", "first token")
_LARGEST_POINTER = 1000
_LATER = ("identity", "stacked", "zeroed")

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
    identity: Identity | None = field(default=None, repr=False)
    stacked: bool = False
    zeroed: tuple[Head, ...] = ()

    @property
    def told(self) -> str:
        """Return what the repair knows of each problem."""
        return TOLD[self.repair]

    @property
    def heads(self) -> list[Head]:
        """Return the heads that are re-weighted, pointed or zeroed."""
        groups = self.pointers.values() if self.pointers else self.carry_heads.values()
        return sorted({head for group in (*groups, self.zeroed) for head in group})

    @property
    def fitted(self) -> int:
        """Return how many numbers were tuned on problems. `redirect` shares two among its heads."""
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
        """Return the `guided` plan that a `blind` one was built on."""
        return replace(self, repair="guided", pointers={role: self.pointers[role] for role in WRITING_ROLES})

    def to_json(self) -> dict[str, Any]:
        """Return the plan in the earliest format that holds it: format 1 has no identity, and 2 no zeroed heads."""
        return {
            "kind": KIND,
            "format": FORMAT if self.zeroed else 2 if self.identity else 1,
            "told": self.told,
            "fitted": self.fitted,
            **{name: value for name, value in asdict(self).items() if name not in _LATER or value},
            "prompting": self.prompting.stored(),
            "carry_heads": {str(depth): [str(head) for head in heads] for depth, heads in self.carry_heads.items()},
            "pointers": {role: {str(h): list(w) for h, w in heads.items()} for role, heads in self.pointers.items()},
            **({"zeroed": list(map(str, self.zeroed))} if self.zeroed else {}),
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        write_atomically(Path(path), plan_text(self))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Plan":
        return cls.from_json(read_versioned(Path(path), KIND, FORMAT), f"The plan {path}")

    @classmethod
    def from_json(cls, stored: dict[str, Any], name: str = "The plan") -> "Plan":
        found = validated(stored, _StoredPlan, name, "Run carrylens calibrate again")
        carry_heads = {depth: tuple(map(Head.parse, heads)) for depth, heads in found.carry_heads.items()}
        pointers = {role: {Head.parse(h): tuple(w) for h, w in heads.items()} for role, heads in found.pointers.items()}
        depths = {int(depth): heads for depth, heads in carry_heads.items()}
        return replace(
            cls(**vars(found)), carry_heads=depths, pointers=pointers, zeroed=tuple(map(Head.parse, found.zeroed))
        )


@dataclass(kw_only=True)
class _StoredPlan:
    repair: Repair
    model: str
    revision: str | None
    fingerprint: str
    prompting: Prompting
    carry_heads: dict[str, list[str]]
    op: Op
    strength: float
    ablate: Literal["next", "deciding"]
    isolate: bool
    pointers: dict[str, dict[str, list[float]]]
    calibration: dict[str, Any]
    identity: Identity | None = None
    stacked: bool = False
    zeroed: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        check_strength(self.strength)
        if (self.repair == "uncopy") != bool(self.zeroed):
            raise ValueError("an uncopy plan has heads to zero, and no other has")
        has_every_depth = all(int(depth) > 0 and heads for depth, heads in self.carry_heads.items())
        if not has_every_depth or not (self.zeroed or "1" in self.carry_heads):
            raise ValueError("it needs carry heads at depth 1, and at each depth that it lists")
        roles = {"paper": (), "uncopy": (), "blind": ROLES}.get(self.repair, WRITING_ROLES)
        if set(self.pointers) != set(roles) or not all(self.pointers[role] for role in roles if role != "end"):
            raise ValueError(f"a {self.repair} plan has pointers for the roles {list(roles)}")
        for weights in (weights for heads in self.pointers.values() for weights in heads.values()):
            if len(weights) != len(SLOTS) or not all(abs(weight) < _LARGEST_POINTER for weight in weights):
                raise ValueError(f"a pointer has {len(SLOTS)} numbers, each smaller than {_LARGEST_POINTER}")
        for name in (
            name for heads in (*self.carry_heads.values(), *self.pointers.values(), self.zeroed) for name in heads
        ):
            Head.parse(name)


def plan_text(plan: Plan) -> str:
    lines = [f" {json.dumps(key)}: {json.dumps(value)}" for key, value in plan.to_json().items()]
    return "{\n" + ",\n".join(lines) + "\n}\n"
