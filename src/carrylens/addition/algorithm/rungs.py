"""Finding the ladder for a model whose roles are known. Nothing is fitted but the choice of heads and two means.

1. A carry head's output is averaged over steps whose next column is far below a carry, and over those far above.
2. Each role's head is pointed at the place where it already looks most. Long sums drop the heads that do not help.
3. With those edits on, a mask finds the heads to zero at each step that is still wrong.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil

import pandas as pd

from carrylens.addition.algorithm.ladder import STEPS, Ladder
from carrylens.addition.algorithm.roles import Roles
from carrylens.addition.algorithm.steps import Steps, Zeroing
from carrylens.methods.variables import masks
from carrylens.progress import Advance

# As shares of a column's base: the next columns that clearly do not carry, and those that clearly do.
_FAR_BELOW = 0.35
_FAR_ABOVE = 1.45
# A head is pointed only if a column has over half of its attention, and at one digit if that has most of it.
_LOOKS = 0.5
_MOSTLY = 2 / 3
_STEPS_TO_PRUNE_ON = 64
# Here `most` counts all the heads of a rung.
_UNCOPYING = Zeroing(price=0.07, steps=20, most=10)
_TOP = Zeroing(price=0.015, most=32)


def lower(roles: Roles, digits: int, count: int) -> Ladder:
    """Return the pointers, the carry's means and the copying heads, tuned on `count` sums of so many `digits`."""
    short = roles.steps("find")
    column, carry = roles.heads("column"), roles.heads("carry")
    base = 10**roles.engine.prompter.group
    low, high = short.select(f"next_sum < {_FAR_BELOW * base}"), short.select(f"next_sum > {_FAR_ABOVE * base}")
    # A head that fetches the column too would lose it to a mean.
    averaged = [head for head in carry if head not in column and low and high]
    means = {head: (low.record(head).mean(0).tolist(), high.record(head).mean(0).tolist()) for head in averaged}

    looks = roles.looks([f"L{layer}H{head}" for layer in short.upper_layers for head in range(roles.engine.heads)])
    places = {head: _place(looks.loc[head], "next ") for head in carry if looks.loc[head, "next column"] > _LOOKS}
    places |= {head: _place(looks.loc[head], "") for head in column if looks.loc[head, "column"] > _LOOKS}
    long = Steps.of(roles.engine, roles.sums("tune", _width(roles, digits), count))
    later = long.select("digit > 1").some(_STEPS_TO_PRUNE_ON, roles.seed)

    # A head may choose between a column's digits by their values, and equal weights would then undo its work.
    keeps_shares = later.chance(Ladder(places).edits("pointer")) < later.chance([])

    def only(heads: Sequence[str]) -> Ladder:
        """A carry head that is given its mean needs no pointer, but keeps one for the rung without the carry."""
        pointers = {head: place for head, place in places.items() if head in heads}
        return Ladder(pointers, {head: own for head, own in means.items() if head in heads}, keeps_shares=keeps_shares)

    def chance(others: Sequence[str]) -> float:
        return later.chance(only([*leaders, *others]).edits("pointer", "carry"))

    # Each role keeps the head that looks most at its place, so that a fault which tuning sums lack is still named.
    looking = looks.loc[list(places | means), ["column", "next column"]].max(axis="columns")
    ranked = list(looking.sort_values(ascending=False, kind="stable").index)
    leaders = [head for role in (column, carry) for head in [each for each in ranked if each in role][:1]]
    ladder = only([*leaders, *masks.pruned([head for head in ranked if head not in leaders], chance)])

    first = long.select("digit == 1")
    search = _UNCOPYING._replace(most=max(1, _UNCOPYING.most - len(ladder.heads)))
    copying = first.to_zero(ladder.edits("pointer", "carry"), first, search, roles.seed)
    return replace(ladder, copying=copying, decoys=_decoys(ladder, looks.drop([*column, *carry])))


def top(roles: Roles, ladder: Ladder, digits: int, advance: Advance) -> Ladder:
    """Return the ladder with heads to zero at each kind of step, found on uniform sums of so many `digits`."""
    finding, tuning = (
        Steps.of(roles.engine, roles.sums(split, _width(roles, digits), roles.count, overflow=True), ends=True)
        for split in ("find", "tune")
    )
    for step in STEPS:
        found, tuned = (steps.select(steps.frame["step"] == step) for steps in (finding, tuning))
        if found and tuned:
            search = _TOP._replace(free=list(map(str, ladder.heads)), most=max(0, _TOP.most - len(ladder.heads)))
            tuned = tuned.some(_STEPS_TO_PRUNE_ON, roles.seed)
            heads = found.to_zero(ladder.edits("pointer", "carry"), tuned, search, roles.seed)
            ladder = replace(ladder, zeroed=ladder.zeroed | {step: heads})
        advance(1 / len(STEPS))
    return ladder


def _width(roles: Roles, digits: int) -> int:
    return ceil(digits / roles.engine.prompter.group)


def _place(looks: pd.Series, ahead: str) -> str:
    side = looks[[f"{ahead}x", f"{ahead}y"]].idxmax()
    return side if looks[side] > _MOSTLY * looks[f"{ahead}column"] else f"{ahead}column"


def _decoys(ladder: Ladder, others: pd.DataFrame) -> dict[str, str]:
    """Return, for each pointer, the head without a role that looks most at its place."""
    decoys: dict[str, str] = {}
    for place in list(ladder.pointers.values())[: len(others)]:
        decoys[others[place].drop(list(decoys)).idxmax()] = place
    return decoys
