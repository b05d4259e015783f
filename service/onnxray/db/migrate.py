"""Bring a database to this release's schema, or say that it is not there."""

from pathlib import Path

import sqlalchemy as sa

from onnxray.db.engine import Database, Lock, lock
from onnxray.db.tables import REVISION


class SchemaError(Exception):
    """The database's schema is not this release's."""


def migrations_folder() -> Path:
    """A checkout's own folder comes first, since an editable install has only a stale copy."""
    package = Path(__file__).parent.parent
    in_checkout = package.parent.parent / "migrations"
    if package.parent.name == "service" and in_checkout.is_dir():
        return in_checkout
    return package / "_migrations"


def migrate(database: Database) -> None:
    """All in one transaction, and safe to run from several machines at once."""
    from alembic import command, config  # Slow to import, and only this function needs it.

    with database.write() as connection:
        lock(connection, Lock.MIGRATION)
        _refuse_newer(_revision(connection))
        options = config.Config(attributes={"connection": connection})
        options.set_main_option("script_location", str(migrations_folder()).replace("%", "%%"))
        command.upgrade(options, "head")


def check_schema(database: Database) -> None:
    with database.read() as connection:
        revision = _revision(connection)
    _refuse_newer(revision)
    if revision != REVISION:
        raise SchemaError("The database does not have this release's schema. Run `onnxray migrate`.")


def _revision(connection: sa.Connection) -> str | None:
    if not sa.inspect(connection).has_table("alembic_version"):
        return None
    return connection.exec_driver_sql("SELECT version_num FROM alembic_version").scalar()


def _refuse_newer(revision: str | None) -> None:
    if revision and revision > REVISION:
        raise SchemaError("A newer release of onnxray has migrated this database. Upgrade onnxray.")
