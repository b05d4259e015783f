"""Deletes what builds and checks leave behind: pushed samples and scenario figures that nothing uses any more."""

from datetime import timedelta

import sqlalchemy as sa

from onnxray.db.engine import now
from onnxray.db.tables import jobs, models, sample_sets, scenario_figures, versions
from onnxray.registry.core import Registry
from onnxray.registry.history.kinds import MODELS
from onnxray.registry.runs.sample_sets import PUSHED_NAME, remove_set
from onnxray.registry.scenarios.version_scenarios import defined_figures

_BATCH = 50
_BETWEEN_REVIEWS = timedelta(days=30)  # For figures that are in use.


def drop_unused_samples(registry: Registry) -> bool:
    """Deletes a batch of pushed sets that no version with files uses. Returns true if there may be more."""
    sets = sample_sets.c
    in_use = sa.or_(
        sa.exists().where(
            versions.c.model_id == sets.model_id,
            versions.c.samples == sets.name,
            versions.c.files_since.is_not(None),
        ),
        sa.exists().where(models.c.id == sets.model_id, models.c.policy_text.contains(sets.name)),
        sa.exists().where(jobs.c.model_id == sets.model_id),  # A pending run or fix may name any set.
    )
    with registry.database.read() as connection:
        is_old = sets.created_at < now(connection) - _grace(registry)
        unused = sa.select(sets.model_id, sets.name).where(
            is_old, sets.name.regexp_match(PUSHED_NAME), ~in_use
        )
        found = connection.execute(unused.limit(_BATCH)).all()
    for model_id, name in found:
        with registry.database.write() as connection:
            # An upload names its samples under this lock, so what is unused now stays so.
            connection.execute(
                sa.select(models.c.id).where(models.c.id == model_id).with_for_update(key_share=True)
            )
            if connection.execute(unused.where(sets.model_id == model_id, sets.name == name)).first():
                remove_set(connection, model_id, name)
    return len(found) == _BATCH


def drop_unused_figures(registry: Registry) -> bool:
    """Deletes a batch of figures that are of none of their version's scenarios. Returns true if there may be more.

    They are computed again when asked for, so those of a version that has lost its files stay.
    """
    rows = scenario_figures.c
    with registry.database.read() as connection:
        time = now(connection)
        is_new, is_due = rows.keep_until.is_(None), rows.keep_until < time
        version_ids = connection.scalars(
            sa.select(rows.version_id).where(is_new | is_due).limit(_BATCH)
        ).all()
    for version_id in set(version_ids):
        with registry.database.write() as connection:
            version = MODELS.where(connection, versions.c.id == version_id, lock=True)
            own = rows.version_id == version_id
            if version is not None and version.files_since is not None:
                defined = [each.key for each in defined_figures(connection, version)]
                connection.execute(sa.delete(scenario_figures).where(own, is_due, rows.key.not_in(defined)))
            keeping = sa.update(scenario_figures).where(own)
            connection.execute(keeping.where(is_due).values(keep_until=time + _BETWEEN_REVIEWS))
            connection.execute(keeping.where(is_new).values(keep_until=time + _grace(registry)))
    return len(version_ids) == _BATCH


def _grace(registry: Registry) -> timedelta:
    return timedelta(hours=registry.settings.abandoned_hours)
