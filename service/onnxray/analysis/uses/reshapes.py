"""The shape arithmetic that ONNX Runtime removes although the sizes are dynamic.

It stores a Reshape's computed shape if 0 (the input's size on that axis) and one -1 (the rest) can express it.
"""

from collections.abc import Sequence

from onnxray.analysis.uses.products import Readers
from onnxray.report.graph import Node, Value


def needless_arithmetic(
    reshapes: Sequence[Node], nodes: Sequence[Node], readers: Readers, graph_outputs: set[int | None]
) -> set[int]:
    """Returns the ids of the nodes that compute nothing but such shapes."""
    removed: set[int] = set()
    pending, unnamed = [], _with_unnamed_sizes(nodes)
    for reshape in reshapes:
        concat = _source(reshape, 1, "Concat", nodes)
        if concat is None or len(readers[concat.id]) > 1 or concat.id in graph_outputs:
            continue
        if not reshape.attributes.get("allowzero") and _can_be_stored(
            concat, reshape.inputs[0], nodes, unnamed
        ):
            removed.add(concat.id)
            pending += concat.inputs
    while pending:
        producer = pending.pop().producer
        if producer is None or producer in removed or producer in graph_outputs:
            continue
        if all(reader.id in removed for reader in readers[producer]):
            removed.add(producer)
            pending += nodes[producer].inputs
    return removed


def _can_be_stored(concat: Node, data: Value, nodes: Sequence[Node], unnamed: set[int | None]) -> bool:
    axis = inferred = 0
    for position, part in enumerate(concat.inputs):
        if part.constant == "always" and part.value is not None:
            axis += len(part.value)
            inferred += part.value.count(-1)
        elif part.shape == [1]:
            inferred += not _copies_size(
                _source(concat, position, "Unsqueeze", nodes), data, axis, nodes, unnamed
            )
            axis += 1
        else:
            return False
    return inferred <= 1


def _copies_size(
    unsqueeze: Node | None, data: Value, axis: int, nodes: Sequence[Node], unnamed: set[int | None]
) -> bool:
    gather = _source(unsqueeze, 0, "Gather", nodes)
    shape = _source(gather, 0, "Shape", nodes)
    if gather is None or shape is None or not shape.inputs or len(gather.inputs) < 2:
        return False
    measured = shape.inputs[0]
    is_alike = measured.shape == data.shape and unnamed.isdisjoint((measured.producer, data.producer))
    return gather.inputs[1].value == [axis] and (measured.name == data.name or is_alike)


def _with_unnamed_sizes(nodes: Sequence[Node]) -> set[int | None]:
    """Returns the nodes at or after one whose shape is computed, where ONNX's inference loses the sizes' names."""
    found: set[int | None] = set()
    for node in nodes:
        if any(value.producer in found or value.constant == "when_fixed" for value in node.inputs):
            found.add(node.id)
    return found


def _source(node: Node | None, position: int, op_type: str, nodes: Sequence[Node]) -> Node | None:
    if node is None or position >= len(node.inputs) or (producer := node.inputs[position].producer) is None:
        return None
    return nodes[producer] if nodes[producer].op_type == op_type else None
