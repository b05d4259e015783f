"""The model as written, read once into light objects: nodes in execution order, and stored tensors.

Reading a protobuf field costs far more than reading a Python attribute, and a function's body may be traced
many times.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec import Struct
from onnx import AttributeProto, FunctionProto, ModelProto, NodeProto, TypeProto, ValueInfoProto

from onnxray.analysis.reading.attributes import NonFinite
from onnxray.analysis.reading.payloads import Payload, Stored
from onnxray.report.base import Json
from onnxray.report.graph import Port

Opsets = dict[str, int]
FunctionKey = tuple[str, str, str]  # Domain, name and overload.


class Attribute(Struct, gc=False):
    name: str
    proto: AttributeProto
    value: Json  # As the report shows it; None for graphs, which get their ids when they are traced.
    key: object  # Equal for equal attributes.
    graphs: tuple["SourceGraph", ...] = ()
    stored: Stored | None = None  # The value of a Constant.
    reference: str = ""  # In a function: the caller's attribute that it stands for.
    non_finite: NonFinite | None = None  # Of its floats, unless they are a stored tensor.


class SourceNode(Struct, gc=False):
    siblings: Sequence[NodeProto]  # The nodes of its graph as the file lists them.
    position: int  # Among them.
    name: str
    op_type: str
    domain: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: tuple[Attribute, ...]
    captured: tuple[str, ...] = ()  # Names that its subgraphs take from outside.

    @property
    def proto(self) -> NodeProto:
        """Looked up when needed, since protobuf spends over 500 bytes on each message that Python holds."""
        return self.siblings[self.position]


@dataclass(slots=True)
class SourceGraph:
    name: str
    nodes: list[SourceNode]
    inputs: list[ValueInfoProto] = field(default_factory=list)
    input_names: list[str] = field(default_factory=list)
    output_names: list[str] = field(default_factory=list)
    initializers: dict[str, Stored] = field(default_factory=dict)
    declared: dict[str, TypeProto] = field(default_factory=dict)  # From value_info and the outputs.
    without_value_info: frozenset[str] = frozenset()  # The outputs that value_info does not also declare.
    free_names: tuple[str, ...] = ()  # Used here or below, and defined further out.


@dataclass(slots=True)
class SourceFunction:
    proto: FunctionProto
    body: SourceGraph
    opsets: Opsets
    defaults: dict[str, Attribute]


@dataclass(slots=True)
class SourceModel:
    proto: ModelProto
    opsets: Opsets
    graph: SourceGraph
    functions: dict[FunctionKey, SourceFunction]
    inputs: list[Port]  # Without those that have an initializer.
    outputs: list[Port]
    item_dims: list[str]  # The names of dimensions inside inputs that are sequences.
    tensors: list[Stored]
    attribute_payloads: list[Payload]  # Tensors in attributes that are not weights.
    training_payloads: list[Payload]
    external_payloads: list[Payload]  # Every tensor that names a data file.
    unsorted: list[SourceNode]  # Nodes listed before one that they read from.
    cyclic: list[SourceNode]
