"""Choosing a device, and knowing how much of its memory is free."""

import psutil
import torch

from carrylens.errors import CarrylensError

GIB = 2**30


def choose_device(wanted: str) -> torch.device:
    if wanted == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu")
    try:
        return torch.zeros(1, device=wanted).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise CarrylensError(f"The device {wanted!r} is not available here. Use auto or cpu.") from error


def free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available
