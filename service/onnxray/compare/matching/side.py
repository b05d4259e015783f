"""One side of a diff as a graph without internal names.

Nodes of every depth, and the model's inputs and outputs, are vertices. Constants are operands of the vertices
that read them, so it does not matter how they are stored or shared. A subgraph's or function's outputs are
further operands of the node that holds it, and a subgraph's inputs are further outputs of that node.
"""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping
from functools import cached_property
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from onnxray.compare.matching.operands import (
    Constant,
    attribute_key,
    has_unread_attribute,
    read_constant,
)
from onnxray.compare.opsets import Revisions, restate
from onnxray.report import Report
from onnxray.report.base import Record
from onnxray.report.graph import Graph, Node, Value

Integers = NDArray[np.int64]

_MULTIPLIER = 0x2545F4914F6CDD1D  # Any large odd number with irregular bits would do.
Slot = int | str  # An ordinary input or output by its place; a subgraph's by a phrase.
Operands = Iterable[tuple[Slot, Value]]

MODEL_INPUT = "model input"
MODEL_OUTPUT = "model output"
FUNCTION_CALL = "function call"


class EdgeColumns(NamedTuple):
    """One row for each edge, in the order of their users. A slot or output is its place, or its phrase's hash."""

    sources: Integers
    outputs: Integers
    users: Integers
    slots: Integers


def integers(numbers: Collection[int]) -> Integers:
    return np.fromiter(numbers, np.int64, len(numbers))


def mixed(numbers: Integers) -> Integers:
    """Hashes each number, so that sums of different ones differ. The products wrap around."""
    for _ in range(2):
        numbers = (numbers ^ (numbers.view(np.uint64) >> 32).view(np.int64)) * _MULTIPLIER + 1
    return numbers


class VertexEdge(Record):
    """An output of one vertex that another reads."""

    source: int
    output: Slot  # Which of the source's outputs.
    user: int
    slot: Slot  # Which of the user's operands.


class Operator(Record):
    """A node apart from its operands. A model repeats a few of these, so its vertices share them."""

    kind: tuple[str, str]  # Only vertices of one kind can match.
    role: str = ""  # Which of its holder's graphs it stands in.
    output_count: int = 0
    opset: int | None = None
    attributes: bytes = b""  # Equal for attributes that mean the same.
    spelling: bytes = b""  # Equal for attributes that are written the same.
    has_unread_attribute: bool = False
    hash: int = 0  # Of its kind and attributes.
    form: int = 0  # Hash of the kind, attributes, subgraph role and number of outputs.


class Vertex(Record):
    node: Node | None  # None for the model's inputs and outputs.
    operator: Operator
    kind: tuple[str, str]  # Its operator's.
    holder: int | None  # The vertex whose subgraph or body it stands in.
    reads: dict[Slot, VertexEdge]  # Its computed operands.
    constants: dict[Slot, Constant]  # Its other operands.
    uses: list[VertexEdge]  # Where its outputs go.
    form: int  # A hash of all that it holds itself, except the values of its weights.
    exact: int  # The same with those values.


class Side:
    """Vertices come after those that they read, except along a cycle or into a subgraph."""

    def __init__(
        self,
        report: Report,
        revisions: Revisions,
        input_names: Mapping[str, str],
        output_names: Mapping[str, str],
    ) -> None:
        """Builds the graph, with each node restated for the revisions between the two sides' opsets.

        The names are those that the other side has for this side's inputs and outputs.
        """
        self.report = report
        self.vertices: list[Vertex] = []
        self.holders: dict[int, int] = {}  # By vertex, for those outside the main graph.
        self.constants: list[Constant] = []
        self.read_as_attributes: set[int] = set()  # The stored tensors that restating made attributes of.
        self._edges: list[VertexEdge] = []
        self._operators: dict[Hashable, Operator] = {}
        self._roles = _roles(report.graphs)
        self._held = report.graphs_by_parent()

        main, nodes = report.graphs[0], self._nodes_in_order()
        # The vertices are the model's inputs, then its nodes, then its outputs.
        first_output = len(main.inputs) + len(nodes)
        self.inputs = range(len(main.inputs))
        self.outputs = range(first_output, first_output + len(main.outputs))
        self.vertex_of: dict[int | None, int] = {
            node.id: index for index, node in enumerate(nodes, len(main.inputs))
        }
        self._uses: list[list[VertexEdge]] = [[] for _ in range(self.outputs.stop)]
        for value in main.inputs:
            self._add(None, _port(MODEL_INPUT, input_names.get(value.name, value.name)), ())
        for node in nodes:
            if node.op_type in revisions:
                node = self._restated(node, revisions)
            if node.id in self._held:
                self._add_holder(node)
            else:
                self._add(node, self._operator(node), enumerate(node.inputs))
        for value in main.outputs:
            self._add(None, _port(MODEL_OUTPUT, output_names.get(value.name, value.name)), [(0, value)])
        self.edges = EdgeColumns(
            sources=integers([edge.source for edge in self._edges]),
            outputs=integers([hash(edge.output) for edge in self._edges]),
            users=integers([edge.user for edge in self._edges]),
            slots=integers([hash(edge.slot) for edge in self._edges]),
        )

    @property
    def nodes_with_unread_attributes(self) -> int:
        if not any(operator.has_unread_attribute for operator in self._operators.values()):
            return 0
        return sum(vertex.operator.has_unread_attribute for vertex in self.vertices)

    @cached_property
    def unexpanded_calls(self) -> int:
        """Counts the calls of local functions whose bodies the report does not hold."""
        functions = {(function.domain, function.name) for function in self.report.structure.functions}
        return sum(vertex.kind in functions for vertex in self.vertices) if functions else 0

    def _nodes_in_order(self) -> list[Node]:
        """Returns all nodes but the Constants, with those of a subgraph before its holder."""
        if not self._held:
            return [node for node in self.report.nodes if not node.is_constant_node]
        all_nodes = self.report.nodes + self.report.function_nodes
        backwards = []
        pending = list(self.report.graphs[0].nodes)
        while pending:
            node_id = pending.pop()
            backwards.append(all_nodes[node_id])
            if node_id in self._held:
                pending += [inner for graph in self._held[node_id] for inner in graph.nodes]
        return [node for node in reversed(backwards) if not node.is_constant_node]

    def _restated(self, written: Node, revisions: Revisions) -> Node:
        node = restate(self.report, written, revisions)
        self.read_as_attributes |= _tensors_read(written) - _tensors_read(node)
        return node

    def _add_holder(self, node: Node) -> None:
        graphs = self._held[node.id]
        operands: list[tuple[Slot, Value]] = list(enumerate(node.inputs))
        for graph in graphs:
            role = self._roles[graph.id]
            operands += [(f"{role} output {slot}", value) for slot, value in enumerate(graph.outputs)]
        is_call = any(graph.kind == "function" for graph in graphs)
        self._add(node, self._operator(node, is_call), operands)

    def _operator(self, node: Node, is_call: bool = False) -> Operator:
        spelling = msgspec.json.encode(node.attributes) if node.attributes else b""
        key = node.domain, node.op_type, is_call, node.graph, len(node.outputs), spelling
        operator = self._operators.get(key)
        if operator is None:
            # A function's name is an internal one: its body says what it does.
            kind = (FUNCTION_CALL, "") if is_call else (node.domain, node.op_type)
            role, attributes = self._roles[node.graph], attribute_key(self.report, node)
            operator = self._operators[key] = Operator(
                kind,
                role=role,
                output_count=len(node.outputs),
                opset=node.opset,
                attributes=attributes,
                spelling=spelling,
                has_unread_attribute=has_unread_attribute(node),
                hash=hash((kind, attributes)),
                form=hash((kind, attributes, role, len(node.outputs))),
            )
        return operator

    def _add(self, node: Node | None, operator: Operator, operands: Operands) -> None:
        """Adds the next vertex, with the edges that lead to it."""
        index = len(self.vertices)
        form = exact = operator.form
        reads, constants = {}, {}
        for slot, value in operands:
            source = self.vertex_of.get(value.producer)
            if source is not None:
                edge = VertexEdge(source, value.slot or 0, index, slot)
            elif value.graph is not None and value.slot is not None and value.tensor is None:
                edge = VertexEdge(*self._graph_input(value.graph, value.slot), index, slot)
            else:
                if value.name:
                    constant = constants[slot] = read_constant(self.report, value, node, slot)
                    self.constants.append(constant)
                    form ^= hash((slot, constant.layout, constant.content if constant.is_setting else None))
                    exact ^= hash((slot, constant.layout, constant.content))
                continue
            reads[slot] = edge
            self._uses[edge.source].append(edge)
            self._edges.append(edge)
        holder = None
        if node is not None and node.graph:
            holder = self.holders[index] = self.vertex_of[self.report.graphs[node.graph].parent]
        uses = self._uses[index]
        self.vertices.append(
            Vertex(node, operator, operator.kind, holder, reads, constants, uses, form, exact)
        )

    def _graph_input(self, graph_id: int, slot: int) -> tuple[int, Slot]:
        """Returns the vertex that an input of a graph comes from, and which of its outputs that is."""
        parent = self.report.graphs[graph_id].parent
        if parent is None:
            return self.inputs[slot], 0
        return self.vertex_of[parent], f"{self._roles[graph_id]} input {slot}"


def _port(direction: str, name: str) -> Operator:
    kind = direction, name
    return Operator(kind, hash=hash(kind), form=hash(kind))


def _tensors_read(node: Node) -> set[int]:
    return {value.tensor for value in node.inputs if value.tensor is not None}


def _roles(graphs: list[Graph]) -> list[str]:
    """Names each graph by what it is to its holder, such as "then_branch"."""
    seen: Counter[tuple[int | None, str | None]] = Counter()
    roles = []
    for graph in graphs:
        place = graph.parent, graph.attribute
        role = graph.attribute or graph.kind
        roles.append(f"{role}[{seen[place]}]" if seen[place] else role)
        seen[place] += 1
    return roles
