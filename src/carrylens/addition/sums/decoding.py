"""Decoding answers: a row stops when its number has ended, and edits are chosen by the digits written so far."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

import torch
from torch import Tensor

from carrylens.addition.arithmetic.mistakes import cannot_become, is_finished, read_output, written_digits
from carrylens.addition.arithmetic.problem import Problem
from carrylens.addition.arithmetic.prompts import Prompt
from carrylens.addition.sums.engine import SumEngine
from carrylens.batching import grouped, shared_length
from carrylens.engine.cache import Cache
from carrylens.engine.core import Run
from carrylens.engine.edits import Edit
from carrylens.engine.held import greedy


@dataclass(frozen=True)
class Step:
    """The query at `position` is about to write a token for these rows, which have `written` so many columns each."""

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
    """Prompts of one layout, run up to their last token. Any number of decodings can start from it.

    In the `negative` rows, that token already holds a minus sign.
    """

    prompts: Sequence[Prompt]
    cache: Cache
    last: Annotated[Tensor, "rows 1"]
    negative: Collection[int] = ()


@dataclass(frozen=True)
class Decoded:
    """What the model wrote after one prompt.

    `output` is the number in `text`. `cut` marks a text that was stopped before its number had ended.
    """

    text: str
    output: str
    cut: bool


def prefill(
    engine: SumEngine,
    prompts: Sequence[Prompt],
    edits: Sequence[Edit] = (),
    position_ids: Annotated[Tensor, "tokens"] | None = None,
) -> Prefill:
    tokens, cache = engine.start(prompts)
    cache = replace(cache, position_ids=position_ids)
    run = engine.forward(tokens[:, :-1], cache, edits)
    last = tokens[:, -1:].clone()
    minus = engine.prompter.spaced_minus
    differences = [row for row, prompt in enumerate(prompts) if prompt.problem.op == "-"]
    if minus is None or not differences:
        return Prefill(prompts, run.cache, last)
    # A closing space on its own would tell the model that no minus sign follows, so the model chooses between the two.
    prefers_minus = (run.logits[:, 0, minus] > run.logits[:, 0, int(last[0])]).tolist()
    negative = [row for row in differences if prefers_minus[row]]
    last[negative] = minus
    return Prefill(prompts, run.cache, last, negative)


def decode(
    engine: SumEngine,
    start: Prefill,
    steering: Steering | None = None,
    patience: int | None = None,
    begun: Sequence[Sequence[int]] = (),
) -> list[Decoded]:
    """Write until each row's number has ended.

    With `patience`, a row stops that many digits after its first wrong one. An answer that is `begun` has those
    tokens at the end of `start` already.
    """
    steering = steering or Steering()
    answers = [prompt.problem.answer for prompt in start.prompts]
    texts = [""] * len(answers)
    context = engine.prompter.context

    def edits(position: int, rows: list[int]) -> Sequence[Edit]:
        return steering.edits(
            Step(position, rows, [_columns_written(texts[row], start.prompts[row].problem) for row in rows])
        )

    def goes_on(row: int, tokens: list[int]) -> bool:
        is_full = context is not None and start.cache.length + len(tokens) >= context
        tokens = [*begun[row], *tokens] if begun else tokens
        sign = "-" if row in start.negative else ""
        texts[row] = engine.prompter.spelling.read(sign + engine.prompter.decode(tokens))
        return not (is_full or is_finished(texts[row]) or _gives_up(texts[row], tokens, answers[row], patience))

    greedy(engine, start.cache, start.last, goes_on, edits, steering.persist)
    return [Decoded(text, read_output(text), not is_finished(text)) for text in texts]


def rest_is_right(engine: SumEngine, prompts: Sequence[Prompt], run: Run) -> list[bool]:
    """Say whether each answer ends right once it is given its next digit, after the `run` of its prompt.

    One pass checks all the digits. What is left to decode is the ending, or all from a token that is no digit, since
    the model may be writing a separator.
    """
    prompter = engine.prompter
    earlier = [prompter.tokens_before(prompt.problem, prompt.digit) for prompt in prompts]
    answers = [prompter.answer_tokens(prompt.problem)[len(own) :] for prompt, own in zip(prompts, earlier, strict=True)]
    count = min(map(len, answers)) if prompter.is_plain else 1
    given = torch.tensor([answer[:count] for answer in answers])
    cache = run.cache
    expected: list[list[int]] = [[] for _ in prompts]
    if count > 1:
        checked = engine.forward(given[:, :-1], cache, last_tokens=count - 1)
        cache = checked.cache
        expected = checked.logits.argmax(-1).tolist()
    agreed = [1 + shared_length([tuple(own), tuple(answer[1:])]) for own, answer in zip(expected, answers, strict=True)]
    right = [False] * len(prompts)
    for known, rows in grouped(agreed, int).items():
        if rows := [row for row in rows if known == count or expected[row][known - 1] not in prompter.digit_tokens]:
            before = cache.before(run.cache.length + known - 1).select(rows)
            start = Prefill([prompts[row] for row in rows], before, given[rows, known - 1 : known])
            begun = [earlier[row] + answers[row][:known] for row in rows]
            for row, each in zip(rows, decode(engine, start, patience=0, begun=begun), strict=True):
                right[row] = each.output == prompts[row].problem.answer
    return right


def _columns_written(text: str, problem: Problem) -> int:
    return (len(written_digits(text)) + -len(problem.answer) % problem.group) // problem.group


def most_digits(answer: str) -> int:
    """Return room for a number too long to be right to show that it is."""
    return len(answer) * 4 // 3 + 6


def _gives_up(text: str, tokens: list[int], answer: str, patience: int | None) -> bool:
    if max(len(written_digits(text)), len(tokens) // 3) >= most_digits(answer):
        return True
    return patience is not None and cannot_become(text[: max(0, len(text) - patience)], answer)
