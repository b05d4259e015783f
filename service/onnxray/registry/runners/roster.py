"""Which runners there are, whose they are, and whether they are online."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Literal

import sqlalchemy as sa

from onnxray.db.engine import now, upsert
from onnxray.db.tables import jobs, runners, runs
from onnxray.registry import names
from onnxray.registry.access import Access
from onnxray.registry.core import Registry
from onnxray.registry.errors import Conflict, Invalid, NotAllowed, NotFound
from onnxray.registry.jobs import queue
from onnxray.registry.lookup import Row
from onnxray.registry.runs import requests, results
from onnxray.report.base import Record
from onnxray.report.runners import RunnerDescription
from onnxray.report.runs import LOCAL_RUNNER, Machine, Run, Runtime
from onnxray.settings import Settings
from onnxray.text.suggestions import suggestion

_MOST_RUNNERS_OF_A_TOKEN = 200


class Runner(Record):
    name: str
    runtime: Runtime
    machine: Machine
    status: Literal["online", "offline"]  # Online if it has called within one lease.
    last_seen_at: datetime
    created_at: datetime
    queued_runs: int
    running_runs: int


def list_runners(registry: Registry) -> list[Runner]:
    with registry.database.read() as connection:
        rows = connection.execute(sa.select(runners).order_by(runners.c.name)).all()
        return _described(registry.settings, connection, list(rows))


def get_runner(registry: Registry, name: str) -> Runner:
    with registry.database.read() as connection:
        return _described(registry.settings, connection, [require(connection, name)])[0]


def register(registry: Registry, access: Access, name: str, description: RunnerDescription) -> bool:
    """Adds the runner, or brings it up to date if it is this token's. Returns whether it is new."""
    names.check_label(name, "A runner's name")
    if name.lower() == LOCAL_RUNNER:
        raise Invalid("invalid_name", f"{LOCAL_RUNNER} is the built-in runner. Choose another name.")
    with registry.database.write() as connection:
        values = {
            "pattern": access.pattern,
            "runtime": description.runtime,
            "machine": description.machine,
            "last_seen_at": now(connection),
        }
        insert = upsert(connection, runners).values(
            name=name, token=access.name, created_at=now(connection), **values
        )
        is_new = connection.scalar(insert.on_conflict_do_nothing().returning(runners.c.id)) is not None
        earlier = require_own(connection, access, name)
        if is_new:
            _check_count(connection, access)
        connection.execute(sa.update(runners).where(runners.c.id == earlier.id).values(values))
        # A gate runs again what a restart may have mended, and everything if this is now another runtime.
        # A hidden option may have another value than before.
        is_another = is_new or earlier.runtime != description.runtime or description.runtime.hidden_options
        stale = runs.c.outcome.is_not(None) if is_another else runs.c.outcome == "not_tried"
        connection.execute(sa.update(runs).where(runs.c.runner == name, stale).values(key=None))
    return is_new


def delete_runner(registry: Registry, access: Access, name: str) -> None:
    """Frees the name, and ends the runs that wait for it as `not_tried`."""
    access.require_all_models()
    with registry.database.write() as connection:
        connection.execute(sa.delete(runners).where(runners.c.id == require(connection, name).id))
        pending = connection.execute(
            sa.select(jobs.c.key, jobs.c.version_id).where(jobs.c.runner == name)
        ).all()
    unrun = results.PackedRun.not_tried(f'The runner "{name}" was deleted before it had run this.', "setup")
    for key, version_id in pending:
        with registry.write() as connection:
            if queue.take_away(connection, requests.run_job(int(key), version_id)):
                results.store_run(connection, int(key), unrun)


def find(connection: sa.Connection, name: str) -> Row | None:
    return connection.execute(sa.select(runners).where(runners.c.name == name)).first()


def require(connection: sa.Connection, name: str) -> Row:
    row = find(connection, name)
    if row is None:
        known = [LOCAL_RUNNER, *connection.scalars(sa.select(runners.c.name))]
        raise NotFound(
            "runner_not_found",
            f"There is no runner {name[:200]!r}.{suggestion(name, known)} "
            f"The built-in one is {LOCAL_RUNNER}, and `onnxray runner` adds others.",
        )
    return row


def require_own(connection: sa.Connection, access: Access, name: str) -> Row:
    row = find(connection, name)
    if row is None:
        raise NotFound("runner_not_found", f"The runner {name[:200]!r} is not registered, or was deleted.")
    if row.token != access.name:
        raise NotAllowed(
            "runner_taken",
            f"The runner {name!r} belongs to another token. Choose another name, or have an admin delete it.",
        )
    return row


def require_models(runner: Row, *models: str) -> None:
    """Raises Conflict unless the runner's token may read all these models."""
    for model in models:
        if not Access(pattern=runner.pattern).sees(model):
            raise Conflict(
                "runner_not_allowed",
                f'The token of the runner "{runner.name}" does not cover the model {model}.',
            )


def note_call(registry: Registry, runner: Row) -> None:
    with registry.database.write() as connection:
        update = sa.update(runners).where(runners.c.id == runner.id)
        connection.execute(update.values(last_seen_at=now(connection)))


def is_online(settings: Settings, runner: Row, time: datetime) -> bool:
    return bool(time - runner.last_seen_at <= timedelta(seconds=settings.lease_seconds))


def _check_count(connection: sa.Connection, access: Access) -> None:
    own = sa.select(sa.func.count(runners.c.id)).where(runners.c.token == access.name)
    if connection.execute(own).scalar_one() > _MOST_RUNNERS_OF_A_TOKEN:
        raise Conflict(
            "too_many_runners",
            f"This token has {_MOST_RUNNERS_OF_A_TOKEN} runners. Have an admin delete those that are gone.",
        )


def _described(settings: Settings, connection: sa.Connection, rows: list[Row]) -> list[Runner]:
    time = now(connection)
    counting = sa.select(jobs.c.runner, sa.func.count(), sa.func.count(jobs.c.lease_until))
    counts = {
        name: (every, held) for name, every, held in connection.execute(counting.group_by(jobs.c.runner))
    }
    described = []
    for row in rows:
        pending, running = counts.get(row.name, (0, 0))
        described.append(
            Runner(
                name=row.name,
                runtime=row.runtime,
                machine=row.machine,
                status="online" if is_online(settings, row, time) else "offline",
                last_seen_at=row.last_seen_at,
                created_at=row.created_at,
                queued_runs=pending - running,
                running_runs=running,
            )
        )
    return described


# The built-in runner, which is the service's own workers.


@dataclass(frozen=True)
class BuiltInRunner:
    """Workers do not register, so the runtime and the machine are those of the last run that ran, if any did."""

    enabled: bool
    runtime: Runtime | None
    machine: Machine | None
    queued_runs: int
    running_runs: int


def describe(registry: Registry) -> BuiltInRunner:
    ran = sa.select(runs.c.id).where(runs.c.runner.is_(None), runs.c.outcome == "ran")
    counting = sa.select(sa.func.count(), sa.func.count(jobs.c.lease_until))
    with registry.database.read() as connection:
        last = results.load_run(connection, connection.scalar(ran.order_by(runs.c.id.desc()).limit(1)))
        own = jobs.c.kind == requests.RUN, jobs.c.runner.is_(None)
        pending, running = connection.execute(counting.where(*own)).one()
    return BuiltInRunner(
        enabled=registry.settings.run == "on",
        runtime=last.runtime if last else None,
        machine=last.machine if last else None,
        queued_runs=pending - running,
        running_runs=running,
    )


# How long a gate waits for a runner that is offline.


@dataclass(frozen=True)
class Absence:
    message: str
    is_too_long: bool  # A gate waits no longer. The run stays queued, so a later check can use it.


def absence_of_runner(settings: Settings, connection: sa.Connection, run: Run) -> Absence | None:
    """Returns None if the run has ended, or if its runner is the built-in one or online."""
    if run.runner == LOCAL_RUNNER or run.status == "ended":
        return None
    runner, time = find(connection, run.runner), now(connection)
    if runner is None:
        return Absence(f'the runner "{run.runner}" was deleted.', is_too_long=True)
    if is_online(settings, runner, time):
        return None
    # Counted from the run too, since runners look absent for a moment after an outage of the service.
    waited = time - max(runner.last_seen_at, run.created_at or runner.last_seen_at)
    message = (
        f'the runner "{run.runner}" is offline, and was last seen at {runner.last_seen_at:%F %T} UTC. '
        f"Run {run.id} stays queued for it: start the runner, then check again."
    )
    return Absence(message, waited > timedelta(seconds=settings.runner_wait_seconds))
