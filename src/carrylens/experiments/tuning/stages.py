"""What a tuning's experiments share: the problems that each stage is given, and each stage's rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from typing import Any

import pandas as pd

from carrylens.arithmetic.problem import Op, Pair, Problem
from carrylens.arithmetic.sampling import (
    Split,
    both_kinds,
    carry_pairs,
)
from carrylens.evidence.claims import NoEvidence, some
from carrylens.evidence.record import Record
from carrylens.experiments.behaviour import (
    can_carry,
)
from carrylens.experiments.settings import Size
from carrylens.report.drawing import (
    BLUE,
    GREY,
)

# Target heads are looked for at this depth and beyond, as in the paper.
TARGET_DEPTH = 3
# The preset of a model that is trained from random weights.
GROW = "grow"
STAGE_COLOURS = {"untuned": GREY, "tuned": BLUE}


@dataclass(frozen=True)
class TuningSettings:
    """The problems that every model of a tuning is given. All CC and OC problems are `width` columns wide.

    While an earlier model is measured, `tuned` holds the tables of the tuned one.
    """

    preset: str
    trained_depth: int
    width: int
    problems: int
    pairs: int
    passages: Sequence[str]
    tuned: Record | None = None
    # Not the training's seed, so that runs of several seeds meet the same problems.
    seed: int = 0
    op: Op = "+"
    parts: tuple[str, ...] = ()
    group: int = 1

    def by_preset(self, quick: Size, standard: Size, paper: Size) -> Size:
        """All but the paper preset take a study's quick sizes."""
        return paper if self.preset == "paper" else quick

    def unit_key(self, *details: object) -> str:
        return "-".join(("add", *map(str, details)))

    def sizes(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("trained_depth", "width", "problems", "pairs", "seed")}

    @property
    def depths(self) -> range:
        return range(1, self.width)

    @property
    def deep(self) -> range:
        """Where the circuit is looked for: the trained depths beyond 2, or depth 3 if there are none."""
        return range(TARGET_DEPTH, min(max(TARGET_DEPTH, self.trained_depth) + 1, self.width))

    def chains(self, depth: int, count: int, split: Split) -> list[Problem]:
        return both_kinds(depth, count, split, self.seed, self.width, group=self.group)

    def deep_pairs(self) -> list[Pair]:
        each = 2 * ceil(self.pairs / len(self.deep))
        return [
            pair
            for depth in self.deep
            for pair in carry_pairs(depth, each, "test", self.seed, self.width, group=self.group)
        ]

    def twinned(self, split: Split) -> tuple[list[Problem], list[Problem]]:
        """Deep problems, and for each one of the same kind and another depth."""
        each = ceil(self.pairs / len(self.deep)) * (2 if split == "test" else 1)
        by_depth = {depth: self.chains(depth, each, split) for depth in range(1, self.deep[-1] + 1)}
        couples = []
        for depth in self.deep:
            others = [other for other in by_depth if other != depth]
            couples += [(own, by_depth[others[i // 2 % len(others)]][i]) for i, own in enumerate(by_depth[depth])]
        return [own for own, _ in couples], [twin for _, twin in couples]


def trained_depth(record: Record) -> int:
    return record.manifest["training"]["max_depth"]


def before(record: Record) -> Record:
    return record.of(step=0)


def after(record: Record) -> Record:
    return record.of(step=record.manifest["steps"])


def both_stages(record: Record, table: str) -> pd.DataFrame:
    stages = {"untuned": before(record), "tuned": after(record)}
    return pd.concat(stage.rows(table).assign(model=name) for name, stage in stages.items())


def tuned_and_able(record: Record) -> Record:
    some(record.rows("behaviour"), "analysis")
    if not can_carry(after(record)):
        raise NoEvidence("The tuned model does not carry reliably even at depth 1.")
    return after(record)


def untrained_rows(rows: pd.DataFrame, record: Record) -> pd.DataFrame:
    return some(rows[rows["depth"] > trained_depth(record)], "depth beyond the trained ones")
