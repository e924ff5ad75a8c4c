"""A patch made the plain way, for comparison: whole passes, the model's own eager attention, and ordinary hooks."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Annotated, Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from carrylens.engine.anatomy import attention_set_to
from carrylens.engine.core import Engine, Tokens
from carrylens.engine.hooks import at_input, at_output
from carrylens.sites import SITES, Component

_NAME = "carrylens_plain"


@torch.no_grad()
def plainly_patched(
    engine: Engine, base: Tokens, source: Tokens, parts: Sequence[Component]
) -> Annotated[Tensor, "2+parts vocabulary"]:
    """Return the last logits of the source, of the base, and of the base with each part taken from the source.

    They are the rows of one pass. The parts are of one site.
    """
    model = engine.model
    site = parts[0].site
    rows = 2 + len(parts)

    def swapped(activation: Tensor, given: Tensor, layer: int, axis: int) -> Tensor:
        result = activation.clone()
        for row, part in enumerate(parts, 2):
            if part.layer == layer:
                size = activation.shape[axis] // engine.anatomy.width(site, layer)
                where = (axis, part.head * size, size)
                result.narrow(*where)[row] = given.narrow(*where)[row]
        return result

    def from_the_source(activation: Tensor) -> Tensor:
        return activation[:1].expand_as(activation).contiguous()

    def visit(layer: int, activation: Tensor) -> Tensor:
        # Some families run their rows and tokens together as one axis.
        by_row = activation.reshape(rows, -1, activation.shape[-1])
        return swapped(by_row, from_the_source(by_row), layer, -1).reshape(activation.shape)

    def attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any) -> Any:
        eager = sys.modules[type(module).__module__].eager_attention_forward
        inputs = {"query": query, "key": key, "value": value}
        output = eager(module, *inputs.values(), *rest, **options)[0]
        if (taken := parts[0].activation[0]) in inputs:
            inputs[taken] = from_the_source(inputs[taken])
            given = eager(module, *inputs.values(), *rest, **options)[0]
        else:
            given = from_the_source(output)
        return swapped(output, given, int(module.layer_idx), 2), None  # type: ignore[arg-type]

    with ExitStack() as stack:
        if SITES[site].modules:
            stack.enter_context(attention_set_to(model, "eager"))
            for layer in {part.layer for part in parts}:
                module, end = engine.anatomy.module(site, layer)
                own = partial(visit, layer)
                if end == "output":
                    stack.enter_context(module.register_forward_hook(partial(at_output, own)))
                else:
                    stack.enter_context(module.register_forward_pre_hook(partial(at_input, own, None, False)))
        else:
            AttentionInterface.register(_NAME, attend)
            AttentionMaskInterface.register(_NAME, eager_mask)
            stack.enter_context(attention_set_to(model, _NAME))
        fed = torch.tensor([source, *[base] * (rows - 1)], device=model.device)
        return model(input_ids=fed, attention_mask=torch.ones_like(fed), use_cache=False).logits[:, -1].float()
