"""Builds causes, each with the sentence that names it, from nodes, weights, modules, issues and findings."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from onnxray.compare.changes.nodes import describe_node
from onnxray.compare.comparison import diff
from onnxray.compare.records import BreakingChange, Diff
from onnxray.gate.verdict import Cause
from onnxray.report import Report
from onnxray.report.compatibility import Issue
from onnxray.report.findings import Finding
from onnxray.report.runs import LatencyCause, Suspect
from onnxray.report.structure import LiveTensor
from onnxray.text.remedies import plain_advice
from onnxray.text.units import format_milliseconds, format_percent, format_shape

MOST_CAUSES = 5
# A suspect that does less than this share of the first one's harm is not worth a reader's time.
_NOTABLE_SHARE = 0.2


@dataclass(frozen=True)
class ReportPair:
    """A baseline's report and the checked version's."""

    base: Report
    head: Report

    @cached_property
    def diff(self) -> Diff:
        """Reads both reports whole, so only a broken rule asks for it."""
        return diff(self.base, self.head)


def node_cause(
    op_type: str, name: str, node_id: int | None, module: str | None, change: str, amount: float | None = None
) -> Cause:
    return Cause(
        message=f"{describe_node(op_type, name, node_id, module)}: {change}",
        change=change,
        node=name or None,
        node_id=node_id,
        op_type=op_type,
        module=module or None,
        amount=amount,
    )


def weight_cause(name: str, node_id: int | None, module: str, change: str, amount: int) -> Cause:
    where = f" in {module}" if module and module not in name.replace(".", "/") else ""
    return Cause(
        message=f'Weight "{name}"{where}: {change}',
        change=change,
        node_id=node_id,
        weight=name,
        module=module or None,
        amount=amount,
    )


def operator_cause(op_type: str, change: str, amount: int) -> Cause:
    """A cause that is all the nodes of one operator."""
    return Cause(message=f"{op_type}: {change}", change=change, op_type=op_type, amount=amount)


def module_cause(path: str, change: str, amount: int) -> Cause:
    label = f"Module {path}" if path else "The model"
    return Cause(message=f"{label}: {change}", change=change, module=path or None, amount=amount)


def model_cause(label: str, change: str, amount: int | None = None) -> Cause:
    """A cause that is no node, weight or module, such as an input."""
    return Cause(message=f"{label}: {change}", change=change, amount=amount)


def value_at_peak(value: LiveTensor) -> Cause:
    change = f"{value.dtype} {format_shape(value.shape)}, held at the peak"
    cause = model_cause(f'Value "{value.name}"', change, value.bytes)
    cause.node_id = value.producer
    return cause


def issue_causes(issues: Sequence[Issue]) -> list[Cause]:
    """Returns a cause for each of a target's first issues. Its amount is the MACs of the nodes affected."""
    causes = []
    for issue in issues[:MOST_CAUSES]:
        if issue.op_type is None:
            cause = Cause(message=issue.reason, change=issue.reason)
        else:
            cause = node_cause(issue.op_type, issue.node or "", issue.node_id, None, issue.reason, issue.macs)
        if issue.node_count > 1:
            cause.message += f" This affects {issue.node_count:,} nodes."
        if issue.advice:
            cause.message += f" {plain_advice(issue.advice)}"
        causes.append(cause)
    return causes


def finding_causes(findings: Sequence[Finding]) -> list[Cause]:
    """Returns the findings' places as causes: the first of each finding, then the second of each, and so on."""
    named = {name for finding in findings[:MOST_CAUSES] for name in finding.named}
    causes = []
    for index in range(MOST_CAUSES):
        for finding in findings:
            if index < len(finding.places):
                place = finding.places[index]
                is_node = place.node_id is not None and place.tensor_id is None
                label = f'"{place.name}"' if place.name or not is_node else f"Node {place.node_id}"
                cause = Cause(
                    message=f"{label}: {finding.code}",
                    change=finding.code,
                    node=place.name if is_node else None,
                    node_id=place.node_id,
                    weight=None if place.tensor_id is None else place.name,
                    in_message=place.name in named,
                )
                causes.append(cause)
    return causes[:MOST_CAUSES]


def breaking_causes(changes: Sequence[BreakingChange]) -> list[Cause]:
    return [
        Cause(message=change.message, change=change.code, in_message=True) for change in changes[:MOST_CAUSES]
    ]


def slowdown_causes(found: Sequence[LatencyCause]) -> list[Cause]:
    """Returns a run's latency causes as those of a rule. The amount is the milliseconds that each adds."""
    return [
        Cause(
            message=each.message,
            change=f"adds {format_milliseconds(each.milliseconds)}",
            node=each.node,
            node_id=each.node_id,
            op_type=each.op_type,
            module=each.module or None,
            amount=each.milliseconds,
        )
        for each in found[:MOST_CAUSES]
    ]


def recorded_causes(suspects: Sequence[Suspect]) -> list[Cause]:
    """Returns a cause for each suspect against the expected outputs."""
    causes = []
    for each in suspects[:MOST_CAUSES]:
        change = each.change or "differs from the expected"
        cause = node_cause(each.op_type, each.node, each.node_id, each.module, change, each.error)
        cause.message = each.in_words
        causes.append(cause)
    return causes


def suspect_causes(suspects: Sequence[Suspect]) -> list[Cause]:
    """Returns a cause for each notable suspect. Its amount is the relative error that the node adds by itself."""
    weights = [each.error if each.harm is None else each.harm for each in suspects]
    causes = []
    for suspect, weight in zip(suspects[:MOST_CAUSES], weights, strict=False):
        if weight >= weights[0] * _NOTABLE_SHARE:
            change = f"adds an error of {format_percent(suspect.error)}"
            if suspect.harm is not None:
                change += f" and moves the outputs by {format_percent(suspect.harm)}"
            if suspect.change:
                change = f"{suspect.change}, which {change}"
            causes.append(
                node_cause(
                    suspect.op_type, suspect.node, suspect.node_id, suspect.module, change, suspect.error
                )
            )
    return causes
