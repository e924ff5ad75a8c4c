"""How a model is loaded. No torch, so that `--help` stays quick."""

from dataclasses import dataclass
from typing import Literal

from carrylens.errors import MOST_GIB, CarrylensError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M"


@dataclass(frozen=True, kw_only=True)
class Loading:
    """Where and how the model runs.

    Parameters
    ----------
    device
        A torch device such as cpu, cuda:1 or mps. auto takes CUDA, then MPS, then the CPU, and spreads a
        model that is too large for one GPU over all of them.
    dtype
        auto is float32 where that fits, and bfloat16 otherwise.
    revision
        A branch, tag or commit of the hub repository.
    memory
        GiB for a batch's activations, beyond the weights. By default half of what is free, and at most 1 on the CPU.
    """

    device: str = "auto"
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    revision: str | None = None
    memory: float | None = None

    def __post_init__(self) -> None:
        if self.dtype not in ("auto", "float32", "bfloat16", "float16"):
            raise CarrylensError(f"Unknown dtype {self.dtype!r}. Use auto, float32, bfloat16 or float16.")
        if self.memory is not None and not 0 < self.memory <= MOST_GIB:
            raise CarrylensError(
                f"A memory budget of {self.memory} GiB cannot be used. Give a positive number, up to {MOST_GIB}."
            )
