"""What a run is asked to do, and its job."""

import hashlib

import msgspec
import sqlalchemy as sa

from onnxray.db.engine import now
from onnxray.db.tables import models, runs
from onnxray.registry import lookup
from onnxray.registry.jobs import queue
from onnxray.registry.jobs.records import Job
from onnxray.registry.lookup import Row
from onnxray.registry.runs.sample_sets import find_set
from onnxray.report.base import Json, Record
from onnxray.report.input_sizes import InputSizes
from onnxray.report.runs import LOCAL_RUNNER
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

    @property
    def remote_runner(self) -> str | None:
        return None if self.runner == LOCAL_RUNNER else self.runner

    @property
    def key(self) -> str:
        return hashlib.sha256(msgspec.json.encode(self, order="sorted")).hexdigest()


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
    """Returns the id of the newest run with this request, whether it has ended or not."""
    same = runs.c.version_id == version_id, runs.c.key == request.key
    newest: int | None = connection.scalar(sa.select(sa.func.max(runs.c.id)).where(*same))
    return newest


def forget_untried(connection: sa.Connection, version_id: int) -> None:
    """Lets a gate try again what could not be tried before. The runs stay in the version's list."""
    untried = runs.c.version_id == version_id, runs.c.outcome == "not_tried"
    connection.execute(sa.update(runs).where(*untried).values(key=None))
