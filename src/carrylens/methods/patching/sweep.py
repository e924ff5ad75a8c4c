"""The effect of patching each of many components in turn: exactly, or after a screen by gradients.

`exact_effects` resumes the base from the patched layer and token, with many patches side by side in one batch.

Each component gets a patch of weight zero, and the gradient of those weights is the slope of its effect.

A softmax that is saturated has no slope, although a patch may turn it round. So for a query or a key, the head's
attention is worked out again exactly, and only what follows the head is estimated (AtP*, Kramár et al.).

A model that is sure of its answer has a slope at the base that is flat, or points the wrong way. So where the base and
the source are far apart, all components are moved towards the source together, and the slopes along that path are
averaged.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate, groupby
from math import ceil
from typing import Annotated

import torch
from torch import Tensor

from carrylens.batching import even_chunks
from carrylens.engine.core import Engine
from carrylens.engine.hooks import NoGradient
from carrylens.errors import CarrylensError
from carrylens.methods.patching.agreement import require_agreement
from carrylens.methods.patching.contrast import BEFORE_THE_SOFTMAX, Contrast, Setup, lowest_layer
from carrylens.methods.patching.metrics import Output, Scores, divergence, kl, probability
from carrylens.methods.patching.pairs import Group, Method, TokenPair, rows_of
from carrylens.methods.patching.recording import contrasts
from carrylens.progress import Advance, ignore, part_of
from carrylens.sites import MANY, Component

_KEPT_SHARE = 1 / 8
# A site that moves less than this share of the whole change has nothing for a screen to miss.
_LITTLE = 0.2
# An effect may be spread over thousands of neurons, and patching each of those would take hours.
_MOST_GROWTH_OF_NEURONS = 8
_MOST_LISTED = 1000


@dataclass(frozen=True)
class Effects:
    """What patching each group changes in each metric. An estimate has a figure for the first metric alone.

    `whole` is the change from the base to the source itself. `noise` is how far a patch of weight zero moves the first
    metric: rounding. A pair is `on_task` if the unpatched base's likeliest token starts one of its answers.
    """

    groups: list[Group]
    change: Annotated[Tensor, "metrics pairs groups"]
    exact: Annotated[Tensor, "groups"]
    whole: Annotated[Tensor, "metrics pairs"]
    noise: Annotated[Tensor, "pairs"]
    on_task: Annotated[Tensor, "pairs"]

    def with_those_of(self, other: "Effects") -> "Effects":
        """`other` has further groups, patched on the same pairs."""
        return replace(
            self,
            groups=self.groups + other.groups,
            change=torch.cat([self.change, other.change], 2),
            exact=torch.cat([self.exact, other.exact]),
            noise=self.noise.maximum(other.noise),
        )


def sweep(
    engine: Engine,
    pairs: Sequence[TokenPair],
    setup: Setup,
    components: Sequence[Component],
    method: Method = "screen",
    candidates: int = 12,
    favour_positive: bool = False,
    advance: Advance = ignore,
) -> Effects:
    """Patch each component alone. `screen` patches the `candidates` largest estimates; the rest keep theirs.

    An estimate counts by its size. With `favour_positive`, as many of the highest are patched as well. While those
    that were patched leave most of the change unexplained, their number is doubled. Of many neurons or features, only
    the patched ones are returned.
    """
    groups: list[Group] = [(component,) for component in components]
    leaders_only = components[0].site in MANY and len(components) > min(
        _MOST_LISTED, engine.anatomy.width(*components[0][:2])
    )
    if leaders_only and method == "exact":
        raise CarrylensError(
            f"There are {len(groups):,} {components[0].site}s, too many to patch one by one. Use --method screen."
        )
    if method == "exact" or candidates >= len(groups):
        return exact_effects(engine, pairs, setup, groups, advance)
    require_agreement(engine, (components[0], *setup.frozen))
    # Recordings serve both stages where they are small, and are made again where they would let memory grow.
    rows = rows_of(pairs)
    size = sum(engine.row_size(len(row.pair.base) - row.pair.start, "record") for row in rows)
    recorded = list(contrasts(engine, pairs, setup, groups, True)) if size < _KEPT_SHARE * engine.budget.size else None
    estimate = torch.zeros(1 if leaders_only else len(pairs), len(groups))
    try:
        for contrast in recorded or contrasts(engine, pairs, setup, groups, for_slopes=True):
            into = torch.zeros_like(contrast.indices) if leaders_only else contrast.indices
            estimate.index_add_(0, into, estimates(contrast, components))
            advance(len(contrast.rows) / len(rows) / 2)
    except NoGradient:
        if leaders_only:
            raise
        return exact_effects(engine, pairs, setup, groups, advance, recorded)

    def patch(chosen: Sequence[Group], advance: Advance = ignore) -> Effects:
        return exact_effects(engine, pairs, setup, chosen, advance, recorded)

    patched = _leading(estimate.mean(0), candidates, favour_positive)
    found = patch([groups[index] for index in patched], part_of(advance, 0.5))
    all_together = cache(lambda: patch([tuple(components)]))
    most = _MOST_GROWTH_OF_NEURONS * candidates if leaders_only else len(groups)
    while candidates < most and _misses_most(found, patch, all_together):
        candidates *= 2
        more = [index for index in _leading(estimate.mean(0), candidates, favour_positive) if index not in patched]
        if more:
            found = found.with_those_of(patch([groups[index] for index in more]))
        patched += more
    if leaders_only:
        return found
    change = torch.full((len(setup.metrics), *estimate.shape), torch.nan)
    change[0] = estimate
    change[:, :, patched] = found.change
    exact = torch.zeros(len(groups), dtype=torch.bool).index_fill(0, torch.tensor(patched), True)
    return replace(found, groups=groups, change=change, exact=exact)


def exact_effects(
    engine: Engine,
    pairs: Sequence[TokenPair],
    setup: Setup,
    groups: Sequence[Group],
    advance: Advance = ignore,
    recorded: Iterable[Contrast] | None = None,
) -> Effects:
    """Patch each group by itself."""
    require_agreement(engine, (component for group in (*groups, setup.frozen) for component in group))
    change = torch.zeros(len(setup.metrics), len(pairs), len(groups))
    whole = torch.zeros(len(setup.metrics), len(pairs))
    noise = torch.zeros(len(pairs))
    on_task = torch.zeros(len(pairs), dtype=torch.bool)
    count = len(rows_of(pairs))
    for contrast in recorded or contrasts(engine, pairs, setup, groups):
        whole.index_add_(1, contrast.indices, (contrast.measure(contrast.source.logits) - contrast.unpatched)[..., 0])
        for row, likeliest in zip(contrast.rows, contrast.base.logits[:, 0].argmax(1).tolist(), strict=True):
            on_task[row.index] = any(answer[0] == likeliest for answer in row.pair.targets + row.pair.foils)
        found, floor = changes_in(contrast, groups, part_of(advance, len(contrast.rows) / count))
        change.index_add_(1, contrast.indices, found)
        noise.scatter_reduce_(0, contrast.indices, floor, "amax")
    if not (change.isfinite().all() and whole.isfinite().all()):
        raise CarrylensError("The metric was not finite for some pair, so nothing can be ranked. Check the metric.")
    return Effects(list(groups), change, torch.ones(len(groups), dtype=torch.bool), whole, noise, on_task)


def changes_in(
    contrast: Contrast, groups: Sequence[Group], advance: Advance = ignore
) -> tuple[Annotated[Tensor, "metrics rows groups"], Annotated[Tensor, "rows"]]:
    """Do as `Contrast.changes` does, for any number of groups in any order."""
    found = torch.empty(len(contrast.setup.metrics), len(contrast.rows), len(groups))
    noise = torch.zeros(len(contrast.rows))
    if not contrast.mask.any():
        advance(1)
        return found.zero_(), noise
    order = sorted(range(len(groups)), key=lambda at: lowest_layer(groups[at]))
    for rows, part, chunk in _passes(contrast, groups, order):
        found[:, torch.tensor(rows)[:, None], torch.tensor(chunk)], floor = part.changes([groups[at] for at in chunk])
        noise[rows] = noise[rows].maximum(floor)
        advance(len(rows) * len(chunk) / found[0].numel())
    return found, noise


def _passes(
    contrast: Contrast, groups: Sequence[Group], order: Sequence[int]
) -> Iterator[tuple[list[int], Contrast, list[int]]]:
    """Yield the rows of each pass, as indices and as a contrast, and the indices of its groups.

    Where an unpatched copy is the reference, all copies must start at one layer. The rows are then split before the
    groups are, so that many groups share that copy.
    """
    fit = contrast.engine.rows_that_fit(contrast.suffix, "resume")
    no_op = contrast.needs_unpatched_copy
    width = contrast.engine.anatomy.width(*groups[0][0][:2])
    runs = [list(run) for _, run in groupby(order, lambda at: no_op and lowest_layer(groups[at]))]
    most_rows = fit // (1 + max(map(len, runs))) if no_op else len(contrast.rows)
    for rows in even_chunks(range(len(contrast.rows)), max(1, most_rows)):
        part = contrast.select(rows)
        copies = max(1, fit // len(rows) - (1 if no_op else 0))
        # Passes of whole layers repeat a few shapes, and each new shape costs a CPU a compiled kernel.
        copies = copies - copies % width or ceil(width / ceil(width / copies))
        for run in runs:
            yield from ((rows, part, run[at : at + copies]) for at in range(0, len(run), copies))


def _leading(scores: Annotated[Tensor, "groups"], count: int, favour_positive: bool) -> list[int]:
    largest = scores.abs().argsort(descending=True, stable=True)[:count].tolist()
    highest = scores.argsort(descending=True, stable=True)[:count].tolist() if favour_positive else []
    return list(dict.fromkeys(highest + largest))


def _misses_most(
    found: Effects, patch: Callable[[Sequence[Group]], Effects], all_together: Callable[[], Effects]
) -> bool:
    """Effects need not add up, so where their sum is small they are patched together, and so are all components."""
    whole = found.whole[0]
    is_clear = len(whole) == 1 or whole.mean().abs() > 2 * whole.std() / len(whole) ** 0.5
    if not is_clear or not found.change[0].mean(0).sum() / whole.mean() < 0.5:
        return False
    within_reach = all_together().change[0].mean() / whole.mean()
    if within_reach <= _LITTLE:
        return False
    together = patch([tuple(group[0] for group in found.groups)])
    return bool(together.change[0].mean() / whole.mean() < within_reach / 2)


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
