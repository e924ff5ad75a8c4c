"""Keys and values of earlier tokens, shared between rows without copies.

The library's caches drop old keys in sliding layers and copy a prefix for each row, so the engine keeps its own.
"""

from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor

KeysAndValues = Annotated[Tensor, "rows kv_heads tokens size"]


@dataclass(frozen=True)
class Segment:
    """A run of consecutive tokens. Each of its rows serves an equal block of a pass's rows."""

    rows: int
    length: int
    layers: dict[int, tuple[KeysAndValues, KeysAndValues]]

    def first(self, count: int) -> "Segment":
        return Segment(self.rows, count, {i: (k[:, :, :count], v[:, :, :count]) for i, (k, v) in self.layers.items()})

    def select(self, rows: list[int]) -> "Segment":
        return Segment(len(rows), self.length, {i: (k[rows], v[rows]) for i, (k, v) in self.layers.items()})


@dataclass(frozen=True)
class Cache:
    """Segments in the order of the text: typically a prefix with one row, the problems, then the answers."""

    segments: tuple[Segment, ...] = ()

    @property
    def length(self) -> int:
        return sum(segment.length for segment in self.segments)

    def before(self, position: int) -> "Cache":
        """The tokens before `position`, as views."""
        kept = []
        for segment in self.segments:
            if position >= segment.length:
                kept.append(segment)
            elif position > 0:
                kept.append(segment.first(position))
            position -= segment.length
        return Cache(tuple(kept))

    def select(self, rows: list[int]) -> "Cache":
        """Some rows of a cache whose segments each have one row, or one for each problem."""
        return Cache(tuple(segment if segment.rows == 1 else segment.select(rows) for segment in self.segments))

    def from_layer(self, first: int) -> "Cache":
        """Without the layers below `first`, which a pass that resumes there never reads."""
        return Cache(
            tuple(
                Segment(segment.rows, segment.length, {i: kv for i, kv in segment.layers.items() if i >= first})
                for segment in self.segments
            )
        )

    def join_last_two(self) -> "Cache":
        """Keeps the number of segments, and so of matrix products, from growing with each decoded token."""
        *earlier, left, right = self.segments
        layers = {
            layer: (torch.cat([left.layers[layer][0], keys], 2), torch.cat([left.layers[layer][1], values], 2))
            for layer, (keys, values) in right.layers.items()
        }
        return Cache((*earlier, Segment(right.rows, left.length + right.length, layers)))
