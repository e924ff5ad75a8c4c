"""Measure time and peak memory at ten times the problems, and the memory of a large model's standard trace."""

import argparse
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
from harness import GPT2, LARGE, SMALL, apart, load, measure

import carrylens
from carrylens.addition.arithmetic.sampling import uniform_problems
from carrylens.addition.source import Sums

STANDARD = Sums(preset="standard").sizes
NAMES = Path(__file__).parent.parent / "examples" / "indirect_objects.csv"


def patch(count):
    (model, tokenizer), pairs = load(GPT2), pd.read_csv(NAMES).sample(count, replace=True, random_state=0)
    # A pair that is listed again counts once, so each gets a number.
    numbers = [f"{number}. " for number in range(count)]
    pairs = pairs.assign(base=numbers + pairs["base"], source=numbers + pairs["source"])
    return measure(partial(carrylens.patch, model, pairs, tokenizer=tokenizer, candidates=8, quiet=True), 1)[1]


def trace(count):
    model, tokenizer = load(SMALL)
    return measure(partial(carrylens.trace, model, tokenizer=tokenizer, count=count, quiet=True), 1)[1]


def solve(count):
    (model, tokenizer), problems = load(SMALL), uniform_problems(5, count, "test")
    return measure(partial(carrylens.solve, model, problems, tokenizer=tokenizer, quiet=True), 1)[1]


def read(count):
    with TemporaryDirectory() as folder:
        path = Path(folder) / "problems.csv"
        path.write_text("x,y\n" + "".join(f"{10**9 + 7 * row},{10**9 + row}\n" for row in range(count)))
        return measure(partial(carrylens.read_problems, path), 1)[1]


def standard_trace(depth):
    """Loading is included, since it may be the peak."""
    options = {"count": STANDARD["pairs"], "method": STANDARD["method"], "candidates": STANDARD["candidates"]}
    return measure(partial(carrylens.trace, LARGE, depth=depth, quiet=True, **options), 1)[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depths", type=int, nargs="*", default=STANDARD["groups"])
    arguments = parser.parse_args()
    for work, count in ((patch, 48), (trace, 32), (solve, 100), (read, 100_000)):
        few, many = apart(work, count), apart(work, 10 * count)
        growth = f"{many.median / few.median:.1f} times the time, {many.gib / few.gib - 1:+.0%} memory"
        print(f"{work.__name__}: {count} in {few}; {10 * count} in {many}; {growth}", flush=True)
    for depth in arguments.depths:
        print(f"{LARGE}, standard trace at depth {depth}: {apart(standard_trace, depth)}", flush=True)


if __name__ == "__main__":
    main()
