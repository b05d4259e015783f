"""The edits that a diff finds, each placed at a node of the head and put in a few words."""

from collections.abc import Iterator
from typing import NamedTuple

from onnxray.compare.changes.nodes import node_changes
from onnxray.compare.changes.notes import attribute_note, change_note, weight_note
from onnxray.compare.changes.weights import weight_changes
from onnxray.compare.matching.models import match_models, node_ids_in_base
from onnxray.compare.records import Change, ChangedNode, ChangedWeight, NodeChanges
from onnxray.report import Report
from onnxray.report.compatibility import QUANTIZERS
from onnxray.report.graph import Node
from onnxray.running.compare.matching import pair_start
from onnxray.running.findings import bounded
from onnxray.running.float16 import computes_in_float16

_MOST_NOTES = 3


class Edit(NamedTuple):
    """Edits sort with the likeliest cause first."""

    is_structural: (
        bool  # A node was added, removed or rewired, as opposed to given other settings or weights.
    )
    node_id: int
    change: str


def find_edits(base: Report, head: Report) -> dict[int, Edit]:
    """Returns the edits by node. Those that merely convert the model to another precision are left out."""
    pairing = match_models(base, head)
    nodes = node_changes(pairing)
    is_converted = _precision(base) != _precision(head)
    notes: dict[int, list[str]] = {}
    for changed in nodes.changed:
        if found := list(_setting_notes(changed, base, head, is_converted)):
            notes[changed.head_id] = found
    for weight in weight_changes(pairing).changed:
        if "dtype" not in weight.aspects:
            for node_id in weight.head.node_ids:
                notes.setdefault(node_id, []).append(_weight_note(weight, base, head))
    edits = {}
    if not is_converted:
        structural = _structural_changes(base, head, nodes, node_ids_in_base(pairing))
        edits = {node_id: Edit(True, node_id, bounded(change)) for node_id, change in structural}
    for node_id, found in notes.items():
        start = pair_start(head, head.node(node_id))
        if start is None or start.id not in notes:  # A Q/DQ pair is one suspect.
            edits[node_id] = Edit(False, node_id, bounded("; ".join(found[:_MOST_NOTES])))
    return edits


def _precision(report: Report) -> tuple[object, ...]:
    return report.structure.quantization.scheme, computes_in_float16(report)


def _weight_note(weight: ChangedWeight, base: Report, head: Report) -> str:
    """A single number, such as a scale, is shown as it was and is."""
    match base.tensors[weight.base.id].sample, head.tensors[weight.head.id].sample:
        case [float(old)], [float(new)]:
            return f'"{weight.name}" {change_note(Change(old, new))}'
    return f'weight "{weight.name}": {weight_note(weight)}'


def _setting_notes(changed: ChangedNode, base: Report, head: Report, is_converted: bool) -> Iterator[str]:
    """Constant inputs count as settings too, except where converting has rounded them all."""
    attributes = base.node(changed.base_id).attributes | head.node(changed.head_id).attributes
    for name, change in changed.attributes.items():
        is_typed = name in ("to", "dtype") or isinstance(attributes.get(name, {}), dict)
        if not (is_converted and is_typed):
            yield f"{name} {attribute_note(changed.op_type, name, change)}"


def _structural_changes(
    base: Report, head: Report, nodes: NodeChanges, base_ids: dict[int, int]
) -> Iterator[tuple[int, str]]:
    """Yields ids in the head with what happened there. Of two for one node, the later says more."""
    added = {each.id for each in nodes.added}
    removed = {each.id: base.node(each.id) for each in nodes.removed}
    head_ids = {old: new for new, old in base_ids.items()}
    # A removed node by what it read first: the id in the head of that value's producer, or else its name.
    removed_after = {_first_source(node, head_ids): node for node in removed.values()}
    for node_id in added:
        node = head.node(node_id)
        if node.op_type not in QUANTIZERS and any(value.constant != "always" for value in node.outputs):
            replaced = removed_after.pop(_first_source(node, None), None)
            yield node_id, f"{replaced.op_type} → {node.op_type}" if replaced else "this node was added"
    # A node that now reads an added one is no edit of its own.
    kept = [
        node_id
        for node_id in base_ids
        if added.isdisjoint(each.producer for each in head.node(node_id).inputs)
    ]
    rewired = {changed.head_id: changed.rewired for changed in nodes.changed}
    for node_id in kept:
        inputs = base.node(base_ids[node_id]).inputs
        lost = [
            removed[each.producer]
            for each in inputs
            if each.producer in removed and each.constant != "always"
        ]
        if lost:
            yield node_id, f"the {lost[0].op_type} before it was removed"
        elif slots := rewired.get(node_id):
            notes = [f"{slot} {change.base} → {change.head}" for slot, change in slots.items()]
            yield node_id, "; ".join(notes[:_MOST_NOTES])
    makers = {value.producer for graph in head.graphs for value in graph.outputs}
    for source, node in removed_after.items():
        if isinstance(source, int) and source in makers:
            yield source, f"the {node.op_type} after it was removed"


def _first_source(node: Node, translated: dict[int, int] | None) -> int | str:
    value = next((each for each in node.inputs if each.constant != "always"), None)
    if value is None or value.producer is None:
        return value.name if value else ""
    return value.producer if translated is None else translated.get(value.producer, -1)
