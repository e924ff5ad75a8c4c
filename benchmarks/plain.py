"""What one would write by hand: a whole forward pass of the stock model for each head, or for each digit."""

import time
from contextlib import contextmanager

import torch
from transformers import AttentionInterface, AttentionMaskInterface, AutoModelForCausalLM, AutoTokenizer
from transformers.masking_utils import eager_mask


def load(name):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval().requires_grad_(False)
    return model, AutoTokenizer.from_pretrained(name)


def timed(work):
    started = time.perf_counter()
    result = work()
    return result, time.perf_counter() - started


@contextmanager
def editing(model, values=lambda layer, values: None, pattern=lambda layer, pattern: None):
    """Eager attention, with a call on each layer's values (one copy for each query head) and on its pattern."""

    def attend(module, query, key, value, attention_mask, scaling, **_):
        key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], 1) for part in (key, value))
        values(module.layer_idx, value)
        weights = (query @ key.mT * scaling + attention_mask).softmax(-1)
        pattern(module.layer_idx, weights)
        return (weights @ value).transpose(1, 2).contiguous(), None

    AttentionInterface.register("plain", attend)
    AttentionMaskInterface.register("plain", eager_mask)
    before = model.config._attn_implementation
    model.set_attn_implementation("plain")
    try:
        yield lambda tokens: model(tokens, use_cache=False, logits_to_keep=1).logits[:, 0]
    finally:
        model.set_attn_implementation(before)
