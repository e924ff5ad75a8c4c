"""The error and the warning that users see, and the largest sizes that may be asked for."""

from numbers import Integral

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


class CarrylensError(Exception):
    """A mistake that the user can mend. The message gives the cause, then the fix."""


class Unsupported(CarrylensError):
    """This model or spelling cannot do one thing. A study leaves that out, with the reason, and goes on."""


class NoSuchPlace(CarrylensError):
    """No pair has the place that was asked for in both of its texts."""


class CarrylensWarning(UserWarning):
    """The work goes on, but its result may mislead."""


def check_size(name: str, size: object, least: int = 1) -> None:
    """None stands for the preset's."""
    if size is not None and not (isinstance(size, Integral) and least <= int(size) <= MOST[name]):
        raise CarrylensError(f"{name} is {size}. Give a whole number from {least} to {MOST[name]:,}.")
