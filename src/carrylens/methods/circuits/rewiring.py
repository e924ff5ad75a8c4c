"""One pass of the model's own forward in which chosen receivers read another input than the residual stream.

A head's query, key or value is made again from its own input, by its slice of the projection. Under grouped-query
attention the keys and values are first repeated for each query head. No weight is copied or changed.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any

import torch
from torch import Tensor, nn

from carrylens.engine.hooks import at_output
from carrylens.methods.circuits.graph import Graph
from carrylens.methods.circuits.wiring import Projection, Stream, Wiring

# What a group of receivers reads, which of them read something more, and what each of those adds to it.
Reading = tuple[Stream, list[int], Annotated[Tensor, "chosen rows tokens hidden"] | None]


@dataclass
class Rewiring:
    """The changes to what each receiver reads in one pass.

    `read` is given a group of receivers and the stream that they would read. `wrote` is given a layer and its heads'
    mixed values, or its MLP's output. With `taps`, each layer leaves there its two inputs, its heads' queries, keys and
    values, and its MLP's normed input, at which gradients can be taken.
    """

    graph: Graph
    wirings: Sequence[Wiring]
    read: Callable[[range, Stream], Reading] = lambda _receivers, live: (live, [], None)
    wrote: Callable[[int, bool, Tensor], None] | None = None
    taps: dict[tuple[int, int | str], Tensor] | None = None
    _inputs: dict[str, Any] = field(default_factory=dict)

    @contextmanager
    def installed(self, last_layer: nn.Module, first: int = 0) -> Iterator[None]:
        with ExitStack() as stack:
            for layer, wiring in list(enumerate(self.wirings))[first:]:
                hooks = [
                    wiring.mlp_norm.register_forward_pre_hook(self._note_mlp_input),
                    wiring.attention_norm.register_forward_pre_hook(partial(self._before_heads, layer)),
                    wiring.mlp.register_forward_pre_hook(partial(self._before_mlp, layer)),
                ]
                for each in wiring.projections:
                    hooks.append(each.module.register_forward_hook(partial(self._project, layer, each)))
                if (wrote := self.wrote) is not None:
                    hooks.append(wiring.output.register_forward_pre_hook(partial(self._mixed, wrote, layer)))
                    hooks.append(wiring.mlp.register_forward_hook(partial(at_output, partial(_told, wrote, layer))))
                for hook in hooks:
                    stack.enter_context(hook)
            stack.enter_context(last_layer.register_forward_hook(partial(at_output, self._before_logits)))
            yield

    def _tap(self, layer: int, name: int | str, activation: Tensor) -> Tensor:
        if self.taps is None:
            return activation
        self.taps[layer, name] = activation.view_as(activation)
        return self.taps[layer, name]

    def _one(self, receiver: int, live: Stream) -> Stream:
        stream, _, added = self.read(range(receiver, receiver + 1), live)
        return stream if added is None else stream + added[0]

    def _note_mlp_input(self, _module: nn.Module, args: tuple[Stream, ...]) -> None:
        self._inputs["mlp"] = args[0]

    def _before_heads(self, layer: int, norm: nn.Module, args: tuple[Stream, ...]) -> Stream:
        stream, chosen, added = self.read(self.graph.receivers_of(layer)[:-1], self._tap(layer, "stream", args[0]))
        self._inputs["heads"] = chosen, None if added is None else norm.forward(stream + added)
        return stream.contiguous()

    def _project(self, layer: int, projection: Projection, _module: nn.Module, _args: Any, output: Tensor) -> Tensor:
        (chosen, normed) = self._inputs["heads"]
        count = self.graph.heads
        parts = projection.split(output)
        if not chosen and self.taps is None:
            return output
        for at, role in enumerate(projection.roles):
            places = [place for place, receiver in enumerate(chosen) if receiver // count == role]
            group = count // parts[at].shape[2]
            if group > 1 and (places or self.taps is not None):
                parts[at] = parts[at].repeat_interleave(group, 2)
            if places:
                heads = torch.tensor([chosen[place] % count for place in places], device=output.device)
                own = normed[places[0] : places[-1] + 1]
                made = torch.einsum("hrtd,hsd->rths", own, projection.weights()[at][heads // group])
                if biases := projection.biases():
                    made = made + biases[at][heads // group]
                parts[at] = parts[at].index_copy(2, heads, made)
            parts[at] = self._tap(layer, role, parts[at])
        return projection.join(parts)

    def _before_mlp(self, layer: int, _module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        stream = self._one(self.graph.receivers_of(layer)[-1], self._tap(layer, "mlp stream", self._inputs["mlp"]))
        return self._tap(layer, "mlp", self.wirings[layer].mlp_norm.forward(stream)), *args[1:]

    def _mixed(self, wrote: Callable[[int, bool, Tensor], None], layer: int, _: nn.Module, args: Any) -> None:
        wrote(layer, False, args[0].unflatten(2, (self.graph.heads, -1)))

    def _before_logits(self, live: Stream) -> Stream:
        return self._tap(self.graph.layers, "stream", self._one(len(self.graph.receivers) - 1, live))


def _told(wrote: Callable[[int, bool, Tensor], None], layer: int, output: Stream) -> Stream:
    wrote(layer, True, output)
    return output
