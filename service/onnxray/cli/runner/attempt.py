"""Carries one job from its claim to its posted result, and keeps its lease meanwhile."""

import logging
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from onnxray import logs
from onnxray.cli.runner import task
from onnxray.cli.runner.cache import CacheError, DamagedDownloadError, FileCache
from onnxray.cli.runner.connection import Connection, JobLostError, until_answered
from onnxray.client.errors import RequestError
from onnxray.leases import renewing
from onnxray.report.runners import LARGEST_RESULT_BYTES, JobFile, JobOutcome, RunnerJob
from onnxray.running.options import TRIES

_MOST_DOWNLOADS = 3  # Of one file that keeps arriving damaged.
_ANALYSIS_SECONDS = 1800

_log = logging.getLogger(__name__)


class _CutShortError(Exception):
    """The attempt ended early for a reason that may not recur, so the job is handed back."""


class JobAttempt:
    def __init__(self, connection: Connection, cache: FileCache, job: RunnerJob, engine: task.Engine) -> None:
        self._connection = connection
        self._cache = cache
        self._job = job
        self._engine = engine
        self._lost = threading.Event()

    def run(self) -> None:
        """Does the job and posts its result. Raises RequestError if the runner may no longer work."""
        try:
            with renewing(self._renew, self._job.lease_seconds, join=False):
                self._post(self._outcome())
        except JobLostError:
            _log.warning("The job is no longer this runner's, so this attempt was dropped")
        except _CutShortError as error:
            _log.warning("The job was cut short: %s", error)
            self._hand_back(crashed=True)
        except KeyboardInterrupt:
            self._hand_back(crashed=False)
            raise

    def _outcome(self) -> JobOutcome:
        try:
            self._fetch_files()
            with tempfile.TemporaryDirectory(dir=self._cache.scratch) as folder:
                return self._perform(Path(folder))
        except DamagedDownloadError as error:
            return task.not_tried(str(error), "machine")
        except CacheError as error:
            return task.not_tried(str(error), "setup")
        except OSError as error:
            return task.not_tried(f"The runner could not read or write a file: {error.strerror}.", "machine")
        except RequestError as error:
            if error.code == "file_missing":
                return task.not_tried(error.message, "machine")
            # Its samples were replaced, and the next claim has the new ones.
            if error.code == "file_not_found":
                raise _CutShortError(error) from None
            raise

    def _fetch_files(self) -> None:
        job = self._job
        self._cache.make_room(job.files)
        for file in [*job.head.files, *([job.samples] if job.samples else [])]:
            self._fetch(file)
        try:
            for file in job.against.files if job.against else []:
                self._fetch(file)
        except RequestError as error:
            if error.code != "file_not_found":
                raise
            job.against = None  # It was deleted meanwhile. The head is still worth running.

    def _fetch(self, file: JobFile) -> None:
        if self._cache.has(file):
            return
        _log.info("Fetching a file", extra=logs.fields(path=file.path, bytes=file.bytes))
        for _ in range(_MOST_DOWNLOADS):
            with suppress(DamagedDownloadError):
                return until_answered(lambda: self._cache.add(file, self._chunks(file)))
        raise DamagedDownloadError(
            f"{file.path} arrived damaged {_MOST_DOWNLOADS} times. Check storage and the network."
        )

    def _chunks(self, file: JobFile) -> Iterator[bytes]:
        for chunk in self._connection.download(self._job, file):
            if self._lost.is_set():
                raise JobLostError
            yield chunk

    def _perform(self, folder: Path) -> JobOutcome:
        paths = {file.sha256: str(self._cache.path(file)) for file in self._job.files}
        given = task.Task(self._job, paths, self._engine)
        (folder / task.TASK_FILE).write_bytes(msgspec.json.encode(given))
        environment = {name: value for name, value in os.environ.items() if not name.startswith("ONNXRAY_")}
        seconds = TRIES * self._job.run_seconds + _ANALYSIS_SECONDS
        deadline = time.monotonic() + seconds
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", task.__name__, str(folder), str(os.getpid())],
            stdin=subprocess.DEVNULL,
            env=environment | {"OPENBLAS_NUM_THREADS": "1"},
            process_group=0,  # Ctrl-C is for the runner, which decides what it means for the job.
        )
        try:
            while child.poll() is None:
                if self._lost.is_set():
                    raise JobLostError
                if time.monotonic() > deadline:
                    return task.not_tried(f"The runner needed more than {seconds:g} seconds.", "setup")
                time.sleep(0.05)
        finally:
            child.kill()
            child.wait()
        if child.returncode:
            raise _CutShortError(f"its process ended with the code {child.returncode}")
        return msgspec.json.decode((folder / task.OUTCOME_FILE).read_bytes(), type=JobOutcome)

    def _post(self, outcome: JobOutcome) -> None:
        """Sends the result, and keeps trying through an outage, so that the work need not be done again."""
        for least_needed in ("reproducer", "changed_samples", "profile"):
            if len(msgspec.json.encode(outcome)) > LARGEST_RESULT_BYTES:
                setattr(outcome, least_needed, None)
        try:
            until_answered(lambda: self._connection.finish(self._job, outcome))
        except RequestError as error:
            if error.code not in ("invalid_body", "limit_exceeded", None):  # A proxy may refuse its size.
                raise
            outcome = task.not_tried(
                f"The service did not take the runner's result. {error.message}", "setup"
            )
            until_answered(lambda: self._connection.finish(self._job, outcome))
        reason = outcome.run.error.message if outcome.run.error else None
        _log.info("Posted the result", extra=logs.fields(outcome=outcome.run.outcome, reason=reason))

    def _hand_back(self, *, crashed: bool) -> None:
        with suppress(JobLostError, RequestError):  # Its lease then runs out, to the same end.
            self._connection.hand_back(self._job, crashed=crashed)

    def _renew(self) -> None:
        try:
            self._connection.renew(self._job)
        except JobLostError:
            self._lost.set()
        except RequestError as error:
            if not error.is_retryable:  # Only the service knows whether the lease has run out.
                self._lost.set()
