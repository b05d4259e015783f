"""Small questions about an onnx-ir graph, and edits of it."""

from collections.abc import Iterator

import onnx_ir as ir
from onnx import GraphProto, ValueInfoProto, defs

from onnxray.analysis.operators.inference import RANDOM_GENERATORS
from onnxray.analysis.operators.schemas import find_schema
from onnxray.report.base import DEFAULT_DOMAIN

RANDOM_OPERATORS = RANDOM_GENERATORS | {"Dropout"}


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    for attribute in node.attributes.values():
        if attribute.is_ref():
            continue
        if attribute.type == ir.AttributeType.GRAPH:
            yield attribute.as_graph()
        elif attribute.type == ir.AttributeType.GRAPHS:
            yield from attribute.as_graphs()


def graph_of(item: ir.Node | ir.Value) -> ir.Graph:
    assert item.graph is not None
    return item.graph


def standard_schema(node: ir.Node, opset: int) -> defs.OpSchema | None:
    """Returns None for a node of another domain, and for an operator that the opset lacks."""
    return find_schema(DEFAULT_DOMAIN, node.op_type, opset) if is_standard(node) else None


def name_of(item: ir.Node | ir.Value) -> str:
    return item.name or ""


def is_standard(node: ir.Node, *op_types: str) -> bool:
    return node.domain == "" and (not op_types or node.op_type in op_types)


def is_pure(node: ir.Node) -> bool:
    """Returns whether the node is known to give the same outputs whenever it has the same inputs."""
    return is_standard(node) and node.op_type not in RANDOM_OPERATORS and not any(subgraphs(node))


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def stored_tensor(value: ir.Value | None) -> ir.TensorProtocol | None:
    """Returns the tensor of an initializer, and None for any other value."""
    return value.const_value if value is not None and value.is_initializer() else None


def remove_node(node: ir.Node) -> None:
    """Removes a node whose outputs nothing reads, and detaches it and its subgraphs from their inputs."""
    for each in (node, *(inner for graph in subgraphs(node) for inner in graph.all_nodes())):
        for slot in range(len(each.inputs)):
            each.replace_input_with(slot, None)
    graph_of(node).remove(node)


def take_over(old: ir.Value, new: ir.Value) -> None:
    """Gives `new`, the output of a new node in the same graph, the name and all the uses of `old`."""
    old.name, new.name = new.name, old.name
    if old.is_graph_output():
        new.type, new.shape = old.type, old.shape
    old.replace_all_uses_with(new, replace_graph_outputs=True)


class PortDescriptions:
    """The doc strings, metadata and denotations of the original's inputs and outputs, which edits drop."""

    def __init__(self, graph: GraphProto) -> None:
        self._ports = GraphProto(input=graph.input, output=graph.output)

    def restore(self, graph: GraphProto) -> None:
        for originals, ports in ((self._ports.input, graph.input), (self._ports.output, graph.output)):
            by_name = {original.name: original for original in originals}
            for port in ports:
                if port.name in by_name:
                    _describe(port, by_name[port.name])


def _describe(port: ValueInfoProto, original: ValueInfoProto) -> None:
    if original.doc_string:
        port.doc_string = original.doc_string
    del port.metadata_props[:]
    port.metadata_props.extend(original.metadata_props)
    if original.type.denotation:
        port.type.denotation = original.type.denotation
    dims, original_dims = port.type.tensor_type.shape.dim, original.type.tensor_type.shape.dim
    if len(dims) == len(original_dims):
        for dim, original_dim in zip(dims, original_dims, strict=True):
            if original_dim.denotation:
                dim.denotation = original_dim.denotation
