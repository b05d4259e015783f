"""What targets need to know of a model's operators, so that they can judge a stored report without onnx.

Nodes that no rule can tell apart share one use, so a model of any size has some dozens of them.
"""

from typing import Literal

from msgspec.structs import replace

from onnxray.report.base import Json, Record
from onnxray.report.graph import Fixity

# The operators that targets fuse into the node before them. Only their uses say what that node is.
FUSABLE_OPERATORS = ("Cast", "Clip", "Relu")
# The operators whose uses record `free_axes`, and `has_value_info`. It would only part the uses of others.
COUNTING_FREE_AXES = ("Flatten",)
NOTING_VALUE_INFO = ("ConstantOfShape",)
# Lengths and values are recorded only above this, so that nodes of ordinary sizes share a use.
LARGEST_UNRECORDED = 1024


class Operand(Record, omit_defaults=True):
    dtype: str | None = None
    rank: int | None = None
    constant: Fixity = "never"
    static: Fixity = "always"
    dequantized: bool = False  # Constant only behind a DequantizeLinear, which runtimes do not fold.
    fill: Literal["zeros", "ones", "other"] | None = None  # Its elements, where they are known.
    # Reports of 0.1.0 lack the rest, so each default is what no rule objects to.
    empty: bool = False  # It has no elements.
    long_axis: int | None = None  # The length of its longest fixed axis, if above LARGEST_UNRECORDED.
    large_value: int | None = None  # Its value, if it is one constant integer above LARGEST_UNRECORDED.
    not_positive: bool = False  # It is a quantization scale with an element that is 0 or less.
    free_axes: int = 0  # How many of its axes change with the model's free dimensions, if more than one.


class OperatorUse(Record, omit_defaults=True):
    operator: str  # "domain::op_type"
    opset: int | None = None  # As imported for its domain.
    first_opset: int | None = None  # The opset that introduced the operator.
    inputs: list[Operand | None] = []  # At their positions in the newest schema; None where omitted.
    output_count: int = 1
    types: dict[str, str | None] = {}  # What each type parameter is bound to.
    attributes: dict[str, Json] = {}  # Those that are set. None stands for a tensor, a graph or a long list.
    defaults: dict[str, Json] = {}  # Of those that are not.
    invalid: str | None = None  # How it breaks its schema.
    # The uses that its ONNX function body consists of. Traced only if some ONNX Runtime lacks a kernel.
    body: list[int] | None = None
    vanishes: Fixity = "never"  # Removed without being run: Constant, Identity, a branch never taken...
    folds: Fixity = "never"  # Computed once, when the model is loaded or converted.
    top_level: Fixity = "always"  # In no subgraph, once the branches of known conditions are inlined.
    dead: bool = False
    fused: bool = False  # A BatchNormalization that ONNX Runtime merges into the Conv before it.
    qdq: Literal["operator", "member"] | None = None  # Its part in a dequantize, operator, quantize group.
    follows: str | None = None  # The operator whose output only this node reads.
    uneven_branches: bool = False  # An If whose branches give an output different ranks.
    untyped_body: bool = False  # A Loop or Scan whose body declares no type for one of its inputs.
    has_value_info: bool = False  # Its graph's value_info gives its output a type.

    @property
    def op_type(self) -> str:
        return self.operator.partition("::")[2]

    @property
    def is_shape_arithmetic(self) -> bool:
        return "when_fixed" in (self.folds, self.vanishes)

    def retyped(self, old: str | None, new: str) -> "OperatorUse":
        """Returns a copy in which every tensor of the type `old` has the type `new`."""
        return replace(
            self,
            types={name: new if dtype == old else dtype for name, dtype in self.types.items()},
            inputs=[replace(each, dtype=new) if each and each.dtype == old else each for each in self.inputs],
        )


class OperatorUses(Record):
    by_node: list[int] = []  # By node id, an index into `uses`.
    uses: list[OperatorUse] = []
