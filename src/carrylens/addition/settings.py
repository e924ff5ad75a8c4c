"""What a user asks of a study, from which each experiment takes its sizes. No torch, and quick to import."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from carrylens.addition.arithmetic.sampling import check_depth, stable_hash
from carrylens.addition.arithmetic.signs import MAX_DIGITS, Op
from carrylens.addition.repair.plan import Plan
from carrylens.addition.repair.settings import Calibration, check_strength
from carrylens.errors import CarrylensError
from carrylens.methods.patching.pairs import Method
from carrylens.storage import validated
from carrylens.study.scope import PARTS, Preset, Scope, Size, check_preset

# These fit repairs, which takes as long as all the rest of a standard study.
_FITTING = ("fits", "controls", "head-counts")
_PARTS_OF = {
    "quick": ("states", "repairs"),
    "standard": tuple(part for part in PARTS if part not in _FITTING),
    "paper": PARTS,
}
# A part, and those that cannot do without it.
_BUILT_ON = {
    "states": ("probes",),
    "repairs": ("chains", "fits", "controls", "head-counts"),
}


@dataclass(frozen=True)
class StudySettings:
    """What a study of the carry was asked for, from which each experiment takes its sizes.

    `plans` are the user's, by repair. `op` is the operation that is being measured, in columns of `group` digits.
    `begun` has the sizes of each experiment in a folder that goes on.
    """

    preset: Preset
    scope: Scope
    parts: tuple[str, ...]
    calibration: Calibration
    plans: Mapping[str, Plan]
    op: Op = "+"
    group: int = 1
    begun: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    @classmethod
    def of(
        cls, preset: Preset, scope: Scope, calibration: Calibration | None = None, plans: Sequence[Plan] = ()
    ) -> "StudySettings":
        check_preset(preset)
        for depth in scope.depths or ():
            check_depth(depth)
        if not all(2 <= length <= MAX_DIGITS for length in scope.lengths or ()):
            raise CarrylensError(f"The lengths {scope.lengths} are out of range. Choose 2 to {MAX_DIGITS} digits.")
        check_strength(scope.strength)
        wanted = {*_PARTS_OF[preset], *scope.add}
        if "fits" in wanted:
            # The plain loop is the fair baseline of a fitted repair.
            wanted.add("chains")
        skipped = set[str](scope.skip)
        for part in skipped & _BUILT_ON.keys():
            if added := [each for each in scope.add if each in _BUILT_ON[part]]:
                raise CarrylensError(f"The part {added[0]} needs the {part} part. Do not skip that, or leave it out.")
            skipped.update(_BUILT_ON[part])
        parts = tuple(part for part in PARTS if part in wanted - skipped)
        given = _by_repair(plans)
        if given and "repairs" not in parts:
            raise CarrylensError("Plans belong to the repairs part. Do not skip it, or leave them out.")
        return cls(preset, scope, parts, calibration or _calibration(given, scope), given)

    @property
    def seed(self) -> int:
        return self.scope.seed

    @property
    def force(self) -> bool:
        return self.scope.force

    @property
    def traced_depths(self) -> list[int]:
        return self.depths((1, 2), (1, 2, 3, 4), (1, 2, 3, 4, 6, 10))

    @property
    def pairs(self) -> int:
        """Return the number of pairs for finding heads at one depth, and as many for confirming them."""
        return self.scope.pairs or self.by_preset(24, 100, 100)

    @property
    def method(self) -> Method:
        usual: Method = self.by_preset("screen", "screen", "exact")
        return self.scope.method or usual

    @property
    def problems(self) -> int:
        """Return the number of problems of each kind, for the behaviour at one depth."""
        return self.scope.problems or self.by_preset(16, 24, 100)

    @property
    def side_problems(self) -> int:
        """Return the number of problems for the repairs' deep chains and controls."""
        return self.scope.problems or self.by_preset(24, 50, 1000)

    @property
    def long_sums(self) -> int:
        """Return how many sums of each length test the copying heads."""
        return self.scope.sums or self.by_preset(32, 48, 200)

    def reseeded(self, purpose: str) -> "StudySettings":
        """Return these settings with samples that are independent of this study's, and of any other purpose's."""
        seed = stable_hash(f"{purpose} {self.seed}") % 2**32
        return replace(self, scope=replace(self.scope, seed=seed), calibration=replace(self.calibration, seed=seed))

    def by_preset(self, quick: Size, standard: Size, paper: Size) -> Size:
        return {"quick": quick, "standard": standard, "paper": paper}[self.preset]

    def depths(self, quick: Sequence[int], standard: Sequence[int], paper: Sequence[int]) -> list[int]:
        """Return the preset's depths, unless the user has chosen others."""
        return sorted({1, *(self.scope.depths or self.by_preset(quick, standard, paper))})

    def length_near(self, digits: int) -> int:
        """Return these digits, or the nearest of the lengths that the user has chosen."""
        return min(self.scope.lengths or (digits,), key=lambda chosen: abs(chosen - digits))

    def unit_key(self, *details: object) -> str:
        return "-".join(("add" if self.op == "+" else "subtract", *map(str, details)))

    def with_parts(self, more: Iterable[str]) -> "StudySettings":
        return replace(self, parts=tuple(part for part in PARTS if part in {*self.parts, *more}))


def _by_repair(plans: Sequence[Plan]) -> dict[str, Plan]:
    given: dict[str, Plan] = {plan.repair: plan for plan in plans}
    if len(given) < len(plans):
        raise CarrylensError("Two of the plans are for the same repair. Give at most one of each.")
    if "uncopy" in given:
        raise CarrylensError("A study finds the copying heads itself. Give the uncopy plan to solve instead.")
    if "blind" in given:
        given.setdefault("guided", given["blind"].without_questions())
    return given


def _calibration(given: Mapping[str, Plan], scope: Scope) -> Calibration:
    """A control must be the same fit as the plan that it is compared with."""
    if "guided" not in given:
        return Calibration(seed=scope.seed, strength=scope.strength)
    stored = validated(given["guided"].calibration, Calibration, "The plan", "Run carrylens calibrate again")
    return replace(stored, depths=(1,), strength=scope.strength)
