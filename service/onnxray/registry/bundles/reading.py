"""Reads bundles and their releases, as far as the caller's token lets it."""

import time
from collections.abc import Callable, Iterable
from datetime import datetime
from typing import TypeVar, cast

import msgspec
import sqlalchemy as sa

from onnxray.compare import Diff
from onnxray.db.tables import bundles, release_parts, releases
from onnxray.gate.bundles.changes import BundleDiff, diff_bundles
from onnxray.gate.bundles.contents import Contents
from onnxray.registry.bundles import lookup
from onnxray.registry.catalog import Catalog, search_owners
from onnxray.registry.errors import Conflict
from onnxray.registry.history import aliases
from onnxray.registry.history.kinds import BUNDLES, MODELS
from onnxray.registry.lookup import Row, analysis_statuses, load_versions, pushed_fields
from onnxray.registry.records import AnalysisStatus, Page, Pushed, Version, Window
from onnxray.registry.reports.diffs import StoredDiff
from onnxray.report.base import Record
from onnxray.report.findings import Finding

T = TypeVar("T")


class BundlePart(Version):
    """An ordinary version, of the model BUNDLE.PART."""

    part: str
    path: str  # Of its model file, in the bundle's folder.


class Release(Pushed):
    """A version of a bundle: several models that were released together."""

    bundle: str
    version: str
    status: AnalysisStatus  # "failed" once one part has failed, and "succeeded" once all have.
    parts: list[BundlePart]
    file_bytes: int  # A data file that parts share counts once.
    findings: list[Finding] | None  # Of the whole. None until every part has a report.

    @property
    def subject(self) -> str:
        return f"{self.bundle}@{self.version}"

    @property
    def pending(self) -> bool:
        return self.status in ("queued", "running")


class ReleaseOutline(Pushed):
    """A release as a row of a table shows it, for which no part's summary is read."""

    version: str
    status: AnalysisStatus
    part_count: int
    file_bytes: int

    @property
    def pending(self) -> bool:
        return self.status in ("queued", "running")


class Bundle(Record):
    name: str
    version_count: int
    latest: str | None  # The newest version's label.
    aliases: dict[str, str]  # Each one's version label.
    has_policy: bool
    created_at: datetime
    updated_at: datetime  # Of its last upload.


def list_bundles(catalog: Catalog, window: Window, q: str | None) -> Page[Bundle]:
    """The one with the newest upload comes first. `q` is part of the name, in any case."""
    with catalog.registry.database.read() as connection:
        rows, total = search_owners(connection, catalog.access, BUNDLES, window, q)
        return Page([_bundle(connection, row) for row in rows], total, window.following(total))


def get_bundle(catalog: Catalog, name: str) -> Bundle:
    with catalog.registry.database.read() as connection:
        return _bundle(connection, BUNDLES.find_owner(connection, catalog.access, name))


def list_releases(catalog: Catalog, name: str, window: Window, branch: str | None) -> Page[Release]:
    """Newest first."""
    return _list(catalog, name, window, branch, lambda connection, row: load_release(connection, name, row))


def list_outlines(catalog: Catalog, name: str, window: Window, branch: str | None) -> Page[ReleaseOutline]:
    """Newest first."""
    return _list(catalog, name, window, branch, _outline)


def get_outline(catalog: Catalog, name: str, ref: str) -> ReleaseOutline:
    with catalog.registry.database.read() as connection:
        return _outline(connection, BUNDLES.locate(connection, catalog.access, name, ref))


def _list(
    catalog: Catalog, name: str, window: Window, branch: str | None, load: Callable[[sa.Connection, Row], T]
) -> Page[T]:
    with catalog.registry.database.read() as connection:
        bundle = BUNDLES.find_owner(connection, catalog.access, name)
        query = sa.select(releases).where(releases.c.bundle_id == bundle.id)
        if branch:
            query = query.where(
                (releases.c.branch == branch) | releases.c.id.in_(BUNDLES.pushed_again(branch))
            )
        total = connection.execute(sa.select(sa.func.count()).select_from(query.subquery())).scalar_one()
        query = query.order_by(releases.c.id.desc()).limit(window.limit).offset(window.offset)
        rows = connection.execute(query).all()
        return Page([load(connection, row) for row in rows], total, window.following(total))


def get_release(catalog: Catalog, name: str, ref: str) -> Release:
    with catalog.registry.database.read() as connection:
        return load_release(connection, name, BUNDLES.locate(connection, catalog.access, name, ref))


def latest_paths(catalog: Catalog, name: str) -> set[str]:
    """Returns the paths of the newest release's parts. The bundle need not exist."""
    bundle_id = sa.select(bundles.c.id).where(bundles.c.name == name).scalar_subquery()
    query = sa.select(release_parts.c.path).where(release_parts.c.release_id == BUNDLES.latest_id(bundle_id))
    with catalog.registry.database.read() as connection:
        return set(connection.scalars(query))


def bundle_of(catalog: Catalog, version: Version) -> str | None:
    """Returns the name of the bundle that has this version as a part, if the caller may see one."""
    query = sa.select(bundles.c.name).select_from(release_parts.join(releases).join(bundles))
    with catalog.registry.database.read() as connection:
        version_id = MODELS.locate(connection, catalog.access, version.model, version.version).id
        own = release_parts.c.version_id == version_id
        name: str | None = connection.scalar(query.where(own, catalog.access.visible_bundles()))
    return name


def wait(catalog: Catalog, release: Release, seconds: float) -> Release:
    """Returns the release once its analyses have ended, or as it stands when the wait is over."""
    if not seconds or not release.pending:
        return release
    deadline = time.monotonic() + seconds
    for part in release.parts:
        if catalog.wait(part, max(deadline - time.monotonic(), 0)).status != "succeeded":
            break
    return get_release(catalog, release.bundle, release.version)


def diff_releases(catalog: Catalog, bundle: str, base_ref: str, head_ref: str) -> BundleDiff:
    """Returns the diff of two releases, made from the stored diffs of their parts."""
    with catalog.registry.database.read() as connection:
        rows = [BUNDLES.locate(connection, catalog.access, bundle, ref) for ref in (base_ref, head_ref)]
        base, head = (load_contents(connection, bundle, row) for row in rows)
        before, after = (lookup.part_versions(connection, row.id) for row in rows)
    diffs = {}
    for part, version in after.items():
        if part in before and before[part].fingerprint != version.fingerprint:
            reports = (catalog.report(f"{bundle}.{part}", side.label) for side in (base, head))
            diffs[part] = cast(Diff, StoredDiff(*reports).digest())  # No nodes or weights are listed.
    return diff_bundles(base, head, diffs)


def load_release(connection: sa.Connection, name: str, row: Row) -> Release:
    parts = _parts(connection, name, row)
    contents = _contents(row, parts)
    return Release(
        bundle=name,
        version=row.label,
        status=_status(part.status for part in parts),
        parts=parts,
        file_bytes=row.file_bytes,
        findings=contents.misfit_findings() + contents.size_findings() if contents else None,
        **pushed_fields(row, [alias.name for alias in aliases.pointing_at(connection, BUNDLES, row)]),
    )


def _outline(connection: sa.Connection, row: Row) -> ReleaseOutline:
    parts = sa.select(release_parts.c.version_id).where(release_parts.c.release_id == row.id)
    statuses = analysis_statuses(connection, parts)
    return ReleaseOutline(
        version=row.label,
        status=_status(statuses),
        part_count=len(statuses),
        file_bytes=row.file_bytes,
        **pushed_fields(row, [alias.name for alias in aliases.pointing_at(connection, BUNDLES, row)]),
    )


def load_contents(connection: sa.Connection, name: str, row: Row) -> Contents:
    """Returns what rules and diffs read of a release. Raises Conflict unless every part has a report."""
    parts = _parts(connection, name, row)
    if contents := _contents(row, parts):
        return contents
    for part in parts:
        if part.summary is None and part.error is not None:
            raise Conflict("analysis_failed", f"{part.subject} has no report. {part.error.message}")
    raise Conflict(
        "analysis_pending", f"{name}@{row.label} is still being analysed. GET it with wait=60 first."
    )


def _contents(row: Row, parts: list[BundlePart]) -> Contents | None:
    summaries = {part.part: part.summary for part in parts if part.summary is not None}
    if len(summaries) < len(parts):
        return None
    branch = row.pushed_to or row.branch
    return Contents(
        row.label, row.fingerprint, row.file_bytes, summaries, row.unused_sizes, row.commit, branch
    )


def _parts(connection: sa.Connection, name: str, release: Row) -> list[BundlePart]:
    query = sa.select(release_parts).where(release_parts.c.release_id == release.id)
    rows = {f"{name}.{row.name}": row for row in connection.execute(query)}
    parts = [
        BundlePart(**msgspec.structs.asdict(each), part=rows[each.model].name, path=rows[each.model].path)
        for each in load_versions(connection, [row.version_id for row in rows.values()])
    ]
    return sorted(parts, key=lambda part: part.part)


def _status(of_parts: Iterable[AnalysisStatus]) -> AnalysisStatus:
    statuses = set(of_parts)
    if "failed" in statuses:
        return "failed"
    return statuses.pop() if len(statuses) == 1 else "running"


def _bundle(connection: sa.Connection, row: Row) -> Bundle:
    own = releases.c.bundle_id == row.id
    newest = sa.select(releases.c.label).where(own).order_by(releases.c.id.desc()).limit(1)
    return Bundle(
        name=row.name,
        version_count=connection.execute(sa.select(sa.func.count(releases.c.id)).where(own)).scalar_one(),
        latest=connection.scalar(newest),
        aliases={
            alias.alias: alias.version for alias in aliases.by_owner(connection, BUNDLES, [row.id])[row.id]
        },
        has_policy=row.policy is not None,
        created_at=row.created_at,
        updated_at=row.updated_at,
    )
