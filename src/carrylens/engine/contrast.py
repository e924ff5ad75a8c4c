"""A batch of pairs, recorded once, on which any number of patches can then be tried.

The base runs whole. The source runs only from its changed digit on, on the base's cache.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor

from carrylens.arithmetic.problem import Pair
from carrylens.engine.core import Engine, Purpose, Run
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
    def copies_that_fit(self) -> int:
        suffix = self.base.cache.length - self.position
        return max(1, self.engine.rows_that_fit(suffix, "decode") // len(self.indices) - 1)

    def logits(
        self, weights: Mapping[int, Annotated[Tensor, "rows*copies width"]]
    ) -> Annotated[Tensor, "rows*copies 1 vocabulary"]:
        """Patch the layers that `weights` names, resuming from the lowest."""
        site, lowest = self.place.activation, min(weights)
        copies = len(weights[lowest]) // len(self.indices)

        if self.place.site == "value-group":
            group = self.engine.heads // self.engine.anatomy.kv_heads
            weights = {layer: weight.repeat_interleave(group, 1) for layer, weight in weights.items()}

        def activation(run: Run, site: Site, layer: int, position: int) -> Tensor:
            return run.kept[site, layer][:, position - run.start].repeat_interleave(copies, 0)

        patches = [
            Patch(site, layer, self.position, activation(self.source, site, layer, self.position), weight)
            for layer, weight in weights.items()
        ]
        for frozen, (layer, head) in self.place.frozen:
            for position in range(self.position, self.base.cache.length) if layer >= lowest else ():
                held = activation(self.base, frozen, layer, position)
                patches.append(Patch(frozen, layer, position, held, torch.eye(held.shape[1])[None, head]))
        return self.engine.resume(self.base, lowest, self.position, patches, copies).logits

    def changes(
        self, weights: Mapping[int, Annotated[Tensor, "copies width"]]
    ) -> tuple[Annotated[Tensor, "probability_and_lead rows copies"], Annotated[Tensor, "rows"]]:
        """What each set of weights changes in each pair, and the noise floor: what weights of zero change."""
        # In half precision the batch's shape moves the logits, so the reference is an unpatched row of the same batch.
        no_op = int(self.engine.model.dtype != torch.float32)
        tiled = {
            layer: torch.cat([weight, torch.zeros(no_op, weight.shape[1])]).repeat(len(self.indices), 1)
            for layer, weight in weights.items()
        }
        recorded, patched = self.measure(self.base.logits), self.measure(self.logits(tiled))
        reference = patched[..., -1:] if no_op else recorded
        return patched[..., : patched.shape[2] - no_op] - reference, (reference - recorded)[0, :, 0].abs()

    def measure(
        self, logits: Annotated[Tensor, "rows*copies 1 vocabulary"]
    ) -> Annotated[Tensor, "probability_and_lead rows copies"]:
        """The target digit's probability, and its logit's lead over the base's first digit."""
        logits = logits.view(len(self.digits), -1, logits.shape[-1])
        digits = self.digits.to(logits.device)[:, None].expand(-1, logits.shape[1], -1)
        target, base = logits.gather(2, digits).unbind(2)
        return torch.stack([(target - logits.logsumexp(2)).exp(), target - base]).cpu()


def contrasts(
    engine: Engine,
    pairs: Sequence[Pair],
    place: Place,
    layers: Sequence[int],
    purpose: Purpose = "record",
    whole_source: bool = False,
) -> Iterator[Contrast]:
    """Batches that can be patched in `layers`. The source's logits are its answer's only with `whole_source`."""
    prompts = [engine.prompter.pair(pair) for pair in pairs]
    by_digit: dict[int, list[int]] = {}
    for index, (pair, (base, _)) in enumerate(zip(pairs, prompts, strict=True)):
        digit = base.layout.position(pair.side, pair.column)
        assert digit is not None
        by_digit.setdefault(digit, []).append(index)
    kept: list[tuple[Site, int]] = [("residual", layer) for layer in layers]
    kept += [(site, head.layer) for site, head in place.frozen]
    for digit, group in by_digit.items():
        for batch in engine.batches([prompts[index][0] for index in group], purpose):
            indices = [group[i] for i in batch]
            run = engine.run([prompts[index][0] for index in indices], keep=kept)
            position = digit if place.at == "digit" else run.cache.length - 1
            end = None if whole_source else position + 1
            tokens = torch.tensor([prompts[index][1].tokens[digit:end] for index in indices])
            source = engine.forward(tokens, run.cache.before(digit), keep=[(place.activation, i) for i in layers])
            digits = torch.tensor([[pairs[index].target, int(pairs[index].base.answer[0])] for index in indices])
            yield Contrast(
                engine, place, indices, position, run, source, torch.tensor(engine.prompter.digit_tokens)[digits]
            )
