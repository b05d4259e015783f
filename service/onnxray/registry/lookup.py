"""Makes a version's record of its row."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any

import msgspec
import sqlalchemy as sa

from onnxray.db.tables import aliases, jobs, models, release_parts, release_verdicts, search_terms, versions
from onnxray.gate.bundles.checking import BundleVerdict
from onnxray.registry import search
from onnxray.registry.errors import deleted
from onnxray.registry.history.kinds import Row as Row
from onnxray.registry.jobs.records import ANALYSIS
from onnxray.registry.names import split_address
from onnxray.registry.records import AnalysisStatus, Failure, Version
from onnxray.report.document import check_format
from onnxray.report.structure import Summary

_ITS_ANALYSIS = (jobs.c.version_id == versions.c.id) & (jobs.c.kind == ANALYSIS)
_LACKS_DATA = sa.exists().where(
    search_terms.c.term == search.hash_term("finding", "missing_external_data"),
    search_terms.c.version_id == versions.c.id,
)


def load_versions(connection: sa.Connection, ids: Sequence[int]) -> list[Version]:
    """Newest first."""
    names: dict[int, list[str]] = defaultdict(list)
    aliased = sa.select(aliases.c.version_id, aliases.c.name).where(aliases.c.version_id.in_(ids))
    for version_id, name in connection.execute(aliased):
        names[version_id].append(name)
    rows = connection.execute(
        sa.select(versions, models.c.name, jobs.c.id.label("job_id"), jobs.c.lease_until)
        .add_columns(_LACKS_DATA.label("lacks_data"))
        .select_from(versions.join(models).outerjoin(jobs, _ITS_ANALYSIS))
        .where(versions.c.id.in_(ids))
        .order_by(versions.c.id.desc())
    ).all()
    found = [_version(row, sorted(names[row.id])) for row in rows]
    in_bundles = _passed_as_parts(connection, ids)
    for row, version in zip(rows, found, strict=True):
        if row.id in in_bundles and version.verdict != "failed":
            version.verdict = "passed" if in_bundles[row.id] else "failed"
        if version.derived_from and is_newer(connection, version.derived_from, version.created_at):
            version.derived_from = None
    return found


def analysis_statuses(connection: sa.Connection, ids: sa.Select[Any]) -> list[AnalysisStatus]:
    query = sa.select(versions.c.outcome, jobs.c.id.label("job_id"), jobs.c.lease_until)
    query = query.select_from(versions.outerjoin(jobs, _ITS_ANALYSIS)).where(versions.c.id.in_(ids))
    return [_status(row) for row in connection.execute(query)]


def _passed_as_parts(connection: sa.Connection, ids: Sequence[int]) -> dict[int, bool]:
    """Returns what its release's recorded verdict says of each of these versions that is a part, and has rules."""
    query = sa.select(release_parts.c.version_id, release_parts.c.name, release_parts.c.release_id)
    parts = connection.execute(query.where(release_parts.c.version_id.in_(ids))).all()
    if not parts:
        return {}
    stored = sa.select(release_verdicts.c.version_id, sa.type_coerce(release_verdicts.c.verdict, sa.Text))
    stored = stored.where(release_verdicts.c.version_id.in_({each.release_id for each in parts}))
    passed = {release_id: _passed_by_part(text) for release_id, text in connection.execute(stored)}
    return {
        each.version_id: passed[each.release_id][each.name]
        for each in parts
        if each.name in passed.get(each.release_id, ())
    }


@lru_cache(maxsize=128)  # A page of parts, or of one part's history, would decode hundreds of whole verdicts.
def _passed_by_part(verdict: str) -> dict[str, bool]:
    return msgspec.json.decode(verdict, type=BundleVerdict).passed_by_part()


def is_newer(connection: sa.Connection, address: str, than: datetime) -> bool:
    """Whether MODEL@LABEL now names a version that did not exist at that time, as after a label is used again."""
    model, label = split_address(address)
    named = sa.select(versions.c.id).join(models).where(models.c.name == model, versions.c.label == label)
    return connection.scalar(named.where(versions.c.created_at > than)) is not None


def load_version(connection: sa.Connection, version_id: int) -> Version:
    for version in load_versions(connection, [version_id]):
        return version
    raise deleted()


def pushed_fields(row: Row, alias_names: list[str]) -> dict[str, Any]:
    """Returns the fields of `Pushed`, given the row of a version or a release."""
    stored = ("commit", "branch", "pull_request", "base_branch", "build_url", "tags", "created_at")
    verdict = None if row.passed is None else "passed" if row.passed else "failed"
    return {name: getattr(row, name) for name in stored} | {"aliases": alias_names, "verdict": verdict}


def _summary(row: Row) -> Summary | None:
    if row.summary is None:
        return None
    check_format(row.format_version)
    return msgspec.json.decode(row.summary, type=Summary)


def _status(row: Any) -> AnalysisStatus:
    status: AnalysisStatus = row.outcome if row.job_id is None else "running" if row.lease_until else "queued"
    return status


def _version(row: Row, alias_names: list[str]) -> Version:
    return Version(
        model=row.name,
        version=row.label,
        status=_status(row),
        error=Failure(row.error_code, row.error_message) if row.error_code else None,
        summary=_summary(row),
        finding_counts=row.finding_counts,
        sha256=row.sha256,
        analysed_at=row.analysed_at,
        analyser_version=row.analyser_version,
        files_kept=row.files_since is not None,
        derived_from=row.derived_from,
        pushed_to=row.pushed_to,
        data_complete=None if row.analysed_at is None else not row.lacks_data,
        **pushed_fields(row, alias_names),
    )
