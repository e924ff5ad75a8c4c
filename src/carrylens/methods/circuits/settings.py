"""What is asked of a search for a circuit. No torch."""

from dataclasses import dataclass
from typing import Literal, get_args

from carrylens.errors import CarrylensError, check_size
from carrylens.methods.circuits.graph import GraphFile

Level = Literal["edges", "nodes"]
Ablation = Literal["base", "mean"]
Scoring = Literal["integrated", "gradient"]
# What a table of circuits says of its controls. One without it has random edges that mostly lead nowhere.
SAME_SHAPE = "other heads"
# The sizes of the MIB benchmark, as shares of all parts.
MIB_SHARES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)


@dataclass(frozen=True, kw_only=True)
class CircuitSearch:
    """The settings of a search for a circuit.

    `named` parts are the circuit, in place of one that is found. The curve has a point for each of `shares`. The curve
    follows the scores of a graph `file`, if it has any. The search for a size stops at the `largest_share` of all
    parts.
    """

    level: Level = "edges"
    method: Scoring = "integrated"
    ablation: Ablation = "base"
    size: int | None = None
    keep: float = 0.8
    largest_share: float = 1.0
    steps: int = 80
    candidates: int = 20
    named: tuple[tuple[str, str] | str, ...] = ()
    file: GraphFile | None = None
    shares: tuple[float, ...] = MIB_SHARES

    def __post_init__(self) -> None:
        for value, kind in ((self.level, Level), (self.method, Scoring), (self.ablation, Ablation)):
            if value not in (choices := get_args(kind)):
                raise CarrylensError(f"{value!r} is not a choice here. Choose {' or '.join(choices)}.")
        if not 0 < self.keep <= 1:
            raise CarrylensError(f"A circuit cannot keep {self.keep} of the change. Give a share above 0, up to 1.")
        check_size("size", self.size)
        check_size("steps", self.steps, least=0)
        check_size("candidates", self.candidates)
