"""Fitting the pointers' strengths, with the model frozen.

Many heads start free. They are dropped a few at a time until the wanted number is left, and the last steps tune those.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

import torch
from torch import Tensor

from carrylens.addition.repair.batches import Batch, Batches
from carrylens.addition.repair.curvature import Curvature
from carrylens.addition.repair.lessons import UNSCORED, Lesson
from carrylens.addition.repair.plan import ROLES, SLOTS
from carrylens.addition.repair.pointers import Pointing, Strengths
from carrylens.errors import CarrylensError
from carrylens.progress import Advance
from carrylens.study.checkpoints import Checkpoints

# As shares of the steps.
_PRUNING_STARTS = 0.25
_PRUNING_ENDS = 0.7
_STEPS_BETWEEN_SAVES = 10
# Recording a batch costs about as much as this many steps on it.
_RECORDING_COST = 3.0

# A head's index is `layer * heads in a layer + head`.
HeadIndices = Annotated[Tensor, "heads"]


@dataclass(frozen=True)
class Fit:
    """Tunes these `roles` of the `free` heads, and ends with at most so many `heads`.

    `name` is for its checkpoints. Fits that differ only in `heads` share one, and the steps before any head is dropped.
    """

    name: str
    start: Pointing
    lesson: Callable[[Batch, int], Lesson]
    roles: Sequence[str]
    free: HeadIndices
    heads: int
    steps: int

    def run(self, batches: Batches, checkpoints: Checkpoints, advance: Advance) -> Strengths:
        strengths = self.start.strengths.clone()
        free = self.free
        done = 0
        curvature = Curvature.unknown(len(self.roles), len(free))
        own = f"{self.name} to {self.heads}"
        shared = f"{self.name} from {self.free.tolist()}"
        if saved := checkpoints.read(own) or checkpoints.read(shared):
            strengths = saved.pop("strengths")
            free = saved.pop("free")
            done = int(saved.pop("done"))
            curvature = Curvature(**saved)
        roles = torch.tensor([[ROLES.index(role)] for role in self.roles])
        by_head = strengths.flatten(1, 2)
        costs = [1 + _RECORDING_COST * batches.is_new(step) for step in range(self.steps)]
        advance(sum(costs[:done]) / sum(costs))
        for step in range(done, self.steps):
            pointing = replace(self.start, strengths=strengths, layers=layers_of(free, strengths))
            parts = [self._measure(self.lesson(part, step), pointing, free) for part in batches.parts_for(step)]
            curvature.observe(*map(torch.cat, zip(*parts, strict=True)))
            # The pace falls over the last two thirds, so that the end is a mean over many steps' problems.
            factor = curvature.factor()
            pace = min(1, 1.5 * (1 - step / self.steps)) ** 2
            tuned = by_head[roles, free].flatten(1) + curvature.step(factor, pace)
            by_head[roles, free] = 0
            if (count := self._heads_after(step)) < len(free):
                kept, tuned = curvature.prune(factor, tuned, count)
                free = free[kept]
            by_head[roles, free] = tuned.unflatten(1, (-1, len(SLOTS)))
            state = {"strengths": strengths, "free": free, "done": torch.tensor(step + 1)} | vars(curvature)
            if step + 1 == int(self.steps * _PRUNING_STARTS):
                checkpoints.write(shared, state)
            if (self.steps - 1 - step) % _STEPS_BETWEEN_SAVES == 0:
                checkpoints.write(own, state)
            advance(costs[step] / sum(costs))
        return strengths

    def _measure(self, lesson: Lesson, pointing: Pointing, free: HeadIndices) -> tuple[Tensor, Tensor, Tensor]:
        """Return each scored query's role among the fitted ones, its loss, and the gradient of its own strengths."""
        with torch.enable_grad():
            of_queries = pointing.of_queries(lesson.aims).requires_grad_()
            losses = lesson.losses(pointing, of_queries)
            gradients = torch.autograd.grad(losses.sum(), of_queries)[0].flatten(2, 3)[:, :, free].flatten(2)
        if not gradients.isfinite().all():
            raise CarrylensError("The fit's gradient is not finite. Use another --seed, and float32 if you do not.")
        roles = torch.tensor([[self.roles.index(aim.role) for aim in row] for row in lesson.aims])
        scored = lesson.wanted != UNSCORED
        return roles[scored], losses.detach()[scored], gradients[scored]

    def _heads_after(self, step: int) -> int:
        pruned = ((step + 1) / self.steps - _PRUNING_STARTS) / (_PRUNING_ENDS - _PRUNING_STARTS)
        return round(len(self.free) * (self.heads / len(self.free)) ** min(1, max(0, pruned)))


def pointed_heads(strengths: Strengths) -> HeadIndices:
    return strengths.any(-1).any(0).flatten().nonzero()[:, 0]


def layers_of(heads: HeadIndices, strengths: Strengths) -> list[int]:
    return (heads // strengths.shape[2]).unique().tolist()
