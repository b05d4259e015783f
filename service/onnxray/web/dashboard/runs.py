"""A version's runs and scenarios: their lists, one run's page, and what other pages say of them."""

import base64
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Literal

from flask import render_template

from onnxray.gate.verdict import RuleResult
from onnxray.registry.records import Version
from onnxray.registry.reports.stored import StoredReport
from onnxray.registry.runs import attachments
from onnxray.registry.runs.current import current_runs, runs_with_departures, why_waiting
from onnxray.registry.runs.headline import Departure
from onnxray.registry.runs.version_runs import VersionRuns
from onnxray.registry.scenarios.version_scenarios import list_scenarios, scenario_limits
from onnxray.render.diff import by_parent
from onnxray.report.changed_samples import ChangedSample, ChangedSamples, Picture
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
    """A version's current runs."""

    headline: Run | None  # At its own sizes and against its baseline. It alone gives the version's status.
    others: list[Run]
    departures: dict[int | None, Departure]  # By run id: what makes it exploratory.
    absences: dict[int | None, str]  # By run id: why its runner does not take it.
    runs_are_off: bool

    @property
    def pending(self) -> bool:
        return any(run and run.status != "ended" for run in (self.headline, *self.others))


def runs_digest(version: Version) -> RunsDigest:
    found = runs_with_departures(current_catalog(), version.model, [version.version]).get(version.version, [])
    runs = [run for run, _ in found]
    departures = {run.id: departure for run, departure in found if departure}
    headline = next((run for run in runs if run.id not in departures and run.scenario is None), None)
    reasons = {run.id: why_waiting(current_catalog(), run) for run in runs if run.status != "ended"}
    absences = {run_id: reason for run_id, reason in reasons.items() if reason}
    others = [run for run in runs if run is not headline]
    return RunsDigest(headline, others, departures, absences, current_registry().settings.run == "off")


def runs_of(version: Version) -> list[Run]:
    return current_runs(current_catalog(), version.model, [version.version]).get(version.version, [])


@tab("/runs")
def run_list(stored: StoredReport) -> str:
    window, _ = read_parameters(Paged())
    version = stored.version
    digest = runs_digest(version)  # Read first, so that a run which ends between the two reads is looked for.
    listed = VersionRuns(current_catalog(), version.model, version.version).page(window)
    return render_tab("runs", stored, page=listed, window=window, digest=digest)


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
        digest=runs_digest(stored.version),
        reproducer_bytes=attachments.reproducer_bytes(current_registry(), found),
        absence=why_waiting(current_catalog(), found),
        profile=profile,
        module_times=by_parent(slowest, lambda module: module.name),
        error_node=stored.node(found.error.node_id)
        if found.error and found.error.node_id is not None
        else None,
        cpu_nodes=[stored.node(node_id) for node_id in left_to_cpu],
    )


# The samples whose decisions changed.


@pages.app_template_global()
def changed_samples(run: Run) -> ChangedSamples:
    return attachments.changed_samples(current_registry(), run)


@pages.app_template_filter()
def data_url(picture: Picture) -> str:
    """A picture is part of its page, so it has no address of its own to guard or to cache."""
    return "data:image/png;base64," + base64.b64encode(picture.png).decode()


@pages.app_template_filter()
def marked_line(sample: ChangedSample, side: Literal["before", "after"]) -> list[tuple[list[str], bool]]:
    """Returns one side's line of text in pieces, each with whether the other side has it too."""
    edits = SequenceMatcher(None, sample.before.line, sample.after.line, autojunk=False).get_opcodes()
    return [
        (sample.before.line[i:j] if side == "before" else sample.after.line[k:m], tag == "equal")
        for tag, i, j, k, m in edits
    ]


# What a run says about whether the model works. Every page that shows a run takes its words and colour from here.


# From this relative error on, outputs of all zeros would be as close.
_TOTAL_ERROR = 1.0
_FEW_KEPT = 0.5  # Of the decisions.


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
    return _standing_of_answers(run)


def _standing_of_answers(run: Run) -> RunStanding:
    """Lost decisions come before any distance. Each label and headline says which comparison it is about."""
    kept = (run.against, ""), (run.expected, " of the expected outputs"), (run.reference, " of ONNX Runtime")
    changed = [
        (each.decisions, whose)
        for each, whose in kept
        if each and each.decisions and each.decisions.kept < each.decisions.total
    ]
    keeps = "".join(decisions.in_words + whose for decisions, whose in changed[:1])
    severities = {finding.severity for finding in run.findings}
    for severity, state in (("error", "failed"), ("warning", "warning")):
        if severity in severities:
            headline = f"The model runs, with {severity}s" + (f", and {keeps}" if keeps else "")
            return RunStanding(state, f"runs with {severity}s", headline)
    far_off = [
        each for each in (run.expected, run.against) if each and (each.relative_error or 0) >= _TOTAL_ERROR
    ]
    if changed:
        is_grave = far_off or any((decisions.share or 0) < _FEW_KEPT for decisions, _ in changed)
        label = (
            "differs from expected"
            if run.expected and changed[0][0] is run.expected.decisions
            else "decisions changed"
        )
        return RunStanding("warning" if is_grave else "info", label, f"The model runs, but {keeps}")
    if far_off:
        is_base = run.against is far_off[0]
        other = f"those of {run.against.version}" if run.against and is_base else "the expected"
        headline = f"The model runs, but its outputs are far from {other}: off{_by_how_much(far_off[0])}"
        return RunStanding("warning", "outputs far off" if is_base else "far from expected", headline)
    if run.expected and has_moved(run.expected):
        headline = f"The model runs, and its outputs differ from the expected{_by_how_much(run.expected)}"
        return RunStanding("info", "differs from expected", headline)
    if run.against and has_moved(run.against):
        decisions = run.against.decisions
        start = (
            f"The model runs and {decisions.in_words}, but"
            if decisions and decisions.total
            else "The model runs, and"
        )
        return RunStanding("info", "outputs moved", f"{start} its outputs moved{_by_how_much(run.against)}")
    return RunStanding("passed", "runs", "The model runs")


def has_moved(comparison: Comparison) -> bool:
    return any(output.has_moved for output in comparison.outputs)


@pages.app_template_filter()
def telling_error(comparison: Comparison) -> float | None:
    """Returns the relative error, unless it leaves out what moved, such as an output of strings."""
    error = comparison.relative_error
    return None if has_moved(comparison) and (error or 0) < NOTICEABLE_ERROR else error


def _by_how_much(comparison: Comparison) -> str:
    error = telling_error(comparison)
    return f" by {format_share(error)}" if error else ""


# A version's scenarios: their sizes, figures, limits and runs.


@tab("/scenarios")
def scenario_list(stored: StoredReport) -> str:
    scenarios = list_scenarios(current_catalog(), stored.version.model, stored.version.version, seconds=0)
    runs = [run for run in runs_of(stored.version) if run.scenario is not None]
    statuses = {each.status for each in scenarios} | {run.status for run in runs}
    return render_tab(
        "scenarios",
        stored,
        scenarios=scenarios,
        runs=runs,
        limits=scenario_limits(current_catalog(), stored),
        gate=recorded_gate(stored.version),
        rules_of=_rules_of,
        pending=bool({"queued", "running"} & statuses),
    )


@pages.get(f"{VERSION}/scenarios/<name>/rules")
def scenario_rules(model: str, ref: str, name: str) -> str:
    """The stored policy's verdict on one scenario. It may wait for a worker, so the page does not wait for it."""
    stored = current_catalog().report(model, ref)
    gate = find_gate(stored)
    return render_template(
        "parts/scenario_rules.html", version=stored.version, gate=gate, results=_rules_of(gate, name)
    )


def _rules_of(gate: ShownVerdict | None, name: str) -> list[RuleResult]:
    results = gate.verdict.results if gate else []
    return [result for result in results if (result.name.section, result.name.subject) == ("scenarios", name)]
