"""Ends a fix, and stores the model that it made as a version."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
import sqlalchemy as sa

from onnxray.db.engine import now
from onnxray.db.tables import fixes
from onnxray.modelfile.archives import Member, ModelFiles
from onnxray.registry import lookup
from onnxray.registry.core import Registry
from onnxray.registry.fixes.requests import StoredRequest
from onnxray.registry.history.pushes import Origin
from onnxray.registry.records import Failure
from onnxray.registry.versions import files
from onnxray.registry.versions.uploads import Upload, add_version
from onnxray.report.base import Record
from onnxray.report.fixes import Fix, FixOptions, Obstacle
from onnxray.report.input_sizes import InputSizes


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


def store_fix(connection: sa.Connection, fix_id: int, result: FinishedFix | Failure) -> None:
    row = connection.execute(sa.select(fixes).where(fixes.c.id == fix_id)).one()
    request = msgspec.json.decode(row.request, type=StoredRequest)
    stored_as = None
    if isinstance(result, Failure):
        fix = Fix(options=request.options, outcome="not_fixed", obstacles=[Obstacle(result.message)])
    else:
        fix = result.fix
        if result.holder is not None:
            stored_as = _add_result(connection, row.version_id, request, result.members())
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
        sizes=_still_free(lookup.version_by_id(connection, source_id).sizes, request.options),
        derived_from=source.subject,
    )
    version_id, _ = add_version(connection, upload)
    return lookup.load_version(connection, version_id).subject


def _still_free(sizes: InputSizes, options: FixOptions) -> InputSizes:
    """Returns the sizes that the source was analysed at, without those that the fix has settled."""
    if options.shapes:
        return InputSizes(values=sizes.values)
    dims = {name: size for name, size in sizes.dims.items() if name not in options.dims}
    return InputSizes(dims, {} if options.dims else sizes.shapes, sizes.values)
