"""The tensors that confine an edit to its heads and to each text's own positions."""

from collections.abc import Iterator, Sequence
from typing import Annotated

import torch
from torch import Tensor

from carrylens.batching import grouped
from carrylens.engine.core import Engine
from carrylens.engine.edits import Rewrite
from carrylens.methods.editing.activations import Activation
from carrylens.methods.editing.edits import Reweighting
from carrylens.sites import EVERY, Component


def rewrites(
    engine: Engine,
    heads: Sequence[Component],
    change: Reweighting,
    queries: Sequence[list[int]],
    keys: Sequence[list[int]],
) -> Iterator[Rewrite]:
    """Yield an edit of attention for each layer. A query cannot be made to see a key that comes after it."""
    first = min(min(own) for own in queries if own)
    looking = marked(queries)
    stop = looking.shape[1]
    seen = marked([[at for at in own if at < stop] for own in keys], stop)
    chosen = (looking[:, first:, None] * seen[:, None]).tril(first)
    if change.only:
        count = chosen.sum(2, keepdim=True)
        lost, gained = (count > 0).float(), chosen / count.clamp_min(1)
    else:
        lost, gained = chosen * (1 - change.scale), chosen * change.add
    for layer, indices in grouped(heads, lambda head: head.layer).items():
        is_edited = heads_among([heads[index] for index in indices], engine.heads)[:, None, None]
        add = gained[:, None] * is_edited if gained.any() else None
        yield Rewrite(layer, stop - 1, 1 - lost[:, None] * is_edited, add, change.renormalise)


def heads_among(parts: Sequence[Component], width: int) -> Annotated[Tensor, "heads"]:
    chosen = torch.zeros(width)
    for part in parts:
        chosen[slice(None) if part.head == EVERY else part.head] = 1
    return chosen


def marked(places: Sequence[list[int]], length: int | None = None) -> Annotated[Tensor, "rows tokens"]:
    """Return 1 at each row's places, up to the last of them or to `length`. Rows that are all alike become one."""
    rows = places[:1] if places.count(places[0]) == len(places) else places
    marked = torch.zeros(len(rows), length or max(max(own) for own in rows if own) + 1)
    for row, own in enumerate(rows):
        marked[row, own] = 1
    return marked


def spread_out(
    values: Sequence[Activation], places: Sequence[list[int]], first: int
) -> Annotated[Tensor, "rows tokens size"]:
    if all(len(value) == 1 for value in values):
        return torch.stack(list(values))
    spread = values[0].new_zeros(len(values), max(max(own) for own in places if own) + 1, values[0].shape[1])
    for row, (value, own) in enumerate(zip(values, places, strict=True)):
        spread[row, own] = value
    return spread[:, first:]
