"""The largest sizes that may be asked for. They turn a slip of a few zeros into a message before any work."""

from numbers import Integral

from carrylens.errors import CarrylensError

MOST = {
    "rank": 100_000,
    "count": 100_000,
    "pairs": 100_000,
    "problems": 100_000,
    "sums": 100_000,
    "batch": 100_000,
    "candidates": 100_000,
    "size": 10_000_000,
    "steps": 10_000_000,
    "checkpoints": 1_000,
    "trained_layers": 1_000,
    "layers": 1_000,
    "heads": 1_000,
    "width": 65_536,
}
MOST_GIB = 4096


def check_size(name: str, size: object, least: int = 1) -> None:
    """None stands for the preset's."""
    if size is not None and not (isinstance(size, Integral) and least <= int(size) <= MOST[name]):
        raise CarrylensError(f"{name} is {size}. Give a whole number from {least} to {MOST[name]:,}.")
