"""Finding the heads that make a model start a long sum's answer with an operand's first digit.

1. On finding sums, one gradient gives how much each head's output favours that digit over the right one.
2. On tuning sums, the leaders are zeroed greedily, for as long as long sums gain and short ones are spared.
"""

from collections.abc import Sequence
from typing import Annotated

import pandas as pd
import torch
from torch import Tensor

from carrylens.addition.arithmetic.problem import Problem
from carrylens.addition.arithmetic.rows import describe
from carrylens.addition.arithmetic.sampling import uniform_problems
from carrylens.addition.sums.engine import SumEngine
from carrylens.engine.edits import Patch
from carrylens.engine.held import Logits, RecordedTexts, Spot, adding, zeroing
from carrylens.sites import EVERY, Component, Head

_NOMINATED = 8
_MOST_HEADS = 4
# In the mean probability of the right first digit.
_LEAST_GAIN = 0.03
_MOST_LOSS = 0.02


class _Starts:
    """Sums whose first answer token is about to be written."""

    def __init__(self, engine: SumEngine, problems: Sequence[Problem], parts: Sequence[Component]) -> None:
        prompter = engine.prompter
        prompts = list(map(prompter.prompt, problems))
        self._engine = engine
        self.spots = [Spot(prompt.tokens, len(prompt.tokens) - 1) for prompt in prompts]
        self.held = RecordedTexts.record(engine, self.spots, parts)
        self.right = torch.tensor([prompter.answer_tokens(problem)[0] for problem in problems])
        self.copied = torch.tensor([[prompter.digit_tokens[own] for own in each.columns[0]] for each in problems])

    def without(self, heads: Sequence[Head]) -> Annotated[Tensor, "sums written_and_p_right"]:
        def editing(_: list[int], position: int) -> list[Patch]:
            return [zeroing(self._engine, Component("head", *head), position) for head in heads]

        def read(logits: Logits, batch: list[int]) -> Tensor:
            return torch.stack([logits.argmax(1), logits.softmax(1)[range(len(batch)), self.right[batch]]], 1)

        return self.held.under(self._engine, self.spots, editing, read)

    def chance(self, heads: Sequence[Head]) -> float:
        return float(self.without(heads)[:, 1].mean())


def copying_heads(engine: SumEngine, width: int, spared: int, count: int, seed: int) -> pd.DataFrame:
    """Return a row for each nominated head, with its `slope`, and whether it was `chosen`. Those come first.

    Long sums have `width` columns, and short ones `spared`.
    """
    group = engine.prompter.group
    slopes = _slopes(engine, uniform_problems(width, count, "find", seed, group=group))
    nominated = sorted(slopes, key=lambda head: -slopes[head])[:_NOMINATED]
    parts = [Component("head", *head) for head in nominated]
    long = _Starts(engine, uniform_problems(width, count, "tune", seed, group=group), parts)
    short = _Starts(engine, uniform_problems(spared, 2 * count, "tune", seed, group=group), parts)
    floor = short.chance(()) - _MOST_LOSS
    chosen: list[Head] = []
    while len(chosen) < _MOST_HEADS:
        bar = long.chance(chosen) + _LEAST_GAIN
        chances = {head: long.chance([*chosen, head]) for head in nominated if head not in chosen}
        helpful = sorted((head for head in chances if chances[head] > bar), key=lambda head: -chances[head])
        if (best := next((head for head in helpful if short.chance([*chosen, head]) > floor), None)) is None:
            break
        chosen.append(best)
    listed = dict.fromkeys([*chosen, *nominated])
    return pd.DataFrame({"head": str(head), "slope": slopes[head], "chosen": head in chosen} for head in listed)


def starts(engine: SumEngine, problems: Sequence[Problem], variants: Sequence[Sequence[Head]]) -> pd.DataFrame:
    """Say, for each sum and `variant` of zeroed heads, whether the first digit is `right`, or `copies` an operand's."""
    recorded = _Starts(engine, problems, [Component("head", *head) for heads in variants for head in heads])
    about = pd.DataFrame(describe(each) | {"overflows": len(each.answer) > each.digits} for each in problems)
    tables = []
    for number, heads in enumerate(variants):
        written = recorded.without(heads)[:, 0]
        right = written == recorded.right
        copies = (written[:, None] == recorded.copied).any(1) & ~right
        tables.append(about.assign(variant=number, right=right.numpy(), copies=copies.numpy()))
    return pd.concat(tables, ignore_index=True)


def _slopes(engine: SumEngine, problems: Sequence[Problem]) -> dict[Head, float]:
    """Return the slope of the copied digits' lead over the right one, for a factor on each head's output."""
    layers = [Component("head", layer, EVERY) for layer in sorted(engine.anatomy.kv_heads_in)]
    recorded = _Starts(engine, problems, layers)
    totals = torch.zeros(len(layers), engine.heads)
    for batch in recorded.held.batches(engine, recorded.spots, "gradient"):
        spots = [recorded.spots[index] for index in batch]
        with torch.enable_grad():
            more = torch.zeros_like(totals).requires_grad_()
            patches = []
            for part, factors in zip(layers, more, strict=True):
                outputs = recorded.held.activations(spots, part).unflatten(1, (engine.heads, -1))
                patches.append(adding(engine, part, spots[0].position, (outputs * factors[:, None]).flatten(1)))
            logits = recorded.held.resumed(engine, spots, patches).cpu()
            lead = (
                logits.gather(1, recorded.copied[batch]).logsumexp(1) - logits[range(len(batch)), recorded.right[batch]]
            )
            totals += torch.autograd.grad(lead.sum(), more)[0]
    means = (totals / len(problems)).tolist()
    return {
        Head(part.layer, head): slope for part, own in zip(layers, means, strict=True) for head, slope in enumerate(own)
    }
