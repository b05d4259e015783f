"""The runtime's process: python -m onnxray.running.session.host SETUP, with a `channel.Setup` as JSON.

It holds sessions and answers calls. To start quickly, it imports only numpy and what its runtime needs.
"""

import contextlib
import gc
import json
import os
import resource
import signal
import socket
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from onnxray.lifetime import end_with_parent
from onnxray.running.runtimes import open_backend
from onnxray.running.runtimes.base import (
    Backend,
    DriverError,
    Feed,
    LoadOptions,
    NodeEvent,
    RuntimeFailure,
    Session,
    SessionFacts,
)
from onnxray.running.session import memory
from onnxray.running.session.channel import Channel, Setup
from onnxray.running.session.confinement import confine

_UNCONFINED_ON_REQUEST = "It was started with --unconfined."
_DRIVER_HINT = (
    "If its driver needs a socket or a file that confinement denies, --unconfined starts it with all your rights, "
    "which is safe only for models that you trust."
)


class _Host:
    """Each public method is a call that `client.RemoteSession` makes."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._sessions: dict[int, Session] = {}
        self._prepared: dict[int, Callable[[], object]] = {}
        self._idle_bytes = memory.figure("VmRSS")

    def load(self, key: int, path: str, options: list[Any]) -> float:
        with memory.releasing_freed():
            start = time.perf_counter()
            self._sessions[key] = self._backend.load(path, LoadOptions(*options))
            return time.perf_counter() - start

    def run(self, key: int, feed: Feed) -> tuple[Feed, float]:
        start = time.perf_counter()
        outputs = self._sessions[key].run(feed)
        return outputs, time.perf_counter() - start

    def end_profile(self, key: int) -> list[NodeEvent]:
        return self._sessions[key].end_profile()

    def facts(self, key: int) -> SessionFacts:
        return self._sessions[key].facts()

    def prepare(self, key: int, feed: Feed) -> None:
        self._prepared[key] = self._sessions[key].prepare(feed)

    def wall_times(self, key: int, seconds: float, fewest: int, most: int) -> list[float]:
        infer = self._prepared[key]
        end = time.perf_counter() + seconds
        times: list[float] = []
        while len(times) < fewest or (len(times) < most and time.perf_counter() < end):
            start = time.perf_counter()
            infer()
            times.append(time.perf_counter() - start)
        return times

    def cpu_time(self, key: int, count: int) -> float:
        infer = self._prepared[key]
        start = self._backend.clock()
        for _ in range(count):
            infer()
        return self._backend.clock() - start

    def peak_memory(self, key: int) -> int | None:
        peak = memory.figure("VmHWM")
        return None if peak is None or self._idle_bytes is None else max(peak - self._idle_bytes, 0)

    def close(self, key: int) -> None:
        self._prepared.pop(key, None)
        del self._sessions[key]
        memory.release_freed()


def main(setup: Setup) -> None:
    end_with_parent(setup.parent, signal.SIGKILL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # If the machine runs out, this goes first.
    gc.disable()  # A collection would land in a timed inference.
    channel = Channel(socket.socket(fileno=setup.descriptor))
    why_not_confined = (
        _UNCONFINED_ON_REQUEST
        if setup.unconfined
        else confine(
            Path(setup.models),
            Path(setup.scratch),
            has_device=bool(setup.provider),
            named=setup.provider_options.values(),
        )
    )
    try:
        backend = open_backend(setup.runtime, setup.provider, setup.provider_options)
    except RuntimeFailure as failure:
        hint = _DRIVER_HINT if isinstance(failure, DriverError) and not setup.unconfined else ""
        channel.send(["failed", [f"{failure.message} {hint}".strip(), failure.cause]])
        return
    memory.set_limit(setup.memory_bytes)
    host = _Host(backend)
    channel.send(
        [
            "done",
            [
                why_not_confined,
                backend.version,
                backend.provider,
                backend.provider_version,
                backend.is_emulated,
            ],
        ]
    )
    with contextlib.suppress(EOFError):
        while True:
            _answer(channel, host, backend)
    os._exit(0)


def _answer(channel: Channel, host: _Host, backend: Backend) -> None:
    method, *arguments = channel.receive()
    try:
        reply = ["done", getattr(host, method)(*arguments)]
    except Exception as error:
        failure = error if isinstance(error, RuntimeFailure) else backend.explain(error)
        reply = ["failed", [failure.message, failure.cause, failure.names, failure.op_type]]
    channel.send(reply)


if __name__ == "__main__":
    main(Setup(*json.loads(sys.argv[1])))
