"""Everything that a caller can read, as far as its token lets it."""

from dataclasses import replace
from typing import IO

import sqlalchemy as sa

from onnxray.db.tables import models, version_files
from onnxray.registry import lookup
from onnxray.registry.access import Access
from onnxray.registry.core import Registry
from onnxray.registry.errors import Conflict, Gone, Invalid, NotFound
from onnxray.registry.history import aliases
from onnxray.registry.history.kinds import MODELS, History
from onnxray.registry.jobs import queue
from onnxray.registry.names import split_address
from onnxray.registry.records import Alias, HistoryPoint, Model, Page, UploadedFile, Version, Window
from onnxray.registry.reports import analyses, team_targets, team_verdicts
from onnxray.registry.reports.stored import StoredReport
from onnxray.registry.search import VersionQuery, find_version_ids
from onnxray.registry.waiting import Waiter, wait_until
from onnxray.storage import MissingFileError
from onnxray.targets import builtin_targets

_SETTLE_SECONDS = 2.0


class Catalog:
    """Methods raise NotFound for what is absent or outside the token's pattern. Lists are newest first."""

    def __init__(self, registry: Registry, access: Access, waiter: Waiter = wait_until) -> None:
        self.registry = registry
        self.access = access
        self.waiter = waiter

    def models(self, window: Window, q: str | None = None) -> Page[Model]:
        """`q` is part of the name, in any case."""
        with self.registry.database.read() as connection:
            rows, total = search_owners(connection, self.access, MODELS, window, q)
            return Page(_models(connection, rows), total, window.following(total))

    def model(self, name: str) -> Model:
        with self.registry.database.read() as connection:
            return _models(connection, [MODELS.find_owner(connection, self.access, name)])[0]

    def aliases(self, model: str) -> list[Alias]:
        return aliases.list_aliases(self.registry, self.access, MODELS, model)

    def versions(self, model: str | None, query: VersionQuery, window: Window) -> Page[Version]:
        """Of one model, or of all."""
        settled = self._settle(query.target)
        with self.registry.database.read() as connection:
            model_id = None if model is None else MODELS.find_owner(connection, self.access, model).id
            ids = find_version_ids(connection, self.access, model_id, query, window)
            items = lookup.load_versions(connection, ids.items)
        return Page(items, ids.total, ids.next, ids.total_complete and settled)

    def history(self, model: str, query: VersionQuery, window: Window) -> Page[HistoryPoint]:
        page = self.versions(model, replace(query, analysed=True), window)
        return Page(list(map(_point, page.items)), page.total, page.next, page.total_complete)

    def version(self, model: str, ref: str) -> Version:
        with self.registry.database.read() as connection:
            return lookup.load_version(connection, MODELS.locate(connection, self.access, model, ref).id)

    def version_at(self, address: str, *, beside: str) -> Version:
        """Returns MODEL@REF. A bare REF is of the model `beside`, or else a model's name for its latest version."""
        if "@" not in address[1:]:
            try:
                return self.version(beside, address.removeprefix("@"))
            except NotFound as no_such_ref:
                with self.registry.database.read() as connection:
                    named = sa.exists().where(models.c.name == address, self.access.visible())
                    if not connection.scalar(sa.select(named)):
                        raise no_such_ref
        return self.version(*split_address(address))

    def pair(self, base: str, head: str) -> tuple[Version, Version]:
        """Returns the two sides of a diff. If one is MODEL@REF, the other may be a bare REF of that model."""
        for full in (base, head):
            if "@" in full[1:]:
                model, _ = split_address(full)
                return self.version_at(base, beside=model), self.version_at(head, beside=model)
        return self.version(*split_address(base)), self.version(*split_address(head))

    def version_id(self, model: str, ref: str) -> int:
        """Returns the id of the version's row, which stays the same when an alias moves."""
        with self.registry.database.read() as connection:
            return int(MODELS.locate(connection, self.access, model, ref).id)

    def wait(self, version: Version, seconds: float) -> Version:
        """Returns the version once its analysis has ended, or as it stands when the wait is over."""
        if not seconds or not version.pending:
            return version
        version_id = self.version_id(version.model, version.version)
        queue.wait_for(self.registry, analyses.analysis_job(version_id), self.waiter, seconds)
        with self.registry.database.read() as connection:
            return lookup.load_version(connection, version_id)

    def report(self, model: str, ref: str) -> StoredReport:
        """Raises Conflict if the version has none."""
        with self.registry.database.read() as connection:
            version_id = MODELS.locate(connection, self.access, model, ref).id
            version = lookup.load_version(connection, version_id)
        subject = version.subject
        if version.summary is not None:
            return StoredReport(self.registry, self.waiter, version_id, version)
        if version.error is not None:
            raise Conflict("analysis_failed", f"{subject} has no report. {version.error.message}")
        raise Conflict("analysis_pending", f"{subject} is still {version.status}. GET it with wait=60 first.")

    def files(self, model: str, ref: str) -> list[UploadedFile]:
        """The model file first."""
        with self.registry.database.read() as connection:
            return files_of(connection, MODELS.locate(connection, self.access, model, ref).id)

    def open_file(self, model: str, ref: str, path: str) -> tuple[UploadedFile, IO[bytes]]:
        with self.registry.database.read() as connection:
            version = MODELS.locate(connection, self.access, model, ref)
            files = files_of(connection, version.id)
        file = next((file for file in files if file.path == path), None)
        if file is None:
            raise NotFound("file_not_found", f"This version has no such file. Its model is {files[0].path}.")
        if version.files_since is None:
            raise files_dropped()
        try:
            return file, self.registry.storage.open(file.sha256)
        except MissingFileError:
            raise Gone("file_missing", "Storage no longer has this file. Upload it again.") from None

    def _settle(self, target: str | None) -> bool:
        if target is None or target in builtin_targets():
            return True
        try:
            team_targets.find_target(self.registry, target)
        except NotFound as error:
            raise Invalid("invalid_parameter", error.detail) from None
        return team_verdicts.settle(self.registry, _SETTLE_SECONDS, target)


def search_owners(
    connection: sa.Connection, access: Access, history: History, window: Window, q: str | None
) -> tuple[list[lookup.Row], int]:
    """Returns a page of the models or bundles with `q` in their names, the newest upload first, and their count."""
    columns = history.owners.c
    wanted = [history.visible(access), *([columns.name.icontains(q, autoescape=True)] if q else [])]
    total = connection.execute(sa.select(sa.func.count(columns.id)).where(*wanted)).scalar_one()
    query = sa.select(history.owners).where(*wanted).order_by(columns.updated_at.desc(), columns.id.desc())
    return list(connection.execute(query.limit(window.limit).offset(window.offset))), total


def files_of(connection: sa.Connection, version_id: int) -> list[UploadedFile]:
    query = sa.select(version_files).where(version_files.c.version_id == version_id)
    rows = connection.execute(query.order_by(version_files.c.position))
    return [UploadedFile(row.path, "data" if row.position else "model", row.size, row.sha256) for row in rows]


def files_dropped() -> Gone:
    return Gone(
        "files_dropped", "Retention has dropped this version's files. Upload them under its label again."
    )


def _models(connection: sa.Connection, rows: list[lookup.Row]) -> list[Model]:
    ids = [row.id for row in rows]
    newest = connection.scalars(sa.select(MODELS.latest_id(models.c.id)).where(models.c.id.in_(ids))).all()
    latest = {version.model: version for version in lookup.load_versions(connection, newest)}
    named = aliases.by_owner(connection, MODELS, ids)
    return [
        Model(
            name=row.name,
            version_count=row.version_count,
            latest=latest.get(row.name),
            aliases={alias.alias: alias.version for alias in named[row.id]},
            has_policy=row.policy is not None,
            created_at=row.created_at,
            updated_at=row.updated_at,
        )
        for row in rows
    ]


def _point(version: Version) -> HistoryPoint:
    fields = HistoryPoint.__struct_fields__
    return HistoryPoint(
        *(getattr(version if hasattr(version, name) else version.summary, name) for name in fields)
    )
