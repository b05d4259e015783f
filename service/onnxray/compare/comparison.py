"""Puts a diff together."""

from onnxray.compare.changes.interface import interface_changes, predates_pins, reported_pins
from onnxray.compare.changes.modules import module_changes
from onnxray.compare.changes.nodes import node_changes, rewired_outputs
from onnxray.compare.changes.weights import weight_changes
from onnxray.compare.figures import FIGURES, size_mismatch
from onnxray.compare.headline import headline
from onnxray.compare.matching.models import match_models
from onnxray.compare.matching.pairing import Pairing
from onnxray.compare.records import (
    Change,
    Diff,
    FigureChange,
    FindingChange,
    FindingChanges,
    OperatorChange,
    SummaryChanges,
    TargetChange,
    WeightChanges,
)
from onnxray.garbage import without_garbage_collection
from onnxray.report import Report
from onnxray.report.base import Json
from onnxray.report.findings import places_by_code
from onnxray.text.units import plural

_NOTABLE_SHARE = 0.005


@without_garbage_collection()
def diff(base: Report, head: Report) -> Diff:
    """Returns what changed from `base` to `head`, whatever their internal names, node order or storage."""
    pairing = match_models(base, head)
    nodes, weights = node_changes(pairing), weight_changes(pairing)
    breaking, harmless = interface_changes(base, head)
    harmless += rewired_outputs(pairing)
    not_compared, opsets = _not_compared(pairing, weights), _opset_changes(pairing)
    same_interface = not breaking and all(change.code == "dim_renamed" for change in harmless)
    same_nodes = not (nodes.added or nodes.removed or nodes.changed or opsets)
    same_weights = not (weights.added or weights.removed or weights.changed)
    figures = {name: figure.change(base.summary, head.summary) for name, figure in FIGURES.items()}
    result = Diff(
        identical=same_interface and same_nodes and same_weights and not not_compared,
        headline="",
        warnings=not_compared + _cautions(base, head),
        breaking=breaking,
        interface=harmless,
        summary=SummaryChanges(**figures),
        compatibility=_target_changes(base, head),
        findings=_finding_changes(base, head, same_nodes=same_nodes),
        modules=module_changes(pairing, nodes, weights),
        operators=_operator_changes(base, head),
        nodes=nodes,
        weights=weights,
        metadata=_changes(_metadata(base), _metadata(head)),
    )
    result.headline = headline(result, base, head, opsets)
    return result


def _not_compared(pairing: Pairing, weights: WeightChanges) -> list[str]:
    """Says what could not be compared. The two sides are then not known to be identical."""
    sides = pairing.base, pairing.head
    counts = (
        (len(weights.unknown), "weight", "the values could not be read"),
        (
            max(side.nodes_with_unread_attributes for side in sides),
            "node",
            "an attribute's values could not be read",
        ),
        (max(side.unexpanded_calls for side in sides), "function call", "the body was not analysed"),
    )
    return [f"{plural(count, noun)} could not be compared: {why}." for count, noun, why in counts if count]


def _cautions(base: Report, head: Report) -> list[str]:
    """Says what makes the two reports hard to compare, though the models may be identical."""
    cautions = []
    if mismatch := size_mismatch(base, head):
        cautions.append(
            f"The two were analysed at different dims: {mismatch}. MACs and memory do not compare."
        )
    if base.analyser_version != head.analyser_version:
        versions = f"{base.analyser_version} and {head.analyser_version}"
        cautions.append(f"The two were analysed by different releases ({versions}), which can shift figures.")
    if predates_pins(base) and reported_pins(head):
        cautions.append(
            "The head has a pinned dimension. The base was analysed before those were looked for: "
            "analyse it again to see whether that is new."
        )
    return cautions


def _opset_changes(pairing: Pairing) -> dict[str, Change]:
    """Returns the domains whose matched nodes are in another opset."""
    base, head = pairing.base.report, pairing.head.report
    has_functions = base.function_nodes or head.function_nodes  # Those import opsets of their own.
    if base.structure.metadata.opsets == head.structure.metadata.opsets and not has_functions:
        return {}
    changes = {}
    for old, new in pairing.in_head.items():
        before, after = pairing.base.vertices[old], pairing.head.vertices[new]
        if before.node and after.node and before.node.opset != after.node.opset:
            changes[after.node.domain] = Change(before.node.opset, after.node.opset)
    return changes


def _target_changes(base: Report, head: Report) -> list[TargetChange]:
    before = {entry.target: entry for entry in base.compatibility}
    changes = []
    for new in head.compatibility:
        old = before.get(new.target)
        if old and (old.verdict != new.verdict or _moved_notably(old.macs_share, new.macs_share)):
            reason = new.issues[0].reason if new.issues else None
            changes.append(
                TargetChange(new.target, old.verdict, new.verdict, old.macs_share, new.macs_share, reason)
            )
    return changes


def _moved_notably(old_share: float | None, new_share: float | None) -> bool:
    return old_share is not None and new_share is not None and abs(new_share - old_share) >= _NOTABLE_SHARE


def _finding_changes(base: Report, head: Report, *, same_nodes: bool) -> FindingChanges:
    before, after = places_by_code(base.findings), places_by_code(head.findings)
    changes = FindingChanges([], [], [])
    for code in after | before:
        # Names show more blocks than the graph alone does, but cannot make a block odd or mend it.
        if before[code] == after[code] or (same_nodes and code == "odd_block"):
            continue
        shown = next(finding for finding in (*head.findings, *base.findings) if finding.code == code)
        change = FindingChange(code, shown.severity, shown.message, before[code], after[code])
        if not before[code]:
            changes.added.append(change)
        elif not after[code]:
            changes.removed.append(change)
        else:
            changes.changed.append(change)
    return changes


def _operator_changes(base: Report, head: Report) -> list[OperatorChange]:
    """Returns the operators whose count changed, the largest change first."""
    before, after = _operator_counts(base), _operator_counts(head)
    changes = []
    for domain, op_type in before | after:
        count = FigureChange.of(before.get((domain, op_type), 0), after.get((domain, op_type), 0))
        if count.delta:
            changes.append(OperatorChange(op_type, domain, count))
    return sorted(changes, key=lambda change: (-abs(change.count.delta or 0), change.op_type))


def _operator_counts(report: Report) -> dict[tuple[str, str], int]:
    return {(operator.domain, operator.op_type): operator.count for operator in report.structure.operators}


def _metadata(report: Report) -> dict[str, Json]:
    metadata = report.structure.metadata
    flat = {name: getattr(metadata, name) for name in metadata.__struct_fields__}
    for group in ("opsets", "properties"):
        flat |= {f"{group}.{key}": value for key, value in flat.pop(group).items()}
    return flat


def _changes(before: dict[str, Json], after: dict[str, Json]) -> dict[str, Change]:
    changes = {key: Change(before.get(key), after.get(key)) for key in before | after}
    return {key: change for key, change in changes.items() if change.base != change.head}
