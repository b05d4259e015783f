"""Spare the products that write a decoder's cache."""

import onnx_ir as ir

from onnxray.fixing.draft.graphs import is_standard, name_of
from onnxray.fixing.draft.model import Draft
from onnxray.fixing.precision.weights import weight_of

_LARGEST_SPARED_SHARE = 0.05  # Of the weights. Attention with grouped queries stays below it.
_KEPT = "Kept {} in float32, as they are small and every later token reads what they put in the cache."


def without_cached_values(draft: Draft, nodes: list[ir.Node]) -> list[ir.Node]:
    """Returns the nodes but for attention's value projections, whose error is large for their size."""
    sizes = {node: weight.tensor.size for node in nodes if (weight := weight_of(node))}
    spared = [node for node in sizes if node.op_type != "Gather" and _joins_the_cache(node.outputs[0])]
    if sum(sizes[node] for node in spared) > _LARGEST_SPARED_SHARE * sum(sizes.values()):
        return nodes
    draft.changes.add("kept_in_float", _KEPT, "node", [name_of(node) for node in spared])
    return [node for node in nodes if node not in spared]


def _joins_the_cache(value: ir.Value) -> bool:
    for reader in value.consumers():
        if is_standard(reader, "Concat") and reader.outputs[0].is_graph_output():
            return any(each and each.is_graph_input() for each in reader.inputs)
        has_bias = is_standard(reader, "Add") and any(
            each and each.is_initializer() for each in reader.inputs
        )
        if (has_bias or is_standard(reader, "Reshape", "Transpose")) and _joins_the_cache(reader.outputs[0]):
            return True
    return False
