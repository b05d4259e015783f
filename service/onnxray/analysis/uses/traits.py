"""What is so of a node's sizes and settings, where engines are known to take another path."""

import math
from collections.abc import Iterator, Sequence

from onnxray.analysis.uses.rounding import scale_traits
from onnxray.report.base import DEFAULT_DOMAIN
from onnxray.report.compatibility import BROADCASTING, COUNTING_AXES, Trait
from onnxray.report.graph import Node

Sizes = list[int]

_ELEMENTWISE = frozenset(
    {*BROADCASTING, "And", "Or", "Xor", "Where", "PRelu", "BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor"}
)
_WINDOWED = frozenset({"AveragePool", "Conv", "ConvTranspose", "LpPool", "MaxPool", "MaxUnpool"})
_RESIZING = frozenset({"Expand", "Pad", "Resize", "Slice", "Tile", "Upsample"})
_RESHAPING = frozenset({"Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze"})
# The input that holds indices or sizes, and the attribute that held them in older opsets.
_POSITIONS = {
    **dict.fromkeys(("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND"), (1, "")),
    "Pad": (1, "pads"),
    "Reshape": (1, "shape"),
    "Slice": (1, "starts"),
}


def traits_of(node: Node, defaults: dict[str, object]) -> list[Trait] | None:
    """Returns None if a size is unknown. `defaults` are those of the node's attributes."""
    if node.domain != DEFAULT_DOMAIN or not (node.outputs and node.outputs[0].name):
        return None
    shapes = [value.shape for value in (*node.inputs, *node.outputs[:1]) if value.name]
    known = [[size for size in shape if isinstance(size, int)] for shape in shapes if shape is not None]
    if len(shapes) < 2 or known != shapes:
        return None
    *inputs, result = known
    return [*_of_ports(node, inputs[0], result), *_of_operator(node, inputs, result, defaults)]


def _of_ports(node: Node, data: Sizes, result: Sizes) -> Iterator[Trait]:
    if not node.inputs[-1].name:
        yield "blank_last_input"
    if len(data) > 1 and data[0] > 1:
        yield "batch"
    if node.op_type in ("Gather", "GatherND"):
        if len(result) > 1 and result[0] > 1:
            yield "output_batch"
        if math.prod(result) > math.prod(data):
            yield "larger_output"
    if 0 in result:
        yield "empty_output"
    if len(result) < min(len(data), 2):
        yield "vector_output" if result else "scalar_output"
    if len(result) > max(len(data), 4):
        yield "output_of_rank_5" if len(result) == 5 else "output_above_rank_5"
    if result == data and (node.op_type in _RESIZING or node.op_type in _RESHAPING):
        yield "unchanged_shape"


def _of_operator(
    node: Node, inputs: list[Sizes], result: Sizes, defaults: dict[str, object]
) -> Iterator[Trait]:
    op_type, data = node.op_type, inputs[0]
    if op_type in _ELEMENTWISE:
        yield from _of_broadcast([result, *inputs[2:]] if op_type == "Gemm" else inputs, result)
        return
    yield from _of_axes(node, data, result, defaults)
    if op_type in _WINDOWED:
        yield from _of_window(node, inputs, result)
    elif op_type in ("Resize", "Upsample") and len(data) == len(result) and 0 not in (*data, *result):
        if any(new < old for old, new in zip(data, result, strict=True)):
            yield "shrinking"
        if any(max(pair) % min(pair) for pair in zip(data, result, strict=True)):
            yield "fractional_scale"
        yield from sorted(scale_traits(node, data, result))
    elif op_type == "Pad":
        yield from _of_pads(node, len(data))
    elif op_type == "Split" and any(value.shape != result for value in node.outputs):
        yield "uneven_parts"
    elif op_type == "Slice":
        steps = _integers(node, 4) or []
        if any(step < 0 for step in steps):
            yield "negative_step"
        if any(abs(step) > 1 for step in steps):
            yield "long_step"
    elif op_type == "Reshape" and 0 in (_integers(node, 1, "shape") or ()):
        yield "size_of_zero"
    if op_type in _POSITIONS and any(each < 0 for each in _integers(node, *_POSITIONS[op_type]) or ()):
        yield "negative_position"


def _of_pads(node: Node, rank: int) -> Iterator[Trait]:
    pads = _integers(node, 1, "pads") or []
    axes = _integers(node, 3) or range(rank)
    widths = {
        axis % max(rank, 1): (before, after)
        for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False)
    }
    before, after = widths.pop(rank - 1, (0, 0))
    if max(before, after) > 0:
        yield "padded_last_axis"
    if before == 0 < after and any(end > 0 for _, end in widths.values()):
        yield "trailing_padding"


def _of_broadcast(inputs: list[Sizes], result: Sizes) -> Iterator[Trait]:
    counts = [math.prod(shape) for shape in inputs]
    if counts[0] < math.prod(result):
        yield "first_input_repeated"
    if any(count < math.prod(result) for count in counts[1:]):
        yield "later_input_repeated"
    if 1 in counts:
        yield "single_element"
    if len(set(map(len, inputs))) > 1:
        yield "mixed_ranks"
    if len(result) > 1 and any(len(shape) == 1 and shape[0] > 1 for shape in inputs):
        yield "vector_among_matrices"
    if result and any(
        count > 1 and shape[-1] < result[-1] for shape, count in zip(inputs, counts, strict=True) if shape
    ):
        yield "last_axis_repeated"


def _of_axes(node: Node, data: Sizes, result: Sizes, defaults: dict[str, object]) -> Iterator[Trait]:
    named = _named_axes(node, defaults)
    if any(axis < 0 for axis in named or ()):
        yield "negative_axis"
    rank = len(result if node.op_type == "Unsqueeze" else data)
    if named is None or node.op_type in _RESIZING:
        axes = _changed_axes(node, data, result)
    else:
        axes = {axis + rank if axis < 0 else axis for axis in named or range(rank)}
    if 0 in axes:
        yield "first_axis"
    if 1 in axes:
        yield "second_axis"
    if rank - 1 in axes:
        yield "final_axis"
    if axes and len(axes) == rank:
        yield "every_axis"
    if any(1 < axis < rank - 1 for axis in axes):
        yield "middle_axis"
    if named is not None and rank == len(data) and any(data[axis : axis + 1] == [1] for axis in axes):
        yield "axis_of_length_1"


def _named_axes(node: Node, defaults: dict[str, object]) -> Sizes | None:
    """Returns an empty list for a reduction over all axes, and None if the node names none or they are unknown."""
    axis = node.attributes.get("axis", defaults.get("axis"))
    if isinstance(axis, int):
        return [axis]
    if node.op_type in ("CumSum", "Slice"):
        return _integers(node, 1 if node.op_type == "CumSum" else 3, "axes")
    if node.op_type in COUNTING_AXES:
        is_given = "axes" in node.attributes or any(value.name for value in node.inputs[1:])
        return _integers(node, 1, "axes") if is_given or node.op_type == "Squeeze" else []
    return None


def _changed_axes(node: Node, data: Sizes, result: Sizes) -> set[int]:
    if node.op_type == "Transpose":
        order = _integers(node, 1, "perm") or range(len(data))[::-1]
        return {axis for axis, source in enumerate(order) if axis != source}
    if node.op_type in _RESIZING and len(data) == len(result):
        return {axis for axis, size in enumerate(data) if size != result[axis]}
    return {0} if node.op_type in ("Expand", "Reshape") and data[:1] != result[:1] else set()


def _of_window(node: Node, inputs: list[Sizes], result: Sizes) -> Iterator[Trait]:
    data = inputs[0]
    if len(inputs) > 1 and data[1:] and 1 < data[1] == node.attributes.get("group"):
        yield "depthwise"
    if data[1:2] == [1]:
        yield "single_channel"
    pads: Sequence[int] = _integers(node, 3, "pads") or []
    kernel = _integers(node, 3, "kernel_shape") or inputs[min(len(inputs) - 1, 1)][2:]
    strides, dilations = (_integers(node, 3, name) or [1] * len(kernel) for name in ("strides", "dilations"))
    long, short = (result, data) if node.op_type == "ConvTranspose" else (data, result)
    # How far the last window reaches past the input on each axis, if there is no padding.
    reaches = [
        (count - 1) * stride + (size - 1) * dilation + 1 - length
        for length, count, size, stride, dilation in zip(
            long[2:], short[2:], kernel, strides, dilations, strict=False
        )
    ]
    if node.attributes.get("auto_pad") in ("SAME_UPPER", "SAME_LOWER"):
        totals = [max(reach, 0) for reach in reaches]
        pads = [*(total // 2 for total in totals), *(total - total // 2 for total in totals)]
    elif node.attributes.get("ceil_mode") == 1 and any(
        reach < sum(pads[axis :: len(reaches)]) for axis, reach in enumerate(reaches)
    ):
        yield "dropped_window"
    if any(size % 2 == 0 for size in kernel):
        yield "even_kernel"
    if any(pads):
        yield "padding"
    if pads[: len(pads) // 2] != pads[len(pads) // 2 :]:
        yield "uneven_padding"


def _integers(node: Node, position: int, attribute: str = "") -> Sizes | None:
    """Returns the elements of an attribute, or else of a small constant input."""
    elements = node.attributes.get(attribute)
    if elements is None and position < len(node.inputs) and node.inputs[position].constant != "never":
        elements = node.inputs[position].value
    return [each for each in elements if isinstance(each, int)] if isinstance(elements, list) else None
