"""Stores how a run ended, and reads runs back."""

from collections.abc import Sequence
from typing import Any

import msgspec
import sqlalchemy as sa

from onnxray.db.engine import now
from onnxray.db.tables import jobs, runs, versions
from onnxray.gate.evidence import gaps_of
from onnxray.registry import search
from onnxray.registry.errors import NotFound
from onnxray.registry.reports import parts, real_loads
from onnxray.registry.runs.requests import RUN, RunRequest
from onnxray.registry.webhooks import events
from onnxray.report.base import Record
from onnxray.report.runs import Gap, NotTriedCause, Profile, Run, RunError


class PackedRun(Record):
    """All that storing needs, made by the job's child so that the worker never holds a profile."""

    run: Run
    profile: bytes | None = None

    @classmethod
    def of(cls, run: Run, profile: Profile | None) -> "PackedRun":
        return cls(run, parts.compress(msgspec.json.encode(profile)) if profile else None)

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
    run = msgspec.structs.replace(
        packed.run,
        id=run_id,
        runner=request.runner,
        samples=request.samples,
        scenario=request.scenario,
        created_at=row.created_at,
        ended_at=now(connection),
        gaps=gaps_of(packed.run),
    )
    if not _has_own_samples(connection, row.version_id, request):
        run.findings = [finding for finding in run.findings if finding.code != "differs_from_expected"]
    values: dict[str, object] = {"outcome": run.outcome, "profile": packed.profile}
    if request.against and run.against is None and not _has_files(connection, request.against_id):
        run, values["key"] = without_base(run, request.against), None
    values["result"] = msgspec.json.encode(run).decode()
    connection.execute(sa.update(runs).where(runs.c.id == run_id).values(values))
    search.replace_run_findings(connection, row.version_id, _current_findings(connection, row.version_id))
    real_loads.note_load(connection, row.version_id, run)
    events.run_ended(connection, row.version_id, run)
    return run


def seeks_attribute(connection: sa.Connection, version_id: int, request: RunRequest) -> bool:
    """Returns whether the run should search for a wrong attribute if it misses the expected outputs."""
    return request.seeks_attribute or _has_own_samples(connection, version_id, request)


def _has_own_samples(connection: sa.Connection, version_id: int, request: RunRequest) -> bool:
    """The expected outputs of any other stored set belong to other weights."""
    own: str | None = connection.scalar(sa.select(versions.c.samples).where(versions.c.id == version_id))
    return request.samples == own


def _current_findings(connection: sa.Connection, version_id: int) -> set[str]:
    """Returns the finding codes of the newest run that was tried with each runner, scenario and sample set."""
    tried = sa.select(*runs.c["id", "request"]).where(
        runs.c.version_id == version_id, runs.c.outcome != "not_tried"
    )
    newest = {}
    for run_id, stored in connection.execute(tried.order_by(runs.c.id)):
        request = msgspec.json.decode(stored, type=RunRequest)
        newest[request.runner, request.scenario, request.samples] = run_id
    return {finding.code for run in load_runs(connection, list(newest.values())) for finding in run.findings}


def without_base(run: Run, base: str) -> Run:
    """Returns the run with a gap that says that the version to compare with was gone."""
    gap = Gap("comparison", f"The files of {base} were gone, so it was not run.", "Upload them again.")
    return msgspec.structs.replace(run, gaps=[*gaps_of(run), gap])


def _has_files(connection: sa.Connection, version_id: int | None) -> bool:
    return connection.scalar(sa.select(versions.c.files_since).where(versions.c.id == version_id)) is not None


def load_runs(connection: sa.Connection, ids: Sequence[int]) -> list[Run]:
    """Returns the runs, newest first."""
    its_job = (jobs.c.kind == RUN) & (jobs.c.key == sa.cast(runs.c.id, sa.Text))
    query = sa.select(*runs.c["id", "request", "result", "created_at"], jobs.c.lease_until)
    query = query.select_from(runs.outerjoin(jobs, its_job)).where(runs.c.id.in_(ids))
    return [_run(row) for row in connection.execute(query.order_by(runs.c.id.desc()))]


def load_run(connection: sa.Connection, run_id: int | None) -> Run | None:
    return next(iter(load_runs(connection, [run_id])), None) if run_id else None


def first_run_id(connection: sa.Connection, version_id: int) -> int | None:
    first: int | None = connection.scalar(
        sa.select(sa.func.min(runs.c.id)).where(runs.c.version_id == version_id)
    )
    return first


def newest_run_id(
    connection: sa.Connection, version_id: int, *, ended: bool = False, on_any_runner: bool = False
) -> int | None:
    """By default only the built-in runner counts, so that trying a model on some device changes no verdict."""
    query = sa.select(sa.func.max(runs.c.id)).where(runs.c.version_id == version_id)
    if not on_any_runner:
        query = query.where(runs.c.runner.is_(None))
    newest: int | None = connection.scalar(query.where(runs.c.outcome.is_not(None)) if ended else query)
    return newest


def _run(row: Any) -> Run:
    if row.result is not None:
        return msgspec.json.decode(row.result, type=Run)
    request = msgspec.json.decode(row.request, type=RunRequest)
    return Run(
        id=row.id,
        runner=request.runner,
        status="running" if row.lease_until else "queued",
        samples=request.samples,
        scenario=request.scenario,
        task=request.task,
        dims=request.sizes.dims,
        values=request.values,
        created_at=row.created_at,
    )
