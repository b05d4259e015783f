"""Carries one job of any kind from its claim to its stored result."""

import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from multiprocessing import Pipe
from typing import Any

from onnxray import logs
from onnxray.db.engine import OUTAGES
from onnxray.leases import renewing
from onnxray.registry import Registry
from onnxray.registry.errors import Refusal
from onnxray.registry.jobs import queue
from onnxray.registry.jobs.records import MOST_CRASHES, Claim
from onnxray.registry.records import Failure
from onnxray.storage import MissingFileError, StorageError
from onnxray.storage.base import disk_errors
from onnxray_workers.child import Cancelled, Child, Crash, internal_error
from onnxray_workers.kind import KINDS, Context

_SECONDS_BETWEEN_LOOKS = 0.15

_log = logging.getLogger(__name__)


def work_on(registry: Registry, claim: Claim, must_stop: Callable[[], bool]) -> None:
    """Does the job. If the database is down, it raises one of OUTAGES and leaves the job for the sweeper."""
    ids = {"job_id": claim.job_id, "attempt": claim.attempt, "request_id": claim.request_id}
    logs.context.set(ids | {"kind": claim.job.kind, "version": claim.subject})
    try:
        _Attempt(registry, claim, must_stop).run()
    finally:
        logs.context.set({})


class _Attempt:
    def __init__(self, registry: Registry, claim: Claim, must_stop: Callable[[], bool]) -> None:
        self._registry = registry
        self._claim = claim
        self._kind = KINDS[claim.job.kind]
        self._must_stop = must_stop
        self._lost = threading.Event()
        self._start = time.monotonic()
        self._next_look = math.inf  # For a gate that waits behind this job, once that has sent progress.

    def run(self) -> None:
        registry, claim = self._registry, self._claim
        if claim.crashes >= MOST_CRASHES:  # The last crash left no worker to say so.
            self._store(self._crashed_too_often("its worker stopped answering"))
            return
        try:
            with ExitStack() as stack:
                self._end(self._compute(stack))
        except StorageError as error:
            _log.warning("Storage is failing, so the job will wait: %s", error)
            queue.hand_back(registry, claim, delay=registry.settings.sweep_seconds)

    def _end(self, result: Any) -> None:
        if isinstance(result, Cancelled):
            _log.info("The job was cancelled")
            queue.hand_back(self._registry, self._claim)
        elif isinstance(result, Crash):
            self._after_crash(result.cause)
        else:
            self._store(result)

    def _compute(self, holding: ExitStack) -> Any:
        """Returns the kind's result, a Failure, a Crash or Cancelled. `holding` keeps the result's files."""
        with ExitStack() as stack:
            with disk_errors():
                folder = stack.enter_context(self._registry.storage.scratch.folder())
            progress, sender = (stack.enter_context(end) for end in Pipe(duplex=False))
            try:
                with self._renewing():
                    task = self._kind.prepare(Context(self._registry, self._claim, folder, sender.send_bytes))
            except (StorageError, *OUTAGES):
                raise
            except Exception as error:
                return self._failure_of(error)
            child = Child(self._kind, task, self._registry.settings)  # Forks, so no other thread may run.
            sender.close()
            with self._renewing():
                result = child.result(self._must_give_up, progress, self._store_progress)
                if isinstance(result, Failure | Crash | Cancelled):
                    return result
                return holding.enter_context(self._kind.put_files(self._registry, result))

    def _must_give_up(self) -> bool:
        if time.monotonic() > self._next_look:
            self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
            with suppress(*OUTAGES):
                if queue.give_way_at_once(self._registry, self._claim):
                    return True
        return self._lost.is_set() or self._must_stop()

    def _store_progress(self, sent: bytes) -> None:
        claim = self._claim
        self._next_look = min(self._next_look, time.monotonic())
        with suppress(*OUTAGES):  # Then a verdict waits for the result.
            queue.store_progress(
                self._registry, claim, lambda each: self._kind.store_progress(each, claim, sent)
            )

    def _failure_of(self, error: Exception) -> Failure:
        if isinstance(error, MissingFileError):
            message = (
                f"Storage no longer has this version's files. Upload them again, then {self._kind.remedy}."
            )
            return Failure("file_missing", message)
        if isinstance(error, Refusal):
            return Failure(error.code, error.detail)
        return internal_error(error)

    def _after_crash(self, cause: str) -> None:
        _log.warning("The job was cut short", extra=logs.fields(cause=cause))
        if self._claim.crashes + 1 < MOST_CRASHES:
            queue.retry_after_crash(self._registry, self._claim)
        else:
            self._store(self._crashed_too_often(cause))

    def _crashed_too_often(self, cause: str) -> Failure:
        kind = self._kind
        return Failure(
            f"{kind.name}_crashed",
            f"The {kind.name} was cut short {MOST_CRASHES} times; the last time, {cause}. "
            f"Check the workers' memory and logs, then {kind.remedy}.",
        )

    def _store(self, result: Any) -> None:
        """Outlasts a restart of the database, so that finished work need not be done again."""
        registry, claim = self._registry, self._claim
        code = result.code if isinstance(result, Failure) else None
        deadline = time.monotonic() + registry.settings.lease_seconds
        with self._renewing():
            while True:
                try:
                    stored = queue.finish(
                        registry,
                        claim,
                        lambda connection: self._kind.store(registry, connection, claim, result),
                        code,
                        lambda connection: self._kind.lock_model(connection, claim, result),
                    )
                    break
                except OUTAGES:
                    if time.monotonic() > deadline or self._must_stop():
                        raise
                    time.sleep(0.5)
        details = logs.fields(error=code, seconds=round(time.monotonic() - self._start, 3))
        _log.info("Stored the result" if stored else "Dropped a result that came too late", extra=details)

    def _renewing(self) -> AbstractContextManager[None]:
        return renewing(self._renew, self._registry.settings.lease_seconds, join=True)

    def _renew(self) -> None:
        with suppress(*OUTAGES):
            if not queue.renew(self._registry, self._claim):
                self._lost.set()
