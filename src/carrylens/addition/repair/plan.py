"""A repair: what it is told, the settings of its calibration, and its plan as a small JSON file. No torch."""

import json
import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from math import inf
from pathlib import Path
from typing import Any, Literal, get_args

import pandas as pd

from carrylens.addition.algorithm.ladder import Ladder
from carrylens.addition.arithmetic.notation import Op
from carrylens.addition.arithmetic.problem import Problem
from carrylens.addition.arithmetic.sampling import check_depth
from carrylens.errors import CarrylensError, check_size
from carrylens.identity import Identity
from carrylens.prompting import Prompting
from carrylens.sites import Head
from carrylens.storage import as_json, read_versioned, validated, write_atomically
from carrylens.study.manifest import Manifest

Repair = Literal["paper", "redirect", "guided", "blind", "uncopy", "ladder"]
REPAIRS: tuple[Repair, ...] = get_args(Repair)
Control = Literal["shuffled carries", "wrong columns", "no pointers"]
CONTROLS: tuple[Control, ...] = ("shuffled carries", "wrong columns", "no pointers")

TOLD = {
    "none": "nothing",
    "paper": "each true carry, its deciding column, and the answer's length",
    "redirect": "the deciding columns and the answer's length, but no carry",
    "guided": "the deciding columns and the answer's length, but no carry",
    "blind": "only where the operands' digits sit",
    "uncopy": "nothing",
    "ladder": "the columns, each true carry, and the answer's length",
    "shuffled carries": "as paper, with another problem's carries",
    "right columns": "as guided",
    "wrong columns": "as guided, with every pointer at a random wrong column",
    "own positions": "as guided",
    "no isolation": "as guided",
    "no pointers": "the answer's length",
}
TUNING_WIDTH = 5
# In digits: the sums on which copying heads are found, and those that zeroing them must spare.
COPIED = 12
SPARED = 4
# The sums on which the ladder's top rung is found.
LADDER_DIGITS = 20


def check_strength(strength: float) -> None:
    if not 0 <= strength <= 100:
        raise CarrylensError(f"A strength of {strength} is out of range. The paper's is 0.6.")


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """How a repair is found.

    Parameters
    ----------
    pairs
        Pairs for each search for heads, or for uncopy and ladder, sums.
    op
        paper: repair sums (+) or differences (-).
    depths
        paper: the depths that get heads of their own. Deeper chains use the deepest.
    strength
        paper: the weight that eq. 6 adds.
    ablate
        paper: without a carry, zero the next column (Algorithm 1) or the deciding one (Algorithm 2).
    problems
        guided and blind: how many problems the strengths are fitted on. They have at most 12 digits, or 24 without
        isolation.
    steps
        guided and blind: steps of the fit. blind takes a quarter as many again for its questions.
    heads
        guided and blind: how many heads keep their pointers.
    isolate
        guided and blind: hide each digit from all other tokens, so that digits travel by the pointers alone, and
        give all digits of a number one position.
    spread
        guided and blind: leave the digits their own positions, and while fitting, space them as in numbers up to
        this many times as long.
    seed
        Seeds the problems and their order.
    """

    pairs: int = 32
    op: Op = "+"
    depths: tuple[int, ...] = (1, 2, 3, 4)
    strength: float = 0.6
    ablate: Literal["next", "deciding"] = "next"
    problems: int = 192
    steps: int = 200
    heads: int = 96
    isolate: bool = True
    spread: float | None = None
    seed: int = 0

    @property
    def stacked(self) -> bool:
        return self.isolate and self.spread is None

    @property
    def longest_fitted(self) -> int:
        """Return the digits of the longest sum that a fit meets. Without isolation, the other heads misread a long sum
        in ways that the fit must meet to undo them.
        """
        return 12 if self.isolate else 24

    def widest(self, repair: str) -> Problem:
        """Return a problem as long as any that the calibration uses."""
        known = {"paper": 2 * max(self.depths), "redirect": TUNING_WIDTH, "uncopy": COPIED, "ladder": LADDER_DIGITS}
        digits = known.get(repair, self.longest_fitted)
        return Problem(10**digits - 1, 10**digits - 1, self.op)

    def check(self, repair: str) -> None:
        if repair not in REPAIRS:
            raise CarrylensError(f"Unknown repair {repair!r}. Choose one of {', '.join(REPAIRS)}.")
        if self.op != "+" and repair != "paper":
            raise CarrylensError(f"The {repair} repair is for addition. For subtraction, use the paper repair.")

    def __post_init__(self) -> None:
        for depth in self.depths:
            check_depth(depth)
        if 1 not in self.depths:
            raise CarrylensError("The paper's repair needs the depth-1 heads. Put 1 among the depths.")
        for name in ("pairs", "problems", "steps"):
            check_size(name, getattr(self, name))
        for name in ("heads", "spread"):
            if getattr(self, name) is not None and not 1 <= getattr(self, name) < inf:
                raise CarrylensError(f"{name} is {getattr(self, name)}. Make it a finite number, at least 1.")
        check_strength(self.strength)
        if self.ablate not in ("next", "deciding"):
            raise CarrylensError(f"Cannot ablate {self.ablate!r}. Choose next or deciding.")


def stored_calibration(manifest: Manifest) -> Calibration:
    stored = as_json(manifest.asked.calibration)
    return validated(stored, Calibration, "The run's manifest", "Run its command into a new folder")


FORMAT = 4
KIND = "carrylens plan"

# What a row is doing. Only `blind` has the last two, its questions to the model.
WRITING_ROLES = ("overflow", "digit", "end")
ASKING_ROLES = ("ask column", "ask overflow")
ROLES = WRITING_ROLES + ASKING_ROLES
# A pointed row is `(1 + own) * the head's own row`, plus a weight on each of five tokens.
SLOTS = ("own", "x", "y", "deciding x", "deciding y", "first token")
_LARGEST_POINTER = 1000
_LATER = ("identity", "stacked", "zeroed", "ladder")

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
    ladder: Ladder | None = None

    @property
    def told(self) -> str:
        """Return what the repair knows of each problem."""
        return TOLD[self.repair]

    @property
    def heads(self) -> list[Head]:
        """Return the heads that are re-weighted, pointed or zeroed."""
        if self.ladder:
            return self.ladder.heads
        groups = self.pointers.values() if self.pointers else self.carry_heads.values()
        return sorted({head for group in (*groups, self.zeroed) for head in group})

    @property
    def fitted(self) -> int:
        """Return how many numbers were tuned on problems. `redirect` shares two, and a ladder has its means."""
        if self.ladder:
            return sum(len(mean) for means in self.ladder.carries.values() for mean in means)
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
        """Return the plan in the earliest format that holds it. 2 added the identity, 3 `zeroed`, and 4 the ladder."""
        return {
            "kind": KIND,
            "format": FORMAT if self.ladder else 3 if self.zeroed else 2 if self.identity else 1,
            "told": self.told,
            "fitted": self.fitted,
            **{name: value for name, value in asdict(self).items() if name not in _LATER or value},
            "prompting": self.prompting.stored(),
            "carry_heads": {str(depth): [str(head) for head in heads] for depth, heads in self.carry_heads.items()},
            "pointers": {role: {str(h): list(w) for h, w in heads.items()} for role, heads in self.pointers.items()},
            **({"zeroed": list(map(str, self.zeroed))} if self.zeroed else {}),
        }

    def as_row(self, name: str) -> pd.DataFrame:
        """Return the plan as the row of a run's table, under the name of a repair or of a control."""
        row = {"op": self.op, "repair": name, "told": TOLD[name], "fitted": self.fitted, "heads": len(self.heads)}
        return pd.DataFrame([row | {"isolate": self.isolate, "plan": json.dumps(self.to_json())}])

    @classmethod
    def in_rows(cls, rows: pd.DataFrame) -> "dict[str, Plan]":
        """Return the plans of such rows, by name."""
        return {row.repair: cls.from_json(json.loads(row.plan)) for row in rows.itertuples()}

    def to_text(self) -> str:
        """Return the content of its file, with a line for each key."""
        lines = [f" {json.dumps(key)}: {json.dumps(value)}" for key, value in self.to_json().items()]
        return "{\n" + ",\n".join(lines) + "\n}\n"

    def save(self, path: str | os.PathLike[str]) -> None:
        write_atomically(Path(path), self.to_text())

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
    ladder: Ladder | None = None

    def __post_init__(self) -> None:
        check_strength(self.strength)
        if (self.repair == "uncopy") != bool(self.zeroed):
            raise ValueError("an uncopy plan has heads to zero, and no other has")
        if (self.repair == "ladder") != bool(self.ladder):
            raise ValueError("a ladder plan has a ladder, and no other has")
        has_every_depth = all(int(depth) > 0 and heads for depth, heads in self.carry_heads.items())
        if not has_every_depth or not (self.zeroed or self.ladder or "1" in self.carry_heads):
            raise ValueError("it needs carry heads at depth 1, and at each depth that it lists")
        roles = {"paper": (), "uncopy": (), "ladder": (), "blind": ROLES}.get(self.repair, WRITING_ROLES)
        if set(self.pointers) != set(roles) or not all(self.pointers[role] for role in roles if role != "end"):
            raise ValueError(f"a {self.repair} plan has pointers for the roles {list(roles)}")
        for weights in (weights for heads in self.pointers.values() for weights in heads.values()):
            if len(weights) != len(SLOTS) or not all(abs(weight) < _LARGEST_POINTER for weight in weights):
                raise ValueError(f"a pointer has {len(SLOTS)} numbers, each smaller than {_LARGEST_POINTER}")
        for name in (
            name for heads in (*self.carry_heads.values(), *self.pointers.values(), self.zeroed) for name in heads
        ):
            Head.parse(name)
