"""The one exception and the one warning that users are meant to see."""


class CarrylensError(Exception):
    """A mistake that the user can mend. The message gives the cause, then the fix."""


class CarrylensWarning(UserWarning):
    """The work goes on, but its result may mislead."""
