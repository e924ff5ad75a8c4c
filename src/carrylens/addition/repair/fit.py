"""Fitting the pointers' strengths with the model frozen, by natural-gradient steps, and dropping heads.

Heads that share values move the same directions of the residual stream, and the curvature says how far they
overlap. The estimate costs no pass, since every query has a gradient of its own.

Many heads start free. They are dropped a few at a time until the wanted number is left, and the last steps tune those.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

import torch
from torch import Tensor

from carrylens.addition.repair.lessons import UNSCORED, Batch, Batches, Lesson
from carrylens.addition.repair.plan import ROLES, SLOTS
from carrylens.addition.repair.pointers import Pointing, Strengths
from carrylens.errors import CarrylensError
from carrylens.progress import Advance
from carrylens.study.checkpoints import Checkpoints

# A role's strengths, or their gradients, with the slots of each free head side by side.
Flat = Annotated[Tensor, "roles heads*slots"]
Square = Annotated[Tensor, "roles heads*slots heads*slots"]

_MEMORY = 0.95
_MOMENTUM = 0.5
# As shares of the mean curvature: a role's own, and that of all roles, for a role that makes no mistakes.
_DAMPING = 0.05
_SHARED = 0.02
# How far a step at full pace may move the predictions, in nats.
_REACH = 0.025
_LEAST_DOUBT = 0.03
_BLOCK = len(SLOTS)


@dataclass
class Curvature:
    """Running means over the queries. Roles are fitted apart, since a query has only one."""

    matrix: Square
    gradient: Flat
    # What the means are divided by, while they have seen few steps.
    filled: Annotated[Tensor, ""]

    @classmethod
    def unknown(cls, roles: int, heads: int) -> "Curvature":
        size = heads * _BLOCK
        return cls(torch.zeros(roles, size, size), torch.zeros(roles, size), torch.zeros(()))

    def observe(
        self,
        roles: Annotated[Tensor, "queries"],
        losses: Annotated[Tensor, "queries"],
        gradients: Annotated[Tensor, "queries heads*slots"],
    ) -> None:
        """A nearly right token's gradient is as small as its doubt, and its curvature is too, not the square of it."""
        weighted = gradients / (1 - (-losses).exp() + _LEAST_DOUBT).sqrt()[:, None]
        for role, matrix in enumerate(self.matrix):
            own = weighted[roles == role]
            matrix.addmm_(own.T, own, beta=_MEMORY, alpha=(1 - _MEMORY) / len(roles))
            self.gradient[role].lerp_(gradients[roles == role].sum(0) / len(roles), 1 - _MOMENTUM)
        self.filled = self.filled.lerp(torch.ones(()), 1 - _MEMORY)

    def step(self, factor: Square, pace: float) -> Flat:
        """Return a step of at most `pace` of Newton's step, and shorter if that would change the model's predictions
        too much.
        """
        direction = torch.cholesky_solve(self.gradient[..., None], factor)[..., 0]
        return -direction * (2 * pace * _REACH / (direction * self.gradient).sum().abs()).sqrt().clamp_max(pace)

    def prune(self, factor: Square, strengths: Flat, count: int) -> tuple[Annotated[Tensor, "heads"], Flat]:
        """Return which `count` heads stay, and their strengths.

        One at a time, the head goes whose work the others can best take over, and they do: Optimal Brain Surgeon.
        """
        inverse = torch.cholesky_inverse(factor)
        heads = strengths.shape[1] // _BLOCK
        kept = torch.ones(heads, dtype=torch.bool)
        for _ in range(heads - count):
            blocks = inverse.reshape(-1, heads, _BLOCK, heads, _BLOCK).diagonal(dim1=1, dim2=3).movedim(-1, 1)
            blocks = blocks + torch.eye(_BLOCK) * ~kept[:, None, None]
            by_head = strengths.unflatten(1, (heads, _BLOCK))
            pulls = torch.linalg.solve(blocks, by_head[..., None])
            dropped = int((pulls[..., 0] * by_head).sum((0, 2)).masked_fill(~kept, torch.inf).argmin())
            overlap = inverse[..., dropped * _BLOCK : (dropped + 1) * _BLOCK].clone()
            strengths = strengths - (overlap @ pulls[:, dropped])[..., 0]
            inverse.baddbmm_(overlap, torch.linalg.solve(blocks[:, dropped], overlap.mT), alpha=-1)
            kept[dropped] = False
        slots = kept.repeat_interleave(_BLOCK)
        self.matrix = self.matrix[:, slots][..., slots]
        self.gradient = self.gradient[:, slots]
        return kept, strengths[:, slots]

    def factor(self) -> Square:
        """Return the Cholesky factor of the damped matrix."""
        damped = self.matrix / self.filled
        diagonal = damped.diagonal(dim1=1, dim2=2)
        usual = diagonal.mean(1, keepdim=True)
        diagonal += _DAMPING * (usual + _SHARED * usual.sum()) + 1e-12
        return torch.linalg.cholesky(damped)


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
