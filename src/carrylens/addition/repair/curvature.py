"""Natural-gradient steps, and dropping heads, from one running estimate of the loss's curvature.

Heads that share values move the same directions of the residual stream, and the curvature says how far they
overlap. The estimate costs no pass, since every query has a gradient of its own.
"""

from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor

from carrylens.addition.repair.plan import SLOTS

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
