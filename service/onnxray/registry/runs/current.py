"""The runs that say how versions stand today, leaving out those that a later run has replaced."""

from collections import defaultdict
from collections.abc import Sequence

import msgspec
import sqlalchemy as sa

from onnxray.db.tables import runs, versions
from onnxray.registry import hiding
from onnxray.registry.catalog import Catalog
from onnxray.registry.history.kinds import MODELS
from onnxray.registry.runners.roster import absence_of_runner
from onnxray.registry.runs.requests import RunRequest
from onnxray.report.runs import LOCAL_RUNNER, Run


def current_runs(catalog: Catalog, model: str, labels: Sequence[str]) -> dict[str, list[Run]]:
    """Returns, by version, the newest ended and the newest pending run of each runner, scenario and sample set.

    Those that say most about the version come first: ended ones, the built-in runner's, those at its own sizes,
    and then the newest. It takes three queries for any number of versions.
    """
    with catalog.registry.database.read() as connection:
        model_id = MODELS.find_owner(connection, catalog.access, model).id
        alike = versions.c.label, runs.c.request, runs.c.outcome.is_(None)
        query = sa.select(sa.func.max(runs.c.id), *alike).join_from(runs, versions).group_by(*alike)
        query = query.where(versions.c.model_id == model_id, versions.c.label.in_(labels))
        newest = {}
        for run_id, label, stored, pending in connection.execute(query.order_by(sa.func.max(runs.c.id))):
            request = msgspec.json.decode(stored, type=RunRequest)
            newest[label, request.runner, request.scenario, request.samples, pending] = run_id, label
        label_of = dict(newest.values())
        found = hiding.visible_runs(connection, catalog.access, list(label_of))
    by_label = defaultdict(list)
    for run in sorted(found, key=_rank):
        by_label[label_of[run.id]].append(run)
    return dict(by_label)


def why_waiting(catalog: Catalog, run: Run) -> str | None:
    """Says so if the run is pending and its runner is offline or deleted."""
    with catalog.registry.database.read() as connection:
        absence = absence_of_runner(catalog.registry.settings, connection, run)
    return absence.message if absence else None


def _rank(run: Run) -> tuple[bool, bool, bool]:
    return run.status != "ended", run.runner != LOCAL_RUNNER, run.scenario is not None
