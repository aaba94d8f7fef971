"""The one kind of error that a command reports without a traceback."""


class Refusal(ValueError):  # noqa: N818
    """Bad input. The message is for the user: the place, the cause and the fix."""
