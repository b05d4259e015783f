"""A runner's requests to the service, and how it outlasts an outage."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import msgspec

from onnxray.client.errors import RequestError
from onnxray.client.service import HOLD_SECONDS, Client
from onnxray.client.transport import Body, with_retries
from onnxray.report.runners import JobFile, JobOffer, JobOutcome, RunnerDescription, RunnerJob
from onnxray.report.runs import Runtime

T = TypeVar("T")

_ANSWER_SECONDS = 60
_LONGEST_PAUSE_SECONDS = 5  # So that the runner is back soon after the service is.

_log = logging.getLogger(__name__)


class JobLostError(Exception):
    """The job has ended or has gone to another attempt, so nothing of this attempt counts."""


class Connection:
    """Each method sends one request, and may raise RequestError or JobLostError. Any thread may call it."""

    def __init__(self, url: str, name: str, token: str | None) -> None:
        self._url = url
        self._root = f"{url}/api/v1/runners/{name}"
        self._http = Client(url, token, scope="runner").http

    def register(self, description: RunnerDescription) -> None:
        self._call("PUT", "", description)

    def claim(self, runtime: Runtime) -> JobOffer:
        try:
            return msgspec.json.decode(
                self._call("POST", f"/jobs?wait={HOLD_SECONDS}", runtime), type=JobOffer
            )
        except msgspec.DecodeError as error:
            message = f"{self._url} does not answer like an onnxray service: {error}."
            raise RequestError(message, is_retryable=True) from None

    def renew(self, job: RunnerJob) -> None:
        self._call("PUT", f"/jobs/{job.id}/lease", seconds=max(job.lease_seconds / 3, 5))

    def hand_back(self, job: RunnerJob, *, crashed: bool = False) -> None:
        self._call("DELETE", f"/jobs/{job.id}/lease?crashed={str(crashed).lower()}", seconds=5)

    def finish(self, job: RunnerJob, outcome: JobOutcome) -> None:
        self._call("PUT", f"/jobs/{job.id}/result", outcome)

    def download(self, job: RunnerJob, file: JobFile) -> Iterator[bytes]:
        with _runner_errors():
            yield from self._http.download(f"{self._root}/jobs/{job.id}/files/{file.sha256}", _ANSWER_SECONDS)

    def _call(
        self, method: str, path: str, document: object = None, seconds: float = _ANSWER_SECONDS
    ) -> bytes:
        body = None if document is None else Body(msgspec.json.encode(document))
        with _runner_errors():
            return self._http.send(method, self._root + path, body, seconds).content


@contextmanager
def _runner_errors() -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        if error.code == "job_lost":
            raise JobLostError from None
        # Nobody is there to restart a runner, and even a bad certificate may be a network's sign-in page.
        error.is_retryable |= error.status is None or error.code == "truncated"
        raise


def until_answered(request: Callable[[], T]) -> T:
    """Repeats the request for as long as its error is retryable, and logs each cause once."""
    causes: set[str] = set()

    def report(error: RequestError) -> None:
        if error.message not in causes:
            _log.warning("%s The runner keeps trying.", error.message)
        causes.add(error.message)

    answer = with_retries(request, None, _LONGEST_PAUSE_SECONDS, report)
    if causes:
        _log.info("The service answers again")
    return answer
