"""Texts laid end to end in a few short rows, so that little is padded and only the scored tokens get logits.

Each text's positions start again at zero, which is how transformers knows to keep the texts from seeing each other.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Annotated, Any

import torch
from torch import Tensor

from carrylens.addition.arithmetic.problem import Problem
from carrylens.addition.arithmetic.prompts import Prompter
from carrylens.engine.anatomy import unsupported

# input_ids and position_ids are `[rows tokens]`; `scored`, which indexes them flattened, and targets are `[scored]`.
Packed = dict[str, Tensor]
# The tokens that are read, and the targets of the last ones.
Text = tuple[Sequence[int], Sequence[int]]
# Attention costs the square of a row's length.
ROW = 96


def solved(prompter: Prompter, problem: Problem) -> Text:
    answer = prompter.answer_tokens(problem)
    return [*prompter.prompt(problem).tokens, *answer], [*answer, _end_token(prompter)]


def pack(texts: Sequence[Text]) -> Packed:
    """Each text, from the longest on, goes into the row that is shortest so far. Targets keep the texts' order."""
    count = max(1, min(len(texts), sum(len(tokens) for tokens, _ in texts) // ROW))
    rows: list[list[tuple[int, int]]] = [[] for _ in range(count)]
    ends = {}
    for index in sorted(range(len(texts)), key=lambda index: -len(texts[index][0])):
        row = min(range(count), key=lambda row: len(rows[row]))
        rows[row] += ((token, position) for position, token in enumerate(texts[index][0]))
        ends[index] = row, len(rows[row])
    length = max(map(len, rows))
    tokens, positions = torch.tensor([row + [(0, 0)] * (length - len(row)) for row in rows]).movedim(-1, 0).contiguous()
    scored = [
        row * length + at for index, (row, end) in sorted(ends.items()) for at in range(end - len(texts[index][1]), end)
    ]
    targets = torch.tensor([target for _, own in texts for target in own])
    return {"input_ids": tokens, "position_ids": positions, "scored": torch.tensor(scored), "targets": targets}


def pack_problems(prompter: Prompter, problems: Sequence[Problem]) -> Packed:
    return pack([solved(prompter, problem) for problem in problems])


def answer_logits(model: Any, packed: Packed) -> Annotated[Tensor, "scored vocabulary"]:
    # DDP keeps the model as its `module`. `logits_to_keep` would take the same positions of every row.
    head = getattr(model, "module", model).get_output_embeddings()
    with head.register_forward_pre_hook(lambda _, inputs: inputs[0].flatten(0, 1)[None, packed["scored"]]):
        logits = model(input_ids=packed["input_ids"], position_ids=packed["position_ids"], use_cache=False).logits
    return logits[0].float()


def judge(model: Any, prompter: Prompter, problems: Sequence[Problem], device: torch.device) -> list[dict[str, bool]]:
    """Judge each problem in one pass. With the right answer fed in, a problem whose every token is right is one that
    greedy decoding solves.
    """
    packed = {name: part.to(device) for name, part in pack_problems(prompter, problems).items()}
    with torch.no_grad():
        right = (answer_logits(model, packed).argmax(-1) == packed["targets"]).tolist()
    ends = [0, *accumulate(len(prompter.answer_tokens(problem)) + 1 for problem in problems)]
    return [{"first_digit": right[start], "whole_answer": all(right[start:end])} for start, end in pairwise(ends)]


def check_packing(model: Any, prompter: Prompter) -> None:
    """A model that let one text see the one before would train without a sign of it."""
    # The shorter is packed behind the longer, where it could see it.
    problems = [Problem(4444, 2828), Problem(9, 8)]
    with torch.no_grad():
        together, alone = (
            answer_logits(model.eval(), pack_problems(prompter, part)) for part in (problems, problems[1:])
        )
    wanted = sum(len(prompter.answer_tokens(problem)) + 1 for problem in problems)
    if len(together) != wanted or (together[-len(alone) :] - alone).abs().max() > 1e-3 * alone.abs().max():
        raise unsupported(model, "it does not keep packed texts apart, which training needs")


def _end_token(prompter: Prompter) -> int:
    end = prompter.tokenizer.eos_token_id
    return prompter.tokenizer.encode("\n", add_special_tokens=False)[-1] if end is None else end
