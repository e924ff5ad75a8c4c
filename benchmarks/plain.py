"""The reference that every tool must agree with: the stock model, run whole for each head or for each digit."""

from contextlib import contextmanager

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask


@contextmanager
def editing(model, values=lambda layer, values: None, pattern=lambda layer, pattern: None):
    """Eager attention, with a call on each layer's values (one copy for each query head) and on its pattern."""

    def attend(module, query, key, value, attention_mask, scaling, softcap=None, **_):
        key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], 1) for part in (key, value))
        values(module.layer_idx, value)
        scores = query @ key.mT * scaling
        weights = ((scores if softcap is None else (scores / softcap).tanh() * softcap) + attention_mask).softmax(-1)
        pattern(module.layer_idx, weights)
        return (weights @ value).transpose(1, 2).contiguous(), None

    AttentionInterface.register("plain", attend)
    AttentionMaskInterface.register("plain", eager_mask)
    before = model.config._attn_implementation
    model.set_attn_implementation("plain")
    try:
        yield lambda tokens: model(tokens.to(model.device), use_cache=False, logits_to_keep=1).logits.float().cpu()
    finally:
        model.set_attn_implementation(before)


def effects(model, batch, heads):
    """Each head's effect for each pair."""
    (rows, changed), recorded = batch.changed, {}
    with editing(model, values=recorded.__setitem__) as forward:
        forward(batch.source)
    with editing(model) as forward:
        before = batch.probability(forward(batch.base))

    def effect(at, head):
        def patch(layer, values):
            if layer == at:
                values[rows, head, changed] = recorded[layer][rows, head, changed]

        with editing(model, values=patch) as forward:
            return batch.probability(forward(batch.base)) - before

    return {head: effect(*head) for head in heads}


def uncached(model, prompts):
    """A decoding step that runs the whole text again."""

    def step(rows, written, edits):
        def rewrite(layer, pattern):
            if layer in edits:
                pattern[:, :, -1:] = pattern[:, :, -1:] * edits[layer].scale + edits[layer].add

        with editing(model, pattern=rewrite) as forward:
            return forward(torch.tensor([[*prompts[row].tokens, *written[row]] for row in rows]))

    return step
