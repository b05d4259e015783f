"""Multiply-accumulates of one call, by operator. Bias adds are not counted."""

import re
from collections.abc import Callable

from onnxray.analysis.operators.known import Call, Known, add, divide, multiply
from onnxray.analysis.operators.shapes.microsoft import MICROSOFT, NCHWC, attention_sizes
from onnxray.analysis.operators.shapes.stricter import einsum_operands
from onnxray.analysis.reading.attributes import element_count
from onnxray.report.base import DEFAULT_DOMAIN

# A rule takes the call and its first output, and gives None if a size that it needs is unknown.
CostRule = Callable[[Call, Known], int | None]
COST_RULES: dict[tuple[str, str], CostRule] = {}

# Which input holds the weights, where it is not the second.
WEIGHT_INPUT = {"QLinearConv": 3, "QLinearMatMul": 3, "QGemm": 3, "MoE": 2, "QMoE": 2}
_SOUNDS_COSTLY = re.compile(
    r"MatMul|Gemm|Conv|Attention|LSTM|GRU|MoE|Proj|DeltaNet|Search|Sampling|EPContext|Snpe"
)


def has_uncounted_work(domain: str, op_type: str) -> bool:
    """An operator that multiplies matrices, with no rule here: its cost is unknown, not zero."""
    known_domain = domain.startswith((DEFAULT_DOMAIN, MICROSOFT))
    return known_domain and _SOUNDS_COSTLY.search(op_type) is not None


def cost(standard: str = "", microsoft: str = "") -> Callable[[CostRule], CostRule]:
    """Register a rule for the named operators of the default and the com.microsoft domain."""

    def register(function: CostRule) -> CostRule:
        COST_RULES.update({(DEFAULT_DOMAIN, name): function for name in standard.split()})
        COST_RULES.update({(MICROSOFT, name): function for name in microsoft.split()})
        return function

    return register


def _filter_size(call: Call) -> int | None:
    kernel = call.shape(WEIGHT_INPUT.get(call.op_type, 1))
    return None if kernel is None else element_count(kernel[1:])


def _size(call: Call, index: int, axis: int) -> int | None:
    shape = call.shape(index)
    return shape[axis] if shape else None


@cost(
    "Conv ConvInteger QLinearConv DeformConv CausalConvWithState",
    "FusedConv NhwcConv NhwcFusedConv QLinearConv CausalConvWithState",
)
def convolution(call: Call, output: Known) -> int | None:
    return multiply(output.elements, _filter_size(call))


COST_RULES[NCHWC, "Conv"] = convolution


@cost("ConvTranspose", "ConvTransposeWithDynamicPads")
def transposed_convolution(call: Call, output: Known) -> int | None:
    return multiply(element_count(call.shape(0)), _filter_size(call))


@cost(
    "MatMul MatMulInteger QLinearMatMul",
    "MatMulNBits MatMulBnb4 MatMulInteger16 MatMulIntegerToFloat DynamicQuantizeMatMul GemmFastGelu",
)
def matrix_product(call: Call, output: Known) -> int | None:
    depth = _size(call, 0, -1)
    weights = call.shape(WEIGHT_INPUT.get(call.op_type, 1))
    if depth is None and weights and call.op_type not in ("MatMulNBits", "MatMulBnb4"):
        depth = weights[-2:][0]
    return multiply(output.elements, depth)


@cost("Gemm", "FusedGemm QGemm GemmFloat8 FusedMatMul TransposeMatMul FusedMatMulActivation")
def transposable_product(call: Call, output: Known) -> int | None:
    rows_axis = 0 if call.attribute("transBatchA") else -2
    is_transposed = call.attribute("transA") and len(call.shape(0) or ()) > 1
    return multiply(output.elements, _size(call, 0, rows_axis if is_transposed else -1))


@cost("RNN GRU LSTM", "DynamicQuantizeLSTM")
def recurrence(call: Call, output: Known) -> int | None:
    weights = add(element_count(call.shape(1)), element_count(call.shape(2)))
    return multiply(*call.dims(0, 3)[:2], weights)


@cost("Attention")
def attention(call: Call, output: Known) -> int | None:
    """The scores, then the weighted sum."""
    attended = add(_size(call, 1, -2), _size(call, 4, -2) if call.input(4) else 0)
    return multiply(attended, add(element_count(call.shape(0)), output.elements))


@cost(microsoft="Attention QAttention MultiHeadAttention GroupQueryAttention")
def fused_attention(call: Call, output: Known) -> int | None:
    sizes = attention_sizes(call)
    total = multiply(
        sizes.batch, sizes.heads, sizes.steps, sizes.attended, add(sizes.key_size, sizes.value_size)
    )
    if call.op_type in ("Attention", "QAttention"):
        return add(total, multiply(sizes.batch, sizes.steps, element_count(call.shape(1))))
    return total


@cost(microsoft="MoE")
def mixture_of_experts(call: Call, output: Known) -> int | None:
    """Each token passes through `k` of the experts."""
    weights = add(*(element_count(call.shape(index)) for index in (2, 4, 6) if call.input(index)))
    tokens = divide(output.elements, _size(call, 0, -1))
    return multiply(tokens, call.attribute("k", 1), divide(weights, _size(call, 2, 0)))


@cost("Einsum")
def einsum(call: Call, output: Known) -> int | None:
    """More than two operands are contracted from left to right."""
    if len(call.inputs) < 2:
        return 0
    parsed = einsum_operands(call)
    if parsed is None or any(None in operand.values() for operand in parsed[0]):
        return None
    operands, labels = parsed
    total, current = 0, operands[0]
    for position, operand in enumerate(operands[1:], 2):
        current = current | {
            label: size for label, size in operand.items() if size != 1 or label not in current
        }
        total += element_count(current.values()) or 0
        later = set(labels).union(*operands[position:])
        current = {label: size for label, size in current.items() if label in later}
    return total
