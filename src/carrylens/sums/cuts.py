"""Cutting the attention edges within each column, or from the last token to the deciding column."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor

from carrylens.arithmetic.problem import Problem
from carrylens.arithmetic.prompts import Layout, Prompt
from carrylens.engine.core import Outcome, Run
from carrylens.engine.devices import stacked
from carrylens.engine.edits import Edit, Nudge, Rewrite, last_row_rewrites
from carrylens.engine.sites import PATTERN
from carrylens.heads import Head
from carrylens.sums.attention import by_column, patterns_of
from carrylens.sums.engine import SumEngine


@dataclass(frozen=True)
class Cut:
    """Heads that lose the edges within each column, and heads whose last row loses the deciding column."""

    detection: Sequence[Head] = ()
    target: Sequence[Head] = ()


def cut_edges(layout: Layout, by_row: Sequence[Sequence[Head]], heads: int) -> list[Edit]:
    """Zero, in each row's heads, the weight from every column's second digit to its first."""
    keys, queries = _edges(layout)
    first, last = int(queries.min()), int(queries.max())
    scales: dict[int, Tensor] = {}
    for row, cut in enumerate(by_row):
        for layer, head in cut:
            if layer not in scales:
                scales[layer] = torch.ones(len(by_row), heads, last + 1 - first, last + 1)
            scales[layer][row, head, queries - first, keys] = 0
    return [Rewrite(layer, last, scale) for layer, scale in scales.items()]


def _edges(layout: Layout) -> Annotated[Tensor, "key_and_query columns"]:
    """A template may put y before x."""
    return torch.tensor([sorted(layout.column(column)) for column in range(layout.width)]).T


def weight_within_columns(engine: SumEngine, problems: Sequence[Problem]) -> list[Annotated[Tensor, "layers heads"]]:
    """For each problem, every head's mean attention from a column's second digit to its first."""

    def read(prompts: list[Prompt]) -> Tensor:
        layers = sorted(engine.anatomy.kv_heads_in)
        run = engine.run(prompts, keep=[(PATTERN, layer) for layer in layers])
        keys, queries = _edges(prompts[0].layout)
        weights = [run.kept[PATTERN, layer][:, :, queries - run.start, keys] for layer in layers]
        found = torch.zeros(len(prompts), engine.layers, engine.heads)
        found[:, layers] = stacked(weights, 1).mean(-1)
        return found

    return engine.each(problems, read, "gradient")


def with_cuts(
    engine: SumEngine,
    cases: Sequence[tuple[Problem, Cut]],
    watched: Sequence[Head],
    read: Callable[[list[Prompt], Run, list[float]], Iterable[Outcome]],
) -> list[Outcome]:
    """Run each problem under its cut. `read` also gets the `watched` heads' mean weight on each deciding column."""

    def work(batch: list[tuple[Prompt, Cut]]) -> Iterable[Outcome]:
        prompts, layout = [prompt for prompt, _ in batch], batch[0][0].layout
        depths = [prompt.problem.deciding(0) for prompt in prompts]
        nudges = [Nudge(row, cut.target, layout.column(depths[row]), None) for row, (_, cut) in enumerate(batch)]
        edits = cut_edges(layout, [cut.detection for _, cut in batch], engine.heads)
        edits += last_row_rewrites(nudges, len(batch), engine.heads, layout.length - 1)
        run = engine.run(prompts, edits, patterns_of(watched))
        weights = by_column(run.last_rows(watched), layout)[range(len(batch)), :, torch.tensor(depths)]
        return read(prompts, run, weights.mean(1).tolist())

    prompted = [(engine.prompter.prompt(problem), cut) for problem, cut in cases]
    return engine.each_of(prompted, lambda case: case[0], work, "decode", answers=True)
