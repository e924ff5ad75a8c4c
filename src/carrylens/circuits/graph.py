"""The senders, receivers and edges of a model, their names, and the graph file of the MIB benchmark. No torch.

Senders are the embedding, then each layer's heads and its MLP. Receivers are each layer's queries, keys, values and
MLP, then the logits. A set of edges is a matrix of receivers by senders.
"""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from math import isnan
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from carrylens.errors import CarrylensError
from carrylens.storage import validated

Edges = Annotated[np.ndarray, "receivers senders"]
EMBED = "embed"
LOGITS = "logits"
_ARROW = re.compile(r"\s*-?>\s*(?=\w)")
_EXAMPLE = "Write a sender, > and a later receiver, such as L5H5>L8H6.v, embed>L0MLP or L9H9>logits."


@dataclass(frozen=True)
class Graph:
    """In `parallel` layers, the MLP reads the layer's input, and not its heads."""

    layers: int
    heads: int
    hidden_size: int
    parallel: bool

    @cached_property
    def senders(self) -> list[str]:
        parts = [*(f"H{head}" for head in range(self.heads)), "MLP"]
        return [EMBED, *(f"L{layer}{part}" for layer in range(self.layers) for part in parts)]

    @cached_property
    def receivers(self) -> list[str]:
        parts = [*(f"H{head}.{role}" for role in "qkv" for head in range(self.heads)), "MLP"]
        return [*(f"L{layer}{part}" for layer in range(self.layers) for part in parts), LOGITS]

    def senders_of(self, layer: int) -> range:
        """Its heads, then its MLP."""
        return range(1 + layer * (self.heads + 1), 1 + (layer + 1) * (self.heads + 1))

    def receivers_of(self, layer: int) -> range:
        """Its heads' queries, keys and values, then its MLP. One past the last layer has the logits."""
        count = 3 * self.heads + 1
        return range(layer * count, min((layer + 1) * count, len(self.receivers)))

    def layer_of(self, receiver: int) -> int:
        return receiver // (3 * self.heads + 1)

    @cached_property
    def owners(self) -> Annotated[np.ndarray, "receivers"]:
        """The sender that each receiver belongs to; for the logits, one past the last."""
        places = {name: index for index, name in enumerate([*self.senders, LOGITS])}
        return np.array([places[name.partition(".")[0]] for name in self.receivers])

    @cached_property
    def every(self) -> Edges:
        starts = np.array([self.senders_of(self.layer_of(each)).start for each in range(len(self.receivers))])
        reach = starts + self.heads * np.array([name.endswith("MLP") and not self.parallel for name in self.receivers])
        return np.arange(len(self.senders)) < reach[:, None]

    @cached_property
    def of_heads(self) -> Edges:
        """The edges that start or end at a head."""
        senders, receivers = (np.array(["H" in name for name in names]) for names in (self.senders, self.receivers))
        return self.every & (senders | receivers[:, None])

    def connected(self, edges: Edges) -> Edges:
        """Without those that no path from the embedding to the logits takes. They change nothing."""
        while True:
            fed = np.zeros(len(self.senders) + 1, bool)
            read = np.append(edges.any(0), True)
            fed[[0, *self.owners[edges.any(1)]]] = True
            kept = edges & fed[:-1] & read[self.owners, None]
            if kept.sum() == edges.sum():
                return kept
            edges = kept

    def with_other_heads(self, edges: Edges, seed: int) -> Edges:
        """The same circuit, connected as it is, with each head replaced by another of its layer."""
        generator = np.random.default_rng(seed)
        senders = np.arange(len(self.senders))
        receivers = np.arange(len(self.receivers))
        for layer in range(self.layers):
            order = generator.permutation(self.heads)
            other = np.empty_like(order)
            other[order] = np.roll(order, 1)
            first = self.senders_of(layer).start
            senders[first : first + self.heads] = first + other
            for first in self.receivers_of(layer)[: -1 : self.heads]:
                receivers[first : first + self.heads] = first + other
        return edges[np.ix_(receivers, senders)]

    def edge(self, sender: str, receiver: str) -> tuple[int, int]:
        senders, receivers = self._indices
        if sender in senders and receiver in receivers and self.every[receivers[receiver], senders[sender]]:
            return receivers[receiver], senders[sender]
        raise CarrylensError(f"This model has no edge from {sender} to {receiver}. {_EXAMPLE}")

    @cached_property
    def _indices(self) -> list[dict[str, int]]:
        return [{name: index for index, name in enumerate(names)} for names in (self.senders, self.receivers)]

    @property
    def shape(self) -> dict[str, Any]:
        """As a graph file of MIB has it."""
        sizes = {"n_layers": self.layers, "n_heads": self.heads, "d_model": self.hidden_size}
        return sizes | {"parallel_attn_mlp": self.parallel}

    def named(self, edges: Iterable[tuple[str, str]]) -> Edges:
        found = np.zeros_like(self.every)
        for sender, receiver in edges:
            found[self.edge(sender, receiver)] = True
        return found

    def to_mib(self, scores: Edges, circuit: Edges) -> str:
        """The file's text. A dictionary for each edge would take gigabytes for a large model."""
        used = {EMBED, LOGITS, *np.array(self.senders)[circuit.any(0)]}
        nodes = {_in_mib(name): {"in_graph": name in used} for name in (*self.senders, LOGITS)}
        senders = list(map(_in_mib, self.senders))
        lines = []
        for at, receiver in enumerate(map(_in_mib, self.receivers)):
            count = self.every[at].sum()
            numbers, marks = (json.dumps(own[at, :count].tolist())[1:-1].split(", ") for own in (scores, circuit))
            edges = zip(senders[:count], numbers, marks, strict=True)
            lines.append(",".join(f'"{a}->{receiver}":{{"score":{b},"in_graph":{c}}}' for a, b, c in edges))
        return f'{{"cfg":{json.dumps(self.shape)},"nodes":{json.dumps(nodes)},"edges":{{{",".join(lines)}}}}}'


def in_order(values: Annotated[np.ndarray, "cells"], count: int) -> Annotated[np.ndarray, "count"]:
    """The places of the largest, first to last, without sorting the rest. Of equal ones, the earlier comes first."""
    at = max(0, len(values) - max(1, count))
    places = np.flatnonzero(values >= np.partition(values, at)[at])
    return places[np.argsort(-values[places], kind="stable")[:count]]


def largest(ranking: Edges, possible: Edges, count: int) -> Edges:
    chosen = np.zeros_like(possible)
    chosen.flat[np.flatnonzero(possible)[in_order(ranking[possible], count)]] = True
    return chosen


def split_edge(text: str) -> tuple[str, str]:
    if len(ends := _ARROW.split(str(text).strip())) != 2:
        raise CarrylensError(f"Cannot read {text!r} as an edge. {_EXAMPLE}")
    return _from_mib(ends[0]), _from_mib(ends[1])


@dataclass(frozen=True)
class GraphFile:
    """The edges that a file of MIB marks as in its graph, the `scores` that it gives, and its model's `shape`."""

    edges: tuple[tuple[str, str], ...]
    scores: Mapping[tuple[str, str], float]
    shape: Mapping[str, Any]

    def ranking(self, graph: Graph) -> Edges | None:
        """An edge that the file leaves out has no effect. None if the file has no scores."""
        for name, own in graph.shape.items():
            if (its := self.shape.get(name, own)) != own:
                raise CarrylensError(
                    f"The graph file is of another model: its {name} is {its}, and this model's is {own}. Give the "
                    "model that the graph was found in."
                )
        if not any(self.scores.values()):
            return None
        found = np.zeros(graph.every.shape)
        for (sender, receiver), score in self.scores.items():
            found[graph.edge(sender, receiver)] = score
        return found


@dataclass(slots=True)
class _StoredEdge:
    in_graph: bool
    score: float | None = None


@dataclass
class _StoredNode:
    neurons: list[float | bool] | None = None


@dataclass
class _StoredGraph:
    edges: dict[str, _StoredEdge]
    nodes: dict[str, _StoredNode] = field(default_factory=dict)
    cfg: dict[str, Any] = field(default_factory=dict)


def read_mib(path: Path) -> GraphFile:
    fix = "Give a graph file of MIB or EAP-IG"
    try:
        # Python's own reader, since Python's writer gives NaN and Infinity, which strict JSON lacks.
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise CarrylensError(f"Cannot read {path}: {error.strerror}. Give a graph file, or name edges.") from error
    except (ValueError, RecursionError) as error:
        raise CarrylensError(f"{path} is damaged or is not JSON: {error}. {fix}.") from error
    stored = validated(document, _StoredGraph, path, fix)
    if masked := [name for name, node in stored.nodes.items() if not all(node.neurons or ())]:
        raise CarrylensError(
            f"{path} switches off single neurons, as in {masked[0]}, and a circuit here is made of whole edges. Save "
            "the graph without its masks of neurons."
        )
    if not (chosen := tuple(split_edge(name) for name, edge in stored.edges.items() if edge.in_graph)):
        raise CarrylensError(f"{path} marks no edge as in_graph. Choose its circuit first.")
    scored = {name: edge.score for name, edge in stored.edges.items() if edge.score is not None}
    return GraphFile(
        chosen, {split_edge(name): score for name, score in scored.items() if not isnan(score)}, stored.cfg
    )


def _in_mib(name: str) -> str:
    name = re.sub(r"L(\d+)H(\d+)", r"a\1.h\2", re.sub(r"L(\d+)MLP", r"m\1", name))
    return "input" if name == EMBED else re.sub(r"\.([qkv])$", r"<\1>", name)


@lru_cache(maxsize=2**16)
def _from_mib(name: str) -> str:
    name = re.sub(r"^a(\d+)\.h(\d+)", r"L\1H\2", re.sub(r"^m(\d+)$", r"L\1MLP", name))
    return EMBED if name == "input" else re.sub(r"<([qkv])>$", r".\1", name)
