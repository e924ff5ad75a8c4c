"""Measuring texts under many conditions, and holding edits in every pass of a longer call.

A batch is run once. Each condition then resumes that pass at the first token and the lowest layer that it edits.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import tee
from typing import Annotated, Any

import pandas as pd
import torch
from torch import Tensor

from carrylens.engine.core import Condition, Engine, Run, Tokens
from carrylens.engine.edits import Edit as EngineEdit
from carrylens.engine.texts import Encoder
from carrylens.errors import CarrylensError
from carrylens.methods.editing.edits import Edit, Edits, Text, as_edits
from carrylens.methods.editing.patches import Patcher, detached
from carrylens.methods.patching.agreement import require_agreement
from carrylens.methods.patching.contrast import StandingEdits
from carrylens.methods.patching.metrics import Answers, Output
from carrylens.methods.patching.pairs import Row, rows_of
from carrylens.methods.patching.table import described, directed
from carrylens.methods.patching.tokens import TokenizedTask
from carrylens.sites import USUAL_SITES

UNTOUCHED = "untouched"
Conditions = Mapping[str, Sequence[Edit]]


def as_conditions(given: Mapping[str, Edits]) -> Conditions:
    """Return the conditions as lists of edits, after one without any."""
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise CarrylensError("Give the conditions by name, as in {'no L9H9': carrylens.Edit.zero('L9H9')}.")
    conditions: dict[str, list[Edit]] = {UNTOUCHED: []}
    conditions |= {name: detached(as_edits(edits)) for name, edits in given.items()}
    if conditions[UNTOUCHED]:
        raise CarrylensError(f"The name {UNTOUCHED} stands for the model without edits. Give yours another name.")
    return conditions


def every_edit(conditions: Conditions) -> list[Edit]:
    return [edit for edits in conditions.values() for edit in edits]


def under(
    engine: Engine, texts: Sequence[Text], patcher: Patcher, conditions: Conditions
) -> tuple[Run, Iterator[Annotated[Tensor, "texts positions vocabulary"]]]:
    """Return the untouched pass over texts of one length, and each condition's logits from their last token on."""
    further = len(texts[0].ending)
    whole = [text.tokens + text.ending for text in texts]
    entrances = engine.to_resume_at({patcher.lowest_layer(edits) for edits in conditions.values() if edits})
    tokens, cache = engine.split_prefix(whole, patcher.first_changed(texts, every_edit(conditions)))
    run = engine.forward(tokens, cache, keep=entrances, last_tokens=further + 1)

    def condition(edits: Sequence[Edit]) -> Condition:
        patches = patcher.patches(texts, further, edits)
        return Condition(patcher.lowest_layer(edits), patcher.first_changed(texts, edits), patches)

    # A condition that changes no token of these texts needs no pass.
    to_run, in_order = tee(map(condition, conditions.values()))
    resumed = engine.resume_each(run, (each for each in to_run if each.edits), further + 1)
    return run, (next(resumed) if each.edits else run.logits for each in in_order)


def measure(engine: Engine, task: TokenizedTask, conditions: Conditions, of_bases: bool = False) -> pd.DataFrame:
    """Return a row for each source and condition, with its `metric`, and whether a target is the `top` answer."""
    # Repeated pairs stay, since an edit may treat each in its own way.
    task.checked(engine)
    pairs = directed(task.tokens, "noise" if of_bases else "denoise")
    sources = [Text.source_of(pair) for pair in pairs]
    patcher = Patcher(engine, every_edit(conditions), sources, task.encoder)
    patcher.require_reaching(sources)

    def work(batch: list[Row]) -> Iterator[tuple[dict[str, Any], ...]]:
        texts = [replace(sources[row.pair.number], ending=row.continuation) for row in batch]
        run, by_condition = under(engine, texts, patcher, conditions)
        answers = Answers.of(batch, run.logits[:, 0])
        columns = []
        for name, logits in zip(conditions, by_condition, strict=True):
            metrics = task.metric(Output(logits[:, None], answers))[:, 0].tolist()
            written = logits.argmax(2).tolist()
            columns.append([_outcome(name, *own) for own in zip(batch, metrics, written, strict=True)])
        return zip(*columns, strict=True)

    def shape(row: Row) -> tuple[int, int]:
        return len(row.pair.source), len(row.continuation)

    with torch.no_grad():
        found = engine.in_batches(rows_of(pairs), work, shape, lambda row: sum(shape(row)))
    # A pair whose answers have several tokens takes several rows of a batch, and its metric is their sum.
    by_pair = pd.DataFrame(each for row in found for each in row).groupby(["pair", "condition"], sort=False)
    table = by_pair.agg({"metric": "sum", "top": "any", "next_token": "first"}).reset_index()
    table["next_token"] = [
        task.encoder.after(sources[number].tokens[-1:], (token,))
        for number, token in zip(table["pair"], table["next_token"], strict=True)
    ]
    if not any(pair.targets for pair in pairs):
        table["top"] = None
    return described(task, pairs).merge(table, on="pair")


def _outcome(condition: str, row: Row, metric: float, written: list[int]) -> dict[str, Any]:
    is_top = row.is_a_target(written)
    return {"pair": row.pair.number, "condition": condition, "metric": metric, "top": is_top, "next_token": written[0]}


def standing_edits(engine: Engine, task: TokenizedTask, edits: Sequence[Edit]) -> StandingEdits | None:
    """Return the edits that hold in both texts of each pair. A value's rows, or lists of positions, are the pairs'."""
    if not edits:
        return None
    sides = [[Text.base_of(pair), Text.source_of(pair)] for pair in task.tokens]
    patcher = Patcher(engine, detached(edits), [base for base, _ in sides], task.encoder)

    def standing(batch: Sequence[Tokens], numbers: Sequence[int], further: int) -> list[EngineEdit]:
        own = zip(batch, numbers, strict=True)
        texts = [next(text for text in sides[number] if text.tokens == tokens) for tokens, number in own]
        return patcher.patches(texts, further)

    return standing


def hold(engine: Engine, encoder: Encoder, edits: Sequence[Edit]) -> None:
    """Hold edits in every pass of a call that makes its own texts. They must be the same in every text."""
    places = [edit._place for edit in edits] + [edit._given.to for edit in edits if edit._kind == "attention"]
    reaches = [place.reach for place in places]
    if None in reaches or any(edit._kind in ("resample", "patch") or edit._is_for_last_token for edit in edits):
        raise CarrylensError(
            "On sums, an edit holds alike in every text: at all positions, or at some that count from 0, and without "
            "resampling. For others, give model.prompt(problem) to patch, record or generate."
        )
    patcher = Patcher(engine, detached(edits), [Text(())], encoder)
    # The patches of each site are compared with plain hooks on the model as it is, so that comes first.
    for site in USUAL_SITES:
        if site not in engine.anatomy.faults:
            require_agreement(engine, engine.anatomy.components(site)[:1])
    least = max(filter(None, reaches), default=1)
    is_residual = any(part.site == "residual" for edit in edits for part in edit._components)
    always = cache(lambda length: patcher.patches([Text((0,) * max(length, least))]))
    # The first call may run the model, to learn a part's size.
    always(least)
    engine.hold(always, is_residual)
