"""Time twenty conditions at the last token, beside twenty plain passes with hooks.

python benchmarks/conditions.py [MODEL]
"""

import sys
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import carrylens

CONDITIONS = 20
PAIRS = Path(__file__).parents[1] / "examples" / "indirect_objects.csv"


def plain_passes(stock, tokenizer, texts, layers):
    """Zero one MLP at the last token in each pass, over all texts as one padded batch."""
    batch = tokenizer(texts, return_tensors="pt", padding=True, padding_side="left")
    positions = (batch["attention_mask"].cumsum(1) - 1).clamp_min(0)
    mlps = [module for name, module in stock.named_modules() if name.endswith(".mlp")]
    for layer in layers:
        with mlps[layer].register_forward_hook(lambda _, __, out: out.index_fill(1, torch.tensor(out.shape[1] - 1), 0)):
            yield stock(**batch, position_ids=positions, logits_to_keep=1, use_cache=False).logits[:, -1]


@torch.no_grad()
def main(name="openai-community/gpt2"):
    stock = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    model = carrylens.open_model(stock, tokenizer=tokenizer)
    task = carrylens.read_task(PAIRS).select(range(128))
    layers = [number * model.layers // CONDITIONS for number in range(CONDITIONS)]
    conditions = {str(number): carrylens.Edit.zero(f"L{layer}MLP", at="last") for number, layer in enumerate(layers)}
    model.measure(task.select(range(4)), conditions)

    started = time.perf_counter()
    frame = model.measure(task, conditions).frame
    ours = time.perf_counter() - started
    texts = list(frame.query("condition == '0'")["source"])
    started = time.perf_counter()
    written = [
        tokenizer.batch_decode(logits.argmax(1)[:, None]) for logits in plain_passes(stock, tokenizer, texts, layers)
    ]
    plain = time.perf_counter() - started

    assert written == [list(frame[frame["condition"] == name]["next_token"]) for name in conditions]
    print(f"{len(texts)} texts: measure {ours:.1f} s, plain passes {plain:.1f} s, a share of {ours / plain:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
