"""The senders, receivers and edges of a model, their names, and the graph file of the MIB benchmark. No torch.

Senders are the embedding, then each layer's heads and its MLP. Receivers are each layer's queries, keys, values and
MLP, then the logits. A set of edges is a matrix of receivers by senders.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from safetensors.numpy import load, save

from carrylens.errors import CarrylensError
from carrylens.storage import validated

Edges = Annotated[np.ndarray, "receivers senders"]
EMBED = "embed"
LOGITS = "logits"
_AHEAD = 8
EDGE_EXAMPLE = "Write a sender, > and a later receiver, such as L5H5>L8H6.v, embed>L0MLP or L9H9>logits."


@dataclass(frozen=True)
class Graph:
    """The senders and receivers of a model, and the edges between them.

    In `parallel` layers, the MLP reads the layer's input, and not its heads.
    """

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
        """Return its heads, then its MLP."""
        return range(1 + layer * (self.heads + 1), 1 + (layer + 1) * (self.heads + 1))

    def receivers_of(self, layer: int) -> range:
        """Return its heads' queries, keys and values, then its MLP. One past the last layer has the logits."""
        count = 3 * self.heads + 1
        return range(layer * count, min((layer + 1) * count, len(self.receivers)))

    def layer_of(self, receiver: int) -> int:
        return receiver // (3 * self.heads + 1)

    @cached_property
    def owners(self) -> Annotated[np.ndarray, "receivers"]:
        """Return the sender that each receiver belongs to; for the logits, one past the last."""
        places = {name: index for index, name in enumerate([*self.senders, LOGITS])}
        return np.array([places[name.partition(".")[0]] for name in self.receivers])

    @cached_property
    def every(self) -> Edges:
        starts = np.array([self.senders_of(self.layer_of(each)).start for each in range(len(self.receivers))])
        reach = starts + self.heads * np.array([name.endswith("MLP") and not self.parallel for name in self.receivers])
        return np.arange(len(self.senders)) < reach[:, None]

    @cached_property
    def of_heads(self) -> Edges:
        """Return the edges that start or end at a head."""
        senders, receivers = (np.array(["H" in name for name in names]) for names in (self.senders, self.receivers))
        return self.every & (senders | receivers[:, None])

    def connected(self, edges: Edges) -> Edges:
        """Return these edges without those that no path from the embedding to the logits takes. They change nothing."""
        while True:
            fed = np.zeros(len(self.senders) + 1, bool)
            read = np.append(edges.any(0), True)
            fed[[0, *self.owners[edges.any(1)]]] = True
            kept = edges & fed[:-1] & read[self.owners, None]
            if np.array_equal(kept, edges):
                return kept
            edges = kept

    def with_other_heads(self, edges: Edges, seed: int) -> Edges:
        """Return the same circuit, connected as it is, with each head replaced by another of its layer."""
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
        raise CarrylensError(f"This model has no edge from {sender} to {receiver}. {EDGE_EXAMPLE}")

    @cached_property
    def _indices(self) -> list[dict[str, int]]:
        return [{name: index for index, name in enumerate(names)} for names in (self.senders, self.receivers)]

    @property
    def shape(self) -> dict[str, Any]:
        """Return the model's shape as a graph file of MIB has it."""
        sizes = {"n_layers": self.layers, "n_heads": self.heads, "d_model": self.hidden_size}
        return sizes | {"parallel_attn_mlp": self.parallel}

    def named(self, edges: Iterable[tuple[str, str]]) -> Edges:
        found = np.zeros_like(self.every)
        for sender, receiver in edges:
            found[self.edge(sender, receiver)] = True
        return found


def in_order(values: Annotated[np.ndarray, "cells"], count: int) -> Annotated[np.ndarray, "count"]:
    """Return the places of the largest, first to last, without sorting the rest.

    Of equal ones, the earlier comes first.
    """
    at = max(0, len(values) - max(1, count))
    places = np.flatnonzero(values >= np.partition(values, at)[at])
    return places[np.argsort(-values[places], kind="stable")[:count]]


class Ranking:
    """The `possible` parts by their scores. They are sorted only as far as has been asked."""

    def __init__(self, scores: Edges, possible: Edges) -> None:
        self._shape = possible.shape
        self._places = np.flatnonzero(possible)
        self._scores = scores[possible]
        self._order = self._places[:0]

    def leaders(self, count: int) -> Edges:
        if len(self._order) < min(count, len(self._places)):
            # A search mostly doubles its size.
            self._order = self._places[in_order(self._scores, _AHEAD * count)]
        chosen = np.zeros(self._shape, bool)
        chosen.flat[self._order[:count]] = True
        return chosen


_ARROW = re.compile(r"\s*-?>\s*(?=\w)")
# Python's writer gives these, and strict JSON has them only as texts.
_NOT_FINITE = (b"-Infinity", b"Infinity", b"NaN")
_AS_TEXTS = (b'"-inf"', b'"inf"', b'"nan"')


def packed(graph: Graph, scores: Edges, circuit: Edges) -> bytes:
    """Return a graph with the score of every edge and its circuit, small enough for a cell of a table."""
    return save({"shape": np.array(astuple(graph)), "scores": np.ascontiguousarray(scores), "circuit": circuit.copy()})


def to_mib(content: bytes) -> bytes:
    """Return the graph file of what was `packed`.

    It is written receiver by receiver, since a dictionary for each edge would take gigabytes for a large model.
    """
    stored = load(content)
    layers, heads, hidden_size, parallel = stored["shape"].tolist()
    graph = Graph(layers, heads, hidden_size, bool(parallel))
    scores = stored["scores"]
    circuit = stored["circuit"]
    used = {EMBED, LOGITS, *np.array(graph.senders)[circuit.any(0)]}
    nodes = {_in_mib(name): {"in_graph": name in used} for name in (*graph.senders, LOGITS)}
    senders = list(map(_in_mib, graph.senders))
    # msgspec is several times as fast, and would write a score that is not finite as null.
    encode = msgspec.json.encode if np.isfinite(scores).all() else lambda edges: _by_python(edges).encode()
    lines = []
    for at, receiver in enumerate(map(_in_mib, graph.receivers)):
        count = graph.every[at].sum()
        names = [f"{sender}->{receiver}" for sender in senders[:count]]
        edges = map(_StoredEdge, circuit[at, :count].tolist(), scores[at, :count].tolist())
        lines.append(encode(dict(zip(names, edges, strict=True)))[1:-1])
    about = json.dumps({"cfg": graph.shape, "nodes": nodes})[:-1].encode()
    return b'%b, "edges": {%b}}' % (about, b",".join(lines))


def _by_python(edges: Mapping[str, "_StoredEdge"]) -> str:
    return json.dumps(edges, default=msgspec.structs.asdict)


def split_edge(text: str) -> tuple[str, str]:
    if len(ends := _ARROW.split(str(text).strip())) != 2:
        raise CarrylensError(f"Cannot read {text!r} as an edge. {EDGE_EXAMPLE}")
    return _from_mib(ends[0]), _from_mib(ends[1])


@dataclass(frozen=True)
class GraphFile:
    """The `edges` that a file marks as in its graph, and its model's `shape`. It gives `scores` to those `named`."""

    edges: tuple[tuple[str, str], ...]
    shape: Mapping[str, Any]
    digest: str
    named: list[str] = field(repr=False)
    scores: Annotated[np.ndarray, "named"] = field(repr=False)

    def ranking(self, graph: Graph) -> Edges | None:
        """An edge that the file leaves out has no effect. None if the file has no scores."""
        for name, own in graph.shape.items():
            if (its := self.shape.get(name, own)) != own:
                raise CarrylensError(
                    f"The graph file is of another model: its {name} is {its}, and this model's is {own}. Give the "
                    "model that the graph was found in."
                )
        scores = np.where(np.isnan(self.scores), 0, self.scores)
        if not scores.any():
            return None
        senders, receivers = (
            {_in_mib(name): at for at, name in enumerate(own)} for own in (graph.senders, graph.receivers)
        )

        def cell(name: str) -> int:
            sender, _, receiver = name.partition("->")
            if sender in senders and receiver in receivers:
                return receivers[receiver] * len(senders) + senders[sender]
            row, column = graph.edge(*split_edge(name))
            return row * len(senders) + column

        cells = np.fromiter(map(cell, self.named), int, len(self.named))
        for impossible in np.flatnonzero(~graph.every.flat[cells])[:1]:
            graph.edge(*split_edge(self.named[impossible]))
        found = np.zeros(graph.every.shape)
        found.flat[cells] = scores
        return found


class _StoredEdge(msgspec.Struct, gc=False):
    in_graph: bool
    score: float | Literal["-inf", "inf", "nan"] | None = None


@dataclass
class _StoredNode:
    neurons: list[float | bool] | None = None


@dataclass
class _StoredGraph:
    edges: dict[str, _StoredEdge]
    nodes: dict[str, _StoredNode] = field(default_factory=dict)
    cfg: dict[str, Any] = field(default_factory=dict)


def read_mib(path: Path) -> GraphFile:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise CarrylensError(f"Cannot read {path}: {error.strerror}. Give a graph file, or name edges.") from error
    content = content.decode(json.detect_encoding(content), "replace").encode()
    for word, text in zip(_NOT_FINITE, _AS_TEXTS, strict=True):
        content = content.replace(word, text)
    stored = validated(content, _StoredGraph, path, "Give a graph file of MIB or EAP-IG")
    if masked := [name for name, node in stored.nodes.items() if not all(node.neurons or ())]:
        raise CarrylensError(
            f"{path} switches off single neurons, as in {masked[0]}, and a circuit here is made of whole edges. Save "
            "the graph without its masks of neurons."
        )
    if not (chosen := tuple(split_edge(name) for name, edge in stored.edges.items() if edge.in_graph)):
        raise CarrylensError(f"{path} marks no edge as in_graph. Choose its circuit first.")
    scores = np.array([edge.score for edge in stored.edges.values()], float)
    return GraphFile(chosen, stored.cfg, hashlib.sha256(content).hexdigest(), list(stored.edges), scores)


def _in_mib(name: str) -> str:
    name = re.sub(r"L(\d+)H(\d+)", r"a\1.h\2", re.sub(r"L(\d+)MLP", r"m\1", name))
    return "input" if name == EMBED else re.sub(r"\.([qkv])$", r"<\1>", name)


@lru_cache(maxsize=2**16)
def _from_mib(name: str) -> str:
    name = re.sub(r"^a(\d+)\.h(\d+)", r"L\1H\2", re.sub(r"^m(\d+)$", r"L\1MLP", name))
    return EMBED if name == "input" else re.sub(r"<([qkv])>$", r".\1", name)
