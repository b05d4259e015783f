"""Pause Python's garbage collector during work on a large graph."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Turns the collector off for a block whose objects nearly all live to its end, so collecting would be wasted."""
    if not gc.isenabled():  # Whoever paused it, perhaps in another thread, also resumes it.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
