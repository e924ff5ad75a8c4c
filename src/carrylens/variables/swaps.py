"""A set of pairs whose texts are recorded once, on which any subspace can then be swapped.

A swap gives the base the source's coordinates in a subspace of one activation, at one token.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

import torch
from torch import Tensor

from carrylens.engine.budget import Purpose
from carrylens.engine.core import Engine
from carrylens.engine.edits import Patch
from carrylens.engine.held import Held, Logits, Spot, Vectors, adding
from carrylens.errors import CarrylensError
from carrylens.patching.agreement import require_agreement
from carrylens.patching.pairs import TokenPair, Where
from carrylens.sites import Component

# From what the source has minus what the base has, and the indices of those pairs, to what is added to the base.
Move = Callable[[Vectors, list[int]], Vectors]


@dataclass(frozen=True)
class Swaps:
    pairs: Sequence[TokenPair]
    held: Held
    bases: Sequence[Spot]
    sources: Sequence[Spot]

    @classmethod
    def record(
        cls,
        engine: Engine,
        pairs: Sequence[TokenPair],
        where: Where,
        parts: Sequence[Component],
        held: Held | None = None,
    ) -> "Swaps":
        """At the last token of the place. Pairs that lack it are left out. Texts that are `held` are not run again."""
        if not (pairs := [pair for pair in pairs if pair.at(where)]):
            raise CarrylensError(f"No pair has the place {where} in both texts. Give last, a position, or a span.")
        bases = [Spot(pair.base, pair.at(where)[-1]) for pair in pairs]
        sources = [Spot(pair.source, pair.counterparts[at] or 0) for pair, (_, at) in zip(pairs, bases, strict=True)]
        if held is None or not held.has([*bases, *sources], parts):
            require_agreement(engine, parts)
            held = Held.record(engine, [*bases, *sources], parts)
        return cls(pairs, held, bases, sources)

    def thinned(self, most: int) -> "Swaps":
        """With a fixed random choice of its pairs."""
        kept = sorted(random.Random(0).sample(range(len(self.pairs)), min(most, len(self.pairs))))
        pairs, bases, sources = ([own[at] for at in kept] for own in (self.pairs, self.bases, self.sources))
        return Swaps(pairs, self.held, bases, sources)  # type: ignore[arg-type]

    def differences(self, part: Component, first: int | None = None) -> Vectors:
        return self.held.activations(self.sources[:first], part) - self.held.activations(self.bases[:first], part)

    def batches(self, engine: Engine, purpose: Purpose, indices: Sequence[int] | None = None) -> Iterator[list[int]]:
        return self.held.batches(engine, self.bases, purpose, indices)

    def resumed(self, engine: Engine, batch: list[int], added: dict[Component, Vectors]) -> Logits:
        """The logits of a batch's bases, with these vectors added to these parts."""
        spots = [self.bases[index] for index in batch]
        patches = [adding(engine, part, spots[0].position, vectors) for part, vectors in added.items()]
        return self.held.resumed(engine, spots, patches)

    def outcomes(self, engine: Engine, part: Component, move: Move) -> Annotated[Tensor, "pairs"]:
        """Whether each pair's swap gives its target."""
        differences = self.differences(part)

        def editing(batch: list[int], position: int) -> list[Patch]:
            return [adding(engine, part, position, move(differences[batch], batch))]

        return self.held.under(engine, self.bases, editing, self.are_right)

    def untouched(self, engine: Engine) -> tuple[list[int], list[bool]]:
        """The token that the model writes after each source, and whether each base gives its target already."""
        written = self.held.under(engine, self.sources, lambda *_: (), lambda logits, _: logits.argmax(1))
        return written.tolist(), self.held.under(engine, self.bases, lambda *_: (), self.are_right).tolist()

    @cached_property
    def contenders(self) -> list[int]:
        """The tokens that a fit need weigh: the answers, and those that the model would write instead."""
        return sorted(self.held.likely.union(each[0] for pair in self.pairs for each in (*pair.targets, *pair.foils)))

    def margins(self, logits: Logits, batch: Sequence[int]) -> Annotated[Tensor, "pairs"]:
        """The targets' lead over the foils, or without foils over the other contenders. Only first tokens count."""
        targets, rivals = self._sides(logits, batch, self.contenders)
        return targets.logsumexp(1) - rivals.logsumexp(1)

    def are_right(self, logits: Logits, batch: Sequence[int]) -> Annotated[Tensor, "pairs"]:
        targets, rivals = self._sides(logits, batch, slice(None))
        return targets.amax(1) > rivals.amax(1)

    def _sides(self, logits: Logits, batch: Sequence[int], tokens: list[int] | slice) -> list[Tensor]:
        """These tokens' logits with only the targets, and with only the foils, or without foils all others."""
        is_target = torch.zeros(logits.shape, dtype=torch.bool)
        is_rival = torch.zeros_like(is_target)
        for row, index in enumerate(batch):
            pair = self.pairs[index]
            is_rival[row, [foil[0] for foil in pair.foils] or slice(None)] = True
            is_target[row, [target[0] for target in pair.targets]] = True
        logits = logits[:, tokens]
        is_target = is_target[:, tokens].to(logits.device)
        is_rival = is_rival[:, tokens].to(logits.device) & ~is_target
        return [logits.masked_fill(~own, -torch.inf) for own in (is_target, is_rival)]
