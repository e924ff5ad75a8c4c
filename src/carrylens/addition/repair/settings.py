"""The repairs, what each is told, and the settings of their calibration. No torch."""

from dataclasses import dataclass
from math import inf
from typing import Literal

from carrylens.addition.arithmetic.problem import Problem
from carrylens.addition.arithmetic.sampling import check_depth
from carrylens.addition.arithmetic.signs import Op
from carrylens.errors import CarrylensError, check_size
from carrylens.storage import as_json, validated
from carrylens.study.manifest import Manifest

Repair = Literal["paper", "redirect", "guided", "blind", "uncopy"]
REPAIRS: tuple[Repair, ...] = ("paper", "redirect", "guided", "blind", "uncopy")
Control = Literal["shuffled carries", "wrong columns", "no pointers"]
CONTROLS: tuple[Control, ...] = ("shuffled carries", "wrong columns", "no pointers")

TOLD = {
    "none": "nothing",
    "paper": "each true carry, its deciding column, and the answer's length",
    "redirect": "the deciding columns and the answer's length, but no carry",
    "guided": "the deciding columns and the answer's length, but no carry",
    "blind": "only where the operands' digits sit",
    "uncopy": "nothing",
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


def check_strength(strength: float) -> None:
    if not 0 <= strength <= 100:
        raise CarrylensError(f"A strength of {strength} is out of range. The paper's is 0.6.")


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """How a repair is found.

    Parameters
    ----------
    pairs
        Pairs for each search for heads, or for uncopy, sums.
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
        digits = {"paper": 2 * max(self.depths), "redirect": TUNING_WIDTH, "uncopy": COPIED}.get(
            repair, self.longest_fitted
        )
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
