"""Time decoding with the paper's repair in carrylens, in nnsight with a cache, and with the text run again each time.

All decode one batch with the same edits and the same matrix library, and drop a row when its number ends. The uncached
loop runs once, first, and the others must write its texts before they are timed.
"""

import argparse
from collections import defaultdict
from functools import partial
from importlib import import_module
from types import SimpleNamespace

import plain
import torch
from harness import MEDIUM, SMALL, apart, load, measure

from carrylens.addition.arithmetic.mistakes import is_finished, written_digits
from carrylens.addition.arithmetic.prompts import Prompter
from carrylens.addition.arithmetic.sampling import uniform_problems
from carrylens.addition.repair.apply import Treatment, solve
from carrylens.addition.repair.calibration import Calibrator
from carrylens.addition.repair.plan import Calibration
from carrylens.addition.sums.decoding import most_digits
from carrylens.addition.sums.engine import open_sums
from carrylens.engine.linear import quick_linears


def prepare(name, problems):
    with open_sums(*load(name)) as engine:
        plan = Calibrator(engine, Calibration(pairs=16, depths=(1, 2))).plan("paper")
        if with_carrylens(engine, plan, problems) == with_carrylens(engine, None, problems):
            raise RuntimeError("The repair changes no text, so a tool that left it out would pass for agreeing.")
    return plan


def with_carrylens(engine, plan, problems):
    return [each.text for each in solve(engine, problems, {"paper": Treatment(plan)})["paper"]]


def algorithm_1(plan, prompts, digits_written, heads, position):
    """The paper's edits of one step, as a scale and an addition for each layer's last row of attention."""
    shape = (len(prompts), heads, 1, position + 1)
    edits = defaultdict(lambda: SimpleNamespace(scale=torch.ones(shape), add=torch.zeros(shape)))
    for row, (prompt, written) in enumerate(zip(prompts, digits_written, strict=True)):
        problem = prompt.problem
        for column in problem.answer_columns[:-1][written : written + 1]:
            if problem.carries_into(column):
                deciding = problem.deciding(column)
                depth = max(each for each in plan.carry_heads if each <= deciding - column)
                for layer, head in plan.carry_heads[depth]:
                    edits[layer].add[row, head, 0, prompt.layout.column(deciding)] = plan.strength
            else:
                for layer, head in plan.carry_heads[1]:
                    edits[layer].scale[row, head, 0, prompt.layout.column(column + 1)] = 0
    return dict(edits)


def by_hand(start, prompter, heads, plan, problems):
    prompts = [prompter.prompt(problem) for problem in problems]
    step = start(prompts)
    written, texts = [[] for _ in prompts], [""] * len(prompts)
    while rows := [
        row
        for row, text in enumerate(texts)
        if not is_finished(text) and len(written[row]) < most_digits(problems[row].answer)
    ]:
        position = len(prompts[rows[0]].tokens) + len(written[rows[0]]) - 1
        digits = [len(written_digits(texts[row])) for row in rows]
        logits = step(rows, written, algorithm_1(plan, [prompts[row] for row in rows], digits, heads, position))
        for row, token in zip(rows, logits[:, -1].argmax(-1).tolist(), strict=True):
            written[row].append(token)
            texts[row] = prompter.decode(written[row])
    return texts


def time_tool(tool, name, plan, problems, repeats, expected=None):
    model, tokenizer = load(name)

    def checked(work):
        if expected is not None and (texts := work()) != expected:
            raise RuntimeError(f"{tool} wrote {texts}, and the uncached loop {expected}.")
        return measure(work, repeats)

    if tool == "carrylens":
        with open_sums(model, tokenizer) as engine:
            return checked(partial(with_carrylens, engine, plan, problems))
    prompter, heads = Prompter(tokenizer, plan.prompting), model.config.num_attention_heads
    with quick_linears(model):
        start = partial(plain.uncached, model)
        if tool == "nnsight":
            start = import_module("with_nnsight").cached(model, tokenizer)
        return checked(partial(by_hand, start, prompter, heads, plan, problems))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[SMALL, MEDIUM])
    parser.add_argument("--problems", type=int, default=24)
    parser.add_argument("--digits", type=int, default=20)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    problems = uniform_problems(arguments.digits, arguments.problems, "test")
    print(f"float32, {torch.get_num_threads()} threads, {len(problems)} sums of {arguments.digits} digits in one batch")
    for name in arguments.models:
        plan = apart(prepare, name, problems)
        texts, slow = apart(time_tool, "uncached", name, plan, problems, 1)
        print(f"{name}, {sum(map(len, texts))} characters written\n  uncached: {slow}", flush=True)
        for tool in ("nnsight", "carrylens"):
            timing = apart(time_tool, tool, name, plan, problems, arguments.repeats, texts)[1]
            print(f"  {tool}: {timing}; {slow.median / timing.median:.1f} times as fast as uncached", flush=True)


if __name__ == "__main__":
    main()
