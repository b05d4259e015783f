"""The bounds of a Clip, and whether the QuantizeLinear after a Relu or Clip makes it redundant."""

import numpy as np

from onnxray.report.base import Json
from onnxray.report.graph import Node, Value

_QUANTIZED_TYPES = ("int8", "uint8", "int16", "uint16")


def clip_bounds(node: Node) -> tuple[float | None, float | None] | None:
    """Returns a Clip's lower and upper bound, each None if it has none. None if they are not constant."""
    bounds: list[Json] = [node.attributes.get("min"), node.attributes.get("max")]
    for position, value in enumerate(node.inputs[1:3]):
        if value.name:
            if value.constant != "always" or not value.value:
                return None
            bounds[position] = value.value[0]
    low, high = (float(bound) if isinstance(bound, int | float) else None for bound in bounds)
    return low, high


def is_redundant_before(activation: Node, quantizer: Node) -> bool:
    """Whether the quantizer saturates wherever the Relu or Clip would cut, as ONNX Runtime decides it."""
    parameters = [_scalar(value) for value in quantizer.inputs[1:3] if value.name]
    scale, zero_point = (*parameters, 0, 0)[:2]
    dtype = quantizer.outputs[0].dtype if quantizer.outputs else None
    if not scale or zero_point is None or dtype is None or dtype not in _QUANTIZED_TYPES:
        return False
    limits = np.iinfo(dtype)
    if activation.op_type == "Relu":
        return zero_point == limits.min
    if (bounds := clip_bounds(activation)) is None:
        return False
    low, high = (None if bound is None else np.rint(bound / scale) + zero_point for bound in bounds)
    return bool((low is None or low <= limits.min) and (high is None or high >= limits.max))


def _scalar(value: Value) -> float | None:
    if value.constant != "always" or value.shape != [] or not value.value:
        return None
    return number if isinstance(number := value.value[0], int | float) else None
