"""Which of the operands' digits a written digit depends on: each is changed in turn, and the text is run again."""

from collections.abc import Sequence
from typing import Annotated

import pandas as pd
import torch
from torch import Tensor

from carrylens.arithmetic.interchange import Digit
from carrylens.arithmetic.problem import SIDES, Problem, Side
from carrylens.engine.core import Tokens
from carrylens.engine.held import zeroing
from carrylens.heads import Head
from carrylens.sites import Component
from carrylens.sums.engine import SumEngine
from carrylens.sums.writing import describe_digit, text_before


def dependence(engine: SumEngine, digits: Sequence[Digit], zeroed: Sequence[Head] = ()) -> pd.DataFrame:
    """A row for each digit and each digit of an operand, `offset` columns to its right.

    `loss` is the share of its probability that the token which the model writes there loses when that digit changes.
    """
    rows = []
    for digit in digits:
        text = text_before(engine, digit)
        layout = engine.prompter.prompt(digit.problem).layout
        own = _probabilities(engine, [text], layout.start, layout.length, zeroed)[0]
        written = int(own.argmax())
        about = describe_digit(digit) | {"right": written == engine.prompter.digit_tokens[digit.right]}
        for side in SIDES:
            columns = [column for column in range(layout.width) if layout.position(side, column) is not None]
            prompts = [engine.prompter.prompt(_changed(digit.problem, side, each), digit.problem) for each in columns]
            texts = [prompt.tokens + text[layout.length :] for prompt in prompts]
            left = _probabilities(engine, texts, layout.length - 1, layout.length, zeroed)[:, written] / own[written]
            rows += [
                about | {"side": side, "offset": column - digit.column, "loss": max(0.0, 1 - share)}
                for column, share in zip(columns, left.tolist(), strict=True)
            ]
    return pd.DataFrame(rows)


def _probabilities(
    engine: SumEngine, texts: Sequence[Tokens], shared: int, prompt_length: int, zeroed: Sequence[Head]
) -> Annotated[Tensor, "texts vocabulary"]:
    def read(batch: list[Tokens]) -> Tensor:
        last = prompt_length - 1
        edits = [zeroing(engine, Component("head", *head), last, len(batch[0]) - last) for head in zeroed]
        return engine.forward(*engine.split_prefix(batch, shared), edits).logits[:, 0].softmax(1).cpu()

    return torch.stack(engine.in_batches(texts, read, len, len))


def _changed(problem: Problem, side: Side, column: int) -> Problem:
    """By about half of its range, and never to 0, which would shorten an operand that starts there."""
    old = problem.columns[column][SIDES.index(side)]
    step = (((old + 5) % 10 or 1) - old) * 10 ** (problem.width - 1 - column)
    return (
        Problem(problem.x + step, problem.y, problem.op)
        if side == "x"
        else Problem(problem.x, problem.y + step, problem.op)
    )
