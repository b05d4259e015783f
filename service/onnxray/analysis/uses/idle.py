"""The nodes that ONNX Runtime drops for changing nothing, before it asks a provider."""

from onnxray.report.graph import Node, Value

_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}
MAYBE_IDLE = ("Cast", "Expand", *_NEUTRAL)


def passed_on(node: Node) -> Value | None:
    """Returns the input that one of MAYBE_IDLE gives as it is, or None if it does some work."""
    if not node.inputs or len(node.outputs) != 1:
        return None
    data, result = node.inputs[0], node.outputs[0]
    if node.op_type == "Cast":
        return data if data.dtype is not None and data.dtype == result.dtype else None
    if len(node.inputs) != 2:
        return None
    other = node.inputs[1]
    if node.op_type == "Expand":
        return data if result.static == "always" and result.shape == data.shape else None
    if data.constant == "always" and node.op_type in ("Add", "Mul"):
        data, other = other, data
    if other.constant != "always" or other.value != [_NEUTRAL[node.op_type]] or data.shape is None:
        return None
    return data if len(other.shape or ()) <= len(data.shape) else None
