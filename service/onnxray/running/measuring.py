"""Takes a run's latency, peak memory and profile."""

from collections.abc import Callable
from contextlib import suppress

from onnxray.report.runs import Latency, Profile, Run
from onnxray.running.runtimes.base import Feed, LoadOptions, RuntimeFailure
from onnxray.running.session.client import RemoteSession
from onnxray.running.session.staging import StagedModel
from onnxray.running.timing import (
    build_profile,
    least_idle_milliseconds,
    measure_latency,
    profile_in_cpu_time,
    thread_count,
)

_QUICK_SECONDS = 0.5


class Measurer:
    """Its methods raise RuntimeFailure. If it `comes_last`, the run's first session is not slowed by a profile."""

    def __init__(self, run: Run, model: StagedModel, *, comes_last: bool) -> None:
        self.profile: Profile | None = None
        self._run = run
        self._model = model
        self._comes_last = comes_last
        # A profile keeps an event for every trip of a loop, which would distort the peak memory.
        has_loops = any(graph.op_type != "If" for graph in model.report.structure.subgraphs)
        # OpenVINO's counters cannot be stopped, and would slow what is timed.
        self.profiles_first_session = not (comes_last or has_loops or model.process.runtime == "openvino")

    def end_first_profile(self, session: RemoteSession, feed: Feed) -> None:
        if self.profiles_first_session:
            if session.last_seconds < _QUICK_SECONDS:
                session.run(feed)
            self.profile = build_profile(session.end_profile(), self._model.names)

    def take_latency(self, session: RemoteSession, feed: Feed, is_wanted: Callable[[], bool]) -> None:
        """The session's latest inference was on this feed. It stops at a first figure unless more `is_wanted`."""
        run = self._run
        for run.latency_ms in measure_latency(self._model.process, session, feed):
            if not is_wanted():
                return
        if run.peak_memory_bytes is None and not self._comes_last:
            run.peak_memory_bytes = session.peak_memory()
        if run.latency_ms and run.latency_ms.machine_busy:
            self._allow_for_other_work(run.latency_ms, feed)

    def take_profile(self, feed: Feed) -> None:
        if self._comes_last and self._was_busy():
            self._time_again(feed)
        if self._was_busy() and self._model.process.is_reference:
            self.profile = None  # Its times are mostly those of the other work.
            self.profile = profile_in_cpu_time(self._model, feed)
        elif not self.profiles_first_session:
            with self._model.load(LoadOptions(thread_count(), profile=True)) as session:
                for _ in range(2):
                    session.run(feed)
                if session.last_seconds < _QUICK_SECONDS:
                    session.run(feed)
                self.profile = build_profile(session.end_profile(), self._model.names)

    def _was_busy(self) -> bool:
        return bool(self._run.latency_ms and self._run.latency_ms.machine_busy)

    def _time_again(self, feed: Feed) -> None:
        """The other work may have been the service, giving the verdict that did not wait for the latency."""
        with self._model.load(LoadOptions(thread_count())) as session:
            session.run(feed)
            for latency in measure_latency(self._model.process, session, feed):
                if latency.machine_busy:
                    return
            self._run.latency_ms = latency

    def _allow_for_other_work(self, latency: Latency, feed: Feed) -> None:
        # Without this figure a limit on latency only warns, so a failure here needs no finding.
        with suppress(RuntimeFailure), self._model.load(LoadOptions(threads=1)) as session:
            latency.idle_at_least = least_idle_milliseconds(session, feed, latency.threads or thread_count())
