"""What the model makes of a sum's digits: the first one under edits, its activations, and what a digit depends on."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from carrylens.addition.arithmetic.problem import SIDES, Problem, Side
from carrylens.addition.arithmetic.prompts import Prompt
from carrylens.addition.arithmetic.tasks import Digit
from carrylens.addition.sums.decoding import rest_is_right
from carrylens.addition.sums.engine import SumEngine
from carrylens.engine.budget import Purpose
from carrylens.engine.core import Tokens
from carrylens.engine.devices import stacked
from carrylens.engine.texts import Encoder
from carrylens.methods.editing.measuring import UNTOUCHED, Conditions, every_edit, under
from carrylens.methods.editing.patches import Patcher
from carrylens.methods.editing.places import Text
from carrylens.sites import Component

DECIDING = "deciding column"


def first_digits(
    engine: SumEngine, problems: Sequence[Problem], conditions: Conditions | None = None, whole_answers: bool = False
) -> pd.DataFrame:
    """Return a row for each CC or OC problem: whether its first digit is right, and the probabilities.

    With `conditions` it has a row for each `condition`, whose edits may name the places of a sum. They are gone by the
    second digit, so the rest of a `whole_answer` is decoded only once.
    """
    prompts = [engine.prompter.prompt(problem) for problem in problems]
    texts = [Text(prompt.tokens, number, _places(prompt)) for number, prompt in enumerate(prompts)]
    listed = conditions or {UNTOUCHED: []}
    patcher = Patcher(engine, Encoder(engine.tokenizer, None), every_edit(listed), texts)

    def work(batch: list[Text]) -> Iterator[list[dict[str, Any]]]:
        own = [prompts[text.number] for text in batch]
        run, by_condition = under(engine, batch, patcher, listed)
        judged = zip(*(engine.judged(own, logits[:, 0]) for logits in by_condition), strict=True)
        finishes = rest_is_right(engine, own, run) if whole_answers else [False] * len(batch)
        for rows, is_finished in zip(judged, finishes, strict=True):
            yield [
                row | {"condition": name, "whole_answer": row["first_digit"] and is_finished}
                for name, row in zip(listed, rows, strict=True)
            ]

    purpose: Purpose = "decode" if whole_answers else "record"
    found = engine.each_of(texts, lambda text: prompts[text.number], work, purpose, whole_answers)
    unasked = {"condition": conditions is None, "whole_answer": not whole_answers}
    table = pd.DataFrame(row for rows in found for row in rows)
    return table.drop(columns=[column for column, is_unasked in unasked.items() if is_unasked])


def _places(prompt: Prompt) -> dict[str, Sequence[int]]:
    """Name the operands, the column that decides the first digit's carry, and each operand's digit there."""
    layout = prompt.layout
    places: dict[str, Sequence[int]] = {"x": layout.x, "y": layout.y}
    if layout.has_columns:
        column = places[DECIDING] = layout.column(prompt.problem.deciding(0))
        places |= {f"deciding {side}": [at for at in column if at in places[side]] for side in SIDES}
    return places


def activations(
    engine: SumEngine, problems: Sequence[Problem], parts: Sequence[Component], column: int | None = None
) -> Annotated[np.ndarray, "parts problems size"]:
    """Return the activations at the last token, or summed over the digits of a `column`.

    The parts must be of one size.
    """

    def read(prompts: list[Prompt]) -> Annotated[np.ndarray, "problems parts size"]:
        keep = [part.activation for part in parts]
        run = engine.at_the_end(prompts, keep) if column is None else engine.read(prompts, keep)
        layout = prompts[0].layout
        places = [at - run.start for at in ([layout.length - 1] if column is None else layout.column(column))]
        return stacked([run.kept[part.activation][:, places, part.head].sum(1) for part in parts], 1).double().numpy()

    return np.stack(engine.each(problems, read), 1)


def width(engine: SumEngine, site: str, layer: int) -> int:
    """Return how many separate parts the site has in that layer. A layer without softmax attention has no heads."""
    return engine.anatomy.width(site, layer)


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
    """Change one digit by about half of its range, and never to 0, which would shorten an operand that starts there."""
    old = problem.columns[column][SIDES.index(side)]
    step = (((old + 5) % 10 or 1) - old) * 10 ** (problem.width - 1 - column)
    return (
        Problem(problem.x + step, problem.y, problem.op)
        if side == "x"
        else Problem(problem.x, problem.y + step, problem.op)
    )
