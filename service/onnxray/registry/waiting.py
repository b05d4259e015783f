"""Waiting for a worker, with no connection held meanwhile."""

import time
from collections.abc import Callable

# Takes a test and a number of seconds. Returns true once the test holds, or false if it gives up, maybe early.
Waiter = Callable[[Callable[[], bool], float], bool]


def wait_until(
    done: Callable[[], bool], seconds: float, pause: Callable[[float], object] = time.sleep
) -> bool:
    """The plain Waiter. `pause` sleeps, and may return true to end the wait."""
    start = time.monotonic()
    while not done():
        waited = time.monotonic() - start
        # Looking less often as time passes adds at most 4% to the wait.
        interval = min(max(waited / 25, 0.01), 1)
        if waited >= seconds or pause(min(interval, seconds - waited)):
            return False
    return True
