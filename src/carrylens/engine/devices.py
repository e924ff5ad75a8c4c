"""Devices and number types: which to use, how much they round, and how much memory a batch may take."""

import gc
import warnings
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from sys import maxsize
from typing import Annotated, Any, Literal, TypeVar

import psutil
import torch
from torch import Tensor

from carrylens.engine.settings import Loading
from carrylens.errors import CarrylensError, CarrylensWarning

GIB = 2**30
# Weights fit if this multiple of them does, which leaves room for a batch.
_ROOM = 1.2
_CGROUP = Path("/sys/fs/cgroup")
_OWN_GROUPS = Path("/proc/self/cgroup")
# For cgroup v2 and v1: the files of the limit and of the use, and the start of a count that includes groups below.
_GROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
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
    """A container or a Slurm job sees its host's memory, and is killed at the limit of its group or of one above it."""
    free = maxsize
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers in _GROUP_FILES:
            own = Path(group.lstrip("/"))
            folders = (_CGROUP / controllers / each for each in (own, *own.parents))
            free = min(free, *(_free_in(folder, *_GROUP_FILES[controllers]) for folder in folders))
    return free


def _free_in(group: Path, limit: str, used: str, prefix: str) -> int:
    """Return what is left of a group's limit, if it has one. The files that it has read can be dropped."""
    try:
        kinds = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
        files = int(kinds[f"{prefix}active_file"]) + int(kinds[f"{prefix}inactive_file"])
        return int((group / limit).read_text()) - int((group / used).read_text()) + files
    except (OSError, ValueError, KeyError):
        return maxsize


def bytes_held(tensors: Iterable[Tensor]) -> int:
    """Return the memory that these tensors keep alive. A view keeps all of its storage."""
    storages = (each.untyped_storage() for each in tensors)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def require_finite_gradients(tensors: Iterable[Tensor]) -> None:
    """Refuse gradients that have overflowed, which would turn a search into noise without any error."""
    if not all(each.grad is None or each.grad.isfinite().all() for each in tensors):
        raise CarrylensError("A gradient is not finite, as happens in float16. Use --dtype bfloat16 or float32.")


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


Outcome = TypeVar("Outcome")
Purpose = Literal["record", "resume", "decode", "gradient"]
# The share of a budget that one pass may take. A search holds the recordings of bases and of sources beside it.
_SHARES: dict[Purpose, float] = {"record": 0.25, "resume": 0.4, "gradient": 0.4, "decode": 1.0}
# On a CPU, a pass over more tokens than these gains no speed, and its activations leave the cache.
_CPU_TOKENS: dict[Purpose, int] = {"record": 640, "resume": 640, "gradient": 128}
# Each row has logits of its own. A decoding step has a token or two for each, however long the rows are.
_CPU_ROWS = 256
# Only CUDA's allocator has an exception of its own.
_SIGNS = ("out of memory", "can't allocate memory", "not enough memory")


@dataclass
class Recordings:
    """The recent recordings that an engine keeps, within a limit on their size.

    Those of a run `are_shared` between its units. Any others last for one call.
    """

    are_shared: bool = False
    _kept: dict[Hashable, tuple[Any, int]] = field(default_factory=dict)

    def get(self, key: Hashable) -> Any:
        if key not in self._kept:
            return None
        self._kept[key] = self._kept.pop(key)
        return self._kept[key][0]

    def put(self, key: Hashable, recording: Any, tensors: Iterable[Tensor], room: int) -> None:
        """`room` is in bytes. What was used longest ago makes way."""
        size = bytes_held(tensors)
        self._kept.pop(key, None)
        if size > room:
            return
        self._kept[key] = recording, size
        while sum(size for _, size in self._kept.values()) > room:
            del self._kept[next(iter(self._kept))]

    def clear(self) -> None:
        self._kept.clear()


@dataclass
class Budget:
    """The memory that batches may take.

    `size` is in bytes, and `is_usual` unless the user chose it. The engine notes the rows of each pass in `last_rows`.
    """

    size: int
    on_cpu: bool = False
    is_usual: bool = False
    most_rows: int = maxsize
    last_rows: int = 1
    recordings: Recordings = field(default_factory=Recordings)

    @classmethod
    def of(cls, gib: float | None, devices: Collection[torch.device]) -> "Budget":
        """A batch passes through each of the model's devices, so the fullest decides."""
        on_cpu = all(device.type == "cpu" for device in devices)
        usual = min(min(map(free_bytes, devices)) // 2, GIB if on_cpu else maxsize)
        return cls(usual if gib is None else int(gib * GIB), on_cpu, gib is None)

    @property
    def room(self) -> int:
        """Return the bytes that recordings may take beside a batch."""
        return self.size // (2 if self.recordings.are_shared else 16)

    @property
    def _is_for_speed(self) -> bool:
        """A CPU's usual budget is far below what is free, since larger batches would only be slower."""
        return self.is_usual and self.on_cpu

    def can_hold(self, size: int) -> bool:
        """Say whether recordings of so many bytes may stay for a whole search."""
        return size <= (free_bytes(torch.device("cpu")) // 2 if self._is_for_speed else self.size // 2)

    def rows(self, row_size: int, tokens: int, purpose: Purpose) -> int:
        enough = min(_CPU_ROWS, _CPU_TOKENS.get(purpose, maxsize) // tokens)
        room = self.size if self._is_for_speed else int(self.size * _SHARES[purpose])
        return max(1, min(self.most_rows, room // row_size, enough if self.on_cpu else maxsize))

    def within(self, work: Callable[[], Outcome]) -> Outcome:
        """Do `work`, and do it again with half of the rows for as long as it runs out of memory."""
        try:
            while True:
                try:
                    return work()
                except (MemoryError, RuntimeError) as error:
                    if not is_out_of_memory(error):
                        raise
                    if self.most_rows == 1 or self.last_rows == 1:
                        raise CarrylensError(
                            "The memory does not hold even the smallest batch. Free some, or use --dtype bfloat16, "
                            "shorter problems or fewer shots."
                        ) from error
                # Outside the handler, whose traceback would keep the failed batch alive.
                self.recordings.clear()
                release_memory()
                self.most_rows = min(self.most_rows, self.last_rows) // 2
                self.size = self.size // 2
                warnings.warn("The memory ran out, so the batches are halved.", CarrylensWarning, stacklevel=2)
        finally:
            # The next piece of work may have shorter rows, of which more fit.
            self.most_rows = maxsize


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(sign in str(error) for sign in _SIGNS)
