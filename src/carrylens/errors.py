"""The error and the warning that users see, and the largest sizes that may be asked for."""

from collections.abc import Collection
from numbers import Integral

MOST = {
    "digit": 1_000,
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


class CarrylensWarning(UserWarning):
    """The work goes on, but its result may mislead."""


def check_size(name: str, size: object, least: int = 1) -> None:
    """None stands for the preset's."""
    if size is not None and not (isinstance(size, Integral) and least <= int(size) <= MOST[name]):
        raise CarrylensError(f"{name} is {size}. Give a whole number from {least} to {MOST[name]:,}.")


class NoEvidence(Exception):
    """The run holds nothing that bears on a question. The message says why.

    A unit that raises it is passed over, a finding or a figure is left out, and a claim has not enough data.
    """


class DoesNotApply(NoEvidence):
    """A premise of the claim fails in this model, or its test is at floor or ceiling. No larger sample would help."""


class NotMeasured(NoEvidence):
    """The run did not measure what the claim rests on. The message says which flag would."""


class NoSuchPlace(CarrylensError, NoEvidence):
    """No pair has the place that was asked for in both of its texts."""


def check_choice(value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise CarrylensError(f"{value!r} is not a choice here. Choose one of {', '.join(choices)}.")
