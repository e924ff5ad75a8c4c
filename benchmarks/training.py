"""Time fine-tuning beside a bare PyTorch loop on unpadded batches, in real tokens a second.

The loop's batches hold the mixture's problems, grouped so that all texts of a batch are equally long. It too computes
logits for the answers only, clips the gradient and uses fused AdamW. It runs as PyTorch comes, and on oneDNN,
which finetune uses on some processors. The first steps and the checkpoints are not timed.
"""

import argparse
import time
from contextlib import nullcontext
from functools import partial
from itertools import count, islice
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import torch
from harness import SMALL, apart, load
from transformers import AutoTokenizer

from carrylens import Prompting, Training
from carrylens.addition.arithmetic.prompts import Prompter
from carrylens.addition.training.checkpoints import Checkpoints
from carrylens.addition.training.job import Needs
from carrylens.addition.training.mixture import mixed_problem, pack_problems, solved, step_problems
from carrylens.addition.training.trainer import train
from carrylens.engine.linear import quick_linears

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
        packed = pack_problems(prompter, [mixed_problem(recipe, number)])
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


def trained(name, prompter, recipe, steps):
    """The model after so many steps of `finetune`, and the time at which each ended."""
    model, watch = load(name)[0], Stopwatch()
    needs = Needs(steps, tokens=0, memory=0, disk=0)
    with TemporaryDirectory() as folder:
        train(model, prompter, recipe, needs, model.device, Checkpoints(Path(folder)), watch, load)
    return model.eval(), watch.ends


def finetune_rate(name, prompter, recipe, steps):
    _, ends = trained(name, prompter, recipe, steps)
    problems = (step_problems(recipe, steps, step) for step in range(steps))
    sizes = [sum(len(solved(prompter, problem)[0]) for problem in each) for each in problems]
    return rate(sizes, ends)


def bare_rate(name, prompter, recipe, steps, products=nullcontext):
    model, batches = load(name)[0], list(islice(equal_batches(prompter, recipe), steps))
    with products(model):
        return rate([tokens.numel() for tokens, _ in batches], bare_loop(model, batches, recipe))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMALL)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    prompter = Prompter(AutoTokenizer.from_pretrained(arguments.model), Prompting())
    steps, recipe = (
        WARM_UP + arguments.steps,
        Training(checkpoints=1, trained_layers=0).recipe("laptop"),
    )
    ways = {
        "finetune": finetune_rate,
        "bare loop": bare_rate,
        "bare loop on oneDNN": partial(bare_rate, products=quick_linears),
    }
    # The ways take turns, so that a slow spell of the host falls on all of them.
    rates = {label: [] for label in ways}
    for _ in range(arguments.repeats):
        for label, way in ways.items():
            rates[label].append(apart(way, arguments.model, prompter, recipe, steps))
    print(f"{arguments.model}, float32, {torch.get_num_threads()} threads, {arguments.steps} steps of {recipe.batch}")
    for label, each in rates.items():
        share = "" if label == "finetune" else f"; finetune has {median(rates['finetune']) / median(each):.0%} of it"
        print(f"{label}: {median(each):.0f} tokens a second ({min(each):.0f} to {max(each):.0f}){share}")


if __name__ == "__main__":
    main()
