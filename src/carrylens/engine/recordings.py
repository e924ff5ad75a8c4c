"""Unedited passes that are kept, so that work which asks for the same batch again does not run it again.

A recording serves only the very batch that made it. So a result never depends on what was measured before it, and a
run that was stopped, or spread over workers, gives the same tables.
"""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass
class Recordings:
    """Those of a run `are_shared` between its units. Any others last for one call."""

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
