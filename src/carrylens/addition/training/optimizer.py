"""Which weights are trained, and Muon joined with AdamW as the one optimizer that the Trainer needs."""

from typing import Annotated, Any

import torch
from torch import Tensor, nn

from carrylens.addition.training.settings import Recipe
from carrylens.engine.anatomy import Anatomy

_MOMENTUM = 0.95
_ADAM_SIZE = 0.2


def choose_trained(model: Any, recipe: Recipe) -> None:
    """Never a vision tower: sums give it no gradient, and DDP would wait for one."""
    whole = [model.get_decoder(), model.get_output_embeddings()]
    model.requires_grad_(False)
    for module in Anatomy.of(model).layers[-recipe.trained_layers :] if recipe.trained_layers else whole:
        module.requires_grad_(True)


def muon_matrices(model: Any) -> list[nn.Parameter]:
    inside = (weight for layer in Anatomy.of(model).layers for weight in layer.parameters())
    return [weight for weight in inside if weight.requires_grad and weight.dim() == 2]


class MuonWithAdamW(torch.optim.Optimizer):
    """Muon's steps are scaled to the size of AdamW's, so that one learning rate serves both.

    torch's own Muon always works in bfloat16, which makes a whole step four times as slow on most laptops' processors.
    This one does only if the rest of the training does.
    """

    def __init__(self, model: Any, recipe: Recipe) -> None:
        matrices = dict.fromkeys(muon_matrices(model))
        rate = recipe.learning_rate
        rest = [weight for weight in model.parameters() if weight.requires_grad and weight not in matrices]
        self._adam = torch.optim.AdamW([{"params": rest}], rate, (0.9, recipe.adam_beta2), weight_decay=0.0)
        self._dtype = torch.bfloat16 if recipe.bf16 else torch.float32
        own = {"params": list(matrices), "lr": rate, "weight_decay": recipe.weight_decay}
        super().__init__([own, self._adam.param_groups[0]], {})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        # Loading a checkpoint replaces this optimizer's groups and state.
        own, *self._adam.param_groups = self.param_groups
        self._adam.state = self.state
        self._adam.step()
        for weight in (weight for weight in own["params"] if weight.grad is not None):
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
            ahead = weight.grad.lerp(momentum.lerp_(weight.grad, 1 - _MOMENTUM), _MOMENTUM)
            weight.mul_(1 - own["lr"] * own["weight_decay"])
            weight.sub_(_evened_out(ahead.to(self._dtype)), alpha=own["lr"] * _ADAM_SIZE * max(weight.shape) ** 0.5)


def _evened_out(matrix: Annotated[Tensor, "rows columns"]) -> Tensor:
    """Return the matrix with every singular value brought near 1, by five steps of Muon's Newton-Schulz polynomial."""
    if len(matrix) > matrix.shape[1]:
        return _evened_out(matrix.T).T
    matrix = matrix / matrix.norm().clamp_min(1e-7)
    for _ in range(5):
        square = matrix @ matrix.T
        factor = square.addmm(square, square, beta=-4.775, alpha=2.0315)
        matrix = matrix.addmm(factor, matrix, beta=3.4445)
    return matrix
