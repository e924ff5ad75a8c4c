"""A unit of work, and what it is given when it runs."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import ceil
from pathlib import Path
from typing import TypeVar

import pandas as pd

from carrylens.arithmetic.problem import Op, Problem
from carrylens.engine.core import Engine
from carrylens.engine.prompts import even_chunks
from carrylens.progress import Advance
from carrylens.repair.calibration import Calibrator
from carrylens.repair.plan import Plan
from carrylens.repair.settings import Calibration
from carrylens.study.evidence import found_heads, traced_depths
from carrylens.study.folder import Record

Item = TypeVar("Item")
# Units are listed before the model is known, so the cost of one that patches `every_head` is for so many.
USUAL_HEADS = 500
# What a unit reads to know the heads that were found.
MAPS = ("effects",)


@dataclass
class Bench:
    """The engine, and in `record` the tables that the unit at work reads. Fits keep their steps in `checkpoints`."""

    engine: Engine
    checkpoints: Path | None = None
    calibration: Calibration = field(default_factory=Calibration)
    given: Mapping[str, Plan] = field(default_factory=dict)
    record: Record = field(default_factory=lambda: Record({}, {}))
    _calibrators: dict[tuple[Op, float], Calibrator] = field(default_factory=dict)

    def do(self, unit: "Unit", record: Record, advance: Advance) -> tuple[pd.DataFrame, float]:
        """The unit's rows, and the seconds that they took."""
        self.record, started = record, time.monotonic()
        rows = self.engine.budget.within(partial(unit.run, self, advance))
        return rows.reset_index(drop=True), time.monotonic() - started

    def calibrator(self, op: Op = "+", share: float = 1.0) -> Calibrator:
        """It starts from the heads that the study has found, and takes a `share` of the usual problems and steps."""
        if (op, share) not in self._calibrators:
            heads = {depth: found_heads(self.record, depth, op) for depth in traced_depths(self.record, op)}
            sizes = {name: ceil(share * getattr(self.calibration, name)) for name in ("problems", "steps")}
            settings = replace(
                self.calibration, op=op, depths=tuple(heads), problems=sizes["problems"], steps=sizes["steps"]
            )
            # A calibrator holds its recordings, so only the latest is kept.
            self._calibrators = {(op, share): Calibrator(self.engine, settings, self.checkpoints, heads)}
        return self._calibrators[op, share]


@dataclass(frozen=True)
class Unit:
    """Rows for one table, stored as one file.

    `cost` is roughly in tokens through the whole model. A unit with a `needs` is passed over if the model cannot carry
    in that operation. `longest` is its widest problem, which is checked against the context before any weights load.
    It `reads` those tables of the units listed before it, or by default all, and need not wait for any other.
    """

    table: str
    key: str
    label: str
    cost: float
    run: Callable[[Bench, Advance], pd.DataFrame]
    needs: Op | None = "+"
    longest: Problem | None = None
    every_head: bool = False
    reads: tuple[str, ...] | None = None


def tokens_in(problem: Problem) -> int:
    """The usual length of a prompt after its shared prefix."""
    return 2 * problem.width + 4


def name_of(op: Op) -> str:
    return "add" if op == "+" else "subtract"


def numbered_chunks(items: Sequence[Item], most: int) -> Iterator[tuple[int, list[Item]]]:
    for number, indices in enumerate(even_chunks(range(len(items)), most)):
        yield number, [items[index] for index in indices]
