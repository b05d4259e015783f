"""What changed a model's MACs and its peak activations. Each edit is charged with all that follows from it.

One changed stride alters the shapes, and so the cost, of every layer after it. Those layers are not causes, so
each changed shape is traced back to its edit.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from onnxray.compare.changes.notes import attribute_note
from onnxray.compare.matching.models import match_nodes
from onnxray.gate.causes.naming import ReportPair, model_cause, module_cause, node_cause, value_at_peak
from onnxray.gate.verdict import Cause
from onnxray.report import Report
from onnxray.report.base import Shape
from onnxray.report.dtypes import DTYPES
from onnxray.report.graph import Node, Value, lineage
from onnxray.report.structure import LiveTensor
from onnxray.text.units import format_shape, plural

# An export rewrites these operators' constants to suit whatever shape reaches them.
_ADAPT_TO_INPUT = ("Expand", "Reshape", "Slice", "Split")


class EditPlace(NamedTuple):
    """Where an edit is: at a node of the head, at a node that only the base has, or at an input."""

    side: Literal["head", "base", "input"]
    id: int  # The node's id, or the input's position.


class Origins:
    """Knows, for each node of the head, the edit that gave it other shapes or another cost."""

    def __init__(self, change: ReportPair) -> None:
        base, head = change.base, change.head
        self._base, self._head = base, head
        self._base_ids = match_nodes(base, head)
        self._matched_in_base = set(self._base_ids.values())
        self._attributes = {node.head_id: node.attributes for node in change.diff.nodes.changed}
        self._of_outputs: dict[int, EditPlace] = {}
        for node in head.nodes:  # In execution order, so each producer is known before its readers.
            partner = self.partner(node)
            if partner is None:
                self._of_outputs[node.id] = self._passed_on(node) or EditPlace("head", node.id)
            elif _layouts(node.outputs) != _layouts(partner.outputs):
                self._of_outputs[node.id] = self._upstream(node, partner) or EditPlace("head", node.id)

    def partner(self, node: Node) -> Node | None:
        """Returns the base's node that this one of the head matches."""
        base_id = self._base_ids.get(node.id)
        return None if base_id is None else self._base.node(base_id)

    def is_removed(self, base_node: Node) -> bool:
        return base_node.id not in self._matched_in_base

    def of_outputs(self, node_id: int) -> EditPlace | None:
        """Returns the edit that gave a node's outputs other shapes, or None if they kept theirs."""
        return self._of_outputs.get(node_id)

    def of_cost(self, node: Node, partner: Node) -> EditPlace:
        """Returns the edit that changed a matched node's cost."""
        # A layer whose weights only grew to fit a wider input still follows from that input.
        is_widened = _reshaped_weights(node, partner) and _channels(node) != _channels(partner)
        upstream = None if is_widened else self._upstream(node, partner)
        return upstream or EditPlace("head", node.id)

    def cause(self, origin: EditPlace, amount: int) -> Cause:
        if origin.side == "input":
            return self._input_cause(origin.id, amount)
        if origin.side == "base":
            node = self._base.node(origin.id)
            return node_cause(node.op_type, node.name, None, node.module, "removed", amount)
        node = self._head.node(origin.id)
        return node_cause(node.op_type, node.name, node.id, node.module, self._edit(node), amount)

    def _passed_on(self, added: Node) -> EditPlace | None:
        """Returns the edit behind an added node's input, if the node only hands that shape on."""
        if not _is_passive(added) or added.inputs[0].producer is None:
            return None
        return self._of_outputs.get(added.inputs[0].producer)

    def _upstream(self, node: Node, partner: Node) -> EditPlace | None:
        """Returns the edit behind the first input that has another shape, unless the node was edited itself."""
        follows_input = node.op_type in _ADAPT_TO_INPUT or (_is_passive(node) and _is_passive(partner))
        if self._attributes.get(node.id) and not follows_input:
            return None
        for new, old in zip(node.inputs, partner.inputs, strict=False):
            if new.tensor is not None or _layouts([new]) == _layouts([old]):
                continue
            if new.producer is not None and new.producer in self._of_outputs:
                return self._of_outputs[new.producer]
            if old.producer is not None and old.producer not in self._matched_in_base:
                return EditPlace("base", old.producer)
            if new.graph == 0 and new.slot is not None:
                return EditPlace("input", new.slot)
        return None

    def _edit(self, node: Node) -> str:
        partner = self.partner(node)
        if partner is None:
            return "added"
        attributes = self._attributes.get(node.id, {})
        edits = [
            f"{name} {attribute_note(node.op_type, name, change)}" for name, change in attributes.items()
        ]
        edits += [f"weight {_arrow(old, new)}" for old, new in _reshaped_weights(node, partner)[:1]]
        if edits:
            return "; ".join(edits)
        for kind, before, after in (
            ("input", partner.inputs, node.inputs),
            ("output", partner.outputs, node.outputs),
        ):
            for old, new in zip(before, after, strict=False):
                if _layouts([old]) != _layouts([new]):
                    return f"{kind} {_arrow(old, new)}"
        return "runs another number of times, or has another body"

    def _input_cause(self, position: int, amount: int) -> Cause:
        new = self._head.graphs[0].inputs[position]
        before = self._base.graphs[0].inputs
        old = next((value for value in before if value.name == new.name), None)
        if old is None and position < len(before):
            old = before[position]
        return model_cause(f'Input "{new.name}"', "added" if old is None else _arrow(old, new), amount)


def _layouts(values: list[Value]) -> list[object]:
    return [(value.dtype, value.shape) for value in values]


def _is_passive(node: Node) -> bool:
    """Whether a node costs no MACs and keeps its input's shape, as an activation does."""
    if node.macs or not node.inputs or not node.outputs:
        return False
    return node.inputs[0].shape == node.outputs[0].shape


def _channels(node: Node) -> object:
    """The axis of a layer's output that its own weights decide."""
    shape = node.outputs[0].shape if node.outputs else None
    if not shape:
        return None
    return shape[1] if "Conv" in node.op_type and len(shape) > 1 else shape[-1]


def _reshaped_weights(node: Node, partner: Node) -> list[tuple[Value, Value]]:
    pairs = zip(partner.inputs, node.inputs, strict=False)
    return [(old, new) for old, new in pairs if new.constant == "always" and old.shape != new.shape]


def _arrow(old: Value, new: Value) -> str:
    if old.shape == new.shape:
        return f"{old.dtype} → {new.dtype}"
    return f"{format_shape(old.shape)} → {format_shape(new.shape)}"


@dataclass
class _ModuleEdits:
    """The added and removed nodes of one module, with the MACs that each is charged."""

    added: dict[EditPlace, int] = field(default_factory=dict)
    removed: dict[EditPlace, int] = field(default_factory=dict)


def macs_changes(change: ReportPair) -> Iterator[Cause]:
    base, head, origins = change.base, change.head, Origins(change)
    shared_modules = _modules(base) & _modules(head)
    by_module: defaultdict[str, _ModuleEdits] = defaultdict(_ModuleEdits)
    for origin, amount in _macs_by_origin(base, head, origins).items():
        if not amount:
            continue
        if origin.side == "base":
            by_module[_group(base.node(origin.id).module, shared_modules)].removed[origin] = amount
        elif origin.side == "head" and origins.partner(head.node(origin.id)) is None:
            by_module[_group(head.node(origin.id).module, shared_modules)].added[origin] = amount
        else:
            yield origins.cause(origin, amount)
    for path, edits in by_module.items():
        yield from _module_causes(path, edits, path in shared_modules, origins)


def peak_changes(change: ReportPair) -> Iterator[Cause]:
    """Yields the edits that changed the size of the values that are held at the head's peak."""
    base, head, origins = change.base, change.head, Origins(change)
    amounts: Counter[EditPlace] = Counter()
    values = head.structure.peak_memory.tensors
    for value in values:
        origin = None if value.producer is None else origins.of_outputs(value.producer)
        if origin is not None:
            amounts[origin] += value.bytes - _bytes_before(value, head, origins)
    if any(amounts.values()):
        yield from (origins.cause(origin, amount) for origin, amount in amounts.items())
        return
    # No value changed its size, so it is another set of them that is held together.
    held_before = {(value.name, value.bytes) for value in base.structure.peak_memory.tensors}
    yield from (value_at_peak(value) for value in values if (value.name, value.bytes) not in held_before)


def _macs_by_origin(base: Report, head: Report, origins: Origins) -> Counter[EditPlace]:
    """Returns the MACs that each edit is charged. They add up to the change in the model's."""
    amounts: Counter[EditPlace] = Counter()
    for node in head.nodes:
        partner = origins.partner(node)
        if partner is None:
            amounts[EditPlace("head", node.id)] += node.macs or 0
        elif node.macs != partner.macs:
            amounts[origins.of_cost(node, partner)] += (node.macs or 0) - (partner.macs or 0)
    for node in base.nodes:
        if node.macs and origins.is_removed(node):
            amounts[EditPlace("base", node.id)] -= node.macs
    return amounts


def _module_causes(path: str, edits: _ModuleEdits, in_both: bool, origins: Origins) -> Iterator[Cause]:
    """Yields one module's causes. Nodes that replace others, as after quantization, count only for the difference."""
    amounts = edits.added | edits.removed
    total = sum(amounts.values())
    if not in_both and len(amounts) > 1:
        yield module_cause(path, "added" if edits.added else "removed", total)
    elif len(edits.added) == len(edits.removed) == 1:
        [new], [old] = edits.added, edits.removed
        cause = origins.cause(new, total)
        replaced = f" in place of a {origins.cause(old, 0).op_type}"
        cause.change += replaced
        cause.message += replaced
        yield cause
    elif edits.added and edits.removed:
        change = f"{plural(len(edits.added), 'node')} added in place of {len(edits.removed):,}"
        yield module_cause(path, change, total)
    else:
        yield from (origins.cause(origin, amount) for origin, amount in amounts.items())


def _modules(report: Report) -> set[str]:
    own = {node.module for node in report.nodes}
    return {path for module in own for path in lineage(module)}


def _group(module: str, shared_modules: set[str]) -> str:
    """Returns the outermost module around a node that only its side has, or else the node's own."""
    return next((path for path in lineage(module) if path not in shared_modules), module)


def _bytes_before(value: LiveTensor, head: Report, origins: Origins) -> int:
    """Returns the size that a value had in the base, or 0 if it is new or that size is unknown."""
    node = head.node(value.producer or 0)
    partner = origins.partner(node)
    for new, old in zip(node.outputs, partner.outputs if partner else [], strict=False):
        if new.name == value.name:
            return value.bytes * _bits(old.dtype, old.shape) // max(_bits(new.dtype, new.shape), 1)
    return 0


def _bits(dtype: str | None, shape: Shape) -> int:
    if shape is None:
        return 0
    elements = math.prod(size if isinstance(size, int) else 0 for size in shape)
    return elements * ((DTYPES[dtype].bits if dtype in DTYPES else 0) or 8)
