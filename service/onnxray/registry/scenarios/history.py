"""One scenario's figures over a model's versions."""

from dataclasses import replace

import msgspec
import sqlalchemy as sa

from onnxray.db.tables import versions
from onnxray.registry import lookup
from onnxray.registry.catalog import Catalog
from onnxray.registry.records import HistoryPoint, Page, Window
from onnxray.registry.scenarios import figures
from onnxray.registry.scenarios.definitions import definitions_of, sizes_for
from onnxray.registry.scenarios.version_scenarios import no_such_scenario
from onnxray.registry.search.queries import VersionQuery, find_version_ids
from onnxray.report.scenarios import Scenario, ScenarioFigures

_SEARCHED_VERSIONS = 20
# Each job reads a model's files, so one request for a long history starts only a few.
_MOST_PENDING = 20
_UNKNOWN: dict[str, object] = {
    "macs": None,
    "macs_complete": False,
    "peak_activation_bytes": None,
    "peak_activation_complete": False,
    "working_memory_bytes": None,
    "kv_cache_bytes_per_token": None,
    "dims": {},
}


def scenario_history(
    catalog: Catalog, model: str, name: str, query: VersionQuery, window: Window, seconds: float
) -> Page[HistoryPoint]:
    """Returns the history with every version at the scenario's present definition.

    Where a version has no figures at those sizes, what depends on sizes is None. The newest of those are queued.
    """
    page = catalog.history(model, query, window)
    wanted = {}
    with catalog.registry.database.read() as connection:
        model_id = lookup.find_model(connection, catalog.access, model).id
        given = _present_definition(catalog, connection, model, model_id, name, query)
        listed = versions.c.model_id == model_id, versions.c.label.in_([each.version for each in page.items])
        for version in connection.execute(
            sa.select(versions).where(*listed).order_by(versions.c.id.desc())
        ).all():
            sizes = sizes_for(connection, version, name, given)
            if isinstance(sizes, Scenario):
                wanted[version.label] = figures.Wanted(version.id, sizes)
        states = {label: figures.state_of(connection, each) for label, each in wanted.items()}
    lacking = [label for label, state in states.items() if state is None or isinstance(state, str)]
    lacking = lacking[:_MOST_PENDING]
    states.update(
        zip(lacking, figures.obtain(catalog, [wanted[label] for label in lacking], seconds), strict=True)
    )
    return replace(page, items=[_at_sizes(point, states.get(point.version)) for point in page.items])


def _present_definition(
    catalog: Catalog, connection: sa.Connection, model: str, model_id: int, name: str, query: VersionQuery
) -> Scenario:
    """Returns the stored policy's, or else that of the newest build to give one, or else the automatic one."""
    analysed = replace(query, analysed=True)
    newest = find_version_ids(
        connection, catalog.access, model_id, analysed, Window(_SEARCHED_VERSIONS)
    ).items
    known: list[str] = []
    for version_id in newest:
        definitions = definitions_of(connection, lookup.version_by_id(connection, version_id))
        if name in definitions and definitions[name].source != "automatic":
            return definitions[name].given
        known += definitions
    if newest and name not in known:
        raise no_such_scenario(model, name, known)
    return Scenario()


def _at_sizes(point: HistoryPoint, state: figures.State | None) -> HistoryPoint:
    if isinstance(state, ScenarioFigures) and not state.findings:
        return msgspec.structs.replace(point, **{field: getattr(state.summary, field) for field in _UNKNOWN})
    return msgspec.structs.replace(point, **_UNKNOWN)
