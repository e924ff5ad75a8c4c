"""auto-circuit's edge scores. It needs an older transformers, so `edges.py` runs this in an environment of its own.

The tokens come as JSON on standard input, and the last line printed holds the scores and the timing.
"""

import json
import re
import sys
from dataclasses import astuple

import torch
from auto_circuit.data import PromptDataLoader, PromptDataset
from auto_circuit.prune_algos.mask_gradient import mask_gradient_prune_scores
from auto_circuit.utils.graph_utils import patchable_model
from harness import GPT2, load, measure
from transformer_lens import HookedTransformer, loading_from_pretrained


def converted():
    # It knows GPT-2 only by a name that the hub has since changed.
    loading_from_pretrained.OFFICIAL_MODEL_NAMES.append(GPT2)
    stock, tokenizer = load(GPT2)
    model = HookedTransformer.from_pretrained_no_processing(GPT2, hf_model=stock, tokenizer=tokenizer, device="cpu")
    model.cfg.use_attn_result = model.cfg.use_split_qkv_input = model.cfg.use_hook_mlp_in = True
    model.eval().requires_grad_(False)
    return patchable_model(model, factorized=True, slice_output="last_seq", separate_qkv=True)


def name(node):
    ends = {"Resid Start": "embed", "Resid End": "logits"}
    ours = re.sub(r"MLP (\d+)", r"L\1MLP", re.sub(r"A(\d+)\.(\d+)", r"L\1H\2", node.name))
    return ends.get(node.name) or re.sub(r"\.[QKV]", lambda role: role[0].lower(), ours)


def main():
    repeats, *tokens = json.load(sys.stdin)
    base, source, target, foil = map(torch.tensor, tokens)
    model = converted()
    batches = PromptDataLoader(PromptDataset(base, source, list(target), list(foil)), None, 0, batch_size=len(base))
    scores, timing = measure(
        lambda: mask_gradient_prune_scores(model, batches, None, "logit", "avg_diff", mask_val=0.0), repeats
    )
    # Its loss is the metric's negative.
    edges = [[name(edge.src), name(edge.dest), -float(edge.prune_score(scores))] for edge in model.edges]
    print(json.dumps([edges, astuple(timing)]))


if __name__ == "__main__":
    main()
