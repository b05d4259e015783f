"""Find the weights that are worth storing in int8, and quantize them."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxray.analysis.reading.dtypes import Array
from onnxray.fixing.editing.draft import Draft
from onnxray.fixing.editing.graphs import graph_of, is_standard, stored_tensor
from onnxray.report.saving_rules import LEAST_QUANTIZED_ELEMENTS, WEIGHT_SLOTS, is_quantizable

UNSIGNED_ZERO = 128


class Weight(NamedTuple):
    slot: int
    value: ir.Value
    axis: int  # Each index along it has a scale of its own.


def weight_of(node: ir.Node, least_elements: int = LEAST_QUANTIZED_ELEMENTS) -> Weight | None:
    if not is_standard(node, *WEIGHT_SLOTS):
        return None
    slot = WEIGHT_SLOTS[node.op_type]
    value = node.inputs[slot]
    tensor = stored_tensor(value)
    if value is None or tensor is None or tensor.dtype != ir.DataType.FLOAT:
        return None
    if tensor.size < (LEAST_QUANTIZED_ELEMENTS if node.op_type == "Gather" else least_elements):
        return None
    if not is_quantizable(node.op_type, len(tensor.shape), node.attributes.get_int("axis", 0)):
        return None
    by_column = node.op_type in ("MatMul", "ConvTranspose") or (
        node.op_type == "Gemm" and not node.attributes.get_int("transB", 0)
    )
    return Weight(slot, value, 1 if by_column else 0)


class QuantizedWeights:
    """Quantizes each weight once, symmetrically and by channel."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._done: dict[tuple[ir.Value, int, bool], tuple[ir.Value, Array]] = {}

    def get(self, weight: Weight, *, unsigned: bool = False) -> tuple[ir.Value, Array]:
        """Returns the int8 initializer, and its scales in a shape that broadcasts against it.

        An unsigned one is uint8, with the zero point UNSIGNED_ZERO.
        """
        key = weight.value, weight.axis, unsigned
        if key not in self._done:
            assert weight.value.const_value is not None
            array = self._draft.weights.array(weight.value.const_value)
            others = tuple(axis for axis in range(array.ndim) if axis != weight.axis)
            scales = (np.abs(array).max(others, keepdims=True) / 127).astype(np.float32)
            # A channel of zeros still needs a scale, and one that its bias can be expressed in.
            scales = np.where(scales > 0, scales, scales.max() or np.float32(1))
            steps = np.rint(array / scales).clip(-127, 127)
            integers = (steps + UNSIGNED_ZERO).astype(np.uint8) if unsigned else steps.astype(np.int8)
            stored = self._draft.new_constant(graph_of(weight.value), integers, f"{weight.value.name}_int8")
            self._done[key] = stored, scales
        return self._done[key]
