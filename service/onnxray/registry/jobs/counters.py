"""Figures about jobs, kept in SQL so that every process on every machine reports the same ones."""

from collections import defaultdict
from dataclasses import dataclass

import sqlalchemy as sa

from onnxray.broker import QUEUES, Queue
from onnxray.db.engine import now, upsert
from onnxray.db.tables import counters, jobs
from onnxray.registry.core import Registry
from onnxray.registry.jobs.records import ANALYSIS, Claim

# These count analyses alone.
OUTCOMES, FAILURES, WAITS, DURATIONS = "outcomes", "failures", "waits", "durations"
# These count jobs of every kind. The last two are labelled by queue.
RETRIES, ENDED, FAILED = "retries", "ended", "failed"

# A histogram's labels are SUM and these upper bounds in seconds. An observation counts in one of them only.
SUM = "sum"
BOUNDS = ("0.1", "0.25", "0.5", "1.0", "2.5", "5.0", "10.0", "30.0", "60.0", "300.0", "1800.0", "+Inf")

# These read 0 from the start, since an alert on a counter's increase misses the step from absent to 1.
_KNOWN_LABELS = {
    OUTCOMES: ("succeeded", "failed"),
    FAILURES: (
        "analysis_crashed",
        "file_missing",
        "internal_error",
        "invalid_path",
        "limit_exceeded",
        "not_onnx",
        "truncated",
    ),
    RETRIES: ("crashed", "handed_back"),
    ENDED: QUEUES,
    FAILED: QUEUES,
}


@dataclass(frozen=True)
class QueueFigures:
    queued: int = 0
    running: int = 0
    oldest_queued_seconds: float = 0


@dataclass(frozen=True)
class JobFigures:
    queues: dict[Queue, QueueFigures]
    counters: dict[str, dict[str, float]]  # By name, then label.


def add(connection: sa.Connection, name: str, label: str, amount: float = 1) -> None:
    insert = upsert(connection, counters).values(name=name, label=label, value=amount)
    increase = {"value": counters.c.value + insert.excluded.value}
    connection.execute(insert.on_conflict_do_update(index_elements=["name", "label"], set_=increase))


def count_job(connection: sa.Connection, claim: Claim, error_code: str | None) -> None:
    # Every job of a queue locks this row first, so two of them cannot deadlock over the other rows.
    add(connection, ENDED, claim.job.queue)
    if error_code:
        add(connection, FAILED, claim.job.queue)
    if claim.job.kind != ANALYSIS:
        return
    _observe(connection, WAITS, (claim.claimed_at - claim.queued_at).total_seconds())
    _observe(connection, DURATIONS, (now(connection) - claim.claimed_at).total_seconds())
    add(connection, OUTCOMES, "failed" if error_code else "succeeded")
    if error_code:
        add(connection, FAILURES, error_code)


def job_figures(registry: Registry) -> JobFigures:
    values: dict[str, dict[str, float]] = defaultdict(dict)
    for name, labels in _KNOWN_LABELS.items():
        values[name] = dict.fromkeys(labels, 0)
    with registry.database.read() as connection:
        for name, label, value in connection.execute(sa.select(counters)):
            values[name][label] = value
        return JobFigures(_queue_figures(connection), values)


def _observe(connection: sa.Connection, histogram: str, seconds: float) -> None:
    add(connection, histogram, SUM, seconds)
    add(connection, histogram, next(bound for bound in BOUNDS if seconds <= float(bound)))


def _queue_figures(connection: sa.Connection) -> dict[Queue, QueueFigures]:
    time = now(connection)
    is_queued = jobs.c.lease_until.is_(None)
    is_put_off = (jobs.c.attempt == 0) & (jobs.c.available_at > time)  # As a delivery before its next try.
    query = sa.select(
        jobs.c.queue,
        sa.func.count().filter(is_queued),
        sa.func.count(jobs.c.lease_until),
        sa.func.min(jobs.c.created_at).filter(is_queued & ~is_put_off),
    )
    query = query.where(jobs.c.runner.is_(None))  # A laptop that is closed is no backlog of the workers.
    figures = dict.fromkeys(QUEUES, QueueFigures())
    for queue, queued, running, oldest in connection.execute(query.group_by(jobs.c.queue)):
        figures[queue] = QueueFigures(queued, running, (time - oldest).total_seconds() if oldest else 0)
    return figures
