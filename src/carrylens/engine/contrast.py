"""A batch of pairs, recorded once, on which any number of patches can then be tried.

The base runs whole. The source runs only from its changed digit on, on the base's cache.
"""

from bisect import bisect
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Annotated

import torch
from torch import Tensor

from carrylens.arithmetic.problem import Pair
from carrylens.engine.core import Engine, Run
from carrylens.engine.edits import Patch, Site
from carrylens.engine.settings import SITES_WITHOUT_HEADS, At, TraceSite
from carrylens.heads import Head


@dataclass(frozen=True)
class Place:
    """What is patched, at the changed digit or the last token, and what is held at the base's activations meanwhile."""

    site: TraceSite = "value"
    at: At = "digit"
    frozen: tuple[tuple[Site, Head], ...] = ()

    @property
    def activation(self) -> Site:
        return "value" if self.site == "value-group" else self.site

    def width(self, engine: Engine) -> int:
        """How many separate patches a layer has."""
        if self.site in SITES_WITHOUT_HEADS:
            return 1
        return engine.anatomy.kv_heads if self.site == "value-group" else engine.heads


@dataclass(frozen=True)
class Contrast:
    engine: Engine
    place: Place
    indices: list[int]
    position: int
    base: Run
    source: Run
    digits: Annotated[Tensor, "rows target_and_base"]

    @property
    def suffix(self) -> int:
        """How many tokens a patch can change."""
        return self.base.cache.length - self.position

    @property
    def rounds(self) -> bool:
        """In half precision the batch's shape moves the logits, so a patch is compared with a row of its own batch."""
        return self.engine.model.dtype != torch.float32

    def select(self, rows: list[int]) -> "Contrast":
        indices, base, source = [self.indices[row] for row in rows], self.base.select(rows), self.source.select(rows)
        return replace(self, indices=indices, base=base, source=source, digits=self.digits[rows])

    def logits(
        self, weights: Mapping[int, Annotated[Tensor, "rows copies width"]]
    ) -> Annotated[Tensor, "rows*copies vocabulary"]:
        """Patch the layers that `weights` names.

        A later layer may have weights for more copies than an earlier one. The further copies join the pass there.
        """
        site, layers = self.place.activation, sorted(weights)
        counts = [0, *(weights[layer].shape[1] for layer in layers)]
        joining = {layer: now - before for layer, (before, now) in zip(layers, pairwise(counts), strict=True)}
        group = self.engine.heads // self.engine.anatomy.kv_heads if self.place.site == "value-group" else 1

        def patch(run: Run, site: Site, layer: int, position: int, weight: Tensor) -> Patch:
            source = run.kept[site, layer][:, position - run.start]
            return Patch(site, layer, position, source.repeat_interleave(counts[bisect(layers, layer)], 0), weight)

        patches = [
            patch(self.source, site, layer, self.position, weight.flatten(0, 1).repeat_interleave(group, 1))
            for layer, weight in weights.items()
        ]
        for frozen, (layer, head) in self.place.frozen:
            only = torch.eye(self.base.kept[frozen, layer].shape[2])[None, head]
            for position in range(self.position, self.base.cache.length) if layer >= layers[0] else ():
                patches.append(patch(self.base, frozen, layer, position, only))
        copies = {layer: count for layer, count in joining.items() if count}
        return self.engine.resume(self.base, copies, self.position, patches)

    def changes(
        self, sets: Sequence[Collection[Head]]
    ) -> tuple[Annotated[Tensor, "probability_and_lead rows sets"], Annotated[Tensor, "rows"]]:
        """What patching each set of heads changes in each pair, and the noise floor: what patching nothing changes.

        The sets come in the order of their lowest layers.
        """
        no_op, width = int(self.rounds), self.place.width(self.engine)
        lowest = [min(heads).layer for heads in sets]
        weights = {
            layer: torch.zeros(len(self.indices), len(sets) + 1 if no_op else bisect(lowest, layer), width)
            for heads in sets
            for layer, _ in heads
        }
        for copy, heads in enumerate(sets):
            for layer, head in heads:
                weights[layer][:, copy, head] = 1
        recorded, patched = self.measure(self.base.logits), self.measure(self.logits(weights))
        reference = patched[..., -1:] if no_op else recorded
        return patched[..., : len(sets)] - reference, (reference - recorded)[0, :, 0].abs()

    def measure(
        self, logits: Annotated[Tensor, "rows*copies ... vocabulary"]
    ) -> Annotated[Tensor, "probability_and_lead rows copies"]:
        """The target digit's probability, and its logit's lead over the base's first digit."""
        logits = logits.view(len(self.digits), -1, logits.shape[-1])
        digits = self.digits.to(logits.device)[:, None].expand(-1, logits.shape[1], -1)
        target, base = logits.gather(2, digits).unbind(2)
        # A few rows at a time, whose temporaries stay in the cache.
        total = torch.cat([rows.logsumexp(1) for rows in logits.flatten(0, 1).split(8)]).view_as(target)
        return torch.stack([(target - total).exp(), target - base]).cpu()


def contrasts(
    engine: Engine, pairs: Sequence[Pair], place: Place, layers: Sequence[int], whole_source: bool = False
) -> Iterator[Contrast]:
    """Batches that can be patched in `layers`. The source's logits are its answer's only with `whole_source`."""
    bases, sources = zip(*(engine.prompter.pair(pair) for pair in pairs), strict=True)
    kept: list[tuple[Site, int]] = [("residual", layer) for layer in layers]
    kept += [(site, head.layer) for site, head in place.frozen]
    for batch in engine.batches(bases):
        whole = engine.run([bases[index] for index in batch], keep=kept)
        by_digit: dict[int, list[int]] = {}
        for row, index in enumerate(batch):
            digit = bases[index].layout.position(pairs[index].side, pairs[index].column)
            assert digit is not None
            by_digit.setdefault(digit, []).append(row)
        runs = {digit: whole.select(rows) for digit, rows in by_digit.items()}
        del whole
        for digit, run in runs.items():
            indices = [batch[row] for row in by_digit[digit]]
            position = digit if place.at == "digit" else run.cache.length - 1
            end = None if whole_source else position + 1
            tokens = torch.tensor([sources[index].tokens[digit:end] for index in indices])
            source = engine.forward(tokens, run.cache.before(digit), keep=[(place.activation, i) for i in layers])
            digits = torch.tensor([[pairs[index].target, int(pairs[index].base.answer[0])] for index in indices])
            yield Contrast(
                engine, place, indices, position, run, source, torch.tensor(engine.prompter.digit_tokens)[digits]
            )
