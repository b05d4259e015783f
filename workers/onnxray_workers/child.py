"""One task in a process of its own, under limits on time and memory.

The child is a fork of the warm worker, so it pays for no import. It touches neither the database nor the
broker: it writes any progress to one pipe and its result to another, and exits.
"""

import contextlib
import logging
import os
import resource
import select
import signal
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Generic, NoReturn, TypeVar

import msgspec

from onnxray.lifetime import end_with_parent
from onnxray.registry.records import Failure
from onnxray.settings import Settings
from onnxray.text.units import format_bytes
from onnxray_workers.kind import JobLimits, Kind, Task

R = TypeVar("R")

# Exit codes, which say what the pipe holds.
_RESULT, _FAILURE, _OUT_OF_MEMORY, _BROKEN = 0, 70, 71, 72

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Crash:
    """The child died without a result. The cause may lie outside the job."""

    cause: str


class Cancelled:
    """The worker killed the child, because the worker must stop or has lost the job's lease."""


class Child(Generic[R]):
    def __init__(self, kind: Kind[R], task: Task[R], settings: Settings) -> None:
        self._kind = kind
        self._limits = kind.limits(settings)
        self._pipe, writing_end = os.pipe()
        parent = os.getpid()
        self._pid = os.fork()
        if not self._pid:
            os.close(self._pipe)
            _run(parent, writing_end, task, self._limits)
        os.close(writing_end)

    def result(
        self, give_up: Callable[[], bool], progress: Connection, on_progress: Callable[[bytes], None]
    ) -> R | Failure | Crash | Cancelled:
        """Waits for the child, or ends it once `give_up` returns true. Either way, it is gone afterwards."""
        output = None
        try:
            output = self._read(give_up, progress, on_progress)
        finally:
            if output is None:
                os.kill(self._pid, signal.SIGKILL)
            os.close(self._pipe)
            code = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
        return Cancelled() if output is None else self._interpret(code, output)

    def _read(
        self, give_up: Callable[[], bool], progress: Connection, on_progress: Callable[[bytes], None]
    ) -> bytearray | None:
        output, pipes = bytearray(), [self._pipe, progress.fileno()]
        while not give_up():
            ready = select.select(pipes, [], [], 0.2)[0]
            if self._pipe in ready:
                if not (chunk := os.read(self._pipe, 1 << 16)):
                    return output
                output += chunk
            elif ready:
                try:
                    latest = progress.recv_bytes()
                    while progress.poll():
                        latest = progress.recv_bytes()
                except (EOFError, OSError):  # The child has ended.
                    pipes.pop()
                else:
                    on_progress(latest)
        return None

    def _interpret(self, code: int, output: bytearray) -> R | Failure | Crash:
        if code == _RESULT:
            return msgspec.msgpack.decode(output, type=self._kind.result)
        if code == _FAILURE:
            return msgspec.msgpack.decode(output, type=Failure)
        if code == _OUT_OF_MEMORY:
            return self._limit_exceeded(
                f"{format_bytes(self._limits.memory_bytes)} of memory", "JOB_MEMORY_BYTES"
            )
        if code == -signal.SIGALRM:
            return self._limit_exceeded(f"{self._limits.seconds:g} seconds", "JOB_SECONDS")
        how = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit code {code}"
        return Crash(f"its process ended with {how}")

    def _limit_exceeded(self, limit: str, setting: str) -> Failure:
        return Failure(
            "limit_exceeded",
            f"The {self._kind.name} needed more than {limit}. Raise ONNXRAY_{setting}, then {self._kind.remedy}.",
        )


def internal_error(error: Exception) -> Failure:
    """Logs an error that nothing expected, and returns the job's failure."""
    _log.error("The job failed unexpectedly", exc_info=error)
    return Failure(
        "internal_error",
        f"onnxray has a fault that this model brings out ({type(error).__name__}). "
        "The worker's log has the details; please report them.",
    )


def _run(parent: int, pipe: int, task: Task[R], limits: JobLimits) -> NoReturn:
    code = _BROKEN
    try:
        end_with_parent(parent, signal.SIGKILL)
        _apply_limits(limits)
        result = _attempt(task)
        with open(pipe, "wb") as file:
            file.write(msgspec.msgpack.encode(result))
        code = _FAILURE if isinstance(result, Failure) else _RESULT
    except MemoryError:
        code = _OUT_OF_MEMORY
    finally:
        os._exit(code)  # The worker's own clean-up, such as closing its connections, must not run here.


def _apply_limits(limits: JobLimits) -> None:
    # The worker decides what a request to stop means for the job.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # The default action ends the process even inside C code.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, limits.seconds)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # A lower limit is in force already, or the system has none.
        # RLIMIT_AS would also count mapped files.
        resource.setrlimit(resource.RLIMIT_DATA, (limits.memory_bytes, limits.memory_bytes))


def _attempt(task: Task[R]) -> R | Failure:
    try:
        return task()
    except MemoryError:
        raise
    except OSError:  # The disk's fault, so worth another attempt.
        _log.exception("The files could not be read")
        raise
    except Exception as error:
        return internal_error(error)
