"""A runner's side of the job mechanism: it claims a job, reads its files, renews its lease and ends it."""

import re
from contextlib import suppress
from typing import IO

import msgspec
import sqlalchemy as sa

from onnxray.db.tables import sample_sets as sample_set_rows
from onnxray.db.tables import version_files
from onnxray.registry import lookup
from onnxray.registry.access import Access
from onnxray.registry.catalog import files_dropped, files_of
from onnxray.registry.core import Registry
from onnxray.registry.errors import Conflict, Gone, NotFound, Refusal
from onnxray.registry.history.kinds import MODELS
from onnxray.registry.jobs import queue
from onnxray.registry.jobs.records import MOST_CRASHES, Claim
from onnxray.registry.reports.parts import Parts
from onnxray.registry.runners import posted, roster
from onnxray.registry.runs import results, sample_sets
from onnxray.registry.runs.results import PackedRun
from onnxray.registry.waiting import Waiter
from onnxray.report.runners import JobFile, JobModel, JobOffer, JobOutcome, RunnerJob
from onnxray.report.runs import Runtime
from onnxray.storage import MissingFileError


class RunnerWork:
    """Raises Forbidden unless the runner is this token's. Its methods raise Conflict for a job that it has lost."""

    def __init__(self, registry: Registry, access: Access, name: str) -> None:
        self._registry = registry
        self._access = access
        with registry.database.read() as connection:
            self._runner = roster.require_own(connection, access, name)

    def offer(self, runtime: Runtime, waiter: Waiter, seconds: float) -> JobOffer:
        """Claims the runner's next job, or else waits for one without claiming it.

        A runner that dies during the wait would otherwise be given a job, which would cost it an attempt.
        """
        registry, name = self._registry, self._runner.name
        if runtime != self._runner.runtime:
            raise Conflict(
                "runner_changed", f"Another process has registered the runner {name!r} with another runtime."
            )
        roster.note_call(registry, self._runner)
        while claim := queue.claim_for_runner(registry, name):
            if job := self._describe_or_end(claim):
                return JobOffer(job)
        seconds = min(seconds, registry.settings.lease_seconds / 3)  # So that it stays online.
        return JobOffer(None, waiter(lambda: queue.has_due_job(registry, name), seconds))

    def renew(self, job: str) -> None:
        roster.note_call(self._registry, self._runner)
        if not queue.renew(self._registry, self._claim(job)):
            raise _job_lost()

    def hand_back(self, job: str, *, crashed: bool) -> None:
        claim = self._claim(job)
        if crashed:
            queue.retry_after_crash(self._registry, claim)
        else:
            queue.hand_back(self._registry, claim, delay=self._registry.settings.sweep_seconds)

    def open_file(self, job: str, sha256: str) -> IO[bytes]:
        claim = self._claim(job)
        with self._registry.database.read() as connection:
            if not _is_file_of(connection, claim, sha256):
                raise NotFound("file_not_found", "That is no file of this job.")
            # The token may have been replaced by a narrower one since the job was claimed.
            request = results.request_of(connection, int(claim.job.key))
            for version_id in filter(None, (claim.version_id, request.against_id)):
                with suppress(NotFound):  # A base that was deleted has no files.
                    self._access.require_model(lookup.load_version(connection, version_id).model)
        try:
            return self._registry.storage.open(sha256)
        except MissingFileError:
            raise Gone("file_missing", "Storage no longer has a file of this run. Upload it again.") from None

    def finish(self, job: str, outcome: JobOutcome) -> None:
        claim = self._claim(job)
        with self._registry.database.read() as connection:
            lengths = Parts(connection, claim.version_id).lengths()
            request = results.request_of(connection, int(claim.job.key))
        node_count = lengths["nodes"] + lengths["function_nodes"]
        posted.check_result(outcome, self._runner.runtime, node_count)
        run = msgspec.structs.replace(outcome.run, runtime=self._runner.runtime)
        if run.against and request.against:
            run.against.version = request.against
        else:
            run.against = None
        if not self._end(claim, PackedRun.of(msgspec.structs.replace(outcome, run=run)), None):
            raise _job_lost()

    def _claim(self, job: str) -> Claim:
        numbers = re.fullmatch(r"([0-9]{1,18})-([0-9]{1,9})", job)
        if numbers is None:
            raise _job_lost()
        claim = queue.held_by_runner(self._registry, self._runner.name, int(numbers[1]), int(numbers[2]))
        if claim is None:
            raise _job_lost()
        return claim

    def _end(self, claim: Claim, packed: PackedRun, error_code: str | None) -> bool:
        def store(connection: sa.Connection) -> None:
            results.store_run(connection, int(claim.job.key), packed)

        return queue.finish(self._registry, claim, store, error_code)

    def _describe_or_end(self, claim: Claim) -> RunnerJob | None:
        """Returns the job as the runner gets it. One that cannot be tried is ended here, with the reason."""
        if claim.crashes >= MOST_CRASHES:
            reason = (
                f'The runner "{self._runner.name}" was cut short {claim.crashes} times during this run. '
                "Check its log, memory and network, then run it again."
            )
            self._end(claim, PackedRun.not_tried(reason, "machine"), "run_crashed")
            return None
        try:
            with self._registry.database.read() as connection:
                return self._describe(connection, claim)
        except Refusal as refusal:
            self._end(claim, PackedRun.not_tried(refusal.detail, "setup"), refusal.code)
            return None

    def _describe(self, connection: sa.Connection, claim: Claim) -> RunnerJob:
        assert claim.model_id is not None
        request = results.request_of(connection, int(claim.job.key))
        head = _job_model(connection, claim.version_id)
        base, samples = None, None
        if request.against_id is not None:
            with suppress(Refusal):  # It or its files have gone meanwhile. The head is still worth running.
                base = _job_model(connection, request.against_id)
        for model in filter(None, (head, base)):
            self._access.require_model(model.name.partition("@")[0])
        if request.samples is not None:
            row = sample_sets.require_set(connection, claim.model_id, request.samples)
            samples = JobFile(row.name, row.sha256, row.size)
        return RunnerJob(
            id=f"{claim.job_id}-{claim.attempt}",
            run=int(claim.job.key),
            lease_seconds=self._registry.settings.lease_seconds,
            run_seconds=self._registry.settings.run_seconds,
            head=head,
            against=base,
            samples=samples,
            dims=request.sizes.dims,
            shapes=request.sizes.shapes,
            values=request.values,
            task=request.task,
            seeks_attribute=results.seeks_attribute(connection, claim.version_id, request),
        )


def _job_model(connection: sa.Connection, version_id: int) -> JobModel:
    version = lookup.load_version(connection, version_id)
    if not version.files_kept:
        raise files_dropped()
    sizes = MODELS.by_id(connection, version_id).sizes
    model, *data = (JobFile(each.path, each.sha256, each.bytes) for each in files_of(connection, version_id))
    return JobModel(version.subject, model, data, sizes.dims, sizes.shapes, sizes.values)


def _is_file_of(connection: sa.Connection, claim: Claim, sha256: str) -> bool:
    request = results.request_of(connection, int(claim.job.key))
    of_versions = sa.exists().where(
        version_files.c.version_id.in_([claim.version_id, request.against_id]),
        version_files.c.sha256 == sha256,
    )
    of_samples = sa.exists().where(
        sample_set_rows.c.model_id == claim.model_id,
        sample_set_rows.c.name == request.samples,
        sample_set_rows.c.sha256 == sha256,
    )
    return bool(connection.scalar(sa.select(of_versions | of_samples)))


def _job_lost() -> Conflict:
    return Conflict("job_lost", "This runner does not hold that job: it has ended, or its lease ran out.")
