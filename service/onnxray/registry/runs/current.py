"""The runs that say how versions stand today, leaving out those that a later run has replaced."""

from collections.abc import Sequence

from onnxray.db.tables import versions
from onnxray.registry import hiding
from onnxray.registry.catalog import Catalog
from onnxray.registry.history.kinds import MODELS
from onnxray.registry.runners.roster import absence_of_runner
from onnxray.registry.runs.headline import Departure, current_by_label
from onnxray.report.runs import Run


def current_runs(catalog: Catalog, model: str, labels: Sequence[str]) -> dict[str, list[Run]]:
    """Returns, by version, the current runs that are not exploratory. The headline is first, and scenarios last."""
    found = runs_with_departures(catalog, model, labels)
    return {label: [run for run, departure in runs if departure is None] for label, runs in found.items()}


def runs_with_departures(
    catalog: Catalog, model: str, labels: Sequence[str]
) -> dict[str, list[tuple[Run, Departure | None]]]:
    """Like `current_runs`, but the exploratory runs follow, each with what makes it so."""
    with catalog.registry.database.read() as connection:
        model_id = MODELS.find_owner(connection, catalog.access, model).id
        current = current_by_label(
            connection, (versions.c.model_id == model_id) & versions.c.label.in_(labels)
        )
        ids = [each.id for runs in current.values() for each in runs]
        by_id = {run.id: run for run in hiding.visible_runs(connection, catalog.access, ids)}
    return {
        label: [(by_id[each.id], each.departure) for each in runs if each.id in by_id]
        for label, runs in current.items()
    }


def why_waiting(catalog: Catalog, run: Run) -> str | None:
    """Says so if the run is pending and its runner is offline or deleted."""
    with catalog.registry.database.read() as connection:
        absence = absence_of_runner(catalog.registry.settings, connection, run)
    return absence.message if absence else None
