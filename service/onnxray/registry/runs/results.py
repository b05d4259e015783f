"""Stores how a run ended, and reads runs back."""

from collections.abc import Sequence
from typing import Any

import msgspec
import sqlalchemy as sa

from onnxray.db.engine import now
from onnxray.db.tables import jobs, runs, sample_sets, versions
from onnxray.gate.evidence import gaps_of
from onnxray.registry import search
from onnxray.registry.errors import NotFound
from onnxray.registry.reports import parts, real_loads
from onnxray.registry.runs.headline import CurrentRun, current_of_version
from onnxray.registry.runs.requests import RUN, RunRequest
from onnxray.registry.webhooks import events
from onnxray.report.base import Record
from onnxray.report.runners import JobOutcome
from onnxray.report.runs import Gap, NotTriedCause, Run, RunError, RunStatus


class PackedRun(Record):
    """All that storing needs, made by the job's child so that the worker never holds a profile."""

    run: Run
    profile: bytes | None = None
    changed_samples: bytes | None = None
    reproducer: bytes | None = None

    @classmethod
    def of(cls, outcome: JobOutcome) -> "PackedRun":
        profile = parts.compress(msgspec.json.encode(outcome.profile)) if outcome.profile else None
        changed = msgspec.msgpack.encode(outcome.changed_samples) if outcome.changed_samples else None
        return cls(outcome.run, profile, changed, outcome.reproducer)

    @classmethod
    def not_tried(cls, reason: str, cause: NotTriedCause) -> "PackedRun":
        return cls(Run(outcome="not_tried", error=RunError(reason, cause=cause)))


def request_of(connection: sa.Connection, run_id: int) -> RunRequest:
    stored = connection.scalar(sa.select(runs.c.request).where(runs.c.id == run_id))
    if stored is None:
        raise NotFound("run_not_found", "The run has just been deleted, with its version.")
    return msgspec.json.decode(stored, type=RunRequest)


def store_run(connection: sa.Connection, run_id: int, packed: PackedRun) -> Run:
    """Ends the run, and lets searches and the version's verdicts follow from it. Returns it as stored."""
    row = connection.execute(sa.select(runs).where(runs.c.id == run_id)).one()
    request = msgspec.json.decode(row.request, type=RunRequest)
    run = as_requested(connection, row, request, packed.run)
    run.ended_at = now(connection)
    values: dict[str, object] = {"outcome": run.outcome, "profile": packed.profile}
    if _still_has_samples(connection, request):
        values |= {"changed_samples": packed.changed_samples, "reproducer": packed.reproducer}
    if request.against and run.against is None and not _has_files(connection, request.against_id):
        run, values["key"] = without_base(run, request.against), None
    values["result"] = msgspec.json.encode(run).decode()
    connection.execute(sa.update(runs).where(runs.c.id == run_id).values(values))
    current = current_of_version(connection, row.version_id)
    search.replace_run_findings(connection, row.version_id, _current_findings(connection, current))
    note_load(connection, row.version_id, run, current)
    events.run_ended(connection, row.version_id, run)
    return run


def as_requested(connection: sa.Connection, row: sa.Row[Any], request: RunRequest, run: Run) -> Run:
    """Returns the run with what its row and its request say of it."""
    run = msgspec.structs.replace(
        run,
        id=row.id,
        runner=request.runner,
        samples=request.samples,
        scenario=request.scenario,
        base=request.against,
        created_at=row.created_at,
        gaps=gaps_of(run),
    )
    if not _has_own_samples(connection, row.version_id, request):
        run.findings = [finding for finding in run.findings if finding.code != "differs_from_expected"]
    return run


def note_load(connection: sa.Connection, version_id: int, run: Run, current: list[CurrentRun]) -> None:
    at_other_sizes = any(each.id == run.id and each.departure == "sizes" for each in current)
    real_loads.note_load(connection, version_id, run, replaces=not at_other_sizes)


def seeks_attribute(connection: sa.Connection, version_id: int, request: RunRequest) -> bool:
    """Returns whether the run should search for a wrong attribute if it misses the expected outputs."""
    return request.seeks_attribute or _has_own_samples(connection, version_id, request)


def _has_own_samples(connection: sa.Connection, version_id: int, request: RunRequest) -> bool:
    """The expected outputs of any other stored set belong to other weights."""
    own: str | None = connection.scalar(sa.select(versions.c.samples).where(versions.c.id == version_id))
    return request.samples == own


def _still_has_samples(connection: sa.Connection, request: RunRequest) -> bool:
    """The lock makes a deletion of the set wait, so that it finds what this run stores."""
    same_set = sa.select(sample_sets.c.id).where(sample_sets.c.id == request.samples_id)
    return request.samples is None or connection.scalar(same_set.with_for_update(read=True)) is not None


def _current_findings(connection: sa.Connection, current: list[CurrentRun]) -> set[str]:
    """Returns the finding codes of the runs at the version's own sizes and against its own base, on any samples."""
    ids = [run.id for run in current if run.departure not in ("sizes", "base")]
    return {finding.code for run in load_runs(connection, ids) for finding in run.findings}


def without_base(run: Run, base: str) -> Run:
    """Returns the run with a gap that says that the version to compare with was gone."""
    gap = Gap("comparison", f"The files of {base} were gone, so it was not run.", "Upload them again.")
    return msgspec.structs.replace(run, gaps=[*gaps_of(run), gap])


def _has_files(connection: sa.Connection, version_id: int | None) -> bool:
    return connection.scalar(sa.select(versions.c.files_since).where(versions.c.id == version_id)) is not None


def load_runs(connection: sa.Connection, ids: Sequence[int]) -> list[Run]:
    """Returns the runs, newest first."""
    its_job = (jobs.c.kind == RUN) & (jobs.c.key == sa.cast(runs.c.id, sa.Text))
    query = sa.select(*runs.c["id", "request", "outcome", "result", "created_at"], jobs.c.lease_until)
    query = query.select_from(runs.outerjoin(jobs, its_job)).where(runs.c.id.in_(ids))
    return [_run(row) for row in connection.execute(query.order_by(runs.c.id.desc()))]


def load_run(connection: sa.Connection, run_id: int | None) -> Run | None:
    return next(iter(load_runs(connection, [run_id])), None) if run_id else None


def first_run_id(connection: sa.Connection, version_id: int) -> int | None:
    first: int | None = connection.scalar(
        sa.select(sa.func.min(runs.c.id)).where(runs.c.version_id == version_id)
    )
    return first


def newest_run_id(connection: sa.Connection, version_id: int) -> int | None:
    newest: int | None = connection.scalar(
        sa.select(sa.func.max(runs.c.id)).where(runs.c.version_id == version_id)
    )
    return newest


def headline_run(connection: sa.Connection, version_id: int) -> Run | None:
    """Returns the built-in runner's headline, ended or not. Trying a model on some device thus changes no verdict."""
    for run in current_of_version(connection, version_id):
        if not (run.departure or run.request.scenario or run.request.remote_runner):
            return load_run(connection, run.id)
    return None


def _run(row: Any) -> Run:
    status: RunStatus = "running" if row.lease_until else "queued"
    request = msgspec.json.decode(row.request, type=RunRequest)
    if row.result is not None:
        run = msgspec.json.decode(row.result, type=Run)
        run.base = request.against  # Release 0.2.0 stored it only in the request.
        # With no outcome in its row, it is the run so far, which `progress` has stored.
        return run if row.outcome else msgspec.structs.replace(run, status=status, outcome=None)
    return Run(
        id=row.id,
        runner=request.runner,
        status=status,
        samples=request.samples,
        scenario=request.scenario,
        base=request.against,
        task=request.task,
        dims=request.sizes.dims,
        values=request.values,
        created_at=row.created_at,
    )
