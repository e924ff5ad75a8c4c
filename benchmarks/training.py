"""Time fine-tuning beside a bare PyTorch loop on unpadded batches, in real tokens a second.

The loop's batches hold the mixture's problems, grouped so that all texts of a batch are equally long. It too computes
logits for the answers only, clips the gradient and uses fused AdamW. It runs once as PyTorch comes, and once with
carrylens's matrix products, where only waste is left to compare. The first steps and the checkpoints are not timed.
"""

import argparse
import time
from itertools import count, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from harness import SMALL, load

from carrylens import Prompting, Training
from carrylens.engine.linear import quick_linears
from carrylens.engine.prompts import Prompter
from carrylens.training.checkpoints import Checkpoints
from carrylens.training.mixture import mixed_problem, step_problems
from carrylens.training.packing import pack
from carrylens.training.trainer import train

WARM_UP = 2


class Stopwatch:
    """Stands in for the progress bar, which is told of each step's end."""

    def __init__(self):
        self.ends = []

    def advance(self, _share):
        self.ends.append(time.perf_counter())

    def say(self, _line):
        pass


def equal_batches(prompter, recipe):
    waiting = {}
    for number in count():
        packed = pack(prompter, [mixed_problem(recipe, number)])
        rows = waiting.setdefault((packed["input_ids"].numel(), len(packed["targets"])), [])
        rows.append(packed)
        if len(rows) == recipe.batch:
            yield torch.cat([row["input_ids"] for row in rows]), torch.stack([row["targets"] for row in rows])
            rows.clear()


def bare_loop(model, batches, recipe):
    optimizer = torch.optim.AdamW(model.requires_grad_().train().parameters(), recipe.learning_rate, fused=True)
    ends = []
    for tokens, targets in batches:
        logits = model(tokens, use_cache=False, logits_to_keep=targets.shape[1]).logits
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        ends.append(time.perf_counter())
    return ends


def rate(tokens, ends):
    return sum(tokens[WARM_UP:]) / (ends[-1] - ends[WARM_UP - 1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMALL)
    parser.add_argument("--steps", type=int, default=12)
    arguments = parser.parse_args()
    steps, recipe = WARM_UP + arguments.steps, Training(checkpoints=1).recipe("laptop")
    model, tokenizer = load(arguments.model)
    prompter, watch = Prompter(tokenizer, Prompting()), Stopwatch()
    batches = list(islice(equal_batches(prompter, recipe), steps))
    sizes = [tokens.numel() for tokens, _ in batches]
    bare = {"bare loop": rate(sizes, bare_loop(model, batches, recipe))}
    with quick_linears(model):
        bare["bare loop on oneDNN"] = rate(sizes, bare_loop(model, batches, recipe))
    with TemporaryDirectory() as folder:
        train(load(arguments.model)[0], prompter, recipe, steps, model.device, Checkpoints(Path(folder)), watch)
    ours = rate(
        [pack(prompter, step_problems(recipe, steps, i))["input_ids"].numel() for i in range(steps)], watch.ends
    )
    print(f"{arguments.model}, float32, {torch.get_num_threads()} threads, {arguments.steps} steps of {recipe.batch}")
    for label, theirs in bare.items():
        print(f"{label} {theirs:.0f} tokens a second, finetune {ours:.0f}: {ours / theirs:.0%}")


if __name__ == "__main__":
    main()
