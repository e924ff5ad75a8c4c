"""The model's loss on ordinary text."""

from collections.abc import Sequence

import pandas as pd
import torch
from torch.nn.functional import cross_entropy

from carrylens.addition.sums.engine import SumEngine
from carrylens.engine.cache import Cache

_MOST_TOKENS = 256


def losses(engine: SumEngine, passages: Sequence[str]) -> pd.DataFrame:
    """Return each passage's mean loss in nats a token, over its first 256 tokens or the model's context."""
    rows = []
    for number, passage in enumerate(passages):
        most = min(_MOST_TOKENS, engine.prompter.context or _MOST_TOKENS)
        tokens = torch.tensor(engine.tokenizer.encode(passage)[:most])
        if (count := len(tokens) - 1) > 0:
            logits = engine.forward(tokens[None, :-1], Cache(), last_tokens=count).logits[0].cpu()
            loss = float(cross_entropy(logits, tokens[1:]))
            rows.append({"op": "+", "passage": number, "tokens": count, "loss": loss})
    return pd.DataFrame(rows, columns=["op", "passage", "tokens", "loss"])
