"""What the calls raise, beside the errors of the packages that they use."""

from collections.abc import Iterator
from contextlib import contextmanager


class ArgumentError(ValueError):
    """An argument does not serve. `option` is the command's name for it, such as "--samples"."""

    def __init__(self, message: str, option: str | None = None) -> None:
        super().__init__(message)
        self.option = option


class UnreadableFileError(OSError):
    """A model's file exists, and cannot be read."""


class MachineFailedError(OSError):
    """The disk is full, or a download broke off. That says nothing about the model."""


class FailedError(AssertionError):
    """What `raise_for_status` raises. Its message is all that the command would print."""


@contextmanager
def argument_errors(*kinds: type[Exception], option: str | None = None) -> Iterator[None]:
    """Turns these errors into an ArgumentError with the same message."""
    try:
        yield
    except kinds as error:
        raise ArgumentError(str(error), option) from None
