"""Run the engine on the shapes of the paper's four models, with random weights, and compare it with the plain loop."""

import argparse
from functools import partial

import plain
import torch
from batch import Batch
from carrylens.engine.sweep import sweep
from harness import SMALL, apart, measure
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from carrylens.arithmetic.prompting import Prompting
from carrylens.arithmetic.sampling import carry_pairs
from carrylens.sums.opening import open_sums

FIELDS = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size")
SHAPES = {
    "Mistral-7B": ("mistral", 4096, 14336, 32, 8, 128, 32000),
    "Llama-2-7B": ("llama", 4096, 11008, 32, 32, 128, 32000),
    "Gemma-7B": ("gemma", 3072, 24576, 16, 16, 256, 256000),
    "Gemma2-2B": ("gemma2", 2304, 9216, 8, 4, 256, 256000),
}
# Of the largest effect. A random model's probabilities are so small that any absolute bound would pass.
TOLERANCE = 1e-3
# The tokenizer is SmolLM2's, where the default prefix has an id beyond the smaller vocabularies.
PROMPTING = Prompting(prefix="Add:")


def run(name, layers, count, device):
    family, *sizes = SHAPES[name]
    config = AutoConfig.for_model(family, num_hidden_layers=layers, **dict(zip(FIELDS, sizes, strict=True)))
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval().requires_grad_(False)
    pairs = carry_pairs(1, count, "find")
    with open_sums(model, AutoTokenizer.from_pretrained(SMALL), PROMPTING) as engine:
        exact, exact_timing = measure(partial(sweep, engine, pairs, method="exact"), 1)
        screen, screen_timing = measure(partial(sweep, engine, pairs, candidates=4), 1)
    sample = {exact.ranked()[0], (0, 0), (layers - 1, engine.heads - 1)}
    reference = plain.effects(model, Batch.of(engine.prompter, pairs), sample)
    gap = max((effect - exact.effect[:, *head]).abs().max() for head, effect in reference.items())
    if not (share := float(gap / exact.effect.abs().max())) <= TOLERANCE:
        raise RuntimeError(f"On {name}, exact and the plain loop disagree by {share:.0e} of the largest effect.")
    same = "the same" if exact.ranked()[:2] == screen.ranked()[:2] else "other"
    return f"{name}: exact {exact_timing}, within {share:.0e}; screen {screen_timing}, {same} top two"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=list(SHAPES), help=f"any of {', '.join(SHAPES)}")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--pairs", type=int, default=4)
    parser.add_argument("--device", default="cpu", help="the memory shown is the host's")
    arguments = parser.parse_args()
    print(f"float32 on {arguments.device}, {arguments.layers} layers, {arguments.pairs} pairs")
    for name in arguments.shapes:
        print(apart(run, name, arguments.layers, arguments.pairs, arguments.device), flush=True)


if __name__ == "__main__":
    main()
