"""What a study does, and with how many problems. No torch."""

from dataclasses import dataclass, replace
from typing import Literal, get_args

from carrylens.arithmetic.problem import MAX_DIGITS
from carrylens.arithmetic.sampling import MAX_DEPTH, check_depth
from carrylens.engine.settings import Method
from carrylens.errors import CarrylensError
from carrylens.repair.settings import check_strength

Preset = Literal["quick", "standard", "paper"]
Part = Literal["sites", "last-token", "states", "repairs", "fits", "controls", "subtraction", "confounds"]

PARTS: dict[Part, str] = {
    "sites": "patches of queries, keys, head outputs and blocks, and the MLPs' path through the top heads",
    "last-token": "patches at the last token, of the residual stream and of whole KV groups",
    "states": "probes and t-SNE maps of the last token",
    "repairs": "accuracy by length, the kinds of mistake, and the paper and redirect repairs",
    "fits": "fitting the guided and blind repairs",
    "controls": "the repairs' controls",
    "subtraction": "subtraction",
    "confounds": "depth against width, the control patch, attention with and without a carry, and the 18 prompts",
}


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """Counts of CC or OC problems are for each kind and each depth. `lengths` maps digits to a number of sums.

    The fits that the controls compare each get `control_share` of a calibration's problems and steps.
    """

    behaviour_depths: tuple[int, ...]
    behaviour: int
    depths: tuple[int, ...]
    pairs: int
    method: Method
    candidates: int
    site_pairs: int
    staircase: int
    ablation_depths: tuple[int, ...]
    ablation: int
    states: int
    lengths: dict[int, int]
    side_problems: int
    control_share: float
    parts: tuple[Part, ...]


_EVERY_DEPTH = tuple(range(1, MAX_DEPTH + 1))
PRESETS: dict[Preset, Sizes] = {
    "quick": Sizes(
        behaviour_depths=(1, 2, 3, 4, 6, 10, 15),
        behaviour=16,
        depths=(1, 2, 4),
        pairs=24,
        method="screen",
        candidates=8,
        site_pairs=12,
        staircase=24,
        ablation_depths=(1, 4),
        ablation=40,
        states=96,
        lengths={3: 48, 5: 48, 10: 32},
        side_problems=24,
        control_share=0.15,
        parts=("sites", "states", "repairs"),
    ),
    "standard": Sizes(
        behaviour_depths=_EVERY_DEPTH,
        behaviour=24,
        depths=(1, 2, 3, 4),
        pairs=64,
        method="screen",
        candidates=12,
        site_pairs=24,
        staircase=64,
        ablation_depths=(1, 2, 4),
        ablation=100,
        states=360,
        lengths={3: 200, 5: 200, 10: 200, 20: 200, 30: 100, 60: 100},
        side_problems=100,
        control_share=0.15,
        parts=tuple(PARTS),
    ),
    "paper": Sizes(
        behaviour_depths=_EVERY_DEPTH,
        behaviour=100,
        depths=(1, 2, 3, 4, 6, 10),
        pairs=100,
        method="exact",
        candidates=12,
        site_pairs=100,
        staircase=200,
        ablation_depths=(1, 4, 6, 10),
        ablation=350,
        states=960,
        lengths=dict.fromkeys((*range(3, 21), 30, 40, 50, 60), 9000),
        side_problems=1000,
        control_share=1.0,
        parts=tuple(PARTS),
    ),
}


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
    skip: tuple[Part, ...] = ()
    force: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        for depth in self.depths or ():
            check_depth(depth)
        for name in ("pairs", "problems", "sums"):
            if getattr(self, name) is not None and getattr(self, name) < 2:
                raise CarrylensError(f"{name} is {getattr(self, name)}, too few for an interval. Make it at least 2.")
        if not all(2 <= length <= MAX_DIGITS for length in self.lengths or ()):
            raise CarrylensError(f"The lengths {self.lengths} are out of range. Choose 2 to {MAX_DIGITS} digits.")
        if unknown := set(self.add).union(self.skip) - set(PARTS):
            raise CarrylensError(f"There is no part {min(unknown)!r}. Choose from {', '.join(PARTS)}.")
        if self.method not in (None, *get_args(Method)):
            raise CarrylensError(f"Unknown method {self.method!r}. Choose screen or exact.")
        check_strength(self.strength)

    def sizes(self, preset: Preset) -> Sizes:
        if preset not in PRESETS:
            raise CarrylensError(f"Unknown preset {preset!r}. Choose one of {', '.join(PRESETS)}.")
        sizes = PRESETS[preset]
        if self.depths:
            depths = tuple(sorted({1, *self.depths}))
            sizes = replace(sizes, behaviour_depths=depths, depths=depths, ablation_depths=depths)
        if self.pairs:
            sizes = replace(sizes, pairs=self.pairs, site_pairs=min(self.pairs, sizes.site_pairs))
        if self.problems:
            sizes = replace(sizes, behaviour=self.problems, ablation=self.problems, side_problems=self.problems)
        usual = max(sizes.lengths.values())
        lengths = {n: self.sums or sizes.lengths.get(n, usual) for n in sorted(self.lengths or sizes.lengths)}
        skipped = {*self.skip, *(("fits", "controls") if "repairs" in self.skip else ())}
        parts = tuple(part for part in PARTS if part in (*sizes.parts, *self.add) and part not in skipped)
        return replace(sizes, lengths=lengths, parts=parts, method=self.method or sizes.method)
