"""Find the int8 products that overflow on an x86 processor without VNNI."""

from collections.abc import Iterator

from onnxray.analysis.facts import Facts
from onnxray.analysis.findings.registry import Found, at_node, check, grouped
from onnxray.analysis.tracing.trace import Step
from onnxray.report.graph import Node, Value
from onnxray.report.structure import LARGEST_UNSATURATED_WEIGHT

# Which input holds the weight. Those of the second table compute in integers only between DequantizeLinear nodes.
_INTEGER_OPERATORS = {
    "ConvInteger": 1,
    "DynamicQuantizeLSTM": 1,
    "DynamicQuantizeMatMul": 1,
    "MatMulInteger": 1,
    "MatMulIntegerToFloat": 1,
    "QAttention": 1,
    "QGemm": 3,
    "QLinearConv": 3,
    "QLinearMatMul": 3,
}
_FUSED_OPERATORS = {"Conv": 1, "Gemm": 1, "MatMul": 1}


@check("may_saturate")
def may_saturate(facts: Facts) -> Iterator[Found]:
    steps = [
        step
        for (_, op_type), same in facts.steps_by_operator.items()
        if op_type in _INTEGER_OPERATORS or op_type in _FUSED_OPERATORS
        for step in same
        if not step.node.dead and _saturates(step, facts)
    ]
    yield from grouped(
        "On an x86 processor without VNNI, int8 products can overflow in {}",
        "node",
        [at_node(step) for step in sorted(steps, key=lambda each: each.node.id)],
        "Quantize the float model again with `reduce_range` or uint8 weights, or with `onnxray fix --int8`.",
    )


def _saturates(step: Step, facts: Facts) -> bool:
    node = step.node
    slot = _INTEGER_OPERATORS.get(node.op_type) or _FUSED_OPERATORS[node.op_type]
    if len(node.inputs) <= slot:
        return False
    data, weight = node.inputs[0], node.inputs[slot]
    if node.op_type in _FUSED_OPERATORS:
        # On x86, ONNX Runtime makes signed activations unsigned.
        data, weight = (_before_dequantizing(value, facts) for value in (data, weight))
        is_unsigned = data.dtype in ("int8", "uint8")
    else:
        is_unsigned = data.dtype == "uint8" or node.op_type.startswith("DynamicQuantize")
    if not is_unsigned or weight.dtype != "int8" or weight.tensor is None or _is_depthwise(node, weight):
        return False
    found = facts.tensors[weight.tensor].statistics
    return found is not None and max(found.max or 0, -(found.min or 0)) > LARGEST_UNSATURATED_WEIGHT


def _before_dequantizing(value: Value, facts: Facts) -> Value:
    source = None if value.producer is None else facts.trace.steps[value.producer].node
    return source.inputs[0] if source and source.op_type == "DequantizeLinear" and source.inputs else value


def _is_depthwise(node: Node, weight: Value) -> bool:
    """Its kernel widens each product before adding it."""
    groups = node.attributes.get("group", 1)
    return groups != 1 and list(weight.shape or ())[:2] == [groups, 1]
