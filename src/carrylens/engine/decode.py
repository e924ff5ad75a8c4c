"""Greedy decoding, batched and cached, with attention edits chosen at each step.

The loop is the engine's own, because a model's generation config may hold penalties that change greedy decoding too.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor

from carrylens.arithmetic.output import cannot_become, is_finished, read_output, written_digits
from carrylens.engine.cache import Cache
from carrylens.engine.core import Engine
from carrylens.engine.edits import Edit
from carrylens.engine.prompts import Prompt


@dataclass(frozen=True)
class Step:
    """The query at `position` is about to write a token for these rows, which have `written` so many digits each."""

    position: int
    rows: list[int]
    written: list[int]


@dataclass(frozen=True)
class Steering:
    """The edits of each step. Unless they `persist`, later steps see the text as if it had been run again unedited."""

    edits: Callable[[Step], Sequence[Edit]] = lambda step: ()
    persist: bool = True


@dataclass(frozen=True)
class Prefill:
    """Prompts of one layout, run up to their last token. Any number of decodings can start from it."""

    prompts: Sequence[Prompt]
    cache: Cache
    last: Annotated[Tensor, "rows 1"]


@dataclass(frozen=True)
class Decoded:
    """`output` is the number in `text`. `cut` marks a text that was stopped before its number had ended."""

    text: str
    output: str
    cut: bool


def prefill(engine: Engine, prompts: Sequence[Prompt], edits: Sequence[Edit] = ()) -> Prefill:
    tokens, cache = engine.start(prompts)
    return Prefill(prompts, engine.forward(tokens[:, :-1], cache, edits).cache, tokens[:, -1:])


def decode(
    engine: Engine,
    start: Prefill,
    steering: Steering | None = None,
    patience: int | None = None,
    first: Sequence[int] | None = None,
) -> list[Decoded]:
    """Write until each row's number has ended.

    With `patience`, a row stops that many digits after its first wrong one. `first` forces each row's first token.
    """
    steering = steering or Steering()
    answers = [prompt.problem.answer for prompt in start.prompts]
    written: list[list[int]] = [[] for _ in answers]
    texts, ended = [""] * len(answers), [False] * len(answers)
    rows, cache, feed = list(range(len(answers))), start.cache, start.last
    while True:
        position = cache.length + feed.shape[1] - 1
        edits = steering.edits(Step(position, rows, [len(written_digits(texts[row])) for row in rows]))
        run = engine.forward(feed, cache, edits)
        chosen = run.logits[:, 0].argmax(-1).cpu() if first is None else torch.tensor(first)
        first = None
        for row, token in zip(rows, chosen.tolist(), strict=True):
            written[row].append(token)
            texts[row] = engine.prompter.decode(written[row])
            ended[row] = is_finished(texts[row])
        going = [
            i
            for i, row in enumerate(rows)
            if not (ended[row] or _gives_up(texts[row], written[row], answers[row], patience))
        ]
        if not going:
            return [Decoded(text, read_output(text), not end) for text, end in zip(texts, ended, strict=True)]
        if steering.persist or not edits:
            cache, feed = run.cache, chosen[:, None]
        else:
            # The edited token is dropped from the cache and fed again, unedited, beside the new one.
            cache, feed = run.cache.before(position), torch.cat([feed[:, -1:], chosen[:, None]], 1)
        if len(cache.segments) > len(start.cache.segments) + 1:
            cache = cache.join_last_two()
        if len(going) < len(rows):
            rows, cache, feed = [rows[i] for i in going], cache.select(going), feed[going]


def most_tokens(answer: str) -> int:
    """Room for thousands separators, and for a number too long to be right to show that it is."""
    return len(answer) * 4 // 3 + 6


def _gives_up(text: str, tokens: list[int], answer: str, patience: int | None) -> bool:
    if len(tokens) >= most_tokens(answer):
        return True
    return patience is not None and cannot_become(text[: max(0, len(text) - patience)], answer)
