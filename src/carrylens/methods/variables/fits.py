"""Learning the subspace whose swap gives the targets, with the model frozen (distributed alignment search).

1. To first order, swapping a direction u raises the targets' lead by (g·u)(d·u), where g is its gradient and d is the
   source's activation minus the base's. So the best directions are the leading eigenvectors of the mean of g dᵀ, made
   symmetric. One backward pass gives them for every site.
2. Adam goes on from the best of three starts: those, the directions between the values' means, and a linear probe's.
   QR keeps the basis orthonormal. The rate is halved whenever the tuning score stalls, and the third stall ends it.

A fit could join a direction that follows the variable but is never read with one that is read but never varies
(Makelov et al.). So it may use only the directions in which real texts differ.
"""

import random
from collections.abc import Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Annotated, cast

import torch
from torch import Tensor

from carrylens.engine.core import Engine
from carrylens.engine.devices import require_finite_gradients
from carrylens.engine.held import Vectors
from carrylens.methods.variables.swaps import Move, Moves, Swaps
from carrylens.progress import Advance, ignore
from carrylens.sites import Component

Basis = Annotated[Tensor, "width rank"]
Bases = Mapping[Component, Basis]
_LESSONS_FOR_A_START = 192
_LESSONS_IN_A_STEP = 32
_STEPS_BETWEEN_SCORES = 10
_MOST_STALLS = 3
# A score has stalled unless it is this many times the best before it.
_RISE = 1.01
# Adam moves every coordinate by about its rate, so this is about how far one step turns a direction, in radians.
_TURN = 0.2
_NATURAL_VARIANCE = 0.999


def projecting(basis: Basis) -> Move:
    return lambda differences, _: differences @ basis.to(differences) @ basis.to(differences).T


def within(bases: Bases) -> Moves:
    return {part: projecting(basis) for part, basis in bases.items()}


def random_subspaces(width: int, rank: int, seed: int) -> Move:
    """Return a move within random subspaces. Each pair gets one of its own."""

    def move(differences: Vectors, batch: list[int]) -> Vectors:
        generators = [torch.Generator().manual_seed(seed + index) for index in batch]
        drawn = torch.stack([torch.randn(width, rank, generator=each) for each in generators])
        bases = torch.linalg.qr(drawn).Q.to(differences)
        return (differences[:, None] @ bases @ bases.mT)[:, 0]

    return move


def first_guesses(
    engine: Engine, swaps: Swaps, parts: Sequence[Component], rank: int
) -> dict[Component, tuple[Basis, Tensor]]:
    """Return, for each part, the best directions to first order, and what each is expected to gain."""
    lessons = range(min(len(swaps.lessons), _LESSONS_FOR_A_START))
    pairs = range(swaps.lessons[lessons[-1]].pair + 1)
    differences = {part: swaps.differences(part, pairs) for part in parts}
    zeros = {part: torch.zeros_like(own).requires_grad_() for part, own in differences.items()}

    def adding(vectors: Vectors) -> Move:
        return lambda like, batch: vectors[batch].to(like)

    moves = {part: adding(own) for part, own in zeros.items()}
    for margins in swaps.margins(engine, lambda: moves, "gradient", lessons):
        margins.backward(torch.ones_like(margins))
    require_finite_gradients(zeros.values())
    return {part: _leading_directions(cast(Tensor, zeros[part].grad), differences[part], rank) for part in parts}


def _leading_directions(slopes: Vectors, differences: Vectors, rank: int) -> tuple[Basis, Annotated[Tensor, "rank"]]:
    """Find the directions in the span of both, which is far smaller than a large model's width.

    Few pairs may span fewer directions than the rank, so the first axes fill the span up.
    """
    filling = torch.eye(max(0, rank - 2 * len(slopes)), slopes.shape[1])
    span = torch.linalg.qr(torch.cat([slopes, differences, filling]).T).Q
    gains = (slopes @ span).T @ (differences @ span) / len(slopes)
    values, vectors = torch.linalg.eigh((gains + gains.T) / 2)
    return span @ vectors.flip(1)[:, :rank], values.flip(0)[:rank]


def between_means(activations: Vectors, values: Iterable[Sequence[int]], rank: int) -> Basis:
    """Return the leading directions in which the means of the variable's values differ."""
    means = torch.stack([activations[list(rows)].mean(0) for rows in values])
    return torch.linalg.svd(means - means.mean(0), full_matrices=False).Vh[: min(rank, len(means) - 1)].T


def predicting(activations: Vectors, values: Sequence[Sequence[int]], frame: Basis, rank: int) -> Basis:
    """Return the directions of a frame from which least squares best reads the variable's value."""
    marked = torch.zeros(len(activations), len(values))
    for value, rows in enumerate(values):
        marked[list(rows), value] = 1
    weights = torch.linalg.pinv((activations - activations.mean(0)) @ frame) @ marked
    return frame @ torch.linalg.svd(weights, full_matrices=False).U[:, : min(rank, len(values) - 1)]


def mostly_of(activations: Vectors, values: Iterable[Sequence[int]], frame: Basis) -> Basis:
    """Return the directions of a frame in which texts vary more between the values than within them."""
    inside = activations @ frame
    lots = [inside[list(rows)] for rows in values]
    around_means = torch.cat([lot - lot.mean(0) for lot in lots])
    within_values = around_means.T @ around_means / max(1, len(inside) - len(lots))
    excess, directions = torch.linalg.eigh(inside.T.cov() - 2 * within_values)
    return frame @ directions[:, excess > 0]


def where_texts_vary(differences: Vectors, least: int = 1) -> Basis:
    """Return at least so many directions: those that hold nearly all of the variance between real texts."""
    _, sizes, directions = torch.linalg.svd(differences, full_matrices=least > len(differences))
    covered = sizes.square().cumsum(0) / sizes.square().sum()
    return directions[: max(least, int((covered < _NATURAL_VARIANCE).sum()) + 1)].T


def fitted(
    engine: Engine,
    finding: Swaps,
    tuning: Swaps,
    frames: Bases,
    starts: Iterable[Bases],
    steps: int,
    seed: int,
    advance: Advance = ignore,
) -> Bases:
    """Fit a subspace within each part's frame, from the best of some starts, in at most so many steps."""

    def spanned(coordinates: Bases) -> Bases:
        return {part: frames[part] @ torch.linalg.qr(own).Q for part, own in coordinates.items()}

    def scored(coordinates: Bases) -> tuple[float, Bases]:
        orthonormal = {part: torch.linalg.qr(own.detach()).Q for part, own in coordinates.items()}
        return float(tuning.leads(engine, within(spanned(orthonormal))).sigmoid().mean()), orthonormal

    tried = (scored({part: frames[part].T @ basis for part, basis in start.items()}) for start in starts)
    best_score, best = max(tried, key=itemgetter(0))
    free = {part: own.clone().requires_grad_() for part, own in best.items()}
    optimizer = torch.optim.Adam([{"params": own, "lr": _TURN / len(own) ** 0.5} for own in free.values()])
    halving = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    rng = random.Random(seed)
    for done in range(0, steps, _STEPS_BETWEEN_SCORES):
        for _ in range(min(_STEPS_BETWEEN_SCORES, steps - done)):
            optimizer.zero_grad()
            finding.backward(engine, lambda: within(spanned(free)), _LESSONS_IN_A_STEP, rng)
            require_finite_gradients(free.values())
            optimizer.step()
            advance(1 / steps)
        score, reached = scored(free)
        if score < _RISE * best_score:
            halving.step()
        if score > best_score:
            best_score, best = score, reached
        if halving.last_epoch == _MOST_STALLS:
            break
    return spanned(best)
