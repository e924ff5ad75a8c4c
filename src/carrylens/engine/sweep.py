"""The effect of patching each head in turn (the paper's eq. 5), exactly or by one backward pass.

`exact_effects` resumes the base from the patched layer and token, with a layer's heads side by side in one batch.
`estimated_effects` gives every head a patch of weight zero, and reads the gradient of those weights.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor

from carrylens.arithmetic.problem import Pair
from carrylens.engine.contrast import Place, contrasts
from carrylens.engine.core import Engine
from carrylens.engine.prompts import even_chunks
from carrylens.engine.settings import Method
from carrylens.errors import CarrylensError
from carrylens.heads import Head
from carrylens.progress import Advance, ignore, part_of

VALUE = Place()


@dataclass(frozen=True)
class Effects:
    """Changes in the probability of the source's first digit, and in its logit's lead over the base's first digit.

    An estimate has no logit difference. `noise` is how far a patch of weight zero moves the probability: rounding.
    """

    effect: Annotated[Tensor, "pairs layers heads"]
    logit_difference: Annotated[Tensor, "pairs layers heads"]
    exact: Annotated[Tensor, "layers heads"]
    noise: Annotated[Tensor, "pairs"]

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
    estimate = estimated_effects(engine, pairs, place, part_of(advance, 0.4))
    leading = estimate.mean(0).flatten().argsort(descending=True, stable=True)[:candidates].tolist()
    found = exact_effects(engine, pairs, [every[index] for index in leading], place, part_of(advance, 0.6))
    return Effects(found.effect.where(found.exact, estimate), found.logit_difference, found.exact, found.noise)


def exact_effects(
    engine: Engine, pairs: Sequence[Pair], heads: Sequence[Head], place: Place = VALUE, advance: Advance = ignore
) -> Effects:
    """Patch each of `heads` alone. The others' entries are NaN."""
    width = place.width(engine)
    changes = torch.full((2, len(pairs), engine.layers, width), torch.nan)
    exact = torch.zeros(engine.layers, width, dtype=torch.bool)
    noise = torch.zeros(len(pairs))
    for head in heads:
        exact[head] = True
    layers = sorted({head.layer for head in heads})
    for contrast in contrasts(engine, pairs, place, layers):
        rows = torch.tensor(contrast.indices)
        for layer in layers:
            for chunk in even_chunks(exact[layer].nonzero()[:, 0].tolist(), contrast.copies_that_fit):
                changes[:, rows[:, None], layer, chunk], floor = contrast.changes({layer: torch.eye(width)[chunk]})
                noise[rows] = noise[rows].maximum(floor)
                advance(len(rows) * len(chunk) / (len(pairs) * int(exact.sum())))
    return Effects(changes[0], changes[1], exact, noise)


def estimated_effects(
    engine: Engine, pairs: Sequence[Pair], place: Place = VALUE, advance: Advance = ignore
) -> Annotated[Tensor, "pairs layers heads"]:
    """First-order estimates, taken in log-odds: the probability itself is too flat where it is small."""
    estimate = torch.empty(len(pairs), engine.layers, place.width(engine))
    for contrast in contrasts(engine, pairs, place, range(engine.layers), "gradient"):
        with torch.enable_grad():
            weights = torch.zeros(len(contrast.indices), *estimate.shape[1:], requires_grad=True)
            logits = contrast.logits(dict(enumerate(weights.unbind(1))))[:, 0]
            target = contrast.digits[:, :1].to(logits.device)
            odds = logits.gather(1, target)[:, 0] - logits.scatter(1, target, -torch.inf).logsumexp(1)
            (slope,) = torch.autograd.grad(odds.sum(), weights)
        before = odds.detach().cpu()[:, None, None]
        estimate[contrast.indices] = (before + slope).sigmoid() - before.sigmoid()
        advance(len(contrast.indices) / len(pairs))
    if not estimate.isfinite().all():
        raise CarrylensError("A gradient was not finite, so no head can be ranked. Use float32 or the exact method.")
    return estimate
