"""`scenarios`: limits on the figures at named input sizes, against the baseline's at the same sizes."""

from collections.abc import Iterator

from onnxray.compare.figures import FIGURES, analysed_shape
from onnxray.gate.evidence import Missing, ScenarioEvidence, Why, usable
from onnxray.gate.policy import RELATIVE_BOUNDS, ScenarioRule
from onnxray.gate.rule_names import RuleName
from onnxray.gate.rules import limits
from onnxray.gate.rules.base import Candidate, Judged, Outcome, holds, unchecked
from onnxray.report import Report
from onnxray.report.scenarios import ScenarioFigures
from onnxray.report.structure import Summary
from onnxray.text.units import format_shape

_NOT_GIVEN = ScenarioEvidence(Missing(Why.GAP, "Its figures were not given."))


def judge(case: Candidate) -> Iterator[Judged]:
    for name, rule in case.policy.scenarios.items():
        evidence = case.scenarios.get(name, _NOT_GIVEN)
        if rule.limits:
            yield from _limits(name, rule, evidence, case)
        else:
            fault = _fault(name, evidence)
            yield Judged(RuleName("scenarios", name), "fail", fault or holds("The model takes these sizes."))


def _limits(name: str, rule: ScenarioRule, evidence: ScenarioEvidence, case: Candidate) -> Iterator[Judged]:
    for figure, limit in rule.limits.items():
        for bound in limit.bounds:
            outcome = _fault(name, evidence)
            if outcome is None and bound in RELATIVE_BOUNDS and case.baseline is not None:
                outcome = _baseline_fault(name, evidence)
            if outcome is None:
                outcome = limits.judge_bound(FIGURES[figure], limit, bound, _sides(name, evidence, case))
            yield Judged(RuleName("scenarios", name, f"limits.{figure}.{bound}"), limit.level, outcome)


def _fault(name: str, evidence: ScenarioEvidence) -> Outcome | None:
    if isinstance(missing := usable(evidence.head), Missing):
        return unchecked(f'The scenario "{name}" cannot be checked. {missing.message}')
    return None


def _baseline_fault(name: str, evidence: ScenarioEvidence) -> Outcome | None:
    head, base = evidence.head, evidence.base or _NOT_GIVEN.head
    assert isinstance(head, ScenarioFigures)
    if isinstance(base, ScenarioFigures) and {finding.code for finding in base.findings} == {"unknown_dim"}:
        # An export may add or rename a dimension. That does no harm while the inputs are of the same shapes.
        reason = _other_shape(base.summary, head.summary)
    elif isinstance(missing := usable(base), Missing):
        reason = missing.message
    else:
        return None
    return unchecked(f'The baseline has no figures for the scenario "{name}". {reason}') if reason else None


def _other_shape(base: Summary, head: Summary) -> str:
    before = {port.name: analysed_shape(port, base) for port in base.inputs}
    remedy = "Its dimensions have other names, so give the scenario's sizes as shapes."
    for port in head.inputs:
        shape = analysed_shape(port, head)
        if before.get(port.name, shape) != shape:
            shapes = f"{format_shape(before[port.name])} there and {format_shape(shape)} here"
            return f'The input "{port.name}" is {shapes}. {remedy}'
    if base.assumed_dims and before.keys().isdisjoint(port.name for port in head.inputs):
        return "Its inputs and dimensions have other names."
    return ""


def _sides(name: str, evidence: ScenarioEvidence, case: Candidate) -> limits.Sides:
    assert isinstance(evidence.head, ScenarioFigures)
    base = None
    if case.baseline is not None and isinstance(evidence.base, ScenarioFigures):
        base = _with_missing_files(evidence.base, case.baseline.report)
    return limits.Sides(case, _with_missing_files(evidence.head, case.report), base, name)


def _with_missing_files(figures: ScenarioFigures, report: Report) -> ScenarioFigures:
    missing = [finding for finding in report.findings if finding.code == "missing_external_data"]
    return ScenarioFigures(figures.summary, missing)
