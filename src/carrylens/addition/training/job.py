"""One training run from its start or its last checkpoint: its processes, what it will need, and its weights."""

import gc
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from math import ceil, inf
from pathlib import Path
from typing import Any

import torch

from carrylens.addition.arithmetic.prompts import Prompter
from carrylens.addition.training.checkpoints import Checkpoints
from carrylens.addition.training.mixture import ROW, mixed_problem, pack_problems
from carrylens.addition.training.settings import MUON, Recipe, is_sharded
from carrylens.addition.training.trainer import PASSAGE_TOKENS, choose_trained, muon_matrices, train
from carrylens.engine.anatomy import Anatomy
from carrylens.engine.devices import GIB, choose_device, free_bytes
from carrylens.engine.loading import find_source
from carrylens.engine.saved import model_class
from carrylens.engine.settings import Loading
from carrylens.errors import CarrylensError
from carrylens.methods.model import find_model
from carrylens.progress import meter
from carrylens.prompting import Prompting


@dataclass(frozen=True)
class Processes:
    """The processes that share one training.

    `count` is over all machines, and `here` on this one.
    """

    rank: int
    count: int
    here: int

    @classmethod
    def launched(cls) -> "Processes":
        return cls(
            int(os.getenv("RANK", "0")), int(os.getenv("WORLD_SIZE", "1")), int(os.getenv("LOCAL_WORLD_SIZE", "1"))
        )


@contextmanager
def disconnecting() -> Iterator[None]:
    """End the process group that the work inside has begun. After an error, the launcher ends the processes."""
    was_connected = _is_connected()
    yield
    if _is_connected() and not was_connected:
        # The finished Trainer holds the group in a cycle. Its threads would live on, and abort Python as it exits.
        gc.collect()
        torch.distributed.destroy_process_group()


def _is_connected() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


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
        self.prompter = Prompter(self.source.tokenizer, prompting, self.source.context)
        self.prompter.check([recipe.widest])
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
