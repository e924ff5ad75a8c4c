"""Time a screen of 16,384 features in GPT-2 beside one of the same layer's neurons, and watch its memory.

The dictionary keeps its 32 largest features and has random weights, which cost as much as trained ones.
"""

from pathlib import Path

import torch
from harness import GPT2, load, measure

import carrylens

FEATURES = 16_384
LAYER = 6
PAIRS = Path(__file__).parents[1] / "examples" / "indirect_objects.csv"


def random_dictionary(size):
    directions = torch.randn(FEATURES, size, generator=torch.Generator().manual_seed(0)) / size**0.5

    def encode(vectors):
        values, indices = (vectors @ directions.T).topk(32, sorted=False)
        return values.new_zeros(len(vectors), FEATURES).scatter(1, indices, values)

    return carrylens.Dictionary(f"L{LAYER}RES", encode, lambda features: features @ directions, check=False)


def main():
    stock, tokenizer = load(GPT2)
    model = carrylens.open_model(stock, tokenizer=tokenizer, dictionary=random_dictionary(stock.config.hidden_size))
    task = carrylens.read_task(PAIRS)

    def screen(site, pairs):
        chosen = task.select(range(pairs))
        return measure(lambda: carrylens.patch(model, chosen, site=site, layers=[LAYER], quiet=True), 1)

    screen("neuron", 2)
    for site, pairs in (("neuron", 8), ("feature", 8), ("feature", 32)):
        found, timing = screen(site, pairs)
        print(f"{site}s, {pairs} pairs: {timing}, with {len(found.summary)} patched exactly", flush=True)


if __name__ == "__main__":
    main()
