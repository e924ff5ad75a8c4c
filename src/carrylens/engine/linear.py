"""A quicker order of the same matrix product for small batches on a CPU.

Resumed passes and decoding steps have few tokens. For those, MKL computes `weight @ x.T` sooner than `x @ weight.T`:
a pass of SmolLM2-360M over 16 to 300 tokens took 15 to 30% less time on an AMD EPYC, and no less at 1,200.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Annotated

import torch
from torch import Tensor, nn

from carrylens.engine.anatomy import forward_replaced

_FEW_TOKENS = 768


@contextmanager
def quick_linears(model: nn.Module) -> Iterator[None]:
    """Only plain float32 layers on the CPU: a subclass or a wrapper may do more than multiply."""
    with ExitStack() as stack:
        for module in model.modules() if torch.backends.mkl.is_available() else ():
            if type(module) is not nn.Linear or "forward" in vars(module):
                continue
            if module.weight.device.type == "cpu" and module.weight.dtype == torch.float32:
                stack.enter_context(forward_replaced(module, partial(_linear, module)))
        yield


def _linear(module: nn.Linear, x: Annotated[Tensor, "... inputs"]) -> Annotated[Tensor, "... outputs"]:
    rows = x.reshape(-1, x.shape[-1])
    if len(rows) > _FEW_TOKENS:
        return nn.functional.linear(x, module.weight, module.bias)
    product = (module.weight @ rows.T).T.contiguous().view(*x.shape[:-1], -1)
    return product if module.bias is None else product + module.bias
