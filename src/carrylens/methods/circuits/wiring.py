"""The modules through which a layer reads and writes the residual stream, and a pass in which receivers read otherwise.

Where a norm follows a block, as in Gemma 2, a head's output is its share of the block's, scaled as the norm scaled the
whole in the same pass. The shares then add up to what the layer wrote.

A head's query, key or value is made again from its own input, by its slice of the projection. Under grouped-query
attention the keys and values are first repeated for each query head. No weight is copied or changed.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any

import torch
from torch import Tensor, nn

from carrylens.engine.core import Engine
from carrylens.engine.hooks import at_output
from carrylens.errors import Unsupported
from carrylens.methods.circuits.graph import Graph

Stream = Annotated[Tensor, "rows tokens hidden"]
# Each fused projection, and whether its rows go head by head, and not all queries, then keys, then values.
_FUSED = {"c_attn": False, "qkv_proj": False, "query_key_value": True}


class Inseparable(Unsupported):
    @property
    def reason(self) -> str:
        return self.args[0]

    def __str__(self) -> str:
        return f"This model's edges cannot be separated, since {self.reason}. Use --level nodes."


@dataclass(frozen=True)
class Projection:
    """One of the linear maps that feed a layer's heads.

    It makes the `roles` of a layer's heads: 0 for queries, 1 for keys and 2 for values.
    """

    module: nn.Module
    roles: tuple[int, ...]
    size: int
    by_head: bool = False

    def split(self, output: Tensor) -> list[Annotated[Tensor, "... heads size"]]:
        if self.by_head:
            return list(output.unflatten(-1, (-1, len(self.roles), self.size)).unbind(-2))
        return list(output.unflatten(-1, (len(self.roles), -1, self.size)).unbind(-3))

    def join(self, parts: list[Annotated[Tensor, "... heads size"]]) -> Tensor:
        return torch.stack(parts, -2 if self.by_head else -3).flatten(-3)

    def weights(self) -> list[Annotated[Tensor, "heads size hidden"]]:
        return [part.movedim(0, -1) for part in self.split(matrix_of(self.module).T)]

    def biases(self) -> list[Annotated[Tensor, "heads size"]] | None:
        return self.split(bias) if isinstance(bias := self.module.bias, Tensor) else None


@dataclass(frozen=True)
class Wiring:
    """How one layer reads from the residual stream, and writes to it.

    `scale` multiplies what a block writes, as Granite does.
    """

    attention_norm: nn.Module
    projections: tuple[Projection, ...]
    output: nn.Module
    after_attention: nn.Module | None
    mlp_norm: nn.Module
    mlp: nn.Module
    after_mlp: nn.Module | None
    scale: float
    parallel: bool

    @classmethod
    def of(cls, engine: Engine, index: int) -> "Wiring":
        anatomy = engine.anatomy
        layer = engine.anatomy.layers[index]
        if anatomy.runs_whole_because or {"attention", "mlp"} & anatomy.faults.keys():
            raise Inseparable(anatomy.runs_whole_because or "its layers are not one attention block and one MLP")
        attention = anatomy.module("attention", index)[0]
        (mlp, end) = anatomy.module("mlp", index)
        first = _child(layer, "input_layernorm", "ln_1")
        output = _child(attention, "o_proj", "c_proj", "dense", "out_proj")
        if first is None or output is None or end != "output":
            raise Inseparable("its blocks do not each read one norm of the residual stream")
        size = matrix_of(output).shape[1] // anatomy.heads
        if all(hasattr(attention, name) for name in ("q_proj", "k_proj", "v_proj")):
            projections = [Projection(getattr(attention, f"{name}_proj"), (i,), size) for i, name in enumerate("qkv")]
        else:
            fused = [name for name in _FUSED if hasattr(attention, name) and anatomy.kv_heads == anatomy.heads]
            projections = [Projection(getattr(attention, name), (0, 1, 2), size, _FUSED[name]) for name in fused]
        if not projections:
            raise Inseparable("its query heads cannot each be given keys and values of their own")
        for projection in projections:
            matrix_of(projection.module)
        is_wrapped = hasattr(layer, "pre_feedforward_layernorm")
        second = _child(layer, "pre_feedforward_layernorm", "post_attention_layernorm", "ln_2") or first
        return cls(
            attention_norm=first,
            projections=tuple(projections),
            output=output,
            after_attention=_child(layer, "post_attention_layernorm") if is_wrapped else None,
            mlp_norm=second,
            mlp=mlp,
            after_mlp=_child(layer, "post_feedforward_layernorm"),
            scale=getattr(layer, "residual_multiplier", 1.0),
            parallel=second is first or getattr(layer, "use_parallel_residual", False),
        )

    def written_by_heads(
        self, mixed: Annotated[Tensor, "rows tokens heads size"], heads: list[int] | slice = slice(None)
    ) -> Annotated[Tensor, "chosen_heads rows tokens hidden"]:
        weight = matrix_of(self.output).T.unflatten(0, mixed.shape[2:])[heads]
        shares = torch.einsum("rths,hsd->hrtd", mixed[:, :, heads], weight)
        if (norm := self.after_attention) is not None:
            whole = self.output.forward(mixed.flatten(2)).float()
            epsilon: Any = getattr(norm, "eps", None) or norm.variance_epsilon
            # A large constant comes out of the norm as its gain.
            gain = norm.forward(torch.full_like(whole[0, 0], 1e4))
            shares = shares * (gain * (whole.square().mean(-1, keepdim=True) + epsilon).rsqrt()).to(shares)
        return shares if self.scale == 1 else shares * self.scale

    def written_by_attention(self, output: Stream) -> Stream:
        return self.scale * (output if self.after_attention is None else self.after_attention.forward(output))

    def written_by_mlp(self, output: Stream) -> Stream:
        return self.scale * (output if self.after_mlp is None else self.after_mlp.forward(output))


def matrix_of(module: Any) -> Annotated[Tensor, "outputs inputs"]:
    """GPT-2's Conv1D keeps its matrix the other way round."""
    if type(module).__name__ not in ("Linear", "Conv1D") or module.weight.is_meta:
        raise Inseparable("its projections are not plain matrices that are held in memory")
    return module.weight if isinstance(module, nn.Linear) else module.weight.T


def _child(module: nn.Module, *names: str) -> nn.Module | None:
    for name in names:
        with suppress(AttributeError):
            return module.get_submodule(name)
    return None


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
