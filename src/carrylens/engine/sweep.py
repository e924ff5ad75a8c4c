"""The effect of patching each head in turn (the paper's eq. 5), exactly or by one backward pass.

Both run the base once, and the source only from its changed digit on. `exact_effects` then resumes the base from the
patched layer and token, with a layer's heads side by side in one batch. `estimated_effects` gives every head a patch
of weight zero, and reads the gradient of those weights.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor

from carrylens.arithmetic.problem import Pair
from carrylens.engine.core import Engine, Purpose, Run
from carrylens.engine.edits import Patch, Site
from carrylens.engine.prompts import even_chunks
from carrylens.engine.settings import Method, TraceSite
from carrylens.errors import CarrylensError
from carrylens.heads import Head

Advance = Callable[[float], None]


@dataclass(frozen=True)
class Effects:
    """Changes in the probability of the source's first digit, and in its logit's lead over the base's first digit.

    An estimate has no logit difference. `noise` is how far a patch of weight zero moves the probability: rounding.
    """

    effect: Annotated[Tensor, "pairs layers heads"]
    logit_difference: Annotated[Tensor, "pairs layers heads"]
    exact: Annotated[Tensor, "layers heads"]
    noise: Annotated[Tensor, "pairs"]

    def ranked(self) -> list[Head]:
        """The exactly patched heads, by mean effect. An estimate is never ranked."""
        mean = self.effect.mean(0)
        return sorted((Head(*at) for at in self.exact.nonzero().tolist()), key=lambda head: -float(mean[head]))


@dataclass(frozen=True)
class _Batch:
    indices: list[int]
    position: int
    base: Run
    sources: dict[int, Annotated[Tensor, "rows kv_heads size"]]
    digits: Annotated[Tensor, "rows source_and_base"]


def heads_at(engine: Engine, site: TraceSite) -> int:
    return engine.heads if site == "value" else 1


def sweep(
    engine: Engine,
    pairs: Sequence[Pair],
    site: TraceSite = "value",
    method: Method = "screen",
    candidates: int = 12,
    advance: Advance = lambda share: None,
) -> Effects:
    """The whole map. `screen` patches the `candidates` largest estimates exactly; the rest keep their estimate."""
    every = [Head(layer, head) for layer in range(engine.layers) for head in range(heads_at(engine, site))]
    if method == "exact" or candidates >= len(every):
        return exact_effects(engine, pairs, every, site, advance)
    estimate = estimated_effects(engine, pairs, site, lambda share: advance(share / 2))
    found = exact_effects(engine, pairs, leading(estimate.mean(0), candidates), site, lambda share: advance(share / 2))
    return Effects(found.effect.where(found.exact, estimate), found.logit_difference, found.exact, found.noise)


def leading(estimate: Annotated[Tensor, "layers heads"], count: int) -> list[Head]:
    """The heads with the largest estimates."""
    order = estimate.flatten().argsort(descending=True, stable=True)[:count]
    return [Head(*divmod(index, estimate.shape[1])) for index in order.tolist()]


def exact_effects(
    engine: Engine,
    pairs: Sequence[Pair],
    heads: Sequence[Head],
    site: TraceSite = "value",
    advance: Advance = lambda share: None,
) -> Effects:
    """Patch each of `heads` alone. The others' entries are NaN."""
    width = heads_at(engine, site)
    changes = torch.full((2, len(pairs), engine.layers, width), torch.nan)
    exact = torch.zeros(engine.layers, width, dtype=torch.bool)
    noise = torch.zeros(len(pairs))
    for head in heads:
        exact[head] = True
    layers = sorted({head.layer for head in heads})
    # In half precision the batch's shape moves the logits, so the reference is an unpatched row of the same batch.
    no_op = int(engine.model.dtype != torch.float32)
    for batch in _batches(engine, pairs, site, layers, "record"):
        rows = len(batch.indices)
        recorded = _measure(batch.base.logits, batch.digits)
        suffix = batch.base.cache.length - batch.position
        most = max(1, engine.rows_that_fit(suffix, "decode") // rows - no_op)
        for layer in layers:
            for chunk in even_chunks(exact[layer].nonzero()[:, 0].tolist(), most):
                weight = torch.cat([torch.eye(width)[chunk], torch.zeros(no_op, width)])
                source = batch.sources[layer].repeat_interleave(len(weight), 0)
                patch = Patch(site, layer, batch.position, source, weight.repeat(rows, 1))
                run = engine.resume(batch.base, layer, batch.position, [patch], copies=len(weight))
                patched = _measure(run.logits, batch.digits)
                reference = patched[..., -1:] if no_op else recorded
                where = torch.tensor(batch.indices)[:, None]
                changes[:, where, layer, torch.tensor(chunk)] = patched[..., : len(chunk)] - reference
                noise[batch.indices] = noise[batch.indices].maximum((reference - recorded)[0, :, 0].abs())
                advance(rows * len(chunk) / (len(pairs) * len(heads)))
    return Effects(changes[0], changes[1], exact, noise)


def estimated_effects(
    engine: Engine, pairs: Sequence[Pair], site: TraceSite = "value", advance: Advance = lambda share: None
) -> Annotated[Tensor, "pairs layers heads"]:
    """First-order estimates, taken in log-odds: the probability itself is too flat where it is small."""
    estimate = torch.empty(len(pairs), engine.layers, heads_at(engine, site))
    for batch in _batches(engine, pairs, site, range(engine.layers), "gradient"):
        with torch.enable_grad():
            weights = torch.zeros(len(batch.indices), *estimate.shape[1:], requires_grad=True)
            patches = [Patch(site, i, batch.position, source, weights[:, i]) for i, source in batch.sources.items()]
            logits = engine.resume(batch.base, 0, batch.position, patches).logits[:, 0]
            target = batch.digits[:, :1].to(logits.device)
            odds = logits.gather(1, target)[:, 0] - logits.scatter(1, target, -torch.inf).logsumexp(1)
            (slope,) = torch.autograd.grad(odds.sum(), weights)
        before = odds.detach().cpu()[:, None, None]
        estimate[batch.indices] = (before + slope).sigmoid() - before.sigmoid()
        advance(len(batch.indices) / len(pairs))
    if not estimate.isfinite().all():
        raise CarrylensError("A gradient was not finite, so no head can be ranked. Use float32 or the exact method.")
    return estimate


def _batches(
    engine: Engine, pairs: Sequence[Pair], site: TraceSite, layers: Sequence[int], purpose: Purpose
) -> Iterator[_Batch]:
    prompts = [engine.prompter.pair(pair) for pair in pairs]
    by_position: dict[int, list[int]] = {}
    for index, (pair, (base, _)) in enumerate(zip(pairs, prompts, strict=True)):
        position = base.layout.position(pair.side, pair.column)
        assert position is not None
        by_position.setdefault(position, []).append(index)
    residuals: list[tuple[Site, int]] = [("residual", layer) for layer in layers]
    for position, group in by_position.items():
        for chosen in engine.batches([prompts[index][0] for index in group], purpose):
            indices = [group[i] for i in chosen]
            run = engine.run([prompts[index][0] for index in indices], keep=residuals)
            changed = torch.tensor([[prompts[index][1].tokens[position]] for index in indices])
            kept = engine.forward(changed, run.cache.before(position), keep=[(site, layer) for layer in layers]).kept
            digits = [
                [engine.prompter.answer_tokens(problem)[0] for problem in (pairs[index].source, pairs[index].base)]
                for index in indices
            ]
            yield _Batch(indices, position, run, {i: kept[site, i][:, 0] for i in layers}, torch.tensor(digits))


def _measure(
    logits: Annotated[Tensor, "rows*copies 1 vocabulary"], digits: Annotated[Tensor, "rows source_and_base"]
) -> Annotated[Tensor, "probability_and_lead rows copies"]:
    logits = logits.view(len(digits), -1, logits.shape[-1])
    source, base = logits.gather(2, digits.to(logits.device)[:, None].expand(-1, logits.shape[1], -1)).unbind(2)
    return torch.stack([(source - logits.logsumexp(2)).exp(), source - base]).cpu()
