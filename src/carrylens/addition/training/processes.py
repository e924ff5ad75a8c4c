"""This process's place among those that torchrun or `accelerate launch` started."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch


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
