"""Which versions are the parts of which release."""

import sqlalchemy as sa

from onnxray.db.tables import bundles, models, release_parts, releases, versions
from onnxray.registry.errors import Conflict
from onnxray.registry.lookup import Row


def part_versions(connection: sa.Connection, release_id: int) -> dict[str, Row]:
    """Returns the version of each part, in the order of the parts' names."""
    query = sa.select(versions, release_parts.c.name.label("part")).join(release_parts)
    rows = connection.execute(query.where(release_parts.c.release_id == release_id))
    return {row.part: row for row in sorted(rows, key=lambda row: row.part)}


def release_of(connection: sa.Connection, version_id: int) -> Row | None:
    """Returns the release that a version is a part of, with that part's name as `part`."""
    query = sa.select(releases, release_parts.c.name.label("part")).join(release_parts)
    return connection.execute(query.where(release_parts.c.version_id == version_id)).first()


def refuse_if_part(connection: sa.Connection, which: sa.ColumnElement[bool]) -> None:
    """Raises Conflict if one of these versions, which are about to be deleted, belongs to a release."""
    query = sa.select(models.c.name, bundles.c.name.label("bundle"), releases.c.label)
    query = query.select_from(release_parts.join(versions).join(models).join(releases).join(bundles))
    if row := connection.execute(query.where(which).limit(1)).first():
        raise Conflict(
            "part_of_bundle",
            f"{row.name}@{row.label} is a part of the bundle {row.bundle}@{row.label}. "
            "Delete that version of the bundle, and its parts go with it.",
        )
