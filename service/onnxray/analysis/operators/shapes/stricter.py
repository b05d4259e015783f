"""Rules for operators where ONNX's inference and the runtimes disagree. The runtimes' answer stands."""

import math

import numpy as np

from onnxray.analysis.operators.known import (
    Call,
    Dims,
    InvalidNodeError,
    Known,
    add,
    broadcast,
    divide,
    multiply,
    rule,
    tensor,
)
from onnxray.report.base import DEFAULT_DOMAIN

_OPEN_ENDS = (2**31 - 1, 2**63 - 1)


@rule(DEFAULT_DOMAIN, "Conv", "ConvInteger", "QLinearConv")
def convolution(call: Call) -> list[Known] | None:
    """ONNX notices neither an image smaller than the kernel nor the wrong number of channels."""
    shape, kernel = call.shape(0), call.shape(3 if call.op_type == "QLinearConv" else 1)
    if shape is None or kernel is None or len(shape) != len(kernel) or None in kernel:
        return None
    channels = multiply(kernel[1], call.attribute("group", 1))
    if shape[1] not in (None, channels):
        raise InvalidNodeError(f"its input has {shape[1]} channels and its kernel takes {channels}")
    if call.attribute("auto_pad", "NOTSET") not in ("NOTSET", "VALID", ""):
        return None
    rank, sizes = len(shape) - 2, [shape[0], kernel[0]]
    pads = call.attribute("pads", [0] * 2 * rank)
    strides, dilations = call.attribute("strides", [1] * rank), call.attribute("dilations", [1] * rank)
    for axis, size in enumerate(shape[2:]):
        padding = pads[axis] + pads[rank + axis]
        extent = ((kernel[2 + axis] or 0) - 1) * dilations[axis] + 1
        if size is not None and size + padding < extent:
            raise InvalidNodeError("its input is smaller than its kernel")
        sizes.append(None if size is None else (size + padding - extent) // strides[axis] + 1)
    is_plain = call.op_type == "Conv" and len({each.dtype for each in call.inputs if each}) == 1
    return [tensor(call.dtype(0), sizes)] if is_plain else None


@rule(DEFAULT_DOMAIN, "ConvTranspose")
def same_padded_transposed_convolution(call: Call) -> list[Known] | None:
    """ONNX adds `output_padding` on top of the size that SAME padding fixes."""
    shape, kernel = call.shape(0), call.shape(1)
    is_same = call.attribute("auto_pad", "").startswith("SAME") and not call.attribute("output_shape")
    if not (shape and kernel and is_same and any(call.attribute("output_padding", []))):
        return None
    strides = call.attribute("strides", [1] * (len(shape) - 2))
    image = [multiply(*pair) for pair in zip(shape[2:], strides, strict=True)]
    return [tensor(call.dtype(0), [shape[0], multiply(kernel[1], call.attribute("group", 1)), *image])]


def einsum_operands(call: Call) -> tuple[list[dict[str, int | None]], list[str]] | None:
    """Each operand's sizes by label, and the output's labels. The axes of an ellipsis are ".1", ".2" from the last."""
    left, arrow, right = call.attribute("equation").replace(" ", "").partition("->")
    operands = []
    for index, term in zip(range(len(call.inputs)), left.split(","), strict=True):
        if (shape := call.shape(index)) is None:
            return None
        operands.append(dict(zip(_labels(term, len(shape) - len(term) + 3), shape, strict=True)))
    if not arrow:
        right = "..." + "".join(sorted(label for label in left if label.isalpha() and left.count(label) == 1))
    return operands, _labels(right, max(sum(label[0] == "." for label in operand) for operand in operands))


def _labels(term: str, spanned: int) -> list[str]:
    before, ellipsis, after = term.partition("...")
    return [*before, *(f".{axis}" for axis in range(spanned if ellipsis else 0, 0, -1)), *after]


@rule(DEFAULT_DOMAIN, "Einsum")
def einsum(call: Call) -> list[Known] | None:
    """ONNX does not broadcast a named axis of size 1."""
    if (parsed := einsum_operands(call)) is None:
        return None
    operands, labels = parsed
    sizes = [broadcast(*((operand[label],) for operand in operands if label in operand)) for label in labels]
    return [tensor(call.dtype(0), [size[0] for size in sizes if size])]


def slice_ranges(call: Call, shape: Dims) -> dict[int, range | None] | None:
    """The positions that a Slice keeps along each axis that it cuts; None where that is unknown."""
    names = ("starts", "ends", "axes", "steps")
    starts, ends, axes, steps = (call.setting(index, name) for index, name in enumerate(names, 1))
    if starts is None or ends is None or (call.input(3) and (axes is None or None in axes)):
        return None
    steps = steps or [None if call.input(4) else 1] * len(starts)
    ranges: dict[int, range | None] = {}
    for axis, start, end, step in zip(axes or range(len(starts)), starts, ends, steps, strict=True):
        size = shape[axis or 0]
        ranges[(axis or 0) % len(shape)] = None
        if size is not None and start is not None and end is not None and step is not None:
            start, stop = (bound + size if bound < 0 else bound for bound in (start, end))
            if step < 0:  # The largest integer leaves the end open in either direction.
                start, stop = min(max(start, 0), size - 1), -1 if end in _OPEN_ENDS else max(stop, -1)
            else:
                start, stop = max(start, 0), min(stop, size)
            ranges[(axis or 0) % len(shape)] = range(start, stop, step)
    return ranges


@rule(DEFAULT_DOMAIN, "Slice")
def slice_shape(call: Call) -> list[Known] | None:
    shape = call.shape(0)
    if shape is None or (ranges := slice_ranges(call, shape)) is None:
        return None
    lengths = {axis: None if kept is None else len(kept) for axis, kept in ranges.items()}
    return [tensor(call.dtype(0), [lengths.get(axis, size) for axis, size in enumerate(shape)])]


@rule(DEFAULT_DOMAIN, "Resize", "Upsample")
def resize(call: Call) -> list[Known] | None:
    """Runtimes multiply in float32, where 10 * 0.7 is 7. ONNX gets 6."""
    shape, sizes, given = call.shape(0), call.integers(3), call.input(1 if len(call.inputs) == 2 else 2)
    scales = given.whole_data if given else np.array(call.attribute("scales", []), np.float32)
    if shape and not sizes and scales is not None and scales.size:
        scaled = list(shape)
        for axis, scale in zip(call.attribute("axes", range(len(shape))), scales.flat, strict=True):
            scaled[axis] = None if shape[axis] is None else int(np.float32(shape[axis]) * scale)
        return [tensor(call.dtype(0), scaled)]
    keeps_ratio = call.attribute("keep_aspect_ratio_policy", "stretch") != "stretch"
    if not call.input(3) or (sizes is not None and None not in sizes):
        return None
    if sizes is None or keeps_ratio or call.attribute("axes"):
        return [tensor(call.dtype(0), None if shape is None else [None] * len(shape))]
    return [tensor(call.dtype(0), sizes)]


@rule(DEFAULT_DOMAIN, "Range")
def range_length(call: Call) -> list[Known]:
    """Runtimes also take one-element vectors, which ONNX's inference refuses."""
    bounds = [known.whole_data.item() for known in call.inputs if known and known.whole_data is not None]
    if len(bounds) < 3:
        return [tensor(call.dtype(0), [None])]
    start, limit, step = bounds
    count = -((start - limit) // step) if isinstance(step, int) else math.ceil((limit - start) / step)
    return [tensor(call.dtype(0), [max(0, count)])]


@rule(DEFAULT_DOMAIN, "STFT")
def fourier_frames(call: Call) -> list[Known]:
    """ONNX Runtime also takes a signal of rank 2, which ONNX's inference refuses."""
    batch, samples = (call.shape(0) or (None, None))[:2]
    step = call.integer(1)
    length = call.dims(2, 1)[0] if call.input(2) else call.integer(3)
    frames = None if samples is None or length is None else add(divide(samples - length, step), 1)
    bins = add(divide(length, 2), 1) if call.attribute("onesided", 1) else length
    return [tensor(call.dtype(0), [batch, frames, bins, 2])]
