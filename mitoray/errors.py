"""The errors that users see. Each message is one line: the file, the cause and the remedy."""


class MitorayError(Exception):
    """An input cannot be used."""

    exit_status = 1

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(message.splitlines()))


class UsageError(MitorayError):
    """The command or its configuration is wrong."""

    exit_status = 2


class TooLargeError(MitorayError):
    """An input is past a stated limit."""


class ResolutionError(UsageError):
    """An image's resolution is unknown or cannot be right. `fault` lacks the remedy's options."""

    def __init__(self, message: str, fault: str = "") -> None:
        super().__init__(message)
        self.fault = fault


class NotFoundError(MitorayError):
    """What was asked for is not there."""


class ConflictError(MitorayError):
    """What was asked for does not fit the present state, which someone else may have changed."""
