"""Measures and limits the memory of a runtime's process."""

import contextlib
import ctypes
import resource
import sys
from collections.abc import Iterator
from pathlib import Path

_TRIMS_ABOVE_BYTES = 256 << 20  # Below that, keeping freed memory for the next load is worth more.
_LIBC = ctypes.CDLL(None)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MAPPED_IN_A_LOAD_BYTES = 1 << 20
_USUALLY_MAPPED_BYTES = 32 << 20  # To which glibc raises the threshold by itself, until one is set.


def figure(field: str, pid: int | str = "self") -> int | None:
    """Returns a figure of the process in bytes, or None where there is no /proc."""
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{pid}/status").read_text().splitlines():
            if line.startswith(f"{field}:"):
                return int(line.split()[1]) * 1024
    return None


@contextlib.contextmanager
def releasing_freed() -> Iterator[None]:
    """A load frees as much as the model weighs, which would stay resident beside another model.

    If one is loaded already, large blocks are mapped one by one, so that each goes back as soon as it is freed.
    """
    is_tight = _is_large()
    if is_tight:
        _LIBC.mallopt(_M_MMAP_THRESHOLD, _MAPPED_IN_A_LOAD_BYTES)
    try:
        yield
    finally:
        if is_tight:
            _LIBC.mallopt(_M_MMAP_THRESHOLD, _USUALLY_MAPPED_BYTES)
            _LIBC.mallopt(_M_TRIM_THRESHOLD, 2 * _USUALLY_MAPPED_BYTES)
        release_freed()


def release_freed() -> None:
    if _is_large():
        _LIBC.malloc_trim(0)


def _is_large() -> bool:
    """Only glibc can give memory back."""
    return hasattr(_LIBC, "malloc_trim") and (figure("VmRSS") or 0) > _TRIMS_ABOVE_BYTES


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
