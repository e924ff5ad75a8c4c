"""The modules of a layer through which it reads the residual stream and writes to it.

Where a norm follows a block, as in Gemma 2, a head's output is its share of the block's, scaled as the norm scaled the
whole in the same pass. The shares then add up to what the layer wrote.
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from torch import Tensor, nn

from carrylens.engine.core import Engine
from carrylens.errors import Unsupported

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
