"""What a run is asked to do, and its job."""

import hashlib
from collections.abc import Callable

import msgspec
import sqlalchemy as sa

from onnxray.db.engine import now
from onnxray.db.tables import models, runs
from onnxray.gate.evidence import gaps_of
from onnxray.registry import lookup
from onnxray.registry.jobs import queue
from onnxray.registry.jobs.records import Job
from onnxray.registry.lookup import Row
from onnxray.registry.runs.sample_sets import find_set
from onnxray.report.base import Json, Record
from onnxray.report.input_sizes import InputSizes
from onnxray.report.runs import LOCAL_RUNNER, Run, TaskChoice
from onnxray.report.scenarios import Scenario

RUN = "run"
DEFAULT_SAMPLES = "default"


class RunRequest(Record, kw_only=True):
    """Two runs of a version with equal requests answer the same question. It is stored with the run."""

    runner: str = LOCAL_RUNNER
    samples: str | None = None
    samples_id: int | None = None  # None although `samples` is set: there was no such set.
    against: str | None = None  # MODEL@LABEL
    against_id: int | None = None
    sizes: InputSizes = msgspec.field(default_factory=InputSizes)
    values: dict[str, Json] = {}
    scenario: str | None = None
    task: TaskChoice | None = None
    # A rule failed on a stored set's expected outputs, so a wrong attribute is sought though they are not its own.
    seeks_attribute: bool = False

    @property
    def remote_runner(self) -> str | None:
        return None if self.runner == LOCAL_RUNNER else self.runner

    @property
    def key(self) -> str:
        fields = msgspec.to_builtins(self)
        if self.task is None:
            del fields["task"]  # The keys that are stored were made without it.
        if not self.seeks_attribute:
            del fields["seeks_attribute"]
        return hashlib.sha256(msgspec.json.encode(fields, order="sorted")).hexdigest()


def samples_meant(version: Row, name: str | None) -> str:
    """Returns the set that a name means for this version, whose own samples stand in for the model's `default`."""
    return name if name is not None and name != DEFAULT_SAMPLES else version.samples or DEFAULT_SAMPLES


def usual_request(
    connection: sa.Connection, version: Row, *, samples: str | None = None, against: Row | None = None
) -> RunRequest:
    """Returns the request for a run at the version's own sizes. With no samples, inputs are generated."""
    name = samples_meant(version, samples)
    found = find_set(connection, version.model_id, name)
    samples_id = None if found is None else found.id
    asked_for = samples is not None or version.samples is not None
    request = RunRequest(
        samples=name if samples_id or asked_for else None, samples_id=samples_id, sizes=version.sizes
    )
    if version.sizes.values and (summary := lookup.load_version(connection, version.id).summary):
        request.values = summary.values  # Without an inherited value for an input that is gone.
    if against is not None:
        other_model = connection.scalar(sa.select(models.c.name).where(models.c.id == against.model_id))
        request.against, request.against_id = f"{other_model}@{against.label}", against.id
    return request


def use_scenario(
    connection: sa.Connection,
    version: Row,
    request: RunRequest,
    name: str | None,
    inputs: Scenario,
    samples: str | None,
) -> None:
    """Gives the request a scenario's inputs. The default samples have sizes of their own, so they do not apply."""
    samples = samples or inputs.samples
    chosen = RunRequest() if samples is None else usual_request(connection, version, samples=samples)
    request.samples, request.samples_id = chosen.samples, chosen.samples_id
    request.scenario, request.sizes, request.values = (
        name,
        InputSizes(inputs.dims, inputs.shapes),
        inputs.values,
    )


def run_job(run_id: int, version_id: int, runner: str | None = None) -> Job:
    return Job(RUN, "runs", str(run_id), version_id, runner=runner)


def start_run(connection: sa.Connection, version_id: int, request: RunRequest) -> int:
    """Queues a run and returns its id. The caller has locked the version."""
    values = {
        "request": msgspec.json.encode(request).decode(),
        "key": request.key,
        "runner": request.remote_runner,
        "created_at": now(connection),
    }
    insert = sa.insert(runs).values(version_id=version_id, **values)
    run_id: int = connection.execute(insert.returning(runs.c.id)).scalar_one()
    queue.enqueue(connection, run_job(run_id, version_id, request.remote_runner))
    return run_id


def find_run(connection: sa.Connection, version_id: int, request: RunRequest) -> int | None:
    """Returns the id of the newest run with this request, ended or not. None if a gate should start one.

    A run that its machine spoiled is repeated once. If that is lost too, it is returned, and the gate gives up.
    """
    same = runs.c.version_id == version_id, runs.c.key == request.key
    query = sa.select(runs.c.id, runs.c.result).where(*same).order_by(runs.c.id.desc()).limit(2)
    rows = connection.execute(query).all()
    if not rows:
        return None
    newest, *earlier = (_ended(row.result) for row in rows)
    if newest is not None and newest.gaps is None and not _is_whole(newest, request):
        return None  # Release 0.2.0 did not say whether a machine's failure was the cause.
    if is_lost(newest) and not any(map(is_lost, earlier)):
        return None
    return int(rows[0].id)


def is_lost(run: Run | None) -> bool:
    """Whether the run ended by a machine's failure."""
    return run is not None and run.error is not None and run.error.cause == "machine"


def forget_untried(connection: sa.Connection, version_id: int) -> None:
    """Lets a gate try again what could not be done in full, perhaps under new limits. The runs stay listed."""
    _forget_ended(connection, version_id, lambda run, request: not _is_whole(run, request))


def forget_expected(connection: sa.Connection, version_id: int, *samples: str | None) -> None:
    """Lets a gate run again on these sets, whose expected outputs have begun or ceased to be the version's own."""
    _forget_ended(connection, version_id, lambda run, _: run.expected is not None and run.samples in samples)


def _forget_ended(
    connection: sa.Connection, version_id: int, is_stale: Callable[[Run, RunRequest], bool]
) -> None:
    ended = runs.c.version_id == version_id, runs.c.key.is_not(None), runs.c.result.is_not(None)
    for row in connection.execute(sa.select(*runs.c["id", "request", "result"]).where(*ended)).all():
        if is_stale(
            msgspec.json.decode(row.result, type=Run), msgspec.json.decode(row.request, type=RunRequest)
        ):
            connection.execute(sa.update(runs).where(runs.c.id == row.id).values(key=None))


def forget_lost(connection: sa.Connection, run_id: int) -> None:
    """Lets the next gate start afresh, once one has given up on this run."""
    lost = connection.execute(sa.select(runs.c.version_id, runs.c.key).where(runs.c.id == run_id)).first()
    if lost is not None and lost.key is not None:
        same = runs.c.version_id == lost.version_id, runs.c.key == lost.key, runs.c.id <= run_id
        connection.execute(sa.update(runs).where(*same).values(key=None))


def _ended(result: str | None) -> Run | None:
    return None if result is None else msgspec.json.decode(result, type=Run)


def _is_whole(run: Run, request: RunRequest) -> bool:
    is_uncompared = request.against_id is not None and run.outcome == "ran" and run.against is None
    return run.outcome != "not_tried" and not gaps_of(run) and not is_uncompared
