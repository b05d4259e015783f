"""How a model is quantized, and the share of its bytes and MACs at each precision."""

from collections import Counter
from collections.abc import Sequence

from onnxray.analysis.operators.costs import WEIGHT_INPUT
from onnxray.analysis.reading.attributes import bounded
from onnxray.analysis.tracing.trace import Step, Trace
from onnxray.report.graph import PACKED_WEIGHT_INPUT, StoredTensor, Value
from onnxray.report.structure import PrecisionShare, Quantization, QuantizationScheme

_WEIGHT_INPUT = WEIGHT_INPUT | PACKED_WEIGHT_INPUT
_DYNAMIC = frozenset({"DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"})
_INTEGER = frozenset({"MatMulInteger", "ConvInteger", "MatMulIntegerToFloat", "QAttention", "QGemm"})
_REARRANGING = frozenset({"Transpose", "Reshape", "Identity", "Gather", "Cast"})


def describe_quantization(trace: Trace, tensors: Sequence[StoredTensor]) -> Quantization:
    votes: Counter[QuantizationScheme] = Counter()
    macs: Counter[str] = Counter()
    packed: dict[int | None, str] = {}
    for step in trace.steps:
        node = step.node
        is_packed = node.op_type in PACKED_WEIGHT_INPUT
        if is_packed or "Q" in node.op_type or node.op_type in _INTEGER or "quantize" in node.op_type:
            votes.update(_schemes(trace, step))
        weights = _operand(step, _WEIGHT_INPUT.get(node.op_type, 1)) if node.macs or is_packed else None
        if weights and is_packed and weights.dtype == "uint8":
            bits = node.attributes.get("bits", 4)
            packed[weights.tensor] = f"uint{bits if bits in range(1, 9) else 8}"
        if node.macs and not step.graphs:
            precision = weights and (
                (weights.tensor is not None and packed.get(weights.tensor)) or _precision(trace, weights)
            )
            macs[precision or "unknown"] += node.macs
    if votes["qdq"] or votes["dynamic"] or votes["operator"]:
        # With quantized activations, dequantized weights are part of that scheme; packed ones are their own.
        votes["weight_only"] = sum(step.node.op_type in PACKED_WEIGHT_INPUT for step in trace.steps)
    schemes = [scheme for scheme, count in votes.most_common() if count]

    stored: Counter[str] = Counter()
    for tensor in tensors:
        stored[packed.get(tensor.id) or tensor.dtype or "unknown"] += tensor.bytes
    all_bytes, all_macs = stored.total(), macs.total()
    precisions = [
        PrecisionShare(
            dtype,
            bounded(stored[dtype]),
            stored[dtype] / all_bytes if all_bytes else None,
            bounded(macs[dtype]),
            macs[dtype] / all_macs if all_macs else None,
        )
        for dtype in dict(stored.most_common()) | macs
    ]
    return Quantization(schemes[0] if schemes else None, schemes, precisions)


def _operand(step: Step, index: int) -> Value | None:
    return step.node.inputs[index] if index < len(step.node.inputs) else None


def _producer(trace: Trace, value: Value | None) -> Step | None:
    return None if value is None or value.producer is None else trace.steps[value.producer]


def _schemes(trace: Trace, step: Step) -> list[QuantizationScheme]:
    op_type, first = step.node.op_type, _operand(step, 0)
    source = _producer(trace, first)
    source_type = source.node.op_type if source else None
    if op_type in PACKED_WEIGHT_INPUT or op_type == "QMoE":
        return ["weight_only"]
    if op_type in _DYNAMIC or (op_type in _INTEGER and source_type == "DynamicQuantizeLinear"):
        return ["dynamic"]
    if op_type in _INTEGER or op_type.startswith("QLinear"):
        return ["operator"]
    if op_type == "DequantizeLinear" and first:
        if first.constant == "always" or source_type == "Gather":
            return ["weight_only"]
        return ["qdq"] if source_type in ("QuantizeLinear", None) else []
    return []


def _precision(trace: Trace, value: Value) -> str | None:
    """The type that an operand had before it was dequantized."""
    step = _producer(trace, value)
    while step and step.node.op_type in _REARRANGING:
        step = _producer(trace, _operand(step, 0))
    quantized = _operand(step, 0) if step and step.node.op_type == "DequantizeLinear" else None
    return (quantized or value).dtype
