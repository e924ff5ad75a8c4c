"""Compare recipes for fine-tuning by the accuracy that they reach in the same few minutes.

A few steps are timed first, and the run gets as many as fit. Accuracy is on the finding set, so that choosing a recipe
never touches the test problems.
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path
from statistics import mean, median
from tempfile import TemporaryDirectory

import numpy as np
import torch
from harness import SMALL, apart, load
from training import Stopwatch

from carrylens import Analysis, Prompting, Training
from carrylens.arithmetic.prompts import Prompter
from carrylens.arithmetic.sampling import both_kinds, uniform_problems
from carrylens.batching import even_chunks
from carrylens.training.checkpoints import Checkpoints
from carrylens.training.packing import judge
from carrylens.training.trainer import train

DEPTH, DIGITS = 4, 6
LAPTOP = Training(max_depth=DEPTH).recipe("laptop")
MUON = replace(LAPTOP, optimizer="muon", batch=32, learning_rate=5e-4, held=0.5, close_calls=True)
RECIPES = {
    "laptop": LAPTOP,
    "gentle": Training(max_depth=DEPTH).recipe("gentle"),
    "close-calls": replace(LAPTOP, close_calls=True),
    "last-layers": replace(LAPTOP, trained_layers=12),
    "muon": MUON,
    "muon-last-layers": replace(MUON, trained_layers=12),
}


def trained(name, prompter, recipe, steps):
    model, watch = load(name)[0], Stopwatch()
    with TemporaryDirectory() as folder:
        train(model, prompter, recipe, steps, model.device, Checkpoints(Path(folder)), watch, load)
    return model.eval(), watch.ends


def prose_loss(model, tokenizer):
    passages = [torch.tensor([tokenizer.encode(text)]) for text in Analysis().passages()]
    return mean(model(tokens, labels=tokens).loss.item() for tokens in passages)


def compare(name, recipe, minutes):
    model, tokenizer = load(name)
    prompter, before = Prompter(tokenizer, Prompting()), prose_loss(model, tokenizer)
    steps = round(60 * minutes / median(np.diff(trained(name, prompter, recipe, 6)[1])))
    started = time.perf_counter()
    model, ends = trained(name, prompter, recipe, steps)

    def share(problems, measure):
        rows = (row for part in even_chunks(problems, 32) for row in judge(model, prompter, part, model.device))
        return f"{mean(row[measure] for row in rows):.0%}"

    depths = [share(both_kinds(depth, 32, "find", width=DIGITS), "first_digit") for depth in range(1, DEPTH + 1)]
    sums = [share(uniform_problems(width, 64, "find"), "whole_answer") for width in (3, DIGITS)]
    return (
        f"{steps} steps in {(ends[-1] - started) / 60:.1f} minutes; by depth {', '.join(depths)}; sums "
        f"of 3 and {DIGITS} digits {', '.join(sums)}; prose {prose_loss(model, tokenizer) - before:+.2f} nats"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=list(RECIPES), help=f"any of {', '.join(RECIPES)}")
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--minutes", type=float, default=3)
    parser.add_argument("--bf16", action="store_true")
    arguments = parser.parse_args()
    for label in arguments.recipes:
        recipe = replace(RECIPES[label], max_digits=DIGITS, checkpoints=1, bf16=arguments.bf16)
        print(f"{label}: {apart(compare, arguments.model, recipe, arguments.minutes)}", flush=True)


if __name__ == "__main__":
    main()
