"""Deletes releases and bundles, with their parts."""

import sqlalchemy as sa

from onnxray.db.tables import bundles, models, release_parts, releases, versions
from onnxray.registry.access import Access
from onnxray.registry.bundles import lookup
from onnxray.registry.core import Registry
from onnxray.registry.history.aliases import refuse_if_aliased
from onnxray.registry.history.kinds import BUNDLES, MODELS
from onnxray.registry.lookup import Row
from onnxray.registry.versions import edits, files


def delete_release(registry: Registry, access: Access, name: str, ref: str) -> None:
    """Deletes the release with its parts. It is refused while any of them has an alias."""
    with registry.database.write() as connection:
        release = BUNDLES.locate(connection, access, name, ref, lock=True)
        refuse_if_aliased(connection, BUNDLES, name, release)
        remove_release(connection, name, release)
    files.collect_now(registry)


def delete_bundle(registry: Registry, access: Access, name: str) -> None:
    """Deletes the bundle with its releases, aliases and policy, and the parts' models that this leaves empty."""
    with registry.database.write() as connection:
        bundle = BUNDLES.find_owner(connection, access, name, lock=True)
        own = releases.c.bundle_id == bundle.id
        model_ids = _lock_part_models(connection, own)
        for release in connection.execute(sa.select(releases).where(own)).all():
            remove_release(connection, name, release)
        emptied = sa.select(models.c.id).where(models.c.id.in_(model_ids), models.c.version_count == 0)
        for model_id in connection.scalars(emptied).all():
            edits.remove_model(connection, model_id)
        connection.execute(sa.delete(bundles).where(bundles.c.id == bundle.id))
    files.collect_now(registry)


def remove_release(connection: sa.Connection, bundle: str, release: Row) -> None:
    """Deletes a release and its parts. The caller has locked the bundle."""
    _lock_part_models(connection, releases.c.id == release.id)
    parts = lookup.part_versions(connection, release.id)
    for name, part in parts.items():
        refuse_if_aliased(connection, MODELS, f"The part {bundle}.{name}", part)
    connection.execute(sa.delete(releases).where(releases.c.id == release.id))
    for part in parts.values():
        edits.remove_version(connection, MODELS.by_id(connection, part.id, lock=True))


def _lock_part_models(connection: sa.Connection, which: sa.ColumnElement[bool]) -> list[int]:
    """Locks the models of these releases' parts, and returns their ids."""
    of_parts = sa.select(versions.c.model_id).select_from(release_parts.join(versions).join(releases))
    query = sa.select(models.c.id).where(models.c.id.in_(of_parts.where(which)))
    return list(connection.scalars(query.with_for_update(key_share=True)))
