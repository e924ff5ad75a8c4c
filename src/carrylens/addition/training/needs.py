"""What a training run will need, worked out before any weights load."""

import shutil
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import dataclass
from math import ceil, inf
from pathlib import Path
from typing import Any

import torch

from carrylens.addition.arithmetic.prompts import Prompter
from carrylens.addition.training.mixture import mixed_problem
from carrylens.addition.training.optimizer import choose_trained, muon_matrices
from carrylens.addition.training.packing import ROW, pack_problems
from carrylens.addition.training.processes import Processes
from carrylens.addition.training.rehearsal import PASSAGE_TOKENS
from carrylens.addition.training.settings import MUON, Recipe, is_sharded
from carrylens.engine.anatomy import Anatomy
from carrylens.engine.devices import GIB, free_bytes
from carrylens.engine.saved import model_class
from carrylens.errors import CarrylensError

_SAMPLE = 400
_FLOAT = 4
# Steps differ in length, so the allocator cannot use all that the step before has freed.
_FRAGMENTED = 1.25
_LIBRARIES = GIB // 2
# A step's problems can be this much longer than the average.
_LONG_STEP = 1.5


@dataclass(frozen=True)
class Needs:
    """The memory, the disk space and the passes that a training takes.

    `memory` is in bytes for each process, and `disk` for all checkpoints together. So that it fits, a process may add
    up its gradients over several `passes`, and a backward pass may work each layer out again if it `recomputes`.
    Neither changes what is learnt.
    """

    steps: int
    tokens: int
    memory: int
    disk: int
    passes: int = 1
    recomputes: bool = False

    @classmethod
    def of(cls, config: Any, prompter: Prompter, recipe: Recipe, processes: Processes, free: float = inf) -> "Needs":
        """Plan a step to run in the fewest passes that fit into so many `free` bytes, or else in the least memory."""
        sample = pack_problems(prompter, [mixed_problem(recipe, number) for number in range(_SAMPLE)])
        tokens, answers = (recipe.batch * sample[name].numel() / _SAMPLE for name in ("input_ids", "targets"))
        with torch.device("meta"):
            model = model_class(config).from_config(deepcopy(config))
        choose_trained(model, recipe)
        prose = recipe.passages * PASSAGE_TOKENS
        most = max(1, recipe.batch // processes.count)
        ways = [(passes, False) for passes in range(1, most + 1)]
        ways += [(most, True)] if model.supports_gradient_checkpointing else []
        state = _state(model, recipe, processes)
        for passes, recomputes in ways:
            shares = processes.count * passes
            # A single text can be twice as long as the average, and its pass cannot be shared out.
            in_a_pass = (max((_LONG_STEP * own + prose) / shares, 2 * own / recipe.batch) for own in (tokens, answers))
            memory = round(_FRAGMENTED * (state + _step(model, recipe, recomputes, *in_a_pass)) + _LIBRARIES)
            if memory <= free:
                break
        steps = recipe.steps or ceil((recipe.tokens or 0) / tokens)
        # The moments are on disk twice while a checkpoint replaces the one before.
        disk = _bytes(model.parameters()) * (min(recipe.checkpoints, steps) + 4)
        return cls(steps, round(steps * tokens), memory, disk, passes, recomputes)

    def check_memory(self, device: torch.device, processes: Processes) -> None:
        needed = self.memory
        if needed > (free := free_for_each(device, processes)):
            raise CarrylensError(
                f"Training needs about {needed / GIB:.1f} GiB of {device.type} memory, and {free / GIB:.1f} GiB is "
                "free. Use a smaller model or fewer --trained-layers, or spread the model over several GPUs with FSDP."
            )

    def check_disk(self, folder: Path) -> None:
        written = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
        if self.disk - written > (free := shutil.disk_usage(folder).free):
            raise CarrylensError(
                f"The checkpoints need about {self.disk / GIB:.1f} GiB in {folder}, and {free / GIB:.1f} GiB is free. "
                "Free some space, choose another --out, or ask for fewer --checkpoints."
            )

    def __str__(self) -> str:
        how = f" To fit, each step is made of {self.passes} passes." if self.passes > 1 else ""
        return (
            f"Training for {self.steps:,} steps, about {self.tokens:,} tokens. It needs about {self.memory / GIB:.1f} "
            f"GiB of memory and {self.disk / GIB:.1f} GiB of disk.{how}"
        )


def free_for_each(device: torch.device, processes: Processes) -> float:
    return free_bytes(device) / (processes.here if device.type == "cpu" else 1)


def _bytes(weights: Iterable[torch.Tensor]) -> int:
    return _FLOAT * sum(weight.numel() for weight in weights)


def _state(model: Any, recipe: Recipe, processes: Processes) -> float:
    """Return the weights, and for each trained one its gradient and Adam's two moments, or Muon's one."""
    trained = _bytes(weight for weight in model.parameters() if weight.requires_grad)
    state = _bytes(model.parameters()) + 3 * trained
    if recipe.optimizer == MUON:
        state -= _bytes(muon_matrices(model))
    # DDP keeps one more copy of the gradients, to send; FSDP splits everything between the processes.
    if is_sharded():
        return state / processes.count
    return state + trained if processes.count > 1 else state


def _step(model: Any, recipe: Recipe, recomputes: bool, tokens: float, scored: float) -> float:
    """Return what the backward pass needs: the trained layers' activations, the logits, and any copied weights."""
    shape = Anatomy.of(model)
    embedding = model.get_input_embeddings().weight
    # Attention keeps a mask, or every head's scores and weights where it is not fused.
    squares = 2 * shape.heads if recipe.bf16 or model.config._attn_implementation == "eager" else 1
    in_a_layer = 4 * shape.mlp_size + 10 * shape.hidden_size + squares * max(ROW, tokens / recipe.batch)
    layers = min(len(shape.layers), recipe.trained_layers or len(shape.layers))
    # An embedding's gradient is made once where it is read and once where it writes, before the two are added.
    copies = _bytes(model.parameters()) / 2 * recipe.bf16 + 2 * _bytes([embedding]) * embedding.requires_grad
    kept = in_a_layer + layers * shape.hidden_size if recomputes else layers * in_a_layer
    return _FLOAT * (tokens * kept + 3 * scored * shape.vocabulary) + copies
