"""The model's loss on ordinary text, and how heads help to repeat it."""

from collections.abc import Sequence

import pandas as pd
import torch
from torch.nn.functional import cross_entropy

from carrylens.engine.cache import Cache
from carrylens.engine.held import zeroing
from carrylens.heads import Head
from carrylens.sites import PATTERN, Component
from carrylens.sums.attention import patterns_of
from carrylens.sums.engine import SumEngine

_MOST_TOKENS = 256
_REPEATED = 14


def losses(engine: SumEngine, passages: Sequence[str]) -> pd.DataFrame:
    """A row for each passage: its mean loss in nats a token, over its first 256 tokens or the model's context."""
    rows = []
    for number, passage in enumerate(passages):
        most = min(_MOST_TOKENS, engine.prompter.context or _MOST_TOKENS)
        tokens = torch.tensor(engine.tokenizer.encode(passage)[:most])
        if (count := len(tokens) - 1) > 0:
            logits = engine.forward(tokens[None, :-1], Cache(), last_tokens=count).logits[0].cpu()
            loss = float(cross_entropy(logits, tokens[1:]))
            rows.append({"op": "+", "passage": number, "tokens": count, "loss": loss})
    return pd.DataFrame(rows, columns=["op", "passage", "tokens", "loss"])


def repeats(engine: SumEngine, passages: Sequence[str], heads: Sequence[Head]) -> pd.DataFrame:
    """Each passage's start is given twice, so the second can be copied. A row for each passage and each head.

    `weight` is the head's mean attention to the token that it would have to copy, and `others` that of its layer's
    other heads. `harm` is what zeroing all the `heads` adds to the second copy's loss, in nats a token.
    """
    most = min(_REPEATED, (engine.prompter.context or _MOST_TOKENS) // 2 - 1)
    rows = []
    for number, passage in enumerate(passages):
        start = engine.tokenizer.encode(passage)[:most]
        if len(again := engine.tokenizer.encode(passage, add_special_tokens=False)[: len(start) - 1]) < 2:
            continue
        tokens = torch.tensor([start + again])
        count = len(again) - 1
        zeroed = [zeroing(engine, Component("head", *head), 0, tokens.shape[1]) for head in heads]
        runs = [
            engine.forward(tokens[:, :-1], Cache(), edits, patterns_of(heads), last_tokens=count)
            for edits in ((), zeroed)
        ]
        whole, without = (cross_entropy(run.logits[0].cpu(), tokens[0, -count:]) for run in runs)
        keys = torch.arange(count) + start.index(again[0]) + 1
        for head in heads:
            weights = runs[0].kept[PATTERN, head.layer][0].cpu()[:, torch.arange(count) + len(start), keys].mean(1)
            others = (weights.sum() - weights[head.head]) / max(1, len(weights) - 1)
            found = {"weight": float(weights[head.head]), "others": float(others), "harm": float(without - whole)}
            rows.append({"passage": number, "head": str(head)} | found)
    return pd.DataFrame(rows)
