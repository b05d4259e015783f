"""Take the time that a thread waited for a core out of a profile, which leaves each node's CPU time.

A runtime's profiler reads the wall clock, so a node is charged for whatever the machine did while it was
interrupted. Taking the best of several inferences is not enough, since a long node is interrupted in all of them.
So a second thread reads the working thread's CPU clock as it goes.
"""

import itertools
import threading
import time
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

_SECONDS_BETWEEN_READINGS = 0.001
_READ_TRIES = 5
_SHORTEST_WAIT_MICROSECONDS = 50  # Less than this is the jitter of reading two clocks.


class Reading(NamedTuple):
    """Microseconds since an inference began, by both clocks."""

    wall: float
    cpu: float


class Span(NamedTuple):
    """When a node ran, in microseconds of wall time since its inference began."""

    start: float
    end: float


@contextmanager
def clock_readings() -> Iterator[list[Reading]]:
    """Fills a list while the calling thread works. It stays empty where no thread can read another's clock."""
    readings: list[Reading] = []
    if not hasattr(time, "pthread_getcpuclockid"):
        yield readings
        return
    clock, has_ended = time.pthread_getcpuclockid(threading.get_ident()), threading.Event()
    seconds: list[tuple[float, float]] = []

    def read() -> tuple[float, float]:
        # If the reader is itself interrupted between the two clocks, the pair would show a wait that never was.
        for _ in range(_READ_TRIES):
            wall, cpu = time.perf_counter(), time.clock_gettime(clock)
            if 1e6 * (time.perf_counter() - wall) < _SHORTEST_WAIT_MICROSECONDS:
                break
        return wall, cpu

    def keep_reading() -> None:
        while not has_ended.wait(_SECONDS_BETWEEN_READINGS):
            seconds.append(read())

    reader = threading.Thread(target=keep_reading)
    reader.start()
    first = read()
    try:
        yield readings
    finally:
        last = read()
        has_ended.set()
        reader.join()
    for wall, cpu in [first, *(each for each in seconds if first < each < last), last]:
        readings.append(Reading(1e6 * (wall - first[0]), 1e6 * (cpu - first[1])))


def waits_within(spans: Sequence[Span], readings: Sequence[Reading]) -> list[float]:
    """Returns how long the thread waited in each of these spans, which are in order and do not overlap.

    A wait is one stretch, so it belongs to the span that fills most of the time between its two readings.
    """
    waits = [0.0] * len(spans)
    starts, ends = [span.start for span in spans], [span.end for span in spans]
    for before, after in itertools.pairwise(readings):
        waited = (after.wall - before.wall) - (after.cpu - before.cpu)
        if waited < _SHORTEST_WAIT_MICROSECONDS:
            continue
        overlaps = [
            (min(ends[index], after.wall) - max(starts[index], before.wall), index)
            for index in range(bisect_right(ends, before.wall), bisect_left(starts, after.wall))
        ]
        overlap, index = max(overlaps, default=(0.0, 0))
        if overlap > waited / 2:  # Otherwise it waited between two nodes.
            waits[index] += min(waited, overlap)
    return waits
