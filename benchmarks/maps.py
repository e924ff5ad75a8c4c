"""Time a map of every query head in carrylens, TransformerLens and nnsight.

Each tool runs in a fresh process, and must give the plain loop's effects before it is timed. The peers are timed on
three evenly spaced layers, and scaled up: their cost is the same for each head, or when tuned, linear in the layer.
All tools do their matrix products through the same library.
"""

import argparse
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module

import plain
import torch
from batch import Batch
from harness import MEDIUM, SMALL, apart, load, matrix_rate, measure

from carrylens.addition.arithmetic.sampling import carry_pairs
from carrylens.addition.carry_heads import CarryHeads
from carrylens.addition.sums.digits import as_task, carry_patches
from carrylens.addition.sums.engine import open_sums
from carrylens.engine.linear import quick_linears
from carrylens.prompting import Prompting
from carrylens.sites import Head, as_heads

# For one pair. Rounding in float32 alone reaches 2e-5.
TOLERANCE = 1e-4
PEERS = {
    "TransformerLens": ("with_transformer_lens", "EachHead"),
    "nnsight": ("with_nnsight", "EachHead"),
    "tuned nnsight": ("with_nnsight", "Tuned"),
}


@dataclass(frozen=True)
class Case:
    name: str
    prompting: Prompting
    pairs: list
    repeats: int
    batch: Batch
    layers: int
    heads: int
    operations: int
    sample: list
    reference: dict

    def check(self, tool, effect):
        for head, expected in self.reference.items():
            if not (gap := float((effect(*head) - expected).abs().max())) <= TOLERANCE:
                raise RuntimeError(f"{tool} and the plain loop disagree on {head} by {gap}.")


def prepare(name, shots, count, repeats):
    (model, tokenizer), prompting, pairs = load(name), Prompting(shots=shots), carry_pairs(1, count, "find")
    with open_sums(model, tokenizer, prompting) as engine:
        batch, leader = Batch.of(engine.prompter, pairs), leaders(engine, pairs)[0]
    sample = [Head(engine.layers * part // 6, engine.heads * part // 6) for part in (1, 3, 5)]
    reference = plain.effects(model, batch, [*sample, leader])
    if max(float(effect.abs().max()) for effect in reference.values()) < 10 * TOLERANCE:
        raise RuntimeError("The checked heads do so little that no patch at all would pass for agreement.")
    operations = sum(needed_operations(engine.anatomy, batch.base.shape[1] - int(at)) for at in batch.changed[1])
    return Case(name, prompting, pairs, repeats, batch, engine.layers, engine.heads, operations, sample, reference)


def needed_operations(shape, tokens):
    """The weight products that one pair's map cannot do without, when a patch can change so many tokens."""
    hidden, last = shape.hidden_size, len(shape.layers) - 1
    mlp, keys = 3 * hidden * shape.mlp_size, 2 * hidden * shape.kv_heads * shape.head_size
    rest = mlp + 2 * hidden * shape.heads * shape.head_size
    total = 0
    for layer in range(last + 1):
        total += (1 if layer == last else tokens) * (mlp + hidden * shape.head_size) + hidden * shape.vocabulary
        total += (last - layer - 1) * tokens * (keys + rest) + tokens * keys + rest if layer < last else 0
    return 2 * shape.heads * total


def time_carrylens(case):
    """The timing and the ranking of each method."""
    with open_sums(*load(case.name), case.prompting) as engine:
        case.check(
            "carrylens",
            lambda *head: torch.tensor(
                carry_patches(engine, as_task(engine, case.pairs), [str(Head(*head))])["effect"].tolist()
            ),
        )

        def ranking(method):
            # A fresh engine, so that the prompt's prefix is not remembered from the last repeat.
            return leaders(engine.with_prompting(case.prompting), case.pairs, method=method)

        return [measure(partial(ranking, method), case.repeats) for method in ("exact", "screen")]


def time_peer(case, module, kind):
    tool, tuned = getattr(import_module(module), kind)(case.name, case.batch), kind != "EachHead"
    effect = (lambda layer, head: tool.effects(layer)[:, head]) if tuned else tool.effect
    with quick_linears(tool.stock):
        tool.record()
        case.check(module, effect)
        once = measure(tool.record, 1)[1].median
        sample = measure(lambda: [effect(*head) for head in case.sample], case.repeats)[1]
    layers = [head.layer for head in case.sample]
    # A tuned pass runs the layers from its own on, and does all of a layer's heads.
    whole = case.layers * (case.layers + 1) / 2 if tuned else case.layers * case.heads
    timing = sample.times(whole / (sum(case.layers - layer for layer in layers) if tuned else len(layers)))
    return replace(timing, seconds=[once + each for each in timing.seconds])


def time_attribution(case):
    tool = import_module("with_transformer_lens").EachHead(case.name, case.batch)
    with quick_linears(tool.stock):
        estimates, timing = measure(tool.attribution, case.repeats)
    estimates = estimates.mean(0)
    return [Head(*divmod(at, case.heads)) for at in estimates.flatten().argsort(descending=True).tolist()], timing


def leaders(engine, pairs, **how):
    return as_heads(CarryHeads.ranking(carry_patches(engine, as_task(engine, pairs), **how)))


def wrong_heads(ranked, truth):
    return ", ".join(f"{len(set(ranked[:top]) - set(truth[:top]))} of the top {top} wrong" for top in (2, 10))


def compare(case, with_peers):
    (truth, exact), (screened, screen) = apart(time_carrylens, case)
    rate = apart(matrix_rate)
    print(f"  exact: {exact}; {case.operations / exact.median / rate:.0%} of {rate / 1e9:.0f} GFLOPS")
    print(f"  screen: {screen}; {wrong_heads(screened, truth)}", flush=True)
    if not with_peers:
        return
    for label, tool in PEERS.items():
        timing = apart(time_peer, case, *tool)
        ratios = f"{timing.median / exact.median:.1f} times exact, {timing.median / screen.median:.0f} times screen"
        print(f"  {label}: {timing}; {ratios}", flush=True)
    ranked, timing = apart(time_attribution, case)
    print(f"  attribution patching: {timing}; {wrong_heads(ranked, truth)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[SMALL, MEDIUM])
    parser.add_argument("--pairs", type=int, default=8)
    parser.add_argument("--shots", type=int, nargs="+", default=[0, 3])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--alone", action="store_true", help="without the other tools")
    arguments = parser.parse_args()
    print(f"float32, {torch.get_num_threads()} threads, {arguments.pairs} depth-1 pairs of both sides")
    for name in arguments.models:
        for shots in arguments.shots:
            case = apart(prepare, name, shots, arguments.pairs, arguments.repeats)
            print(f"{name}, {shots} shots, {case.batch.base.shape[1]} tokens", flush=True)
            compare(case, not arguments.alone)


if __name__ == "__main__":
    main()
