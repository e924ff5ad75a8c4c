"""Is the carry lost when the top heads cannot see the deciding column? (The paper's Table 1 and Figure 6.)

Every edit is to the prompt's last row, so all methods resume one recorded run at its last token. The edit is gone by
the second digit, so the rest of the answer is the same for all of them, and is decoded once.
"""

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated

import pandas as pd
import torch
from torch import Tensor

from carrylens.arithmetic.problem import Problem
from carrylens.arithmetic.sampling import stable_hash
from carrylens.engine.core import Engine, Run
from carrylens.engine.decode import Prefill, decode
from carrylens.engine.edits import Nudge, Patch, last_row_rewrites
from carrylens.engine.prompts import Prompt, even_chunks
from carrylens.experiments.rows import describe_chain, judge_first_digit
from carrylens.heads import Head

# Of each kind.
DONORS = 16
_DRAWS = 20

# For each layer, the values at the deciding column's x and y.
Values = dict[int, Annotated[Tensor, "rows x_and_y kv_heads size"]]
Logits = Annotated[Tensor, "rows vocabulary"]


@dataclass(frozen=True)
class _Method:
    name: str
    heads: Sequence[Head]
    weight: float | None = None
    draw: int = 0


def ablation(
    engine: Engine,
    problems: Sequence[Problem],
    donors: Sequence[Problem],
    heads: Sequence[Head],
    strength: float = 0.6,
    renormalise: bool = False,
    seed: int = 0,
) -> pd.DataFrame:
    """For problems of one depth, a row under `baseline`, `zero`, `reweight`, `mean`, `resample` and each `random` draw.

    `mean` and `resample` leave the attention alone, and give the heads the values of `donors` in that column instead.
    """
    engine.check_heads(heads)
    (depth,) = {problem.deciding(0) for problem in (*problems, *donors)}
    methods = [_Method("baseline", ()), _Method("zero", heads), _Method("reweight", heads, strength)]
    methods += [_Method("random", drawn, draw=i) for i, drawn in enumerate(other_heads(engine, heads, seed))]
    given = _deciding_values(engine, donors, sorted({head.layer for head in heads}))
    prompts = [engine.prompter.prompt(problem) for problem in problems]
    rows: list[list[dict[str, object]]] = [[] for _ in problems]
    for batch in engine.batches(prompts, "decode", answers=True):
        chosen = [prompts[index] for index in batch]
        keys = chosen[0].layout.column(depth)
        run = engine.run(chosen, keep=[("residual", min(given))])
        rest = rest_is_right(engine, chosen, run)
        picks = [stable_hash(f"donor {prompt.problem} {seed}") % len(donors) for prompt in chosen]
        swaps = {
            "mean": {layer: values.mean(0, keepdim=True) for layer, values in given.items()},
            "resample": {layer: values[picks] for layer, values in given.items()},
        }
        outcomes = [*_nudged(engine, run, min(given), methods, keys, renormalise)]
        outcomes += [(_Method(name, heads), _swapped(engine, run, heads, keys, swap)) for name, swap in swaps.items()]
        for method, logits in outcomes:
            for index, scores, finishes in zip(batch, logits, rest, strict=True):
                judged = judge_first_digit(engine, problems[index], scores)
                rows[index].append(
                    {
                        **describe_chain(problems[index]),
                        **{"method": method.name, "draw": method.draw, "heads": " ".join(map(str, method.heads))},
                        **judged,
                        "whole_answer": judged["first_digit"] and finishes,
                    }
                )
    return pd.DataFrame([row for of_problem in rows for row in of_problem])


def rest_is_right(engine: Engine, prompts: Sequence[Prompt], run: Run) -> list[bool]:
    """Whether each answer ends right once it is given its first digit. The prompt's last token is run unedited."""
    right_digits = [engine.prompter.answer_tokens(prompt.problem)[0] for prompt in prompts]
    start = Prefill(prompts, run.cache.before(run.cache.length - 1), run.tokens[:, -1:])
    written = decode(engine, start, patience=0, first=right_digits)
    return [each.output == prompt.problem.answer for each, prompt in zip(written, prompts, strict=True)]


def _nudged(
    engine: Engine, run: Run, layer: int, methods: Sequence[_Method], keys: Sequence[int], renormalise: bool
) -> Iterator[tuple[_Method, Logits]]:
    rows, last = len(run.tokens), run.cache.length - 1
    for indices in even_chunks(range(len(methods)), max(1, engine.rows_that_fit(1, "resume") // rows)):
        chunk = [methods[index] for index in indices]
        nudges = [Nudge(row, method.heads, keys, method.weight) for row, method in enumerate(chunk * rows)]
        edits = last_row_rewrites(nudges, len(nudges), engine.heads, last, renormalise)
        logits = engine.resume(run, {layer: len(chunk)}, last, edits)
        yield from zip(chunk, logits.view(rows, len(chunk), -1).unbind(1), strict=True)


def _swapped(engine: Engine, run: Run, heads: Sequence[Head], keys: Sequence[int], values: Values) -> Logits:
    patches = [
        Patch("value", layer, key, values[layer][:, side], torch.eye(engine.heads)[None, head])
        for layer, head in set(heads)
        for side, key in enumerate(keys)
    ]
    return engine.resume(run, {min(values): 1}, run.cache.length - 1, patches)


def _deciding_values(engine: Engine, donors: Sequence[Problem], layers: Sequence[int]) -> Values:
    prompts = [engine.prompter.prompt(donor) for donor in donors]
    parts: dict[int, list[Tensor]] = {layer: [] for layer in layers}
    for batch in engine.batches(prompts):
        run = engine.run([prompts[index] for index in batch], keep=[("value", layer) for layer in layers])
        keys = [key - run.start for key in prompts[batch[0]].layout.column(donors[0].deciding(0))]
        for layer in layers:
            parts[layer].append(run.kept["value", layer][:, keys])
    return {layer: torch.cat(found) for layer, found in parts.items()}


def other_heads(engine: Engine, heads: Sequence[Head], seed: int, spare: Sequence[Head] = ()) -> list[list[Head]]:
    """Each draw has as many heads in each layer as `heads` has, or all the others where there are too few."""
    taken = {*heads, *spare}
    rng = random.Random(seed)
    wanted = Counter(head.layer for head in heads)
    pools = {layer: [Head(layer, i) for i in range(engine.heads) if Head(layer, i) not in taken] for layer in wanted}
    return [
        [head for layer, pool in pools.items() for head in rng.sample(pool, min(wanted[layer], len(pool)))]
        for _ in range(_DRAWS)
    ]
