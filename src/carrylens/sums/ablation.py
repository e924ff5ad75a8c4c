"""Editing heads at the deciding column, in the prompt's last row.

All methods resume one recorded run at its last token. The edit is gone by the second digit, so the rest of the answer
is the same for all of them, and is decoded once.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import pandas as pd
import torch
from torch import Tensor

from carrylens.arithmetic.problem import SIDES, Problem
from carrylens.arithmetic.prompts import Prompt
from carrylens.arithmetic.sampling import both_kinds, stable_hash
from carrylens.batching import even_chunks, grouped
from carrylens.engine.core import Run
from carrylens.engine.edits import Nudge, Patch, last_row_rewrites
from carrylens.heads import Head, other_heads
from carrylens.sums.attention import patterns_of
from carrylens.sums.decoding import rest_is_right
from carrylens.sums.engine import SumEngine

# For each layer, the values at the deciding column's x and y.
Values = dict[int, Annotated[Tensor, "rows x_and_y kv_heads size"]]
Logits = Annotated[Tensor, "rows vocabulary"]
# Of each kind.
_DONORS = 16


@dataclass(frozen=True)
class _Method:
    name: str
    heads: Sequence[Head]
    weight: float | None = None
    draw: int = 0


def ablate(
    engine: SumEngine,
    problems: Sequence[Problem],
    heads: Sequence[Head],
    strength: float = 0.6,
    renormalise: bool = False,
    seed: int = 0,
) -> pd.DataFrame:
    """For problems of one depth, a row under `baseline`, `zero`, `reweight`, `mean`, `resample` and each `random` draw.

    `mean` and `resample` leave the attention alone, and give the heads the values of other problems in that column.
    `matched` zeroes other heads, whose `attention` to that column there is nearest to theirs.
    """
    engine.check_heads(heads)
    donors = _donors(problems[0], seed)
    (depth,) = {problem.deciding(0) for problem in (*problems, *donors)}
    methods = [_Method("baseline", ()), _Method("zero", heads), _Method("reweight", heads, strength)]
    layers = sorted({head.layer for head in heads})
    attention, given = _read_donors(engine, donors, layers)
    methods += [_Method("random", drawn, draw=i) for i, drawn in enumerate(other_heads(heads, engine.heads, seed))]
    methods.append(_Method("matched", _looking_as_much(heads, attention)))
    # The matched heads may lie far below the others, which need not run those layers too.
    starts = grouped(methods, lambda method: min([layers[0], *(head.layer for head in method.heads)]))

    def ablated(prompts: list[Prompt]) -> Iterator[list[dict[str, Any]]]:
        layout = prompts[0].layout
        run = engine.at_the_end(prompts, engine.to_resume_at(starts))
        rest = rest_is_right(engine, prompts, run)
        keys = [layout.position(side, depth) for side in SIDES]
        outcomes: list[tuple[_Method, Logits]] = []
        for layer, own in starts.items():
            outcomes += _nudged(engine, run, layer, [methods[at] for at in own], layout.column(depth), renormalise)
        picks = [stable_hash(f"donor {prompt.problem} {seed}") % len(donors) for prompt in prompts]
        mean = {layer: values.mean(0, keepdim=True) for layer, values in given.items()}
        for name, swap in (("mean", mean), ("resample", {layer: values[picks] for layer, values in given.items()})):
            outcomes.append((_Method(name, heads), _swapped(engine, run, heads, keys, swap)))
        by_method = [(method, engine.judged(prompts, logits)) for method, logits in outcomes]
        for row, finishes in enumerate(rest):
            judged = [(method, found[row]) for method, found in by_method]
            yield [
                {"method": method.name, "draw": method.draw, "heads": " ".join(map(str, method.heads))}
                | {"attention": sum(attention[head] for head in method.heads) / max(1, len(method.heads))}
                | first
                | {"whole_answer": first["first_digit"] and finishes}
                for method, first in judged
            ]

    return pd.DataFrame(row for rows in engine.each(problems, ablated, "decode", answers=True) for row in rows)


def _donors(problem: Problem, seed: int) -> list[Problem]:
    """Tuning problems of the same depth and width."""
    return both_kinds(problem.deciding(0) or 0, _DONORS, "tune", seed, problem.width, problem.op, problem.group)


def _read_donors(
    engine: SumEngine, donors: Sequence[Problem], layers: Sequence[int]
) -> tuple[dict[Head, float], Values]:
    """Every head's attention from the last token to the deciding column, and the values there in these layers."""
    every = [Head(layer, head) for _, layer, head in engine.anatomy.components("value")]

    def read(prompts: list[Prompt]) -> Iterator[tuple[Tensor, ...]]:
        run = engine.read(prompts, [*patterns_of(every), *(("value", layer) for layer in layers)])
        keys = list(prompts[0].layout.column(donors[0].deciding(0)))
        values = (run.kept["value", layer][:, [key - run.start for key in keys]] for layer in layers)
        return zip(run.last_rows(every)[..., keys].sum(-1).float(), *values, strict=True)

    weights, *values = map(torch.stack, zip(*engine.each(donors, read), strict=True))
    return dict(zip(every, weights.mean(0).tolist(), strict=True)), dict(zip(layers, values, strict=True))


def _looking_as_much(heads: Sequence[Head], attention: Mapping[Head, float]) -> list[Head]:
    chosen: list[Head] = []
    for head in heads:
        gaps = {other: abs(own - attention[head]) for other, own in attention.items() if other not in (*heads, *chosen)}
        chosen += sorted(gaps, key=gaps.__getitem__)[:1]
    return chosen


def _nudged(
    engine: SumEngine, run: Run, layer: int, methods: Sequence[_Method], keys: Sequence[int], renormalise: bool
) -> Iterator[tuple[_Method, Logits]]:
    rows = len(run.tokens)
    last = run.cache.length - 1
    for chunk in even_chunks(methods, max(1, engine.rows_that_fit(1, "resume") // rows)):
        nudges = [Nudge(row, method.heads, keys, method.weight) for row, method in enumerate(chunk * rows)]
        edits = last_row_rewrites(nudges, len(nudges), engine.heads, last, renormalise)
        logits = engine.resume(run, {layer: len(chunk)}, last, edits)
        yield from zip(chunk, logits.view(rows, len(chunk), -1).unbind(1), strict=True)


def _swapped(engine: SumEngine, run: Run, heads: Sequence[Head], keys: Sequence[int | None], values: Values) -> Logits:
    """`keys` are the deciding column's x and y. A shorter operand may have no digit there."""
    patches = [
        Patch("value", layer, key, values[layer][:, side, None], torch.eye(engine.heads)[None, None, head])
        for layer, head in set(heads)
        for side, key in enumerate(keys)
        if key is not None
    ]
    return engine.resume(run, {min(values): 1}, run.cache.length - 1, patches)[:, 0]
