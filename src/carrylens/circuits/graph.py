"""The senders, receivers and edges of a model, their names, and the graph file of the MIB benchmark. No torch.

Senders are the embedding, then each layer's heads and its MLP. Receivers are each layer's queries, keys, values and
MLP, then the logits. A set of edges is a matrix of receivers by senders.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from carrylens.errors import CarrylensError
from carrylens.storage import validated

Edges = Annotated[np.ndarray, "receivers senders"]
EMBED, LOGITS = "embed", "logits"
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

    def connected(self, edges: Edges) -> Edges:
        """Without those that no path from the embedding to the logits takes. They change nothing."""
        while True:
            fed, read = np.zeros(len(self.senders) + 1, bool), np.append(edges.any(0), True)
            fed[[0, *self.owners[edges.any(1)]]] = True
            kept = edges & fed[:-1] & read[self.owners, None]
            if kept.sum() == edges.sum():
                return kept
            edges = kept

    def edge(self, sender: str, receiver: str) -> tuple[int, int]:
        if sender in self.senders and receiver in self.receivers:
            place = self.receivers.index(receiver), self.senders.index(sender)
            if self.every[place]:
                return place
        raise CarrylensError(f"This model has no edge from {sender} to {receiver}. {_EXAMPLE}")

    def named(self, edges: Iterable[tuple[str, str]]) -> Edges:
        found = np.zeros_like(self.every)
        for sender, receiver in edges:
            found[self.edge(sender, receiver)] = True
        return found

    def to_mib(self, scores: Edges, circuit: Edges) -> dict[str, Any]:
        used = {EMBED, LOGITS, *np.array(self.senders)[circuit.any(0)]}
        senders, receivers = ([_in_mib(name) for name in names] for names in (self.senders, self.receivers))
        shape = {"n_layers": self.layers, "n_heads": self.heads, "d_model": self.hidden_size}
        return {
            "cfg": shape | {"parallel_attn_mlp": self.parallel},
            "nodes": {_in_mib(name): {"in_graph": name in used} for name in (*self.senders, LOGITS)},
            "edges": {
                f"{senders[s]}->{receivers[r]}": {"score": float(scores[r, s]), "in_graph": bool(circuit[r, s])}
                for r, s in zip(*self.every.nonzero(), strict=True)
            },
        }


def split_edge(text: str) -> tuple[str, str]:
    if len(ends := re.split(r"\s*-?>\s*(?=\w)", str(text).strip())) != 2:
        raise CarrylensError(f"Cannot read {text!r} as an edge. {_EXAMPLE}")
    return _from_mib(ends[0]), _from_mib(ends[1])


@dataclass
class _StoredEdge:
    in_graph: bool


@dataclass
class _StoredGraph:
    edges: dict[str, _StoredEdge]


def read_mib(path: Path) -> list[tuple[str, str]]:
    """The edges that the file marks as in its graph."""
    try:
        stored = validated(path.read_bytes(), _StoredGraph, path, "Give a graph file of MIB or EAP-IG")
    except OSError as error:
        raise CarrylensError(f"Cannot read {path}: {error.strerror}. Give a graph file, or name edges.") from error
    if not (found := [split_edge(name) for name, edge in stored.edges.items() if edge.in_graph]):
        raise CarrylensError(f"{path} marks no edge as in_graph. Choose its circuit first.")
    return found


def _in_mib(name: str) -> str:
    name = re.sub(r"L(\d+)H(\d+)", r"a\1.h\2", re.sub(r"L(\d+)MLP", r"m\1", name))
    return "input" if name == EMBED else re.sub(r"\.([qkv])$", r"<\1>", name)


def _from_mib(name: str) -> str:
    name = re.sub(r"^a(\d+)\.h(\d+)", r"L\1H\2", re.sub(r"^m(\d+)$", r"L\1MLP", name))
    return EMBED if name == "input" else re.sub(r"<([qkv])>$", r".\1", name)
