"""The training problems: 40% random, 30% CC and 30% OC, each made from its number and the seed. No torch.

Nothing is stored or depends on what was drawn before, so a resumed run, or another process, gets the same ones.
"""

import random
from functools import lru_cache
from math import ceil

from carrylens.addition.arithmetic.problem import Problem, State, column_state
from carrylens.addition.arithmetic.sampling import Column, Split, draw_chain, join_columns, split_of
from carrylens.addition.training.settings import Recipe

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
