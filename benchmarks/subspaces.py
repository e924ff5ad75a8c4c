"""Time one fit of the carry's direction beside pyvene's, on the same pairs and through the same matrix library.

pyvene runs whole passes over bases and sources at each step, so its own testing is left out of its time. It is stopped
when it has reached carrylens's accuracy, or has used up the allowed multiple of its time.
"""

import argparse
import random
import time

import pyvene
import torch
from harness import MEDIUM, carry_source, load

import carrylens
from carrylens.engine.linear import quick_linears

BATCH = 32
STEPS_BETWEEN_TESTS = 10


def ours(source, site):
    """Recording the texts is part of the time."""
    started = time.perf_counter()
    found = source.recorded("carry", "find").fit(site, 1, source.recorded("carry", "tune"))
    seconds = time.perf_counter() - started
    return seconds, source.recorded("carry", "test").test([found])["right"].mean()


def theirs(stock, tokenizer, finding, testing, layer):
    """After every few steps, their number, their seconds so far, and the accuracy."""
    place = {"layer": layer, "component": "block_input", "low_rank_dimension": 1}
    config = pyvene.IntervenableConfig([place], pyvene.LowRankRotatedSpaceIntervention)
    wrapped = pyvene.IntervenableModel(config, stock)
    wrapped.disable_model_gradients()
    optimizer = torch.optim.Adam(wrapped.get_trainable_parameters(), 0.01)

    def logits(pairs):
        base = tokenizer([pair.base for pair in pairs], return_tensors="pt")
        source = tokenizer([pair.source for pair in pairs], return_tensors="pt")
        last = {"sources->base": base.input_ids.shape[1] - 1}
        _, output = wrapped(dict(base, logits_to_keep=1), [dict(source, logits_to_keep=1)], last)
        return output.logits[:, -1], torch.tensor([pair.targets.ids[0] for pair in pairs])

    rng = random.Random(0)
    seconds = steps = 0
    while True:
        started = time.perf_counter()
        for _ in range(STEPS_BETWEEN_TESTS):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(*logits(rng.sample(finding.pairs, BATCH))).backward()
            optimizer.step()
        seconds += time.perf_counter() - started
        steps += STEPS_BETWEEN_TESTS
        with torch.no_grad():
            found, targets = logits(testing.pairs)
        yield steps, seconds, float((found.argmax(1) == targets).float().mean())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MEDIUM)
    parser.add_argument("--layer", type=int, required=True, help="that of the residual which carrylens variable chose")
    parser.add_argument("--most", type=float, default=12, help="pyvene's time, as a multiple of carrylens's")
    asked = parser.parse_args()
    stock, tokenizer = load(asked.model)
    model = carrylens.open_model(stock, tokenizer=tokenizer)
    source = carry_source(model, site := f"L{asked.layer}RES")
    finding, testing = (source.swaps("carry", split) for split in ("find", "test"))
    seconds, accuracy = ours(source, site)
    print(f"carrylens: {seconds:.0f} s, {accuracy:.0%} of {len(testing.pairs)} pairs", flush=True)
    with quick_linears(stock):
        for steps, used, reached in theirs(stock, tokenizer, finding, testing, asked.layer):
            print(f"pyvene: {steps} steps, {used:.0f} s, {reached:.0%}; {used / seconds:.1f} times as long", flush=True)
            if reached >= accuracy or used > asked.most * seconds:
                break


if __name__ == "__main__":
    main()
