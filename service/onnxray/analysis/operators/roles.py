"""What an operator's inputs and attributes are for, which decides whether an odd value in one is a fault."""

from typing import NamedTuple

from onnxray.analysis.operators.costs import COST_RULES, WEIGHT_INPUT

# On a constant these only prepare it for the node that really uses it.
PREPARING = frozenset(
    "Cast CastLike DequantizeLinear Identity QuantizeLinear Reshape Transpose Unsqueeze".split()
)
# Infinity is an ordinary bound or fill value for these, and a lone NaN an ordinary fill.
TAKING_INFINITY = frozenset(
    "Clip Equal Expand Greater GreaterOrEqual Less LessOrEqual Max Min Pad Where".split()
)
# A NaN passes through these without spreading to the elements beside it.
KEEPING_NAN_APART = PREPARING | frozenset(
    "Abs Add Compress Concat Div Expand Flatten Gather GatherElements GatherND Mul Neg Pow Slice Split Squeeze Sub "
    "Tile".split()
)

# Attributes that hold bounds or fills, where infinity is usual.
BOUND_ATTRIBUTES = frozenset(
    "activation_alpha activation_beta activation_params clip mask_filter_value max min p softcap threshold".split()
)
# Attributes where NaN is usual too: it stands for a missing value, or for a threshold that nothing passes.
_TREE_MARKERS = ("nodes_values", "nodes_values_as_tensor", "nodes_hitrates", "nodes_hitrates_as_tensor")
MARKER_ATTRIBUTES = {
    "Imputer": ("replaced_value_float",),
    "LabelEncoder": (
        "keys_floats",
        "keys_tensor",
        "values_floats",
        "values_tensor",
        "default_float",
        "default_tensor",
    ),
    "Pad": ("value",),
    "TreeEnsemble": ("nodes_splits", "nodes_hitrates", "membership_values"),
    "TreeEnsembleClassifier": _TREE_MARKERS,
    "TreeEnsembleRegressor": _TREE_MARKERS,
}

_ZERO_POINT_INPUTS = {
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), (2,)),
    **dict.fromkeys(("MatMulInteger", "ConvInteger"), (2, 3)),
    **dict.fromkeys(("QLinearMatMul", "QLinearConv"), (2, 5, 7)),
    **dict.fromkeys(("DynamicQuantizeMatMul", "MatMulNBits", "GatherBlockQuantized"), (3,)),
    "MatMulIntegerToFloat": (4, 5),
    "QGemm": (2, 5, 8),
    "QAttention": (6, 7),
    "DynamicQuantizeLSTM": (9, 11),
}


class OperandSlot(NamedTuple):
    """One input of one operator."""

    domain: str
    op_type: str
    position: int

    @property
    def is_matrix_operand(self) -> bool:
        is_recurrent = self.op_type.endswith(("RNN", "GRU", "LSTM"))
        positions = (1, 2) if is_recurrent else (0, WEIGHT_INPUT.get(self.op_type, 1))
        return (self.domain, self.op_type) in COST_RULES and self.position in positions

    @property
    def is_factor(self) -> bool:
        return self.op_type == "Mul" or self.is_matrix_operand

    @property
    def is_norm_scale(self) -> bool:
        position = 2 if self.op_type.startswith("Skip") else 1
        return self.op_type.endswith("Normalization") and self.position == position

    @property
    def is_zero_point(self) -> bool:
        return self.position in _ZERO_POINT_INPUTS.get(self.op_type, ())
