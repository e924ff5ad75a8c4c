"""Compare recipes for fine-tuning by the accuracy that they reach in the same few minutes.

A few steps are timed first, and the run gets as many as fit. Accuracy is on the finding set, so that choosing a recipe
never touches the test problems.
"""

import argparse
import time
from statistics import mean, median

import numpy as np
import torch
from harness import SMALL, apart, load, measure
from training import trained

from carrylens import Analysis, Prompting, Training
from carrylens.addition.arithmetic.prompts import Prompter
from carrylens.addition.arithmetic.sampling import both_kinds, uniform_problems
from carrylens.addition.training.job import Needs, Processes
from carrylens.addition.training.mixture import judge
from carrylens.batching import even_chunks

DEPTH, DIGITS = 4, 6
# As changes to the laptop preset.
RECIPES = {
    "plain": {"learning_rate": 2e-4, "held": 0.0, "close_calls": False, "trained_layers": 0},
    "held": {"trained_layers": 0},
    "laptop": {},
    "muon": {"learning_rate": 5e-4, "batch": 32, "optimizer": "muon"},
}


def prose_loss(model, tokenizer):
    passages = [torch.tensor([tokenizer.encode(text)]) for text in Analysis().passages()]
    return mean(model(tokens, labels=tokens).loss.item() for tokens in passages)


def compare(name, recipe, minutes):
    model, tokenizer = load(name)
    prompter, before = Prompter(tokenizer, Prompting()), prose_loss(model, tokenizer)
    estimate = Needs.of(model.config, prompter, recipe, Processes.launched()).memory / 2**30
    del model
    steps = round(60 * minutes / median(np.diff(trained(name, prompter, recipe, 5)[1])))
    started = time.perf_counter()
    (model, ends), timing = measure(lambda: trained(name, prompter, recipe, steps), 1)

    def share(problems, column):
        rows = (row for part in even_chunks(problems, 32) for row in judge(model, prompter, part, model.device))
        return f"{mean(row[column] for row in rows):.0%}"

    chains = [each for depth in range(1, DEPTH + 1) for each in both_kinds(depth, 16, "find", width=DIGITS)]
    sums = [each for width in range(3, DIGITS + 1) for each in uniform_problems(width, 48, "find")]
    return (
        f"{steps} steps in {(ends[-1] - started) / 60:.1f} minutes; first digits of chains "
        f"{share(chains, 'first_digit')}; whole sums {share(sums, 'whole_answer')}; prose "
        f"{prose_loss(model, tokenizer) - before:+.2f} nats; {timing.gib:.1f} GiB, estimated at {estimate:.1f}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=list(RECIPES), help=f"any of {', '.join(RECIPES)}")
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--minutes", type=float, default=3)
    parser.add_argument("--bf16", action="store_true")
    arguments = parser.parse_args()
    for label in arguments.recipes:
        training = Training(max_depth=DEPTH, max_digits=DIGITS, checkpoints=1, bf16=arguments.bf16, **RECIPES[label])
        recipe = training.recipe("laptop")
        print(f"{label}: {apart(compare, arguments.model, recipe, arguments.minutes)}", flush=True)


if __name__ == "__main__":
    main()
