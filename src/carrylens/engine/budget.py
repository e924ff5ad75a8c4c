"""How much memory a batch may take, and going on with smaller batches when that proves too much."""

import warnings
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass, field
from sys import maxsize
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from carrylens.engine.devices import GIB, free_bytes, release_memory
from carrylens.errors import CarrylensError, CarrylensWarning

Outcome = TypeVar("Outcome")
Purpose = Literal["record", "resume", "decode", "gradient"]
# On a CPU, a pass over more tokens than these gains no speed, and its activations leave the cache.
_CPU_TOKENS: dict[Purpose, int] = {"record": 640, "resume": 640, "gradient": 128}
# Each row has logits of its own. A decoding step has a token or two for each, however long the rows are.
_CPU_ROWS = 128
# Only CUDA's allocator has an exception of its own.
_SIGNS = ("out of memory", "can't allocate memory", "not enough memory")


@dataclass
class Recordings:
    """The recent recordings that an engine keeps, within a limit on their size.

    Those of a run `are_shared` between its units. Any others last for one call.
    """

    are_shared: bool = False
    _kept: dict[Hashable, tuple[Any, int]] = field(default_factory=dict)

    def get(self, key: Hashable) -> Any:
        if key not in self._kept:
            return None
        self._kept[key] = self._kept.pop(key)
        return self._kept[key][0]

    def put(self, key: Hashable, recording: Any, tensors: Iterable[Tensor], room: int) -> None:
        """`room` is in bytes. What was used longest ago makes way."""
        # Keys and values are views of the cache's own tensors.
        size = sum({id(each._base if each._is_view() else each): each.nbytes for each in tensors}.values())
        self._kept.pop(key, None)
        if size > room:
            return
        self._kept[key] = recording, size
        while sum(size for _, size in self._kept.values()) > room:
            del self._kept[next(iter(self._kept))]

    def clear(self) -> None:
        self._kept.clear()


@dataclass
class Budget:
    """The memory that batches may take.

    `size` is in bytes. The engine notes the rows of each pass in `last_rows`.
    """

    size: int
    on_cpu: bool = False
    most_rows: int = maxsize
    last_rows: int = 1
    recordings: Recordings = field(default_factory=Recordings)

    @classmethod
    def of(cls, gib: float | None, devices: Collection[torch.device]) -> "Budget":
        """A batch passes through each of the model's devices, so the fullest decides."""
        on_cpu = all(device.type == "cpu" for device in devices)
        usual = min(min(map(free_bytes, devices)) // 2, GIB if on_cpu else maxsize)
        return cls(usual if gib is None else int(gib * GIB), on_cpu)

    @property
    def room(self) -> int:
        """Return the bytes that recordings may take beside a batch."""
        return self.size // (2 if self.recordings.are_shared else 16)

    def rows(self, row_size: int, tokens: int, purpose: Purpose) -> int:
        enough = min(_CPU_ROWS, _CPU_TOKENS.get(purpose, maxsize) // tokens)
        return max(1, min(self.most_rows, self.size // row_size, enough if self.on_cpu else maxsize))

    def within(self, work: Callable[[], Outcome]) -> Outcome:
        """Do `work`, and do it again with half of the rows for as long as it runs out of memory."""
        try:
            while True:
                try:
                    return work()
                except (MemoryError, RuntimeError) as error:
                    if not is_out_of_memory(error):
                        raise
                    if self.most_rows == 1 or self.last_rows == 1:
                        raise CarrylensError(
                            "The memory does not hold even the smallest batch. Free some, or use --dtype bfloat16, "
                            "shorter problems or fewer shots."
                        ) from error
                # Outside the handler, whose traceback would keep the failed batch alive.
                self.recordings.clear()
                release_memory()
                self.most_rows = min(self.most_rows, self.last_rows) // 2
                self.size = self.size // 2
                warnings.warn("The memory ran out, so the batches are halved.", CarrylensWarning, stacklevel=2)
        finally:
            # The next piece of work may have shorter rows, of which more fit.
            self.most_rows = maxsize


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(sign in str(error) for sign in _SIGNS)
