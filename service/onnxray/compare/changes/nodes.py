"""Nodes added, removed and changed. A matched pair is compared in full, whatever suggested the match."""

from onnxray.compare.matching.operands import Constant, attribute_changes
from onnxray.compare.matching.pairing import Pairing
from onnxray.compare.matching.side import Side, Slot, Vertex
from onnxray.compare.records import Change, ChangedNode, Diff, InterfaceChange, LoneNode, NodeChanges
from onnxray.report import Report
from onnxray.report.base import Json
from onnxray.report.graph import Node
from onnxray.report.vocabularies import ML_DOMAIN

TREE_NODES = "tree nodes"
_TREE_LISTS = ("nodes_", "class_", "target_", "leaf_", "tree_roots", "membership_values")
_COEFFICIENTS = frozenset({"coefficients", "intercepts", "support_vectors", "rho", "offset", "scale"})


def in_terms_of_trees(
    attributes: dict[str, Change], base: Report, old: Node, head: Report, new: Node
) -> dict[str, Change]:
    """Returns a node's changed attributes, with the lists of a tree ensemble replaced by its figures."""
    if new.domain != ML_DOMAIN or not new.op_type.startswith("TreeEnsemble"):
        return attributes
    kept = {name: change for name, change in attributes.items() if not name.startswith(_TREE_LISTS)}
    if len(kept) == len(attributes):
        return attributes
    before, after = _tree_figures(base, old), _tree_figures(head, new)
    figures = {name: Change(before[name], after[name]) for name in before if name in after}
    moved = {name: change for name, change in figures.items() if change.base != change.head}
    return (moved or {TREE_NODES: figures[TREE_NODES]}) | kept


def _tree_figures(report: Report, node: Node) -> dict[str, int]:
    for estimator in report.structure.estimators:
        if estimator.node_id == node.id and (trees := estimator.trees):
            return {
                "trees": trees.count,
                TREE_NODES: trees.nodes,
                "leaves": trees.leaves,
                "depth": trees.depth,
            }
    # A report of release 0.1.0 has only the lists, or their lengths.
    lists = ("nodes_truenodeids", "leaf_targetids")
    return {TREE_NODES: sum(_length(node.attributes.get(name)) for name in lists)}


def _length(listed: Json) -> int:
    if isinstance(listed, dict):
        return int(listed.get("length", 0))
    return len(listed) if isinstance(listed, list) else 0


def estimator_clauses(diff: Diff, base: Report, head: Report) -> list[str]:
    """Says for a headline how trees and coefficients changed."""
    changed = {name for node in diff.nodes.changed if node.domain == ML_DOMAIN for name in node.attributes}
    trees, nodes = diff.summary.tree_count, diff.summary.tree_node_count
    before, after = base.summary.attribute_parameter_count, head.summary.attribute_parameter_count
    clauses = []
    if trees.delta:
        clauses.append(f"{trees.base:,} to {trees.head:,} trees")
    if nodes.delta:
        clauses.append(f"{nodes.base:,} to {nodes.head:,} tree nodes")
    if not clauses and changed & {TREE_NODES, "trees", "leaves", "depth"}:
        clauses.append("the trees changed")
    if before is not None and after is not None and before != after:
        clauses.append(f"{before:,} to {after:,} coefficients")
    elif changed & _COEFFICIENTS:
        clauses.append("coefficients changed")
    return clauses


def node_changes(pairing: Pairing) -> NodeChanges:
    base, head = pairing.base, pairing.head
    with_other_edges = pairing.with_other_edges()
    changed = []
    for old, new in pairing.in_head.items():
        is_rewired = old in with_other_edges and pairing.rewired_slots(old, new)
        if not is_rewired and _is_plainly_unchanged(base.vertices[old], head.vertices[new]):
            continue
        if change := _compare(pairing, old, new):
            changed.append(change)
    changed.sort(key=lambda change: change.head_id)
    added = _lone_nodes(head, pairing.free_in_head())
    removed = _lone_nodes(base, pairing.free_in_base())
    touched = {node.id for node in added} | {change.head_id for change in changed}
    touched |= _constants_only_read_by(head.report, added)
    listed = len(head.report.nodes)  # The ids of functions' nodes come after these.
    unchanged = listed - sum(node_id < listed for node_id in touched)
    return NodeChanges(unchanged, added, removed, changed)


def rewired_outputs(pairing: Pairing) -> list[InterfaceChange]:
    changes = []
    for new in pairing.head.outputs:
        old = pairing.in_base.get(new)
        if old is None:
            continue
        before, after = pairing.base.vertices[old], pairing.head.vertices[new]
        if pairing.rewired_slots(old, new) or _settings(before, after):
            name = after.kind[1]
            was, now = _operand(pairing.base, before, 0), _operand(pairing.head, after, 0)
            message = f'Output "{name}" now comes from {now}, not from {was}.'
            changes.append(InterfaceChange("output_rewired", name, message))
    return changes


def _lone_nodes(side: Side, indices: list[int]) -> list[LoneNode]:
    vertices = [side.vertices[index] for index in indices]
    nodes = sorted((vertex.node for vertex in vertices if vertex.node), key=lambda node: node.id)
    return [LoneNode(node.id, node.name, node.op_type, node.domain, node.module) for node in nodes]


def _constants_only_read_by(report: Report, nodes: list[LoneNode]) -> set[int]:
    """Returns the ids of the Constant nodes that these nodes read, and no others do."""
    readers = {node.id for node in nodes}
    constants, seen = set(), set()
    for node in nodes:
        for value in report.node(node.id).inputs:
            if value.producer is None or value.producer in seen:
                continue
            seen.add(value.producer)
            if not report.node(value.producer).is_constant_node:
                continue
            if value.tensor is None or readers.issuperset(report.tensors[value.tensor].users):
                constants.add(value.producer)
    return constants


def _is_plainly_unchanged(before: Vertex, after: Vertex) -> bool:
    """A quick answer for the usual pair: nodes of the main graph that are written alike, with one output in use."""
    if before.operator != after.operator or before.holder is not None or before.operator.output_count != 1:
        return False
    has_constants = before.constants or after.constants
    if has_constants and (before.constants.keys() != after.constants.keys() or _settings(before, after)):
        return False
    return bool(before.uses and after.uses)


def _compare(pairing: Pairing, old: int, new: int) -> ChangedNode | None:
    base, head = pairing.base, pairing.head
    before, after = base.vertices[old], head.vertices[new]
    was, now = before.node, after.node
    if was is None or now is None:
        return None
    attributes = {}
    if before.operator != after.operator:
        attributes = attribute_changes(base.report, was, head.report, now)
        attributes = in_terms_of_trees(attributes, base.report, was, head.report, now)
    for slot, change in _settings(before, after).items():
        name = _input_name(head.report, now, slot)
        attributes[_slot_name(slot) if name in attributes else name] = change
    rewired = {
        _slot_name(slot): Change(_operand(base, before, slot), _operand(head, after, slot))
        for slot in pairing.rewired_slots(old, new)
    }
    if (old_outputs := _output_places(was)) != (new_outputs := _output_places(now)):
        rewired["outputs"] = Change(old_outputs, new_outputs)
    holder = None if before.holder is None else pairing.in_head.get(before.holder, -1)
    if holder != after.holder or before.operator.role != after.operator.role:
        rewired["graph"] = Change(_scope(base, before), _scope(head, after))
    if not attributes and not rewired:
        return None
    return ChangedNode(
        was.id, now.id, now.name, was.name, now.op_type, now.domain, now.module, attributes, rewired
    )


def _output_places(node: Node) -> list[int]:
    """Returns the places of the outputs that a node produces."""
    return [slot for slot, value in enumerate(node.outputs) if value.name]


def _settings(before: Vertex, after: Vertex) -> dict[Slot, Change]:
    changes = {}
    for slot, old in before.constants.items():
        new = after.constants.get(slot)
        if new and not are_weights(old, new) and not old.same_as(new):
            with_type = old.layout[0] != new.layout[0] or old.shown() == new.shown()
            changes[slot] = Change(old.shown(with_type), new.shown(with_type))
    return changes


def are_weights(old: Constant, new: Constant) -> bool:
    """Whether a difference between the two is one of weights rather than of the node."""
    return not old.is_setting and not new.is_setting


def _slot_name(slot: Slot) -> str:
    return slot if isinstance(slot, str) else f"input {slot}"


def _input_name(report: Report, node: Node, slot: Slot) -> str:
    names = report.input_names.get(node.operator, [])
    # Names such as "B" say less than a place does, and one name may stand for many inputs.
    if isinstance(slot, int) and slot < len(node.inputs) <= len(names) and len(names[slot]) > 1:
        return names[slot]
    return _slot_name(slot)


def _operand(side: Side, vertex: Vertex, slot: Slot) -> str | None:
    if constant := vertex.constants.get(slot):
        if constant.is_setting and constant.listed is not None:
            return f"the constant {constant.listed}"
        return f'weight "{constant.tensor.name}"' if constant.tensor else "a constant"
    if edge := vertex.reads.get(slot):
        source, output = _describe(side.vertices[edge.source]), edge.output
        if isinstance(output, str):
            return f"{output} of {source}"
        return f"output {output} of {source}" if output else source
    return None


def _scope(side: Side, vertex: Vertex) -> str:
    if vertex.holder is None:
        return "the main graph"
    return f"{vertex.operator.role} of {_describe(side.vertices[vertex.holder])}"


def _describe(vertex: Vertex) -> str:
    if vertex.node is None:
        return f'input "{vertex.kind[1]}"'
    return describe_node(vertex.node.op_type, vertex.node.name, vertex.node.id)


def describe_node(op_type: str, name: str, node_id: int | None, module: str | None = None) -> str:
    """Names a node by its name or else its id, and its module if the name does not show that."""
    where = f" in {module}" if module and module not in name else ""
    if name:
        return f'{op_type} "{name}"{where}'
    return op_type + ("" if node_id is None else f" (node {node_id})") + where
