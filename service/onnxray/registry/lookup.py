"""From names to rows. A model outside the token's pattern is, here and so everywhere, a model that is absent."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import msgspec
import sqlalchemy as sa

from onnxray.db.tables import aliases, jobs, models, search_terms, versions
from onnxray.registry.access.rights import Access
from onnxray.registry.errors import NotFound, deleted
from onnxray.registry.jobs.records import ANALYSIS
from onnxray.registry.names import LATEST
from onnxray.registry.records import AnalysisStatus, Failure, Version
from onnxray.registry.search import terms
from onnxray.report.document import check_format
from onnxray.report.structure import Summary

Row = sa.Row[Any]

_LACKS_DATA = sa.exists().where(
    search_terms.c.term == terms.term("finding", "missing_external_data"),
    search_terms.c.version_id == versions.c.id,
)


def find_model(connection: sa.Connection, access: Access, name: str, *, lock: bool = False) -> Row:
    """Changes to a model's versions and aliases take turns by locking its row.

    The lock leaves the row's key free. A worker that holds a version and updates it twice makes PostgreSQL check
    the version's foreign key, and that must not wait for someone who holds the model and waits for the version.
    """
    query = sa.select(models).where(models.c.name == name, access.visible())
    row = connection.execute(query.with_for_update(key_share=True) if lock else query).first()
    if row is None:
        raise NotFound("model_not_found", f"There is no model {name[:200]!r}. Its first upload creates it.")
    return row


def find_version(connection: sa.Connection, model: Row, ref: str, *, lock: bool = False) -> Row:
    row = version_by_ref(connection, model.id, ref, lock=lock)
    if row is None:
        raise NotFound(
            "version_not_found",
            f"{model.name} has no version {ref[:200]!r}. Give a version's label, an alias, or {LATEST}.",
        )
    return row


def locate(connection: sa.Connection, access: Access, name: str, ref: str, *, lock: bool = False) -> Row:
    return find_version(connection, find_model(connection, access, name, lock=lock), ref, lock=lock)


def version_by_ref(connection: sa.Connection, model_id: int, ref: str, *, lock: bool = False) -> Row | None:
    if ref == LATEST:
        return version_where(connection, versions.c.id == latest_id(model_id), lock=lock)
    aliased = sa.select(aliases.c.version_id).where(aliases.c.model_id == model_id, aliases.c.name == ref)
    return version_by_label(connection, model_id, ref, lock=lock) or version_where(
        connection, versions.c.id == aliased.scalar_subquery(), lock=lock
    )


def version_by_label(
    connection: sa.Connection, model_id: int, label: str, *, lock: bool = False
) -> Row | None:
    return version_where(
        connection, (versions.c.model_id == model_id) & (versions.c.label == label), lock=lock
    )


def version_by_id(connection: sa.Connection, version_id: int, *, lock: bool = False) -> Row:
    row = version_where(connection, versions.c.id == version_id, lock=lock)
    if row is None:
        raise deleted()
    return row


def version_where(
    connection: sa.Connection, condition: sa.ColumnElement[bool], *, lock: bool = False
) -> Row | None:
    query = sa.select(versions).where(condition)
    return connection.execute(query.with_for_update() if lock else query).first()


def latest_id(model_id: int | sa.ColumnElement[int]) -> sa.ScalarSelect[int]:
    newer = versions.alias()
    # Ordering by both columns keeps the planner on their index, and off a walk down every model's versions.
    query = sa.select(newer.c.id).where(newer.c.model_id.between(model_id, model_id))
    return query.order_by(newer.c.model_id.desc(), newer.c.id.desc()).limit(1).scalar_subquery()


def load_versions(connection: sa.Connection, ids: Sequence[int]) -> list[Version]:
    """Newest first."""
    names: dict[int, list[str]] = defaultdict(list)
    aliased = sa.select(aliases.c.version_id, aliases.c.name).where(aliases.c.version_id.in_(ids))
    for version_id, name in connection.execute(aliased):
        names[version_id].append(name)
    its_analysis = (jobs.c.version_id == versions.c.id) & (jobs.c.kind == ANALYSIS)
    rows = connection.execute(
        sa.select(versions, models.c.name, jobs.c.id.label("job_id"), jobs.c.lease_until)
        .add_columns(_LACKS_DATA.label("lacks_data"))
        .select_from(versions.join(models).outerjoin(jobs, its_analysis))
        .where(versions.c.id.in_(ids))
        .order_by(versions.c.id.desc())
    ).all()
    return [_version(row, sorted(names[row.id])) for row in rows]


def load_version(connection: sa.Connection, version_id: int) -> Version:
    for version in load_versions(connection, [version_id]):
        return version
    raise deleted()


def _summary(row: Row) -> Summary | None:
    if row.summary is None:
        return None
    check_format(row.format_version)
    return msgspec.json.decode(row.summary, type=Summary)


def _version(row: Row, alias_names: list[str]) -> Version:
    status: AnalysisStatus = row.outcome if row.job_id is None else "running" if row.lease_until else "queued"
    return Version(
        model=row.name,
        version=row.label,
        status=status,
        error=Failure(row.error_code, row.error_message) if row.error_code else None,
        summary=_summary(row),
        finding_counts=row.finding_counts,
        sha256=row.sha256,
        commit=row.commit,
        branch=row.branch,
        build_url=row.build_url,
        tags=row.tags,
        aliases=alias_names,
        created_at=row.created_at,
        analysed_at=row.analysed_at,
        analyser_version=row.analyser_version,
        files_kept=row.files_since is not None,
        pull_request=row.pull_request,
        base_branch=row.base_branch,
        derived_from=row.derived_from,
        pushed_to=row.pushed_to,
        data_complete=None if row.analysed_at is None else not row.lacks_data,
        verdict=None if row.passed is None else "passed" if row.passed else "failed",
    )
