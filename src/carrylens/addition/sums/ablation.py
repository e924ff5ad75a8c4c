"""The paper's ablation and re-weighting: editing what heads read in the deciding column, from the last token."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated

import pandas as pd
import torch
from torch import Tensor

from carrylens.addition.arithmetic.problem import SIDES, Problem
from carrylens.addition.arithmetic.prompts import Prompt
from carrylens.addition.arithmetic.sampling import both_kinds, stable_hash
from carrylens.addition.sums.attention import patterns_of
from carrylens.addition.sums.digits import DECIDING, first_digits
from carrylens.addition.sums.engine import SumEngine
from carrylens.methods.editing.activations import activation_in
from carrylens.methods.editing.edits import Edit
from carrylens.sites import Component, Head, other_heads

Values = Annotated[Tensor, "problems heads x_and_y size"]
# Of each kind.
_DONORS = 16


def ablate(
    engine: SumEngine,
    problems: Sequence[Problem],
    heads: Sequence[Head],
    strength: float = 0.6,
    renormalise: bool = False,
    seed: int = 0,
) -> pd.DataFrame:
    """Return a row for each problem, which must be of one depth, and each `method`.

    They are `baseline`, `zero`, `reweight`, each `random` draw, `matched`, `mean` and `resample`. `matched` zeroes
    other heads, whose `attention` to that column is nearest to theirs. The last two leave the attention alone, and give
    the heads the values of other problems in that column.
    """
    engine.check_heads(heads)
    first = problems[0]
    donors = both_kinds(first.deciding(0) or 0, _DONORS, "tune", seed, first.width, first.op, first.group)
    attention, values = _read_donors(engine, donors, heads)
    picks = [stable_hash(f"donor {problem} {seed}") % len(donors) for problem in problems]

    def attending(chosen: Sequence[Head], add: float = 0) -> list[Edit]:
        names = list(map(str, chosen))
        return (
            [Edit.attention(names, DECIDING, scale=1 if add else 0, add=add, renormalise=renormalise)] if names else []
        )

    def reading(given: Values) -> list[Edit]:
        return [
            Edit.replace(f"{head}.v", given[:, index, column, None], at=f"deciding {side}").for_last_token()
            for index, head in enumerate(heads)
            for column, side in enumerate(SIDES)
        ]

    matched = _looking_as_much(heads, attention)
    draws = other_heads(heads, engine.heads, seed)
    methods = [
        ("baseline", 0, (), []),
        ("zero", 0, heads, attending(heads)),
        ("reweight", 0, heads, attending(heads, strength) if strength else []),
        *(("random", draw, drawn, attending(drawn)) for draw, drawn in enumerate(draws)),
        ("matched", 0, matched, attending(matched)),
        ("mean", 0, heads, reading(values.mean(0, keepdim=True))),
        ("resample", 0, heads, reading(values[picks])),
    ]
    about = pd.DataFrame(
        {"condition": f"{method} {draw}", "method": method, "draw": draw, "heads": " ".join(map(str, chosen))}
        | {"attention": sum(attention[head] for head in chosen) / max(1, len(chosen))}
        for method, draw, chosen, _ in methods
    )
    conditions = dict(zip(about["condition"], (edits for *_, edits in methods), strict=True))
    rows = first_digits(engine, problems, conditions, whole_answers=True)
    return about.merge(rows, how="right", on="condition").drop(columns="condition")


def _read_donors(
    engine: SumEngine, donors: Sequence[Problem], heads: Sequence[Head]
) -> tuple[dict[Head, float], Values]:
    """Return every head's attention from the last token to the deciding column, and these heads' values there."""
    every = [Head(layer, head) for _, layer, head in engine.anatomy.components("value")]
    parts = [Component("value", *head) for head in heads]

    def read(prompts: list[Prompt]) -> Iterator[tuple[Tensor, Tensor]]:
        run = engine.read(prompts, [*patterns_of(every), *(part.activation for part in parts)])
        keys = prompts[0].layout.column(donors[0].deciding(0))
        values = [activation_in(engine, run, part)[:, [key - run.start for key in keys]].cpu() for part in parts]
        return zip(run.last_rows(every)[..., keys].sum(-1).float(), torch.stack(values, 1), strict=True)

    weights, values = map(torch.stack, zip(*engine.each(donors, read), strict=True))
    return dict(zip(every, weights.mean(0).tolist(), strict=True)), values


def _looking_as_much(heads: Sequence[Head], attention: Mapping[Head, float]) -> list[Head]:
    chosen: list[Head] = []
    for head in heads:
        gaps = {other: abs(own - attention[head]) for other, own in attention.items() if other not in (*heads, *chosen)}
        chosen += sorted(gaps, key=gaps.__getitem__)[:1]
    return chosen
