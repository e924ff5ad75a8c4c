"""One training run from its start or its last checkpoint: the checks, the weights, and the Trainer."""

import os
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from carrylens.addition.sums.engine import prompter_for
from carrylens.addition.training.checkpoints import Checkpoints
from carrylens.addition.training.needs import Needs, free_for_each
from carrylens.addition.training.processes import Processes, disconnecting
from carrylens.addition.training.settings import Recipe
from carrylens.addition.training.trainer import train
from carrylens.engine.devices import choose_device
from carrylens.engine.loading import find_source
from carrylens.engine.settings import Loading
from carrylens.errors import CarrylensError
from carrylens.methods.model import find_model
from carrylens.progress import meter
from carrylens.prompting import Prompting

# In bfloat16 about half of the weights would never move, so they are float32 whatever the arithmetic is.
_FOR_TRAINING = Loading(device="cpu", dtype="float32")


class Job:
    """Making one runs every check that needs no weights."""

    def __init__(
        self, model: Any, tokenizer: Any, prompting: Prompting, loading: Loading, recipe: Recipe, out: Path
    ) -> None:
        self.recipe = recipe
        self.out = out
        self.processes = Processes.launched()
        self.checkpoints = Checkpoints(out / "checkpoints")
        by_name = isinstance(model, str | os.PathLike)
        for_training = replace(_FOR_TRAINING, revision=loading.revision) if by_name else loading
        self.source, _ = find_model(model, tokenizer, prompting, for_training)
        self.prompter = prompter_for(self.source, prompting, [recipe.widest])
        self.device = choose_device(loading.device) if by_name else self.source.weights().device
        if self.device.index and self.processes.count == 1:
            raise CarrylensError(
                f"Training cannot choose {self.device}. Set CUDA_VISIBLE_DEVICES={self.device.index} and use cuda."
            )
        if recipe.batch < self.processes.count:
            raise CarrylensError(f"A batch of {recipe.batch} leaves some processes no problem. Give a larger --batch.")
        free = free_for_each(self.device, self.processes)
        self.needs = Needs.of(self.source.config, self.prompter, recipe, self.processes, free)

    @property
    def published(self) -> bool:
        return (self.out / "config.json").exists()

    @property
    def trained(self) -> bool:
        return self.published or self.needs.steps in self.checkpoints.steps

    def weights(self) -> Any:
        """Return a model of the job's own, so that a loaded one stays as it was."""
        model = self.source.weights()
        if getattr(model, "is_quantized", False):
            raise CarrylensError("Quantised weights cannot be trained. Give the model that they were made from.")
        model = deepcopy(model).to("cpu", torch.float32) if self.source.is_shared else model
        if not hasattr(model, "merge_and_unload"):
            return model
        # Its adapters become part of the weights, so that the tuned folder is a whole model.
        is_off = any(getattr(module, "disable_adapters", None) is True for module in model.modules())
        return model.unload() if is_off else model.merge_and_unload()

    def train(self, model: Any, quiet: bool) -> None:
        def read(folder: Path) -> Any:
            return find_source(folder, self.source.tokenizer, _FOR_TRAINING).weights()

        with disconnecting(), torch.inference_mode(False), torch.enable_grad(), meter("Training", quiet) as progress:
            progress.say(str(self.needs))
            train(model, self.prompter, self.recipe, self.needs, self.device, self.checkpoints, progress, read)
