"""Spare the few products of a decoder whose error is largest for their size."""

import onnx_ir as ir

from onnxray.fixing.draft.graphs import is_standard, name_of
from onnxray.fixing.draft.model import Draft
from onnxray.fixing.precision.weights import weight_of

_SPARED_SHARE = 0.04  # Of the weights. With grouped queries, the value projections are about half of it.
_KEPT = "Kept {} in float32: small products that write the cache or come last, where rounding harms most."


def without_sensitive_products(draft: Draft, nodes: list[ir.Node]) -> list[ir.Node]:
    """Returns the nodes but for attention's value projections, if they all fit, and the last products that do.

    That needs no search, which would take longer than all the rest of a decoder's fix.
    """
    sizes = {node: weight.tensor.size for node in nodes if (weight := weight_of(node))}
    room = _SPARED_SHARE * sum(sizes.values())
    products = [node for node, size in sizes.items() if node.op_type != "Gather" and size <= room]
    values = {node for node in products if _joins_the_cache(node.outputs[0])}
    spared = values if sum(sizes[node] for node in values) <= room else set()
    for node in reversed(products):
        if sum(sizes[each] for each in spared | {node}) > room:
            break
        spared.add(node)
    draft.changes.add("kept_in_float", _KEPT, "node", [name_of(node) for node in products if node in spared])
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
