"""A patch made the plain way, for comparison: whole passes, the model's own eager attention, and ordinary hooks."""

import sys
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
from carrylens.engine.sites import SITES, Component

_NAME = "carrylens_plain"


@torch.no_grad()
def plainly_patched(engine: Engine, base: Tokens, source: Tokens, part: Component) -> Annotated[Tensor, "vocabulary"]:
    """The base's last logits, with the component taken from the source at every position."""
    model, width, seen = engine.model, engine.anatomy.width(*part[:2]), list[Any]()

    def swapped(activation: Tensor, given: Tensor, axis: int) -> Tensor:
        size, result = activation.shape[axis] // width, activation.clone()
        result.narrow(axis, part.head * size, size).copy_(given.narrow(axis, part.head * size, size))
        return result

    def visit(activation: Tensor) -> Tensor:
        seen.append(activation.clone())
        return swapped(activation, seen[0], -1)

    def attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any) -> Any:
        eager = sys.modules[type(module).__module__].eager_attention_forward
        inputs, site = {"query": query, "key": key, "value": value}, part.activation[0]
        output = eager(module, *inputs.values(), *rest, **options)[0]
        if module.layer_idx != part.layer:
            return output, None
        seen.append(inputs.get(site, output))
        given = eager(module, *(inputs | {site: seen[0]}).values(), *rest, **options)[0] if site in inputs else seen[0]
        return swapped(output, given, 2), None

    with ExitStack() as stack:
        if SITES[part.site].modules:
            module, end = engine.anatomy.module(*part[:2])
            stack.enter_context(attention_set_to(model, "eager"))
            stack.enter_context(
                module.register_forward_hook(partial(at_output, visit))
                if end == "output"
                else module.register_forward_pre_hook(partial(at_input, visit, None, False))
            )
        else:
            AttentionInterface.register(_NAME, attend)
            AttentionMaskInterface.register(_NAME, eager_mask)
            stack.enter_context(attention_set_to(model, _NAME))
        for text in (source, base):
            fed = torch.tensor([text], device=model.device)
            logits = model(input_ids=fed, attention_mask=torch.ones_like(fed), use_cache=False).logits[0, -1]
    return logits.float()
