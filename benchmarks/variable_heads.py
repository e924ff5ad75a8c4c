"""Time the search for the carry's heads beside the same search through whole passes, with plain hooks.

Both learn the same mask by the same recipe, prune it by the same rule, and use the same matrix library. The plain one
runs each step's sources and bases from their first token, as pyvene does. Recording the texts is part of our time.
"""

import argparse
import random
import time
from contextlib import ExitStack

import torch
from harness import MEDIUM, carry_source, load

import carrylens
from carrylens.engine.linear import quick_linears
from carrylens.methods.variables import masks
from carrylens.sites import EVERY


class WholePasses:
    def __init__(self, stock, tokenizer):
        self.stock, self.tokenizer = stock, tokenizer

    def logits(self, texts, hooks):
        with ExitStack() as stack:
            for layer, hook in hooks.items():
                stack.enter_context(self.stock.model.layers[layer].self_attn.o_proj.register_forward_pre_hook(hook))
            return self.stock(**self.tokenizer(texts, return_tensors="pt"), logits_to_keep=1).logits[:, -1]

    def swapped(self, pairs, shares):
        """The bases' logits and their targets, with each head moved towards the source's by its share."""
        given = {}

        def reading(layer):
            return lambda _, inputs: given.update({layer: inputs[0][:, -1]})

        def swapping(layer, share):
            def hook(_, inputs):
                own = inputs[0][:, -1]
                new = own + (given[layer] - own) * share.repeat_interleave(own.shape[1] // share.shape[1], 1)
                return torch.cat([inputs[0][:, :-1], new[:, None]], 1)

            return hook

        with torch.no_grad():
            self.logits([pair.source for pair in pairs], {part.layer: reading(part.layer) for part in shares})
        hooks = {part.layer: swapping(part.layer, share) for part, share in shares.items()}
        return self.logits([pair.base for pair in pairs], hooks), torch.tensor([pair.targets.ids[0] for pair in pairs])

    def search(self, engine, finding, tuning):
        rng = random.Random(0)

        def backward(shares):
            with torch.enable_grad():
                torch.nn.functional.cross_entropy(*self.swapped(rng.sample(finding.pairs, 20), shares())).backward()

        def accuracy(parts):
            logits, targets = self.swapped(tuning.pairs, masks.wholly(engine, parts))
            return float((logits.argmax(1) == targets).float().mean())

        layers = [carrylens.Component("head", layer, EVERY) for layer in range(engine.layers)]
        return [str(part) for part in sorted(masks.pruned(masks.nominated(engine, layers, backward), accuracy))]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MEDIUM)
    parser.add_argument("--width", type=int, default=5)
    parser.add_argument("--digit", type=int, default=3)
    asked = parser.parse_args()
    stock, tokenizer = load(asked.model)
    model = carrylens.open_model(stock, tokenizer=tokenizer)
    source = carry_source(model, "L*H*", width=asked.width, digit=asked.digit)
    finding, tuning = (source.swaps("carry", split) for split in ("find", "tune"))

    def report(name, search):
        started = time.perf_counter()
        heads = search()
        seconds = time.perf_counter() - started
        right = source.recorded("carry", "test").test(heads)["right"]
        print(f"{name}: {seconds:.0f} s, {' '.join(heads)}, {right.mean():.0%} of {len(right)} test pairs", flush=True)
        return seconds

    ours = report(
        "carrylens", lambda: source.recorded("carry", finding).choose("head", source.recorded("carry", tuning))
    )
    engine = model._measured(lambda engine: engine)
    with quick_linears(stock):
        theirs = report("whole passes", lambda: WholePasses(stock, tokenizer).search(engine, finding, tuning))
    print(f"{theirs / ours:.1f} times as long")


if __name__ == "__main__":
    main()
