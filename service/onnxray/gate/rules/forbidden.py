"""`forbid`: findings, operators and changes that the model must not have."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from onnxray.compare.changes.interface import interface_changes
from onnxray.gate.causes.naming import MOST_CAUSES, breaking_causes, finding_causes, node_cause
from onnxray.gate.evidence import Missing, why_missing
from onnxray.gate.policy import BREAKING_CHANGE, Forbidden, needed_runs
from onnxray.gate.rule_names import RuleName
from onnxray.gate.rules.base import (
    Candidate,
    Judged,
    Outcome,
    broken,
    doubtful,
    holds,
    unchecked,
    without_baseline,
)
from onnxray.gate.rules.runs import (
    codes_and_places,
    despite_gaps,
    gaps_in_findings,
    inconclusive,
    is_inconclusive,
    why_not_run,
)
from onnxray.gate.verdict import Breach, Cause
from onnxray.report import Report
from onnxray.report.findings import SEVERITIES, Finding, Severity, gravest_first, places_by_code
from onnxray.report.runs import RUN_FINDING_SEVERITIES, Run
from onnxray.report.stages import FOUND_BY_SELF_CHECKS
from onnxray.text.units import plural

_FOUND_IN_VALUES = ("non_finite_weights", "all_zero_weights", "duplicate_weights", "float16_overflow")


def judge(case: Candidate) -> Iterator[Judged]:
    for forbidden in case.policy.forbid:
        subject = forbidden.code or forbidden.op_type or f"severity.{forbidden.severity}"
        yield Judged(RuleName("forbid", subject), forbidden.level, _forbidden(forbidden, case))


def _forbidden(forbidden: Forbidden, case: Candidate) -> Outcome:
    if forbidden.op_type is not None:
        return _operator(forbidden.op_type, case.report)
    if forbidden.severity is not None:
        return _severity(forbidden.severity, case)
    if forbidden.code == BREAKING_CHANGE:
        return _breaking_change(case)
    if forbidden.code in RUN_FINDING_SEVERITIES:
        return _run_finding(forbidden.code, case)
    return _report_finding(forbidden.code, case.report)


def _report_finding(code: str | None, report: Report) -> Outcome:
    if found := [finding for finding in report.findings if finding.code == code]:
        return _found(found)
    if code in _FOUND_IN_VALUES and (unread := sum(tensor.hash is None for tensor in report.tensors)):
        return unchecked(f"{plural(unread, 'weight')} could not be read, so this cannot be checked.")
    return holds("Not found.")


def _run_finding(code: str | None, case: Candidate) -> Outcome:
    if found := [each for each in _run_findings(case) if each.code == code and not is_inconclusive(each)]:
        return _found(found)
    return _worst_over_runs(case, lambda run: _absent_from(run, code))


def _worst_over_runs(case: Candidate, judge_run: Callable[[Run | Missing], Outcome]) -> Outcome:
    outcomes = []
    for rule, run in zip(needed_runs(case.policy), case.runs, strict=False):
        outcome = judge_run(run)
        is_excused = outcome.state == "broken" and rule.is_on_optional_device
        outcomes.append(replace(outcome, state="doubtful") if is_excused else outcome)
    return min(outcomes, key=lambda outcome: ("broken", "doubtful", "holds").index(outcome.state))


def _absent_from(run: Run | Missing, code: str | None) -> Outcome:
    """Judges a run that did not report this code as an error: whether it shows that the model is free of it."""
    if missing := why_missing(run):
        return unchecked("").quoting([why_not_run(missing)]).adding("So this cannot be checked.")
    assert isinstance(run, Run)
    gaps = (
        [] if code == "does_not_load" else gaps_in_findings(run, of_self_checks=code in FOUND_BY_SELF_CHECKS)
    )
    lowered = [finding for finding in run.findings if is_inconclusive(finding)]
    for finding in lowered:
        if finding.code == code:
            return despite_gaps(inconclusive(doubtful("").quoting([finding.message]), run), gaps)
    if run.outcome == "ran" or (run.outcome == "failed" and code == "does_not_load"):
        return despite_gaps(holds("Not found."), gaps)
    message = "The model did not run, so this cannot be checked."
    return despite_gaps(inconclusive(doubtful(message), run), gaps) if lowered else unchecked(message)


def _severity(severity: Severity, case: Candidate) -> Outcome:
    severities = SEVERITIES[: SEVERITIES.index(severity) + 1]
    found = [each for each in (*case.report.findings, *_run_findings(case)) if each.severity in severities]
    if not found:
        return _worst_over_runs(case, lambda run: _nothing_found(run, severities))
    return _found(gravest_first(found))


def _nothing_found(run: Run | Missing, severities: Sequence[Severity]) -> Outcome:
    """Judges a run with no finding of these severities: whether it looked everywhere."""
    sought = " or ".join(severities)
    if missing := why_missing(run):
        said = f"The analysis found no {sought}."
        outcome = doubtful(said) if missing.by_nature else unchecked(said)
        return outcome.quoting([why_not_run(missing)])
    assert isinstance(run, Run)
    gaps = gaps_in_findings(run, of_self_checks="warning" in severities)
    return despite_gaps(holds(f"No {sought} was found."), gaps)


def _run_findings(case: Candidate) -> list[Finding]:
    return [finding for run in case.runs if isinstance(run, Run) for finding in run.findings]


def _found(findings: Sequence[Finding]) -> Outcome:
    # A finding lists only its first places, so their number counts too.
    places = places_by_code(findings).total()
    breach = Breach(value=places, limit=0, things=codes_and_places(findings))
    messages = list(dict.fromkeys(finding.message for finding in findings))
    return _listing(messages, breach, finding_causes(findings))


def _operator(qualified: str, report: Report) -> Outcome:
    domain, _, op_type = qualified.rpartition("::")
    structure = report.structure
    uses = []
    # The counts of operators spare most checks from reading the nodes. They leave out functions' bodies.
    if structure.functions or any(counted.op_type == op_type for counted in structure.operators):
        nodes = (*report.nodes, *report.function_nodes)
        uses = [node for node in nodes if node.op_type == op_type and domain in ("", node.domain)]
    if not uses:
        return holds(f"No node is a {qualified}.")
    first = f', first "{uses[0].name}"' if uses[0].name else ""
    message = f"{qualified} is used by {plural(len(uses), 'node')}{first}."
    causes = [
        node_cause(node.op_type, node.name, node.id, node.module, "a forbidden operator")
        for node in uses[:MOST_CAUSES]
    ]
    causes[0].in_message = bool(first)
    return broken(message, Breach(value=len(uses), limit=0), causes)


def _breaking_change(case: Candidate) -> Outcome:
    if case.baseline is None:
        return without_baseline(case)
    breaking, _ = interface_changes(case.baseline.report, case.report)
    if not breaking:
        return holds("No input or output breaks a caller.")
    messages = [change.message for change in breaking]
    keys = [json.dumps([change.code, change.name, change.details], sort_keys=True) for change in breaking]
    return _listing(messages, Breach(things=messages, keys=keys), breaking_causes(breaking))


def _listing(messages: list[str], breach: Breach, causes: list[Cause]) -> Outcome:
    outcome = broken("", breach, causes).quoting(messages[:MOST_CAUSES])
    more = len(messages) - MOST_CAUSES
    return outcome.adding(f"And {more:,} more.") if more > 0 else outcome
