"""Learning and testing subspaces on one set of pairs. The experiment on a variable measures with nothing else."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Literal

import numpy as np
import pandas as pd
import torch

from carrylens.batching import grouped
from carrylens.engine.core import Engine, Outcome
from carrylens.engine.linear import only_logits_of
from carrylens.engine.loading import Source, open_engine
from carrylens.errors import CarrylensError
from carrylens.methods.patching.pairs import Where
from carrylens.methods.patching.table import described
from carrylens.methods.patching.tokens import TokenizedTask
from carrylens.methods.variables import fitting
from carrylens.methods.variables.swaps import Move, Swaps
from carrylens.progress import Advance, ignore
from carrylens.sites import Component
from carrylens.tasks.task import Task

Basis = Annotated[np.ndarray, "width rank"]
_USUAL_RANKS = (1, 8)
_MOST_USUAL_RANK = 16
_SEARCHED = ("residual", "attention", "mlp")
# If a rival gives the target this often, the pairs cannot tell it from the variable.
_MOST_FOR_A_RIVAL = 0.8
_PAIRS_FOR_A_RIVAL = 128


class Interchanges:
    """The recorded pairs on which subspaces are fitted and tested.

    Without `components`, it records every residual, attention block and MLP.
    """

    def __init__(
        self, source: Source, task: Task, at: Where, components: Sequence[str], like: "Interchanges | None" = None
    ) -> None:
        self._source = source
        self._task = TokenizedTask.of(task, source)

        def record(engine: Engine) -> tuple[list[Component], Swaps]:
            sites = [site for site in _SEARCHED if site not in engine.anatomy.faults]
            parts = list(map(Component.parse, components)) or [
                each for site in sites for each in engine.anatomy.components(site)
            ]
            if like is None:
                return parts, Swaps.record(engine, self._task.checked(engine), at, parts)
            # These texts were checked with their true answers, and a control's answers are meant to be unlikely.
            return parts, Swaps.record(engine, self._task.distinct(engine), at, parts, like._swaps.held)

        self._parts, self._swaps = _on(self._source, record)
        self._guesses: dict[Component, tuple[torch.Tensor, torch.Tensor]] = {}

    def width(self, component: str) -> int:
        return self._swaps.held.activations(self._swaps.bases[:1], Component.parse(component)).shape[1]

    def require_telling(self) -> None:
        """Refuse pairs on which doing nothing, or a constant push, would do as well as any swap."""
        swaps = self._swaps.thinned(_PAIRS_FOR_A_RIVAL)
        untouched = _on(self._source, lambda engine: swaps.outcomes(engine, self._parts[-1], fitting.nothing))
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
        self, component: str, rank: int, steps: int, seed: int, advance: Advance = ignore, start: Basis | None = None
    ) -> Basis:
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
                first = fitting.better_start(engine, self._swaps, part, guess, means)
                return fitting.fitted(engine, self._swaps, part, first, steps, seed, advance)

        return _on(self._source, learn).numpy()

    def between_means(self, component: str, rank: int) -> Basis:
        """Return the directions in which the sources of the variable's values, or else of the targets, differ."""
        swaps = self._swaps
        known = self._task.task.columns.get("value")
        values = grouped(swaps.pairs, lambda pair: pair.targets if known is None else known[pair.number])
        sources = swaps.held.activations(swaps.sources, Component.parse(component))
        return fitting.between_means(sources, values, rank).numpy()

    def where_texts_vary(self, component: str, basis: Basis) -> Basis:
        return fitting.where_texts_vary(
            self._swaps.differences(Component.parse(component)), torch.tensor(basis)
        ).numpy()

    def test(self, component: str, swapped: Basis | Literal["nothing", "whole"] | int, seed: int = 0) -> pd.DataFrame:
        """Say whether each pair comes out `right`, and on `top`. A number stands for random subspaces of that rank."""
        move: Move
        if isinstance(swapped, np.ndarray):
            move = fitting.projecting(torch.tensor(swapped))
        elif isinstance(swapped, int):
            move = fitting.random_subspaces(self.width(component), swapped, seed)
        else:
            move = fitting.everything if swapped == "whole" else fitting.nothing
        outcomes = _on(self._source, lambda engine: self._swaps.outcomes(engine, Component.parse(component), move))
        return described(self._task, self._swaps.pairs).join(outcomes)

    def _guess(self, parts: Sequence[Component], rank: int) -> None:
        if wanted := [part for part in parts if part not in self._guesses or len(self._guesses[part][1]) < rank]:
            self._guesses |= _on(self._source, partial(self._first_guesses, wanted, max(rank, _MOST_USUAL_RANK)))

    def _first_guesses(
        self, parts: Sequence[Component], rank: int, engine: Engine
    ) -> dict[Component, tuple[torch.Tensor, torch.Tensor]]:
        with only_logits_of(engine.model, self._swaps.contenders):
            return fitting.first_guesses(engine, self._swaps, parts, rank)


def _on(source: Source, measure: Callable[[Engine], Outcome]) -> Outcome:
    with open_engine(source) as engine:
        return engine.budget.within(lambda: measure(engine))
