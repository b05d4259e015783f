"""How a model is built, and its headline figures."""

from typing import Literal

from onnxray.report.base import Json, Record, Shape
from onnxray.report.graph import Port

# Without VNNI, x86 adds two products of a uint8 and an int8 in 16 bits, and 2 * 255 * 64 just fits.
LARGEST_UNSATURATED_WEIGHT = 64


class Summary(Record):
    file_bytes: int
    ir_version: int | None
    opset: int | None
    producer: str | None
    inputs: list[Port]
    outputs: list[Port]
    node_count: int
    parameter_count: int
    weight_bytes: int
    macs: int | None
    macs_complete: bool  # If false, `macs` is a lower bound.
    peak_activation_bytes: int | None
    peak_activation_complete: bool  # Likewise.
    dims: dict[str, int]  # An unnamed input dimension is called "INPUT[AXIS]".
    assumed_dims: list[str]
    # The dimensions that are declared free and work at one size only, each with that size.
    pinned_dims: dict[str, int] = {}
    implied_dims: list[str] = []  # Not given, and worked out from the graph or from other sizes.
    values: dict[str, Json] = {}  # Given for small inputs.
    # Peak activations with the inputs and outputs held throughout.
    working_memory_bytes: int | None = None
    working_memory_complete: bool = False
    kv_cache_bytes_per_token: int | None = None  # For one sequence, over all layers.
    tree_count: int | None = None
    tree_node_count: int | None = None  # Leaves included.
    # The part of `parameter_count` that nodes keep in attributes. None if the analysis left those out.
    attribute_parameter_count: int | None = None


class Metadata(Record):
    ir_version: int | None
    opsets: dict[str, int]
    producer_name: str | None
    producer_version: str | None
    domain: str | None
    model_version: int | None
    doc_string: str | None
    graph_name: str | None
    properties: dict[str, str]


class OperatorCount(Record):
    op_type: str
    domain: str
    count: int
    macs: int
    macs_complete: bool
    weight_bytes: int


class Module(Record):
    """A level of the module tree. Its figures include its children's."""

    name: str
    path: str
    node_count: int
    parameter_count: int
    weight_bytes: int
    macs: int
    macs_complete: bool
    children: list["Module"]


class OddBlock(Record):
    """A block that holds operators which its siblings lack."""

    path: str
    extra_operators: list[str]


class RepeatedBlock(Record):
    pattern: str  # Such as "encoder/layer.N".
    count: int
    paths: list[str]
    odd: list[OddBlock]


class Subgraph(Record):
    id: int
    name: str
    node_id: int
    op_type: str
    attribute: str
    depth: int
    node_count: int


class Function(Record):
    name: str
    domain: str
    node_count: int
    calls: int
    overload: str = ""  # Tells functions of one name apart.


class PrecisionShare(Record):
    dtype: str
    weight_bytes: int
    weight_share: float | None
    macs: int
    macs_share: float | None


QuantizationScheme = Literal["qdq", "operator", "dynamic", "weight_only"]


class Quantization(Record):
    scheme: QuantizationScheme | None  # The one that covers the most nodes; None if not quantized.
    schemes: list[QuantizationScheme]
    precisions: list[PrecisionShare]


class LiveTensor(Record):
    name: str
    dtype: str | None
    shape: Shape
    bytes: int
    producer: int | None


class PeakMemory(Record):
    bytes: int | None
    complete: bool
    node_id: int | None
    node: str | None
    tensor_count: int
    tensors: list[LiveTensor]  # The largest of those alive at that node.


class ShapeGap(Record):
    """A node whose inputs have known shapes and whose outputs do not: knowledge ends here."""

    node_id: int
    node: str
    op_type: str
    reason: Literal["data_dependent", "unknown_operator", "invalid"]
    detail: str | None


class ShapeCoverage(Record):
    known: int  # Node outputs whose every dimension is known.
    total: int
    gaps: list[ShapeGap]


class Trees(Record):
    count: int
    nodes: int  # Leaves included.
    leaves: int
    depth: int  # The most splits on a path from a root to a leaf.


class Estimator(Record):
    """A node that keeps what it learned in its attributes: trees, a linear model, an SVM or a scaler."""

    node_id: int
    op_type: str
    parameters: int  # Its coefficients. Trees have none.
    trees: Trees | None


class Structure(Record):
    metadata: Metadata
    operators: list[OperatorCount]
    modules: Module
    repeated_blocks: list[RepeatedBlock]
    subgraphs: list[Subgraph]
    functions: list[Function]
    quantization: Quantization
    peak_memory: PeakMemory
    shapes: ShapeCoverage
    estimators: list[Estimator] = []
