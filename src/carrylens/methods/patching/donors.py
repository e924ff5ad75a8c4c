"""Activations of other texts, to put in the place of a part's own: their mean, or one text's.

Texts are lined up at their ends. Their first tokens are matched with each other, since many heads rest there.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

import torch
from torch import Tensor

from carrylens.engine.core import Engine
from carrylens.engine.edits import Patch
from carrylens.methods.patching.contrast import Contrast, Setup
from carrylens.methods.patching.pairs import Group, TokenPair
from carrylens.methods.patching.recording import apart, contrasts
from carrylens.sites import Component

Kept = dict[tuple[str, int], Annotated[Tensor, "texts tokens heads size"]]


@dataclass(frozen=True)
class Donors:
    kept: Kept

    @classmethod
    def each(cls, engine: Engine, pairs: Sequence[TokenPair], setup: Setup, groups: Collection[Group]) -> "Donors":
        """Record each pair's base and then its source, in the order of the pairs whatever the batches are."""
        rows, batches = zip(*_recorded(engine, pairs, setup, groups), strict=True)
        order = torch.cat(rows).argsort()
        return cls({place: torch.cat([batch[place] for batch in batches])[order] for place in batches[0]})

    @classmethod
    def means(cls, engine: Engine, pairs: Sequence[TokenPair], setup: Setup, groups: Collection[Group]) -> "Donors":
        """Return one row, over all bases and sources. It holds the last state too."""
        totals: Kept = {}
        for _, batch in _recorded(engine, pairs, setup, [*groups, (Component("residual", engine.layers),)]):
            for place, rows in batch.items():
                totals[place] = totals.get(place, 0) + rows.float().sum(0, keepdim=True)
        return cls({place: (total / (2 * len(pairs))).to(engine.model.dtype) for place, total in totals.items()})

    def for_text(
        self, place: tuple[str, int], length: int, further: int
    ) -> Annotated[Tensor, "texts tokens heads size"]:
        """The `further` tokens of an answer get the last token's."""
        kept = self.kept[place]
        return kept[:, [*_from_the_end(kept.shape[1], length), *[-1] * further]]

    def as_the_base(self, contrast: Contrast) -> Contrast:
        """Return the contrast with the means in the place of the base's pass, and the logits that their last state
        gives.
        """
        engine = contrast.engine
        source = contrast.source
        length = len(contrast.rows[0].pair.source)
        further = source.cache.length - length
        kept = {
            place: self.for_text(place, length, further).expand(len(source.tokens), -1, -1, -1) for place in self.kept
        }
        last = Patch("residual", engine.layers, 0, kept["residual", engine.layers], torch.ones(1, length + further, 1))
        logits = engine.resume(source, {engine.layers - 1: 1}, length - 1, [last], further + 1)
        return replace(contrast, base=replace(source, logits=logits, kept=kept))


def _recorded(
    engine: Engine, pairs: Sequence[TokenPair], setup: Setup, groups: Collection[Group]
) -> Iterator[tuple[Annotated[Tensor, "texts"], Kept]]:
    """Yield batches of texts, with the number of each: twice its pair's, and one more for a source."""
    longest = max(len(text) for pair in pairs for text in (pair.base, pair.source))
    places = {component.activation for group in groups for component in group}
    without_answers = apart([replace(pair, targets=(), foils=()) for pair in pairs])
    for contrast in contrasts(engine, without_answers, setup, groups, for_slopes=True):
        for side, run in enumerate((contrast.base, contrast.source)):
            chosen = _from_the_end(run.cache.length, longest)
            yield 2 * contrast.indices + side, {place: run.kept[place][:, chosen] for place in places}


def _from_the_end(has: int, wanted: int) -> list[int]:
    """Return, for each of `wanted` positions, one of a text that `has` so many.

    Its second token fills what it lacks.
    """
    return [0, *(max(min(1, has - 1), has - wanted + at) for at in range(1, wanted))]
