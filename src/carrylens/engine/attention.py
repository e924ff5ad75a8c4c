"""The one attention function, registered with transformers, and the mask function that goes with it.

1. Score the queries against the cache's keys and the pass's own: scale, cap, mask, softmax in float32.
2. Rewrite rows of the pattern.
3. Mix the values.

Query heads share keys and values, so a patch to one head's copy is added as the change that it would make.

The model's forward pass gets no cache, so it hands over the keys and values of the new tokens only.
"""

from collections.abc import Callable, Collection, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Annotated, Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from carrylens.engine.cache import Cache, KeysAndValues
from carrylens.engine.edits import Edit, Patch, Rewrite, Site
from carrylens.errors import CarrylensError

IMPLEMENTATION = "carrylens"
_UNSUPPORTED = {"s_aux": "attention sinks", "position_bias": "a position bias", "alibi": "ALiBi"}


@dataclass
class Pass:
    """What one forward pass is to do, and what it leaves behind."""

    cache: Cache
    edits: Sequence[Edit]
    keep: Collection[tuple[Site, int]]
    extends_cache: bool
    kept: dict[tuple[Site, int], Tensor] = field(default_factory=dict)
    keys_and_values: dict[int, tuple[KeysAndValues, KeysAndValues]] = field(default_factory=dict)
    fired: set[int] = field(default_factory=set)

    def patches(self, site: Site, layer: int, tokens: int) -> list[tuple[Patch, int]]:
        """The patches of a site that this pass meets, each with its token's index, which is negative in the cache."""
        start = self.cache.length
        found = [
            (edit, edit.position - start)
            for edit in self.edits
            if isinstance(edit, Patch) and (edit.site, edit.layer) == (site, layer)
            if (0 if site == "value" else start) <= edit.position < start + tokens
        ]
        self.fired.update(id(patch) for patch, _ in found)
        return found

    def visit(
        self, site: Site, layer: int, activation: Annotated[Tensor, "rows tokens heads size"]
    ) -> Annotated[Tensor, "rows tokens heads size"]:
        """Patch an activation, out of place, and keep it if that is wanted."""
        for patch, index in self.patches(site, layer, activation.shape[1]):
            change = patch.weight.to(activation)[..., None] * (patch.source.to(activation) - activation[:, index])
            activation = activation.index_add(1, torch.tensor([index], device=activation.device), change[:, None])
        self.record(site, layer, activation)
        return activation

    def record(self, site: Site, layer: int, activation: Tensor) -> None:
        if (site, layer) in self.keep:
            self.kept[site, layer] = activation.detach()


ACTIVE: ContextVar[Pass] = ContextVar("carrylens_pass")


def attend(
    module: nn.Module,
    query: Annotated[Tensor, "rows heads tokens size"],
    key: KeysAndValues,
    value: KeysAndValues,
    attention_mask: Annotated[Tensor, "1 1 tokens keys"] | None,
    scaling: float | None = None,
    softcap: float | None = None,
    **kwargs: Any,
) -> tuple[Annotated[Tensor, "rows tokens heads size"], None]:
    for name, feature in _UNSUPPORTED.items():
        if kwargs.get(name) is not None:
            raise CarrylensError(f"This model's attention uses {feature}, which carrylens lacks. Use another model.")
    if attention_mask is None:
        raise CarrylensError("This model builds no attention mask that carrylens can read. Use another model.")
    current, layer = ACTIVE.get(), int(module.layer_idx)  # type: ignore[arg-type]
    rows, _, tokens, size = query.shape
    start = current.cache.length
    if current.extends_cache:
        current.keys_and_values[layer] = key.detach(), value.detach()
    current.record("key", layer, key.transpose(1, 2))
    current.record("value", layer, value.transpose(1, 2))
    query = current.visit("query", layer, query.transpose(1, 2)).transpose(1, 2)
    blocks = [*(segment.layers[layer] for segment in current.cache.segments), (key, value)]

    scores = torch.cat([_shared_product(query, keys.mT) for keys, _ in blocks], -1)
    for patch, index in current.patches("key", layer, tokens):
        change = query @ _change_for_each_head(patch, key[:, :, index])[..., None]
        scores = scores.index_add(3, torch.tensor([patch.position], device=scores.device), change)
    scores = scores * (size**-0.5 if scaling is None else scaling)
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    pattern = torch.softmax(scores + attention_mask.to(scores.device), -1, dtype=torch.float32)

    for edit in current.edits:
        if isinstance(edit, Rewrite) and edit.layer == layer and start <= edit.first <= edit.position < start + tokens:
            pattern = _rewritten(pattern, edit, start)
            current.fired.add(id(edit))
    current.record("pattern", layer, pattern)
    pattern = pattern.to(value.dtype)

    weights = pattern.split([values.shape[2] for _, values in blocks], -1)
    first, *rest = (_shared_product(part, values) for part, (_, values) in zip(weights, blocks, strict=True))
    output = sum(rest, first)
    for patch, index in current.patches("value", layer, tokens):
        old = value[:, :, index] if index >= 0 else current.cache.value_at(layer, patch.position, rows)
        output = output + pattern[..., patch.position, None] * _change_for_each_head(patch, old)[:, :, None]
    return current.visit("head", layer, output.transpose(1, 2)).contiguous(), None


def _change_for_each_head(
    patch: Patch, old: Annotated[Tensor, "rows kv_heads size"]
) -> Annotated[Tensor, "rows heads size"]:
    change = (patch.source.to(old) - old).repeat_interleave(patch.weight.shape[1] // old.shape[1], 1)
    return change * patch.weight.to(old)[..., None]


def _shared_product(
    left: Annotated[Tensor, "rows heads tokens inner"], right: Annotated[Tensor, "shared_rows kv_heads inner outer"]
) -> Annotated[Tensor, "rows heads tokens outer"]:
    """`left @ right`, where blocks of rows and groups of heads share one matrix of `right`, which is not copied."""
    rows, heads, tokens, inner = left.shape
    shared, kv_heads, _, outer = right.shape
    stacked = left.reshape(shared, rows // shared, kv_heads, -1, inner).transpose(1, 2).flatten(2, 3)
    product = (stacked @ right).unflatten(2, (rows // shared, -1))
    return product.transpose(1, 2).reshape(rows, heads, tokens, outer)


def _rewritten(
    pattern: Annotated[Tensor, "rows heads tokens keys"], edit: Rewrite, start: int
) -> Annotated[Tensor, "rows heads tokens keys"]:
    where = (..., slice(edit.first - start, edit.position + 1 - start), slice(edit.position + 1))
    part = pattern[where]
    if edit.scale is not None:
        part = part * edit.scale.to(part)
    if edit.add is not None:
        part = part + edit.add.to(part)
    if edit.renormalise:
        part = part / part.sum(-1, keepdim=True).clamp_min(torch.finfo(part.dtype).tiny)
    if part.shape == pattern.shape:
        return part
    pattern = pattern.clone()
    pattern[where] = part
    return pattern


def mask(
    *, mask_function: Callable[..., Tensor], q_length: int, dtype: torch.dtype, device: torch.device, **_: Any
) -> Annotated[Tensor, "1 1 tokens keys"]:
    """The model's own rule (causal, sliding or chunked), asked at the tokens' true positions."""
    start = ACTIVE.get().cache.length
    keys = torch.arange(start + q_length, device=device)
    zero = torch.zeros((), dtype=torch.long, device=device)
    visible = mask_function(zero, zero, keys[start:, None], keys[None, :])
    return torch.zeros(visible.shape, dtype=dtype, device=device).masked_fill(~visible, -torch.inf)[None, None]


AttentionInterface.register(IMPLEMENTATION, attend)
AttentionMaskInterface.register(IMPLEMENTATION, mask)
