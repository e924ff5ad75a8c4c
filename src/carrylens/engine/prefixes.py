"""The keys and values of what texts start with, worked out as a tree: a start that several share is run once."""

from collections.abc import Callable, Sequence
from typing import Annotated

import torch
from torch import Tensor

from carrylens.engine.cache import Cache, Segment

Tokens = tuple[int, ...]
# From some tokens and the cache before them, to the cache with them.
Extend = Callable[[Annotated[Tensor, "rows tokens"], Cache], Cache]
# One more pass, which reads the weights again, costs about as much as so many tokens.
_PASS = 64


def branches(texts: Sequence[Tokens], trunk: Cache, extend: Extend) -> Segment:
    """A row for each text, of its tokens after the `trunk` that they all share."""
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
    """Where each pass ends, so that all together cost least. A pass has a row for each different start up to there."""
    best: dict[int, tuple[int, list[int]]] = {start: (0, [])}
    for stop in range(start + 1, len(texts[0]) + 1):
        rows = len({text[:stop] for text in texts})
        best[stop] = min((cost + _PASS + rows * (stop - at), [*stops, stop]) for at, (cost, stops) in best.items())
    return best[len(texts[0])][1]
