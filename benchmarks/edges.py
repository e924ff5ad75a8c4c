"""Time the scoring of all of GPT-2's edges by one gradient, beside two peers, whose scores must be the same.

The leading edges are also checked against plain hooks. All use PyTorch's default matrix library.
"""

import argparse
import json
import subprocess
from functools import partial
from pathlib import Path

import torch
from harness import GPT2, Timing, apart, load, measure
from texts import as_tokens, lead, one_length
from transformers import AutoTokenizer

import carrylens
from carrylens.engine.loading import find_source, open_engine
from carrylens.methods.circuits.edges import EdgeModel
from carrylens.methods.circuits.search import Search
from carrylens.methods.patching.contrast import Setup
from carrylens.methods.patching.metrics import logit_difference
from carrylens.methods.patching.tokens import TokenizedTask
from carrylens.tasks.reading import read_task

TOLERANCE, CHECKED = 1e-3, 8


def time_carrylens(pairs, repeats):
    torch.backends.mkldnn.enabled = False
    source = find_source(GPT2)
    tokens = TokenizedTask.of(read_task(pairs), source).tokens
    with open_engine(source) as engine:
        model = EdgeModel(engine, Setup((logit_difference,)))
        scores, timing = measure(partial(Search(model, tokens, ()).scores, "gradient"), repeats)
    scores, graph = scores.sum(0), model.graph
    return {
        (graph.senders[s], graph.receivers[r]): float(scores[r, s]) for r, s in zip(*graph.every.nonzero(), strict=True)
    }, timing


def time_transformer_lens(pairs):
    from transformer_lens.model_bridge import TransformerBridge
    from transformer_lens.tools.analysis.attribution_patching import EdgeAttributionConfig, attribution_patch

    model = TransformerBridge.boot_transformers(GPT2, device="cpu", dtype=torch.float32).eval()
    base, source, target, foil = as_tokens(pairs, AutoTokenizer.from_pretrained(GPT2))

    def name(node):
        if node.head is None:
            return node.kind if node.kind in ("embed", "logits") else f"L{node.layer}MLP"
        return f"L{node.layer}H{node.head}" + ("" if node.kind == "attn_head_out" else f".{node.kind[0]}")

    def one(row):
        """Its metric cannot tell one pair from another."""

        def metric(logits):
            return lead(logits, target[row], foil[row])[0]

        return attribution_patch(model, source[row], base[row], metric, EdgeAttributionConfig("edge")).edge_scores

    totals, seconds = {}, 0
    for index in range(len(pairs)):
        scores, timing = measure(partial(one, slice(index, index + 1)), 1)
        seconds += timing.median
        for (sender, receiver), score in scores.items():
            edge = name(sender), name(receiver)
            totals[edge] = totals.get(edge, 0) + score / len(pairs)
        del scores
    return totals, timing.times(seconds / timing.median)


def time_auto_circuit(python, pairs, repeats):
    asked = [repeats, *(each.tolist() for each in as_tokens(pairs, AutoTokenizer.from_pretrained(GPT2)))]
    command = [python, Path(__file__).with_name("with_auto_circuit.py")]
    done = subprocess.run(command, input=json.dumps(asked), stdout=subprocess.PIPE, text=True, check=True)
    edges, timing = json.loads(done.stdout.splitlines()[-1])
    return {(sender, receiver): score for sender, receiver, score in edges}, Timing(*timing)


def gap_to_plain_hooks(pairs):
    """The largest, over the leading edges and a neuron. A head's q, k or v is made again from its changed input."""
    (model, tokenizer), opened = load(GPT2), carrylens.open_model(GPT2)
    (base, source, target, foil), layers = as_tokens(pairs[:1], tokenizer), model.transformer.h

    def run(tokens, module=None, hook=None):
        seen = {}
        hooks = [module.register_forward_hook(hook)] if module else []
        for index, layer in enumerate(layers):
            for key, each in (
                (f"L{index}H", layer.attn.c_proj),
                (f"L{index}MLP", layer.mlp.c_proj),
                (index, layer.ln_1),
            ):
                hooks.append(each.register_forward_pre_hook(lambda _, given, key=key: seen.update({key: given[0]})))
        found = float(lead(model(tokens).logits, target, foil))
        for each in hooks:
            each.remove()
        return found, seen

    (before, old), (_, new) = run(base), run(source)

    def change(sender):
        if sender == "embed":
            return new[0] - old[0]
        layer, is_mlp = layers[int(sender[1:].partition("M")[0].partition("H")[0])], sender.endswith("MLP")
        key = sender if is_mlp else sender.partition("H")[0] + "H"
        mask = 1 if is_mlp else torch.arange(768) // 64 == int(sender.partition("H")[2])
        return (new[key] - old[key]) * mask @ (layer.mlp if is_mlp else layer.attn).c_proj.weight

    def effect(sender, receiver):
        index = 0 if receiver == "logits" else int(receiver[1:].partition("M")[0].partition("H")[0])
        if "." not in receiver:
            norm = model.transformer.ln_f if receiver == "logits" else layers[index].ln_2
            return run(base, norm, lambda _, given, __: norm.forward(given[0] + change(sender)))[0] - before
        at = 768 * "qkv".index(receiver[-1]) + 64 * int(receiver[:-2].partition("H")[2])
        made = layers[index].attn.c_attn(layers[index].ln_1(old[index] + change(sender)))[..., at : at + 64]
        return (
            run(base, layers[index].attn.c_attn, lambda *given: given[2].slice_scatter(made, 2, at, at + 64))[0]
            - before
        )

    edges = carrylens.circuit(opened, pairs[:1], size=1, steps=0, quiet=True).parts[:CHECKED]
    neuron = carrylens.patch(opened, pairs[:1], site="neuron", candidates=1, quiet=True).summary.iloc[0]
    inner, given = layers[neuron["layer"]].mlp.act, new[f"L{neuron['layer']}MLP"]
    plain = (
        run(base, inner, lambda *seen: torch.where(torch.arange(3072) == neuron["neuron"], given, seen[2]))[0] - before
    )
    return max(
        abs(plain - neuron["value"]),
        *(abs(effect(row.sender, row.receiver) - row.effect) for row in edges.itertuples()),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--auto-circuit", metavar="PYTHON", help="an interpreter that has auto-circuit")
    arguments = parser.parse_args()
    pairs = one_length(arguments.pairs)
    ours, timing = apart(time_carrylens, pairs, arguments.repeats)
    peers = {"TransformerLens": apart(time_transformer_lens, pairs)}
    if arguments.auto_circuit:
        peers["auto-circuit"] = time_auto_circuit(arguments.auto_circuit, pairs, arguments.repeats)
    gaps = {name: max(abs(ours[edge] - theirs[edge]) for edge in ours) for name, (theirs, _) in peers.items()}
    gaps["plain hooks"] = apart(gap_to_plain_hooks, pairs)
    if not max(gaps.values()) <= TOLERANCE:
        raise RuntimeError(f"The results differ: {gaps}.")
    print(f"{len(pairs)} pairs, {len(ours):,} edges; exact effects within {gaps['plain hooks']:.0e} of plain hooks")
    print(f"  carrylens: {timing}")
    for name, (_, peer) in peers.items():
        print(f"  {name}: {peer}; {peer.median / timing.median:.1f} times; scores within {gaps[name]:.0e}")


if __name__ == "__main__":
    main()
