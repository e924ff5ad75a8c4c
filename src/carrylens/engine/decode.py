"""Greedy decoding, batched and cached, with edits chosen at each step.

The loop is the engine's own, because a model's generation config may hold penalties that change greedy decoding too.
"""

from collections.abc import Callable, Sequence
from typing import Annotated

import torch
from torch import Tensor

from carrylens.engine.cache import Cache
from carrylens.engine.core import Engine
from carrylens.engine.edits import Edit


def greedy(
    engine: Engine,
    cache: Cache,
    feed: Annotated[Tensor, "rows tokens"],
    goes_on: Callable[[int, list[int]], bool],
    edits_at: Callable[[int, list[int]], Sequence[Edit]],
    persist: bool = True,
) -> list[list[int]]:
    """Return the tokens that each row writes after `cache` and `feed`, for as long as it `goes_on(row, tokens)`.

    `edits_at(position, rows)` are for the step at which the query at `position` writes for those rows. Unless they
    `persist`, later steps see the text as if it had been run again unedited.
    """
    rows = list(range(len(feed)))
    segments = len(cache.segments)
    written: list[list[int]] = [[] for _ in rows]
    while True:
        position = cache.length + feed.shape[1] - 1
        edits = edits_at(position, rows)
        run = engine.forward(feed, cache, edits)
        chosen = run.logits[:, 0].argmax(-1).cpu()
        for row, token in zip(rows, chosen.tolist(), strict=True):
            written[row].append(token)
        if not (going := [i for i, row in enumerate(rows) if goes_on(row, written[row])]):
            return written
        if persist or not edits:
            cache = run.cache
            feed = chosen[:, None]
        else:
            # The edited token is dropped from the cache and fed again, unedited, beside the new one.
            cache = run.cache.before(position)
            feed = torch.cat([feed[:, -1:], chosen[:, None]], 1)
        if len(cache.segments) > segments + 1:
            cache = cache.join_last_two()
        if len(going) < len(rows):
            rows = [rows[i] for i in going]
            cache = cache.select(going)
            feed = feed[going]
