"""Keeps a job's lease while a worker or a runner does the job."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def renewing(renew: Callable[[], None], lease_seconds: float, *, join: bool) -> Iterator[None]:
    """Calls `renew` from a thread until the block ends. With `join`, it awaits the thread's end."""
    done = threading.Event()

    def repeat() -> None:
        # Often enough that the gaps between a job's phases cannot add up to a whole lease.
        while not done.wait(lease_seconds / 6):
            renew()

    thread = threading.Thread(target=repeat, name="lease", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        if join:
            thread.join()
