"""A unit of work, and what it is given when it runs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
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


@dataclass
class Bench:
    """The engine, and the tables of the units that came before."""

    engine: Engine
    folder: Path
    calibration: Calibration = field(default_factory=Calibration)
    given: Mapping[str, Plan] = field(default_factory=dict)
    parts: dict[str, list[pd.DataFrame]] = field(default_factory=dict)
    _joined: dict[str, pd.DataFrame] = field(default_factory=dict)
    _calibrators: dict[tuple[Op, float], Calibrator] = field(default_factory=dict)

    def add(self, table: str, rows: pd.DataFrame) -> None:
        self.parts.setdefault(table, []).append(rows)
        self._joined.pop(table, None)

    @property
    def record(self) -> Record:
        for table in self.parts.keys() - self._joined.keys():
            self._joined[table] = pd.concat(self.parts[table], ignore_index=True)
        return Record({}, {table: self._joined[table] for table in self.parts})

    def calibrator(self, op: Op = "+", share: float = 1.0) -> Calibrator:
        """It starts from the heads that the study has found, and takes a `share` of the usual problems and steps."""
        if (op, share) not in self._calibrators:
            heads = {depth: found_heads(self.record, depth, op) for depth in traced_depths(self.record, op)}
            sizes = {name: ceil(share * getattr(self.calibration, name)) for name in ("problems", "steps")}
            settings = replace(
                self.calibration, op=op, depths=tuple(heads), problems=sizes["problems"], steps=sizes["steps"]
            )
            # A calibrator holds its recordings, so only the latest is kept.
            self._calibrators = {(op, share): Calibrator(self.engine, settings, self.folder / "units" / "fits", heads)}
        return self._calibrators[op, share]


@dataclass(frozen=True)
class Unit:
    """Rows for one table, stored as one file.

    `cost` is roughly in tokens through the whole model. A unit with a `needs` is passed over if the model cannot carry
    in that operation. `longest` is its widest problem, which is checked against the context before any weights load.
    """

    table: str
    key: str
    label: str
    cost: float
    run: Callable[[Bench, Advance], pd.DataFrame]
    needs: Op | None = "+"
    longest: Problem | None = None
    every_head: bool = False


def tokens_in(problem: Problem) -> int:
    """The usual length of a prompt after its shared prefix."""
    return 2 * problem.width + 4


def name_of(op: Op) -> str:
    return "add" if op == "+" else "subtract"


def numbered_chunks(items: Sequence[Item], most: int) -> Iterator[tuple[int, list[Item]]]:
    for number, indices in enumerate(even_chunks(range(len(items)), most)):
        yield number, [items[index] for index in indices]
