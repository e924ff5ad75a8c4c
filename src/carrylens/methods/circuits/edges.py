"""The things that are done with a circuit's parts on one batch of pairs, whether those are edges or whole nodes.

- `scores` estimates every edge at once: the gradient at each receiver, times what the source changes in each sender.
- `effects` patches single edges exactly: one receiver reads one sender from the source, and the rest is run again.
- `kept` runs the source with only some edges: along the others, a receiver reads what the sender wrote in the base.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from typing import Annotated

import numpy as np
import torch
from torch import Tensor, nn

from carrylens.batching import even_chunks, grouped
from carrylens.engine.anatomy import forward_replaced
from carrylens.engine.core import Engine
from carrylens.engine.devices import is_out_of_memory
from carrylens.engine.hooks import NoGradient, skip
from carrylens.methods.circuits.graph import Edges, Graph
from carrylens.methods.circuits.wiring import Inseparable, Reading, Rewiring, Stream, Wiring
from carrylens.methods.patching.agreement import require_agreement
from carrylens.methods.patching.contrast import Contrast, Setup
from carrylens.methods.patching.pairs import TokenPair
from carrylens.methods.patching.recording import contrasts
from carrylens.methods.patching.sweep import changes_in, first_order
from carrylens.sites import Component

# A receiver and a sender.
Edge = tuple[int, int]
Values = Annotated[Tensor, "rows"]
# How the base's activations are read, at the positions of the pass that is being run.
Recorded = Callable[[tuple[str, int]], Annotated[Tensor, "rows tokens heads size"]]
_EMBEDDING = ("residual", 0)


class EdgeModel:
    def __init__(self, engine: Engine, setup: Setup) -> None:
        self.engine = engine
        self.setup = setup
        self.wirings = [Wiring.of(engine, layer) for layer in range(engine.layers)]
        self.graph = Graph(engine.layers, engine.heads, engine.anatomy.hidden_size, self.wirings[0].parallel)
        sites = ("residual", "head", "attention", "mlp")
        self.groups = [(Component(site, layer),) for layer in range(engine.layers) for site in sites]
        self.every = self.graph.every
        self.of_heads = self.graph.of_heads
        self.with_other_heads = self.graph.with_other_heads

    def batches(self, pairs: Sequence[TokenPair], copies: int = 1) -> Iterator[Contrast]:
        """Yield batches that are small enough for a backward pass over so many copies, and for what every sender
        writes.
        """
        engine = self.engine
        for contrast in contrasts(engine, pairs, self.setup, self.groups, for_slopes=True):
            if engine.runs_whole(contrast.base.cache.length):
                raise Inseparable("texts of this length change its positions")
            written = 3 * len(self.graph.senders) * contrast.suffix * self.graph.hidden_size * 4
            size = copies * engine.row_size(contrast.suffix, "gradient") + written
            # "resume" gets the same share of memory as "gradient", but larger batches on a CPU. Most of a search's
            # passes take no gradient, and would be slowed by small ones.
            most = engine.budget.rows(size, copies * contrast.suffix, "resume")
            yield from map(contrast.select, even_chunks(range(len(contrast.rows)), most))

    def verify(self, contrast: Contrast) -> None:
        """With every edge the model must be itself, and with none it must be the base."""
        everything = torch.tensor(self.every).float()
        # Without a metric, a pass gives every logit.
        contrast = replace(contrast, setup=replace(contrast.setup, metrics=()))
        try:
            found = [self._rewired(contrast, everything), self._rewired(contrast, everything, cut=True)]
        except (RuntimeError, TypeError, ValueError) as error:
            if is_out_of_memory(error):
                raise
            raise Inseparable("its query heads cannot each be given an input of their own") from error
        for logits, run in zip(found, (contrast.source, contrast.base), strict=True):
            if not self.engine.agrees(logits, run.logits):
                raise Inseparable("what its heads and MLPs write does not add up to the residual stream")

    def scores(self, contrast: Contrast, points: Sequence[float]) -> Annotated[Tensor, "tokens receivers senders"]:
        """Return each edge's estimate, summed over the rows.

        Gradients are averaged over `points` between the base's embeddings and the source's.
        """
        graph = self.graph
        taps = dict[tuple[int, int | str], Tensor]()
        start = contrast.own(_EMBEDDING)[:, None, :, 0]
        end = contrast.given(_EMBEDDING)[:, None, :, 0]
        inputs = torch.lerp(start, end, torch.tensor(points).to(start)[:, None, None]).requires_grad_()
        with torch.enable_grad():
            logits = self._run(contrast, Rewiring(graph, self.wirings, taps=taps), 0, inputs)
            value = self.setup.metrics[0](contrast.output(logits))
            if not value.requires_grad:
                raise NoGradient("The metric has no gradient, which this search needs. Write it in torch's operations.")
            places = [place for place in taps if "stream" not in str(place[1]) or place[0] == graph.layers]
            slopes = dict(
                zip(places, torch.autograd.grad(value.mean(1).sum(), [taps[at] for at in places]), strict=True)
            )
        changes = torch.cat(list(self._changes(contrast))).float().permute(2, 0, 1, 3).flatten(2)
        found = changes.new_zeros(contrast.suffix, *self.every.shape)
        for layer in range(graph.layers + 1):
            own = [slopes[layer, "stream"]] if layer == graph.layers else self._slopes(layer, taps, slopes)
            slope = torch.stack([each.unflatten(0, (len(contrast.rows), -1)).sum(1) for each in own])
            slope = slope.to(changes).permute(2, 0, 1, 3).flatten(2)
            receivers = graph.receivers_of(layer)
            reach = graph.senders_of(layer).stop - 1
            found[:, receivers.start : receivers.stop, :reach] = slope @ changes[:, :reach].mT
        return found.cpu() * torch.tensor(self.every)

    def effects(self, contrast: Contrast, parts: Sequence[Edge]) -> Annotated[Tensor, "rows parts"]:
        found = torch.empty(len(contrast.rows), len(parts))
        by_layer = defaultdict(list)
        for index, (receiver, _) in enumerate(parts):
            by_layer[min(self.graph.layer_of(receiver), self.graph.layers - 1)].append(index)
        fit = max(1, self.engine.rows_that_fit(contrast.suffix, "resume") // len(contrast.rows))
        for chunk in (chunk for indices in by_layer.values() for chunk in even_chunks(indices, fit)):
            additions = [(parts[index][0], self._change(contrast, parts[index][1])) for index in chunk]
            found[:, chunk] = self._added(contrast, additions)
        return found

    def path_effect(self, contrast: Contrast, path: Sequence[Edge]) -> Values:
        """Each step's receiver is given only the change that the step before made in its sender."""
        change = self._change(contrast, path[0][1])
        written: dict[tuple[int, bool], Tensor] = {}

        def wrote(layer: int, is_mlp: bool, new: Tensor) -> None:
            written[layer, is_mlp] = new

        for receiver, _ in path[:-1]:
            self._added(contrast, [(receiver, change)], wrote)
            sender = int(self.graph.owners[receiver])
            layer, head = divmod(sender - 1, self.graph.heads + 1)
            new = written[layer, head == self.graph.heads].unflatten(0, (len(contrast.rows), -1))[:, 0]
            change = self._since_the_base(contrast.own, layer, [head], new)[0]
        return self._added(contrast, [(path[-1][0], change)])[:, 0]

    def kept(self, contrast: Contrast, edges: Edges | Tensor, cut: bool = False) -> Values:
        """Return the metric with these edges alone, or if `cut` with all but these.

        A tensor may keep an edge in part.
        """
        if isinstance(edges, np.ndarray):
            if not (edges := edges if cut else self.graph.connected(edges)).any():
                return contrast.measure((contrast.source if cut else contrast.base).logits)[0, :, 0]
            edges = torch.tensor(edges).float()
        return contrast.measure(self._rewired(contrast, edges, cut))[0, :, 0]

    def _rewired(
        self, contrast: Contrast, weights: Annotated[Tensor, "receivers senders"], cut: bool = False
    ) -> Tensor:
        graph = self.graph
        used = weights.detach().ne(0).numpy()
        used = used if cut else graph.connected(used)
        # It is the source that runs, so the base is lined up with it.
        turned = contrast.turned
        in_the_base = cache(turned.given)
        end = turned.own(_EMBEDDING)[:, :, 0]
        weights = weights.to(end)
        is_read = np.asarray(used.any(0))
        changes = _Changes(is_read, end, weights.requires_grad)
        if is_read[0]:
            changes.add([0], (end - in_the_base(_EMBEDDING)[:, :, 0])[None])

        def wrote(layer: int, is_mlp: bool, new: Tensor) -> None:
            first = graph.senders_of(layer).start
            parts = [graph.heads] if is_mlp else range(graph.heads)
            if wanted := [part for part in parts if is_read[first + part]]:
                changes.add([first + part for part in wanted], self._since_the_base(in_the_base, layer, wanted, new))

        def read(receivers: range, live: Stream) -> Reading:
            stream = live if cut else self._base_stream(in_the_base, receivers).to(live)
            block = used[receivers]
            if not (chosen := np.flatnonzero(block.any(1)).tolist()):
                return stream, [], None
            added = changes.mixed(weights[receivers.start : receivers.stop][chosen], np.asarray(block.any(0))).to(live)
            return stream, chosen, -added if cut else added

        inputs = end[:, None].clone().requires_grad_(weights.requires_grad)
        with ExitStack() as stack:
            # What no edge leads to writes what it wrote in the base, which is known already.
            for module in () if cut or turned.base.standing else self._unfed(used):
                stack.enter_context(forward_replaced(module, skip))
            return self._run(turned, Rewiring(graph, self.wirings, read, wrote), 0, inputs)

    def _unfed(self, edges: Edges) -> Iterator[nn.Module]:
        anatomy = self.engine.anatomy
        for index, (layer, wiring) in enumerate(zip(anatomy.layers, self.wirings, strict=True)):
            own = edges[self.graph.receivers_of(index)]
            if not own.any():
                yield layer
            # A mixture of experts may return more than its output, so it is always run.
            elif not own[-1].any() and "neuron" not in anatomy.faults:
                yield wiring.mlp

    def _added(
        self,
        contrast: Contrast,
        additions: Sequence[tuple[int, Stream]],
        wrote: Callable[[int, bool, Tensor], None] | None = None,
    ) -> Annotated[Tensor, "rows additions"]:
        """Return the change in the metric when a receiver's input gets each addition, in a copy of the base."""
        copies = len(additions) + 1 if contrast.needs_unpatched_copy else len(additions)

        def read(receivers: range, live: Stream) -> Reading:
            if not (chosen := sorted({receiver for receiver, _ in additions if receiver in receivers})):
                return live, [], None
            added = live.new_zeros(len(chosen), len(contrast.rows), copies, *live.shape[1:])
            for copy, (receiver, change) in enumerate(additions):
                if receiver in receivers:
                    added[chosen.index(receiver), :, copy] = change.to(live)
            return live, [receiver - receivers.start for receiver in chosen], added.flatten(1, 2)

        layer = min(self.graph.layer_of(min(receiver for receiver, _ in additions)), self.graph.layers - 1)
        inputs = contrast.own(("residual", layer))[:, None, :, 0].expand(-1, copies, -1, -1)
        found = contrast.measure(self._run(contrast, Rewiring(self.graph, self.wirings, read, wrote), layer, inputs))[0]
        return found[:, : len(additions)] - (found[:, -1:] if contrast.needs_unpatched_copy else contrast.unpatched[0])

    def _run(
        self, contrast: Contrast, rewiring: Rewiring, layer: int, inputs: Annotated[Tensor, "rows copies tokens hidden"]
    ) -> Annotated[Tensor, "rows*copies length vocabulary"]:
        base = contrast.base
        position = contrast.position
        tokens = base.tokens[:, position - base.start :].repeat_interleave(inputs.shape[1], 0)
        if (wrote := rewiring.wrote) is not None:
            rewiring.wrote = partial(_after_standing_edits, contrast, wrote)
        edits = base.with_standing((), position, layer)
        with rewiring.installed(self.engine.anatomy.layers[-1], layer), contrast.only_needed_logits():
            before = base.cache.before(position)
            length = base.logits.shape[1]
            return self.engine.forward(tokens, before, edits, enter={layer: inputs}, last_tokens=length).logits

    def _slopes(
        self, layer: int, taps: dict[tuple[int, int | str], Tensor], slopes: dict[tuple[int, int | str], Tensor]
    ) -> Iterator[Stream]:
        """Yield each receiver's gradient, taken back through its slice of the projection and through the norm.

        They come one by one, since a tensor of all of them is far slower to work through than its parts.
        """
        wiring = self.wirings[layer]
        through = _backward(wiring.attention_norm, taps[layer, "stream"])
        for projection in wiring.projections:
            for role, weight in zip(projection.roles, projection.weights(), strict=True):
                for head, slope in enumerate(slopes[layer, role].unbind(2)):
                    yield through(slope @ weight[head * len(weight) // self.graph.heads])
        yield _backward(wiring.mlp_norm, taps[layer, "mlp stream"])(slopes[layer, "mlp"])

    def _changes(self, contrast: Contrast) -> Iterator[Annotated[Tensor, "some_senders rows tokens hidden"]]:
        yield (first := self._change(contrast, 0))[None]
        for layer in range(self.graph.layers):
            for site, parts in (("head", list(range(self.graph.heads))), ("mlp", [self.graph.heads])):
                new = contrast.given((site, layer))
                yield self._since_the_base(contrast.own, layer, parts, new).to(first.device)

    def _change(self, contrast: Contrast, sender: int) -> Stream:
        """Return what the sender writes in the source, minus in the base."""
        if sender == 0:
            return (contrast.given(_EMBEDDING) - contrast.own(_EMBEDDING))[:, :, 0]
        layer, part = divmod(sender - 1, self.graph.heads + 1)
        new = contrast.given(("mlp" if part == self.graph.heads else "head", layer))
        return self._since_the_base(contrast.own, layer, [part], new)[0]

    def _since_the_base(
        self, in_the_base: Recorded, layer: int, parts: list[int], new: Tensor
    ) -> Annotated[Tensor, "parts rows tokens hidden"]:
        """`parts` are heads, with their mixed values as `new`, or the MLP, with its output."""
        wiring = self.wirings[layer]
        is_mlp = parts[0] == self.graph.heads
        old = in_the_base(("mlp" if is_mlp else "head", layer))
        if is_mlp:
            return (
                wiring.written_by_mlp(new.reshape(len(old), -1, old.shape[-1])) - wiring.written_by_mlp(old.flatten(2))
            )[None]
        heads = slice(None) if len(parts) == self.graph.heads else parts
        if wiring.after_attention is None:
            return wiring.written_by_heads(new - old, heads)
        return wiring.written_by_heads(new, heads) - wiring.written_by_heads(old, heads)

    def _base_stream(self, in_the_base: Recorded, receivers: range) -> Stream:
        """Return what these receivers read in the base."""
        layer = self.graph.layer_of(receivers.start)
        last = self.graph.layers - 1
        wiring = self.wirings[min(layer, last)]
        is_mlp = receivers.start == self.graph.receivers_of(layer)[-1]
        stream, attention, mlp = (
            in_the_base((site, min(layer, last)))[:, :, 0] for site in ("residual", "attention", "mlp")
        )
        stream = stream.to(attention)
        if layer > last:
            stream = stream + wiring.written_by_attention(attention) + wiring.written_by_mlp(mlp)
        elif is_mlp and not wiring.parallel:
            stream = stream + wiring.written_by_attention(attention)
        return stream


class _Changes:
    """What each sender that is read has written since the base, in the order in which they wrote.

    They lie in one tensor, since stacking them for each layer again would take the square of the layers. A backward
    pass cannot have that tensor written to, so there they are stacked; a learnt mask has few edges.
    """

    def __init__(self, is_read: Annotated[np.ndarray, "senders"], like: Stream, has_gradient: bool) -> None:
        self._each: dict[int, Stream] = {}
        self._all = None if has_gradient else like.new_empty(int(is_read.sum()), *like.shape)

    def add(self, senders: list[int], changes: Annotated[Tensor, "senders rows tokens hidden"]) -> None:
        if self._all is not None:
            room = self._all[len(self._each) : len(self._each) + len(senders)]
            changes = room.copy_(changes.to(room))
        self._each.update(zip(senders, changes, strict=True))

    def mixed(
        self, weights: Annotated[Tensor, "receivers senders"], is_needed: Annotated[np.ndarray, "senders"]
    ) -> Annotated[Tensor, "receivers rows tokens hidden"]:
        needed = np.flatnonzero(is_needed).tolist()
        if self._all is None or 2 * len(needed) < len(self._each):
            return torch.tensordot(weights[:, needed], torch.stack([self._each[at].to(weights) for at in needed]), 1)
        return torch.tensordot(weights[:, list(self._each)], self._all[: len(self._each)], 1)


def _after_standing_edits(
    contrast: Contrast, wrote: Callable[[int, bool, Tensor], None], layer: int, is_mlp: bool, new: Tensor
) -> None:
    """An MLP's output is heard of before the engine edits it."""
    for edit in contrast.standing_at("mlp", layer) if is_mlp else ():
        new = edit.applied(new.reshape(-1, contrast.suffix, 1, new.shape[-1]), contrast.position)[:, :, 0]
    wrote(layer, is_mlp, new)


def _backward(norm: nn.Module, stream: Stream) -> Callable[[Stream], Stream]:
    with torch.enable_grad():
        normed = norm.forward(inputs := stream.detach().requires_grad_())
    return lambda slope: torch.autograd.grad(normed, inputs, slope, retain_graph=True)[0]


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
