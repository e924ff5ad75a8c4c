"""Heads and MLPs as a circuit's parts, with the same calls as edges have. Every model that runs has these."""

from collections.abc import Iterator, Sequence
from typing import Annotated

import numpy as np
from torch import Tensor

from carrylens.batching import grouped
from carrylens.engine.core import Engine
from carrylens.methods.patching.agreement import require_agreement
from carrylens.methods.patching.contrast import Contrast, Setup
from carrylens.methods.patching.pairs import TokenPair
from carrylens.methods.patching.recording import contrasts
from carrylens.methods.patching.screen import first_order
from carrylens.methods.patching.sweep import changes_in
from carrylens.sites import Component

Nodes = Annotated[np.ndarray, "1 nodes"]


class NodeModel:
    def __init__(self, engine: Engine, setup: Setup) -> None:
        self.engine = engine
        self.setup = setup
        anatomy = engine.anatomy
        blocks = [Component("attention", layer) for layer in range(engine.layers) if layer not in anatomy.kv_heads_in]
        mlps = [] if "mlp" in anatomy.faults else anatomy.components("mlp")
        self.nodes = sorted([*anatomy.components("head"), *blocks, *mlps], key=lambda node: node.layer)
        require_agreement(engine, self.nodes)
        self.groups = [(node,) for node in self.nodes]
        self.every = np.ones((1, len(self.nodes)), bool)
        self.of_heads = np.array([[node.site == "head" for node in self.nodes]])

    def with_other_heads(self, nodes: Nodes, seed: int) -> Nodes:
        """Return the circuit with each head replaced by another of its layer."""
        generator = np.random.default_rng(seed)
        moved = nodes.copy()
        for (site, _), own in grouped(self.nodes, lambda node: node[:2]).items():
            if site == "head":
                order = generator.permutation(own)
                moved[0, order] = nodes[0, np.roll(order, 1)]
        return moved

    def batches(self, pairs: Sequence[TokenPair], copies: int = 1) -> Iterator[Contrast]:
        yield from contrasts(self.engine, pairs, self.setup, self.groups, for_slopes=True)

    def scores(self, contrast: Contrast, points: Sequence[float]) -> Annotated[Tensor, "1 1 nodes"]:
        return first_order(contrast, self.nodes, points).sum(0)[None, None]

    def effects(self, contrast: Contrast, parts: Sequence[tuple[int, int]]) -> Annotated[Tensor, "rows parts"]:
        return changes_in(contrast, [(self.nodes[index],) for _, index in parts])[0][0]

    def kept(self, contrast: Contrast, nodes: Nodes | Tensor, cut: bool = False) -> Annotated[Tensor, "rows"]:
        """Return the source's metric when all other nodes, or if `cut` these, write what they wrote in the base."""
        turned = contrast.turned
        others = tuple(node for node, is_in in zip(self.nodes, nodes[0].tolist(), strict=True) if is_in == cut)
        whole = turned.unpatched[0, :, 0]
        return whole + turned.changes([others])[0][0, :, 0] if others else whole
