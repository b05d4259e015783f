"""`onnxray migrate` passes its connection; alembic's own command finds the database by the settings."""

from alembic import context

from onnxray.db import Database
from onnxray.db.tables import metadata
from onnxray.settings import Settings


def run(connection):
    context.configure(connection, target_metadata=metadata, render_as_batch=True)
    context.run_migrations()


if "connection" in context.config.attributes:
    run(context.config.attributes["connection"])
else:
    with Database(Settings.from_environment()).write() as connection:
        run(connection)
