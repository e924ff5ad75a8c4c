"""Estimating every patch at once, by gradients, to nominate the few that are worth an exact pass.

Each component gets a patch of weight zero, and the gradient of those weights is the slope of its effect.

A softmax that is saturated has no slope, although a patch may turn it round. So for a query or a key, the head's
attention is worked out again exactly, and only what follows the head is estimated (AtP*, Kramár et al.).

A model that is sure of its answer has a slope at the base that is flat, or points the wrong way. So where the base and
the source are far apart, all components are moved towards the source together, and the slopes along that path are
averaged.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Annotated

import torch
from torch import Tensor

from carrylens.batching import even_chunks
from carrylens.engine.hooks import NoGradient
from carrylens.errors import CarrylensError
from carrylens.methods.patching.contrast import BEFORE_THE_SOFTMAX, Contrast
from carrylens.methods.patching.metrics import Output, Scores, divergence, kl, probability
from carrylens.sites import Component

# The KL divergence, in nats, from which a pair counts as far apart: the base gives the source's answer under 1%.
_FAR = 5.0
_AT_THE_BASE = (0.0,)
_ALONG_THE_PATH = (1 / 8, 3 / 8, 5 / 8, 7 / 8)
_NEVER = -1e4


def estimates(contrast: Contrast, components: Sequence[Component]) -> Annotated[Tensor, "rows components"]:
    """Estimate each component's change in the first metric."""
    found = torch.empty(len(contrast.rows), len(components))
    apart = divergence(contrast.source.logits[:, 0], contrast.base.logits[:, 0])
    # A divergence from the text that is being patched starts at its lowest point, where it has no slope.
    is_flat = contrast.setup.metrics[0] is kl and contrast.rows[0].pair.is_turned
    is_far = [is_flat or distance > _FAR for distance in apart.tolist()]
    for far, points in ((False, _AT_THE_BASE), (True, _ALONG_THE_PATH)):
        rows = [row for row, own in enumerate(is_far) if own == far]
        if rows:
            found[rows] = first_order(contrast.select(rows), components, points)
    return found


def first_order(
    contrast: Contrast, components: Sequence[Component], points: Sequence[float]
) -> Annotated[Tensor, "rows components"]:
    """Estimate each effect with the slopes averaged over these points, from 0 at the base to 1 at the source."""
    most = max(1, contrast.engine.rows_that_fit(contrast.suffix, "gradient") // len(points))
    chunks = even_chunks(range(len(contrast.rows)), most)
    found = torch.cat([_in_one_pass(contrast.select(chunk), components, points) for chunk in chunks])
    if not found.isfinite().all():
        raise CarrylensError("A gradient was not finite, so nothing can be ranked. Use the exact method.")
    return found


def _in_one_pass(
    contrast: Contrast, components: Sequence[Component], points: Sequence[float]
) -> Annotated[Tensor, "rows components"]:
    engine = contrast.engine
    metric = contrast.setup.metrics[0]
    # A probability is too flat where it is small, so its slope is taken in log-odds.
    measure = _log_odds if metric is probability else metric
    places = sorted({component[:2] for component in components}, key=lambda place: place[1])
    shapes = {place: (len(contrast.rows), len(points), engine.anatomy.width(*place)) for place in places}
    # The residual holds all that follows it, so moving it once moves every later one.
    moved = [place for place in places if any(points) and (place[0] != "residual" or place == places[0])]
    path = {place: torch.tensor(points)[:, None].expand(shapes[place]) for place in moved}
    with torch.enable_grad():
        weights = {place: torch.zeros(shape, requires_grad=True) for place, shape in shapes.items()}
        if places[0][0] in BEFORE_THE_SOFTMAX:
            steps = contrast.through_the_softmax(weights)
        else:
            steps = contrast.patches(weights, from_base=True)
        edits = contrast.patches(path) + steps + contrast.freezes(weights)
        value = measure(contrast.output(contrast.resume({places[0][1]: len(points)}, edits)))
        if not value.requires_grad:
            raise NoGradient("The metric has no gradient, which this search needs. Write it in torch's operations.")
        slopes = dict(zip(places, torch.autograd.grad(value.sum(), list(weights.values())), strict=True))
    starts = dict(zip(places, accumulate((shapes[place][2] for place in places), initial=0), strict=False))
    slope = torch.cat(list(slopes.values()), 2).mean(1)[:, [starts[site, layer] + at for site, layer, at in components]]
    if metric is not probability:
        return slope
    before = _log_odds(contrast.output(contrast.base.logits)).cpu()
    return (before + slope).sigmoid() - before.sigmoid()


def _log_odds(output: Output) -> Scores:
    is_target = output.answers.weight[:, None] > 0
    right = output.log_probabilities.masked_fill(~is_target, _NEVER).logsumexp(2)
    if output.logits.shape[2] > 1:
        return right - (-right.expm1()).clamp_min(1e-6).log()
    # Summed over the other tokens, since 1 - p rounds to zero in a sure model.
    logits = output.logits[:, :, 0]
    tokens = output.answers.tokens
    hidden = torch.zeros_like(logits[:, :1]).scatter_add(2, tokens, _NEVER * is_target.to(logits))
    return right - (logits + hidden).logsumexp(2) + logits.logsumexp(2)
