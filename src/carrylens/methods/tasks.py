"""The measurements that a source makes of its tasks: patches, ablations and circuits, each as a table."""

import json
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated

import pandas as pd
import torch
from pandas import DataFrame
from torch import Tensor

from carrylens.engine.core import Engine
from carrylens.engine.edits import Patch
from carrylens.methods.circuits.graph import packed
from carrylens.methods.circuits.search import Remember
from carrylens.methods.circuits.settings import CircuitSearch
from carrylens.methods.circuits.tables import FoundCircuit, find_circuit
from carrylens.methods.circuits.wiring import Inseparable
from carrylens.methods.editing.edits import Edit
from carrylens.methods.editing.measuring import standing_edits
from carrylens.methods.model import Model
from carrylens.methods.patching.agreement import require_agreement
from carrylens.methods.patching.contrast import Contrast, Setup
from carrylens.methods.patching.pairs import Patching
from carrylens.methods.patching.recording import Donors, apart, contrasts
from carrylens.methods.patching.table import described, patch_table
from carrylens.methods.patching.tokens import TokenizedTask
from carrylens.progress import Advance, ignore
from carrylens.sites import Component, Head, as_heads, other_heads
from carrylens.tasks.task import Task


def patch_rows(model: Model, task: Task, asked: Patching, advance: Advance) -> DataFrame:
    tokens = TokenizedTask.of(task, model._source)
    return model._measured(lambda engine: patch_table(engine, tokens, asked, advance))


def ablation_rows(
    model: Model, task: Task, donors: Task, heads: Sequence[str], seed: int, advance: Advance
) -> DataFrame:
    own, others = (TokenizedTask.of(each, model._source) for each in (task, donors))
    return model._measured(lambda engine: ablation_table(engine, own, others, as_heads(heads), seed, advance))


def circuit_rows(
    model: Model,
    finding: Task,
    testing: Task,
    search: CircuitSearch,
    edits: Sequence[Edit],
    advance: Advance,
    remember: Remember,
    is_alone: bool,
) -> DataFrame:
    """Return the table of a search: rows with a `kind` are circuits that were run, and the rest are parts.

    In a study, a model without edges gets a circuit of nodes. A search that `is_alone` keeps its whole `graph` too.
    """
    is_fresh = finding.pairs != testing.pairs
    # One numbering for both, since a user's metric and edits look their pairs up by their numbers.
    both = TokenizedTask.of(finding.joined(testing) if is_fresh else finding, model._source)

    def find(engine: Engine) -> FoundCircuit:
        pairs = both.checked(engine)
        first = [pair for pair in pairs if pair.number < len(finding)]
        setup = Setup((both.metric,), standing=standing_edits(engine, both, edits))
        found = partial(find_circuit, engine, first, pairs[len(first) :] or first, setup)
        try:
            return found(search, advance, remember)
        except Inseparable:
            if is_alone:
                raise
            return found(replace(search, level="nodes"), advance, remember)

    found = model._measured(find)
    rows = pd.concat([found.parts.astype({"exact": float, "in_circuit": float}), found.runs], ignore_index=True)
    if is_alone and found.graph:
        rows["graph"] = pd.Series([packed(found.graph, found.scores, found.circuit)])
    rows["first_pair"] = pd.Series([json.dumps(both.first_pair)])
    return rows.assign(prompt=json.dumps(_labels(both)), fresh=is_fresh, measure=finding.metric_name)


def _labels(task: TokenizedTask) -> list[str]:
    """Return what stands at each position, for a drawing. Only texts with named places are all laid out alike."""
    pair = task.tokens[0]
    if not pair.named:
        return []
    labels = [piece.strip() or "␣" for piece in task.encoder.pieces(pair.base)]
    for name, positions in pair.named:
        if len(positions) == 1:
            labels[positions[0]] = name
    return [*labels[:-1], "last"]


_METHODS = ("zero", "mean", "resample")
_KINDS = ("leading", "random")


def ablation_table(
    engine: Engine,
    task: TokenizedTask,
    others: TokenizedTask,
    heads: Sequence[Head],
    seed: int,
    advance: Advance = ignore,
) -> pd.DataFrame:
    """Return, for each pair, `method` and `kind` of heads, what is `left` of the `whole` difference in the metric.

    Heads are ablated in both texts, at all positions. Means and samples are those of the `others`. The pairs take turns
    among the random draws, and both texts of a pair are given the same sample.
    """
    pairs = task.checked(engine)
    groups = [(Component("head", *head),) for head in heads]
    require_agreement(engine, (part for (part,) in groups))
    setup = Setup((task.metric,))
    donors = Donors.each(engine, others.tokens, setup, groups)
    draws = other_heads(heads, engine.heads, seed)
    rng = random.Random(seed)
    samples = [rng.randrange(2 * len(others.tokens)) for _ in pairs]
    layers = sorted({head.layer for head in heads})

    def metrics(contrast: Contrast) -> Iterator[Annotated[Tensor, "rows"]]:
        """Yield the metrics of the base's pass: untouched, and then under each method and kind."""
        yield contrast.unpatched[0, :, 0]
        indices = contrast.indices.tolist()
        chosen: dict[str, list[Sequence[Head]]] = {
            "leading": [heads] * len(indices),
            "random": [draws[index % len(draws)] for index in indices],
        }
        length = len(contrast.rows[0].pair.base)
        values = {layer: donors.for_text(("head", layer), length, contrast.suffix - length) for layer in layers}
        for method in _METHODS:
            for kind in _KINDS:
                patches = []
                for layer, each in values.items():
                    is_chosen = [[(layer, head) in own for head in range(engine.heads)] for own in chosen[kind]]
                    weight = torch.tensor(is_chosen).float()[:, None].expand(-1, contrast.suffix, -1)
                    source = _put_in(method, each, [samples[index] for index in indices])
                    patches.append(Patch("head", layer, 0, source, weight))
                yield contrast.measure(contrast.resume({layers[0]: 1}, patches))[0, :, 0]

    differences = torch.zeros(len(pairs), 1 + len(_METHODS) * len(_KINDS))
    for contrast in contrasts(engine, apart(pairs), setup, groups, for_slopes=True):
        source, base = (torch.stack(list(metrics(side)), 1) for side in (contrast.turned, contrast))
        differences.index_add_(0, contrast.indices, source - base)
        advance(sum(row.first for row in contrast.rows) / len(pairs))
    whole, *left = differences.double().numpy().T
    rows = described(task, pairs).assign(whole=whole, heads=" ".join(map(str, heads)))
    ways = [(method, kind) for method in _METHODS for kind in _KINDS]
    parts = [rows.assign(method=method, kind=kind, left=own) for (method, kind), own in zip(ways, left, strict=True)]
    table = pd.concat(parts, ignore_index=True)
    # Heads that fill their layers leave no others to draw.
    return table if any(draws) else table[table["kind"] == "leading"]


def _put_in(method: str, values: Annotated[Tensor, "texts tokens heads size"], samples: list[int]) -> Tensor:
    if method == "zero":
        return torch.zeros(1, 1, 1, 1)
    return values.mean(0, keepdim=True) if method == "mean" else values[samples]
