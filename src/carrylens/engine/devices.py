"""Devices and number types: which to use, their memory, and how much they round."""

import gc
from collections.abc import Iterable, Sequence
from pathlib import Path
from sys import maxsize
from typing import Annotated, Any

import psutil
import torch
from torch import Tensor

from carrylens.engine.settings import Loading
from carrylens.errors import CarrylensError

GIB = 2**30
# Weights fit if this multiple of them does, which leaves room for a batch.
_ROOM = 1.2
_CGROUP = Path("/sys/fs/cgroup")
# As shares of the logits' standard deviation over the vocabulary.
_IN_FLOAT32 = 1e-3
_WHEN_ROUNDED = 0.1
_PROBE_SIZE = 128


def choose_device(wanted: str) -> torch.device:
    if wanted == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu")
    try:
        return torch.zeros(1, device=wanted).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise CarrylensError(f"The device {wanted!r} is not available here. Use auto or cpu.") from error


def placement(parameters: int, loading: Loading, packed_bytes: int = 0) -> tuple[torch.dtype, torch.device | str]:
    """Return the dtype and the `device_map`. What does not fit one GPU is spread over all of them, and then the CPU.

    Quantised weights take their `packed_bytes` in any dtype.
    """
    device = choose_device(loading.device)

    def fits(dtype: torch.dtype) -> bool:
        return _ROOM * (parameters * dtype.itemsize + packed_bytes) < free_bytes(device)

    # bfloat16's rounding rivals a 2% effect, so it is the last resort.
    usual = torch.float32 if fits(torch.float32) else torch.bfloat16
    dtype = usual if loading.dtype == "auto" else getattr(torch, loading.dtype)
    return dtype, "auto" if loading.device == "auto" and device.type == "cuda" and not fits(dtype) else device


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return min(psutil.virtual_memory().available, _free_in_the_container())
    # The driver counts the blocks that torch keeps for reuse as taken.
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def _free_in_the_container() -> int:
    """A container sees its host's memory, and is killed at its own limit. Files that it has read can be dropped."""
    try:
        limit, used = (int((_CGROUP / name).read_text()) for name in ("memory.max", "memory.current"))
        kinds = dict(map(str.split, (_CGROUP / "memory.stat").read_text().splitlines()))
    except (OSError, ValueError):
        return maxsize
    return limit - used + int(kinds["active_file"]) + int(kinds["inactive_file"])


def release_memory() -> None:
    """Free what a model or a batch held, which has cycles, and the memory that CUDA has cached."""
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()


def indices_for(rows: list[int], tensors: Iterable[Tensor]) -> dict[torch.device, Tensor]:
    """Upload the indices once for each device, since indexing by a list would upload it for every layer."""
    return {device: torch.tensor(rows, device=device) for device in {tensor.device for tensor in tensors}}


def stacked(parts: Sequence[Tensor], axis: int) -> Tensor:
    """Stack tensors on the CPU, with one download, from layers that may be on several devices."""
    return torch.stack([part.to(parts[0].device) for part in parts], axis).cpu()


def rounds(model: Any) -> bool:
    """Say whether the model rounds, so that its logits depend on the batch."""
    if getattr(model, "is_quantized", False) or any("quant" in type(each).__module__ for each in model.modules()):
        return True
    if any(weight.dtype != torch.float32 for weight in model.parameters()):
        return True
    return _multiplies_coarsely(model.device)


def tolerance(reference: Annotated[Tensor, "... vocabulary"], dtype: torch.dtype, is_rounded: bool) -> float:
    """Return a bound for the typical error of one logit.

    Logits may share a large constant, as GPT-2's do. It changes no probability, so it only counts for the last
    rounding, that of the logits themselves.
    """
    spread = float(reference.float().std(-1).mean())
    size = float(reference.float().square().mean().sqrt())
    share = _WHEN_ROUNDED if is_rounded else _IN_FLOAT32
    return share * spread + torch.finfo(dtype).eps * size / 2


def distance(logits: Annotated[Tensor, "... vocabulary"], reference: Annotated[Tensor, "... vocabulary"]) -> float:
    """Return the typical error of one logit, in the row that is worst."""
    return float((logits.float() - reference.float()).std(-1).max())


def _multiplies_coarsely(device: torch.device) -> bool:
    """TF32 and its kin can be switched on in several ways, which differ by version, so a product is tried instead."""
    if device.type == "meta":
        return False
    fine = torch.full((_PROBE_SIZE, _PROBE_SIZE), 1 + 2**-20, dtype=torch.float32, device=device)
    return not torch.equal(fine @ torch.eye(_PROBE_SIZE, dtype=torch.float32, device=device), fine)
