"""Sums as the source of a run: its presets, its samples, and the paper's way of patching them. No torch."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import ceil
from typing import TYPE_CHECKING, Any, ClassVar, Self, cast

from pandas import DataFrame

from carrylens import addition
from carrylens.addition.arithmetic import sampling
from carrylens.addition.arithmetic.notation import MAX_DIGITS, Op
from carrylens.addition.arithmetic.problem import Pair, Problem
from carrylens.addition.arithmetic.prompts import tokens_in
from carrylens.addition.arithmetic.sampling import Split, check_depth, stable_hash
from carrylens.addition.arithmetic.tasks import grid_task
from carrylens.addition.opening import SumOpening
from carrylens.addition.repair.plan import Calibration, Plan, check_strength, stored_calibration
from carrylens.errors import CarrylensError, NoEvidence
from carrylens.methods.circuits.settings import CircuitSearch
from carrylens.methods.editing.edits import Names
from carrylens.methods.opening import Opening
from carrylens.prompting import PAPER_PREFIXES
from carrylens.sites import as_heads
from carrylens.storage import validated
from carrylens.study.folder import RunFolder
from carrylens.study.heads import Heads
from carrylens.study.manifest import CIRCUIT, STUDY, Request
from carrylens.study.source import PARTS, Scope, Source, check_preset
from carrylens.tasks.task import Task

if TYPE_CHECKING:
    from carrylens.addition.algorithm.roles import Roles
    from carrylens.addition.algorithm.steps import Steps
    from carrylens.addition.repair.calibration import Calibrator

# These fit repairs, which takes as long as all the rest of a standard study.
_FITTING = ("fits", "controls", "head-counts")
_PARTS_OF = {
    "quick": ("algorithm", "wrong-digits", "states", "repairs"),
    "standard": tuple(part for part in PARTS if part not in _FITTING),
    "paper": PARTS,
}
# A part, and those that cannot do without it.
_BUILT_ON = {"algorithm": ("wrong-digits",), "states": ("probes",), "repairs": ("chains", *_FITTING)}
_TOKENS_IN_A_UNIT = 6000
# A batch is never larger than its unit, so a large sample is cut into so many, which fill a GPU.
_MOST_UNITS = 8


@dataclass(frozen=True, kw_only=True)
class Sums(Source):
    """Sums, or differences, as a source. Its groups are depths, and its problems have `width` columns if that is set.

    Its pairs are for one `digit` of the answer, counted from 0. `plans` are the user's, by repair, and the
    `calibration` sets the fits that a study makes itself.
    """

    # A number of problems counts those of each kind, CC and OC, at one depth. `lengths` has sums by their digits.
    PRESETS: ClassVar = {
        "behaviour_depths": ("depths", (1, 2), (1, 2, 3, 4, 6, 8, 10, 15), range(1, 16)),
        "groups": ("depths", (1, 2), (1, 2, 3, 4), (1, 2, 3, 4, 6, 10)),
        "ablation_depths": ("depths", (1,), (1, 2, 4), (1, 4, 6, 10)),
        "pairs": ("pairs", 24, 100, 100),
        "site_pairs": ("", 12, 24, 100),
        "method": ("method", "screen", "screen", "exact"),
        "candidates": ("", 8, 12, 12),
        "mask_steps": ("", 16, 80, 200),
        "problems": ("problems", 16, 24, 100),
        "fixed_problems": ("problems", 32, 200, 200),
        "ablated": ("problems", 40, 200, 350),
        "side_problems": ("problems", 24, 50, 1000),
        "staircase_sums": ("", 24, 64, 200),
        "probed": ("", 96, 360, 960),
        "copying_sums": ("sums", 32, 48, 200),
        "role_sums": ("", 32, 96, 400),
        "detail_sums": ("", 0, 48, 400),
        "ladder_lengths": ("lengths", (5, 12), (5, 8, 12, 20), (5, 8, 12, 20, 40)),
        "ladder_sums": ("sums", 16, 48, 400),
        "top_rung_sums": ("", 0, 32, 64),
        "head_count_sums": ("sums", 100, 200, 1000),
        "control_lengths": ("", (5, 20, 60), (5, 20), (5, 20, 60)),
        "lengths": (
            "",
            {5: 40},
            {3: 200, 5: 400, 10: 100, 20: 100, 60: 40},
            dict.fromkeys((*range(3, 21), 30, 40, 50, 60), 9000),
        ),
    }
    SEARCH_KEY = "{study.operation}-{group}"
    PAIRS_IN_A_UNIT = 10
    PREFIXES: ClassVar = PAPER_PREFIXES

    kind_name: str = STUDY
    op: Op = "+"
    width: int | None = None
    digit: int = 0
    metric: str = "logit-difference"
    plans: Mapping[str, Plan] = field(default_factory=dict)
    calibration: Calibration | None = None
    search: CircuitSearch = field(default=CircuitSearch(largest_share=0.001, shares=(0.0001, 0.001, 0.01)))

    @classmethod
    def for_a_study(cls, preset: str, scope: Scope, calibration: Calibration | None, plans: Sequence[Plan]) -> Sums:
        check_preset(preset)
        for depth in scope.depths or ():
            check_depth(depth)
        if not all(2 <= length <= MAX_DIGITS for length in scope.lengths or ()):
            raise CarrylensError(f"The lengths {scope.lengths} are out of range. Choose 2 to {MAX_DIGITS} digits.")
        check_strength(scope.strength)
        parts = _parts(preset, scope)
        given = _by_repair(plans)
        if given and "repairs" not in parts:
            raise CarrylensError("Plans belong to the repairs part. Do not skip it, or leave them out.")
        if "guided" in given and not calibration:
            # A control must be the same fit as the plan that it is compared with.
            stored = validated(given["guided"].calibration, Calibration, "The plan", "Run carrylens calibrate again")
            calibration = replace(stored, depths=(1,), strength=scope.strength)
        return cls(preset=preset, scope=scope, parts=parts, calibration=calibration, plans=given)

    @property
    def operation(self) -> str:
        """Return the word with which the keys of its units start."""
        return "add" if self.op == "+" else "subtract"

    @property
    def fitting(self) -> Calibration:
        """Return the settings of the study's calibrations."""
        return self.calibration or Calibration(seed=self.seed, strength=self.scope.strength)

    def problems(self, depth: int, count: int, split: Split = "test", width: int | None = None) -> list[Problem]:
        """Sample `count` CC problems of one depth and as many OC problems, by turns."""
        return sampling.both_kinds(depth, count, split, self.seed, width or self.width, self.op, self.group)

    def uniform(self, digits: int, count: int, overflow: bool = True) -> list[Problem]:
        """Sample test problems of two uniform numbers. Their digits are rounded up to whole columns."""
        width = ceil(digits / self.group)
        return sampling.uniform_problems(width, count, "test", self.seed, self.op, self.group, overflow)

    def balanced(self, count: int, split: Split) -> list[Problem]:
        """Sample CC1 and OC1 sums in couples with one first digit, so that it says nothing of the carry."""
        return sampling.balanced_problems(count, split, self.seed, group=self.group)

    def single_carries(self, place: int | None, count: int) -> list[Problem]:
        """Sample test sums of two columns with one carry, which the digit at `place` generates, or with none."""
        return sampling.single_carries(place, count, "test", self.seed, self.group)

    def grid(self, digit: int = 0, column: int = 1, width: int = 2) -> Task:
        """Return a task on one `digit` of an answer, with every two digits in one `column`. Both count from 0."""
        return grid_task(self.model._prompter, digit, column, width)

    def grid_sums(self, width: int = 2, first: tuple[int, int] = (3, 2)) -> dict[tuple[int, int], Problem]:
        """Return a sum for every two digits in the second column."""
        return sampling.digit_grid(self.group, 1, width, first)

    def pairs(self, split: Any, count: int, depth: int = 1, **how: Any) -> list[Pair]:
        """Sample pairs that differ in one digit. `how` may ask for a `control`, or name the answer's `digit`."""
        how = {"digit": self.digit} | how
        return sampling.carry_pairs(depth, count, split, self.seed, self.width, self.op, group=self.group, **how)

    def draw(self, split: str, count: int, groups: Sequence[Any] = (), **how: Any) -> Task:
        """Return `count` such pairs of each of these depths, or else of the first, as a task."""
        pairs = [
            pair for depth in groups or self.sizes["groups"][:1] for pair in self.pairs(split, count, depth, **how)
        ]
        return replace(addition.as_task(self.model, pairs), metric=self.metric)

    def patch(self, task: Task, parts: Iterable[Names] = (), **how: Any) -> DataFrame:
        """Patch as the paper does: a head's value, `at` the changed digit, unless `how` says `last` or another site."""
        from carrylens.addition.sums.digits import carry_patches

        return carry_patches(self.model, task, parts, self.advance, **how)

    def answers(
        self, problems: Sequence[Problem], plans: Mapping[str, Plan | None], with_mistakes: bool = False
    ) -> DataFrame:
        """Decode each problem under each named plan, or under `None`. A wrong answer is cut short."""
        from carrylens.addition.repair.apply import answers

        if not plans:
            raise NoEvidence("That repair could not be calibrated on this model.")
        return answers(self.model, problems, plans, True, self.advance, with_mistakes)

    def steps(self, sums: Sequence[Problem], digits: int | None = None) -> Steps:
        """Return the steps at which the first so many `digits` of these sums' answers are written, or all."""
        from carrylens.addition.algorithm.steps import Steps

        return Steps.of(cast(Any, self.model._engine), sums, digits)

    def roles(self, count: int) -> Roles:
        """Return the sums in which a digit's roles are looked for, and their swaps."""
        from carrylens.addition.algorithm.roles import DIGITS, Roles

        digits = self.width * self.group if self.width else self.length_near(DIGITS)
        return Roles.of(self.model, count, self.seed, digits)

    def calibrator(self, heads: Heads) -> Calibrator:
        """Return the study's calibrator. It starts from the heads that the study has found."""
        from carrylens.addition.repair.calibration import Calibrator

        settings = replace(self.fitting, op=self.op, depths=tuple(heads.groups))
        # A calibrator holds its recordings, so only the latest is kept.
        if self.memo.get("calibration") != settings:
            ranked, reliable = (
                {own: as_heads(of(own)) for own in heads.groups} for of in (heads.ranked, heads.reliable)
            )
            chosen = ranked if self.force and not reliable[1] else reliable
            made = Calibrator(cast(Any, self.model._engine), settings, self._work.scratch, ranked, chosen)
            self.memo.update(calibration=settings, calibrator=made)
        return self.memo["calibrator"]

    def length_near(self, digits: int) -> int:
        """Return these digits, or the nearest of the lengths that the user has chosen."""
        return min(self.scope.lengths or (digits,), key=lambda chosen: abs(chosen - digits))

    def prompted(self, **changes: Any) -> Sums:
        """Return the source with these changes to how its sums are put to the model."""
        return replace(self, work=replace(self._work, model=self.model.with_prompting(**changes)))

    def reseeded(self, purpose: str) -> Sums:
        """Return the source with samples that are independent of this one's, and of any other purpose's."""
        return replace(self, scope=replace(self.scope, seed=stable_hash(f"{purpose} {self.seed}") % 2**32))

    def in_units(self, key: str, items: Sequence[Any], most: int = 0) -> Iterator[tuple[str, list[Any]]]:
        usual = most or max(1, _TOKENS_IN_A_UNIT // tokens_in(items[0]))
        if most or len(items) <= _MOST_UNITS * usual:
            return super().in_units(key, items, usual)
        # A folder of an earlier release has smaller units, which must not pass for these.
        return super().in_units(f"{key}-large", items, ceil(len(items) / _MOST_UNITS))

    def size_of(self, case: Sequence[Any]) -> tuple[float, Any]:
        for sample in case:
            if isinstance(sample, list) and isinstance(sample[0], Problem):
                return len(sample) * tokens_in(sample[0]), sample[0]
        return super().size_of(case)

    def opened(self, opening: Opening, quiet: bool) -> tuple[Self, Opening]:
        """Settle the prompt and the columns, and refuse pairs that do not exist or do not fit the context."""
        sums = SumOpening(
            opening.model, opening.tokenizer, opening.prompting, opening.loading, dictionaries=opening.dictionaries
        )
        sums = sums.with_plans(list(self.plans.values()))
        sums = replace(sums, prompting=sums.found[1].settled(paper=self.preset == "paper"))
        study = replace(self, group=sums.group)
        sums.prompter.check([pair.base for pair in study.first_pairs()])
        return study, sums

    def first_pairs(self) -> list[Pair]:
        """Return the first pair of each sample that the search will draw, which shows that those samples exist."""
        count = self.sizes["circuit_pairs" if self.kind_name == CIRCUIT else "pairs"]
        return [self.pairs(split, count, depth)[0] for depth in self.sizes["groups"] for split in ("find", "test")]

    def request(self) -> Request:
        return replace(super().request(), plans=list(self.plans), calibration=self.fitting)

    def continuing(self, folder: RunFolder) -> Self:
        study = super().continuing(folder)
        if folder.is_new or self.calibration or not folder.manifest.study:
            return study
        return replace(study, calibration=replace(stored_calibration(folder.manifest), strength=self.scope.strength))

    def _derived(self, sizes: dict[str, Any]) -> dict[str, Any]:
        scope = self.scope
        usual = sizes["lengths"]
        sizes |= {name: sorted({1, *sizes[name]}) for name in ("behaviour_depths", "groups", "ablation_depths")}
        return sizes | {
            "lengths": {n: scope.sums or usual.get(n, max(usual.values())) for n in sorted(scope.lengths or usual)},
            "control_lengths": sorted(set(map(self.length_near, sizes["control_lengths"]))),
            "ladder_lengths": sorted(sizes["ladder_lengths"]),
            "site_pairs": min(sizes["site_pairs"], sizes["pairs"]),
            # Depth at one width is compared with depth 4.
            "fixed_problems": sizes["fixed_problems"] if max(scope.depths or [4]) >= 4 else 0,
            "circuit_pairs": sizes["pairs"],
            "left_out": "base",
            "strength": scope.strength,
            "renormalise": scope.renormalise,
        }


def _parts(preset: str, scope: Scope) -> tuple[str, ...]:
    wanted = {*_PARTS_OF[preset], *scope.add}
    if "fits" in wanted:
        # The plain loop is the fair baseline of a fitted repair.
        wanted.add("chains")
    skipped = set[str](scope.skip)
    for part in skipped & _BUILT_ON.keys():
        if added := [each for each in scope.add if each in _BUILT_ON[part]]:
            raise CarrylensError(f"The part {added[0]} needs the {part} part. Do not skip that, or leave it out.")
        skipped.update(_BUILT_ON[part])
    return tuple(part for part in PARTS if part in wanted - skipped)


def _by_repair(plans: Sequence[Plan]) -> dict[str, Plan]:
    given: dict[str, Plan] = {plan.repair: plan for plan in plans}
    if len(given) < len(plans):
        raise CarrylensError("Two of the plans are for the same repair. Give at most one of each.")
    if found := given.keys() & {"uncopy", "ladder"}:
        raise CarrylensError(f"A study finds the heads of {min(found)} itself. Give that plan to solve instead.")
    if "blind" in given:
        given.setdefault("guided", given["blind"].without_questions())
    return given
