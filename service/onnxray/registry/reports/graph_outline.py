"""The little that the graph view needs of every node. It asks for the rest when a node is chosen."""

from collections.abc import Iterator
from typing import Literal

from onnxray.registry.reports.computing import Computation
from onnxray.registry.reports.stored import StoredReport
from onnxray.render.shapes import ShapeText
from onnxray.report import Report
from onnxray.report.base import Record
from onnxray.report.graph import Node, Value

# Outlines are stored. Raise this when they change, so that those of an earlier build are not served.
_FORMAT = 2


class Group(Record, array_like=True):
    """A module, a subgraph or a function's body. The first is the whole model; parents come first."""

    parent: int
    name: str
    path: str | None  # A module's.


class Box(Record, array_like=True):
    """The nodes by their ids, then the model's inputs, then its outputs."""

    op_type: str | None  # None for an input or an output.
    name: str
    group: int
    sources: list[int]
    type: str  # Of its first output. An input or an output has the shape that it declares.
    macs: int | None
    macs_complete: bool
    weight_bytes: int
    folds: bool  # A constant, or arithmetic on shapes.


class Outline(Record):
    groups: list[Group]
    vertices: list[Box]
    first_output: int
    computed_shapes: dict[int, str]  # Of the inputs and outputs that declare free dimensions.


class Name(Record, array_like=True):
    """Something to search for that has no box, and the node that stands for it."""

    kind: Literal["Weight", "Value"]
    name: str
    node_id: int | None  # None for a weight that no node reads.
    tensor_id: int | None = None


def outline(report: Report) -> Outline:
    nodes, main = [*report.nodes, *report.function_nodes], report.graphs[0]
    held = report.graphs_by_parent()
    declared = {port.name for port in report.summary.inputs}
    inputs = [value for value in main.inputs if value.name in declared]
    input_ids = {value.slot: len(nodes) + index for index, value in enumerate(inputs)}

    def sources(values: list[Value]) -> list[int]:
        ids = (input_ids.get(value.slot) if value.graph == main.id else value.producer for value in values)
        return [each for each in dict.fromkeys(ids) if each is not None]

    groups, shapes = _Groups(report), ShapeText(report.summary)
    vertices = []
    for node in nodes:
        bodies = held.get(node.id, [])
        # A call carries its body's MACs, which are drawn in the body.
        macs = 0 if any(body.kind == "function" and body.nodes for body in bodies) else node.macs
        read = node.inputs + [value for body in bodies for value in body.outputs]
        result = _type(node.outputs[0], shapes.computed(node.outputs[0])) if node.outputs else ""
        folds = bool(node.outputs) and all(value.constant != "never" for value in node.outputs)
        figures = macs, node.macs_complete, node.weight_bytes
        vertices.append(Box(node.op_type, node.name, groups.of(node), sources(read), result, *figures, folds))
    ports: list[tuple[Value, list[int]]] = [(value, []) for value in inputs]
    ports += [(value, sources([value])) for value in main.outputs]
    computed_shapes = {}
    for value, feeders in ports:
        shape = shapes.computed(value)
        if symbolic := shapes.declared(value):
            computed_shapes[len(vertices)], shape = shape, symbolic
        vertices.append(Box(None, value.name, 0, feeders, _type(value, shape), 0, True, 0, False))
    return Outline(groups.listed, vertices, len(nodes) + len(inputs), computed_shapes)


def names(report: Report) -> list[Name]:
    found = [Name("Weight", tensor.name, tensor.owner, tensor.id) for tensor in report.tensors]
    for node in (*report.nodes, *report.function_nodes):
        computed = [value for value in node.outputs if value.name and value.tensor is None]
        found += [Name("Value", value.name, node.id) for value in computed]
    for graph in report.graphs:
        if graph.kind == "subgraph":
            found += [Name("Value", value.name, graph.parent) for value in graph.inputs]
    return found


def _compute(_format: object, report: Report, _base: Report | None) -> dict[str, object]:
    return {"outline": outline(report), "names": names(report)}


GRAPH_OUTLINE = Computation("outline", object, _compute)


def graph_json(stored: StoredReport, part: str) -> Iterator[bytes]:
    """Returns the "outline" or the "names"."""
    return stored.compute(GRAPH_OUTLINE, _FORMAT).stream(part)


class _Groups:
    def __init__(self, report: Report) -> None:
        self.listed = [Group(-1, "", "")]
        self._report = report
        self._ids = {(0, ""): 0}

    def of(self, node: Node) -> int:
        return self._group(node.graph, node.module)

    def _group(self, graph_id: int, path: str) -> int:
        """Inside a subgraph, only the modules below its holder's are groups of their own."""
        if (graph_id, path) not in self._ids:
            graph = self._report.graphs[graph_id]
            holder = None if graph.parent is None else self._report.node(graph.parent)
            if holder is None or (path and not f"{holder.module}/".startswith(f"{path}/")):
                parent, _, name = path.rpartition("/")
                self._ids[graph_id, path] = self._add(Group(self._group(graph_id, parent), name, path))
            elif path:
                self._ids[graph_id, path] = self._group(graph_id, "")
            else:
                name = f"{holder.op_type} {graph.attribute or 'body'}"
                self._ids[graph_id, path] = self._add(Group(self.of(holder), name, None))
        return self._ids[graph_id, path]

    def _add(self, group: Group) -> int:
        self.listed.append(group)
        return len(self.listed) - 1


def _type(value: Value, shape: str) -> str:
    return f"{value.dtype or 'unknown type'} {shape}"
