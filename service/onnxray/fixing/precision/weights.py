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

BLOCK_SIZE = 16  # MatMulNBits rounds its input in the same blocks, so the smallest size gains twice.
_ELEMENTS_AT_A_TIME = 1 << 16
_UINT8_STEPS = 255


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


class Blocks(NamedTuple):
    """A matrix as MatMulNBits takes it."""

    integers: ir.Value  # [channels, blocks, BLOCK_SIZE]
    scales: Array  # [channels, blocks]
    zero_points: Array


class QuantizedWeights:
    """Rounds weights. Each is rounded once, however often the draft is restored."""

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

    def in_blocks(self, weight: WeightOperand) -> Blocks:
        """Each block's integers span its own range, which includes 0."""

        def rounded(array: Array) -> tuple[Array, Array]:
            channels = array.T if weight.axis else array
            count = max(_ELEMENTS_AT_A_TIME // channels.shape[1], 1)
            parts = [_blocks(channels[start : start + count]) for start in range(0, len(channels), count)]
            integers, scales, zero_points = map(np.concatenate, zip(*parts, strict=True))
            return integers, np.stack([scales, zero_points])

        integers, (scales, zero_points) = self._once(weight, BLOCK_SIZE, rounded)
        return Blocks(integers, scales, zero_points.astype(np.uint8))

    def fits_float16(self, weight: WeightOperand) -> bool:
        array = self._draft.weights.array(weight.tensor)
        return bool(max(array.max(), -array.min()) <= np.finfo(np.float16).max)

    def in_float16(self, weight: WeightOperand) -> ir.Value:
        return self._once(weight, np.float16, lambda array: (array.astype(np.float16), np.ones(())))[0]

    def _once(
        self, weight: WeightOperand, settings: object, rounded: Callable[[Array], tuple[Array, Array]]
    ) -> tuple[ir.Value, Array]:
        key = weight.value.name, weight.axis, settings
        if key not in self._rounded:
            integers, scales = rounded(self._draft.weights.array(weight.tensor))
            self._rounded[key] = self._draft.weights.tensor(np.ascontiguousarray(integers)), scales
        tensor, scales = self._rounded[key]
        if (weight.value, key) not in self._initializers:
            suffix = "float16" if tensor.dtype == ir.DataType.FLOAT16 else "int8"
            value = ir.Value(
                name=self._draft.unique_name(f"{weight.value.name}_{suffix}"), const_value=tensor
            )
            graph_of(weight.value).register_initializer(value)
            self._initializers[weight.value, key] = value
        return self._initializers[weight.value, key], scales


def _scales(array: Array, axes: tuple[int, ...], grid: Grid) -> Array:
    largest = np.maximum(array.max(axes, keepdims=True), -array.min(axes, keepdims=True))
    scales = (largest / grid.steps).astype(np.float32)
    return np.where(scales > 0, scales, scales.max() or np.float32(1))  # A channel of zeros still needs one.


def _blocks(channels: Array) -> tuple[Array, Array, Array]:
    """Returns integers, scales and zero points."""
    padded = np.pad(channels, [(0, 0), (0, -channels.shape[1] % BLOCK_SIZE)])
    # numpy is slow along a short last axis, so the blocks' elements come first meanwhile.
    blocks = np.ascontiguousarray(padded.reshape(len(channels), -1, BLOCK_SIZE).transpose(2, 0, 1))
    low, high = blocks.min(0, initial=0), blocks.max(0, initial=0)
    scales = np.maximum((high - low) / _UINT8_STEPS, np.finfo(np.float32).tiny)
    zero_points = np.rint(-low / scales)
    steps = (np.rint(blocks / scales) + zero_points).clip(0, _UINT8_STEPS)
    return steps.astype(np.uint8).transpose(1, 2, 0), scales, zero_points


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
