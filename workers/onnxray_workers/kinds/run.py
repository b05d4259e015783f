"""Runs a version on ONNX Runtime. The job's child plans and compares, and starts a fresh process for the runtime."""

from collections.abc import Callable
from dataclasses import replace

import sqlalchemy as sa

from onnxray.registry import Registry
from onnxray.registry.errors import Refusal
from onnxray.registry.jobs.records import Claim
from onnxray.registry.records import Failure
from onnxray.registry.runs import progress, results
from onnxray.registry.runs.requests import RUN
from onnxray.registry.runs.results import PackedRun
from onnxray.report.input_sizes import InputSizes
from onnxray.report.runners import JobOutcome
from onnxray.report.runs import Run
from onnxray.report.stages import Stage
from onnxray.running import Model, RunLimits, run_model
from onnxray.running.options import TRIES
from onnxray.settings import Settings
from onnxray.storage import MissingFileError
from onnxray_workers.kind import Context, JobLimits, Kind, Task, register


def prepare(context: Context) -> Task[PackedRun]:
    settings, version_id = context.registry.settings, context.claim.version_id
    with context.registry.database.read() as connection:
        request = results.request_of(connection, int(context.claim.job.key))
        seeks_attribute = results.seeks_attribute(connection, version_id, request)
    head = context.fetch_model(version_id)
    try:
        base = None if request.against_id is None else _fetch_base(context, request.against_id)
    except MissingFileError:
        reason = f"Storage no longer has the files of {request.against}. Upload them again, or delete that version."
        return lambda: PackedRun.not_tried(reason, "machine")
    samples = None if request.samples is None else context.fetch_samples(request.samples)

    def publish(run: Run, pending: list[Stage]) -> list[Stage]:
        """Lets a verdict go ahead. The dashboard wants every stage."""
        context.send_progress(progress.encode(run, pending))
        return pending

    def run() -> PackedRun:
        result = run_model(
            replace(head(), task=request.task),
            against=base() if base else None,
            samples=samples,
            samples_name=request.samples,
            sizes=InputSizes(request.sizes.dims, request.sizes.shapes, request.values),
            limits=RunLimits(settings.run_seconds, settings.run_memory_bytes),
            scratch=context.folder,
            seeks_attribute=seeks_attribute,
            watcher=publish,
        )
        return PackedRun.of(JobOutcome(result.run, result.profile, result.changed_samples))

    return run


def store(registry: Registry, connection: sa.Connection, claim: Claim, result: PackedRun | Failure) -> None:
    """A failure of the job is ours, and so says nothing about the model."""
    if isinstance(result, Failure):
        result = PackedRun.not_tried(result.message, "machine" if result.is_of_machine else "setup")
    progress.end_run(connection, int(claim.job.key), result)


def store_progress(connection: sa.Connection, claim: Claim, sent: bytes) -> None:
    progress.store(connection, int(claim.job.key), sent)


def limits(settings: Settings) -> JobLimits:
    """The runtime's process inherits these, so they must leave room for the run's own."""
    return JobLimits(
        settings.job_seconds + TRIES * settings.run_seconds,
        max(settings.job_memory_bytes, settings.run_memory_bytes),
    )


def _fetch_base(context: Context, version_id: int) -> Callable[[], Model] | None:
    """Returns None if the version or its files have gone meanwhile. The head is still worth running."""
    try:
        return context.fetch_model(version_id)
    except Refusal:
        return None


register(Kind(RUN, prepare, PackedRun, store, limits, remedy="run it again", store_progress=store_progress))
