"""The public way to search for a variable, and to test any parts by swapping them (interchange interventions)."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch

from carrylens.batching import grouped
from carrylens.engine.core import Engine
from carrylens.engine.held import Vectors
from carrylens.errors import CarrylensError
from carrylens.methods.patching.agreement import require_agreement
from carrylens.methods.patching.pairs import Where
from carrylens.methods.patching.table import described
from carrylens.methods.patching.tokens import TokenizedTask
from carrylens.methods.variables import fits, masks
from carrylens.methods.variables.subspace import Directions
from carrylens.methods.variables.swaps import Moves, Swaps
from carrylens.progress import Advance, ignore
from carrylens.sites import EVERY, Component, Head, other_heads
from carrylens.tasks.task import Task

if TYPE_CHECKING:
    from carrylens.methods.model import Model

# Whole parts by name, and subspaces.
Swapped = Sequence[str | Directions]
_SEARCHED = ("residual", "attention", "mlp")
_MOST_USUAL_RANK = 32
_PAIRS_FOR_A_FRAME = 512


class Interchanges:
    """A task's pairs, recorded once, on which a variable is searched for or tested.

    It records the `components`, which may have stars, or else every residual, attention block and MLP. Texts that
    `like` has are not recorded again. Each search is scored on the pairs of another, `tuning`.
    """

    def __init__(
        self,
        model: "Model",
        task: Task,
        at: Where = "last",
        components: Sequence[str] = (),
        like: Any = None,
    ) -> None:
        self._measured = model._measured
        self._task = TokenizedTask.of(task, model._source)

        def record(engine: Engine) -> tuple[list[Component], Swaps]:
            usual = [Component(site, EVERY) for site in _SEARCHED if site not in engine.anatomy.faults]
            parts = engine.in_each_layer([Component.parse(name, stars=True) for name in components] or usual)
            require_agreement(engine, [Component(*part[:2]) for part in parts])
            if like is None:
                return parts, Swaps.record(engine, self._task.checked(engine), at, parts)
            # The first texts were checked with their true answers, and a control's answers are meant to be unlikely.
            return parts, Swaps.record(engine, self._task.distinct(engine), at, parts, like._held)

        self._parts, self._swaps = self._measured(record)
        self._held = self._swaps.held
        self._guesses: dict[Component, tuple[torch.Tensor, torch.Tensor]] = {}

    def width(self, component: str) -> int:
        """Return how many numbers a recorded part has."""
        return self._swaps.differences(Component.parse(component, stars=True), [0]).shape[1]

    def nominate(self, rank: int) -> pd.Series:
        """Return, by component, how much its best subspace is expected to help, to first order."""
        self._guess(self._parts, rank)
        gains = {str(part): float(self._guesses[part][1][:rank].sum()) for part in self._parts}
        return pd.Series(gains).sort_values(ascending=False, kind="stable")

    def fit(
        self,
        component: str,
        rank: int,
        tuning: "Interchanges",
        steps: int = 200,
        seed: int = 0,
        advance: Advance = ignore,
    ) -> Directions:
        """Fit a subspace of one component, until its score on the tuning pairs stops rising or the `steps` run out."""
        part = Component.parse(component)
        self._guess([part], rank)
        guess = self._guesses[part][0][:, :rank]
        # A frame no larger than the subspace would leave the fit no choice.
        frame = fits.where_texts_vary(self._differences(part), least=2 * rank)
        by_value = self._by_value(part)
        others = fits.between_means(*by_value, rank), fits.predicting(*by_value, frame, rank)
        # A variable of few values gives too few directions, so the guess fills them up.
        starts = [{part: torch.cat([start, guess], 1)[:, :rank]} for start in (*others, guess)]
        return self._fitted(tuning, {part: frame}, starts, steps, seed, advance)[0]

    def fit_inside(self, parts: Swapped, tuning: "Interchanges", steps: int = 200, seed: int = 0) -> list[Directions]:
        """Fit subspaces inside some heads or neurons, or a subspace's component, with as many directions as follow the
        variable.
        """
        wholes = [each.part if isinstance(each, Directions) else Component.parse(each) for each in parts]
        moves = masks.by_shares(self._measured(lambda engine: masks.wholly(engine, wholes)))
        inside = {layer: move(self._differences(layer), [0]) for layer, move in moves.items()}
        frames = {layer: fits.where_texts_vary(own) for layer, own in inside.items()}
        start = {layer: fits.mostly_of(*self._by_value(layer), frame) for layer, frame in frames.items()}
        start = {layer: basis for layer, basis in start.items() if basis.numel()}
        return self._fitted(tuning, frames, [start or {layer: frames[layer][:, :1] for layer in frames}], steps, seed)

    def choose(
        self, site: str, tuning: "Interchanges", steps: int = masks.STEPS, seed: int = 0, advance: Advance = ignore
    ) -> list[str]:
        """Return a small set of the recorded parts of the site `head` or `neuron`, none of which can be dropped."""
        layers = [part for part in self._parts if part.site == site]
        search = partial(masks.chosen, finding=self._swaps, tuning=tuning._swaps, layers=layers, steps=steps)
        return list(map(str, self._measured(partial(search, seed=seed, advance=advance))))

    def between_means(self, component: str, rank: int) -> Directions:
        """Return the directions in which the sources of the variable's values, or else of the targets, differ."""
        return Directions(component, fits.between_means(*self._by_value(Component.parse(component)), rank).numpy())

    def test(self, parts: Swapped = (), beside: Sequence[tuple["Interchanges", Swapped]] = ()) -> pd.DataFrame:
        """Swap these parts, and say whether each pair's target comes out `right`, and on `top`, and what it `wrote`.

        Each task `beside` it has the same bases, and swaps its own parts from its own sources at the same time.
        """

        def outcomes(engine: Engine) -> pd.DataFrame:
            others = [(other._swaps, _moves(engine, own)) for other, own in beside]
            return self._swaps.outcomes(engine, _moves(engine, parts), others)

        if any(
            [pair.base for pair in other._swaps.pairs] != [pair.base for pair in self._swaps.pairs]
            for other, _ in beside
        ):
            raise CarrylensError("Swaps that are made together need the same bases, in the same order. Give those.")
        return self._described(self._measured(outcomes))

    def test_random(self, parts: Swapped, seed: int = 0) -> pd.DataFrame:
        """Swap random subspaces of the same rank instead, or as many other heads or neurons of the same layers."""

        def outcomes(engine: Engine) -> pd.DataFrame:
            moves = {
                each.part: fits.random_subspaces(len(each.basis), each.rank, seed)
                for each in parts
                if not isinstance(each, str)
            }
            if named := [Component.parse(each) for each in parts if isinstance(each, str)]:
                others = other_heads([Head(*part[1:]) for part in named], engine.anatomy.width(*named[0][:2]), seed)
                draws = ([Component(named[0].site, *each) for each in draw] for draw in others)
                moves |= masks.by_shares(masks.wholly(engine, *draws))
            return self._swaps.outcomes(engine, moves)

        return self._described(self._measured(outcomes))

    def _described(self, outcomes: pd.DataFrame) -> pd.DataFrame:
        pairs = self._swaps.pairs
        after = self._task.encoder.after
        targets = [after(pair.base[-1:], pair.targets[0]) for pair in pairs]
        written = [
            after(pair.base[-1:], (token,)) for pair, token in zip(pairs, outcomes.pop("next_token"), strict=True)
        ]
        return described(self._task, pairs).assign(target=targets, wrote=written).join(outcomes)

    def _differences(self, part: Component) -> Vectors:
        return self._swaps.differences(part, range(min(len(self._swaps.pairs), _PAIRS_FOR_A_FRAME)))

    def _by_value(self, part: Component) -> tuple[Vectors, list[list[int]]]:
        """Return the activations of the distinct sources, and their indices for each value, or each target."""
        known = self._task.task.columns.get("value")
        values = {
            source: pair.targets if known is None else known[pair.number]
            for source, pair in zip(self._swaps.sources, self._swaps.pairs, strict=True)
        }
        return self._swaps.held.activations(list(values), part), list(grouped(values.values(), repr).values())

    def _fitted(self, tuning: "Interchanges", frames: fits.Bases, starts: list[Any], *how: Any) -> list[Directions]:
        bases = self._measured(lambda engine: fits.fitted(engine, self._swaps, tuning._swaps, frames, starts, *how))
        return [Directions(str(part), basis.numpy()) for part, basis in bases.items()]

    def _guess(self, parts: Sequence[Component], rank: int) -> None:
        if wanted := [part for part in parts if part not in self._guesses or len(self._guesses[part][1]) < rank]:
            most = max(rank, _MOST_USUAL_RANK)
            self._guesses |= self._measured(lambda engine: fits.first_guesses(engine, self._swaps, wanted, most))


def _moves(engine: Engine, parts: Swapped) -> Moves:
    named = [Component.parse(each, stars=True) for each in parts if isinstance(each, str)]
    bases = {each.part: torch.tensor(each.basis) for each in parts if not isinstance(each, str)}
    return {**fits.within(bases), **masks.by_shares(masks.wholly(engine, named))}
