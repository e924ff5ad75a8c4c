"""Which of the operands' digits a written digit depends on: each is changed in turn, and the text is run again."""

from collections.abc import Sequence
from typing import Annotated

import pandas as pd
import torch
from torch import Tensor

from carrylens.arithmetic.interchange import Digit
from carrylens.arithmetic.problem import SIDES, Problem, Side
from carrylens.engine.core import Tokens
from carrylens.sums.engine import SumEngine


def dependence(engine: SumEngine, digit: Digit) -> pd.DataFrame:
    """Return a row for each digit of an operand, which stands `offset` columns to the right of the written one.

    `loss` is the share of its probability that the token which the model writes there loses when that digit changes.
    """
    prompt = engine.prompter.prompt(digit.problem)
    layout = prompt.layout
    written_so_far = tuple(digit.tokens_before(engine.prompter))
    own = _probabilities(engine, [prompt.tokens + written_so_far], layout.start)[0]
    written = int(own.argmax())
    rows = []
    for side in SIDES:
        columns = [column for column in range(layout.width) if layout.position(side, column) is not None]
        prompts = [engine.prompter.prompt(_changed(digit.problem, side, each), digit.problem) for each in columns]
        texts = [each.tokens + written_so_far for each in prompts]
        left = _probabilities(engine, texts, layout.length - 1)[:, written] / own[written]
        rows += [
            {"side": side, "offset": column - digit.column, "loss": max(0.0, 1 - share)}
            for column, share in zip(columns, left.tolist(), strict=True)
        ]
    return pd.DataFrame(rows)


def _probabilities(engine: SumEngine, texts: Sequence[Tokens], shared: int) -> Annotated[Tensor, "texts vocabulary"]:
    def read(batch: list[Tokens]) -> Tensor:
        return engine.forward(*engine.split_prefix(batch, shared)).logits[:, 0].softmax(1).cpu()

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
