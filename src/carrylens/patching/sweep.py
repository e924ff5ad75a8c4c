"""The effect of patching each of many components in turn, exactly or after a screen.

`exact_effects` resumes the base from the patched layer and token, with many patches side by side in one batch.
"""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from math import ceil
from typing import Annotated

import torch
from torch import Tensor

from carrylens.batching import even_chunks
from carrylens.engine.core import Engine
from carrylens.engine.sites import Component
from carrylens.errors import CarrylensError, CarrylensWarning
from carrylens.patching.contrast import Contrast, Group, Setup, contrasts, lowest_layer
from carrylens.patching.pairs import Method, TokenPair, rows_of
from carrylens.patching.screen import estimates
from carrylens.progress import Advance, ignore, part_of

_KEPT_SHARE = 1 / 8
# A site that moves less than this share of the whole change has nothing for a screen to miss.
_LITTLE = 0.2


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

    def ranked(self) -> list[Component]:
        """The exactly patched components, by mean effect. An estimate is never ranked."""
        order = self.change[0].mean(0).argsort(descending=True, stable=True).tolist()
        return [self.groups[index][0] for index in order if self.exact[index]]


def sweep(
    engine: Engine,
    pairs: Sequence[TokenPair],
    setup: Setup,
    components: Sequence[Component],
    method: Method = "screen",
    candidates: int = 12,
    either_way: bool = False,
    advance: Advance = ignore,
) -> Effects:
    """Patch each component alone. `screen` patches only the `candidates` largest estimates; the rest keep theirs.

    With `either_way`, an estimate counts by its size, whatever its sign. Of neurons, only the leaders are returned.
    """
    groups: list[Group] = [(component,) for component in components]
    leaders_only = components[0].site == "neuron" and len(components) > engine.anatomy.width(*components[0][:2])
    if leaders_only and method == "exact":
        raise CarrylensError(f"There are {len(groups):,} neurons, too many to patch one by one. Use --method screen.")
    if method == "exact" or candidates >= len(groups):
        return exact_effects(engine, pairs, setup, groups, advance)
    # Recordings serve both stages where they are small, and are made again where they would let memory grow.
    rows = rows_of(pairs)
    size = sum(engine.row_size(len(row.pair.base) - row.pair.changed[0], "record") for row in rows)
    recorded = list(contrasts(engine, pairs, setup, groups, True)) if size < _KEPT_SHARE * engine.budget.size else None
    estimate = torch.zeros(1 if leaders_only else len(pairs), len(groups))
    for contrast in recorded or contrasts(engine, pairs, setup, groups, for_slopes=True):
        estimate.index_add_(0, contrast.indices * (not leaders_only), estimates(contrast, components))
        advance(len(contrast.rows) / len(rows) / 2)
    score = estimate.mean(0).abs() if either_way else estimate.mean(0)
    leading = score.argsort(descending=True, stable=True)[:candidates]
    chosen = [groups[index] for index in leading.tolist()]
    found = exact_effects(engine, pairs, setup, chosen, part_of(advance, 0.5), recorded)
    if leaders_only:
        return found
    _warn_if_much_is_missed(engine, pairs, setup, found, tuple(components), recorded)
    change = torch.full((len(setup.metrics), *estimate.shape), torch.nan)
    change[0] = estimate
    change[:, :, leading] = found.change
    exact = torch.zeros(len(groups), dtype=torch.bool).index_fill(0, leading, True)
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
    engine.check_components(component for group in (*groups, setup.frozen) for component in group)
    change, whole = (
        torch.zeros(len(setup.metrics), len(pairs), len(groups)),
        torch.zeros(len(setup.metrics), len(pairs)),
    )
    noise, on_task = torch.zeros(len(pairs)), torch.zeros(len(pairs), dtype=torch.bool)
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
    """As `Contrast.changes`, for any number of groups in any order."""
    found = torch.empty(len(contrast.setup.metrics), len(contrast.rows), len(groups))
    noise, order = torch.zeros(len(contrast.rows)), sorted(range(len(groups)), key=lambda at: lowest_layer(groups[at]))
    for rows, part, chunk in _passes(contrast, groups, order):
        found[:, torch.tensor(rows)[:, None], torch.tensor(chunk)], floor = part.changes([groups[at] for at in chunk])
        noise[rows] = noise[rows].maximum(floor)
        advance(len(rows) * len(chunk) / found[0].numel())
    return found, noise


def _passes(
    contrast: Contrast, groups: Sequence[Group], order: Sequence[int]
) -> Iterator[tuple[list[int], Contrast, list[int]]]:
    """The rows of each pass, as indices and as a contrast, and the indices of its groups.

    Where an unpatched copy is the reference, all copies must start at one layer. The rows are then split before the
    groups are, so that many groups share that copy.
    """
    fit, no_op = contrast.engine.rows_that_fit(contrast.suffix, "resume"), contrast.needs_unpatched_copy
    width = contrast.engine.anatomy.width(*groups[0][0][:2])
    runs = [list(run) for _, run in groupby(order, lambda at: no_op and lowest_layer(groups[at]))]
    most_rows = fit // (1 + max(map(len, runs))) if no_op else len(contrast.rows)
    for rows in even_chunks(range(len(contrast.rows)), max(1, most_rows)):
        part, copies = contrast.select(rows), max(1, fit // len(rows) - no_op)
        # Passes of whole layers repeat a few shapes, and each new shape costs a CPU a compiled kernel.
        copies = copies - copies % width or ceil(width / ceil(width / copies))
        for run in runs:
            yield from ((rows, part, run[at : at + copies]) for at in range(0, len(run), copies))


def _warn_if_much_is_missed(
    engine: Engine,
    pairs: Sequence[TokenPair],
    setup: Setup,
    found: Effects,
    every: Group,
    recorded: Iterable[Contrast] | None,
) -> None:
    """Effects need not add up, so before any warning the candidates are patched together, and then all components."""
    whole = found.whole[0]
    is_clear = len(pairs) == 1 or whole.mean().abs() > 2 * whole.std() / len(pairs) ** 0.5
    if not is_clear or not found.change[0].mean(0).sum() / whole.mean() < 0.5:
        return
    chosen = tuple(group[0] for group in found.groups)
    joint = exact_effects(engine, pairs, setup, [chosen, every], recorded=recorded).change[0].mean(0) / whole.mean()
    if joint[1] > _LITTLE and joint[0] < joint[1] / 2:
        warnings.warn(
            f"The {len(chosen)} candidates that the screen patched at the {chosen[0].site} site leave most of the "
            f"change unexplained: together they move {joint[0]:.0%} of it, and all {len(every)} move {joint[1]:.0%}. "
            "It is spread widely, or the screen missed a strong one. Use more candidates, or the exact method.",
            CarrylensWarning,
            stacklevel=4,
        )
