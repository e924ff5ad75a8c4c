"""The presets of a study, and the changes that a user can make to one. No torch, and quick to import."""

from dataclasses import dataclass
from typing import Literal, TypeVar, get_args

from carrylens.errors import CarrylensError, check_size
from carrylens.methods.patching.pairs import Method

Preset = Literal["quick", "standard", "paper"]

Part = Literal[
    "circuit", "copying", "sites", "last-token", "states", "probes", "repairs",
    "chains", "fits", "controls", "head-counts", "subtraction", "confounds", "robustness",
]  # fmt: skip

PRESETS: tuple[Preset, ...] = get_args(Preset)

PARTS: tuple[Part, ...] = get_args(Part)

Size = TypeVar("Size")


@dataclass(frozen=True, kw_only=True)
class Scope:
    """Changes to a preset.

    Parameters
    ----------
    depths
        The depths to score, trace and ablate, from 1 to 15. Depth 1 is always among them, and some claims need a 4.
    pairs
        Pairs for finding heads at each depth; as many fresh ones confirm them.
    problems
        CC problems, and as many OC problems, at each depth.
    lengths
        The numbers of digits at which whole answers are scored.
    sums
        Sums of each length.
    method
        screen patches the leading heads of a gradient estimate; exact patches every head.
    strength
        The weight that re-weighting adds (the paper's lambda).
    renormalise
        Make a row of attention sum to 1 again after ablation or re-weighting. The paper does not.
    add
        Parts to run that the preset leaves out.
    skip
        Parts of the preset to leave out.
    force
        Go on even if the model cannot add.
    seed
        Seeds every sample.
    """

    depths: tuple[int, ...] | None = None
    pairs: int | None = None
    problems: int | None = None
    lengths: tuple[int, ...] | None = None
    sums: int | None = None
    method: Method | None = None
    strength: float = 0.6
    renormalise: bool = False
    add: tuple[Part, ...] = ()
    skip: tuple[Part | Literal["algorithm"], ...] = ()
    force: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("pairs", "problems", "sums"):
            check_size(name, getattr(self, name), least=2)
        if unknown := set[str](self.add).union(set(self.skip) - {"algorithm"}) - set(PARTS):
            raise CarrylensError(f"There is no part {min(unknown)!r}. Choose from {', '.join(PARTS)}.")
        if self.method not in (None, *get_args(Method)):
            raise CarrylensError(f"Unknown method {self.method!r}. Choose screen or exact.")


def check_preset(preset: str) -> None:
    if preset not in PRESETS:
        raise CarrylensError(f"Unknown preset {preset!r}. Choose one of {', '.join(PRESETS)}.")
