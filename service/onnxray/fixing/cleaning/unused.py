"""Remove what no output depends on, and nodes that do nothing or repeat another."""

from collections.abc import Hashable

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedFunctionsPass

from onnxray.fixing.editing.draft import Draft
from onnxray.fixing.editing.graphs import (
    is_pure,
    is_standard,
    is_used,
    name_of,
    remove_node,
    subgraphs,
    take_over,
)


def remove_unused(draft: Draft) -> tuple[list[str], list[str]]:
    """Removes dead nodes and unused initializers, and returns the names of each."""
    nodes: list[str] = []
    weights: list[str] = []

    def sweep(graph: ir.Graph) -> None:
        for node in reversed(list(graph)):
            if any(map(is_used, node.outputs)):
                for inner in subgraphs(node):
                    sweep(inner)
            else:
                nodes.append(name_of(node))
                remove_node(node)
        for name, value in list(graph.initializers.items()):
            if not is_used(value) and not value.is_graph_input():
                weights.append(name)
                del graph.initializers[name]

    sweep(draft.model.graph)
    for function in draft.model.functions.values():
        sweep(function.graph)
    if draft.model.functions:
        RemoveUnusedFunctionsPass()(draft.model)  # type: ignore[no-untyped-call]
    return nodes, weights


def remove_unused_opsets(draft: Draft) -> list[str]:
    """Drops the imports of domains that no node uses, which an older runtime may refuse, and returns them."""
    used = {"", "ai.onnx", *(node.domain for node in draft.nodes())}
    for function in draft.model.functions.values():
        used |= {function.domain, *function.opset_imports}
    unused = [domain for domain in draft.model.opset_imports if domain not in used]
    for domain in unused:
        del draft.model.opset_imports[domain]
    return unused


def remove_identities(draft: Draft) -> list[str]:
    """Removes each Identity that the graph's outputs do not need, and returns their names."""
    removed = []
    for node in draft.nodes():
        if not is_standard(node, "Identity") or (source := node.inputs[0]) is None:
            continue
        result, producer = node.outputs[0], source.producer()
        if not result.is_graph_output():
            result.replace_all_uses_with(source)
        elif producer is not None and producer.graph is node.graph and not source.is_graph_output():
            take_over(result, source)
        else:
            continue
        removed.append(name_of(node))
        remove_node(node)
    return removed


def merge_equal_nodes(draft: Draft) -> list[str]:
    """Removes each node that computes what an earlier one of its graph does, and returns their names."""
    removed = []
    for graph in list(draft.model.graphs()):
        seen: dict[Hashable, ir.Node] = {}
        for node in list(graph):
            # Accelerators expect each quantized operator to have its own DequantizeLinear.
            if not is_pure(node) or node.op_type in ("Constant", "DequantizeLinear"):
                continue
            attributes = tuple(
                sorted(
                    ir.serde.serialize_attribute(each).SerializeToString()
                    for each in node.attributes.values()
                )
            )
            outputs = tuple(bool(value.name) for value in node.outputs)
            first = seen.setdefault((node.op_type, tuple(map(id, node.inputs)), attributes, outputs), node)
            if first is not node and not any(value.is_graph_output() for value in node.outputs):
                for old, new in zip(node.outputs, first.outputs, strict=True):
                    old.replace_all_uses_with(new)
                removed.append(name_of(node))
                remove_node(node)
    return removed
