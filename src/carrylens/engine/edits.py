"""The two kinds of edit, as data. Positions are absolute, and gradients pass through every tensor here."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from torch import Tensor

from carrylens.heads import Head

# `head` is a head's output before the output projection, and `attention` the block's after it. `residual` is a layer's
# input, and one past the last layer, that layer's output. `pattern`, a head's attention after rewrites, is only read.
Site = Literal["query", "key", "value", "head", "attention", "mlp", "residual", "pattern"]


@dataclass(frozen=True)
class Patch:
    """Move one token's activation towards `source`: `activation += weight * (source - activation)`.

    A key or value patch changes the copy that each query head reads, so its source has a row for each KV head and its
    weight one for each query head. A value may be that of a cached token: only the pass's own tokens then read the
    patched copy. A site without heads counts as having one.
    """

    site: Site
    layer: int
    position: int
    source: Annotated[Tensor, "rows heads size"]
    weight: Annotated[Tensor, "rows heads"]


@dataclass(frozen=True)
class Rewrite:
    """After the softmax, `pattern = pattern * scale + add` for a run of consecutive queries.

    The last query stands at `position` and there is a key for each token up to it. Other axes broadcast.
    """

    layer: int
    position: int
    scale: Annotated[Tensor, "rows heads queries keys"] | None = None
    add: Annotated[Tensor, "rows heads queries keys"] | None = None
    renormalise: bool = False

    @property
    def first(self) -> int:
        """The position of the first query."""
        return self.position + 1 - max(part.shape[2] for part in (self.scale, self.add) if part is not None)


Edit = Patch | Rewrite


@dataclass(frozen=True)
class Nudge:
    """For one row of a batch: add `weight` to what `heads` give to `keys`, or zero those weights if it is None."""

    row: int
    heads: Sequence[Head]
    keys: Sequence[int]
    weight: float | None


def last_row_rewrites(
    nudges: Iterable[Nudge], rows: int, heads: int, position: int, renormalise: bool = False
) -> list[Rewrite]:
    """Zero ablation and re-weighting (the paper's eq. 6) of the query at `position`, as one rewrite a layer."""
    shape = (rows, heads, 1, position + 1)
    layers: dict[int, tuple[Tensor, Tensor]] = {}
    for nudge in nudges:
        for layer, head in nudge.heads:
            if layer not in layers:
                layers[layer] = torch.ones(shape), torch.zeros(shape)
            scale, add = layers[layer]
            if nudge.weight is None:
                scale[nudge.row, head, 0, list(nudge.keys)] = 0
            else:
                add[nudge.row, head, 0, list(nudge.keys)] += nudge.weight
    return [Rewrite(layer, position, scale, add, renormalise) for layer, (scale, add) in layers.items()]
