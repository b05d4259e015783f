"""A version's figures at given sizes: computed by a job, and kept for as long as the version."""

import hashlib
import time
from collections.abc import Sequence
from typing import Literal, NamedTuple

import msgspec
import sqlalchemy as sa

from onnxray.db.engine import upsert
from onnxray.db.tables import jobs, scenario_figures, versions
from onnxray.registry.catalog import Catalog, files_dropped
from onnxray.registry.core import Registry
from onnxray.registry.errors import deleted
from onnxray.registry.history.kinds import MODELS
from onnxray.registry.jobs import queue
from onnxray.registry.jobs.records import SCENARIO, Job
from onnxray.registry.records import Failure
from onnxray.report.scenarios import Scenario, ScenarioFigures

Pending = Literal["queued", "running"]
State = ScenarioFigures | Failure | Pending


class Wanted(NamedTuple):
    version_id: int
    sizes: Scenario

    @property
    def key(self) -> str:
        """Equal sizes have one key, whatever their order and whatever they are called."""
        sizes = [self.sizes.dims, self.sizes.shapes, self.sizes.values]
        return hashlib.sha256(msgspec.json.encode(sizes, order="sorted")).hexdigest()

    @property
    def job(self) -> Job:
        sizes = msgspec.to_builtins(Scenario(self.sizes.dims, self.sizes.shapes, self.sizes.values))
        return Job(SCENARIO, "reports", f"{self.version_id}:{self.key}", self.version_id, sizes)

    @classmethod
    def by_job(cls, job: Job) -> "Wanted":
        assert job.version_id is not None
        return cls(job.version_id, msgspec.convert(job.parameters, Scenario))


def obtain(catalog: Catalog, wanted: Sequence[Wanted], seconds: float) -> list[State]:
    """Returns the state of each, after queuing those that nobody has asked for and waiting up to `seconds`."""
    deadline = time.monotonic() + seconds
    states = _request_all(catalog.registry, wanted)
    pending = [each for each, state in zip(wanted, states, strict=True) if isinstance(state, str)]
    if not pending or not seconds:
        return states
    for each in pending:
        queue.wait_for(catalog.registry, each.job, catalog.waiter, max(deadline - time.monotonic(), 0))
    return _request_all(catalog.registry, wanted)


def state_of(connection: sa.Connection, wanted: Wanted) -> State | None:
    """Returns None for figures that nobody has asked for, and that can still be computed."""
    version_id = wanted.version_id
    own_row = (scenario_figures.c.version_id == version_id) & (scenario_figures.c.key == wanted.key)
    own_job = (jobs.c.kind == SCENARIO) & (jobs.c.key == wanted.job.key)
    query = sa.select(
        *scenario_figures.c["figures", "error_code", "error_message"],
        *jobs.c["id", "lease_until"],
        versions.c.files_since,
    ).select_from(versions.outerjoin(scenario_figures, own_row).outerjoin(jobs, own_job))
    row = connection.execute(query.where(versions.c.id == version_id)).first()
    if row is None:
        raise deleted()
    if row.id is not None:
        return "running" if row.lease_until else "queued"
    if isinstance(row.figures, ScenarioFigures):
        return row.figures
    if row.error_code is not None:
        return Failure(row.error_code, row.error_message)
    if row.files_since is None:
        return Failure(files_dropped().code, files_dropped().detail)
    return None


def request(connection: sa.Connection, wanted: Wanted) -> State:
    """Queues the job if it is needed. The caller has locked the version."""
    if (state := state_of(connection, wanted)) is not None:
        return state
    queue.enqueue(connection, wanted.job)
    return "queued"


def store(connection: sa.Connection, wanted: Wanted, result: ScenarioFigures | Failure) -> None:
    values: dict[str, object] = {"figures": result, "error_code": None, "error_message": None}
    if isinstance(result, Failure):
        values = {"figures": None, "error_code": result.code, "error_message": result.message}
    insert = upsert(connection, scenario_figures).values(
        version_id=wanted.version_id, key=wanted.key, sizes=wanted.sizes, **values
    )
    connection.execute(insert.on_conflict_do_update(index_elements=["version_id", "key"], set_=values))


def refresh(connection: sa.Connection, version_id: int) -> None:
    """Has all of a version's figures computed again, since it has a new report. That includes pending ones."""
    its_jobs = sa.delete(jobs).where(jobs.c.version_id == version_id, jobs.c.kind == SCENARIO)
    pending = connection.scalars(its_jobs.returning(jobs.c.parameters)).all()
    stored = sa.select(scenario_figures.c.sizes).where(scenario_figures.c.version_id == version_id)
    for sizes in [*connection.scalars(stored), *(msgspec.convert(each, Scenario) for each in pending)]:
        queue.enqueue(connection, Wanted(version_id, sizes).job)


def forget_failures(connection: sa.Connection, version_id: int) -> None:
    """Lets the next caller try again what could not be computed before."""
    failed = scenario_figures.c.version_id == version_id, scenario_figures.c.figures.is_(None)
    connection.execute(sa.delete(scenario_figures).where(*failed))


def _request_all(registry: Registry, wanted: Sequence[Wanted]) -> list[State]:
    with registry.database.read() as connection:
        known = [state_of(connection, each) for each in wanted]
    if None in known:
        queue.check_share(registry, "reports", wanted[0].version_id)
    return [state or _request_one(registry, each) for each, state in zip(wanted, known, strict=True)]


def _request_one(registry: Registry, wanted: Wanted) -> State:
    with registry.write() as connection:
        MODELS.by_id(connection, wanted.version_id, lock=True)
        return request(connection, wanted)
