"""Solved problems laid end to end in one row, so that nothing is padded and only the answers get logits.

Each text's positions start again at zero, which is how transformers knows to keep the texts from seeing each other.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Annotated, Any

import torch
from torch import Tensor

from carrylens.arithmetic.problem import Problem
from carrylens.arithmetic.prompts import Prompter
from carrylens.engine.anatomy import unsupported

# input_ids and position_ids are `[1 tokens]`; logits_to_keep and targets are `[answer_tokens]`.
Packed = dict[str, Tensor]


def pack(prompter: Prompter, problems: Sequence[Problem]) -> Packed:
    tokens: list[int] = []
    positions: list[int] = []
    reading: list[int] = []
    targets: list[int] = []
    for problem in problems:
        answer = prompter.answer_tokens(problem)
        text = [*prompter.prompt(problem).tokens, *answer]
        tokens += text
        positions += range(len(text))
        reading += range(len(tokens) - len(answer) - 1, len(tokens))
        targets += [*answer, _end_token(prompter)]
    parts = {"input_ids": [tokens], "position_ids": [positions], "logits_to_keep": reading, "targets": targets}
    return {name: torch.tensor(part) for name, part in parts.items()}


def answer_logits(model: Any, packed: Packed) -> Annotated[Tensor, "answer_tokens vocabulary"]:
    inputs = {name: packed[name] for name in ("input_ids", "position_ids", "logits_to_keep")}
    return model(**inputs, use_cache=False).logits[0].float()


def judge(model: Any, prompter: Prompter, problems: Sequence[Problem], device: torch.device) -> list[dict[str, bool]]:
    """With the right answer fed in, a problem whose every token is right is one that greedy decoding solves."""
    packed = {name: part.to(device) for name, part in pack(prompter, problems).items()}
    with torch.no_grad():
        right = (answer_logits(model, packed).argmax(-1) == packed["targets"]).tolist()
    ends = [0, *accumulate(len(problem.answer) + 1 for problem in problems)]
    return [{"first_digit": right[start], "whole_answer": all(right[start:end])} for start, end in pairwise(ends)]


def check_packing(model: Any, prompter: Prompter) -> None:
    """A model that let one text see the one before would train without a sign of it."""
    problems = [Problem(9, 8), Problem(44, 28)]
    with torch.no_grad():
        together, alone = (answer_logits(model.eval(), pack(prompter, part)) for part in (problems, problems[1:]))
    wanted = sum(len(problem.answer) + 1 for problem in problems)
    if len(together) != wanted or (together[-len(alone) :] - alone).abs().max() > 1e-3 * alone.abs().max():
        raise unsupported(model, "it does not keep packed texts apart, which training needs")


def _end_token(prompter: Prompter) -> int:
    end = prompter.tokenizer.eos_token_id
    return prompter.tokenizer.encode("\n", add_special_tokens=False)[-1] if end is None else end
