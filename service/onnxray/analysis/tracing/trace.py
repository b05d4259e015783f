"""The model as it would run at the bound dims: one step for each node, function bodies expanded."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import Struct
from onnx import NodeProto
from onnx.defs import OpSchema

from onnxray.analysis.operators.inference import Gap
from onnxray.analysis.operators.known import Call, Known
from onnxray.analysis.reading.payloads import Stored
from onnxray.analysis.reading.source import (
    Attribute,
    FunctionKey,
    Opsets,
    SourceGraph,
    SourceNode,
)
from onnxray.report.graph import Graph, Node, Value


class Edge(Struct):
    value: Value
    known: Known
    # Where its elements could be had from, if they are too many to carry.
    step: "Step | None" = None
    slot: int = 0
    stored: Stored | None = None

    @property
    def origin(self) -> "Origin | None":
        """Where the value comes from, looking through function calls. None for an input of a graph."""
        return self.stored.record.id if self.stored else self.step


class Step(Struct, eq=False):
    """One node of the trace, with what is known of its inputs and outputs."""

    node: Node
    source: SourceNode
    attributes: tuple[Attribute, ...]  # A function's references to its caller's are resolved.
    opsets: Opsets
    inputs: tuple[Edge | None, ...]
    outputs: tuple[Edge, ...] = ()
    schema: OpSchema | None = None
    # Equal for equal operator, attributes, input types, shapes, small values and fixity.
    signature: int = -1
    gap: Gap | None = None
    graphs: tuple[int, ...] = ()  # Its subgraphs, or the body that it calls.
    recursive: bool = False  # It calls a function from within that function.

    @property
    def is_invalid(self) -> bool:
        """Whether the node cannot run on the inputs that reach it."""
        return self.gap is not None and self.gap.reason == "invalid"

    @property
    def proto(self) -> NodeProto:
        if self.attributes is self.source.attributes:
            return self.source.proto
        resolved = NodeProto()
        resolved.CopyFrom(self.source.proto)
        del resolved.attribute[:]
        for attribute in self.attributes:
            resolved.attribute.append(attribute.proto)
            resolved.attribute[-1].name = attribute.name
        return resolved

    def call(self, inputs: Sequence[Known | None] | None = None) -> Call:
        """Return the node as a rule sees it, with its own inputs or with others."""
        if inputs is None:
            inputs = [edge.known if edge else None for edge in self.inputs]
        node, used = self.node, list(map(bool, self.source.outputs))
        return Call(node.op_type, node.domain, self.opsets, self.schema, self.attributes, inputs, used)


Origin = Step | int  # The node that makes a value, or the id of the stored tensor that it is.


class Repeats(NamedTuple):
    """How often a graph runs each time that its node does. If not `exact`, it is at least that often."""

    times: int
    exact: bool


@dataclass(slots=True)
class TracedGraph:
    record: Graph
    source: SourceGraph
    inputs: list[Edge]  # Its own: a function's body has none.
    steps: list[Step] = field(default_factory=list)
    outputs: list[Edge] = field(default_factory=list)
    repeats: Repeats = Repeats(1, exact=True)  # noqa: RUF009 - immutable
    failure: Step | None = None  # The first node that is sure to fail when the graph runs, at any depth.


@dataclass(slots=True)
class Trace:
    steps: list[Step]  # By node id.
    listed: int  # How many of them are outside function bodies.
    graphs: list[TracedGraph]  # By graph id.

    def listed_step(self, step: Step) -> Step:
        """The step itself or, for one in a function's body, the outermost call."""
        while step.node.id >= self.listed:
            step = self.steps[self.graphs[step.node.graph].record.parent or 0]
        return step


def release(steps: Iterable[Step]) -> None:
    """Part steps from their outputs, which refer back to them, so that they are freed without a garbage collection."""
    for step in steps:
        step.outputs = ()


Scope = dict[str, Edge | None]  # None for a function's input that its caller omits.

OMITTED = Value("")


@dataclass(frozen=True)
class Frame:
    """What a graph inherits from where it stands."""

    opsets: Opsets
    arguments: dict[str, Attribute] = field(default_factory=dict)
    functions: tuple[FunctionKey, ...] = ()  # Those being expanded, outermost first.
    depth: int = 0
