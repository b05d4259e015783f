"""A job's life: queued, claimed under a lease, and deleted in the transaction that stores its result.

Every claim counts an attempt, and a worker's writes name the attempt that it holds. So a worker that was given
up for dead can wake at any time and change nothing.

Models take turns. Whenever one of a model's jobs starts or ends, its other jobs in that queue go to the back, so
a backlog of one model delays another model's job by one running job at most. A bundle's parts share one turn.
A run that a gate awaits goes before all that no gate does. One of those gives way to it if it is long, or at once
if its checks have ended.
"""

import logging
from collections.abc import Callable, Collection
from datetime import datetime, timedelta
from time import sleep
from typing import Any

import sqlalchemy as sa

from onnxray import logs
from onnxray.broker import Queue
from onnxray.db.engine import Lock, lock, now, upsert
from onnxray.db.tables import jobs, models, release_parts, releases, versions
from onnxray.registry.core import Registry, announce_after_commit
from onnxray.registry.errors import Busy, deleted
from onnxray.registry.jobs import counters
from onnxray.registry.jobs.records import Claim, Job
from onnxray.registry.waiting import Waiter

_QUEUED = jobs.c.lease_until.is_(None)
_FOR_WORKERS = jobs.c.runner.is_(None)
_AWAITED = jobs.c.awaited.is_(True)
_MOST_INTERRUPTIONS = 3  # So that a long run ends, however many gates come.
_TIME_FOR_AN_IDLE_WORKER = timedelta(seconds=0.2)
_LONGEST_LAST = sa.case({"runs": 1, "fixes": 2}, value=jobs.c.queue, else_=0)
_SHARES = 50  # A model may always queue this fraction of the limit, however full others have made the queue.
_CLAIM_TRIES, _CLAIM_PAUSE_SECONDS = 100, 0.01

_log = logging.getLogger(__name__)


def check_room(registry: Registry, queue: Queue, runner: str | None = None) -> None:
    """Raises Busy if the queue is full. Each runner has room of its own, so an absent one blocks no other."""
    own = jobs.c.queue == queue, jobs.c.runner == runner
    waiting_jobs = sa.select(sa.func.count(jobs.c.id)).where(_QUEUED, *own)
    with registry.database.read() as connection:
        waiting = connection.execute(waiting_jobs).scalar_one()
    if waiting >= registry.settings.max_queue:
        raise Busy("queue_full", f"{waiting:,} {queue} are waiting, which is the limit. Try again shortly.")


def check_share(registry: Registry, queue: Queue, version_id: int, *, for_reader: bool = False) -> None:
    """Like `check_room`, for work that a reader can ask for: no backlog of other models gets this one refused.

    A token that may only read gets half of the model's share, so the rest stays free for the model's builds.
    """
    share = max(registry.settings.max_queue // _SHARES, 2)
    its_model = sa.select(versions.c.model_id).where(versions.c.id == version_id).scalar_subquery()
    own = _QUEUED, jobs.c.queue == queue, jobs.c.model_id == its_model
    with registry.database.read() as connection:
        waiting = connection.execute(sa.select(sa.func.count(jobs.c.id)).where(*own)).scalar_one()
    if for_reader and waiting >= share // 2:
        message = f"{waiting:,} {queue} of this model are waiting, which is a read token's limit. Try again shortly."
        raise Busy("queue_full", message)
    if waiting >= share:
        check_room(registry, queue)


def enqueue(connection: sa.Connection, job: Job, delay: float = 0) -> None:
    """Adds the job, unless one of its kind and key is pending. Call it inside `Registry.write`."""
    model_id = None
    if job.version_id is not None:
        model_id = hold_version(connection, job.version_id)
        if model_id is None:
            raise deleted()
    time = now(connection)
    due = time + timedelta(seconds=delay)
    insert = upsert(connection, jobs).values(
        kind=job.kind,
        queue=job.queue,
        key=job.key,
        parameters=job.parameters,
        version_id=job.version_id,
        model_id=model_id,
        runner=job.runner,
        request_id=logs.context.get().get("request_id"),
        attempt=0,
        crashes=0,
        turn=due,
        available_at=due,
        created_at=time,
    )
    added = connection.scalar(insert.on_conflict_do_nothing().returning(jobs.c.id))
    # The sweeper announces a delayed job when it is due, and a runner asks for its own.
    if added is not None and not delay and job.runner is None:
        announce_after_commit(connection, job.queue)


def hold_version(connection: sa.Connection, version_id: int) -> int | None:
    """Keeps a version from being deleted during this transaction. Returns its model's id, or None if it is gone."""
    query = sa.select(versions.c.model_id).where(versions.c.id == version_id)
    model_id: int | None = connection.scalar(query.with_for_update(read=True, key_share=True))
    return model_id


def cancel(connection: sa.Connection, job: Job) -> None:
    """Removes the job. A worker that holds it stops when it next renews its lease."""
    connection.execute(sa.delete(jobs).where(_same_work(job)))


def take_away(connection: sa.Connection, job: Job) -> bool:
    """Removes the job so that the caller can store its result. Returns false if it has ended already."""
    _lock_for_result(connection, job)
    return bool(connection.execute(sa.delete(jobs).where(_same_work(job))).rowcount)


def wait_for(registry: Registry, job: Job, waiter: Waiter, seconds: float) -> bool:
    """Returns true once the job is no longer pending, or false if the wait ends first."""

    def has_ended() -> bool:
        with registry.database.read() as connection:
            return connection.scalar(sa.select(jobs.c.id).where(_same_work(job))) is None

    return waiter(has_ended, seconds)


def mark_awaited(registry: Registry, job: Job, *, awaited: bool = True) -> None:
    """Notes whether a gate waits for the job. It writes nothing if the job has ended, so a full disk is no obstacle."""
    unmarked = _same_work(job) & (~_AWAITED if awaited else _AWAITED)
    with registry.database.read() as connection:
        if connection.scalar(sa.select(jobs.c.id).where(unmarked)) is None:
            return
    with registry.database.write() as connection:
        _update(connection, unmarked, awaited=awaited)


def claim_next(registry: Registry, queues: Collection[Queue]) -> Claim | None:
    """Claims, for a worker, the job whose turn it is. Runs and then fixes come last, since they take longest."""
    which = jobs.c.queue.in_(queues) & _FOR_WORKERS
    # A worker that passes a model's turn locks all its jobs for a moment, and a claim skips locked jobs.
    # Giving up then would use up the message, and leave its job to wait for the sweeper.
    for _ in range(_CLAIM_TRIES):
        claim = _claim_first(registry, which)
        if claim is not None or not _is_any_due(registry, which):
            return claim
        sleep(_CLAIM_PAUSE_SECONDS)
    return None


def claim_for_runner(registry: Registry, runner: str) -> Claim | None:
    # An idle runner asks all day, and a read is cheaper than a write.
    return _claim_first(registry, jobs.c.runner == runner) if has_due_job(registry, runner) else None


def has_due_job(registry: Registry, runner: str) -> bool:
    return _is_any_due(registry, jobs.c.runner == runner)


def held_by_runner(registry: Registry, runner: str, job_id: int, attempt: int) -> Claim | None:
    """Returns the claim, if that attempt is the runner's and still holds the job."""
    held = jobs.c.id == job_id, jobs.c.attempt == attempt, jobs.c.runner == runner, ~_QUEUED
    with registry.database.read() as connection:
        row = connection.execute(sa.select(jobs).where(*held)).first()
        return None if row is None else _claim_of(connection, row, now(connection))


def renew(registry: Registry, claim: Claim) -> bool:
    """Extends the lease. Returns false if the job is no longer this worker's."""
    long = _lease(registry) / 3
    with registry.write() as connection:
        time = now(connection)
        is_in_the_way = time - claim.claimed_at >= long and _is_in_the_way(connection, claim, long / 2)
        if is_in_the_way and _give_way(connection, claim):
            return False
        return _update(connection, _held(claim), lease_until=time + _lease(registry))


def give_way_at_once(registry: Registry, claim: Claim) -> bool:
    """Queues the job again, and returns true, if it keeps a gate waiting and no gate awaits the rest of it."""
    with registry.database.read() as connection:
        if not _is_in_the_way(connection, claim, _TIME_FOR_AN_IDLE_WORKER):
            return False
    with registry.write() as connection:
        return _give_way(connection, claim)


def hand_back(registry: Registry, claim: Claim, delay: float = 0) -> None:
    """Queues the job again through no fault of its own: storage is down, or the worker is stopping."""
    with registry.database.write() as connection:
        due = now(connection) + timedelta(seconds=delay)
        if _update(connection, _held(claim), lease_until=None, available_at=due):
            counters.add(connection, counters.RETRIES, "handed_back")


def retry_after_crash(registry: Registry, claim: Claim) -> None:
    with registry.write() as connection:
        _requeue_crashed(connection, _held(claim))
        _pass_the_turn(connection, claim)


def finish(
    registry: Registry,
    claim: Claim,
    store: Callable[[sa.Connection], None],
    error_code: str | None,
    lock_model: Callable[[sa.Connection], None] = lambda _: None,
) -> bool:
    """Ends the job and calls `store`, in one transaction. Returns false if the job is no longer this worker's.

    If `store` changes a model, `lock_model` must lock it, since everyone locks a model before a version.
    """
    with registry.write() as connection:
        lock(connection, Lock.TARGETS, shared=True)
        lock_model(connection)
        _lock_for_result(connection, claim.job)
        if not connection.execute(sa.delete(jobs).where(_held(claim))).rowcount:
            connection.rollback()  # `lock_model` may have created the model.
            return False
        store(connection)
        _pass_the_turn(connection, claim)
        counters.count_job(connection, claim, error_code)
    return True


def store_progress(registry: Registry, claim: Claim, store: Callable[[sa.Connection], None]) -> None:
    """Calls `store` with the locks of `finish`, if the job is still this worker's. The job goes on."""
    with registry.write() as connection:
        _lock_for_result(connection, claim.job)
        if connection.scalar(sa.select(jobs.c.id).where(_held(claim))) is not None:
            store(connection)


def recover_expired(registry: Registry) -> None:
    """Queues again the jobs whose workers have stopped answering. Each counts as a crash."""
    with registry.database.read() as connection:
        overdue = jobs.c.lease_until < now(connection)
        expired = connection.scalars(sa.select(jobs.c.id).where(overdue)).all()
    for job_id in expired:
        _log.warning("A job's worker stopped answering", extra=logs.fields(job_id=job_id))
        with registry.write() as connection:
            _requeue_crashed(connection, (jobs.c.id == job_id) & overdue)


def announce_forgotten(registry: Registry) -> None:
    """Tops the broker up to one message for each job that waits for a worker. Raises BrokerError."""
    with registry.database.read() as connection:
        settled = now(connection) - timedelta(seconds=1)  # A newer job's own message may be on its way.
        due = sa.select(jobs.c.queue, sa.func.count()).where(_QUEUED, jobs.c.available_at <= settled)
        counts = connection.execute(due.where(_FOR_WORKERS).group_by(jobs.c.queue)).all()
    for queue, queued in counts:
        missing = queued - registry.broker.waiting(queue)
        if missing > 0:
            registry.broker.announce(queue, missing)


def _is_any_due(registry: Registry, which: sa.ColumnElement[bool]) -> bool:
    with registry.database.read() as connection:
        due = _QUEUED, which, jobs.c.available_at <= now(connection)
        return connection.scalar(sa.select(jobs.c.id).where(*due).limit(1)) is not None


def _claim_first(registry: Registry, which: sa.ColumnElement[bool]) -> Claim | None:
    with registry.database.write() as connection:
        time = now(connection)
        due = sa.select(jobs.c.id).where(_QUEUED, which, jobs.c.available_at <= time)
        first = due.order_by(_LONGEST_LAST, _AWAITED.desc(), jobs.c.turn, jobs.c.id).limit(1)
        claiming = sa.update(jobs).where(
            jobs.c.id == first.with_for_update(skip_locked=True).scalar_subquery()
        )
        claiming = claiming.values(attempt=jobs.c.attempt + 1, lease_until=time + _lease(registry))
        row = connection.execute(claiming.returning(jobs)).first()
        if row is None:
            return None
        claim = _claim_of(connection, row, time)
        _pass_the_turn(connection, claim)
        return claim


def _is_in_the_way(connection: sa.Connection, claim: Claim, patience: timedelta) -> bool:
    """Whether no gate awaits this job, and no other worker has taken, within that time, one that a gate does."""
    if claim.job.runner or claim.attempt > _MOST_INTERRUPTIONS:
        return False
    due = _QUEUED, _FOR_WORKERS, jobs.c.queue == claim.job.queue
    waiting = sa.exists().where(_AWAITED, *due, jobs.c.available_at < now(connection) - patience)
    return bool(connection.scalar(sa.select(waiting & sa.exists().where(_held(claim), ~_AWAITED))))


def _give_way(connection: sa.Connection, claim: Claim) -> bool:
    if gave_way := _update(connection, _held(claim) & ~_AWAITED, lease_until=None):
        announce_after_commit(connection, claim.job.queue)
    return gave_way


def _claim_of(connection: sa.Connection, row: sa.Row[Any], time: datetime) -> Claim:
    names = sa.select(models.c.name + "@" + versions.c.label).select_from(versions.join(models))
    return Claim(
        job=Job(row.kind, row.queue, row.key, row.version_id, row.parameters, row.runner),
        job_id=row.id,
        model_id=row.model_id,
        attempt=row.attempt,
        crashes=row.crashes,
        queued_at=row.created_at,
        claimed_at=time,
        request_id=row.request_id,
        subject=connection.scalar(names.where(versions.c.id == row.version_id)),
    )


def _lock_for_result(connection: sa.Connection, job: Job) -> None:
    # Targets, the version, then the job: the order in which adding a target and deleting lock them.
    lock(connection, Lock.TARGETS, shared=True)
    version = sa.select(versions.c.id).where(versions.c.id == job.version_id)
    connection.execute(version.with_for_update(key_share=True))


def _pass_the_turn(connection: sa.Connection, claim: Claim) -> None:
    """Sends the model's or the bundle's other jobs in this queue to the back, in their order."""
    time = now(connection)
    same_queue = jobs.c.queue == claim.job.queue, jobs.c.runner == claim.job.runner
    same_model = jobs.c.model_id == claim.model_id
    parts = release_parts.join(releases)
    its_bundle = sa.select(releases.c.bundle_id).select_from(parts)
    if bundle_id := connection.scalar(its_bundle.where(release_parts.c.version_id == claim.job.version_id)):
        all_parts = sa.select(release_parts.c.version_id).select_from(parts)
        same_model |= jobs.c.version_id.in_(all_parts.where(releases.c.bundle_id == bundle_id))
    others = sa.select(jobs.c.id).where(_QUEUED, *same_queue, same_model, jobs.c.turn < time)
    _update(connection, jobs.c.id.in_(others.with_for_update(skip_locked=True)), turn=time)


def _requeue_crashed(connection: sa.Connection, which: sa.ColumnElement[bool]) -> None:
    update = sa.update(jobs).where(which).values(lease_until=None, crashes=jobs.c.crashes + 1)
    for queue, runner in connection.execute(update.returning(jobs.c.queue, jobs.c.runner)).all():
        counters.add(connection, counters.RETRIES, "crashed")
        if runner is None:
            announce_after_commit(connection, queue)


def _same_work(job: Job) -> sa.ColumnElement[bool]:
    return (jobs.c.kind == job.kind) & (jobs.c.key == job.key)


def _held(claim: Claim) -> sa.ColumnElement[bool]:
    return (jobs.c.id == claim.job_id) & (jobs.c.attempt == claim.attempt) & ~_QUEUED


def _update(connection: sa.Connection, which: sa.ColumnElement[bool], **values: Any) -> bool:
    return bool(connection.execute(sa.update(jobs).where(which).values(values)).rowcount)


def _lease(registry: Registry) -> timedelta:
    return timedelta(seconds=registry.settings.lease_seconds)
