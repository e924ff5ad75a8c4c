"""What a study would do, how much memory it would need, and how long it would take."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import pandas as pd
import torch

from carrylens.engine.cache import Cache
from carrylens.engine.core import Engine, Tokens
from carrylens.engine.devices import GIB
from carrylens.study.experiment import USUAL_HEADS, Unit

_LEAST_SECONDS = 2.0
_LENGTH = 16
_FIRST_COUNT = 16
_MOST_COUNT = 4096
# Python and its libraries, and what the allocator holds beyond the batch itself.
_OVERHEAD_GIB = 1.0


@dataclass(frozen=True, eq=False)
class Forecast:
    """What a study has left to do, and what that will take.

    `units` has a row for each unit of work that is not done yet: its `table`, `key`, `label` and `seconds`.
    """

    units: pd.DataFrame
    memory_gib: float
    tokens_per_second: float

    @property
    def seconds(self) -> float:
        return float(self.units["seconds"].sum())


def forecast(engine: Engine, units: Sequence[Unit], expected: Sequence[float] | None = None) -> Forecast:
    """A run that has begun has `expected` seconds for each unit, from its own pace."""
    rate = measured_rate(engine)
    heads = engine.layers * engine.heads
    expected = expected or [unit.cost * (heads / USUAL_HEADS if unit.every_head else 1) / rate for unit in units]
    rows = [(unit.table, unit.key, str(unit), seconds) for unit, seconds in zip(units, expected, strict=True)]
    return Forecast(pd.DataFrame(rows, columns=["table", "key", "label", "seconds"]), memory_needed(engine), rate)


def memory_needed(engine: Engine) -> float:
    """Return the memory in GiB, for the model's weights, a full batch and the recordings."""
    weights = engine.model.get_memory_footprint()
    return (weights + engine.budget.size + engine.budget.room) / GIB + _OVERHEAD_GIB


def measured_rate(engine: Engine) -> float:
    """Measure tokens a second, on ever more texts until a clock can be trusted with them."""

    def read(texts: list[Tokens]) -> list[int]:
        return engine.forward(torch.tensor(texts), Cache()).logits[:, 0].argmax(1).tolist()

    text = tuple(at % engine.anatomy.vocabulary for at in range(_LENGTH))
    count = _FIRST_COUNT
    while True:
        started = time.monotonic()
        engine.budget.within(partial(engine.in_batches, [text] * count, read, len, len))
        if (seconds := time.monotonic() - started) > _LEAST_SECONDS or count == _MOST_COUNT:
            return count * _LENGTH / seconds
        count *= 4
