"""Nodes, the values between them, the graphs that hold them, and stored tensors."""

from typing import Literal

from onnxray.report.base import DEFAULT_DOMAIN, Json, Record, Shape

# "when_fixed": only if the model's named or unset input dimensions were given fixed sizes.
Fixity = Literal["always", "when_fixed", "never"]

MAX_LISTED_ELEMENTS = 16
# Defaults that the specification gives in prose, since their length depends on the input's rank.
PER_AXIS_DEFAULTS = {"strides": 1, "dilations": 1, "pads": 0, "output_padding": 0}
# The operators that read weights of a few bits packed into bytes, and which input holds those.
PACKED_WEIGHT_INPUT = {"MatMulNBits": 1, "MatMulBnb4": 1, "GatherBlockQuantized": 0}


class Port(Record):
    """A model input or output as declared. Containers read `seq(map(string,float32))`."""

    name: str
    dtype: str | None
    shape: Shape

    @property
    def is_flag(self) -> bool:
        """Whether it holds a single boolean."""
        return self.dtype == "bool" and self.shape is not None and all(size == 1 for size in self.shape)


class Value(Record):
    """A tensor on an edge, inferred at the report's dims. An omitted optional input has the name "".

    Names can repeat between subgraphs, so the origin is explicit:

    - a node's output has `producer` (the node's id) and `slot` (which output);
    - a graph's input has `graph` and `slot` (its place in that graph's `inputs`);
    - an initializer has only `tensor`; the output of a Constant node has `tensor` and `producer`;
    - a name that nothing defines has none of them.
    """

    name: str
    dtype: str | None = None
    shape: Shape = None
    producer: int | None = None
    graph: int | None = None
    slot: int | None = None
    tensor: int | None = None
    constant: Fixity = "never"  # Whether it folds to a constant.
    static: Fixity = "never"  # Whether its shape is known before the model runs.
    # The flattened elements, when known and at most MAX_LISTED_ELEMENTS. Non-finite floats are text.
    value: list[Json] | None = None


class Node(Record):
    """One operator call.

    An attribute is a number, a string or a list of them; a non-finite float is "NaN", "Infinity" or
    "-Infinity". Others are objects: `{"graph": id}`, `{"tensor": id}` for a stored tensor,
    `{"dtype", "shape", "hash", "value"}` for any other tensor, `{"type": text}`, and
    `{"length", "hash", "first"}` for a list or string too long to keep.
    """

    id: int
    name: str
    op_type: str
    domain: str  # The default domain is always "ai.onnx".
    opset: int | None  # The version imported for the domain where the node stands.
    graph: int
    attributes: dict[str, Json]
    inputs: list[Value]
    outputs: list[Value]
    module: str = ""  # Such as "encoder/layer.0/attention"; "" is the root.
    # Its share of `summary.macs`: times its loop's trips; a function call has its body's, If and Loop none.
    macs: int | None = 0
    macs_complete: bool = True
    weight_bytes: int = 0  # Of the stored tensors that it owns.
    dead: bool = False  # No output of the model depends on it.

    @property
    def operator(self) -> str:
        return f"{self.domain}::{self.op_type}"

    @property
    def is_constant_node(self) -> bool:
        return self.op_type == "Constant" and self.domain == DEFAULT_DOMAIN


class Graph(Record):
    """The main graph (id 0), a subgraph, or a local function's body as one call runs it.

    A function's body is bound to its call: its `inputs` are the call's own input values, and its
    `outputs` are what the call's outputs stand for.
    """

    id: int
    kind: Literal["main", "subgraph", "function"]
    name: str
    parent: int | None  # The id of the node that holds or calls it.
    attribute: str | None  # The parent's attribute that holds a subgraph.
    inputs: list[Value]
    outputs: list[Value]
    nodes: list[int]  # Ids of its own nodes, in execution order.


Encoding = Literal["raw", "typed", "external", "sparse"]


class Statistics(Record):
    """Minimum, maximum, mean and standard deviation are over the finite elements; None if there are none."""

    min: float | None
    max: float | None
    mean: float | None
    std: float | None
    zero_share: float
    nan_count: int
    inf_count: int


class StoredTensor(Record):
    """An initializer, a sparse initializer or the value of a Constant node."""

    id: int
    name: str
    kind: Literal["initializer", "constant"]
    dtype: str | None
    shape: list[int]
    parameters: int
    bytes: int  # In memory.
    disk_bytes: int
    encoding: Encoding
    location: str | None  # The data file that holds it.
    users: list[int]  # Ids of the nodes that read it.
    # The node that it counts towards: its first user, looking through casts and dequantization.
    owner: int | None = None
    module: str = ""
    # Of the elements alone, so equal values hash equal in any encoding. None if they could not be read.
    hash: str | None = None
    statistics: Statistics | None = None
    # Elements at positions that depend only on the element count (None where not finite).
    sample: list[float | None] = []


def lineage(path: str) -> list[str]:
    """Return the module paths from the root down to this one: `a/b` gives `["", "a", "a/b"]`."""
    names = path.split("/") if path else []
    return ["/".join(names[:depth]) for depth in range(len(names) + 1)]
