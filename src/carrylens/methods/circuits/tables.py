"""A whole search for a circuit, as two tables: its parts, and what each circuit kept of each test pair."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from carrylens.engine.core import Engine
from carrylens.errors import CarrylensError, CarrylensWarning
from carrylens.methods.circuits.edges import EdgeModel, NodeModel
from carrylens.methods.circuits.graph import Graph
from carrylens.methods.circuits.search import Parts, Remember, Search, afresh
from carrylens.methods.circuits.settings import MIB_SHARES, SAME_SHAPE, CircuitSearch
from carrylens.methods.patching.contrast import Contrast, Setup, StandingEdits
from carrylens.methods.patching.pairs import Direction, TokenPair
from carrylens.methods.patching.recording import Donors
from carrylens.methods.patching.table import described, directed
from carrylens.methods.patching.tokens import TokenizedTask
from carrylens.progress import Advance, ignore, part_of
from carrylens.sites import Component

_LISTED = 200
_RANDOM_DRAWS = 2
_ALWAYS_ALLOWED = 64


@dataclass(frozen=True)
class FoundCircuit:
    """The tables of a finished search for a circuit.

    `parts` has a row for each leader and each part of the circuit, and for an exact one, for each test pair. `runs`
    has, for each test pair and circuit of a `kind` and `size`, its metric beside the `base` and the `source`. A
    `random` circuit has the shape of the chosen one, or of the `largest` of its size, with other heads. A `cut` takes
    only the chosen circuit's heads, or their edges, out of the whole model.
    """

    parts: pd.DataFrame
    runs: pd.DataFrame
    graph: Graph | None
    scores: Parts
    circuit: Parts


def find_circuit(
    engine: Engine,
    finding: Sequence[TokenPair],
    testing: Sequence[TokenPair],
    setup: Setup,
    wanted: CircuitSearch,
    advance: Advance = ignore,
    remember: Remember = afresh,
) -> FoundCircuit:
    model = EdgeModel(engine, setup) if wanted.level == "edges" else NodeModel(engine, setup)
    graph = model.graph if isinstance(model, EdgeModel) else None
    given = wanted.file.ranking(graph) if wanted.file and graph else None
    named = _named(model, wanted)
    means = Donors.means(engine, finding, setup, model.groups) if wanted.ablation == "mean" else None
    search = Search(model, finding, testing, remember, means)
    if isinstance(model, EdgeModel):
        model.verify(next(search.batches(finding[:1])))
    by_token = search.scores(wanted.method, part_of(advance, 0.25)).numpy()
    scores = by_token.sum(0, dtype=float)
    total = int(model.every.sum())
    exact = search.exact(scores, wanted.candidates, part_of(advance, 0.15))
    ranking = search.ranking(np.abs(scores))
    if named is None:
        most = min(total, max(_ALWAYS_ALLOWED, int(wanted.largest_share * total)))
        size = min(total, wanted.size or search.smallest(ranking, wanted.keep, most))
        ranked = ranking.leaders(size)
        refined = search.refined(scores, ranked, wanted.steps, part_of(advance, 0.2))
        circuit, how = (ranked, "ranked") if refined is None else (refined, "refined")
    else:
        circuit = named
        how = "named"
    size = int(circuit.sum())
    sizes = sorted({size, *(max(1, int(share * total)) for share in wanted.shares)})
    # Where the source lowers the metric, as with a divergence, an edge helps by lowering it too.
    base, source = search.on_test_pairs("ends", lambda contrast: contrast.ends).T
    helpful = scores * (np.sign((source - base).mean()) or 1) if given is None else given
    # A file rules an edge out with a score of minus infinity.
    by_size = search.ranking(np.where(np.isneginf(helpful), helpful, np.abs(helpful)))
    largest = {each: by_size.leaders(each) for each in sizes}
    draws = range(_RANDOM_DRAWS)
    # Every route starts at the embedding, and most cross the first MLP, so cutting those would lose all by itself.
    of_heads = circuit & model.of_heads
    circuits = [(how, size, circuit), ("cut", size, of_heads)]
    circuits += [("random cut", size, model.with_other_heads(of_heads, draw)) for draw in draws]
    circuits += [("largest", each, parts) for each, parts in largest.items()]
    for each, parts in (largest | {size: circuit}).items():
        circuits += [("random", each, model.with_other_heads(parts, draw)) for draw in draws]
    if wanted.shares == MIB_SHARES:
        by_sign = search.ranking(helpful)
        circuits += [("most helpful", each, by_sign.leaders(each)) for each in sizes]

    def run_all(contrast: Contrast) -> torch.Tensor:
        found = []
        for kind, _, parts in circuits:
            is_cut = kind.endswith("cut")
            is_whole = parts.sum() == total and not is_cut
            found.append(contrast.ends[:, 1] if is_whole else model.kept(contrast, parts, is_cut))
        return torch.stack(found, 1)

    values = search.on_test_pairs(f"circuits {how} {sizes}", run_all, part_of(advance, 0.4))
    about = {"pair": range(len(testing)), "base": base, "source": source, "total": total}
    runs = pd.concat(
        pd.DataFrame(about | {"kind": kind, "size": count, "metric": own})
        for (kind, count, _), own in zip(circuits, values.T, strict=True)
    )
    runs = runs.groupby(["kind", "size", "total", "pair"], sort=False).mean().reset_index().assign(controls=SAME_SHAPE)
    if means:
        runs = runs.assign(ablation="mean")
    circuit = graph.connected(circuit) if graph and named is None else circuit
    listed = ranking.leaders(_LISTED) | circuit
    for place in exact:
        listed[place] = True
    rows = []
    for receiver, sender in zip(*listed.nonzero(), strict=True):
        place = (int(receiver), int(sender))
        tokens = np.abs(by_token[:, receiver, sender])
        own = _names(model, *place) | {"score": scores[place], "in_circuit": circuit[place], "exact": place in exact}
        own["tokens"] = " ".join(str(at - len(tokens)) for at in (tokens > tokens.max() / 3).nonzero()[0])
        rows += [
            own | {"pair": pair, "effect": effect} for pair, effect in enumerate(exact.get(place, [scores[place]]))
        ]
    return FoundCircuit(pd.DataFrame(rows), runs, graph, helpful, circuit)


def _names(model: EdgeModel | NodeModel, receiver: int, sender: int) -> dict[str, object]:
    if isinstance(model, NodeModel):
        return {"node": str(model.nodes[sender])}
    return {"sender": model.graph.senders[sender], "receiver": model.graph.receivers[receiver]}


def _named(model: EdgeModel | NodeModel, wanted: CircuitSearch) -> Parts | None:
    if not wanted.named:
        return None
    if isinstance(model, EdgeModel):
        edges = model.graph.named(each for each in wanted.named if isinstance(each, tuple))
        if idle := int(edges.sum() - model.graph.connected(edges).sum()):
            message = f"Of the {edges.sum()} edges, {idle} lie on no path from embed to logits, and so keep nothing."
            warnings.warn(message, CarrylensWarning, stacklevel=2)
        return edges
    names = [str(node) for node in model.nodes]
    if unknown := [name for name in wanted.named if name not in names]:
        raise CarrylensError(
            f"This model has no node {unknown[0]}. Name heads and MLPs, such as {names[0]} {names[-1]}."
        )
    return np.array([[name in wanted.named for name in names]])


def path_table(
    engine: Engine, task: TokenizedTask, path: Sequence[str], direction: Direction, standing: StandingEdits | None
) -> pd.DataFrame:
    pairs = directed(task.checked(engine), direction)
    model = EdgeModel(engine, Setup((task.metric,), standing=standing))
    steps = [model.graph.edge(sender.partition(".")[0], receiver) for sender, receiver in pairwise(path)]
    model.verify(next(model.batches(pairs[:1])))

    def measure(contrast: Contrast) -> Annotated[Tensor, "rows 4"]:
        floor = contrast.changes([(Component("mlp", 0),)])[1]
        return torch.stack([*contrast.ends.T, model.path_effect(contrast, steps), floor], 1)

    base, source, effect, noise = Search(model, (), pairs).on_test_pairs("path", measure).T
    about = {"component": " > ".join(path), "site": "path", "layer": None, "head": None, "exact": True}
    return described(task, pairs).assign(whole=source - base, noise=noise, **about, effect=effect, left_out=0)
