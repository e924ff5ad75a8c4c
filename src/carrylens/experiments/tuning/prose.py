"""What did tuning cost on ordinary text?"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd

from carrylens.evidence.intervals import mean, mean_loss, summarise
from carrylens.evidence.record import Record
from carrylens.experiments.tuning.stages import (
    STAGE_COLOURS,
    TuningSettings,
    after,
    before,
    both_stages,
)
from carrylens.report.drawing import (
    Figure,
    dots,
    sample_sizes,
)
from carrylens.runs.experiment import Experiment, Sizes, Unit

if TYPE_CHECKING:
    from carrylens.sums.engine import SumEngine


_MOST_TOKENS = 256


def digest(passages: Sequence[str]) -> str:
    return hashlib.sha256(repr(list(passages)).encode()).hexdigest()[:16]


def sizes(tuning: TuningSettings) -> dict[str, Any]:
    return {"text": digest(tuning.passages)}


def units(_: Sizes, tuning: TuningSettings) -> Iterator[Unit]:
    if not tuning.passages:
        return
    cost = sum(len(passage) for passage in tuning.passages) / 2
    yield Unit(
        "prose", lambda work: measure(work.engine, tuning.passages), label="Reading ordinary text", cost=cost, reads=()
    )


def measure(engine: SumEngine, passages: Sequence[str]) -> pd.DataFrame:
    """A row for each passage: its mean loss in nats a token, over its first 256 tokens or the model's context."""
    import torch

    from carrylens.engine.cache import Cache

    rows = []
    for number, passage in enumerate(passages):
        most = min(_MOST_TOKENS, engine.prompter.context or _MOST_TOKENS)
        tokens = torch.tensor(engine.tokenizer.encode(passage)[:most])
        if (count := len(tokens) - 1) > 0:
            logits = engine.forward(tokens[None, :-1], Cache(), last_tokens=count).logits[0].cpu()
            loss = float(torch.nn.functional.cross_entropy(logits, tokens[1:]))
            rows.append({"op": "+", "passage": number, "tokens": count, "loss": loss})
    return pd.DataFrame(rows, columns=["op", "passage", "tokens", "loss"])


def figures(record: Record) -> Iterator[Figure]:
    if "prose" in record.tables:
        table = summarise(
            both_stages(record, "prose").assign(text="ordinary text"), ["text", "model"], "loss", mean_loss
        )
        chart = dots(table, "text", "model", "loss in nats a token", shares=False, unit=".2~f", fixed=STAGE_COLOURS)
        mixed = "sums, and text that the untuned model wrote, which is not this text"
        shown = mixed if record.manifest["training"].get("passages") else "nothing but sums"
        caption = f"Tuning shows the model {shown}. {sample_sizes(table, 'passages')}."
        yield Figure("prose", "Loss on ordinary text", caption, table, chart)


def findings(record: Record) -> Iterator[str]:
    if "prose" not in record.tables:
        return
    first, last = (stage.rows("prose")["loss"].to_numpy() for stage in (before(record), after(record)))
    rise = mean(last - first)
    yield (
        f"On {rise.n} passages of ordinary text the loss goes from {first.mean():.2f} to {last.mean():.2f} nats a "
        f"token, a change of {rise.value:+.2f} [{rise.low:+.2f}, {rise.high:+.2f}]."
    )


EXPERIMENT = Experiment(
    name="prose",
    title="Cost",
    question="What did tuning cost on ordinary text?",
    sizes=sizes,
    units=units,
    figures=figures,
    findings=findings,
)
