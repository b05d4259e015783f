"""Turns the received parts into a release. One transaction stores it with all of them, so none is ever half there."""

import hashlib
from dataclasses import dataclass, field, replace

import msgspec
import sqlalchemy as sa

from onnxray.db.engine import now, upsert
from onnxray.db.tables import (
    bundles,
    release_branches,
    release_parts,
    releases,
    versions,
)
from onnxray.modelfile.parts import PartFiles
from onnxray.registry import names
from onnxray.registry.access.rights import Access
from onnxray.registry.bundles import edits, lookup, reading
from onnxray.registry.bundles.records import Release
from onnxray.registry.bundles.sizes import sizes_for_part, unused_names
from onnxray.registry.core import Registry
from onnxray.registry.errors import Conflict
from onnxray.registry.gates import pushes
from onnxray.registry.gates.baselines import Baselines
from onnxray.registry.gates.histories import BUNDLES
from onnxray.registry.gates.pushes import Origin
from onnxray.registry.lookup import Row, version_by_id, version_by_ref
from onnxray.registry.versions import completion, files, labels, uploads
from onnxray.registry.versions import edits as version_edits
from onnxray.registry.versions.replacements import describe_replacement
from onnxray.report.input_sizes import InputSizes


@dataclass(frozen=True)
class ReleaseUpload:
    bundle: str
    parts: dict[str, PartFiles]
    label: str | None = None
    commit: str | None = None
    origin: Origin = field(default_factory=Origin)
    build_url: str | None = None
    tags: dict[str, str] = field(default_factory=dict)
    sizes: InputSizes = field(default_factory=InputSizes)
    run: bool = True

    @property
    def fingerprint(self) -> str:
        parts = sorted((name, uploads.fingerprint_of(part.content)) for name, part in self.parts.items())
        return hashlib.sha256(msgspec.json.encode(parts)).hexdigest()

    @property
    def file_bytes(self) -> int:
        by_path = {path: size for part in self.parts.values() for path, size in part.bytes_by_path.items()}
        return sum(by_path.values())

    def unused(self, sizes: InputSizes) -> list[str]:
        return unused_names(sizes, [part.input_names for part in self.parts.values()])


def check_names(access: Access, bundle: str, label: str | None = None) -> None:
    names.check_model_name(bundle, "A bundle's name")
    access.require_bundle(bundle)
    if label is not None:
        names.check_label(label)


def accept(registry: Registry, access: Access, upload: ReleaseUpload) -> tuple[Release, bool]:
    """Returns the release, and whether it is new. By then its files and its parts' jobs are durable."""
    check_names(access, upload.bundle, upload.label)
    members = [file for part in upload.parts.values() for file in part.content.files]
    with files.stored(registry, members) as holder, registry.write() as connection:
        bundle = edits.lock_or_create_bundle(connection, upload.bundle)
        model_ids = [_lock_model(connection, bundle, part) for part in upload.parts]
        earlier = _earlier(connection, bundle, upload)
        created = earlier is None or earlier.fingerprint != upload.fingerprint
        if earlier is not None and not created:
            release = _repeat(connection, earlier, upload)
        else:
            label = upload.label or _next_label(connection, bundle, model_ids)
            release = _create(connection, bundle, upload, label, earlier if upload.label else None)
        for part in upload.parts:
            _add_part(connection, release, upload, part)
        files.keep(connection, holder)
        shown = reading.load_release(connection, upload.bundle, release)
    if earlier is not None and not created and earlier.sizes != release.sizes:
        shown.replaced = describe_replacement(shown.subject, None, earlier.sizes, release.sizes)
    return shown, created


def _lock_model(connection: sa.Connection, bundle: Row, part: str) -> int:
    """Returns the id of a part's model. Dots can make two bundles want one, as "a" and "a.b" do with "a.b.c"."""
    model = version_edits.lock_or_create_model(connection, f"{bundle.name}.{part}")
    users = sa.select(bundles.c.name).select_from(release_parts.join(versions).join(releases).join(bundles))
    users = users.where(versions.c.model_id == model.id, bundles.c.id != bundle.id)
    if connection.scalar(users.limit(1)) is not None:
        raise Conflict(
            "name_taken", f"{model.name} is a part of another bundle. Rename the file or the bundle."
        )
    return int(model.id)


def _earlier(connection: sa.Connection, bundle: Row, upload: ReleaseUpload) -> Row | None:
    """Returns the release that this upload may be a retry of."""
    if upload.label:
        return lookup.release_by_label(connection, bundle.id, upload.label)
    return pushes.same_build(connection, BUNDLES, bundle.id, upload.commit, upload.fingerprint, upload.origin)


def _repeat(connection: sa.Connection, release: Row, upload: ReleaseUpload) -> Row:
    """The same bytes again may bring another branch, or other sizes."""
    if branch := pushes.later_branch(release, upload.origin):
        insert = upsert(connection, release_branches).values(version_id=release.id, branch=branch)
        connection.execute(insert.on_conflict_do_nothing())
    pushed = pushes.repeated_push(release, upload.origin, now(connection))
    edits.update_release(connection, release.id, **pushed)
    if upload.sizes:
        edits.update_release(
            connection, release.id, sizes=upload.sizes, unused_sizes=upload.unused(upload.sizes)
        )
    return lookup.release_by_id(connection, release.id)


def _create(
    connection: sa.Connection, bundle: Row, upload: ReleaseUpload, label: str, replaced: Row | None
) -> Row:
    moved_aliases = [] if replaced is None else _free_label(connection, bundle, replaced, upload)
    labels.check_label_is_free(connection, BUNDLES, bundle, label)
    before = Baselines(connection, BUNDLES).predecessor(bundle.id, upload.origin)
    sizes = upload.sizes or (before.sizes.without(before.unused_sizes) if before else InputSizes())
    time = now(connection)
    insert = sa.insert(releases).values(
        bundle_id=bundle.id,
        label=label,
        fingerprint=upload.fingerprint,
        file_bytes=upload.file_bytes,
        commit=upload.commit,
        **pushes.first_push(upload.origin),
        build_url=upload.build_url,
        tags=upload.tags,
        sizes=sizes,
        unused_sizes=upload.unused(sizes),
        created_at=time,
    )
    release = connection.execute(insert.returning(releases)).one()
    labels.restore_aliases(connection, BUNDLES, moved_aliases, release.id)
    next_number = labels.next_number_after(bundle, label, upload.commit)
    edits.update_bundle(connection, bundle.id, next_number=next_number, updated_at=time)
    return release


def _add_part(connection: sa.Connection, release: Row, upload: ReleaseUpload, name: str) -> None:
    """Stores a part as a version with the release's label, or repeats its upload."""
    part = upload.parts[name]
    sizes = sizes_for_part(release.sizes, part.input_names, release.unused_sizes)
    own_upload = uploads.Upload(
        f"{upload.bundle}.{name}",
        part.content,
        label=release.label,
        commit=upload.commit,
        origin=replace(upload.origin, gated=False),  # The verdict will be the release's.
        build_url=upload.build_url,
        tags=upload.tags,
        sizes=sizes,
        run=upload.run,
    )
    version_id, _ = uploads.add_version(connection, own_upload)
    version = version_by_id(connection, version_id)
    if version.sizes != sizes:  # Given none, it has inherited its model's, and only the release's count.
        version_edits.requeue(connection, version, sizes)
    row = {"release_id": release.id, "name": name, "path": part.path, "version_id": version_id}
    connection.execute(upsert(connection, release_parts).values(row).on_conflict_do_nothing())


def _next_label(connection: sa.Connection, bundle: Row, model_ids: list[int]) -> str:
    """Returns the next number that is free in the bundle, and in models that were also pushed to alone."""
    number = bundle.next_number
    while lookup.release_by_ref(connection, bundle.id, str(number)) or any(
        version_by_ref(connection, model_id, str(number)) for model_id in model_ids
    ):
        number += 1
    return str(number)


def _completes(connection: sa.Connection, release: Row, upload: ReleaseUpload) -> bool:
    """Whether each part is as it was, or brings data that it lacked."""
    stored = lookup.part_versions(connection, release.id)
    return stored.keys() == upload.parts.keys() and all(
        stored[name].fingerprint == uploads.fingerprint_of(part.content)
        or completion.completes(connection, stored[name], part.content)
        for name, part in upload.parts.items()
    )


def _free_label(connection: sa.Connection, bundle: Row, release: Row, upload: ReleaseUpload) -> list[Row]:
    """Makes way for other bytes under the label, and returns the aliases that pointed there."""
    if not (edits.has_failed(connection, release) or _completes(connection, release, upload)):
        raise Conflict(
            "version_exists",
            f"{bundle.name}@{release.label} exists with other files, and a version never changes. "
            "Use another label, or delete that version.",
        )
    moved = labels.aliases_of(connection, BUNDLES, release)
    edits.remove_release(connection, release)
    return moved
