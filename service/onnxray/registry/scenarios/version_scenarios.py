"""Which scenarios a version has, their sizes and limits, and their figures now and over a model's history."""

import time
from dataclasses import replace
from typing import Literal, NamedTuple

import msgspec
import sqlalchemy as sa

from onnxray.db.tables import versions
from onnxray.gate import evidence
from onnxray.gate.evidence import Missing
from onnxray.gate.policy import Limit, Policy, ScenarioRule
from onnxray.registry import lookup
from onnxray.registry.catalog import Catalog
from onnxray.registry.errors import Busy, Conflict, Invalid, NotFound
from onnxray.registry.history.kinds import MODELS
from onnxray.registry.jobs.results import LONGEST_WAIT_SECONDS
from onnxray.registry.lookup import Row
from onnxray.registry.records import AnalysisStatus, Failure, HistoryPoint, Page, Window
from onnxray.registry.reports.stored import StoredReport
from onnxray.registry.runs.requests import samples_meant
from onnxray.registry.runs.sample_sets import find_set
from onnxray.registry.scenarios import figures
from onnxray.registry.search import VersionQuery, find_version_ids
from onnxray.report.base import Json, Record
from onnxray.report.findings import Finding
from onnxray.report.scenarios import Scenario, ScenarioFigures
from onnxray.report.structure import Summary
from onnxray.samples import SampleSummary
from onnxray.text.suggestions import suggestion

Source = Literal["policy", "build", "automatic"]
_SEARCHED_VERSIONS = 20
# Each job reads a model's files, so one request for a long history starts only a few.
_MOST_PENDING = 20
# The fields of a history's point that depend on input sizes, with their values when they are unknown.
_UNKNOWN: dict[str, object] = {
    "macs": None,
    "macs_complete": False,
    "peak_activation_bytes": None,
    "peak_activation_complete": False,
    "working_memory_bytes": None,
    "kv_cache_bytes_per_token": None,
    "dims": {},
}


class Definition(NamedTuple):
    source: Source
    given: Scenario  # It may leave the sizes to its samples, or to the automatic scenario of its name.


def _definitions_of(connection: sa.Connection, version: Row) -> dict[str, Definition]:
    """Returns a version's scenarios by name. The stored policy wins over its build's, and that over automatic ones."""
    automatic = {name: Definition("automatic", Scenario()) for name in version.automatic_scenarios or {}}
    verdict = MODELS.recorded_verdict(connection, version.id)
    built = _defined_in(verdict.policy if verdict else None, "build")
    return automatic | built | _defined_in(MODELS.stored_policy(connection, version.model_id), "policy")


def _sizes_for(connection: sa.Connection, version: Row, name: str, given: Scenario) -> Scenario | Missing:
    """Returns the scenario's sizes for this analysed version, or why it has none."""
    inputs, samples = [], None
    if given.samples is not None:
        summary = lookup.load_version(connection, version.id).summary
        inputs = summary.inputs if summary else []
        samples = stored_samples(connection, version, given.samples)
    return evidence.scenario_sizes(name, given, version.automatic_scenarios or {}, inputs, samples)


def stored_samples(connection: sa.Connection, version: Row, name: str) -> SampleSummary | None:
    """Describes the sample set that this name means for the version, if it exists."""
    found = find_set(connection, version.model_id, samples_meant(version, name))
    return None if found is None else msgspec.json.decode(found.summary, type=SampleSummary)


def follow_report(connection: sa.Connection, version_id: int, automatic: dict[str, Scenario]) -> None:
    """Queues the figures of a version's scenarios, in the transaction that stores its report."""
    MODELS.update_version(connection, version_id, automatic_scenarios=automatic)
    figures.refresh(connection, version_id)
    for wanted in defined_figures(connection, MODELS.by_id(connection, version_id)):
        figures.request(connection, wanted)


def defined_figures(connection: sa.Connection, version: Row) -> list[figures.Wanted]:
    """Returns the figures that the version's scenarios ask for."""
    definitions = _definitions_of(connection, version)
    sizes = [_sizes_for(connection, version, name, each.given) for name, each in definitions.items()]
    return [figures.Wanted(version.id, each) for each in sizes if isinstance(each, Scenario)]


def _defined_in(policy: Policy | None, source: Source) -> dict[str, Definition]:
    return {name: Definition(source, rule) for name, rule in (policy or Policy()).scenarios.items()}


class VersionScenario(Record):
    """Named input sizes and values, and one version's figures at them."""

    name: str
    source: Source  # The stored policy, the policy of its recorded verdict, or its KV cache.
    dims: dict[str, int]
    shapes: dict[str, list[int]]
    values: dict[str, Json]
    samples: str | None
    status: AnalysisStatus
    error: Failure | None
    summary: Summary | None
    findings: list[Finding]  # What is wrong with the sizes, such as a misspelt dimension.


def list_scenarios(catalog: Catalog, model: str, ref: str, seconds: float) -> list[VersionScenario]:
    """Returns them once their figures are there or the wait is over. The wait covers the analysis too."""
    deadline = time.monotonic() + seconds
    stored = catalog.report(model, catalog.wait(catalog.version(model, ref), seconds).version)
    with catalog.registry.database.read() as connection:
        version = MODELS.by_id(connection, stored.id)
        definitions = _definitions_of(connection, version)
        resolved = {
            name: _sizes_for(connection, version, name, each.given) for name, each in definitions.items()
        }
    sized = {name: sizes for name, sizes in resolved.items() if isinstance(sizes, Scenario)}
    wanted = [figures.Wanted(version.id, sizes) for sizes in sized.values()]
    states = dict(
        zip(sized, figures.obtain(catalog, wanted, max(deadline - time.monotonic(), 0)), strict=True)
    )
    for name, sizes in resolved.items():
        if isinstance(sizes, Missing):
            states[name] = Failure("no_sizes", sizes.message)
    return [
        _shown(name, source, sized.get(name, given), states[name])
        for name, (source, given) in definitions.items()
    ]


def scenario_names(catalog: Catalog, model: str, ref: str) -> list[str]:
    """Unlike `list_scenarios`, this queues no figures."""
    with catalog.registry.database.read() as connection:
        return list(_definitions_of(connection, MODELS.locate(connection, catalog.access, model, ref)))


def run_inputs(catalog: Catalog, model: str, ref: str, name: str) -> Scenario:
    """Returns the inputs for a run of the scenario. Its figures settle them, so it may wait for those."""
    stored = catalog.report(model, ref)
    with catalog.registry.database.read() as connection:
        version = MODELS.by_id(connection, stored.id)
        definitions = _definitions_of(connection, version)
        if name not in definitions:
            raise _no_such_scenario(stored.version.subject, name, list(definitions))
        sizes = _sizes_for(connection, version, name, definitions[name].given)
    if isinstance(sizes, Missing):
        raise Conflict("no_sizes", sizes.message)
    [state] = figures.obtain(catalog, [figures.Wanted(version.id, sizes)], LONGEST_WAIT_SECONDS)
    if isinstance(state, str):
        raise Busy("result_pending", f"{pending_text(name, state)} Ask again.")
    if isinstance(state, Failure):
        raise Conflict(state.code, state.message)
    inputs = evidence.run_inputs(sizes, state)
    if isinstance(inputs, Missing):
        raise Invalid(
            "scenario_does_not_fit", f'The scenario "{name}" does not fit this version. {inputs.message}'
        )
    return inputs


def pending_text(name: str, state: str) -> str:
    doing = "being computed" if state == "running" else "waiting for a worker of the reports queue"
    return f'The figures of the scenario "{name}" are {doing}.'


def _no_such_scenario(subject: str, name: str, known: list[str]) -> NotFound:
    advice = suggestion(name, known) or " Define it under `scenarios` in the policy."
    return NotFound("scenario_not_found", f"{subject} has no scenario {name[:200]!r}.{advice}")


def _shown(name: str, source: Source, sizes: Scenario, state: figures.State) -> VersionScenario:
    given = (name, source, sizes.dims, sizes.shapes, sizes.values, sizes.samples)
    if isinstance(state, ScenarioFigures):
        return VersionScenario(*given, "succeeded", None, state.summary, state.findings)
    if isinstance(state, Failure):
        return VersionScenario(*given, "failed", state, None, [])
    return VersionScenario(*given, state, None, None, [])


def scenario_limits(catalog: Catalog, stored: StoredReport) -> dict[str, dict[str, Limit]]:
    """Returns the limits by scenario and then by figure. A scenario that no policy names is left out."""
    with catalog.registry.database.read() as connection:
        definitions = _definitions_of(connection, MODELS.by_id(connection, stored.id))
    return {name: given.limits for name, (_, given) in definitions.items() if isinstance(given, ScenarioRule)}


def scenario_history(
    catalog: Catalog, model: str, name: str, query: VersionQuery, window: Window, seconds: float
) -> Page[HistoryPoint]:
    """Returns the history with every version at the scenario's present definition.

    Where a version has no figures at those sizes, what depends on sizes is None. The newest of those are queued.
    """
    page = catalog.history(model, query, window)
    wanted = {}
    with catalog.registry.database.read() as connection:
        model_id = MODELS.find_owner(connection, catalog.access, model).id
        given = _present_definition(catalog, connection, model, model_id, name, query)
        listed = versions.c.model_id == model_id, versions.c.label.in_([each.version for each in page.items])
        for version in connection.execute(
            sa.select(versions).where(*listed).order_by(versions.c.id.desc())
        ).all():
            sizes = _sizes_for(connection, version, name, given)
            if isinstance(sizes, Scenario):
                wanted[version.label] = figures.Wanted(version.id, sizes)
        states = {label: figures.state_of(connection, each) for label, each in wanted.items()}
    pending = [label for label, state in states.items() if state is None or isinstance(state, str)]
    pending = pending[:_MOST_PENDING]
    states.update(
        zip(pending, figures.obtain(catalog, [wanted[label] for label in pending], seconds), strict=True)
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
        definitions = _definitions_of(connection, MODELS.by_id(connection, version_id))
        if name in definitions and definitions[name].source != "automatic":
            return definitions[name].given
        known += definitions
    if newest and name not in known:
        raise _no_such_scenario(model, name, known)
    return Scenario()


def _at_sizes(point: HistoryPoint, state: figures.State | None) -> HistoryPoint:
    if isinstance(state, ScenarioFigures) and not state.findings:
        return msgspec.structs.replace(point, **{field: getattr(state.summary, field) for field in _UNKNOWN})
    return msgspec.structs.replace(point, **_UNKNOWN)
