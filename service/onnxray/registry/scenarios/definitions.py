"""Which scenarios a version has, and what their sizes are."""

from typing import Literal, NamedTuple

import msgspec
import sqlalchemy as sa

from onnxray.db.tables import models, recorded_verdicts
from onnxray.gate import load_stored_policy
from onnxray.gate.evidence import Missing, scenario_sizes
from onnxray.registry import lookup
from onnxray.registry.history.kinds import MODELS
from onnxray.registry.lookup import Row
from onnxray.registry.runs.requests import samples_meant
from onnxray.registry.runs.sample_sets import find_set
from onnxray.registry.scenarios import figures
from onnxray.report.scenarios import Scenario
from onnxray.samples import SampleSummary

Source = Literal["policy", "build", "automatic"]


class Definition(NamedTuple):
    source: Source
    given: Scenario  # It may leave the sizes to its samples, or to the automatic scenario of its name.


def definitions_of(connection: sa.Connection, version: Row) -> dict[str, Definition]:
    """Returns a version's scenarios by name. The stored policy wins over its build's, and that over automatic ones."""
    automatic = {name: Definition("automatic", Scenario()) for name in version.automatic_scenarios or {}}
    own = recorded_verdicts.c.version_id == version.id
    verdict = connection.scalar(sa.select(recorded_verdicts.c.verdict).where(own)) or {}
    stored = connection.scalar(sa.select(models.c.policy).where(models.c.id == version.model_id))
    return automatic | _defined_in(verdict.get("policy"), "build") | _defined_in(stored, "policy")


def sizes_for(connection: sa.Connection, version: Row, name: str, given: Scenario) -> Scenario | Missing:
    """Returns the scenario's sizes for this analysed version, or why it has none."""
    inputs, samples = [], None
    if given.samples is not None:
        summary = lookup.load_version(connection, version.id).summary
        inputs = summary.inputs if summary else []
        samples = stored_samples(connection, version, given.samples)
    return scenario_sizes(name, given, version.automatic_scenarios or {}, inputs, samples)


def stored_samples(connection: sa.Connection, version: Row, name: str) -> SampleSummary | None:
    """Describes the sample set that this name means for the version, if it exists."""
    found = find_set(connection, version.model_id, samples_meant(version, name))
    return None if found is None else msgspec.json.decode(found.summary, type=SampleSummary)


def follow_report(connection: sa.Connection, version_id: int, automatic: dict[str, Scenario]) -> None:
    """Queues the figures of a version's scenarios, in the transaction that stores its report."""
    MODELS.update_version(connection, version_id, automatic_scenarios=automatic)
    figures.refresh(connection, version_id)
    version = lookup.version_by_id(connection, version_id)
    for name, definition in definitions_of(connection, version).items():
        sizes = sizes_for(connection, version, name, definition.given)
        if isinstance(sizes, Scenario):
            figures.request(connection, figures.Wanted(version_id, sizes))


def _defined_in(policy: dict[str, object] | None, source: Source) -> dict[str, Definition]:
    if not policy or not policy.get("scenarios"):
        return {}
    return {name: Definition(source, rule) for name, rule in load_stored_policy(policy).scenarios.items()}
