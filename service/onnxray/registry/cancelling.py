"""Cancels a run or a fix that has not ended. Its worker or runner stops when it next renews its lease."""

import sqlalchemy as sa

from onnxray.registry.catalog import Catalog
from onnxray.registry.errors import Conflict
from onnxray.registry.fixes import FinishedFix, VersionFixes, fix_job, store_fix
from onnxray.registry.jobs import queue
from onnxray.registry.jobs.records import Job
from onnxray.registry.runs import progress, requests, results
from onnxray.registry.runs.version_runs import VersionRuns
from onnxray.report.fixes import Fix, Obstacle


def cancel_run(catalog: Catalog, model: str, ref: str, run_ref: str) -> None:
    runs = VersionRuns(catalog, model, ref)
    run_id = runs.get(run_ref).id
    assert run_id is not None
    # The cause is not "machine", since a gate would then start the run again at once.
    cancelled = results.PackedRun.not_tried(_message(catalog, "run"), "setup")
    with catalog.registry.write() as connection:
        _take_away(connection, requests.run_job(run_id, runs.version_id))
        progress.end_run(connection, run_id, cancelled)


def cancel_fix(catalog: Catalog, model: str, ref: str, fix_ref: str) -> None:
    fixes = VersionFixes(catalog, model, ref)
    fix = fixes.get(fix_ref)
    assert fix.id is not None
    cancelled = Fix(options=fix.options, outcome="not_fixed", obstacles=[Obstacle(_message(catalog, "fix"))])
    with catalog.registry.write() as connection:
        _take_away(connection, fix_job(fix.id, fixes.version_id))
        store_fix(connection, fix.id, FinishedFix(cancelled, files=[]))


def _take_away(connection: sa.Connection, job: Job) -> None:
    if not queue.take_away(connection, job):
        raise Conflict("already_ended", f"The {job.kind} {job.key} has ended, so it cannot be cancelled.")


def _message(catalog: Catalog, noun: str) -> str:
    by = f" by {catalog.access.name}" if catalog.access.name else ""
    return f"The {noun} was cancelled{by}."
