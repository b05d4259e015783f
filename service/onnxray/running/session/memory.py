"""Measures and limits the memory of a runtime's process."""

import contextlib
import ctypes
import resource
import sys
from pathlib import Path

_TRIMS_ABOVE_BYTES = 256 << 20  # Below that, keeping freed memory for the next load is worth more.
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # Only glibc has it.


def figure(field: str, pid: int | str = "self") -> int | None:
    """Returns a figure of the process in bytes, or None where there is no /proc."""
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{pid}/status").read_text().splitlines():
            if line.startswith(f"{field}:"):
                return int(line.split()[1]) * 1024
    return None


def release_freed() -> None:
    """A load frees as much as the model weighs, which would stay resident beside the next model."""
    if _malloc_trim and (figure("VmRSS") or 0) > _TRIMS_ABOVE_BYTES:
        _malloc_trim(0)


def set_limit(memory_bytes: int) -> None:
    """The limit is on top of what the interpreter and the runtime's library have taken."""
    _, ceiling = resource.getrlimit(resource.RLIMIT_DATA)
    limit = memory_bytes + (figure("VmData") or 0)
    if ceiling != resource.RLIM_INFINITY:
        limit = min(limit, ceiling)
    with contextlib.suppress(ValueError):  # macOS has no such limit.
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))


def held_bytes(pid: int, memory_bytes: int) -> int:
    """Returns how much a child has taken of the limit that it set itself."""
    if sys.platform != "linux" or (taken := figure("VmData", pid)) is None:
        return 0
    left = resource.prlimit(pid, resource.RLIMIT_DATA)[1] - taken
    return max(memory_bytes - left, 0)


def reserve(pid: int, reserved_bytes: int) -> None:
    """Keeps that much of a child's limit from it, in place of any earlier reserve."""
    if sys.platform == "linux":
        with contextlib.suppress(ProcessLookupError):  # The next call finds out why it has ended.
            limit = resource.prlimit(pid, resource.RLIMIT_DATA)[1]
            resource.prlimit(pid, resource.RLIMIT_DATA, (max(limit - reserved_bytes, 1), limit))
