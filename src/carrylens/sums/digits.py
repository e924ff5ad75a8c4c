"""What the model makes of a sum's first digit, and its activations as it writes that digit."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import numpy as np
import pandas as pd

from carrylens.arithmetic.problem import Problem
from carrylens.arithmetic.prompts import Prompt
from carrylens.engine.devices import stacked
from carrylens.engine.held import zeroing
from carrylens.sites import Component
from carrylens.sums.engine import SumEngine


def first_digits(engine: SumEngine, problems: Sequence[Problem]) -> pd.DataFrame:
    """A row for each CC or OC problem: whether its first digit is right, and the probabilities."""
    return pd.DataFrame(
        engine.each(problems, lambda prompts: engine.judged(prompts, engine.at_the_end(prompts).logits[:, 0]))
    )


def without(engine: SumEngine, problems: Sequence[Problem], variants: Sequence[Sequence[Component]]) -> pd.DataFrame:
    """As `first_digits`, for each `variant`: some parts that are zeroed at the last token. A prompt is read once."""
    lowest = min(part.layer for parts in variants for part in parts)

    def judged(prompts: list[Prompt]) -> Iterable[tuple[dict[str, Any], ...]]:
        run = engine.at_the_end(prompts, keep=engine.to_resume_at([lowest]))
        last = prompts[0].layout.length - 1
        found = []
        for number, parts in enumerate(variants):
            logits = engine.resume(run, {lowest: 1}, last, [zeroing(engine, part, last) for part in parts])[:, 0]
            found.append([row | {"variant": number} for row in engine.judged(prompts, logits)])
        return zip(*found, strict=True)

    return pd.DataFrame(row for rows in engine.each(problems, judged) for row in rows)


def activations(
    engine: SumEngine, problems: Sequence[Problem], parts: Sequence[Component], column: int | None = None
) -> Annotated[np.ndarray, "parts problems size"]:
    """At the last token, or summed over the digits of a `column`. The parts must be of one size."""

    def read(prompts: list[Prompt]) -> Annotated[np.ndarray, "problems parts size"]:
        keep = [part.activation for part in parts]
        run = engine.at_the_end(prompts, keep) if column is None else engine.read(prompts, keep)
        layout = prompts[0].layout
        places = [at - run.start for at in ([layout.length - 1] if column is None else layout.column(column))]
        return stacked([run.kept[part.activation][:, places, part.head].sum(1) for part in parts], 1).double().numpy()

    return np.stack(engine.each(problems, read), 1)


def width(engine: SumEngine, site: str, layer: int) -> int:
    """How many separate parts the site has in that layer. A layer without softmax attention has no heads."""
    return engine.anatomy.width(site, layer)
