"""Learning the subspace whose swap gives the targets, with the model frozen (distributed alignment search).

1. To first order, swapping a direction u raises the targets' lead by (g·u)(d·u), where g is its gradient and d is the
   source's activation minus the base's. So the best directions are the leading eigenvectors of the mean of g dᵀ, made
   symmetric. One backward pass gives them for every site.
2. The directions between the means of the variable's values are another start, and the better of the two is taken.
3. Adam goes on from there, and QR keeps the basis orthonormal.
"""

import random
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import torch
from torch import Tensor

from carrylens.batching import grouped
from carrylens.engine.core import Engine
from carrylens.engine.held import Vectors
from carrylens.methods.variables.swaps import Move, Swaps
from carrylens.progress import Advance, ignore
from carrylens.sites import Component

Basis = Annotated[Tensor, "width rank"]
_PAIRS_FOR_A_START = 192
_PAIRS_TO_COMPARE = 48
_PAIRS_IN_A_STEP = 32
_MOST_PASSES_IN_A_STEP = 2
# Adam moves every coordinate by about its rate, so this is about how far one step turns a direction, in radians.
_TURN = 0.2
_NATURAL_VARIANCE = 0.99


def projecting(basis: Basis) -> Move:
    return lambda differences, _: differences @ basis @ basis.T


def everything(differences: Vectors, _: list[int]) -> Vectors:
    return differences


def nothing(differences: Vectors, _: list[int]) -> Vectors:
    return torch.zeros_like(differences)


def first_guesses(
    engine: Engine, swaps: Swaps, parts: Sequence[Component], rank: int
) -> dict[Component, tuple[Basis, Tensor]]:
    """Return, for each part, the best directions to first order, and what each is expected to gain."""
    indices = range(min(len(swaps.pairs), _PAIRS_FOR_A_START))
    differences = {part: swaps.differences(part, len(indices)) for part in parts}
    slopes = {part: torch.zeros_like(own) for part, own in differences.items()}
    for batch in swaps.batches(engine, "gradient", indices):
        with torch.enable_grad():
            zeros = {part: torch.zeros_like(own[batch]).requires_grad_() for part, own in differences.items()}
            lead = swaps.margins(swaps.resumed(engine, batch, zeros), batch).sum()
            for part, slope in zip(parts, torch.autograd.grad(lead, list(zeros.values())), strict=True):
                slopes[part][batch] = slope
    return {part: _leading_directions(slopes[part], differences[part], rank) for part in parts}


def _leading_directions(slopes: Vectors, differences: Vectors, rank: int) -> tuple[Basis, Annotated[Tensor, "rank"]]:
    """Find the directions in the span of both, which is far smaller than a large model's width.

    Few pairs may span fewer directions than the rank, so the first axes fill the span up.
    """
    filling = torch.eye(max(0, rank - 2 * len(slopes)), slopes.shape[1])
    span = torch.linalg.qr(torch.cat([slopes, differences, filling]).T).Q
    gains = (slopes @ span).T @ (differences @ span) / len(slopes)
    values, vectors = torch.linalg.eigh((gains + gains.T) / 2)
    return span @ vectors.flip(1)[:, :rank], values.flip(0)[:rank]


def better_start(engine: Engine, swaps: Swaps, part: Component, guess: Basis, means: Basis) -> Basis:
    """The means may give too few directions, so the guess fills them up."""
    filled = torch.linalg.qr(torch.cat([means, guess], 1)).Q[:, : guess.shape[1]]
    differences = swaps.differences(part)
    indices = range(0, len(swaps.pairs), max(1, len(swaps.pairs) // _PAIRS_TO_COMPARE))

    def right(basis: Basis) -> float:
        total = 0.0
        for batch in swaps.batches(engine, "resume", indices):
            logits = swaps.resumed(engine, batch, {part: differences[batch] @ basis @ basis.T})
            total += float(swaps.margins(logits, batch).sigmoid().sum())
        return total

    return max([filled, guess], key=right)


def fitted(
    engine: Engine,
    swaps: Swaps,
    part: Component,
    start: Basis,
    steps: int,
    seed: int,
    advance: Advance = ignore,
) -> Basis:
    rng = random.Random(seed)
    differences = swaps.differences(part)
    alike = list(grouped(swaps.bases, lambda spot: (len(spot.text), spot.position)).values())
    free = start.clone().requires_grad_()
    optimizer = torch.optim.Adam([free], _TURN / len(start) ** 0.5)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        for batch in swaps.batches(engine, "gradient", _drawn(alike, rng)):
            with torch.enable_grad():
                basis = torch.linalg.qr(free).Q
                added = differences[batch] @ basis @ basis.T
                lead = swaps.margins(swaps.resumed(engine, batch, {part: added}), batch)
                torch.nn.functional.softplus(-lead).sum().backward()
        optimizer.step()
        schedule.step()
        advance(1 / steps)
    return torch.linalg.qr(free.detach()).Q


def _drawn(alike: Sequence[list[int]], rng: random.Random) -> list[int]:
    """Return the pairs of one step.

    Each pass reads the weights again, so they come from few of the sets that share one.
    """
    sets = rng.choices(alike, list(map(len, alike)), k=_MOST_PASSES_IN_A_STEP)
    if len(sets[0]) >= _PAIRS_IN_A_STEP:
        return rng.sample(sets[0], _PAIRS_IN_A_STEP)
    pool = sorted({index for own in sets for index in own})
    return rng.sample(pool, min(len(pool), _PAIRS_IN_A_STEP))


def random_subspaces(width: int, rank: int, seed: int) -> Move:
    """Return a move within random subspaces. Each pair gets one of its own."""

    def move(differences: Vectors, batch: list[int]) -> Vectors:
        generators = [torch.Generator().manual_seed(seed + index) for index in batch]
        bases = torch.linalg.qr(torch.stack([torch.randn(width, rank, generator=each) for each in generators])).Q
        return (differences[:, None] @ bases @ bases.mT)[:, 0]

    return move


def between_means(activations: Vectors, values: Mapping[Any, Sequence[int]], rank: int) -> Basis:
    """Return the leading directions in which the means of the variable's values differ."""
    means = torch.stack([activations[list(rows)].mean(0) for rows in values.values()])
    return torch.linalg.svd(means - means.mean(0), full_matrices=False).Vh[: min(rank, len(means) - 1)].T


def where_texts_vary(differences: Vectors, basis: Basis) -> Basis:
    """Return the subspace without its share in directions that real texts leave still.

    A fit can join a direction that follows the variable but is never read with one that is read but never varies
    (Makelov et al.). Without the second, such a swap does nothing.
    """
    _, sizes, directions = torch.linalg.svd(differences, full_matrices=False)
    covered = sizes.square().cumsum(0) / sizes.square().sum()
    varying = directions[: int((covered < _NATURAL_VARIANCE).sum()) + 1].T
    return varying @ torch.linalg.qr(varying.T @ basis).Q
