"""Fitting the pointers' strengths with Adam, the model frozen.

All heads of the pointed layers start free. The least missed are dropped a few at a time until the wanted number is
left, and the last steps tune those alone.
"""

from dataclasses import dataclass, replace
from typing import Annotated

import torch
from torch import Tensor

from carrylens.errors import CarrylensError
from carrylens.progress import Advance
from carrylens.repair.checkpoints import Checkpoints
from carrylens.repair.lessons import Lessons
from carrylens.repair.pointers import Pointing, Strengths
from carrylens.repair.tasks import Task

_RATE = 0.03
# As shares of the steps.
_PRUNING_STARTS, _PRUNING_ENDS = 0.25, 0.6
_STEPS_BETWEEN_SAVES = 10
# Recording a lesson costs about as much as this many steps on it.
_RECORDING_COST = 2.0

HeadMask = Annotated[Tensor, "layers heads"]


@dataclass(frozen=True)
class Fit:
    """Tune the roles that `task` uses, ending with so many `heads`; with None, those that `start` already points."""

    name: str
    start: Pointing
    task: Task
    steps: int
    heads: int | None

    def run(self, lessons: Lessons, checkpoints: Checkpoints, advance: Advance) -> Strengths:
        strengths, done = self.start.strengths.clone(), 0
        free = strengths.any(-1).any(0)
        if self.heads is not None:
            free[list(self.start.layers)] = True
        candidates = int(free.sum())
        optimizer = torch.optim.Adam([strengths], _RATE, betas=(0.9, 0.98))
        if saved := checkpoints.read(self.name):
            free, done = saved.pop("free"), int(saved["step"])
            strengths.copy_(saved.pop("strengths"))
            optimizer.state[strengths] = saved
        costs = [1 + _RECORDING_COST * (self.heads is not None and lessons.is_new(step)) for step in range(self.steps)]
        advance(sum(costs[:done]) / sum(costs))
        for step in range(done, self.steps):
            strengths.grad = self._gradient(strengths, lessons, step) * free[..., None]
            if not torch.nn.utils.clip_grad_norm_([strengths], 1.0).isfinite():
                raise CarrylensError("The fit's gradient is not finite. Calibrate with --dtype float32.")
            optimizer.param_groups[0]["lr"] = _RATE * min(1.0, 1.5 * (1 - step / self.steps))
            optimizer.step()
            state = optimizer.state[strengths]
            if self.heads is not None and self.heads < candidates:
                pruned = min(
                    1.0, max(0.0, ((step + 1) / self.steps - _PRUNING_STARTS) / (_PRUNING_ENDS - _PRUNING_STARTS))
                )
                count = round(candidates * (self.heads / candidates) ** pruned)
                free = _most_missed(strengths, state["exp_avg_sq"], free, count)
            strengths *= free[..., None]
            if (self.steps - 1 - step) % _STEPS_BETWEEN_SAVES == 0:
                checkpoints.write(self.name, {"free": free, "strengths": strengths, **state})
            advance(costs[step] / sum(costs))
        return strengths

    def _gradient(self, strengths: Strengths, lessons: Lessons, step: int) -> Strengths:
        lesson = lessons.for_step(step)
        exercise = self.task(lesson)
        with torch.enable_grad():
            pointing = replace(self.start, strengths=strengths.detach().requires_grad_())
            last = lesson.cache.length + len(exercise.aims[0]) - 1
            losses = exercise.losses(pointing.edits(lesson.layout, exercise.aims, last, lesson.layer))
            return torch.autograd.grad(losses.mean(), pointing.strengths)[0]


def _most_missed(strengths: Strengths, squared_gradient: Strengths, free: HeadMask, count: int) -> HeadMask:
    """Zeroing a strength costs about its square times the loss's curvature, for which the squared gradient stands."""
    missed = (strengths**2 * squared_gradient).sum((0, 3)).masked_fill(~free, -1)
    kept = missed.flatten().topk(count).indices
    return torch.zeros(free.numel(), dtype=torch.bool).index_fill(0, kept, True).view_as(free)
