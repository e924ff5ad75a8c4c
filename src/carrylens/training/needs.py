"""What a training run will need, worked out before any weights load."""

import shutil
from copy import deepcopy
from dataclasses import dataclass
from math import ceil
from pathlib import Path
from typing import Any

import torch

from carrylens.arithmetic.prompts import Prompter
from carrylens.engine.anatomy import Anatomy
from carrylens.engine.devices import GIB, free_bytes
from carrylens.engine.saved import model_class
from carrylens.errors import CarrylensError
from carrylens.training.mixture import mixed_problem
from carrylens.training.packing import pack_problems
from carrylens.training.processes import Processes
from carrylens.training.settings import Recipe, is_sharded

_SAMPLE = 400
_FLOAT = 4
# The weights, their gradients, and Adam's two moments.
_COPIES = 4
_LIBRARIES = GIB // 2
# A step's problems can be this much longer than the average.
_LONG_STEP = 1.5


@dataclass(frozen=True)
class Needs:
    """`memory` is in bytes for each process, and `disk` for all checkpoints together."""

    steps: int
    tokens: int
    memory: int
    disk: int

    @classmethod
    def of(cls, config: Any, prompter: Prompter, recipe: Recipe, processes: Processes) -> "Needs":
        sample = pack_problems(prompter, [mixed_problem(recipe, number) for number in range(_SAMPLE)])
        tokens, answers = (recipe.batch * sample[name].numel() / _SAMPLE for name in ("input_ids", "targets"))
        with torch.device("meta"):
            model = model_class(config).from_config(deepcopy(config))
        weights, shape = _FLOAT * model.num_parameters(), Anatomy.of(model)
        row, read = (_LONG_STEP * count / processes.count for count in (tokens, answers))
        # Attention over the packed row keeps a mask, or every head's scores and weights where it cannot be fused.
        squares = 2 * shape.heads if model.config._attn_implementation == "eager" else 1
        kept_in_a_layer = 4 * shape.mlp_size + 10 * shape.hidden_size + squares * row
        activations = _FLOAT * (row * len(shape.layers) * kept_in_a_layer + 3 * read * shape.vocabulary)
        # DDP keeps one more copy of the gradients, to send; FSDP splits everything between the processes.
        copies = _COPIES / processes.count if is_sharded() else _COPIES + (processes.count > 1)
        steps = recipe.steps or ceil((recipe.tokens or 0) / tokens)
        # The moments are on disk twice while a checkpoint replaces the one before.
        disk = weights * (min(recipe.checkpoints, steps) + 4)
        return cls(steps, round(steps * tokens), round(copies * weights + activations + _LIBRARIES), disk)

    def check_memory(self, device: torch.device, processes: Processes) -> None:
        needed, free = self.memory * (processes.here if device.type == "cpu" else 1), free_bytes(device)
        if needed > free:
            raise CarrylensError(
                f"Training needs about {needed / GIB:.1f} GiB of {device.type} memory, and {free / GIB:.1f} GiB is "
                "free. Use a smaller model, --batch or --max-digits, or spread the model over several GPUs with FSDP."
            )

    def check_disk(self, folder: Path) -> None:
        written = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
        if self.disk - written > (free := shutil.disk_usage(folder).free):
            raise CarrylensError(
                f"The checkpoints need about {self.disk / GIB:.1f} GiB in {folder}, and {free / GIB:.1f} GiB is free. "
                "Free some space, choose another --out, or ask for fewer --checkpoints."
            )

    def __str__(self) -> str:
        return (
            f"Training for {self.steps:,} steps, about {self.tokens:,} tokens. It needs about {self.memory / GIB:.1f} "
            f"GiB of memory and {self.disk / GIB:.1f} GiB of disk."
        )
