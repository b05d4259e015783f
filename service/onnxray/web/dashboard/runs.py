"""A version's runs and scenarios: their lists, one run's page, and what other pages say of them."""

from collections.abc import Iterable
from dataclasses import dataclass

from flask import render_template

from onnxray.gate.verdict import RuleResult
from onnxray.registry.records import Version
from onnxray.registry.reports.stored import StoredReport
from onnxray.registry.runs.current import current_runs, why_waiting
from onnxray.registry.runs.version_runs import VersionRuns
from onnxray.registry.scenarios.version_scenarios import VersionScenario, list_scenarios, scenario_limits
from onnxray.render.diff import by_parent
from onnxray.report.runs import NOTICEABLE_ERROR, Comparison, Run
from onnxray.text.units import format_share
from onnxray.web.api.parameters import Paged
from onnxray.web.api.routes import VERSION
from onnxray.web.context import current_catalog, current_registry
from onnxray.web.dashboard.common import (
    ShownVerdict,
    find_gate,
    pages,
    read_parameters,
    recorded_gate,
    render_tab,
    tab,
)

_LISTED_MODULES = 500
_LISTED_CPU_NODES = 30


@dataclass(frozen=True)
class RunsDigest:
    """A version's current runs. The first one says most about it."""

    runs: list[Run]
    absences: dict[int | None, str]  # By run id: why its runner does not take it.
    runs_are_off: bool

    @property
    def progress(self) -> str:
        return progress_of(self.runs)


def runs_digest(version: Version) -> RunsDigest:
    runs = runs_of(version)
    reasons = {run.id: why_waiting(current_catalog(), run) for run in runs if run.status != "ended"}
    absences = {run_id: reason for run_id, reason in reasons.items() if reason}
    return RunsDigest(runs, absences, runs_are_off=current_registry().settings.run == "off")


def runs_of(version: Version) -> list[Run]:
    return current_runs(current_catalog(), version.model, [version.version]).get(version.version, [])


def progress_of(runs: Iterable[Run]) -> str:
    """Returns a text that changes whenever one of the runs starts or ends, and is empty once all have ended."""
    return " ".join(f"{run.id}:{run.status}" for run in runs if run.status != "ended")


@tab("/runs")
def run_list(stored: StoredReport) -> str:
    window, _ = read_parameters(Paged())
    version = stored.version
    digest = runs_digest(version)  # Read first, so that the page reloads if a run ends between the two reads.
    listed = VersionRuns(current_catalog(), version.model, version.version).page(window)
    return render_tab("runs", stored, page=listed, window=window, digest=digest)


@pages.get(f"{VERSION}/runs/progress")
def run_progress(model: str, ref: str) -> dict[str, str]:
    """What a page with pending runs polls."""
    return {"status": progress_of(runs_of(current_catalog().version(model, ref)))}


@tab("/runs/<run>")
def run_page(stored: StoredReport, run: str) -> str:
    runs = VersionRuns(current_catalog(), stored.version.model, stored.version.version)
    found = runs.get(run)
    profile = runs.profile(found) if found.outcome == "ran" else None
    slowest = profile.modules[:_LISTED_MODULES] if profile else []
    left_to_cpu = found.provider_nodes.cpu_node_ids[:_LISTED_CPU_NODES] if found.provider_nodes else []
    return render_tab(
        "run",
        stored,
        run=found,
        absence=why_waiting(current_catalog(), found),
        profile=profile,
        module_times=by_parent(slowest, lambda module: module.name),
        error_node=stored.node(found.error.node_id)
        if found.error and found.error.node_id is not None
        else None,
        cpu_nodes=[stored.node(node_id) for node_id in left_to_cpu],
    )


# What a run says about whether the model works. Every page that shows a run takes its words and colour from here.


# From this relative error on, outputs of all zeros would be as close.
_TOTAL_ERROR = 1.0


@dataclass(frozen=True)
class RunStanding:
    state: str  # One that `ui.badge` knows.
    label: str  # For a badge.
    headline: str

    @property
    def tone(self) -> str:
        return {"passed": "good", "failed": "bad", "warning": "warn", "unknown": "plain"}.get(
            self.state, "note"
        )


def run_standing(run: Run) -> RunStanding:
    """Only a run with nothing against it is green. How far outputs may move is for a policy to say."""
    if run.status == "queued":
        return RunStanding("queued", "run queued", "Waiting to be run")
    if run.status == "running":
        return RunStanding("running", "being run", "Being run")
    if run.outcome == "refused":
        return RunStanding("failed", "does not load", "The model does not load")
    if run.outcome == "failed":
        return RunStanding("failed", "fails to run", "The model loads, but does not run")
    if run.outcome != "ran":
        return RunStanding("unknown", "not tried", "Not tried, so whether the model works is unknown")
    severities = {finding.severity for finding in run.findings}
    if "error" in severities:
        return RunStanding("failed", "runs with errors", "The model runs, with errors")
    if "warning" in severities:
        return RunStanding("warning", "runs with warnings", "The model runs, with warnings")
    for comparison, other in ((run.expected, "the expected"), (run.against, "the baseline's")):
        if comparison and (comparison.relative_error or 0) >= _TOTAL_ERROR:
            headline = f"The model runs, but its outputs are far from {other}: off{_by_how_much(comparison)}"
            return RunStanding("warning", "outputs far off", headline)
    if run.expected and has_moved(run.expected):
        headline = f"The model runs, and its outputs differ from the expected{_by_how_much(run.expected)}"
        return RunStanding("info", "outputs differ", headline)
    if run.against and has_moved(run.against):
        headline = f"The model runs, and its outputs moved{_by_how_much(run.against)}"
        return RunStanding("info", "outputs moved", headline)
    return RunStanding("passed", "runs", "The model runs")


def has_moved(comparison: Comparison) -> bool:
    return any(output.has_moved for output in comparison.outputs)


def _by_how_much(comparison: Comparison) -> str:
    """Returns nothing where the figure leaves out what moved, such as an output of strings."""
    error = comparison.relative_error
    return f" by {format_share(error)}" if error is not None and error >= NOTICEABLE_ERROR else ""


# A version's scenarios: their sizes, figures, limits and runs.


@tab("/scenarios")
def scenario_list(stored: StoredReport) -> str:
    scenarios, runs = _scenarios_and_runs(stored.version)
    return render_tab(
        "scenarios",
        stored,
        scenarios=scenarios,
        runs=runs,
        limits=scenario_limits(current_catalog(), stored),
        gate=recorded_gate(stored.version),
        rules_of=_rules_of,
        progress=_pending(scenarios, runs),
    )


@pages.get(f"{VERSION}/scenarios/progress")
def scenario_progress(model: str, ref: str) -> dict[str, str]:
    """What the page polls while figures or runs are pending."""
    return {"status": _pending(*_scenarios_and_runs(current_catalog().version(model, ref)))}


@pages.get(f"{VERSION}/scenarios/<name>/rules")
def scenario_rules(model: str, ref: str, name: str) -> str:
    """The stored policy's verdict on one scenario. It may wait for a worker, so the page does not wait for it."""
    stored = current_catalog().report(model, ref)
    gate = find_gate(stored)
    return render_template(
        "parts/scenario_rules.html", version=stored.version, gate=gate, results=_rules_of(gate, name)
    )


def _scenarios_and_runs(version: Version) -> tuple[list[VersionScenario], list[Run]]:
    scenarios = list_scenarios(current_catalog(), version.model, version.version, seconds=0)
    return scenarios, [run for run in runs_of(version) if run.scenario is not None]


def _pending(scenarios: list[VersionScenario], runs: list[Run]) -> str:
    pending = [each.name for each in scenarios if each.status in ("queued", "running")]
    return " ".join([*pending, progress_of(runs)]).strip()


def _rules_of(gate: ShownVerdict | None, name: str) -> list[RuleResult]:
    results = gate.verdict.results if gate else []
    return [result for result in results if (result.name.section, result.name.subject) == ("scenarios", name)]
