"""Results of jobs that can be computed again, such as diffs. The oldest go when they pass a bound in bytes."""

import zlib
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import TypeVar

import msgspec
import sqlalchemy as sa

from onnxray.db.engine import now, upsert
from onnxray.db.tables import job_results
from onnxray.registry.core import Registry
from onnxray.registry.errors import Busy, Conflict
from onnxray.registry.jobs import queue
from onnxray.registry.jobs.records import Job
from onnxray.registry.records import Failure
from onnxray.registry.waiting import Waiter
from onnxray.report.base import Record

T = TypeVar("T")

# How long a request waits for a job: under the five minutes after which `onnxray push` gives up on an answer.
LONGEST_WAIT_SECONDS = 240

# A row outlives the bound for this long, so that those who wait for it find it. A failure lives no longer.
_FRESH = timedelta(seconds=30)
_PIECE_BYTES = 1 << 14
_BATCH = 200


class Result(Record):
    """Named values as compressed JSON, so that a reader decodes only the one that it wants, or none."""

    values: dict[str, bytes]
    base_id: int | None = None  # A second version that it describes. Deleting that deletes the result too.

    @classmethod
    def of(cls, values: Mapping[str, object], base_id: int | None = None) -> "Result":
        encoded = {name: zlib.compress(msgspec.json.encode(value), 1) for name, value in values.items()}
        return cls(encoded, base_id)

    def decode(self, name: str, shape: type[T]) -> T:
        return msgspec.json.decode(zlib.decompress(self.values[name]), type=shape)

    def stream(self, name: str) -> Iterator[bytes]:
        """Yields a value's JSON in pieces."""
        body, expander = self.values[name], zlib.decompressobj()
        for start in range(0, len(body), _PIECE_BYTES):
            yield expander.decompress(body[start : start + _PIECE_BYTES])


def find(registry: Registry, job: Job) -> Result | None:
    """Returns the job's stored result, if there is one. Raises Conflict if the job has just failed."""
    own = sa.select(job_results).where(job_results.c.kind == job.kind, job_results.c.key == job.key)
    with registry.database.read() as connection:
        row = connection.execute(own).first()
        if row is None:
            return None
        if row.failure is None:
            return msgspec.msgpack.decode(row.body, type=Result)
        if row.created_at > now(connection) - _FRESH:
            raise Conflict(row.failure["code"], row.failure["message"])
    return None


def ask(registry: Registry, job: Job, waiter: Waiter, seconds: float = LONGEST_WAIT_SECONDS) -> Result:
    """Returns the job's result, after queuing it and waiting if need be. Raises Busy if that takes too long."""
    if stored := find(registry, job):
        return stored
    if job.version_id is None:
        queue.check_room(registry, job.queue)
    else:
        queue.check_share(registry, job.queue, job.version_id)
    with registry.write() as connection:
        queue.enqueue(connection, job)
    queue.wait_for(registry, job, waiter, seconds)
    if stored := find(registry, job):
        return stored
    raise Busy(
        "result_pending", f"The {job.kind} is waiting for a worker of the {job.queue} queue. Ask again."
    )


def store(connection: sa.Connection, job: Job, result: Result | Failure) -> None:
    """Keeps the result, unless a version that it describes has been deleted."""
    failed = isinstance(result, Failure)
    base_id = None if isinstance(result, Failure) else result.base_id
    # In the order in which a delete locks them.
    for version_id in sorted(filter(None, (job.version_id, base_id))):
        if queue.hold_version(connection, version_id) is None:
            return
    body = None if failed else msgspec.msgpack.encode(result)
    values = {
        "version_id": job.version_id,
        "base_id": base_id,
        "failure": msgspec.to_builtins(result) if failed else None,
        "body": body,
        "size": len(body or b""),
        "created_at": now(connection),
    }
    insert = upsert(connection, job_results).values(kind=job.kind, key=job.key, **values)
    connection.execute(insert.on_conflict_do_update(index_elements=["kind", "key"], set_=values))


def drop_oldest(registry: Registry) -> bool:
    """Deletes one batch of the results that lie beyond the bound. Returns true if there may be more."""
    with registry.database.read() as connection:
        total = connection.scalar(sa.select(sa.func.sum(job_results.c.size))) or 0
        excess = total - registry.settings.max_results_bytes
        if excess <= 0:
            return False
        old = sa.select(*job_results.c["id", "size"]).where(
            job_results.c.created_at < now(connection) - _FRESH
        )
        oldest = connection.execute(old.order_by(job_results.c.id).limit(_BATCH)).all()
    ids = []
    for result_id, size in oldest:
        if excess > 0:
            ids.append(result_id)
            excess -= size
    with registry.database.write() as connection:
        connection.execute(sa.delete(job_results).where(job_results.c.id.in_(ids)))
    return len(ids) == _BATCH
