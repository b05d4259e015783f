"""A version's scenarios, as a caller sees them."""

import time

from onnxray.gate import Missing, evidence
from onnxray.registry import lookup
from onnxray.registry.catalog import Catalog
from onnxray.registry.errors import Busy, Conflict, Invalid, NotFound
from onnxray.registry.jobs.results import LONGEST_WAIT_SECONDS
from onnxray.registry.records import AnalysisStatus, Failure
from onnxray.registry.scenarios import figures
from onnxray.registry.scenarios.definitions import Source, definitions_of, sizes_for
from onnxray.report.base import Json, Record
from onnxray.report.findings import Finding
from onnxray.report.scenarios import Scenario, ScenarioFigures
from onnxray.report.structure import Summary
from onnxray.text.suggestions import suggestion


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
        version = lookup.version_by_id(connection, stored.id)
        definitions = definitions_of(connection, version)
        resolved = {
            name: sizes_for(connection, version, name, each.given) for name, each in definitions.items()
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
        return list(definitions_of(connection, lookup.locate(connection, catalog.access, model, ref)))


def run_inputs(catalog: Catalog, model: str, ref: str, name: str) -> Scenario:
    """Returns the inputs for a run of the scenario. Its figures settle them, so it may wait for those."""
    stored = catalog.report(model, ref)
    with catalog.registry.database.read() as connection:
        version = lookup.version_by_id(connection, stored.id)
        definitions = definitions_of(connection, version)
        if name not in definitions:
            raise no_such_scenario(stored.version.subject, name, list(definitions))
        sizes = sizes_for(connection, version, name, definitions[name].given)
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


def no_such_scenario(subject: str, name: str, known: list[str]) -> NotFound:
    advice = suggestion(name, known) or " Define it under `scenarios` in the policy."
    return NotFound("scenario_not_found", f"{subject} has no scenario {name[:200]!r}.{advice}")


def _shown(name: str, source: Source, sizes: Scenario, state: figures.State) -> VersionScenario:
    given = (name, source, sizes.dims, sizes.shapes, sizes.values, sizes.samples)
    if isinstance(state, ScenarioFigures):
        return VersionScenario(*given, "succeeded", None, state.summary, state.findings)
    if isinstance(state, Failure):
        return VersionScenario(*given, "failed", state, None, [])
    return VersionScenario(*given, state, None, None, [])
