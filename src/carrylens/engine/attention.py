"""The one attention function, registered with transformers, and the mask function that goes with it.

1. Score the queries against the cache's keys and the pass's own: scale, cap, mask, softmax in float32. A sink is one
   more column of the softmax, with no value.
2. Rewrite rows of the pattern.
3. Mix the values.

Query heads share keys and values, so a patch to one head's copy is added as the change that it would make.

The model's forward pass gets no cache, so it hands over the keys and values of the new tokens only.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Annotated, Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from carrylens.batching import grouped
from carrylens.engine.cache import Cache, KeysAndValues
from carrylens.engine.edits import Edit, Patch, Rewrite, rows_of_copy, with_part, with_tensors
from carrylens.engine.features import Attached
from carrylens.errors import CarrylensError
from carrylens.sites import MIXED, PATTERN

IMPLEMENTATION = "carrylens"
_UNSUPPORTED = {"position_bias": "a position bias", "alibi": "ALiBi"}


@dataclass
class Pass:
    """What one forward pass is to do, and what it leaves behind."""

    cache: Cache
    edits: Sequence[Edit]
    keep: Collection[tuple[str, int]]
    extends_cache: bool
    tokens: int
    kept: dict[tuple[str, int], Tensor] = field(default_factory=dict)
    keys_and_values: dict[int, tuple[KeysAndValues, KeysAndValues]] = field(default_factory=dict)
    fired: set[int] = field(default_factory=set)
    # The dictionaries whose parts are kept or edited, by layer, and what each has read.
    dictionaries: Mapping[int, Attached] = field(default_factory=dict)
    _read: Tensor | None = None

    @property
    def places(self) -> set[tuple[str, int]]:
        """Return the sites that are kept or patched, each with its layer."""
        return {*self.keep, *((edit.site, edit.layer) for edit in self.edits if isinstance(edit, Patch))}

    def patches(self, site: str, layer: int, tokens: int) -> list[Patch]:
        """Return the patches of a site that a pass of so many tokens meets."""
        start = self.cache.length
        found = [
            edit
            for edit in self.edits
            if edit.layer == layer and isinstance(edit, Patch) and edit.site == site
            if edit.meets(start, start + tokens)
        ]
        self.fired.update(map(id, found))
        return found

    def visit(
        self, site: str, layer: int, activation: Annotated[Tensor, "rows tokens heads size"]
    ) -> Annotated[Tensor, "rows tokens heads size"]:
        """Patch an activation, out of place, and keep it if that is wanted."""
        for patch in self.patches(site, layer, activation.shape[1]):
            activation = patch.applied(activation, self.cache.length)
        self.record(site, layer, activation)
        if (attached := self.dictionaries.get(layer)) is None:
            return activation
        if site == attached.reads[0]:
            self._read = activation
        if site != attached.writes[0] or self._read is None:
            return activation
        has_error = ("error", layer) in self.places
        return attached.visited(self._read, activation, lambda own, parts: self.visit(own, layer, parts), has_error)

    def record(self, site: str, layer: int, activation: Tensor) -> None:
        if (site, layer) in self.keep:
            self.kept[site, layer] = activation.detach()


ACTIVE: ContextVar[Pass] = ContextVar("carrylens_pass")


def attend(
    module: nn.Module,
    query: Annotated[Tensor, "rows heads tokens size"],
    key: KeysAndValues,
    value: KeysAndValues,
    attention_mask: Annotated[Tensor, "rows_or_1 1 tokens keys"] | None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Annotated[Tensor, "heads"] | None = None,
    **kwargs: Any,
) -> tuple[Annotated[Tensor, "rows tokens heads size"], None]:
    for name, feature in _UNSUPPORTED.items():
        if kwargs.get(name) is not None:
            raise CarrylensError(f"This model's attention uses {feature}, which carrylens lacks. Use another model.")
    if attention_mask is None:
        raise CarrylensError("This model builds no attention mask that carrylens can read. Use another model.")
    current = ACTIVE.get()
    layer = int(module.layer_idx)  # type: ignore[arg-type]
    rows, heads, tokens, size = query.shape
    start = current.cache.length
    if current.extends_cache:
        current.keys_and_values[layer] = key.detach(), value.detach()
    current.record("key", layer, key.transpose(1, 2))
    current.record("value", layer, value.transpose(1, 2))
    query = current.visit("query", layer, query.transpose(1, 2)).transpose(1, 2)
    blocks = [*(segment.layers[layer] for segment in current.cache.segments), (key, value)]
    # Each block costs a copy of the queries and of the output, which is more than copying a short cache for each row.
    is_alike = key.shape[1] == value.shape[1] == blocks[0][0].shape[1]
    if len(blocks) > 1 and is_alike and start * key.shape[1] <= 2 * tokens * heads:
        blocks = [(_joined([keys for keys, _ in blocks]), _joined([values for _, values in blocks]))]

    parts = [_shared_product(query, keys.mT) for keys, _ in blocks]
    scores = parts[0] if len(parts) == 1 else torch.cat(parts, -1)
    for scope, patches in _by_scope(current.patches("key", layer, tokens)):
        first, change = _change_for_each_head(patches, [keys for keys, _ in blocks], rows, heads)
        added = _only(query @ change.mT, scope, start)
        scores = scores + nn.functional.pad(added, (first, start + tokens - first - change.shape[2]))
    scores = scores * (size**-0.5 if scaling is None else scaling)
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    scores = scores + attention_mask.to(scores.device)
    if s_aux is not None:
        scores = torch.cat([scores, s_aux.to(scores).view(1, -1, 1, 1).expand(rows, -1, tokens, 1)], -1)
    pattern, sink = torch.softmax(scores, -1, dtype=torch.float32).tensor_split([start + tokens], -1)

    for edit in current.edits:
        if isinstance(edit, Rewrite) and edit.layer == layer and (due := edit.within(start, start + tokens)):
            pattern = _rewritten(pattern, sink, due, start)
            current.fired.add(id(edit))
    current.record(PATTERN, layer, pattern)
    pattern = pattern.to(value.dtype)

    weights = pattern.split([values.shape[2] for _, values in blocks], -1)
    earliest, *rest = (_shared_product(part, values) for part, (_, values) in zip(weights, blocks, strict=True))
    output = sum(rest, earliest)
    for scope, patches in _by_scope(current.patches("value", layer, tokens)):
        first, change = _change_for_each_head(patches, [values for _, values in blocks], rows, heads)
        output = output + _only(pattern[..., first : first + change.shape[2]] @ change, scope, start)
    current.record(MIXED, layer, output.transpose(1, 2))
    return current.visit("head", layer, output.transpose(1, 2)).contiguous(), None


def _by_scope(patches: Sequence[Patch]) -> list[tuple[range, list[Patch]]]:
    return [(scope, [patches[i] for i in own]) for scope, own in grouped(patches, lambda patch: patch.scope).items()]


def _only(change: Annotated[Tensor, "rows heads tokens size"], scope: range, start: int) -> Tensor:
    """Zero for the queries outside `scope`."""
    stop = start + change.shape[2]
    if scope.start <= start and stop <= scope.stop:
        return change
    positions = torch.arange(start, stop, device=change.device)[:, None]
    return change * ((positions >= scope.start) & (positions < scope.stop))


def _joined(blocks: Sequence[KeysAndValues]) -> KeysAndValues:
    """Join the blocks into one with as many rows as the last block has."""
    rows = len(blocks[-1])
    return torch.cat(
        [each if len(each) == rows else each.repeat_interleave(rows // len(each), 0) for each in blocks], 2
    )


def _change_for_each_head(
    patches: Sequence[Patch], blocks: Sequence[KeysAndValues], rows: int, heads: int
) -> tuple[int, Annotated[Tensor, "rows heads patched_tokens size"]]:
    """Return the first patched token, and from there on what the patches add to each query head's copy."""
    first = min(patch.position for patch in patches)
    stop = max(patch.stop for patch in patches)
    parts = []
    start = 0
    for block in blocks:
        if (part := block[:, :, max(0, first - start) : max(0, stop - start)]).numel():
            parts.append(part.repeat_interleave(rows // len(part), 0))
        start += block.shape[2]
    new = old = torch.cat(parts, 2).repeat_interleave(heads // blocks[0].shape[1], 1).transpose(1, 2)
    for patch in patches:
        new = patch.applied(new, first)
    return first, (new - old).transpose(1, 2)


def _shared_product(
    left: Annotated[Tensor, "rows heads tokens inner"], right: Annotated[Tensor, "shared_rows kv_heads inner outer"]
) -> Annotated[Tensor, "rows heads tokens outer"]:
    """Return `left @ right`, where blocks of rows and groups of heads share one uncopied matrix of `right`."""
    rows, heads, tokens, inner = left.shape
    shared, kv_heads, _, outer = right.shape
    stacked = left.reshape(shared, rows // shared, kv_heads, -1, inner).transpose(1, 2).flatten(2, 3)
    product = (stacked @ right).unflatten(2, (rows // shared, -1))
    return product.transpose(1, 2).reshape(rows, heads, tokens, outer)


def _rewritten(
    pattern: Annotated[Tensor, "rows heads tokens keys"],
    sink: Annotated[Tensor, "rows heads tokens none_or_one"],
    edit: Rewrite,
    start: int,
) -> Annotated[Tensor, "rows heads tokens keys"]:
    where = (
        rows_of_copy(edit),
        slice(None),
        slice(edit.first - start, edit.position + 1 - start),
        slice(edit.position + 1),
    )
    part = before = pattern[where]
    # A text's row serves all copies of that text.
    edit = with_tensors(edit, lambda own: own.repeat_interleave(len(part) // len(own), 0) if len(own) > 1 else own)
    if edit.scale is not None:
        part = part * edit.scale.to(part)
    if edit.add is not None:
        part = part + edit.add.to(part)
    if edit.renormalise:
        total = part.sum(-1, keepdim=True) + sink[where[:3]].sum(-1, keepdim=True)
        # The other rows may hold an earlier edit, which is not to be renormalised.
        is_edited = (part != before).any(-1, keepdim=True)
        part = part / total.clamp_min(torch.finfo(part.dtype).tiny).where(is_edited, 1)
    return with_part(pattern, where, part)


def mask(
    *, mask_function: Callable[..., Tensor], q_length: int, dtype: torch.dtype, device: torch.device, **_: Any
) -> Annotated[Tensor, "rows_or_1 1 tokens keys"]:
    """Return the model's own rule (causal, sliding or chunked), asked at the tokens' true positions."""
    cache = ACTIVE.get().cache
    start = cache.length
    slots = torch.arange(start + q_length, device=device)[None, None]
    lags = 0 if cache.lags is None else cache.lags[..., None].to(device)
    positions = slots - lags * (slots >= start)
    zero = torch.zeros((), dtype=torch.long, device=device)
    is_in_its_text = (slots < start - lags) | (slots >= start)
    visible = mask_function(zero, zero, positions[..., start:].mT, positions) & is_in_its_text
    return torch.zeros(visible.shape, dtype=dtype, device=device).masked_fill(~visible, -torch.inf)[:, None]


AttentionInterface.register(IMPLEMENTATION, attend)
AttentionMaskInterface.register(IMPLEMENTATION, mask)
