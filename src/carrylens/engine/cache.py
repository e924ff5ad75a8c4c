"""The keys and values of earlier tokens, which texts that start alike share as a tree."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

import torch
from torch import Tensor

from carrylens.engine.devices import indices_for
from carrylens.engine.edits import Edit, of_rows, with_tensors

KeysAndValues = Annotated[Tensor, "rows kv_heads tokens size"]
Tokens = tuple[int, ...]
# One more pass, which reads the weights again, costs about as much as so many tokens.
_PASS = 64


@dataclass(frozen=True)
class Segment:
    """A run of consecutive tokens. Each of its rows serves an equal block of a pass's rows."""

    tokens: Annotated[Tensor, "rows tokens"]
    layers: dict[int, tuple[KeysAndValues, KeysAndValues]]
    edits: tuple[Edit, ...] = ()

    @property
    def rows(self) -> int:
        return len(self.tokens)

    @property
    def length(self) -> int:
        return self.tokens.shape[1]

    @classmethod
    def stacked(cls, parts: Sequence["Segment"]) -> "Segment":
        """Return the rows of unedited segments, one after the other."""
        if len(parts) == 1:
            return parts[0]
        layers = {}
        for layer in parts[0].layers:
            keys, values = zip(*(part.layers[layer] for part in parts), strict=True)
            layers[layer] = torch.cat(keys), torch.cat(values)
        return cls(torch.cat([part.tokens for part in parts]), layers)

    def tensors(self) -> Iterator[Tensor]:
        return (part for both in self.layers.values() for part in both)

    def first(self, count: int) -> "Segment":
        layers = {i: (k[:, :, :count], v[:, :, :count]) for i, (k, v) in self.layers.items()}
        return Segment(self.tokens[:, :count], layers, self.edits)

    def select(self, rows: list[int]) -> "Segment":
        chosen = indices_for(rows, (keys for keys, _ in self.layers.values()))
        layers = {i: (k[chosen[k.device]], v[chosen[k.device]]) for i, (k, v) in self.layers.items()}
        return Segment(self.tokens[rows], layers, tuple(of_rows(edit, rows) for edit in self.edits))


@dataclass(frozen=True)
class Cache:
    """Segments in the order of the text: typically a prefix with one row, the problems, then the answers.

    `position_ids` stand in for the usual ones, for these tokens and for all that follow. The last one repeats.
    With `lags`, each row's text ends so many tokens before the cache does, so texts of several lengths share a pass.
    """

    segments: tuple[Segment, ...] = ()
    position_ids: Annotated[Tensor, "tokens"] | None = None
    lags: Annotated[Tensor, "rows 1"] | None = None

    @property
    def length(self) -> int:
        return sum(segment.length for segment in self.segments)

    def next_positions(self, count: int) -> Annotated[Tensor, "rows_or_1 count"]:
        usual = torch.arange(self.length, self.length + count)[None] - (0 if self.lags is None else self.lags)
        return usual if self.position_ids is None else self.position_ids[usual.clamp_max(len(self.position_ids) - 1)]

    def holding(self, segments: Iterable[Segment]) -> "Cache":
        return replace(self, segments=tuple(segments))

    def before(self, position: int) -> "Cache":
        """Return the tokens before `position`, as views."""
        kept = []
        for segment in self.segments:
            if position >= segment.length:
                kept.append(segment)
            elif position > 0:
                kept.append(segment.first(position))
            position -= segment.length
        return self.holding(kept)

    def select(self, rows: list[int]) -> "Cache":
        """Return some rows of a cache whose segments each have one row, or one for each problem."""
        return self.holding(segment if segment.rows == 1 else segment.select(rows) for segment in self.segments)

    def from_layer(self, first: int) -> "Cache":
        """Return the cache without the layers below `first`, which a pass that resumes there never reads."""
        return self.holding(
            replace(segment, layers={i: kv for i, kv in segment.layers.items() if i >= first})
            for segment in self.segments
        )

    def join_last_two(self) -> "Cache":
        """Join the last two segments, so that the number of matrix products does not grow with each decoded token."""
        *earlier, left, right = self.segments
        layers = {
            layer: (torch.cat([left.layers[layer][0], keys], 2), torch.cat([left.layers[layer][1], values], 2))
            for layer, (keys, values) in right.layers.items()
        }
        ended = (edit.within(0, self.length - right.length) for edit in left.edits)
        edits = (*filter(None, ended), *right.edits)
        return self.holding((*earlier, Segment(torch.cat([left.tokens, right.tokens], 1), layers, edits)))

    def history(self, rows: int) -> tuple[list[Annotated[Tensor, "rows tokens"]], list[Edit]]:
        """Return the tokens of each segment, and the edits that they were run under, for a pass of so many rows."""

        def spread(part: Tensor) -> Tensor:
            return part if len(part) == 1 else part.repeat_interleave(rows // len(part), 0)

        edits = []
        start = 0
        for segment in self.segments:
            acted = (edit.within(start, start + segment.length) for edit in segment.edits)
            edits += [with_tensors(edit, spread) for edit in acted if edit]
            start += segment.length
        return [spread(segment.tokens).expand(rows, -1) for segment in self.segments], edits


# From some tokens and the cache before them, to the cache with them.
Extend = Callable[[Annotated[Tensor, "rows tokens"], Cache], Cache]


def branches(texts: Sequence[Tokens], trunk: Cache, extend: Extend) -> Segment:
    """Return a row for each text, of its tokens after the `trunk` that they all share."""
    start = trunk.length
    stems: dict[Tokens, int] = {}
    grown: Segment | None = None
    for stop in _stops(texts, start):
        longer = list(dict.fromkeys(text[:stop] for text in texts))
        tokens = torch.tensor([stem[start:] for stem in longer])
        if grown is None:
            cache = extend(tokens, trunk)
        else:
            parents = grown.select([stems[stem[:start]] for stem in longer])
            cache = extend(tokens, trunk.holding((*trunk.segments, parents))).join_last_two()
        grown = cache.segments[-1]
        stems = {stem: row for row, stem in enumerate(longer)}
        start = stop
    assert grown is not None
    return grown if len(stems) == len(texts) else grown.select([stems[text] for text in texts])


def _stops(texts: Sequence[Tokens], start: int) -> list[int]:
    """Return where each pass ends, so that all together cost least.

    A pass has a row for each different start up to there.
    """
    best: dict[int, tuple[int, list[int]]] = {start: (0, [])}
    for stop in range(start + 1, len(texts[0]) + 1):
        rows = len({text[:stop] for text in texts})
        best[stop] = min((cost + _PASS + rows * (stop - at), [*stops, stop]) for at, (cost, stops) in best.items())
    return best[len(texts[0])][1]
