"""The sums that a tuning measures its models on. No torch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil

from carrylens.addition.arithmetic.problem import Problem
from carrylens.addition.arithmetic.sampling import Split
from carrylens.addition.carry_heads import TARGET_DEPTH, TrainedHeads
from carrylens.addition.source import Sums
from carrylens.errors import NoEvidence
from carrylens.study.manifest import TUNING
from carrylens.tasks.task import Task


@dataclass(frozen=True, kw_only=True)
class TrainedSums(Sums):
    """The sums that every model of a tuning is given. While an earlier one is measured, `tuned` has the last's heads.

    Its seed is not the training's, so that runs of several seeds meet the same problems.
    """

    ALWAYS = ("trained_depth", "width", "problems", "pairs", "seed")

    kind_name: str = TUNING
    width: int
    passages: Sequence[str] = ()
    tuned: TrainedHeads | None = None

    @property
    def deep(self) -> range:
        """Return where the circuit is looked for: the trained depths beyond 2, or depth 3 if there are none."""
        return range(TARGET_DEPTH, min(max(TARGET_DEPTH, self.sizes["trained_depth"]) + 1, self.width))

    def deep_pairs(self) -> Task:
        """Return test pairs of those depths."""
        return self.draw("test", 2 * self._at_each_depth, self.deep)

    def twinned(self, split: Split) -> tuple[list[Problem], list[Problem]]:
        """Return deep problems, and for each one of the same kind and another depth."""
        count = self._at_each_depth * (2 if split == "test" else 1)
        by_depth = {depth: self.problems(depth, count, split) for depth in range(1, self.deep[-1] + 1)}
        couples = []
        for depth in self.deep:
            others = [other for other in by_depth if other != depth]
            couples += [(own, by_depth[others[i // 2 % len(others)]][i]) for i, own in enumerate(by_depth[depth])]
        return [own for own, _ in couples], [twin for _, twin in couples]

    @property
    def _at_each_depth(self) -> int:
        if not self.deep:
            raise NoEvidence(f"These sums are too narrow for a chain of depth {TARGET_DEPTH}.")
        return ceil(self.sizes["pairs"] / len(self.deep))
