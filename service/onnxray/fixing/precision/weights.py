"""Find the weights that int8 applies to, and round them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxray.analysis.reading.dtypes import Array
from onnxray.fixing.draft.graphs import graph_of, is_standard, stored_tensor
from onnxray.fixing.draft.model import Draft
from onnxray.report.size import LEAST_QUANTIZED_ELEMENTS, WEIGHT_SLOTS, is_quantizable
from onnxray.report.structure import LARGEST_UNSATURATED_WEIGHT

BLOCK_SIZE = 32
_ELEMENTS_AT_A_TIME = 1 << 16


class Grid(NamedTuple):
    """The integers that a weight is rounded to: up to `steps` on each side of the zero point."""

    dtype: type[np.int8 | np.uint8]
    zero_point: int
    steps: int


SIGNED = Grid(np.int8, 0, 127)
# On x86 without VNNI, products with a weight of SIGNED saturate, and those with one of these two do not.
UNSIGNED = Grid(np.uint8, 128, 127)
NARROW = Grid(np.int8, 0, LARGEST_UNSATURATED_WEIGHT)


class WeightOperand(NamedTuple):
    slot: int
    value: ir.Value
    axis: int  # Each index along it has a scale of its own.

    @property
    def tensor(self) -> ir.TensorProtocol:
        assert self.value.const_value is not None
        return self.value.const_value


def weight_of(node: ir.Node, least_elements: int = LEAST_QUANTIZED_ELEMENTS) -> WeightOperand | None:
    if not is_standard(node, *WEIGHT_SLOTS):
        return None
    slot = WEIGHT_SLOTS[node.op_type]
    value = node.inputs[slot]
    tensor = stored_tensor(value)
    if value is None or tensor is None or tensor.dtype != ir.DataType.FLOAT:
        return None
    if tensor.size < least_elements:
        return None
    if not is_quantizable(node.op_type, len(tensor.shape), node.attributes.get_int("axis", 0)):
        return None
    by_column = node.op_type in ("MatMul", "ConvTranspose") or (
        node.op_type == "Gemm" and not node.attributes.get_int("transB", 0)
    )
    return WeightOperand(slot, value, 1 if by_column else 0)


class QuantizedWeights:
    """Rounds weights symmetrically. Each is rounded once, however often the draft is restored."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._rounded: dict[object, tuple[ir.TensorProtocol, Array]] = {}
        self._initializers: dict[tuple[ir.Value, object], ir.Value] = {}

    def by_channel(
        self,
        weight: WeightOperand,
        grid: Grid,
        *,
        transposed: bool = False,
        one_scale: bool = False,
        least_scales: Array | None = None,
    ) -> tuple[ir.Value, Array]:
        """Returns the initializer, and its scales in a shape that broadcasts against the weight."""

        def rounded(array: Array) -> tuple[Array, Array]:
            others = tuple(axis for axis in range(array.ndim) if one_scale or axis != weight.axis)
            scales = _scales(array, others, grid)
            if least_scales is not None:
                fits = least_scales.size == scales.size
                least = least_scales.reshape(scales.shape) if fits else least_scales.max()
                scales = np.maximum(scales, least).astype(np.float32)
            integers = _integers(array, scales, grid)
            return integers.T if transposed else integers, scales

        least = None if least_scales is None else least_scales.tobytes()
        return self._once(weight, (grid, transposed, one_scale, least), rounded)

    def in_blocks(self, weight: WeightOperand) -> tuple[ir.Value, Array]:
        """Returns a matrix as MatMulNBits takes it, [columns, blocks, BLOCK_SIZE], and each block's scale."""

        def rounded(array: Array) -> tuple[Array, Array]:
            columns = array.T if weight.axis else array
            padded = np.pad(columns, [(0, 0), (0, -columns.shape[1] % BLOCK_SIZE)])
            blocks = padded.reshape(len(columns), -1, BLOCK_SIZE)
            scales = _scales(blocks, (2,), UNSIGNED)
            return _integers(blocks, scales, UNSIGNED), scales[..., 0]

        return self._once(weight, BLOCK_SIZE, rounded)

    def _once(
        self, weight: WeightOperand, settings: object, rounded: Callable[[Array], tuple[Array, Array]]
    ) -> tuple[ir.Value, Array]:
        key = weight.value.name, weight.axis, settings
        if key not in self._rounded:
            integers, scales = rounded(self._draft.weights.array(weight.tensor))
            self._rounded[key] = self._draft.weights.tensor(np.ascontiguousarray(integers)), scales
        tensor, scales = self._rounded[key]
        if (weight.value, key) not in self._initializers:
            value = ir.Value(name=self._draft.unique_name(f"{weight.value.name}_int8"), const_value=tensor)
            graph_of(weight.value).register_initializer(value)
            self._initializers[weight.value, key] = value
        return self._initializers[weight.value, key], scales


def _scales(array: Array, axes: tuple[int, ...], grid: Grid) -> Array:
    largest = np.maximum(array.max(axes, keepdims=True), -array.min(axes, keepdims=True))
    scales = (largest / grid.steps).astype(np.float32)
    return np.where(scales > 0, scales, scales.max() or np.float32(1))  # A channel of zeros still needs one.


def _integers(array: Array, scales: Array, grid: Grid) -> Array:
    """Rounds a few rows at a time, which stay in the processor's cache."""
    integers, scales = np.empty(array.shape, grid.dtype), np.broadcast_to(scales, array.shape)
    count = max(_ELEMENTS_AT_A_TIME * len(array) // max(array.size, 1), 1)
    for start in range(0, len(array), count):
        rows = slice(start, start + count)
        steps = array[rows] / scales[rows]
        np.rint(steps, out=steps).clip(-grid.steps, grid.steps, out=steps)
        steps += grid.zero_point
        integers[rows] = steps
    return integers
