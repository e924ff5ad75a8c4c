"""The same float32 matrix products on a CPU, through oneDNN in place of PyTorch's default, MKL.

On an AMD EPYC with AVX-512, oneDNN does SmolLM2-360M's products 1.3 to 1.9 times as fast.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Annotated, Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from carrylens.engine.anatomy import forward_replaced

_NEGLIGIBLE = -1e4


@contextmanager
def quick_linears(model: nn.Module) -> Iterator[None]:
    """Speed up plain float32 layers on the CPU, and no others: a subclass or a wrapper may do more than multiply."""
    helps = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    with ExitStack() as stack:
        for module in model.modules() if helps else ():
            if type(module) is not nn.Linear or "forward" in vars(module):
                continue
            if module.weight.device.type == "cpu" and module.weight.dtype == torch.float32:
                stack.enter_context(forward_replaced(module, partial(_linear, module)))
        yield


@contextmanager
def forgetting_offloaded(model: nn.Module) -> Iterator[None]:
    """A backward pass would keep every offloaded weight that it has met, so those are fetched again instead."""
    with ExitStack() as stack:
        for module in model.modules():
            if any(weight.is_meta and weight.dim() > 1 for weight in module.parameters(recurse=False)):
                stack.enter_context(forward_replaced(module, partial(checkpoint, module.forward, use_reentrant=False)))
        yield


@contextmanager
def only_logits_of(model: Any, tokens: Sequence[int]) -> Iterator[None]:
    """All other tokens get a logit that counts for nothing. A small model's vocabulary costs as much as five layers."""
    head = model.get_output_embeddings()
    if type(head) is not nn.Linear or head.weight.is_meta:
        yield
        return
    chosen = torch.tensor(tokens, device=head.weight.device)
    weight = head.weight[chosen].detach()
    bias = None if head.bias is None else head.bias[chosen].detach()

    def forward(hidden: Annotated[Tensor, "rows tokens hidden"]) -> Annotated[Tensor, "rows tokens vocabulary"]:
        logits = nn.functional.linear(hidden.to(weight.device), weight, bias)
        return logits.new_full((*logits.shape[:-1], len(head.weight)), _NEGLIGIBLE).index_copy(-1, chosen, logits)

    with forward_replaced(head, forward):
        yield


def quickens_training() -> bool:
    """Weight gradients are slower through oneDNN, except on AMD's processors with AVX-512, where MKL is far behind."""
    return "AMD" in _processor().get("cpu_name", "") and _processor().get("avx512_f", False)


def _processor() -> dict[str, Any]:
    """Describe the processor, or return nothing with an older torch, which cannot name it."""
    return getattr(torch.cpu, "get_capabilities", dict)()


def _linear(module: nn.Linear, x: Annotated[Tensor, "... inputs"]) -> Annotated[Tensor, "... outputs"]:
    if not x.numel() or not hasattr(torch.ops.mkldnn, "_linear_pointwise") or torch.is_autocast_enabled("cpu"):
        return nn.functional.linear(x, module.weight, module.bias)
    if x.requires_grad and "Intel" in _processor().get("cpu_name", ""):
        # On its maker's processors, MKL takes a quarter less time for the gradient.
        return nn.functional.linear(x, module.weight, module.bias)
    if x.requires_grad:
        # An input in oneDNN's layout is what sends the product, and its gradient, to oneDNN.
        return nn.functional.linear(x.contiguous().to_mkldnn(), module.weight, module.bias).to_dense()
    # The operator that torch.compile emits. It has no gradient, and spares both changes of layout.
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), module.weight, module.bias, "none", [], "")
