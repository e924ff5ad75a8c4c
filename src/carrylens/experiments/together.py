"""How much of the carry do the top k heads move when they are patched together?"""

from collections.abc import Sequence

import pandas as pd

from carrylens.arithmetic.problem import Pair
from carrylens.engine.contrast import Place, contrasts
from carrylens.engine.core import Engine
from carrylens.experiments.rows import describe_pair
from carrylens.heads import Head


def together(engine: Engine, pairs: Sequence[Pair], ranked: Sequence[Head], counts: Sequence[int]) -> pd.DataFrame:
    """A row for each pair and each count. `whole` is the effect of changing the digit in the prompt itself."""
    engine.check_heads(ranked)
    rows = {}
    for contrast in contrasts(engine, pairs, Place(), sorted({head.layer for head in ranked}), whole_source=True):
        whole = (contrast.measure(contrast.source.logits) - contrast.measure(contrast.base.logits))[0, :, 0].tolist()
        for count in counts:
            effects = contrast.changes([ranked[:count]])[0][0, :, 0].tolist()
            about = {"count": count, "heads": " ".join(map(str, ranked[:count]))}
            for index, effect, most in zip(contrast.indices, effects, whole, strict=True):
                rows[index, count] = describe_pair(pairs[index]) | about | {"effect": effect, "whole": most}
    return pd.DataFrame([rows[case] for case in sorted(rows)])
