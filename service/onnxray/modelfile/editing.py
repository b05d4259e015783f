"""Walks and edits a model's protobuf messages, for running and fixing alike. It imports onnx."""

from collections.abc import Iterable, Iterator

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, ValueInfoProto


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def all_nodes(model: ModelProto) -> Iterator[NodeProto]:
    """Yields the nodes of the main graph, of functions, and of their subgraphs."""
    yield from with_nested(model.graph.node)
    for function in model.functions:
        yield from with_nested(function.node)


def all_graphs(model: ModelProto) -> Iterator[GraphProto]:
    yield model.graph
    for node in all_nodes(model):
        yield from subgraphs(node)


def all_tensors(model: ModelProto) -> Iterator[TensorProto]:
    """Yields the dense initializers and the tensors in attributes."""
    for graph in all_graphs(model):
        yield from graph.initializer
    attributes = [attribute for node in all_nodes(model) for attribute in node.attribute]
    attributes += [attribute for function in model.functions for attribute in function.attribute_proto]
    for attribute in attributes:
        if attribute.HasField("t"):
            yield attribute.t
        yield from attribute.tensors


def external_entries(tensor: TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def item_type(declared: TypeProto) -> TypeProto:
    """Returns the type itself, or what it holds if it is a sequence or an optional."""
    while (kind := declared.WhichOneof("value")) in ("sequence_type", "optional_type"):
        declared = getattr(declared, kind).elem_type
    return declared


def refer_to(tensor: TensorProto, **entries: object) -> None:
    """Makes the tensor an external one, with these entries."""
    del tensor.external_data[:]
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))


def with_nested(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """Yields the nodes and those of their subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from with_nested(graph.node)


def names_read(node: NodeProto) -> set[str]:
    """Returns the values that a node reads, with all that its subgraphs read."""
    names = set(node.input)
    for graph in subgraphs(node):
        names.update(port.name for port in graph.output)
        names.update(*(names_read(inner) for inner in graph.node))
    return names - {""}


def set_nodes(graph: GraphProto, nodes: Iterable[NodeProto]) -> None:
    copies = GraphProto(node=nodes)
    del graph.node[:]
    graph.node.extend(copies.node)


def keep_only(graph: GraphProto, outputs: list[str]) -> None:
    """Makes these values the graph's outputs, and drops the nodes and weights that they do not need.

    The nodes must be in execution order. The inputs stay, so the same feed still fits.
    """
    needed, kept = set(outputs), []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            kept.append(node)
            needed |= names_read(node)
    set_nodes(graph, reversed(kept))
    needed.update(port.name for port in graph.input)
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in needed:
            del graph.initializer[index]
    declared = {port.name: port for port in (*graph.input, *graph.output)}
    ports = GraphProto(output=[declared.get(name, ValueInfoProto(name=name)) for name in outputs])
    del graph.output[:]
    graph.output.extend(ports.output)


def bind_attributes(node: NodeProto, given: dict[str, AttributeProto]) -> None:
    """Replaces each reference to an attribute of the function with the call's value, or drops it."""
    for index in reversed(range(len(node.attribute))):
        attribute = node.attribute[index]
        name, reference = attribute.name, attribute.ref_attr_name
        if reference in given:
            attribute.CopyFrom(given[reference])
            attribute.name = name
        elif reference:
            del node.attribute[index]


def import_default_domain(proto: ModelProto) -> None:
    """A model of only `ai.onnx.ml` operators may lack it."""
    if not any(opset.domain in ("", "ai.onnx") for opset in proto.opset_import):
        proto.opset_import.add(domain="", version=13)
