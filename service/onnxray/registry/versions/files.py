"""Keeps storage and SQL in step, so that no file in use is deleted and no unused one stays.

An upload commits a hold on its files before it stores them, and swaps the hold for its own rows in one
transaction. Whatever stops using a file leaves an expired hold, and so does a crash. Collection deletes the
files of expired holds that nothing else holds or uses, after it has committed a notice (see `deletions`). The
files lock orders holds and notices, so either the collector sees the upload or the upload sees the notice.

Storage is never called inside a transaction. To store another kind of file, put it in with `stored` and `keep`,
add its table to `_is_used`, and call `let_go_of_digests` in the transaction that deletes its rows.
"""

import logging
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec
import sqlalchemy as sa

from onnxray.db.engine import OUTAGES, Lock, lock, now
from onnxray.db.tables import (
    aliases,
    file_holds,
    jobs,
    release_aliases,
    release_parts,
    runs,
    sample_sets,
    version_files,
    versions,
)
from onnxray.db.types import Time
from onnxray.modelfile.archives import Member
from onnxray.registry.core import Registry
from onnxray.registry.history.baselines import live_baselines
from onnxray.registry.history.kinds import BUNDLES, MODELS
from onnxray.registry.jobs.records import ANALYSIS, SCENARIO
from onnxray.registry.lookup import Row
from onnxray.registry.runs import attachments
from onnxray.storage import StorageError

# Notices that a file is being deleted, which let an upload of the same file step aside.
#
# A delete that has been sent to storage cannot be called back, and may take effect at any later time. So nothing
# waits for it and no timeout is trusted. A deleter first commits a notice that names a generation, and deletes only
# generations below it. An upload that finds notices stores its file as the highest generation that they name.
#
# A notice is a row of `file_holds` that never expires. It is removed once storage has confirmed the deletes. If the
# deleter dies or gets no answer, the notice stays, which costs one row.


_PREFIX = "deleting below "
_NEVER = datetime(9000, 1, 1, tzinfo=UTC)


def is_notice(holds: sa.FromClause) -> sa.ColumnElement[bool]:
    return holds.c.holder.startswith(_PREFIX)


def post(connection: sa.Connection, sha256: str, below: int) -> Row:
    """Add a notice that generations of the file below this one may vanish, and return its row."""
    insert = sa.insert(file_holds).values(holder=f"{_PREFIX}{below}", sha256=sha256, expires_at=_NEVER)
    return connection.execute(insert.returning(file_holds)).one()


def withdraw(connection: sa.Connection, notice: Row) -> None:
    """Remove a notice whose deletes storage has confirmed."""
    connection.execute(sa.delete(file_holds).where(file_holds.c.id == notice.id))


def abandon(connection: sa.Connection, notice: Row) -> None:
    """Leave a notice for good, in place of older ones that say the same, so that failures do not pile up."""
    same = (file_holds.c.sha256 == notice.sha256) & (file_holds.c.holder == notice.holder)
    connection.execute(sa.delete(file_holds).where(same, file_holds.c.id < notice.id))


def safe_generations(connection: sa.Connection, holder: str) -> dict[str, int]:
    """For each of the holder's files that has a notice, the lowest generation that no deleter will touch."""
    own = file_holds.alias()
    held = sa.select(own.c.sha256).where(own.c.holder == holder)
    notices = sa.select(file_holds).where(is_notice(file_holds), file_holds.c.sha256.in_(held))
    generations: dict[str, int] = {}
    for notice in connection.execute(notices):
        below = int(notice.holder.removeprefix(_PREFIX))
        generations[notice.sha256] = max(below, generations.get(notice.sha256, 0))
    return generations


_BATCH = 50
_COLLECT_SECONDS = 3  # Slow storage must not keep a caller, or the sweeper's other chores, waiting.

_log = logging.getLogger(__name__)


def _is_used(sha256: sa.ColumnElement[str]) -> sa.ColumnElement[bool]:
    """The condition that something uses a file. It has one entry for each table that refers to storage."""
    by_version = sa.exists().where(
        version_files.c.sha256 == sha256,
        versions.c.id == version_files.c.version_id,
        versions.c.files_since.is_not(None),
    )
    by_samples = sa.exists().where(sample_sets.c.sha256 == sha256)
    return sa.or_(by_version, by_samples)


@contextmanager
def stored(registry: Registry, members: Sequence[Member]) -> Iterator[str]:
    """Store the files under a hold, and give its holder for `keep`. If the block fails, they go again."""
    holder = uuid.uuid4().hex
    sources = {member.sha256: member.path for member in members}
    holds = [{"holder": holder, "sha256": sha256} for sha256 in sources]
    with registry.database.write() as connection:
        lock(connection, Lock.FILES, shared=True)
        expiry = now(connection) + timedelta(hours=registry.settings.abandoned_hours)
        connection.execute(sa.insert(file_holds).values(expires_at=expiry), holds)
        generations = safe_generations(connection, holder)
    try:
        for sha256, path in sources.items():
            registry.storage.put(sha256, path, generations.get(sha256, 0))
        yield holder
    except Exception as error:
        with _best_effort(), registry.database.write() as connection:
            # New rows, since holds that ran out may have been collected before their files arrived.
            connection.execute(sa.delete(file_holds).where(file_holds.c.holder == holder))
            connection.execute(sa.insert(file_holds).values(expires_at=now(connection)), holds)
        if not isinstance(error, StorageError):  # Else the caller would only wait for it to fail again.
            collect_now(registry)
        raise


def keep(connection: sa.Connection, holder: str) -> None:
    """End a hold, in the transaction in which something starts to use its files."""
    lock(connection, Lock.FILES, shared=True)
    own = file_holds.c.holder == holder, file_holds.c.expires_at > now(connection)
    if not connection.execute(sa.delete(file_holds).where(*own)).rowcount:
        raise StorageError("storing took longer than ONNXRAY_ABANDONED_HOURS")


def let_go_of_versions(connection: sa.Connection, which: sa.ColumnElement[bool]) -> None:
    """Say that these versions are about to stop using their files."""
    digests = sa.select(version_files.c.sha256).select_from(version_files.join(versions)).where(which)
    let_go_of_digests(connection, digests)


def let_go_of_digests(connection: sa.Connection, digests: sa.Select[Any]) -> None:
    """Say that this transaction is about to end a use of each file whose digest the query selects."""
    holds = digests.add_columns(sa.literal(""), sa.literal(now(connection), Time()))
    connection.execute(sa.insert(file_holds).from_select(["sha256", "holder", "expires_at"], holds))


def collect(registry: Registry) -> bool:
    """Delete one batch of unused files. True if there may be more. Any number of callers may run at once."""
    deadline = time.monotonic() + _COLLECT_SECONDS
    with registry.database.read() as connection:
        moment = now(connection)
        expired = sa.select(file_holds.c.id, file_holds.c.sha256, _is_needed(moment).label("needed"))
        holds = connection.execute(expired.where(file_holds.c.expires_at <= moment).limit(_BATCH)).all()
    # Whatever needs these files will leave a hold of its own.
    if spare := [hold.id for hold in holds if hold.needed]:
        with registry.database.write() as connection:
            connection.execute(sa.delete(file_holds).where(file_holds.c.id.in_(spare)))
    for hold in holds:
        if not hold.needed:
            _delete_if_unused(registry, hold.id, hold.sha256)
            if time.monotonic() > deadline:
                return True
    return len(holds) == _BATCH


def collect_now(registry: Registry) -> None:
    """Free the usual few files before answering. The sweeper sees to the rest, and to failures."""

    def try_to_collect() -> None:
        with _best_effort():
            collect(registry)

    collecting = threading.Thread(target=try_to_collect, name="collect", daemon=True)
    collecting.start()
    collecting.join(_COLLECT_SECONDS)


def drop_old_files(registry: Registry) -> bool:
    """Apply retention to one batch of versions. True if there may be more."""
    if registry.settings.retention_days is None:
        return False
    with registry.database.write() as connection:
        since = now(connection) - timedelta(days=registry.settings.retention_days)
        old = (versions.c.files_since < since) & ~_has_a_use(connection, since)
        batch = sa.select(versions.c.id).where(old).limit(_BATCH).with_for_update(skip_locked=True)
        ids = connection.scalars(batch).all()
        still_old = versions.c.id.in_(ids) & old  # An alias may have come just before the lock.
        let_go_of_versions(connection, still_old)
        attachments.drop_of_versions(connection, still_old)
        connection.execute(sa.update(versions).where(still_old).values(files_since=None))
    return len(ids) == _BATCH


def _has_a_use(connection: sa.Connection, since: datetime) -> sa.ColumnElement[bool]:
    """The condition that a version has an alias, is a baseline, or has files that a pending job will read."""
    pending_runs = sa.select(runs.c.request).where(runs.c.outcome.is_(None))
    compared_with = {msgspec.json.decode(each).get("against_id") for each in connection.scalars(pending_runs)}
    reads_files = jobs.c.kind.in_((ANALYSIS, SCENARIO)) | (jobs.c.queue == "runs")
    kept_release = sa.or_(
        release_parts.c.release_id.in_(sa.select(release_aliases.c.version_id)),
        release_parts.c.release_id.in_(live_baselines(BUNDLES, since)),
    )
    is_part = versions.c.id.in_(sa.select(release_parts.c.version_id))
    return sa.or_(
        sa.exists().where(aliases.c.version_id == versions.c.id),
        sa.exists().where(jobs.c.version_id == versions.c.id, reads_files),
        versions.c.id.in_(compared_with - {None}),
        versions.c.id.in_(sa.select(release_parts.c.version_id).where(kept_release)),
        versions.c.id.in_(live_baselines(MODELS, since)) & ~is_part,
    )


def _is_needed(moment: datetime) -> sa.ColumnElement[bool]:
    """The condition, on a row of `file_holds`, that its file is in use or held by an upload."""
    other = file_holds.alias()
    held = sa.exists().where(
        other.c.sha256 == file_holds.c.sha256, other.c.expires_at > moment, ~is_notice(other)
    )
    return held | _is_used(file_holds.c.sha256)


def _delete_if_unused(registry: Registry, hold_id: int, sha256: str) -> None:
    """Delete an expired hold, and its file unless something has come to need it."""
    hold = file_holds.c.id == hold_id
    generations = registry.storage.generations(sha256)
    with registry.database.write() as connection:
        lock(connection, Lock.FILES)
        unused = connection.scalar(sa.select(file_holds.c.id).where(hold, ~_is_needed(now(connection))))
        if not (unused and generations):
            connection.execute(sa.delete(file_holds).where(hold))
            return
        notice = post(connection, sha256, below=max(generations) + 1)
    try:
        for generation in generations:
            registry.storage.delete(sha256, generation)
    except StorageError:
        with registry.database.write() as connection:
            abandon(connection, notice)
        raise
    with registry.database.write() as connection:
        withdraw(connection, notice)
        connection.execute(sa.delete(file_holds).where(hold))


@contextmanager
def _best_effort() -> Iterator[None]:
    try:
        yield
    except (StorageError, *OUTAGES) as error:
        _log.warning("Unused files are left for the sweeper: %s", error)
