"""The training problems, 40% random, 30% CC and 30% OC, and the short rows into which their texts are packed.

Nothing is stored or depends on what was drawn before, so a resumed run, or another process, gets the same ones.

Each text's positions start again at zero, which is how transformers knows to keep the texts from seeing each other.
"""

import random
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from math import ceil
from typing import Annotated, Any

import torch
from torch import Tensor

from carrylens.addition.arithmetic.problem import Problem, State, column_state
from carrylens.addition.arithmetic.prompts import Prompter
from carrylens.addition.arithmetic.sampling import Column, Split, draw_chain, join_columns, split_of
from carrylens.addition.training.settings import Recipe
from carrylens.engine.anatomy import unsupported

_CC = State.GENERATES
_OC = State.KILLS
# What the first column's deciding column does, or None for a random problem. Spread, so that small batches mix too.
_TURNS = (None, _CC, _OC, None, _CC, _OC, None, _CC, _OC, None)
# A column that comes to 9 passes a carry on, and those that come to 8 or 10 are the easiest to mistake for one.
_OFF_BY = (-1, 0, 0, 0, 1)
_SHARES_CLOSE = (0, 0.4, 0.8)


def mixed_problem(recipe: Recipe, number: int, split: Split = "tune") -> Problem:
    """Training takes the tuning set alone, so heads are found, and results measured, on problems that it never saw."""
    rng = random.Random(f"mixture/{split}/{recipe.seed}/{number}")
    deciding = _TURNS[number % len(_TURNS)]
    depth = rng.randint(1, recipe.max_depth)
    width = rng.randint(1 if deciding is None else depth + 1, recipe.columns)
    while True:
        if width == 1 and recipe.zeros:
            # A lone column may hold a 0, which the first column of a longer number never does.
            columns = [_any_column(rng, 1, recipe.group)]
        elif deciding is None:
            share = rng.choice(_SHARES_CLOSE) if recipe.close_calls else 0
            columns = [_any_column(rng, column, recipe.group, share) for column in range(width)]
        else:
            columns = draw_chain(rng, depth, width, deciding, "+", recipe.group)
        problem = join_columns(_no_deeper(columns, recipe.max_depth, recipe.group, rng), "+", recipe.group)
        if split_of(problem) == split:
            return problem


def step_problems(recipe: Recipe, steps: int, step: int) -> list[Problem]:
    """Return one step's problems. Each epoch after the first shows the first one's again, in another order."""
    in_epoch = ceil(steps * recipe.batch / recipe.epochs)
    places = (divmod(at, in_epoch) for at in range(step * recipe.batch, (step + 1) * recipe.batch))
    numbers = (_order(in_epoch, recipe.seed, epoch)[at] if epoch else at for epoch, at in places)
    return [mixed_problem(recipe, number) for number in numbers]


def _any_column(rng: random.Random, column: int, group: int, share_close: float = 0) -> Column:
    least = 10 ** (group - 1) if column == 0 else 0
    most = 10**group - 1
    if share_close and rng.random() < share_close:
        total = most + rng.choice(_OFF_BY)
        x = rng.randint(max(least, total - most), min(most, total - least))
        return x, total - x
    return rng.randint(least, most), rng.randint(least, most)


def _no_deeper(columns: list[Column], depth: int, group: int, rng: random.Random) -> list[Column]:
    """Random digits hold deeper chains by chance, which would leak into the test of generalisation.

    Only the column at fault is drawn again: at 80 digits and depth 1, nearly every whole problem has one.
    """
    kept = []
    passing = 0
    for index, column in enumerate(columns):
        while passing == depth - 1 and column_state(*column, "+", 10**group) is State.PASSES:
            column = _any_column(rng, index, group)
        passing = passing + 1 if column_state(*column, "+", 10**group) is State.PASSES else 0
        kept.append(column)
    return kept


@lru_cache(maxsize=2)
def _order(count: int, seed: int, epoch: int) -> list[int]:
    return random.Random(f"epoch/{seed}/{epoch}").sample(range(count), count)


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
