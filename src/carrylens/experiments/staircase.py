"""Where do heads look while the answer is written? (The paper's Figure 5.)"""

from collections.abc import Iterator, Sequence
from typing import Annotated

import pandas as pd
import torch
from torch import Tensor

from carrylens.arithmetic.problem import Problem
from carrylens.engine.core import Engine
from carrylens.engine.edits import Edit
from carrylens.engine.prompts import Prompt
from carrylens.experiments.rows import describe
from carrylens.heads import Head


def staircase(engine: Engine, problems: Sequence[Problem], heads: Sequence[Head]) -> pd.DataFrame:
    """A row for each problem, head and offset, averaged over the answer's digits.

    `weight` is the attention to the column `offset` places to the right of the one being written, and `share` is its
    part of all the head's attention to the operands.
    """
    rows = []
    for problem, by_digit in attention_by_column(engine, problems, heads):
        # The overflow digit is left out, and a difference may have no digit in its first columns.
        weights = by_digit[:, -problem.width :]
        skipped = problem.width - weights.shape[1]
        shares = weights / weights.sum(-1, keepdim=True).clamp_min(1e-30)
        for offset in range(weights.shape[1]):
            share, weight = (part.diagonal(skipped + offset, 1, 2).mean(-1).tolist() for part in (shares, weights))
            about = describe(problem) | {"width": problem.width, "offset": offset}
            rows += [about | {"head": str(h), "share": share[i], "weight": weight[i]} for i, h in enumerate(heads)]
    return pd.DataFrame(rows)


def attention_by_column(
    engine: Engine, problems: Sequence[Problem], heads: Sequence[Head]
) -> Iterator[tuple[Problem, Annotated[Tensor, "heads answer_digits columns"]]]:
    """The weight on each column's digits as each answer digit is written, with the right answer fed in."""
    for prompt, patterns in _teacher_forced(engine, problems, heads):
        problem, writing = prompt.problem, patterns[:, -len(prompt.problem.answer) :]
        yield problem, torch.stack([writing[..., prompt.layout.column(at)].sum(-1) for at in range(problem.width)], -1)


def pattern(engine: Engine, problem: Problem, heads: Sequence[Head], edits: Sequence[Edit] = ()) -> pd.DataFrame:
    """The attention of each head from the question's first digit on, with the right answer fed in.

    `writes` is the answer digit that a query is about to write, and is empty within the question.
    """
    ((prompt, patterns),) = _teacher_forced(engine, [problem], heads, edits)
    start = prompt.layout.start
    tokens = [*prompt.tokens, *engine.prompter.answer_tokens(problem)[:-1]]
    labels = [engine.prompter.decode([token]) for token in tokens]
    writes = dict(enumerate(problem.answer, prompt.layout.length - 1))
    weights = patterns[:, start - len(tokens) :].tolist()
    return pd.DataFrame(
        describe(problem)
        | {"head": str(head), "query": query - start, "key": key - start, "weight": weights[i][query - start][key]}
        | {"query_token": labels[query], "key_token": labels[key], "writes": writes.get(query, "")}
        for i, head in enumerate(heads)
        for query in range(start, len(tokens))
        for key in range(start, query + 1)
    )


def _teacher_forced(
    engine: Engine, problems: Sequence[Problem], heads: Sequence[Head], edits: Sequence[Edit] = ()
) -> Iterator[tuple[Prompt, Annotated[Tensor, "heads queries keys"]]]:
    """The last query of each pattern is the one that writes the answer's last digit."""
    engine.check_heads(heads)
    for length in sorted({len(problem.answer) for problem in problems}):
        prompts = [engine.prompter.prompt(problem) for problem in problems if len(problem.answer) == length]
        for batch in engine.batches(prompts, answers=True):
            chosen = [prompts[index] for index in batch]
            tokens, cache = engine.start(chosen)
            answers = torch.tensor([engine.prompter.answer_tokens(prompt.problem) for prompt in chosen])
            tokens = torch.cat([tokens, answers[:, :-1]], 1)
            kept = engine.forward(tokens, cache, edits, keep=[("pattern", head.layer) for head in heads]).kept
            patterns = torch.stack([kept["pattern", layer][:, head].cpu() for layer, head in heads], 1)
            yield from zip(chosen, patterns, strict=True)
