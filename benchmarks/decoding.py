"""Time cached decoding with the paper's repair beside running the text again for each digit.

Both decode the same batch with the same edits, drop a row when its number ends, and must write the same tokens.
"""

import argparse

import torch
from plain import editing, load, timed

from carrylens import Calibration, Plan
from carrylens.arithmetic.output import written_digits
from carrylens.arithmetic.sampling import uniform_problems
from carrylens.engine.decode import Step
from carrylens.engine.loading import open_engine
from carrylens.engine.settings import DEFAULT_MODEL
from carrylens.repair.apply import Treatment, solve
from carrylens.repair.calibration import Calibrator
from carrylens.repair.paper import paper_steering


def plain_loop(model, prompter, prompts, steering, lengths):
    """Each row's text, written until it has as many characters as `lengths` says."""
    written, texts = [[] for _ in prompts], [""] * len(prompts)
    while rows := [row for row, text in enumerate(texts) if len(text) < lengths[row]]:
        tokens = torch.tensor([[*prompts[row].tokens, *written[row]] for row in rows])
        step = Step(tokens.shape[1] - 1, rows, [len(written_digits(texts[row])) for row in rows])
        edits = {edit.layer: edit for edit in steering.edits(step)}

        def rewrite(layer, pattern, edits=edits):
            if layer in edits:
                pattern[:, :, -1:] = pattern[:, :, -1:] * edits[layer].scale + edits[layer].add

        with editing(model, pattern=rewrite) as forward:
            for row, token in zip(rows, forward(tokens).argmax(-1).tolist(), strict=True):
                written[row].append(token)
                texts[row] = prompter.decode(written[row])
    return texts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--plan", help="a paper plan; without one, a small calibration is run first")
    parser.add_argument("--problems", type=int, default=24)
    parser.add_argument("--digits", type=int, default=20)
    arguments = parser.parse_args()
    model, tokenizer = load(arguments.model)
    problems = uniform_problems(arguments.digits, arguments.problems, "test")
    with open_engine(model, tokenizer) as engine:
        small = Calibration(pairs=16, depths=(1, 2))
        plan = Plan.load(arguments.plan) if arguments.plan else Calibrator(engine, small).plan("paper")
        outputs, cached = timed(lambda: solve(engine, problems, {"paper": Treatment(plan)})["paper"])
    prompts, texts = [engine.prompter.prompt(problem) for problem in problems], [each.text for each in outputs]
    steering, lengths = paper_steering(plan, prompts, engine.heads), [len(text) for text in texts]
    again, uncached = timed(lambda: plain_loop(model, engine.prompter, prompts, steering, lengths))
    if again != texts:
        raise SystemExit(f"The two disagree: {again} and {texts}.")
    print(f"{arguments.model}, float32, {torch.get_num_threads()} threads, {len(problems)} sums in one batch")
    print(f"{arguments.digits} digits: text run again {uncached:.1f} s, cached {cached:.1f} s")
    print(f"{uncached / cached:.1f} times as fast, with the same {sum(lengths)} characters")


if __name__ == "__main__":
    main()
