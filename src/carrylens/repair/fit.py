"""Fitting the pointers' strengths with Adam, the model frozen.

All heads of the pointed layers start free. The least missed are dropped a few at a time until the wanted number is
left, and the last steps tune those alone.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated

import torch
from torch import Tensor

from carrylens.errors import CarrylensError
from carrylens.progress import Advance
from carrylens.repair.batches import Batch, Batches
from carrylens.repair.checkpoints import Checkpoints
from carrylens.repair.pointers import Pointing, Strengths

_RATE = 0.03
# As shares of the steps.
_PRUNING_STARTS, _PRUNING_ENDS = 0.25, 0.6
_STEPS_BETWEEN_SAVES = 10
# Recording a batch costs about as much as this many steps on it.
_RECORDING_COST = 2.0

HeadMask = Annotated[Tensor, "layers heads"]


def fit(
    name: str,
    start: Pointing,
    loss: Callable[[Batch, Pointing], Annotated[Tensor, ""]],
    steps: int,
    heads: int | None,
    batches: Batches,
    checkpoints: Checkpoints,
    advance: Advance,
) -> Strengths:
    """Tune the roles that `loss` uses, ending with so many `heads`; with None, those that `start` already points."""
    strengths, done = start.strengths.clone(), 0
    free = strengths.any(-1).any(0)
    if heads is not None:
        free[list(start.layers)] = True
    candidates = int(free.sum())
    optimizer = torch.optim.Adam([strengths], _RATE, betas=(0.9, 0.98))
    if saved := checkpoints.read(name):
        free, done = saved.pop("free"), int(saved["step"])
        strengths.copy_(saved.pop("strengths"))
        optimizer.state[strengths] = saved
    costs = [1 + _RECORDING_COST * (heads is not None and batches.is_new(step)) for step in range(steps)]
    advance(sum(costs[:done]) / sum(costs))
    for step in range(done, steps):
        batch = batches.for_step(step)
        with torch.enable_grad():
            pointing = replace(start, strengths=strengths.detach().requires_grad_())
            parts = (loss(part, pointing) * share for part, share in batches.parts_of(batch))
            strengths.grad = torch.stack([torch.autograd.grad(part, pointing.strengths)[0] for part in parts]).sum(0)
        strengths.grad *= free[..., None]
        if not torch.nn.utils.clip_grad_norm_([strengths], 1.0).isfinite():
            raise CarrylensError("The fit's gradient is not finite. Use another --seed, and float32 if you do not.")
        optimizer.param_groups[0]["lr"] = _RATE * min(1.0, 1.5 * (1 - step / steps))
        optimizer.step()
        state = optimizer.state[strengths]
        if heads is not None and heads < candidates:
            pruned = min(1.0, max(0.0, ((step + 1) / steps - _PRUNING_STARTS) / (_PRUNING_ENDS - _PRUNING_STARTS)))
            count = round(candidates * (heads / candidates) ** pruned)
            free = _most_missed(strengths, state["exp_avg_sq"], free, count)
        strengths *= free[..., None]
        if (steps - 1 - step) % _STEPS_BETWEEN_SAVES == 0:
            checkpoints.write(name, {"free": free, "strengths": strengths, **state})
        advance(costs[step] / sum(costs))
    return strengths


def _most_missed(strengths: Strengths, squared_gradient: Strengths, free: HeadMask, count: int) -> HeadMask:
    """Zeroing a strength costs about its square times the loss's curvature, for which the squared gradient stands."""
    missed = (strengths**2 * squared_gradient).sum((0, 3)).masked_fill(~free, -1)
    kept = missed.flatten().topk(count).indices
    return torch.zeros(free.numel(), dtype=torch.bool).index_fill(0, kept, True).view_as(free)
