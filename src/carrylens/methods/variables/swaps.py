"""A set of pairs whose texts are recorded once, on which any subspace can then be swapped.

A swap gives the base the source's coordinates in a subspace of one activation, at one token. Answers are judged whole:
the base is followed by each start of each answer, and the tokens' log-probabilities are added up.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

import pandas as pd
import torch
from torch import Tensor

from carrylens.batching import shared_length
from carrylens.engine.core import Engine, Tokens
from carrylens.engine.devices import Purpose
from carrylens.engine.edits import Patch
from carrylens.engine.held import Logits, RecordedTexts, Spot, Vectors, adding
from carrylens.errors import NoSuchPlace
from carrylens.methods.patching.agreement import require_agreement
from carrylens.methods.patching.pairs import TokenPair, Where
from carrylens.sites import Component

# From what the source has minus what the base has, and the indices of those pairs, to what is added to the base.
Move = Callable[[Vectors, list[int]], Vectors]


@dataclass(frozen=True)
class Swaps:
    """Each of the `bases` goes on with the tokens that all its answers start with, so the next one tells them apart."""

    pairs: Sequence[TokenPair]
    held: RecordedTexts
    bases: Sequence[Spot]
    sources: Sequence[Spot]

    @classmethod
    def record(
        cls,
        engine: Engine,
        pairs: Sequence[TokenPair],
        where: Where,
        parts: Sequence[Component],
        held: RecordedTexts | None = None,
    ) -> "Swaps":
        """Record the pairs at the last token of the place.

        Pairs that lack it are left out. Texts that are `held` are not run again.
        """
        if not (pairs := [pair for pair in pairs if pair.at(where)]):
            raise NoSuchPlace(f"No pair has the place {where} in both texts. Give last, a position, or a span.")
        bases = [Spot(pair.base + _common_start(pair), pair.at(where)[-1]) for pair in pairs]
        sources = [Spot(pair.source, pair.counterparts[at] or 0) for pair, (_, at) in zip(pairs, bases, strict=True)]
        spots = [*bases, *sources, *(spot for _, spot in _steps(pairs, bases))]
        if held is None or not held.has(spots, parts):
            require_agreement(engine, parts)
            held = RecordedTexts.record(engine, spots, parts)
        return cls(pairs, held, bases, sources)

    def thinned(self, most: int) -> "Swaps":
        """Return the swaps with a fixed random choice of its pairs."""
        kept = sorted(random.Random(0).sample(range(len(self.pairs)), min(most, len(self.pairs))))
        pairs, bases, sources = ([own[at] for at in kept] for own in (self.pairs, self.bases, self.sources))
        return Swaps(pairs, self.held, bases, sources)  # type: ignore[arg-type]

    def differences(self, part: Component, first: int | None = None) -> Vectors:
        return self.held.activations(self.sources[:first], part) - self.held.activations(self.bases[:first], part)

    def batches(self, engine: Engine, purpose: Purpose, indices: Sequence[int] | None = None) -> Iterator[list[int]]:
        return self.held.batches(engine, self.bases, purpose, indices)

    def resumed(self, engine: Engine, batch: list[int], added: dict[Component, Vectors]) -> Logits:
        """Return the logits of a batch's bases, with these vectors added to these parts."""
        spots = [self.bases[index] for index in batch]
        patches = [adding(engine, part, spots[0].position, vectors) for part, vectors in added.items()]
        return self.held.resumed(engine, spots, patches)

    def outcomes(self, engine: Engine, part: Component, move: Move) -> pd.DataFrame:
        """Return whether each swap makes a target the `top` answer, and whether it is `right`.

        It is right if a target is likelier than every foil, or in a pair without foils, if it is the top answer.
        """
        differences = self.differences(part)
        indices, spots = zip(*_steps(self.pairs, self.bases), strict=True)
        answers = sorted({token for pair in self.pairs for answer in pair.targets + pair.foils for token in answer})

        def editing(batch: list[int], position: int) -> list[Patch]:
            own = [indices[step] for step in batch]
            return [adding(engine, part, position, move(differences[own], own))]

        def read(logits: Logits, _: list[int]) -> Annotated[Tensor, "steps answers_and_best"]:
            logs = logits.log_softmax(1)
            return torch.cat([logs[:, answers], logs.amax(1, keepdim=True)], 1)

        found = self.held.under(engine, spots, editing, read).numpy()
        rows = {(index, spot.text): row for index, spot, row in zip(indices, spots, found, strict=True)}
        columns = {token: column for column, token in enumerate(answers)}

        def judged(index: int, answer: Tokens) -> tuple[float, bool]:
            """Return the answer's log-probability, and whether greedy decoding writes it."""
            steps = [rows[index, self.pairs[index].base + answer[:at]] for at in range(len(answer))]
            logs = [row[columns[token]] for row, token in zip(steps, answer, strict=True)]
            return sum(logs), all(own == row[-1] for own, row in zip(logs, steps, strict=True))

        table = []
        for index, pair in enumerate(self.pairs):
            chances, are_top = zip(*(judged(index, target) for target in pair.targets), strict=True)
            rivals = [judged(index, foil)[0] for foil in pair.foils if foil not in pair.targets]
            table.append({"right": max(chances) > max(rivals) if rivals else any(are_top), "top": any(are_top)})
        return pd.DataFrame(table)

    @cached_property
    def contenders(self) -> list[int]:
        """Return the tokens that a fit need weigh: the answers, and those that the model would write instead."""
        return sorted(self.held.likely.union(*(each for pair in self.pairs for each in (*pair.targets, *pair.foils))))

    def margins(self, logits: Logits, batch: Sequence[int]) -> Annotated[Tensor, "pairs"]:
        """Return the targets' lead over the other contenders, at the token where a pair's answers part.

        A lead over the foils alone is won by spoiling the foil, which need not make the target any likelier.
        """
        is_target = torch.zeros(logits.shape, dtype=torch.bool)
        for row, index in enumerate(batch):
            pair = self.pairs[index]
            at = len(_common_start(pair))
            is_target[row, [target[at] for target in pair.targets]] = True
        logits = logits[:, self.contenders]
        is_target = is_target[:, self.contenders].to(logits.device)
        for_targets = logits.masked_fill(~is_target, -torch.inf).logsumexp(1)
        return for_targets - logits.masked_fill(is_target, -torch.inf).logsumexp(1)


def _common_start(pair: TokenPair) -> Tokens:
    """Return the tokens that all of a pair's answers start with, short of the last token of any."""
    if not pair.foils:
        return ()
    return pair.targets[0][: shared_length([answer[:-1] for answer in pair.targets + pair.foils])]


def _steps(pairs: Sequence[TokenPair], bases: Sequence[Spot]) -> list[tuple[int, Spot]]:
    """List the texts that judge whole answers, each with its pair's index: a base with each start of each answer."""
    steps = [
        (index, Spot(pair.base + answer[:at], base.position))
        for index, (pair, base) in enumerate(zip(pairs, bases, strict=True))
        for answer in pair.targets + pair.foils
        for at in range(len(answer))
    ]
    return list(dict.fromkeys(steps))
