"""Finding a small set of whole heads or neurons whose swap gives the targets. No direction is fitted.

1. Each part is swapped by a share between 0 and 1. Adam learns the shares, and each costs a little.
2. The parts whose share ends above a half are nominated.
3. They are swapped whole on the tuning pairs, and any that the others can do without is dropped.
"""

import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated

import torch
from torch import Tensor

from carrylens.batching import even_chunks
from carrylens.engine.core import Engine, Item
from carrylens.engine.devices import require_finite_gradients
from carrylens.methods.variables.swaps import Move, Moves, Swaps
from carrylens.progress import Advance, ignore
from carrylens.sites import EVERY, MANY, Component

# For each layer, how far each of its parts is swapped, in all pairs alike or in each of several draws.
Shares = Mapping[Component, Annotated[Tensor, "draws parts"]]
STEPS = 45
HEAD_COST = 0.02
_RATE = 0.35
_LESSONS_IN_A_STEP = 20
# For each site, what a part costs in the loss, and how many are nominated at most.
_COSTS = {"head": (HEAD_COST, 32), **dict.fromkeys(MANY, (0.002, 256))}
_FIRST_LOGIT = -1.0
# A layer whose logits have all fallen below this is left alone, so that later passes can start above it.
_GIVEN_UP = -3.0
# Dropping parts may cost this much of the best probability.
_SLACK = 0.01


def by_shares(shares: Shares) -> Moves:
    """Return the moves that swap each layer's parts by these shares. The pairs take turns among several draws."""

    def moving(own: Annotated[Tensor, "draws parts"]) -> Move:
        def move(differences: Tensor, batch: list[int]) -> Tensor:
            weights = own[[index % len(own) for index in batch]].to(differences)
            return (differences.unflatten(1, (own.shape[1], -1)) * weights[..., None]).flatten(1)

        return move

    return {layer: moving(own) for layer, own in shares.items()}


def wholly(engine: Engine, *draws: Iterable[Component]) -> Shares:
    """Return a share of 1 for each part of each draw."""
    shares: dict[Component, Tensor] = {}
    for number, parts in enumerate(draws):
        for part in parts:
            none = torch.zeros(len(draws), engine.anatomy.width(*part[:2]))
            own = shares.setdefault(part._replace(head=EVERY), none)
            own[number, slice(None) if part.head == EVERY else part.head] = 1
    return shares


def nominated(
    engine: Engine,
    layers: Sequence[Component],
    backward: Callable[[Callable[[], Shares]], None],
    steps: int = STEPS,
    advance: Advance = ignore,
) -> list[Component]:
    """Return the parts of these layers that a learnt mask keeps, the surest first. There is always one.

    `backward` is given a function that makes the shares, and adds the gradient of a loss to them.
    """
    cost, most = _COSTS[layers[0].site]
    widths = {layer: engine.anatomy.width(*layer[:2]) for layer in layers}
    logits = {layer: torch.full((1, width), _FIRST_LOGIT, requires_grad=True) for layer, width in widths.items()}
    optimizer = torch.optim.Adam(logits.values(), _RATE)

    def shares() -> Shares:
        highest = {layer: float(own.detach().max()) for layer, own in logits.items()}
        bar = min(_GIVEN_UP, max(highest.values()))
        return {layer: own.sigmoid() for layer, own in logits.items() if highest[layer] >= bar}

    for _ in range(steps):
        optimizer.zero_grad()
        backward(shares)
        with torch.enable_grad():
            (cost * torch.cat(list(shares().values()), 1).sum()).backward()
        require_finite_gradients(optimizer.param_groups[0]["params"])
        optimizer.step()
        advance(1 / steps)
    found = {
        layer._replace(head=at): logit for layer, own in logits.items() for at, logit in enumerate(own[0].tolist())
    }
    first, *others = sorted(found, key=found.__getitem__, reverse=True)[:most]
    return [first, *(part for part in others if found[part] > 0)]


def pruned(parts: Sequence[Item], scored: Callable[[Sequence[Item]], float], slack: float = _SLACK) -> list[Item]:
    """Drop parts, the last first, until none can go. Many are tried in blocks, which grow smaller."""
    kept = list(parts)
    best = scored(kept)
    size = max(1, len(kept) // 8)
    while True:
        before = len(kept)
        for block in even_chunks(kept[::-1], size):
            rest = [part for part in kept if part not in block]
            if rest and (score := scored(rest)) >= best - slack:
                kept, best = rest, max(best, score)
        if size == 1 and len(kept) == before:
            return kept
        size = max(1, size // 2)


def chosen(
    engine: Engine, finding: Swaps, tuning: Swaps, layers: Sequence[Component], steps: int, seed: int, advance: Advance
) -> list[Component]:
    """Return the parts of these layers that hold the variable, in the order of the model."""
    rng = random.Random(seed)

    def backward(shares: Callable[[], Shares]) -> None:
        finding.backward(engine, lambda: by_shares(shares()), _LESSONS_IN_A_STEP, rng)

    def chance(parts: Sequence[Component]) -> float:
        return float(tuning.leads(engine, by_shares(wholly(engine, parts))).sigmoid().mean())

    return sorted(pruned(nominated(engine, layers, backward, steps, advance), chance))
