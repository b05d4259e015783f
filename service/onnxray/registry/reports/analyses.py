"""The job that gives a version its report."""

import msgspec
import sqlalchemy as sa

from onnxray.db.engine import now
from onnxray.db.tables import versions
from onnxray.registry import search
from onnxray.registry.jobs import queue
from onnxray.registry.jobs.records import ANALYSIS, Job
from onnxray.registry.records import Failure
from onnxray.registry.reports import real_loads, team_verdicts
from onnxray.registry.reports.parts import PackedReport, Parts


def analysis_job(version_id: int) -> Job:
    return Job(ANALYSIS, "analyses", str(version_id), version_id)


def enqueue_analysis(connection: sa.Connection, version_id: int) -> None:
    """Queues an analysis in place of any that is pending."""
    job = analysis_job(version_id)
    queue.cancel(connection, job)
    queue.enqueue(connection, job)


def store_report(connection: sa.Connection, version_id: int, report: PackedReport) -> None:
    Parts(connection, version_id).replace(report.parts)
    search.store_terms(connection, version_id, report.terms, from_report=True)
    team_verdicts.reset(connection, version_id)
    values = {
        "outcome": "succeeded",
        "summary": msgspec.json.encode(report.summary).decode(),
        "finding_counts": report.finding_counts,
        "format_version": report.format_version,
        "analyser_version": report.analyser_version,
        "analysed_at": now(connection),
    }
    connection.execute(sa.update(versions).where(versions.c.id == version_id).values(values))
    real_loads.correct_search(connection, version_id)


def store_failure(connection: sa.Connection, version_id: int, failure: Failure) -> None:
    # An earlier report stands.
    outcome = sa.case((versions.c.analysed_at.is_(None), "failed"), else_="succeeded")
    values = {"outcome": outcome, "error_code": failure.code, "error_message": failure.message}
    connection.execute(sa.update(versions).where(versions.c.id == version_id).values(values))
