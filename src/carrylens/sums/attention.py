"""Reading heads' attention on a sum's digits."""

from collections.abc import Callable, Sequence
from typing import Annotated

import pandas as pd
import torch
from torch import Tensor

from carrylens.arithmetic.problem import Problem
from carrylens.arithmetic.prompts import Layout, Prompt
from carrylens.arithmetic.rows import describe
from carrylens.engine.core import Outcome
from carrylens.engine.devices import stacked
from carrylens.engine.edits import Edit
from carrylens.engine.sites import PATTERN
from carrylens.heads import Head
from carrylens.sums.engine import SumEngine


def patterns_of(heads: Sequence[Head]) -> list[tuple[str, int]]:
    """What a pass must keep for these heads' attention to be read."""
    return [(PATTERN, head.layer) for head in heads]


def by_column(weights: Annotated[Tensor, "... keys"], layout: Layout) -> Annotated[Tensor, "... columns"]:
    return torch.stack([weights[..., layout.column(column)].sum(-1) for column in range(layout.width)], -1)


def last_token_by_column(
    engine: SumEngine, prompts: Sequence[Prompt], heads: Sequence[Head]
) -> list[Annotated[Tensor, "heads columns"]]:
    """For each prompt, the weight on each column's digits as the first digit is written."""

    def read(batch: list[Prompt]) -> Tensor:
        return by_column(engine.run(batch, keep=patterns_of(heads)).last_rows(heads), batch[0].layout)

    return engine.each_of(prompts, lambda prompt: prompt, read)


def attention_by_column(
    engine: SumEngine, problems: Sequence[Problem], heads: Sequence[Head]
) -> list[Annotated[Tensor, "heads answer_digits columns"]]:
    """For each problem, the weight on each column as each answer digit is written, with the right answer fed in."""

    def read(prompt: Prompt, patterns: Tensor) -> Tensor:
        writing = patterns[:, -len(engine.prompter.answer_tokens(prompt.problem)) :]
        return by_column(writing[:, list(engine.prompter.answer_places(prompt.problem))], prompt.layout)

    return _with_answers(engine, problems, heads, read)


def pattern(engine: SumEngine, problem: Problem, heads: Sequence[Head], edits: Sequence[Edit] = ()) -> pd.DataFrame:
    """The attention of each head from the question's first digit on, with the right answer fed in.

    `writes` is the answer digit that a query is about to write, and is empty within the question.
    """
    ((prompt, patterns),) = _with_answers(engine, [problem], heads, lambda *both: both, edits)
    start = prompt.layout.start
    answer = engine.prompter.answer_tokens(problem)
    tokens = [*prompt.tokens, *answer[:-1]]
    labels = [engine.prompter.decode([token]) for token in tokens]
    writes = {at: engine.prompter.decode([token]).strip() for at, token in enumerate(answer, prompt.layout.length - 1)}
    weights = patterns[:, start - len(tokens) :].tolist()
    return pd.DataFrame(
        describe(problem)
        | {"head": str(head), "query": query - start, "key": key - start, "weight": weights[i][query - start][key]}
        | {"query_token": labels[query], "key_token": labels[key], "writes": writes.get(query, "")}
        for i, head in enumerate(heads)
        for query in range(start, len(tokens))
        for key in range(start, query + 1)
    )


def _with_answers(
    engine: SumEngine,
    problems: Sequence[Problem],
    heads: Sequence[Head],
    read: Callable[[Prompt, Annotated[Tensor, "heads queries keys"]], Outcome],
    edits: Sequence[Edit] = (),
) -> list[Outcome]:
    """The last query of each pattern that is `read` is the one that writes the answer's last digit."""
    engine.check_heads(heads)

    def work(prompts: list[Prompt]) -> list[Outcome]:
        (tokens, cache), layout = engine.start(prompts), prompts[0].layout
        # A shorter answer is filled up with tokens that come too late to be read.
        answers = [engine.prompter.answer_tokens(prompt.problem)[:-1] for prompt in prompts]
        longest = max(map(len, answers))
        tokens = torch.cat([tokens, torch.tensor([[*own, *[0] * (longest - len(own))] for own in answers]).long()], 1)
        kept = engine.forward(tokens, cache, edits, patterns_of(heads)).kept
        patterns = stacked([kept[PATTERN, layer][:, head] for layer, head in heads], 1)
        ends = [layout.length + len(answer) for answer in answers]
        return [
            read(prompt, own[:, : end - cache.length, :end])
            for prompt, own, end in zip(prompts, patterns, ends, strict=True)
        ]

    return engine.each(problems, work, answers=True)
