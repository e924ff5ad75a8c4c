"""Learning and testing the subspace whose swap gives the targets, with the model frozen (distributed alignment search).

1. To first order, swapping a direction u raises the targets' lead by (g·u)(d·u), where g is its gradient and d is the
   source's activation minus the base's. So the best directions are the leading eigenvectors of the mean of g dᵀ, made
   symmetric. One backward pass gives them for every site.
2. The directions between the means of the variable's values are another start, and the better of the two is taken.
3. Adam goes on from there, and QR keeps the basis orthonormal.
"""

import random
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from carrylens.batching import grouped
from carrylens.engine.core import Engine
from carrylens.engine.held import Vectors
from carrylens.engine.linear import only_logits_of
from carrylens.errors import CarrylensError
from carrylens.methods.patching.pairs import Where
from carrylens.methods.patching.table import described
from carrylens.methods.patching.tokens import TokenizedTask
from carrylens.methods.variables.swaps import Move, Swaps
from carrylens.progress import Advance, ignore
from carrylens.sites import Component
from carrylens.tasks.task import Task

if TYPE_CHECKING:
    from carrylens.methods.model import Model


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


BasisArray = Annotated[np.ndarray, "width rank"]
_USUAL_RANKS = (1, 8)
_MOST_USUAL_RANK = 16
_SEARCHED = ("residual", "attention", "mlp")
# If a rival gives the target this often, the pairs cannot tell it from the variable.
_MOST_FOR_A_RIVAL = 0.8
_PAIRS_FOR_A_RIVAL = 128


class Interchanges:
    """The recorded pairs on which subspaces are fitted and tested.

    Without `components`, it records every residual, attention block and MLP. If `like` has all its texts, they are
    not recorded again.
    """

    def __init__(
        self,
        model: "Model",
        task: Task,
        at: Where = "last",
        components: Sequence[str] = (),
        like: "Interchanges | None" = None,
    ) -> None:
        self._measured = model._measured
        self._task = TokenizedTask.of(task, model._source)

        def record(engine: Engine) -> tuple[list[Component], Swaps]:
            sites = [site for site in _SEARCHED if site not in engine.anatomy.faults]
            parts = list(map(Component.parse, components)) or [
                each for site in sites for each in engine.anatomy.components(site)
            ]
            if like is None:
                return parts, Swaps.record(engine, self._task.checked(engine), at, parts)
            # These texts were checked with their true answers, and a control's answers are meant to be unlikely.
            return parts, Swaps.record(engine, self._task.distinct(engine), at, parts, like._swaps.held)

        self._parts, self._swaps = self._measured(record)
        self._guesses: dict[Component, tuple[torch.Tensor, torch.Tensor]] = {}

    def width(self, component: str) -> int:
        return self._swaps.held.activations(self._swaps.bases[:1], Component.parse(component)).shape[1]

    def require_telling(self) -> None:
        """Refuse pairs on which doing nothing, or a constant push, would do as well as any swap."""
        swaps = self._swaps.thinned(_PAIRS_FOR_A_RIVAL)
        untouched = self._measured(lambda engine: swaps.outcomes(engine, self._parts[-1], nothing))
        commonest = max(map(len, grouped(swaps.pairs, lambda pair: pair.targets).values()))
        shares = {
            "the base gives its target without any swap": untouched["right"].mean(),
            "the target is one and the same": commonest / len(swaps.pairs),
        }
        for rival, share in shares.items():
            if share > _MOST_FOR_A_RIVAL:
                raise CarrylensError(
                    f"These pairs cannot show a variable: in {share:.0%} of them {rival}. The target is what the base "
                    "should answer once it has the source's value. Let the two texts differ in other things too, and "
                    "swap the value in both directions."
                )

    def nominate(self, rank: int) -> pd.Series:
        """Return, by component, how much its best subspace is expected to help, to first order."""
        self._guess(self._parts, rank)
        gains = {str(part): float(self._guesses[part][1][:rank].sum()) for part in self._parts}
        return pd.Series(gains).sort_values(ascending=False, kind="stable")

    @property
    def likely_ranks(self) -> list[int]:
        """A variable of so many values needs at most one direction fewer. Only sums say how many it has."""
        known = self._task.task.columns.get("value")
        return list(_USUAL_RANKS) if known is None else [max(1, known.nunique() - 1)]

    def fit(
        self,
        component: str,
        rank: int,
        steps: int,
        seed: int,
        advance: Advance = ignore,
        start: BasisArray | None = None,
    ) -> BasisArray:
        """Fit a subspace, starting from the better of two bases: that between the values' means, and the `start`, or
        else a gradient's.
        """
        part = Component.parse(component)
        if start is None:
            self._guess([part], rank)
        guess = self._guesses[part][0][:, :rank] if start is None else torch.tensor(start)
        means = torch.tensor(self.between_means(component, rank))

        def learn(engine: Engine) -> torch.Tensor:
            with only_logits_of(engine.model, self._swaps.contenders):
                first = better_start(engine, self._swaps, part, guess, means)
                return fitted(engine, self._swaps, part, first, steps, seed, advance)

        return self._measured(learn).numpy()

    def between_means(self, component: str, rank: int) -> BasisArray:
        """Return the directions in which the sources of the variable's values, or else of the targets, differ."""
        swaps = self._swaps
        known = self._task.task.columns.get("value")
        values = grouped(swaps.pairs, lambda pair: pair.targets if known is None else known[pair.number])
        sources = swaps.held.activations(swaps.sources, Component.parse(component))
        return between_means(sources, values, rank).numpy()

    def where_texts_vary(self, component: str, basis: BasisArray) -> BasisArray:
        return where_texts_vary(self._swaps.differences(Component.parse(component)), torch.tensor(basis)).numpy()

    def test(
        self, component: str, swapped: BasisArray | Literal["nothing", "whole"] | int, seed: int = 0
    ) -> pd.DataFrame:
        """Say whether each pair comes out `right`, and on `top`. A number stands for random subspaces of that rank."""
        move: Move
        if isinstance(swapped, np.ndarray):
            move = projecting(torch.tensor(swapped))
        elif isinstance(swapped, int):
            move = random_subspaces(self.width(component), swapped, seed)
        else:
            move = everything if swapped == "whole" else nothing
        outcomes = self._measured(lambda engine: self._swaps.outcomes(engine, Component.parse(component), move))
        return described(self._task, self._swaps.pairs).join(outcomes)

    def _guess(self, parts: Sequence[Component], rank: int) -> None:
        if wanted := [part for part in parts if part not in self._guesses or len(self._guesses[part][1]) < rank]:
            self._guesses |= self._measured(partial(self._first_guesses, wanted, max(rank, _MOST_USUAL_RANK)))

    def _first_guesses(
        self, parts: Sequence[Component], rank: int, engine: Engine
    ) -> dict[Component, tuple[torch.Tensor, torch.Tensor]]:
        with only_logits_of(engine.model, self._swaps.contenders):
            return first_guesses(engine, self._swaps, parts, rank)
