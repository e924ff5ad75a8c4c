"""Which weights are trained, and Muon joined with AdamW as the one optimizer that the Trainer needs."""

from typing import Any

import torch
from torch import nn

from carrylens.engine.anatomy import Anatomy
from carrylens.training.settings import Recipe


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
    """Muon's steps are scaled to the size of AdamW's, so that one learning rate serves both."""

    def __init__(self, model: Any, recipe: Recipe) -> None:
        matrices, rate = dict.fromkeys(muon_matrices(model)), recipe.learning_rate
        rest = [weight for weight in model.parameters() if weight.requires_grad and weight not in matrices]
        self._parts: list[Any] = [
            torch.optim.Muon(list(matrices), rate, recipe.weight_decay, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(rest, rate, (0.9, recipe.adam_beta2), weight_decay=0.0),
        ]
        super().__init__([part.param_groups[0] for part in self._parts], {})

    def step(self, closure: Any = None) -> Any:
        for part, group in zip(self._parts, self.param_groups, strict=True):
            # Loading a checkpoint replaces this optimizer's groups and state.
            part.param_groups, part.state = [group], self.state
            part.step()
