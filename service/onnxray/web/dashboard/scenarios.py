"""A version's scenarios: their sizes, figures, limits and runs."""

from flask import Blueprint, render_template

from onnxray.gate.verdict import RuleResult
from onnxray.registry.records import Version
from onnxray.registry.reports.stored import StoredReport
from onnxray.registry.scenarios.version_scenarios import VersionScenario, list_scenarios, scenario_limits
from onnxray.report.runs import Run
from onnxray.web.context import current_catalog
from onnxray.web.dashboard.gate import ShownVerdict, find_gate, recorded_gate
from onnxray.web.dashboard.runs import progress_of, runs_of
from onnxray.web.dashboard.tabs import VERSION, render_tab, tab

pages = Blueprint("scenarios", __name__)


@tab(pages, "/scenarios")
def listing(stored: StoredReport) -> str:
    scenarios, runs = _scenarios_and_runs(stored.version)
    return render_tab(
        "scenarios",
        stored,
        scenarios=scenarios,
        runs=runs,
        limits=scenario_limits(current_catalog(), stored),
        gate=recorded_gate(stored.version),
        rules_of=_rules_of,
        progress=_progress(scenarios, runs),
    )


@pages.get(f"{VERSION}/scenarios/progress")
def progress(model: str, ref: str) -> dict[str, str]:
    """What the page polls while figures or runs are pending."""
    return {"status": _progress(*_scenarios_and_runs(current_catalog().version(model, ref)))}


@pages.get(f"{VERSION}/scenarios/<name>/rules")
def rules(model: str, ref: str, name: str) -> str:
    """The stored policy's verdict on one scenario. It may wait for a worker, so the page does not wait for it."""
    stored = current_catalog().report(model, ref)
    gate = find_gate(stored)
    return render_template(
        "parts/scenario_rules.html", version=stored.version, gate=gate, results=_rules_of(gate, name)
    )


def _scenarios_and_runs(version: Version) -> tuple[list[VersionScenario], list[Run]]:
    scenarios = list_scenarios(current_catalog(), version.model, version.version, seconds=0)
    return scenarios, [run for run in runs_of(version) if run.scenario is not None]


def _progress(scenarios: list[VersionScenario], runs: list[Run]) -> str:
    pending = [each.name for each in scenarios if each.status in ("queued", "running")]
    return " ".join([*pending, progress_of(runs)]).strip()


def _rules_of(gate: ShownVerdict | None, name: str) -> list[RuleResult]:
    results = gate.verdict.results if gate else []
    return [result for result in results if (result.name.section, result.name.subject) == ("scenarios", name)]
