"""Aliases: names that move from one version to another. They share one set of names with the labels."""

from collections import defaultdict

import sqlalchemy as sa

from onnxray.db.engine import now, upsert
from onnxray.registry import names
from onnxray.registry.access import Access
from onnxray.registry.core import Registry
from onnxray.registry.errors import Conflict, NotFound
from onnxray.registry.history.kinds import History, Row
from onnxray.registry.records import Alias
from onnxray.registry.webhooks import events


def list_aliases(registry: Registry, access: Access, history: History, name: str) -> list[Alias]:
    with registry.database.read() as connection:
        owner = history.find_owner(connection, access, name)
        return by_owner(connection, history, [owner.id])[owner.id]


def set_alias(registry: Registry, access: Access, history: History, name: str, alias: str, ref: str) -> Alias:
    """Creates the alias, or moves it to the version that `ref` names."""
    names.check_label(alias, "An alias")
    with registry.write() as connection:
        version = history.locate(connection, access, name, ref, lock=True)
        owner_id, time = history.owner_of(version), now(connection)
        previous = history.by_ref(connection, owner_id, alias)
        if previous is not None and previous.label == alias:
            raise Conflict(
                "name_taken", f"{alias} is a version label of {name}. Give the alias another name."
            )
        if history.has_failed(connection, version):
            raise Conflict("analysis_failed", f"{name}@{version.label} failed, so it cannot take an alias.")
        if previous is None or previous.id != version.id:
            events.alias_moved(connection, history, version.id, alias, previous.label if previous else None)
        key = {history.owner_id.name: owner_id, "name": alias}
        pointer = {"version_id": version.id, "updated_at": time}
        insert = upsert(connection, history.aliases).values(key | pointer)
        connection.execute(insert.on_conflict_do_update(index_elements=list(key), set_=pointer))
    return Alias(alias, version.label, time)


def delete_alias(registry: Registry, access: Access, history: History, name: str, alias: str) -> None:
    columns = history.aliases.c
    with registry.database.write() as connection:
        owner = history.find_owner(connection, access, name, lock=True)
        own = columns[history.owner_id.name] == owner.id, columns.name == alias
        if not connection.execute(sa.delete(history.aliases).where(*own)).rowcount:
            raise NotFound("alias_not_found", f"{name} has no alias {alias[:200]!r}.")


def by_owner(connection: sa.Connection, history: History, owner_ids: list[int]) -> dict[int, list[Alias]]:
    query = sa.select(history.aliases, history.versions.c.label).join(history.versions)
    query = query.where(history.aliases.c[history.owner_id.name].in_(owner_ids))
    found = defaultdict(list)
    for row in connection.execute(query.order_by(history.aliases.c.name)):
        found[history.owner_of(row)].append(Alias(row.name, row.label, row.updated_at))
    return found


def pointing_at(connection: sa.Connection, history: History, version: Row) -> list[Row]:
    """Returns the rows of the version's aliases, in the order of their names."""
    query = sa.select(history.aliases).where(history.aliases.c.version_id == version.id)
    return sorted(connection.execute(query), key=lambda alias: alias.name)


def refuse_if_aliased(connection: sa.Connection, history: History, name: str, version: Row) -> None:
    """Raises Conflict if an alias points at this version, which is about to be deleted."""
    if pointing := ", ".join(alias.name for alias in pointing_at(connection, history, version)):
        raise Conflict(
            "version_has_alias", f"{name}@{version.label} is {pointing}. Move or delete the alias first."
        )
