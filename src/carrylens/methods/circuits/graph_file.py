"""The graph file of the MIB benchmark, which has millions of edges for a large model. No torch."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from carrylens.errors import CarrylensError
from carrylens.methods.circuits.graph import EDGE_EXAMPLE, EMBED, LOGITS, Edges, Graph
from carrylens.storage import validated

_ARROW = re.compile(r"\s*-?>\s*(?=\w)")
# Python's writer gives these, and strict JSON has them only as texts.
_NOT_FINITE = (b"-Infinity", b"Infinity", b"NaN")
_AS_TEXTS = (b'"-inf"', b'"inf"', b'"nan"')


def to_mib(graph: Graph, scores: Edges, circuit: Edges) -> bytes:
    """A dictionary for each edge would take gigabytes for a large model."""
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
