"""Where a value crosses the model's edge or changes its type, which an engine that narrows types treats apart."""

from collections.abc import Collection, Iterator, Sequence

from onnxray.report.compatibility import Trait
from onnxray.report.graph import Graph, Node

_GIVING_WHOLE_NUMBERS = ("Ceil", "Floor", "Round", "Sign")


def with_copies(names: set[str], nodes: Sequence[Node]) -> set[str]:
    """Adds the names that are these tensors once ONNX Runtime has removed Identity and idle Cast nodes."""
    copies = [
        {node.inputs[0].name, node.outputs[0].name}
        for node in nodes
        if node.op_type in ("Identity", "Cast") and node.inputs and node.outputs
        if node.inputs[0].dtype == node.outputs[0].dtype
    ]
    found = set(names)
    for pair in (*copies, *reversed(copies)):
        if pair & found:
            found |= pair
    return found


def has_inner_float64(node: Node, ports: Collection[str]) -> bool:
    inputs = node.inputs[:1] if node.op_type == "CastLike" else node.inputs
    names = [value.name for value in (*inputs, *node.outputs) if value.dtype == "float64"]
    return bool(names) and not any(name in ports for name in names)


def int64_ports(main: Graph, nodes: Sequence[Node]) -> Iterator[tuple[int, Trait]]:
    if inputs := {value.name for value in main.inputs if value.dtype == "int64"}:
        inputs = with_copies(inputs, nodes)
        readers = {node.id for node in nodes for value in node.inputs if value.name in inputs}
        yield from ((node_id, "int64_input") for node_id in readers)
    writers = {value.producer for value in main.outputs if value.dtype == "int64"}
    yield from ((node_id, "int64_output") for node_id in writers if node_id is not None)


def truncations(casts: Sequence[Node], nodes: Sequence[Node]) -> Iterator[tuple[int, Trait]]:
    """Yields each Cast that reads what another has just made an integer, from a float that may have a fraction."""
    sources = {node.id: node.inputs[0] for node in casts if node.inputs}
    of_fractions = {
        node_id
        for node_id, value in sources.items()
        if "float" in (value.dtype or "")
        and (value.producer is None or nodes[value.producer].op_type not in _GIVING_WHOLE_NUMBERS)
    }
    for node_id, value in sources.items():
        if value.producer in of_fractions and "int" in (value.dtype or ""):
            yield node_id, "truncated_input"


def noise_without_data(noises: Sequence[Node], nodes: Sequence[Node]) -> Iterator[tuple[int, Trait]]:
    """Yields the nodes that make noise in a shape, if no other node reads an input of the model."""
    ids = {node.id for node in noises}
    if ids and not any(value.graph == 0 for node in nodes if node.id not in ids for value in node.inputs):
        yield from ((node_id, "unread_input") for node_id in ids)
