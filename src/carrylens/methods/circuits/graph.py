"""The senders, receivers and edges of a model, and their names. No torch.

Senders are the embedding, then each layer's heads and its MLP. Receivers are each layer's queries, keys, values and
MLP, then the logits. A set of edges is a matrix of receivers by senders.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any

import numpy as np

from carrylens.errors import CarrylensError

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
