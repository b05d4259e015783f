"""Why a command ends early, and its exit codes."""

from __future__ import annotations

from dataclasses import dataclass

PASSED, POLICY_FAILED, BAD_USAGE, ANALYSIS_FAILED, SERVICE_FAILED = range(5)


class CommandError(Exception):
    """Ends a command. It is never an OSError, which would be mistaken for a network error."""

    exit_code = SERVICE_FAILED


class BadUsage(CommandError):
    exit_code = BAD_USAGE


class NoModel(CommandError):
    """The file could not be analysed."""

    exit_code = ANALYSIS_FAILED


@dataclass(eq=False)
class RequestError(CommandError):
    """A request could not be sent, got no answer, or was refused."""

    message: str
    status: int | None = None  # None if no answer came.
    code: str | None = None  # None unless an onnxray service answered.
    is_retryable: bool = False
    retry_after: int = 0  # The seconds that the answer asked us to wait.

    def __post_init__(self) -> None:
        if self.code and self.status in (400, 422):
            self.exit_code = BAD_USAGE

    def __str__(self) -> str:
        return f"{self.message} ({self.code})" if self.code else self.message


def unreadable(path: object, error: OSError) -> BadUsage:
    return BadUsage(f"{error.filename or path} cannot be read: {error.strerror}.")
