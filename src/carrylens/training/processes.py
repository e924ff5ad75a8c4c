"""This process's place among those that torchrun or `accelerate launch` started."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Processes:
    """`count` is over all machines, and `here` on this one."""

    rank: int
    count: int
    here: int

    @classmethod
    def launched(cls) -> "Processes":
        return cls(
            int(os.getenv("RANK", "0")), int(os.getenv("WORLD_SIZE", "1")), int(os.getenv("LOCAL_WORLD_SIZE", "1"))
        )
