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
