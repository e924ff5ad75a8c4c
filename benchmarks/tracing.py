"""Time `exact` and `screen` beside a plain loop of one full forward pass for each head.

The loop gets all pairs in one batch and the last token's logits only. It costs the same for every head, so it is timed
on a sample of heads in a few layers and scaled up. Its effects must agree with `exact`'s.
"""

import argparse
from functools import partial
from statistics import median

import torch
from plain import editing, load, timed

from carrylens.arithmetic.sampling import carry_pairs
from carrylens.engine.loading import open_engine
from carrylens.engine.settings import DEFAULT_MODEL
from carrylens.engine.sweep import sweep


def plain_loop(model, prompter, pairs, heads):
    """Each head's effect for each pair, and its seconds."""
    base, source = (torch.tensor([prompter.pair(pair)[which].tokens for pair in pairs]) for which in (0, 1))
    rows, changed = (base != source).nonzero().T
    targets, recorded = [prompter.digit_tokens[pair.target] for pair in pairs], {}
    with editing(model, values=recorded.__setitem__) as forward:
        forward(source)
    with editing(model) as forward:
        before = forward(base).softmax(-1)[rows, targets]

    def effect(at, head):
        def patch(layer, values):
            if layer == at:
                values[rows, head, changed] = recorded[layer][rows, head, changed]

        with editing(model, values=patch) as forward:
            return forward(base).softmax(-1)[rows, targets] - before

    return {head: timed(partial(effect, *head)) for head in heads}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--pairs", type=int, default=8)
    parser.add_argument("--depths", type=int, nargs="+", default=[1, 2])
    arguments = parser.parse_args()
    model, tokenizer = load(arguments.model)
    print(f"{arguments.model}, float32, {torch.get_num_threads()} threads, {arguments.pairs} pairs of both sides")
    for depth in arguments.depths:
        pairs = carry_pairs(depth, arguments.pairs, "find")
        with open_engine(model, tokenizer) as engine:
            exact, exact_seconds = timed(partial(sweep, engine, pairs, method="exact"))
            screen, screen_seconds = timed(partial(sweep, engine, pairs))
        layers = range(engine.layers // 8, engine.layers, engine.layers // 4)
        sample = {exact.ranked()[0], *((layer, head) for layer in layers for head in (0, engine.heads - 1))}
        loop = plain_loop(model, engine.prompter, pairs, sample)
        gap = max(float((effects - exact.effect[:, *head]).abs().max()) for head, (effects, _) in loop.items())
        if gap > 1e-4:
            raise SystemExit(f"The loop and exact disagree by {gap}.")
        whole = median(seconds for _, seconds in loop.values()) * engine.layers * engine.heads
        recall = len(set(exact.ranked()[:10]) & set(screen.ranked()[:10]))
        print(f"depth {depth}: loop {whole:.0f} s (from {len(sample)} heads; largest disagreement {gap:.0e})")
        for name, found, seconds in (("exact", exact, exact_seconds), ("screen", screen, screen_seconds)):
            top = " ".join(map(str, found.ranked()[:2]))
            print(f"  {name}: {seconds:.1f} s, {whole / seconds:.1f} times as fast, top heads {top}")
        print(f"  screen finds {recall} of exact's top ten", flush=True)


if __name__ == "__main__":
    main()
