"""Changes to what has been uploaded: deletion and analysing again."""

import sqlalchemy as sa

from onnxray.db.tables import models, sample_sets, versions
from onnxray.registry import lookup
from onnxray.registry.access import Access
from onnxray.registry.bundles.lookup import refuse_if_part
from onnxray.registry.catalog import files_dropped
from onnxray.registry.core import Registry
from onnxray.registry.errors import Conflict
from onnxray.registry.history.aliases import refuse_if_aliased
from onnxray.registry.history.kinds import MODELS
from onnxray.registry.jobs import queue
from onnxray.registry.records import Version
from onnxray.registry.reports.analyses import enqueue_analysis
from onnxray.registry.versions import files
from onnxray.report.input_sizes import InputSizes


def delete_version(
    registry: Registry, access: Access, name: str, ref: str, *, with_model: bool = False
) -> None:
    """`with_model` also deletes the model if that then holds nothing."""
    with registry.database.write() as connection:
        version = MODELS.locate(connection, access, name, ref, lock=True)
        refuse_if_aliased(connection, MODELS, name, version)
        remove_version(connection, version)
        if with_model:
            _remove_model_if_empty(connection, version.model_id)
    files.collect_now(registry)


def discard_version(registry: Registry, access: Access, name: str, ref: str) -> None:
    """Deletes a version whose analysis failed or that lacks data, and its model if that then holds nothing."""
    with registry.database.write() as connection:
        version = MODELS.locate(connection, access, name, ref, lock=True)
        if version.outcome != "failed" and not lacks_data(connection, version):
            raise Conflict(
                "not_failed",
                f"{name}@{version.label} has not failed and lacks no data, so it cannot be discarded. "
                "An admin can delete it.",
            )
        refuse_if_aliased(connection, MODELS, name, version)
        remove_version(connection, version)
        _remove_model_if_empty(connection, version.model_id)
    files.collect_now(registry)


def lacks_data(connection: sa.Connection, version: lookup.Row) -> bool:
    return lookup.load_version(connection, version.id).data_complete is False


def _remove_model_if_empty(connection: sa.Connection, model_id: int) -> None:
    """Deletes the model if it has no version, no policy and no samples."""
    has_samples = sa.exists().where(sample_sets.c.model_id == models.c.id)
    model = connection.execute(sa.select(models).where(models.c.id == model_id)).one()
    if not model.version_count and model.policy is None:
        connection.execute(sa.delete(models).where(models.c.id == model_id, ~has_samples))


def delete_model(registry: Registry, access: Access, name: str) -> None:
    """Deletes the model with its versions, aliases, samples and policy."""
    with registry.database.write() as connection:
        model = MODELS.find_owner(connection, access, name, lock=True)
        remove_model(connection, model.id)
    files.collect_now(registry)


def remove_model(connection: sa.Connection, model_id: int) -> None:
    # Deleting locks the model's key too, so first wait for any worker that is storing one of its versions.
    own = sa.select(versions.c.id).where(versions.c.model_id == model_id)
    connection.execute(own.order_by(versions.c.id).with_for_update())
    refuse_if_part(connection, versions.c.model_id == model_id)
    files.let_go_of_versions(connection, versions.c.model_id == model_id)
    files.let_go_of_digests(
        connection, sa.select(sample_sets.c.sha256).where(sample_sets.c.model_id == model_id)
    )
    connection.execute(sa.delete(models).where(models.c.id == model_id))


def reanalyze(registry: Registry, access: Access, name: str, ref: str, sizes: InputSizes) -> Version:
    """Queues a new analysis in place of any pending one. With no sizes given, the version's own apply."""
    queue.check_room(registry, "analyses")
    with registry.write() as connection:
        version = MODELS.locate(connection, access, name, ref, lock=True)
        if version.files_since is None:
            raise files_dropped()
        requeue(connection, version, sizes or version.sizes)
        return lookup.load_version(connection, version.id)


def requeue(connection: sa.Connection, version: lookup.Row, sizes: InputSizes) -> None:
    MODELS.update_version(
        connection, version.id, sizes=sizes, outcome=None, error_code=None, error_message=None
    )
    enqueue_analysis(connection, version.id)


def remove_version(connection: sa.Connection, version: lookup.Row) -> None:
    refuse_if_part(connection, versions.c.id == version.id)
    files.let_go_of_versions(connection, versions.c.id == version.id)
    connection.execute(sa.delete(versions).where(versions.c.id == version.id))
    MODELS.update_owner(connection, version.model_id, version_count=models.c.version_count - 1)
