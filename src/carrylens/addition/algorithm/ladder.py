"""The ladder: edits that take one fault after another out of a sum. They are public edits at named places. No torch.

A step is the writing of one token of an answer. Its places are the digits of the column that is being written (`x`,
`y`, or both as `column`) and those of the `next` one. The `wrong` places are the same, one column off. The remaining
names stand for the step's own token, and are empty where they do not apply.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations, product
from math import isfinite
from typing import Any

from carrylens.addition.arithmetic.problem import OVERFLOW, SIDES
from carrylens.addition.arithmetic.prompts import Prompt
from carrylens.methods.editing.edits import Edit
from carrylens.sites import Head

FIRST = "first token"
AFTER_OVERFLOW = "after an overflow"
END = "end"
_OTHER = "other digits"
# The steps that fail most come first, since each is given heads to zero from what the earlier ones have left.
STEPS = (FIRST, END, AFTER_OVERFLOW, _OTHER)
_CARRIES = ("no carry", "carry")
# Each fault, after the remedy that takes it away.
_FAULTS = {"pointer": "pointer", "carry": "carry", "uncopy": "copying"}
_REMEDIES = [some for count in range(len(_FAULTS) + 1) for some in combinations(_FAULTS, count)]
_POINTED_AT = [ahead + digits for ahead, digits in product(("", "next "), (*SIDES, "column"))]
# Beside weights that are scaled by this, all others vanish.
_OVERWHELMING = 1e20


def places_of_step(prompt: Prompt, written: int, position: int) -> dict[str, list[int]]:
    """Return the places of the step at which the token at `position` writes, after so many columns of the answer."""
    problem = prompt.problem
    column = problem.answer_columns[0] + written
    is_a_digit = column < problem.width
    wrong = column + 1 if column + 1 < problem.width else column - 1
    places = {}
    for (label, own), (ahead, offset) in product({"": column, "wrong ": wrong}.items(), {"": 0, "next ": 1}.items()):
        digits = prompt.layout.column(own + offset) if is_a_digit else []
        places[f"{label}{ahead}column"] = digits
        for side in SIDES:
            places[label + ahead + side] = [at for at in digits if at in getattr(prompt.layout, side)]
    is_after_an_overflow = written == 1 and problem.answer_columns[0] == OVERFLOW
    step = FIRST if not written else AFTER_OVERFLOW if is_after_an_overflow else _OTHER if is_a_digit else END
    carry = [_CARRIES[problem.carries_into(column)]] if is_a_digit else []
    return places | {name: [position] if name in (step, *carry) else [] for name in (*STEPS, *_CARRIES)}


@dataclass(frozen=True)
class Ladder:
    """The heads of each rung, by name.

    `pointers` has the place that each head is made to look at. `carries` has each carry head's mean output without a
    carry, and with one. The `copying` heads are zeroed for the first digit. The top rung zeroes other heads in their
    place, which `zeroed` has by step. The `decoys` are a control: heads without a role that look at a pointer's place
    as much. A pointed head gives a column's two digits equal weights, unless it `keeps_shares` of its own.
    """

    pointers: dict[str, str]
    carries: dict[str, tuple[list[float], list[float]]] = field(default_factory=dict, repr=False)
    copying: list[str] = field(default_factory=list)
    zeroed: dict[str, list[str]] = field(default_factory=dict)
    decoys: dict[str, str] = field(default_factory=dict)
    keeps_shares: bool = False

    def __post_init__(self) -> None:
        if unknown := {*self.pointers.values(), *self.decoys.values()} - {*_POINTED_AT}:
            raise ValueError(f"a head cannot be pointed at {min(unknown)!r}")
        if not self.zeroed.keys() <= {*STEPS}:
            raise ValueError(f"heads are zeroed only at the steps {', '.join(STEPS)}")
        if not all(isfinite(number) for means in self.carries.values() for mean in means for number in mean):
            raise ValueError("the carry's means must be finite")

    @property
    def heads(self) -> list[Head]:
        """Return the heads that the top rung edits."""
        return sorted(map(Head.parse, set(self.pointers).union(self.carries, *self.zeroed.values())))

    @property
    def conditions(self) -> dict[str, list[Edit]]:
        """Return the edits of every set of remedies, of the top rung if there is one, and of two controls."""
        controls = [(pointer, "carry", "uncopy") for pointer in ("wrong pointer", "decoys")]
        top = [("pointer", "carry", "top")] if self.zeroed else []
        return {_named(remedies): self.edits(*remedies) for remedies in (*_REMEDIES, *top, *controls)}

    def edits(self, *remedies: str) -> list[Edit]:
        """Return the edits of some of `pointer`, `carry`, `uncopy`, `top`, `wrong pointer` and `decoys`."""
        return [edit for remedy in remedies for edit in self._remedies[remedy]]

    @cached_property
    def _remedies(self) -> dict[str, list[Edit]]:
        means = ((head, *each) for head, own in self.carries.items() for each in zip(own, _CARRIES, strict=True))
        return {
            "pointer": self._pointing(self.pointers),
            "carry": [Edit.replace(head, mean, at=place) for head, mean, place in means],
            "uncopy": [Edit.zero(head, at=FIRST) for head in self.copying],
            "top": [Edit.zero(head, at=step) for step, heads in self.zeroed.items() for head in heads],
            "wrong pointer": self._pointing(self.pointers, "wrong "),
            "decoys": self._pointing(self.decoys),
        }

    def _pointing(self, places: Mapping[str, str], label: str = "") -> list[Edit]:
        how: dict[str, Any] = {"scale": _OVERWHELMING, "renormalise": True} if self.keeps_shares else {"only": True}
        return [Edit.attention(head, label + place, **how) for head, place in places.items()]


def cause_of(mending: Collection[str]) -> str:
    """Name the faults whose remedies are the fewest that make a digit right, given the conditions that do.

    It is empty for a digit that is right untouched. Equally small sets are joined by "or".
    """
    if not (enough := [remedies for remedies in _REMEDIES if _named(remedies) in mending]):
        return "unexplained"
    least = [remedies for remedies in enough if len(remedies) == len(enough[0])]
    return " or ".join(" and ".join(_FAULTS[remedy] for remedy in remedies) for remedies in least)


def _named(remedies: Sequence[str]) -> str:
    return " + ".join(remedies) or "nothing"
