"""Turns the received parts into a release. One transaction stores it with all of them, so none is ever half there."""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass, replace

import msgspec
import sqlalchemy as sa

from onnxray.db.engine import upsert
from onnxray.db.tables import (
    bundles,
    release_parts,
    releases,
    versions,
)
from onnxray.modelfile.input_names import InputNames
from onnxray.modelfile.parts import PartFiles
from onnxray.registry.access import Access
from onnxray.registry.bundles import edits, lookup, reading
from onnxray.registry.bundles.reading import Release
from onnxray.registry.core import Registry
from onnxray.registry.errors import Conflict
from onnxray.registry.history import pushes
from onnxray.registry.history.baselines import Baselines
from onnxray.registry.history.kinds import BUNDLES, MODELS
from onnxray.registry.history.pushes import Push
from onnxray.registry.lookup import Row
from onnxray.registry.versions import edits as version_edits
from onnxray.registry.versions import files, uploads
from onnxray.report.input_sizes import InputSizes


@dataclass(frozen=True)
class ReleaseUpload(Push):
    bundle: str
    parts: dict[str, PartFiles]

    @property
    def fingerprint(self) -> str:
        parts = sorted((name, uploads.fingerprint_of(part.content)) for name, part in self.parts.items())
        return hashlib.sha256(msgspec.json.encode(parts)).hexdigest()

    @property
    def file_bytes(self) -> int:
        by_path = {path: size for part in self.parts.values() for path, size in part.bytes_by_path.items()}
        return sum(by_path.values())

    def unused(self, sizes: InputSizes) -> list[str]:
        """Returns the names of the sizes that no part has."""
        parts = [part.input_names for part in self.parts.values()]
        dims = [name for name in sizes.dims if not any(part.has_dim(name) for part in parts)]
        inputs = [
            name for name in sizes.shapes | sizes.values if not any(name in part.inputs for part in parts)
        ]
        return dims + inputs


def accept(registry: Registry, access: Access, upload: ReleaseUpload) -> tuple[Release, bool]:
    """Returns the release, and whether it is new. By then its files and its parts' jobs are durable."""
    BUNDLES.check_names(access, upload.bundle, upload.label)
    upload = replace(upload, token_pattern=access.pattern)
    members = [file for part in upload.parts.values() for file in part.content.files]
    with files.stored(registry, members) as holder, registry.write() as connection:
        bundle = BUNDLES.lock_or_create_owner(connection, upload.bundle)
        model_ids = [_lock_model(connection, bundle, part) for part in upload.parts]
        earlier = pushes.find_earlier(connection, BUNDLES, bundle, upload, upload.fingerprint)
        created = earlier is None or not upload.repeats(earlier, upload.fingerprint)
        if earlier is not None and not created:
            pushes.repeat(connection, BUNDLES, bundle, earlier, upload)
            release = BUNDLES.by_id(connection, earlier.id)
        else:
            if earlier is not None and not BUNDLES.has_failed(connection, earlier):
                if not _completes(connection, earlier, upload):
                    raise pushes.label_taken(bundle, earlier)
                upload = upload.completing(earlier)
            label = upload.label or pushes.next_label(connection, BUNDLES, bundle, model_ids)
            release = _create(connection, bundle, upload, label, earlier)
        for part in upload.parts:
            _add_part(connection, release, upload, part, is_new=created)
        files.keep(connection, holder)
        return reading.load_release(connection, upload.bundle, release), created


def _lock_model(connection: sa.Connection, bundle: Row, part: str) -> int:
    """Returns the id of a part's model. Dots can make two bundles want one, as "a" and "a.b" do with "a.b.c"."""
    model = MODELS.lock_or_create_owner(connection, f"{bundle.name}.{part}")
    users = sa.select(bundles.c.name).select_from(release_parts.join(versions).join(releases).join(bundles))
    users = users.where(versions.c.model_id == model.id, bundles.c.id != bundle.id)
    if connection.scalar(users.limit(1)) is not None:
        raise Conflict(
            "name_taken", f"{model.name} is a part of another bundle. Rename the file or the bundle."
        )
    return int(model.id)


def _create(
    connection: sa.Connection, bundle: Row, upload: ReleaseUpload, label: str, replaced: Row | None
) -> Row:
    handover = pushes.hand_over(connection, BUNDLES, replaced)
    if replaced is not None:
        edits.remove_release(connection, bundle.name, replaced)
    sizes = upload.sizes or _inherited_sizes(connection, bundle, upload)
    columns = {"fingerprint": upload.fingerprint, "file_bytes": upload.file_bytes, "sizes": sizes}
    return pushes.add(
        connection,
        BUNDLES,
        bundle,
        upload,
        label,
        handover,
        unused_sizes=upload.unused(sizes),
        **columns,
    )


def _inherited_sizes(connection: sa.Connection, bundle: Row, upload: ReleaseUpload) -> InputSizes:
    """Returns the sizes of the release before, without those that none of its parts had a use for."""
    before = Baselines(connection, BUNDLES).predecessor(bundle.id, upload.origin)
    if before is None:
        return InputSizes()
    used: set[str] = set()
    for part in lookup.part_versions(connection, before.id).values():
        used |= _names(part.sizes) - set(uploads.unused_sizes(connection, part))
    sizes: InputSizes = before.sizes
    return sizes.without((_names(sizes) - used).union(before.unused_sizes))


def _names(sizes: InputSizes) -> set[str]:
    return {*sizes.dims, *sizes.shapes, *sizes.values}


def _add_part(
    connection: sa.Connection, release: Row, upload: ReleaseUpload, name: str, *, is_new: bool
) -> None:
    """Stores a part as a version with the release's label, or repeats its upload."""
    part = upload.parts[name]
    sizes = _sizes_for_part(release.sizes, part.input_names, release.unused_sizes)
    own_upload = uploads.Upload(
        f"{upload.bundle}.{name}",
        part.content,
        label=release.label,
        commit=upload.commit,
        origin=replace(upload.origin, gated=False),  # The verdict will be the release's.
        build_url=upload.build_url,
        tags=upload.tags,
        sizes=sizes if is_new else InputSizes(),
        run=upload.run,
        token_pattern=upload.token_pattern,
    )
    version_id, _ = uploads.add_version(connection, own_upload)
    version = MODELS.by_id(connection, version_id)
    # A part with no sizes inherits its model's. Replace them with the release's.
    if is_new and version.sizes != sizes:
        version_edits.requeue(connection, version, sizes)
    row = {"release_id": release.id, "name": name, "path": part.path, "version_id": version_id}
    connection.execute(upsert(connection, release_parts).values(row).on_conflict_do_nothing())


def _sizes_for_part(sizes: InputSizes, part: InputNames, unused: Collection[str]) -> InputSizes:
    """Returns the part's own sizes, and the unused ones.

    One that no part has is misspelt. Each part's report then says so, and no limit passes at an assumed size.
    """
    inputs = part.inputs.union(unused)
    return InputSizes(
        dims={name: size for name, size in sizes.dims.items() if part.has_dim(name) or name in unused},
        shapes={name: shape for name, shape in sizes.shapes.items() if name in inputs},
        values={name: value for name, value in sizes.values.items() if name in inputs},
    )


def _completes(connection: sa.Connection, release: Row, upload: ReleaseUpload) -> bool:
    """Whether each part is as it was, or brings data that it lacked."""
    stored = lookup.part_versions(connection, release.id)
    return stored.keys() == upload.parts.keys() and all(
        stored[name].fingerprint == uploads.fingerprint_of(part.content)
        or uploads.completes(connection, stored[name], part.content)
        for name, part in upload.parts.items()
    )
