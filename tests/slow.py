"""The slow, obvious way to do what the engine does: one whole forward pass of one text, sharing no code with it."""

from contextlib import ExitStack

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask


@torch.no_grad()
def logits(model, tokens, visit=lambda site, layer, activation: None):
    """The last token's logits. `visit` may change any activation in place.

    Activations are `[heads tokens size]`, with keys and values repeated for each query head, and a pattern is
    `[heads queries keys]`.
    """

    def seen(site, layer, activation):
        activation = activation.clone()
        visit(site, layer, activation)
        return activation

    def attend(module, query, key, value, attention_mask, scaling=None, softcap=None, **_):
        layer, group = module.layer_idx, query.shape[1] // key.shape[1]
        query = seen("query", layer, query[0])
        key = seen("key", layer, key[0].repeat_interleave(group, 0))
        value = seen("value", layer, value[0].repeat_interleave(group, 0))
        scores = query @ key.mT * (scaling or query.shape[-1] ** -0.5)
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        pattern = seen("pattern", layer, (scores + attention_mask[0]).softmax(-1))
        return seen("head", layer, pattern @ value).transpose(0, 1)[None].contiguous(), None

    AttentionInterface.register("slow", attend)
    AttentionMaskInterface.register("slow", eager_mask)
    layers = model.transformer.h if model.config.model_type == "gpt2" else model.model.layers
    with ExitStack() as stack:
        stack.callback(model.set_attn_implementation, model.config._attn_implementation)
        model.set_attn_implementation("slow")
        for i, layer in enumerate(layers):
            attention = layer.attn if model.config.model_type == "gpt2" else layer.self_attn
            for handle in (
                layer.register_forward_pre_hook(lambda _, args, i=i: (seen("residual", i, args[0]), *args[1:])),
                layer.mlp.register_forward_hook(lambda _, __, out, i=i: seen("mlp", i, out)),
                attention.register_forward_hook(lambda _, __, out, i=i: (seen("attention", i, out[0]), *out[1:])),
            ):
                stack.enter_context(handle)
        return model(torch.tensor([list(tokens)]), use_cache=False).logits[0, -1]


def activations(model, tokens):
    kept = {}
    logits(model, tokens, lambda site, layer, activation: kept.__setitem__((site, layer), activation))
    return kept


def effect(engine, pair, site, layer, heads, at="digit", frozen=()):
    """Equation 5, with `heads` patched together and the outputs of the `frozen` heads held."""
    base, source = (prompt.tokens for prompt in engine.prompter.pair(pair))
    position = -1 if at == "last" else [a != b for a, b in zip(base, source, strict=True)].index(True)
    from_base, from_source = activations(engine.model, base), activations(engine.model, source)

    def patch(where, index, activation):
        if (where, index) == (site, layer):
            activation[heads, position] = from_source[where, index][heads, position]
        for frozen_layer, head in frozen:
            if (where, index) == ("head", frozen_layer):
                activation[head] = from_base[where, index][head]

    target = engine.prompter.digit_tokens[pair.target]
    return float((logits(engine.model, base, patch).softmax(-1) - logits(engine.model, base).softmax(-1))[target])


def write(engine, problem, count, visit_for=lambda written, last: lambda *_: None):
    """`count` characters, running the whole text again at each step with the edits of `visit_for(digits, last)`."""
    tokens, text = list(engine.prompter.prompt(problem).tokens), ""
    start = len(tokens)
    while len(text) < count:
        written = sum(character.isdigit() for character in text)
        tokens.append(int(logits(engine.model, tokens, visit_for(written, len(tokens) - 1)).argmax()))
        text = engine.prompter.tokenizer.decode(tokens[start:])
    return text


def paper_edits(plan, problem, layout):
    """Algorithm 1 from Python's integers, for operands of one width."""
    x, y = str(problem.x), str(problem.y)
    sums = [int(a) + int(b) if problem.op == "+" else 9 + int(b) - int(a) for a, b in zip(x, y, strict=True)]

    def visit_for(written, last):
        following = len(x) - len(problem.answer) + written + 1
        deciding = next((i for i in range(following, len(x)) if sums[i] != 9), None)

        def visit(site, layer, pattern):
            if site != "pattern" or following >= len(x):
                return
            if deciding is not None and sums[deciding] > 9:
                for head in plan.carry_heads[min(deciding - following + 1, max(plan.carry_heads))]:
                    if head.layer == layer:
                        pattern[head.head, last, [layout.x[deciding], layout.y[deciding]]] += plan.strength
            else:
                column = deciding if plan.ablate == "deciding" and deciding is not None else following
                for head in plan.carry_heads[1]:
                    if head.layer == layer:
                        pattern[head.head, last, [layout.x[column], layout.y[column]]] = 0

        return visit

    return visit_for
