"""A job as it is asked for, and as a worker holds it."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from onnxray.broker import Queue

# The kind of job that gives a version its status.
ANALYSIS = "analysis"
SCENARIO = "scenario"
# A job fails once its process, worker or runner has died this often, so that it cannot bring them down for ever.
MOST_CRASHES = 3


@dataclass(frozen=True)
class Job:
    kind: str  # The name of a kind in `onnxray_workers.kinds`.
    queue: Queue
    key: str  # Jobs of one kind with the same key do the same work, so only one of them is queued.
    version_id: int | None = None  # Deleting this version deletes the job.
    parameters: dict[str, Any] = field(default_factory=dict)
    runner: str | None = None  # The runner on another machine that alone may claim it. No worker hears of it.


@dataclass(frozen=True)
class Claim:
    """One attempt at a job."""

    job: Job
    job_id: int
    model_id: int | None
    attempt: int
    crashes: int
    queued_at: datetime
    claimed_at: datetime
    request_id: str | None
    subject: str | None  # MODEL@LABEL, for the log.

    @property
    def version_id(self) -> int:
        """For a kind whose jobs always have a version."""
        assert self.job.version_id is not None
        return self.job.version_id
