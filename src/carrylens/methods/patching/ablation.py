"""How much of the difference between a pair's texts is left without some heads, and without others in their place."""

import random
from collections.abc import Iterator, Sequence
from typing import Annotated

import pandas as pd
import torch
from torch import Tensor

from carrylens.engine.core import Engine
from carrylens.engine.edits import Patch
from carrylens.methods.patching.agreement import require_agreement
from carrylens.methods.patching.contrast import Contrast, Setup
from carrylens.methods.patching.donors import Donors
from carrylens.methods.patching.recording import apart, contrasts
from carrylens.methods.patching.table import described
from carrylens.methods.patching.tokens import TokenizedTask
from carrylens.progress import Advance, ignore
from carrylens.sites import Component, Head, other_heads

_METHODS = ("zero", "mean", "resample")
_KINDS = ("leading", "random")


def ablation_table(
    engine: Engine,
    task: TokenizedTask,
    others: TokenizedTask,
    heads: Sequence[Head],
    seed: int,
    advance: Advance = ignore,
) -> pd.DataFrame:
    """Return, for each pair, `method` and `kind` of heads, what is `left` of the `whole` difference in the metric.

    Heads are ablated in both texts, at all positions. Means and samples are those of the `others`. The pairs take turns
    among the random draws, and both texts of a pair are given the same sample.
    """
    pairs = task.checked(engine)
    groups = [(Component("head", *head),) for head in heads]
    require_agreement(engine, (part for (part,) in groups))
    setup = Setup((task.metric,))
    donors = Donors.each(engine, others.tokens, setup, groups)
    draws = other_heads(heads, engine.heads, seed)
    rng = random.Random(seed)
    samples = [rng.randrange(2 * len(others.tokens)) for _ in pairs]
    layers = sorted({head.layer for head in heads})

    def metrics(contrast: Contrast) -> Iterator[Annotated[Tensor, "rows"]]:
        """Yield the metrics of the base's pass: untouched, and then under each method and kind."""
        yield contrast.unpatched[0, :, 0]
        indices = contrast.indices.tolist()
        chosen: dict[str, list[Sequence[Head]]] = {
            "leading": [heads] * len(indices),
            "random": [draws[index % len(draws)] for index in indices],
        }
        length = len(contrast.rows[0].pair.base)
        values = {layer: donors.for_text(("head", layer), length, contrast.suffix - length) for layer in layers}
        for method in _METHODS:
            for kind in _KINDS:
                patches = []
                for layer, each in values.items():
                    is_chosen = [[(layer, head) in own for head in range(engine.heads)] for own in chosen[kind]]
                    weight = torch.tensor(is_chosen).float()[:, None].expand(-1, contrast.suffix, -1)
                    source = _put_in(method, each, [samples[index] for index in indices])
                    patches.append(Patch("head", layer, 0, source, weight))
                yield contrast.measure(contrast.resume({layers[0]: 1}, patches))[0, :, 0]

    differences = torch.zeros(len(pairs), 1 + len(_METHODS) * len(_KINDS))
    for contrast in contrasts(engine, apart(pairs), setup, groups, for_slopes=True):
        source, base = (torch.stack(list(metrics(side)), 1) for side in (contrast.turned, contrast))
        differences.index_add_(0, contrast.indices, source - base)
        advance(sum(row.first for row in contrast.rows) / len(pairs))
    whole, *left = differences.double().numpy().T
    rows = described(task, pairs).assign(whole=whole, heads=" ".join(map(str, heads)))
    ways = [(method, kind) for method in _METHODS for kind in _KINDS]
    parts = [rows.assign(method=method, kind=kind, left=own) for (method, kind), own in zip(ways, left, strict=True)]
    table = pd.concat(parts, ignore_index=True)
    # Heads that fill their layers leave no others to draw.
    return table if any(draws) else table[table["kind"] == "leading"]


def _put_in(method: str, values: Annotated[Tensor, "texts tokens heads size"], samples: list[int]) -> Tensor:
    if method == "zero":
        return torch.zeros(1, 1, 1, 1)
    return values.mean(0, keepdim=True) if method == "mean" else values[samples]
