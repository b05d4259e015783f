"""What a run keeps beside its result: the samples whose decisions changed, and a reproducer.

They show the samples and hold weights, so they go when the sample set or the version's files do.
"""

import msgspec
import sqlalchemy as sa

from onnxray.db.tables import runs, versions
from onnxray.registry.core import Registry
from onnxray.registry.errors import NotFound
from onnxray.report.changed_samples import ChangedSamples
from onnxray.report.runners import LARGEST_REPRODUCER_BYTES
from onnxray.report.runs import Run
from onnxray.text.units import format_bytes


def changed_samples(registry: Registry, run: Run) -> ChangedSamples:
    """`run` is as the caller may see it. Where its comparison with a version is hidden, so are those answers."""
    with registry.database.read() as connection:
        stored = connection.scalar(sa.select(runs.c.changed_samples).where(runs.c.id == run.id))
    found = ChangedSamples() if stored is None else msgspec.msgpack.decode(stored, type=ChangedSamples)
    return found if run.against else msgspec.structs.replace(found, against=[])


def reproducer_bytes(registry: Registry, run: Run) -> int | None:
    """Returns the size of the run's reproducer, or None if it has none."""
    with registry.database.read() as connection:
        size: int | None = connection.scalar(
            sa.select(sa.func.length(runs.c.reproducer)).where(runs.c.id == run.id)
        )
    return size


def reproducer(registry: Registry, run: Run) -> bytes:
    """Returns a zip archive. Raises NotFound."""
    with registry.database.read() as connection:
        archive: bytes | None = connection.scalar(sa.select(runs.c.reproducer).where(runs.c.id == run.id))
    if archive is None:
        raise NotFound(
            "reproducer_not_found",
            f"Run {run.id} has no reproducer. One is kept for an engine's wrong answer or refusal, if it is at most "
            f"{format_bytes(LARGEST_REPRODUCER_BYTES)}, for as long as the samples and the version's files are.",
        )
    return archive


def drop_of_samples(connection: sa.Connection, model_id: int, name: str) -> None:
    has_any = runs.c.changed_samples.is_not(None) | runs.c.reproducer.is_not(None)
    query = (
        sa.select(runs.c.id, runs.c.request).join(versions).where(versions.c.model_id == model_id, has_any)
    )
    rows = connection.execute(query).all()
    _drop(
        connection,
        runs.c.id.in_([row.id for row in rows if msgspec.json.decode(row.request)["samples"] == name]),
    )


def drop_of_versions(connection: sa.Connection, which: sa.ColumnElement[bool]) -> None:
    _drop(connection, runs.c.version_id.in_(sa.select(versions.c.id).where(which)))


def _drop(connection: sa.Connection, which: sa.ColumnElement[bool]) -> None:
    connection.execute(sa.update(runs).where(which).values(changed_samples=None, reproducer=None))
