"""Does a head look at the deciding column whether or not it carries?"""

from collections.abc import Sequence

import pandas as pd
import torch

from carrylens.arithmetic.problem import Pair
from carrylens.engine.core import Engine
from carrylens.experiments.rows import describe_pair
from carrylens.heads import Head


def looks(engine: Engine, pairs: Sequence[Pair], heads: Sequence[Head]) -> pd.DataFrame:
    """For each pair and head, the last token's attention to the deciding column without a carry and with one."""
    couples = [engine.prompter.pair(pair) for pair in pairs]
    weights = torch.empty(2, len(pairs), len(heads))
    for batch in engine.batches([base for base, _ in couples]):
        keys = [couples[index][0].layout.column(pairs[index].column) for index in batch]
        for which in range(2):
            run = engine.run([couples[i][which] for i in batch], keep=[("pattern", h.layer) for h in heads])
            rows = run.last_rows(heads)
            weights[which, batch] = torch.stack([row[:, at].sum(1) for row, at in zip(rows, keys, strict=True)])
    return pd.DataFrame(
        describe_pair(pair) | {"head": str(head), "without_carry": float(base), "with_carry": float(source)}
        for index, pair in enumerate(pairs)
        for head, (base, source) in zip(heads, weights[:, index].T, strict=True)
    )
