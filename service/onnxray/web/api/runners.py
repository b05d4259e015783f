"""Runners on a team's own machines, and the requests by which they do their jobs."""

import marshmallow as ma
from flask import Response

from onnxray.registry.records import Window, page_of
from onnxray.registry.runners import posted, roster
from onnxray.registry.runners.roster import Runner
from onnxray.registry.runners.work import RunnerWork
from onnxray.report.runners import LARGEST_RESULT_BYTES, JobOffer, JobOutcome, RunnerDescription
from onnxray.report.runs import Runtime
from onnxray.web import capacity
from onnxray.web.api import bodies
from onnxray.web.api.answers import DOWNLOAD, download_stream, list_of, listing
from onnxray.web.api.parameters import Paged, Parameters, wait_field
from onnxray.web.api.routes import NOTHING, BodySpec, ResponseSpec, Routes, json_body, schema_of
from onnxray.web.context import current_access, current_registry

routes = Routes("runners", __name__, description="Runtimes on a team's own machines.")

_JOB = "/runners/<name>/jobs/<job>"
_RUNTIME = {"name": "openvino", "version": "2026.5.1"}
_MACHINE = {
    "system": "Linux",
    "architecture": "aarch64",
    "processor": None,
    "cores": 6,
    "memory_bytes": 2**33,
}


class WaitingForJob(Parameters):
    wait = wait_field("Seconds to hold the answer while there is no job. At most a third of a lease is used.")


class HandingBack(Parameters):
    crashed = ma.fields.Boolean(
        load_default=False, metadata={"description": "The attempt crashed. After three such, the run ends."}
    )


@routes.operation("GET /runners", list_of(Runner), query=Paged)
def list_runners(paging: tuple[Window, object]) -> object:
    """List runners

    The built-in one, `local`, is the service's own workers and is not listed.
    """
    return listing(page_of(roster.list_runners(current_registry()), paging[0]))


@routes.operation("GET /runners/<name>", Runner)
def get_runner(name: str) -> Runner:
    """Get a runner"""
    return roster.get_runner(current_registry(), name)


@routes.operation("DELETE /runners/<name>", NOTHING, scope="admin")
def delete_runner(name: str) -> None:
    """Delete a runner

    The runs that wait for it end as `not_tried`, and those that have ended stay.
    """
    roster.delete_runner(current_registry(), current_access(), name)


@routes.operation(
    "PUT /runners/<name>",
    ResponseSpec(Runner, {200: "Brought up to date.", 201: "Registered."}),
    scope="runner",
    body=json_body(schema_of(RunnerDescription), {"runtime": _RUNTIME, "machine": _MACHINE}),
    errors=(409,),
)
def register_runner(name: str) -> tuple[Runner, int]:
    """Register a runner

    The name then belongs to this token.
    """
    description = posted.decode(bodies.document(), RunnerDescription)
    is_new = roster.register(current_registry(), current_access(), name, description)
    return roster.get_runner(current_registry(), name), 201 if is_new else 200


@routes.operation(
    "POST /runners/<name>/jobs",
    JobOffer,
    scope="runner",
    query=WaitingForJob,
    body=json_body(schema_of(Runtime), _RUNTIME),
    errors=(409,),
)
def claim_runner_job(options: dict[str, float], name: str) -> JobOffer:
    """Claim a runner's next job

    The body is the runtime that it registered.
    """
    work = _work(name)
    return work.offer(posted.decode(bodies.document(), Runtime), capacity.wait_until, options["wait"])


@routes.operation(f"GET {_JOB}/files/<sha256>", DOWNLOAD, scope="runner", errors=(409, 410))
def get_runner_job_file(name: str, job: str, sha256: str) -> Response:
    """Download a file of a job that the runner holds"""
    return download_stream(sha256, _work(name).open_file(job, sha256))


@routes.operation(f"PUT {_JOB}/lease", NOTHING, scope="runner", errors=(409,))
def renew_runner_job(name: str, job: str) -> None:
    """Renew a job's lease"""
    _work(name).renew(job)


@routes.operation(f"DELETE {_JOB}/lease", NOTHING, scope="runner", query=HandingBack, errors=(409,))
def hand_back_runner_job(options: dict[str, bool], name: str, job: str) -> None:
    """Hand a job back, to be queued again"""
    _work(name).hand_back(job, crashed=options["crashed"])


@routes.operation(
    f"PUT {_JOB}/result",
    NOTHING,
    scope="runner",
    body=BodySpec({"application/json": {"schema": schema_of(JobOutcome)}}),
    errors=(409,),
)
def finish_runner_job(name: str, job: str) -> None:
    """End a job with its result"""
    work = _work(name)
    with capacity.transfer():
        body = b"".join(bodies.chunks(LARGEST_RESULT_BYTES, "Leave the profile out."))
    work.finish(job, posted.decode(body, JobOutcome))


def _work(name: str) -> RunnerWork:
    return RunnerWork(current_registry(), current_access(), name)
