"""The effect of patching each head in turn (the paper's eq. 5), exactly or by one backward pass.

`exact_effects` resumes the base from the patched layer and token, with many heads side by side in one batch.
`estimated_effects` gives every head a patch of weight zero, and reads the gradient of those weights.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from math import ceil
from typing import Annotated

import torch
from torch import Tensor

from carrylens.arithmetic.problem import Pair
from carrylens.engine.contrast import Contrast, Place, contrasts
from carrylens.engine.core import Engine
from carrylens.engine.prompts import even_chunks
from carrylens.engine.settings import Method
from carrylens.errors import CarrylensError
from carrylens.heads import Head
from carrylens.progress import Advance, ignore, part_of

VALUE = Place()
_KEPT_SHARE = 1 / 8


@dataclass(frozen=True)
class Effects:
    """Changes in the probability of the source's first digit, and in its logit's lead over the base's first digit.

    An estimate has no logit difference. `noise` is how far a patch of weight zero moves the probability: rounding.
    A pair is `on_task` if the unpatched base's likeliest token is either of the two digits.
    """

    effect: Annotated[Tensor, "pairs layers heads"]
    logit_difference: Annotated[Tensor, "pairs layers heads"]
    exact: Annotated[Tensor, "layers heads"]
    noise: Annotated[Tensor, "pairs"]
    on_task: Annotated[Tensor, "pairs"]

    def ranked(self) -> list[Head]:
        """The exactly patched heads, by mean effect. An estimate is never ranked."""
        mean = self.effect.mean(0)
        return sorted((Head(*at) for at in self.exact.nonzero().tolist()), key=lambda head: -float(mean[head]))


def sweep(
    engine: Engine,
    pairs: Sequence[Pair],
    place: Place = VALUE,
    method: Method = "screen",
    candidates: int = 12,
    advance: Advance = ignore,
) -> Effects:
    """The whole map. `screen` patches the `candidates` largest estimates exactly; the rest keep their estimate."""
    width = place.width(engine)
    every = [Head(layer, head) for layer in range(engine.layers) for head in range(width)]
    if method == "exact" or candidates >= len(every):
        return exact_effects(engine, pairs, every, place, advance)
    # Recordings serve both stages where they are small, and are made again where they would let memory grow.
    layers, longest = range(engine.layers), engine.prompter.prompt(max(pairs, key=lambda pair: pair.base.width).base)
    size = len(pairs) * engine.row_size(longest.layout.length - longest.layout.start, "record")
    recorded = list(contrasts(engine, pairs, place, layers)) if size < _KEPT_SHARE * engine.budget.size else None
    estimate = estimated_effects(engine, pairs, place, part_of(advance, 0.5), recorded)
    leading = estimate.mean(0).flatten().argsort(descending=True, stable=True)[:candidates].tolist()
    found = exact_effects(engine, pairs, [every[index] for index in leading], place, part_of(advance, 0.5), recorded)
    return replace(found, effect=found.effect.where(found.exact, estimate))


def exact_effects(
    engine: Engine,
    pairs: Sequence[Pair],
    heads: Sequence[Head],
    place: Place = VALUE,
    advance: Advance = ignore,
    recorded: Iterable[Contrast] | None = None,
) -> Effects:
    """Patch each of `heads` alone. The others' entries are NaN."""
    width, heads = place.width(engine), sorted(set(heads))
    changes = torch.full((2, len(pairs), engine.layers, width), torch.nan)
    exact = torch.zeros(engine.layers, width, dtype=torch.bool)
    noise, on_task = torch.zeros(len(pairs)), torch.zeros(len(pairs), dtype=torch.bool)
    for head in heads:
        exact[head] = True
    for contrast in recorded or contrasts(engine, pairs, place, sorted({head.layer for head in heads})):
        on_task[contrast.indices] = (contrast.base.logits.argmax(-1).cpu() == contrast.digits).any(1)
        for part, chunk in _passes(contrast, heads):
            rows, (layer, head) = torch.tensor(part.indices), torch.tensor(chunk).T
            changes[:, rows[:, None], layer, head], floor = part.changes([[each] for each in chunk])
            noise[rows] = noise[rows].maximum(floor)
            advance(len(rows) * len(chunk) / (len(pairs) * len(heads)))
    return Effects(changes[0], changes[1], exact, noise, on_task)


def estimated_effects(
    engine: Engine,
    pairs: Sequence[Pair],
    place: Place = VALUE,
    advance: Advance = ignore,
    recorded: Iterable[Contrast] | None = None,
) -> Annotated[Tensor, "pairs layers heads"]:
    """First-order estimates, taken in log-odds: the probability itself is too flat where it is small."""
    estimate = torch.empty(len(pairs), engine.layers, place.width(engine))
    for contrast in recorded or contrasts(engine, pairs, place, range(engine.layers)):
        for rows in even_chunks(range(len(contrast.indices)), engine.rows_that_fit(contrast.suffix, "gradient")):
            part = contrast.select(rows)
            estimate[part.indices] = _first_order(part)
            advance(len(rows) / len(pairs))
    if not estimate.isfinite().all():
        raise CarrylensError("A gradient was not finite, so no head can be ranked. Use float32 or the exact method.")
    return estimate


def _passes(contrast: Contrast, heads: Sequence[Head]) -> Iterator[tuple[Contrast, list[Head]]]:
    """The pairs and the heads of each pass.

    Where an unpatched copy is the reference, all copies must start at one layer. The pairs are then split before the
    heads are, so that many heads share that copy.
    """
    fit, rows = contrast.engine.rows_that_fit(contrast.suffix, "resume"), range(len(contrast.indices))
    width = contrast.place.width(contrast.engine)
    groups = [list(group) for _, group in groupby(heads, lambda head: contrast.rounds and head.layer)]
    most_rows = fit // (1 + max(map(len, groups), default=0)) if contrast.rounds else len(rows)
    for part in map(contrast.select, even_chunks(rows, max(1, most_rows))):
        copies = max(1, fit // len(part.indices) - contrast.rounds)
        # Passes of whole layers repeat a few shapes, and each new shape costs a CPU a compiled kernel.
        copies = copies - copies % width or ceil(width / ceil(width / copies))
        for group in groups:
            yield from ((part, group[at : at + copies]) for at in range(0, len(group), copies))


def _first_order(contrast: Contrast) -> Annotated[Tensor, "rows layers heads"]:
    engine = contrast.engine
    with torch.enable_grad():
        weights = torch.zeros(len(contrast.indices), engine.layers, contrast.place.width(engine), requires_grad=True)
        logits = contrast.logits(dict(enumerate(weights.split(1, 1))))
        target = contrast.digits[:, :1].to(logits.device)
        odds = logits.gather(1, target)[:, 0] - logits.scatter(1, target, -torch.inf).logsumexp(1)
        (slope,) = torch.autograd.grad(odds.sum(), weights)
    before = odds.detach().cpu()[:, None, None]
    return (before + slope).sigmoid() - before.sigmoid()
