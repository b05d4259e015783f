"""Fixes of stored versions: asking for one, and storing its result as a version."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
import sqlalchemy as sa

from onnxray.db.engine import now
from onnxray.db.tables import fixes, jobs
from onnxray.modelfile.archives import Member, ModelFiles
from onnxray.registry import hiding, lookup, names
from onnxray.registry.catalog import Catalog, files_dropped
from onnxray.registry.core import Registry
from onnxray.registry.errors import NotFound, deleted
from onnxray.registry.history.builds import Origin
from onnxray.registry.history.kinds import MODELS
from onnxray.registry.jobs import queue
from onnxray.registry.jobs.records import Job
from onnxray.registry.records import Failure, Page, Window
from onnxray.registry.reports.team_targets import find_target
from onnxray.registry.runs import sample_sets
from onnxray.registry.runs.requests import usual_request
from onnxray.registry.runs.version_runs import check_runner, check_size_names
from onnxray.registry.versions import files
from onnxray.registry.versions.uploads import Upload, add_version
from onnxray.report.base import Record
from onnxray.report.fixes import Fix, FixOptions, Obstacle
from onnxray.report.input_sizes import InputSizes
from onnxray.report.runs import LOCAL_RUNNER

FIX = "fix"


@dataclass(frozen=True)
class FixOrder:
    """What a caller asks for."""

    options: FixOptions
    target: str | None = None
    samples: str | None = None
    store_as: str | None = None


class StoredRequest(Record, kw_only=True):
    """An order with its defaults filled in. It is stored with the fix."""

    options: FixOptions
    target: str | None = None
    samples: str | None = None
    store_as: str
    token_pattern: str | None = None  # The models that the caller could see.


def request_of(connection: sa.Connection, fix_id: int) -> StoredRequest:
    stored = connection.scalar(sa.select(fixes.c.request).where(fixes.c.id == fix_id))
    if stored is None:
        raise NotFound("fix_not_found", "The fix has just been deleted, with its version.")
    return msgspec.json.decode(stored, type=StoredRequest)


def fix_job(fix_id: int, version_id: int) -> Job:
    return Job(FIX, "fixes", str(fix_id), version_id)


class VersionFixes:
    def __init__(self, catalog: Catalog, model: str, ref: str) -> None:
        self._catalog = catalog
        self._registry = catalog.registry
        self.version = catalog.version(model, ref)
        self.version_id = catalog.version_id(model, self.version.version)

    def page(self, window: Window) -> Page[Fix]:
        ids = self._ids()
        return Page(self._load(ids[window.span]), len(ids), window.following(len(ids)))

    def get(self, ref: str, seconds: float = 0) -> Fix:
        """Returns the fix with this id, or the latest, once it has ended or the wait is over."""
        fix_id = next((each for each in self._ids() if ref in (str(each), names.LATEST)), None)
        if fix_id is None:
            message = f"{self.version.subject} has no fix {ref[:200]!r}. POST to its fixes to start one."
            raise NotFound("fix_not_found", message)
        if seconds:
            queue.wait_for(self._registry, fix_job(fix_id, self.version_id), self._catalog.waiter, seconds)
        for fix in self._load([fix_id]):
            return fix
        raise deleted()

    def start(self, order: FixOrder) -> int:
        """Queues a fix, and returns its id."""
        store_as = order.store_as or f"{self.version.model}-fixed"
        MODELS.check_names(self._catalog.access, store_as)
        check_runner(self._registry.settings, LOCAL_RUNNER)  # A fix is verified by running it.
        interface = self._catalog.report(self.version.model, self.version.version).version.summary
        assert interface is not None
        check_size_names(
            InputSizes(order.options.dims, order.options.shapes), interface, self.version.subject
        )
        if order.target is not None:
            find_target(self._registry, order.target)
        queue.check_room(self._registry, "fixes")
        with self._registry.write() as connection:
            version = MODELS.by_id(connection, self.version_id, lock=True)
            if version.files_since is None:
                raise files_dropped()
            samples = order.samples and usual_request(connection, version, samples=order.samples).samples
            if samples:
                found = sample_sets.require_set(connection, version.model_id, samples)
                sample_sets.check_fits(found, interface, self.version.subject)
            request = StoredRequest(
                options=order.options,
                target=order.target,
                samples=samples or None,
                store_as=store_as,
                token_pattern=self._catalog.access.pattern,
            )
            insert = sa.insert(fixes).values(
                version_id=version.id,
                request=msgspec.json.encode(request).decode(),
                created_at=now(connection),
            )
            fix_id: int = connection.execute(insert.returning(fixes.c.id)).scalar_one()
            queue.enqueue(connection, fix_job(fix_id, self.version_id))
        return fix_id

    def store_as(self, fix: Fix) -> str | None:
        """Returns the model that the fix was asked to add a version to, if the caller may see it."""
        assert fix.id is not None
        with self._registry.database.read() as connection:
            return hiding.visible_address(self._catalog.access, request_of(connection, fix.id).store_as)

    def _ids(self) -> list[int]:
        own = sa.select(fixes.c.id).where(fixes.c.version_id == self.version_id)
        with self._registry.database.read() as connection:
            return list(connection.scalars(own.order_by(fixes.c.id.desc())))

    def _load(self, ids: list[int]) -> list[Fix]:
        its_job = (jobs.c.kind == FIX) & (jobs.c.key == sa.cast(fixes.c.id, sa.Text))
        query = sa.select(fixes, jobs.c.lease_until).select_from(fixes.outerjoin(jobs, its_job))
        with self._registry.database.read() as connection:
            rows = connection.execute(query.where(fixes.c.id.in_(ids)).order_by(fixes.c.id.desc())).all()
            found = [_without_stale_result(connection, _fix(row)) for row in rows]
        return [hiding.visible_fix(self._catalog.access, fix) for fix in found]


def _without_stale_result(connection: sa.Connection, fix: Fix) -> Fix:
    """Clears `stored_as` once the result has been deleted and its label names another version."""
    if fix.stored_as and fix.ended_at and lookup.is_newer(connection, fix.stored_as, fix.ended_at):
        return msgspec.structs.replace(fix, stored_as=None)
    return fix


def _fix(row: lookup.Row) -> Fix:
    if row.result is not None:
        return msgspec.json.decode(row.result, type=Fix)
    request = msgspec.json.decode(row.request, type=StoredRequest)
    return Fix(
        id=row.id,
        status="running" if row.lease_until else "queued",
        options=request.options,
        target=request.target,
        samples=request.samples,
        created_at=row.created_at,
    )


class WrittenFile(Record):
    path: str  # In the job's folder.
    size: int
    sha256: str


class FinishedFix(Record):
    fix: Fix
    files: list[WrittenFile]  # The model first. Empty if it was not fixed.
    holder: str | None = None  # Of the files, once they are in storage.

    def members(self) -> list[Member]:
        return [Member(Path(each.path).name, Path(each.path), each.size, each.sha256) for each in self.files]


@contextmanager
def in_storage(registry: Registry, finished: FinishedFix) -> Iterator[FinishedFix]:
    """Puts the fix's files into storage under a hold, which `store_fix` turns into a version."""
    if not finished.files:
        yield finished
        return
    with files.stored(registry, finished.members()) as holder:
        yield msgspec.structs.replace(finished, holder=holder)


def lock_result_model(connection: sa.Connection, fix_id: int, result: FinishedFix | Failure) -> None:
    """Locks the model that `store_fix` will add a version to, if the fix has one to add and still exists."""
    if isinstance(result, FinishedFix) and result.holder is not None:
        with suppress(NotFound):
            MODELS.lock_or_create_owner(connection, request_of(connection, fix_id).store_as)


def store_fix(connection: sa.Connection, fix_id: int, result: FinishedFix | Failure) -> None:
    row = connection.execute(sa.select(fixes).where(fixes.c.id == fix_id)).one()
    request = msgspec.json.decode(row.request, type=StoredRequest)
    stored_as = None
    if isinstance(result, Failure):
        fix = Fix(options=request.options, outcome="not_fixed", obstacles=[Obstacle(result.message)])
    else:
        fix = result.fix
        if result.holder is not None:
            applied = msgspec.structs.replace(
                request, options=fix.options
            )  # An engine may have needed fixed sizes.
            stored_as = _add_result(connection, row.version_id, applied, result.members())
            files.keep(connection, result.holder)
    fix = msgspec.structs.replace(
        fix,
        id=fix_id,
        target=request.target,
        samples=request.samples,
        stored_as=stored_as,
        created_at=row.created_at,
        ended_at=now(connection),
    )
    connection.execute(
        sa.update(fixes).where(fixes.c.id == fix_id).values(result=msgspec.json.encode(fix).decode())
    )


def _add_result(
    connection: sa.Connection, source_id: int, request: StoredRequest, members: list[Member]
) -> str:
    """Returns the new version's MODEL@LABEL. It belongs to the same commit and branch as its source."""
    source = lookup.load_version(connection, source_id)
    upload = Upload(
        model=request.store_as,
        content=ModelFiles(members[0], members[1:]),
        commit=source.commit,
        origin=Origin(branch=source.branch, pull_request=source.pull_request, base_branch=source.base_branch),
        build_url=source.build_url,
        tags=source.tags,
        sizes=_still_free(MODELS.by_id(connection, source_id).sizes, request.options),
        derived_from=source.subject,
        token_pattern=request.token_pattern,
    )
    version_id, _ = add_version(connection, upload)
    return lookup.load_version(connection, version_id).subject


def _still_free(sizes: InputSizes, options: FixOptions) -> InputSizes:
    """Returns the sizes that the source was analysed at, without those that the fix has settled."""
    if options.shapes:
        return InputSizes(values=sizes.values)
    dims = {name: size for name, size in sizes.dims.items() if name not in options.dims}
    return InputSizes(dims, {} if options.dims else sizes.shapes, sizes.values)
