"""Counts and times the requests of all of a web server's processes, in memory that they share.

prometheus_client would do this in mapped files, and writing to one of those on a full disk kills the process.
"""

import mmap
import threading
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from http import HTTPStatus
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

_STATUSES = tuple(map(int, HTTPStatus))
_BOUNDS = (0.01, 0.025, 0.1, 0.25, 1, 2.5, 10, 60, 600, float("inf"))
# An endpoint's row holds its count for each status, its count for each bound, and its total seconds.
_ROW = len(_STATUSES) + len(_BOUNDS) + 1


class RequestCounts(Collector):
    """Make it before forking. Each process writes to a table of its own, so none waits for another."""

    def __init__(self, endpoints: Iterable[str], processes: int) -> None:
        self._rows = {endpoint: index * _ROW for index, endpoint in enumerate(endpoints)}
        # Twice as many, since new processes start before the old ones end when the server is reloaded.
        self.tables = [
            memoryview(mmap.mmap(-1, 8 * _ROW * len(self._rows))).cast("d") for _ in range(2 * processes)
        ]
        self.own_table = 0
        self._lock = threading.Lock()

    def add(self, endpoint: str, status: int, seconds: float) -> None:
        table, row = self.tables[self.own_table], self._rows[endpoint]
        with self._lock:
            table[row + _STATUSES.index(status)] += 1
            table[row + len(_STATUSES) + bisect_left(_BOUNDS, seconds)] += 1
            table[row + _ROW - 1] += seconds

    def collect(self) -> Iterator[Metric]:
        answered = CounterMetricFamily(
            "onnxray_http_requests", "Requests answered.", labels=["endpoint", "status"]
        )
        times = HistogramMetricFamily(
            "onnxray_http_request_seconds", "Time until the answer began.", labels=["endpoint"]
        )
        for endpoint, row in self._rows.items():
            cells = zip(*(table[row : row + _ROW] for table in self.tables), strict=True)
            *counts, seconds = map(sum, cells)
            for status, count in zip(_STATUSES, counts, strict=False):
                if count:
                    answered.add_metric([endpoint, str(status)], count)
            if any(counts):
                totals = accumulate(counts[len(_STATUSES) :])
                buckets = list(zip(map(floatToGoString, _BOUNDS), totals, strict=True))
                times.add_metric([endpoint], buckets, seconds)
        yield answered
        yield times
