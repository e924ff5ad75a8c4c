"""Train small, confident adders from random weights, as models on which to test `screen`.

Each is a Llama of three layers that adds operands of exactly `--digits` digits, written `{x}+{y}=`.
"""

import argparse
import random
from pathlib import Path

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from carrylens.arithmetic.problem import State
from carrylens.arithmetic.sampling import draw_chain, join_columns, split_of

VOCABULARY = ["<s>", "</s>", *"0123456789+="]
BATCH, WARM_UP, RATE = 64, 50, 3e-3


def tokenizer():
    core = Tokenizer(models.WordLevel({token: i for i, token in enumerate(VOCABULARY)}, unk_token="</s>"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated"), decoders.Fuse()
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")


def solved_sum(rng, digits):
    """From the tuning set, and padded to one length with end tokens."""
    while True:
        if rng.random() < 0.6:
            columns = draw_chain(rng, rng.randrange(1, digits), digits, rng.choice([State.KILLS, State.GENERATES]), "+")
        else:
            passing, xs = rng.choice([0, 0.3, 0.6]), [rng.randrange(10) for _ in range(digits)]
            columns = [(x, 9 - x if rng.random() < passing else rng.randrange(10)) for x in xs]
        if all(columns[0]) and split_of(problem := join_columns(columns, "+")) == "tune":
            return [0, *map(VOCABULARY.index, f"{problem}={problem.answer}"), 1, 1][: 3 * digits + 5]


def train(seed, digits, heads, steps, device):
    torch.manual_seed(seed)
    shape = {"hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 3, "num_attention_heads": heads}
    rope = {"rope_type": "default", "rope_theta": 100.0}
    config = LlamaConfig(vocab_size=len(VOCABULARY), bos_token_id=0, eos_token_id=1, rope_parameters=rope, **shape)
    config.carrylens_prompting = {"template": "{x}{op}{y}="}
    model, rng = LlamaForCausalLM(config).to(device), random.Random(seed)
    matrices = {weight: None for weight in model.model.layers.parameters() if weight.dim() == 2}
    optimizers = [
        torch.optim.Muon(list(matrices), RATE, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([weight for weight in model.parameters() if weight not in matrices], RATE),
    ]
    for step in range(steps):
        tokens = torch.tensor([solved_sum(rng, digits) for _ in range(BATCH)], device=device)
        logits = model(tokens[:, :-1], logits_to_keep=digits + 2, use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, -digits - 2 :].flatten())
        model.zero_grad()
        loss.backward()
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = RATE * min(1, (step + 1) / WARM_UP, 2 * (1 - step / steps))
            optimizer.step()
    return model, loss.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--digits", type=int, default=8)
    parser.add_argument("--heads", type=int, default=4)
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    model, loss = train(arguments.seed, arguments.digits, arguments.heads, arguments.steps, arguments.device)
    model.bfloat16().save_pretrained(arguments.out)
    tokenizer().save_pretrained(arguments.out)
    print(f"{arguments.out}: last loss {loss:.5f}")


if __name__ == "__main__":
    main()
