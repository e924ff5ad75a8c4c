"""A set of pairs whose texts are recorded once, on which any part can then be swapped.

A swap gives the base some of the source's activations, at one token. Answers are judged whole: the base is followed by
each start of each answer, and the tokens' log-probabilities are added up.
"""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Annotated, Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor

from carrylens.batching import grouped
from carrylens.engine.core import Engine, Tokens
from carrylens.engine.devices import Purpose
from carrylens.engine.edits import Patch
from carrylens.engine.held import RecordedTexts, Spot, Vectors, lags_of, only
from carrylens.engine.linear import only_logits_of
from carrylens.errors import NoSuchPlace
from carrylens.methods.patching.pairs import TokenPair, Where
from carrylens.sites import EVERY, Component

# From what the source has minus what the base has, and the indices of those pairs, to what is added to the base.
Move = Callable[[Vectors, list[int]], Vectors]
Moves = Mapping[Component, Move]
_MOST_PASSES_IN_A_STEP = 2


class Lesson(NamedTuple):
    """A step at which the answers differ: a base with the start of its target, and the right `tokens` after it."""

    pair: int
    spot: Spot
    tokens: list[int]


@dataclass(frozen=True)
class Swaps:
    """Some `pairs`, with the token of each base that is edited, and the token of each source that is read."""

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
        earlier: RecordedTexts | None = None,
    ) -> "Swaps":
        """Record the pairs at the last token of the place. Pairs that lack it are left out."""
        if not (pairs := [pair for pair in pairs if pair.at(where)]):
            raise NoSuchPlace(f"No pair has the place {where} in both texts. Give last, a position, or a span.")
        bases = [Spot(pair.base, pair.at(where)[-1]) for pair in pairs]
        sources = [Spot(pair.source, pair.counterparts[at] or 0) for pair, (_, at) in zip(pairs, bases, strict=True)]
        spots = [*bases, *sources, *(spot for _, spot in _steps(pairs, bases))]
        return cls(pairs, RecordedTexts.record(engine, spots, parts, earlier), bases, sources)

    def differences(self, part: Component, indices: Sequence[int]) -> Vectors:
        """Return what each of these pairs' sources has, minus what its base has."""
        sources, bases = ([spots[at] for at in indices] for spots in (self.sources, self.bases))
        return self.held.activations(sources, part) - self.held.activations(bases, part)

    def patches(self, engine: Engine, moves: Moves, indices: list[int], spots: Sequence[Spot]) -> list[Patch]:
        """Return the patches that make these moves in a batch of pairs, which is resumed at these spots."""
        places = torch.tensor([self.bases[index].position for index in indices])
        positions = (places + torch.tensor(lags_of(spots)))[:, None, None]
        return [
            Patch(
                *part.activation, at, partial(self._moved, part, move, indices), only(engine, part) * (positions == at)
            )
            for part, move in moves.items()
            for at in positions.unique().tolist()
        ]

    def _moved(
        self, part: Component, move: Move, indices: list[int], activation: Annotated[Tensor, "rows 1 heads size"]
    ) -> Tensor:
        """A move starts from what the part has now, since a swap in an earlier layer may have changed it."""
        own = (activation.flatten(1) if part.head == EVERY else activation[:, 0, part.head]).float()
        given = self.held.activations([self.sources[index] for index in indices], part).to(own)
        return (own + move(given - own, indices)).view(len(own), 1, -1, activation.shape[3]).to(activation)

    def outcomes(self, engine: Engine, moves: Moves, others: Sequence[tuple["Swaps", Moves]] = ()) -> pd.DataFrame:
        """Return whether each swap makes a target the `top` answer, whether it is `right`, and the `next_token`.

        It is right if a target is likelier than every foil, or in a pair without foils, if it is the top answer.
        The `others` have the same bases, and make their own moves at the same time.
        """
        lanes = [(self, moves), *others]
        places = zip(*(swaps.bases for swaps, _ in lanes), strict=True)
        indices, spots = zip(*_steps(self.pairs, list(map(min, places))), strict=True)
        answers = sorted({token for pair in self.pairs for answer in pair.targets + pair.foils for token in answer})

        held = RecordedTexts.record(engine, spots, self.held.parts, self.held)
        # For each pair and text: the answers' log-probabilities, the best one, and its token.
        rows: dict[tuple[int, Tokens], Any] = {}
        for batch in held.batches(engine, spots, "resume"):
            pairs, own = [indices[step] for step in batch], [spots[step] for step in batch]
            patches = [patch for swaps, its_moves in lanes for patch in swaps.patches(engine, its_moves, pairs, own)]
            logs = held.resumed(engine, own, patches).log_softmax(1)
            found = torch.cat([logs[:, answers], *logs.max(1, keepdim=True)], 1).cpu().numpy()
            rows |= {(index, spot.text): row for index, spot, row in zip(pairs, own, found, strict=True)}
        columns = {token: column for column, token in enumerate(answers)}

        def judged(index: int, answer: Tokens) -> tuple[float, bool]:
            """Return the answer's log-probability, and whether greedy decoding writes it."""
            steps = [rows[index, self.pairs[index].base + answer[:at]] for at in range(len(answer))]
            logs = [row[columns[token]] for row, token in zip(steps, answer, strict=True)]
            return sum(logs), all(own == row[-2] for own, row in zip(logs, steps, strict=True))

        table = []
        for index, pair in enumerate(self.pairs):
            chances, are_top = zip(*(judged(index, target) for target in pair.targets), strict=True)
            rivals = [judged(index, foil)[0] for foil in pair.foils if foil not in pair.targets]
            is_right = max(chances) > max(rivals) if rivals else any(are_top)
            table.append({"right": is_right, "top": any(are_top), "next_token": int(rows[index, pair.base][-1])})
        return pd.DataFrame(table)

    @cached_property
    def lessons(self) -> list[Lesson]:
        """Return the steps that a search learns from: those at which some other answer of the task goes another way."""
        goes_on: dict[Tokens, set[int]] = {}
        for answer in {answer for pair in self.pairs for answer in pair.targets + pair.foils}:
            for at, token in enumerate(answer):
                goes_on.setdefault(answer[:at], set()).add(token)
        lessons = []
        for index, (pair, base) in enumerate(zip(self.pairs, self.bases, strict=True)):
            starts = [pair.targets[0][:at] for at in range(len(pair.targets[0]))]
            for start in [start for start in starts if len(goes_on[start]) > 1] or starts[:1]:
                tokens = [target[len(start)] for target in pair.targets if target[:-1][: len(start)] == start]
                lessons.append(Lesson(index, Spot(pair.base + start, base.position), tokens))
        return lessons

    def margins(
        self, engine: Engine, moves: Callable[[], Moves], purpose: Purpose, among: Sequence[int] | None = None
    ) -> Iterator[Annotated[Tensor, "lessons"]]:
        """Yield, batch by batch, the lead of each lesson's tokens over the other likely ones.

        A lead over the foils alone is won by spoiling the foil, which need not make the target any likelier.
        """
        for batch in self.held.batches(engine, self._spots, purpose, among):
            lessons = [self.lessons[at] for at in batch]
            is_target = torch.tensor([[token in each.tokens for token in self._contenders] for each in lessons])
            with only_logits_of(engine.model, self._contenders), torch.set_grad_enabled(purpose == "gradient"):
                spots = [each.spot for each in lessons]
                patches = self.patches(engine, moves(), [each.pair for each in lessons], spots)
                for patch in patches:
                    # The engine keeps a graph only if an edit's tensor asks for one, and cannot see inside a move.
                    patch.weight.requires_grad_(purpose == "gradient")
                logits = self.held.resumed(engine, spots, patches)[:, self._contenders].cpu()
                for_targets = logits.masked_fill(~is_target, -torch.inf).logsumexp(1)
                margins = for_targets - logits.masked_fill(is_target, -torch.inf).logsumexp(1)
            yield margins

    def leads(self, engine: Engine, moves: Moves) -> Annotated[Tensor, "lessons"]:
        """Return all lessons' margins under fixed moves, in no particular order."""
        return torch.cat(list(self.margins(engine, lambda: moves, "resume")))

    def backward(self, engine: Engine, moves: Callable[[], Moves], count: int, rng: random.Random) -> None:
        """Add the gradient of the mean loss on so many random lessons to whatever the moves are made from.

        Each pass reads the weights again, so the lessons come from few of the sets that can share one.
        """
        first, *more = rng.choices(self._alike, list(map(len, self._alike)), k=_MOST_PASSES_IN_A_STEP)
        pool = first if len(first) >= count else sorted(set(first).union(*more))
        drawn = rng.sample(pool, min(len(pool), count))
        for margins in self.margins(engine, moves, "gradient", drawn):
            with torch.enable_grad():
                (torch.nn.functional.softplus(-margins).sum() / len(drawn)).backward()

    @cached_property
    def _spots(self) -> list[Spot]:
        return [lesson.spot for lesson in self.lessons]

    @cached_property
    def _alike(self) -> list[list[int]]:
        """Return the lessons that could share a pass if memory allowed, so that no draw depends on the memory."""

        def key(spot: Spot) -> tuple[int, int]:
            return self.held.length_of(spot.text), len(spot.text) - spot.position

        return list(grouped(self._spots, key).values())

    @cached_property
    def _contenders(self) -> list[int]:
        """Return the tokens that a search need weigh: the answers, and those that the model would write instead."""
        texts = {spot.text for spot in self._spots}
        answers = (each for pair in self.pairs for each in (*pair.targets, *pair.foils))
        return sorted(set[int]().union(*answers, *(self.held.likely[text] for text in texts)))


def _steps(pairs: Sequence[TokenPair], bases: Sequence[Spot]) -> list[tuple[int, Spot]]:
    """List the texts that judge whole answers, each with its pair's index: a base with each start of each answer."""
    steps = [
        (index, Spot(pair.base + answer[:at], base.position))
        for index, (pair, base) in enumerate(zip(pairs, bases, strict=True))
        for answer in pair.targets + pair.foils
        for at in range(len(answer))
    ]
    return list(dict.fromkeys(steps))
