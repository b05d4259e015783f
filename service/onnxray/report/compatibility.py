"""Whether a model runs on a deployment target, and what targets need to know of its operators."""

from typing import Literal

from msgspec.structs import replace

from onnxray.report.base import DEFAULT_DOMAIN, Json, Record
from onnxray.report.graph import Fixity

TargetVerdict = Literal["runs", "partial", "blocked", "unknown"]
TargetKind = Literal["runtime", "delegate"]
Basis = Literal["measured", "documented"]
Effect = Literal["blocks", "unknown", "falls_back", "warning"]
# What a target's facts cover: operator names alone; some limits too; element types as well.
Coverage = Literal["names", "limits", "types"]
# What `onnxray fix` does about an issue: nothing, its usual clean-up, fix the dynamic dimensions, rewrite or
# retype the nodes, or convert the model (to another opset or IR version, or by inlining its functions).
FixKind = Literal["none", "cleanup", "dims", "rewrite", "convert"]


class Issue(Record):
    """One cause, named by the first node that it affects. A cause in the model as a whole has no node."""

    node_id: int | None
    node: str | None
    op_type: str | None
    reason: str
    advice: str | None
    node_ids: list[int]
    code: str = "operator"  # docs/targets.md lists the codes.
    effect: Effect = "blocks"
    node_count: int = 0
    macs: int = 0
    cut_count: int = 0  # How many of its nodes run on the CPU between two accelerated partitions.
    fix: FixKind | None = None  # None in a verdict that 0.2.0 or earlier stored.

    @classmethod
    def of_model(
        cls, code: str, reason: str, advice: str | None, effect: Effect, fix: FixKind = "none"
    ) -> "Issue":
        return cls(None, None, None, reason, advice, [], code, effect, fix=fix)

    @property
    def is_refusal(self) -> bool:
        """Whether the target is known to refuse the nodes or the model."""
        return self.effect in ("blocks", "falls_back")


class Placement(Record):
    verdict: TargetVerdict
    node_share: float | None
    macs_share: float | None
    partitions: int | None
    node_total: int | None = None


class Compatibility(Record):
    """Shares run from 0 to 1, over the nodes that are left once the target has folded what it can."""

    target: str
    verdict: TargetVerdict
    basis: Basis
    node_share: float | None
    macs_share: float | None
    partitions: int | None  # Delegates only.
    issues: list[Issue]  # The gravest first.
    title: str = ""
    kind: TargetKind = "runtime"
    version: str | None = None  # Of the product that the facts describe.
    coverage: Coverage = "names"
    message: str = ""  # The verdict and how far it holds, in a sentence. Show it beside the verdict.
    caveats: list[str] = []  # Limits that were not checked.
    cut_node_ids: list[int] = []  # The nodes that run on the CPU between two accelerated partitions.
    # The same figures if the input shapes were fixed. None if they are fixed already.
    if_fixed: Placement | None = None
    # Whether ONNX Runtime loads the model for this target. None in a verdict that 0.1.0 stored.
    onnx_runtime: bool | None = None
    # The run whose real load confirmed or corrected this verdict. None for a prediction.
    confirmed_by_run: int | None = None
    # How many nodes `node_share` is a share of. None without a share, and in a verdict of an earlier release.
    node_total: int | None = None


# What targets need to know of a model's operators, so that they can judge a stored report without onnx.
#
# Nodes that no rule can tell apart share one use, so a model of any size has some dozens of them.


# The operators that targets fuse into the node before them. Only their uses say what that node is.
FUSABLE_OPERATORS = ("Cast", "Clip", "Relu")
# The operators whose uses record `free_axes`, and `has_value_info`. It would only part the uses of others.
COUNTING_FREE_AXES = ("Flatten",)
NOTING_VALUE_INFO = ("ConstantOfShape",)
# Lengths and values are recorded only above this, so that nodes of ordinary sizes share a use.
LARGEST_UNRECORDED = 1024


# What a MatMul multiplies: two matrices, two batches of matrices with equal sizes, or anything else.
Product = Literal["matrices", "batches", "broadcast"]
BROADCASTING = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Mod", "Max", "Min", "Sum", "Mean", "Gemm"),
    *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"),
)
COUNTING_AXES = (
    *("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMax", "ReduceMean", "ReduceMin"),
    *("ReduceProd", "ReduceSum", "ReduceSumSquare", "Squeeze", "Unsqueeze"),
)
ROUNDING = ("AveragePool", "LpPool", "MaxPool", "Resize")
MULTIPLYING = ("MatMul", "QLinearMatMul")
RECURRENT = ("GRU", "LSTM", "RNN")
NOISE_LIKE = ("RandomNormalLike", "RandomUniformLike")
QUANTIZERS = ("QuantizeLinear", "DequantizeLinear")
# How many of an operator's inputs a QDQ group quantizes, if not all. The rest are settings or statistics.
QUANTIZED_INPUTS = {"Resize": 1, "Clip": 1, "Pad": 1, "BatchNormalization": 3}
Pattern = Literal[
    "gelu",  # Written with Erf.
    "dynamic_matmul",  # As dynamic quantization writes it.
    "dynamic_conv",
    "rank6_transpose",  # Between two Reshapes, where five axes would do.
    "rank6_unfold",  # The last Gather of an unfold without overlap, with its Transpose and Reshape.
    "channel_shuffle",
    "empty_slice",  # A Concat skips it, as in a roll by 0.
    "torch_recurrence",  # An LSTM, GRU or RNN with the nodes that PyTorch's exporter puts after it.
]

# What is so of a node's sizes, settings and neighbours. `targets.explaining.reasons` puts each into words.
Trait = Literal[
    "batch",
    "empty_output",
    "scalar_output",
    "vector_output",
    "output_of_rank_5",
    "output_above_rank_5",
    "unchanged_shape",
    "first_input_repeated",
    "later_input_repeated",
    "last_axis_repeated",
    "single_element",
    "mixed_ranks",
    "vector_among_matrices",
    "first_axis",
    "second_axis",
    "middle_axis",
    "final_axis",
    "every_axis",
    "negative_axis",
    "axis_of_length_1",
    "padding",
    "uneven_padding",
    "depthwise",
    "single_channel",
    "shrinking",
    "fractional_scale",
    "uneven_parts",
    "negative_step",
    "long_step",
    "negative_position",
    "size_of_zero",
    "output_batch",
    "larger_output",
    "rounded_size",
    "inexact_scale",
    "dropped_window",
    "even_kernel",
    "padded_last_axis",
    "trailing_padding",
    "blank_last_input",
    "int64_input",
    "int64_output",
    "truncated_input",
    "state_read",
    "unread_input",
    "rms_norm",
    "flattened_between_transposes",
    "asymmetric_weight",
    "loose_channels",
]
# These may come and go with the length that a free dimension was traced at.
TRAITS_OF_LENGTHS: frozenset[Trait] = frozenset(
    {
        *("empty_output", "unchanged_shape", "single_element", "axis_of_length_1", "larger_output"),
        *("first_input_repeated", "later_input_repeated", "last_axis_repeated"),
        *("shrinking", "fractional_scale", "rounded_size", "inexact_scale", "dropped_window", "uneven_parts"),
    }
)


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
    scales: Literal["per_tensor", "per_channel"] | None = None  # Set if its node is a quantized operator.
    quantized_as: str | None = None  # Its type before DequantizeLinear, likewise.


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
    # ONNX Runtime merges it into another node, as a BatchNormalization into a Conv, or drops it as idle.
    fused: bool = False
    needless: bool = False  # ONNX Runtime folds it or does without it, although `folds` says otherwise.
    permuted: bool = False  # A Shape that ONNX Runtime moves before a Transpose, and follows with a Gather.
    unsized: bool = False  # Its shapes are fixed, but by quantized numbers, which ONNX Runtime does not fold.
    sized: bool = False  # ONNX Runtime finds all its shapes fixed, though they follow from free ones.
    qdq: Literal["operator", "member"] | None = None  # Its part in a dequantize, operator, quantize group.
    follows: str | None = None  # The operator whose output only this node reads.
    uneven_branches: bool = False  # An If whose branches give an output different ranks.
    untyped_body: bool = False  # A Loop or Scan whose body declares no type for one of its inputs.
    has_value_info: bool = False  # Its graph's value_info gives its output a type.
    bounds: tuple[float | None, float | None] | None = None  # Of a Clip, if constant. None is an open end.
    product: Product | None = None  # Of a MatMul. One that ONNX Runtime turns into a Gemm has "matrices".
    pattern: Pattern | None = None  # The group of nodes as part of which a delegate may take it.
    at_edge: bool = False  # It quantizes an input of the model, or dequantizes to an output.
    inner_float64: bool = False  # It has float64 tensors, and none is an input or output of the model.
    # At its sizes, a pool's ceil_mode adds a window, or a Resize reads other pixels than is usual.
    unusual_rounding: bool = False
    # Whether its outputs' shapes are known before the model runs. Set only if its inputs' are known sooner.
    static_outputs: Fixity = "always"
    raised_rank: int | None = None  # Of its first output, if that is above 4 and above every input's.
    axis_count: int | None = None  # How many `axes` it is given, if it is one of COUNTING_AXES.
    broadcasts: bool = False  # It is one of BROADCASTING, and repeats the elements of an input.
    traits: list[Trait] | None = None  # None if a size is unknown.

    def has_trait(self, trait: Trait) -> bool | None:
        """Returns None if that is unknown, or depends on sizes that the model leaves open."""
        sizes = {self.static_outputs, *(operand.static for operand in self.inputs if operand)}
        if self.traits is None or (trait in TRAITS_OF_LENGTHS and sizes != {"always"}):
            return None
        return trait in self.traits

    @property
    def op_type(self) -> str:
        return self.operator.partition("::")[2]

    @property
    def is_standard(self) -> bool:
        return self.operator.startswith(f"{DEFAULT_DOMAIN}::")

    def operand(self, position: int) -> Operand | None:
        return self.inputs[position] if position < len(self.inputs) else None

    @property
    def is_shape_arithmetic(self) -> bool:
        return "when_fixed" in (self.folds, self.vanishes)

    def with_fixed_shapes(self) -> "OperatorUse":
        """Returns a copy in which every shape is fixed, and what is computed from shapes is constant."""

        def fixed(operand: Operand) -> Operand:
            constant: Fixity = "never" if operand.constant == "never" else "always"
            return replace(operand, static="always", constant=constant, free_axes=0)

        return replace(self, inputs=[each and fixed(each) for each in self.inputs], static_outputs="always")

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
