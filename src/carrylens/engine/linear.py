"""The same float32 matrix products on a CPU, through oneDNN in place of PyTorch's default, MKL.

On an AMD EPYC with AVX-512, a pass of SmolLM2-360M over 25 to 1,200 tokens takes 15 to 27% less time this way.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Annotated

import torch
from torch import Tensor, nn

from carrylens.engine.anatomy import forward_replaced


@contextmanager
def quick_linears(model: nn.Module) -> Iterator[None]:
    """Only plain float32 layers on the CPU: a subclass or a wrapper may do more than multiply."""
    helps = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    with ExitStack() as stack:
        for module in model.modules() if helps else ():
            if type(module) is not nn.Linear or "forward" in vars(module):
                continue
            if module.weight.device.type == "cpu" and module.weight.dtype == torch.float32:
                stack.enter_context(forward_replaced(module, partial(_linear, module)))
        yield


def _linear(module: nn.Linear, x: Annotated[Tensor, "... inputs"]) -> Annotated[Tensor, "... outputs"]:
    if not x.numel() or torch.is_autocast_enabled("cpu"):
        return nn.functional.linear(x, module.weight, module.bias)
    # An input in oneDNN's layout is what sends the product, and its gradient, to oneDNN.
    return nn.functional.linear(x.contiguous().to_mkldnn(), module.weight, module.bias).to_dense()
