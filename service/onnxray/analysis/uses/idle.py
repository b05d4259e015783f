"""The nodes that ONNX Runtime drops for changing nothing, before it asks a provider."""

from collections.abc import Collection

from onnxray.report.graph import Node, Value

_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}
MAYBE_IDLE = ("Cast", "Expand", *_NEUTRAL)


def passed_on(node: Node, unfolded: Collection[int]) -> Value | None:
    """Returns the input that one of MAYBE_IDLE gives as it is, or None if it does some work or is folded.

    The inputs at the positions `unfolded` are no constants to ONNX Runtime.
    """
    is_stored = [value.constant == "always" and at not in unfolded for at, value in enumerate(node.inputs)]
    if all(is_stored) or len(node.outputs) != 1:
        return None
    data, result = node.inputs[0], node.outputs[0]
    if node.op_type == "Cast":
        return data if data.dtype is not None and data.dtype == result.dtype else None
    if len(node.inputs) != 2:
        return None
    other = node.inputs[1]
    if node.op_type == "Expand":
        return data if is_stored[1] and result.static == "always" and result.shape == data.shape else None
    if is_stored[0] and node.op_type in ("Add", "Mul"):
        data, other = other, data
    elif not is_stored[1]:
        return None
    if other.value != [_NEUTRAL[node.op_type]] or data.shape is None:
        return None
    return data if len(other.shape or ()) <= len(data.shape) else None
