"""The exception and the warning that users are meant to see."""


class CarrylensError(Exception):
    """A mistake that the user can mend. The message gives the cause, then the fix."""


class Unsupported(CarrylensError):
    """This model or spelling cannot do one thing. A study leaves that out, with the reason, and goes on."""


class NoSuchPlace(CarrylensError):
    """No pair has the place that was asked for in both of its texts."""


class CarrylensWarning(UserWarning):
    """The work goes on, but its result may mislead."""
