"""Work out small values, so that shapes which are computed in the graph become known."""

import warnings
from collections.abc import Callable, Sequence

import numpy as np
from msgspec.structs import replace

from onnxray.analysis.operators.known import Call, Known
from onnxray.analysis.operators.shapes.microsoft import MICROSOFT
from onnxray.analysis.operators.shapes.standard import plain_node
from onnxray.analysis.operators.shapes.stricter import slice_ranges
from onnxray.analysis.reading.dtypes import Array
from onnxray.report.base import DEFAULT_DOMAIN
from onnxray.report.compatibility import QUANTIZERS
from onnxray.report.dtypes import DTYPES, NUMPY_TYPES

# Each output element is a copy of one element of the first input (of any input, for Concat).
_MOVING = frozenset(
    "Concat Expand Flatten Gather GatherElements GatherND Identity Reshape Slice Split Squeeze Tile "
    "Transpose Unsqueeze".split()
)
_ELEMENTWISE = frozenset(
    "Abs Add And Cast Ceil Clip Div Equal Exp Floor Greater GreaterOrEqual Less LessOrEqual Log Max Min Mod Mul "
    "Neg Not Or Pow Reciprocal Relu Round Sign Sqrt Sub Sum Where Xor".split()
)
# No output is larger than the inputs make it, though its shape is not known beforehand.
SHAPED_BY_VALUES = frozenset({"Compress", "NonZero", "Unique"})
# Only operators whose work is bounded by the sizes of their inputs and outputs are evaluated.
EVALUATED = (
    _MOVING
    | _ELEMENTWISE
    | SHAPED_BY_VALUES
    | frozenset(
        "ArgMax ArgMin CastLike ConstantOfShape CumSum DequantizeLinear OneHot QuantizeLinear Range ReduceMax "
        "ReduceMin ReduceProd ReduceSum ScatterElements ScatterND TopK Trilu".split()
    )
)
_COMPUTED_TYPES = NUMPY_TYPES | {"bfloat16"}


def with_values(call: Call, outputs: list[Known], most_elements: int) -> list[Known]:
    """The outputs with as many of their elements as the inputs give."""
    is_standard = call.domain == DEFAULT_DOMAIN or (call.domain == MICROSOFT and call.op_type in QUANTIZERS)
    if not is_standard or call.op_type not in EVALUATED or outputs[0].data is not None:
        return outputs
    if not any(known and known.data is not None for known in call.inputs):
        return outputs
    if call.op_type not in SHAPED_BY_VALUES:
        for known in outputs:
            if known.dtype not in DTYPES or (count := known.elements) is None or count > most_elements:
                return outputs
    inputs = [known and _with_placeholders(known, most_elements) for known in call.inputs]
    if call.op_type == "CastLike" and len(inputs) == 2 and call.dtype(1) in DTYPES:
        inputs[1] = Known(data=np.zeros(1, DTYPES[call.dtype(1) or ""].numpy))
    if any(known and known.data is None for known in inputs):
        return outputs
    placeholders: Sequence[Array | None] = [None] * len(outputs)
    if any(known and known.placeholders is not None for known in inputs):
        placeholders = _output_placeholders(call, inputs, outputs) or []
        if len(placeholders) != len(outputs) or all(mask is not None and mask.all() for mask in placeholders):
            return outputs
    arrays = _run(call, [known.data if known else None for known in inputs], outputs)
    if arrays is None or len(arrays) != len(outputs):
        return outputs
    return [_filled(*each) for each in zip(outputs, arrays, placeholders, strict=True)]


def _with_placeholders(known: Known, most_elements: int) -> Known:
    if known.data is not None or known.dtype not in DTYPES or (count := known.elements) is None:
        return known
    if count > most_elements:
        return known
    shape = tuple(size or 0 for size in known.shape or ())
    if max(shape, default=0) > most_elements or len(shape) > 32:
        return known
    placeholders = np.ones(shape, bool) if count else None
    return replace(known, data=np.ones(shape, DTYPES[known.dtype].numpy), placeholders=placeholders)


def _output_placeholders(call: Call, inputs: list[Known | None], outputs: list[Known]) -> list[Array] | None:
    def placeholders(known: Known) -> Array:
        assert known.data is not None
        return np.zeros(known.data.shape, bool) if known.placeholders is None else known.placeholders

    if call.op_type in _ELEMENTWISE:
        try:
            spread = np.broadcast_arrays(*(placeholders(each) for each in inputs if each))
        except ValueError:
            return None
        return [np.asarray(np.logical_or.reduce(spread))]
    moved = len(inputs) if call.op_type == "Concat" else 1
    if call.op_type not in _MOVING or any(
        known and known.placeholders is not None for known in inputs[moved:]
    ):
        return None
    masks = [
        (placeholders(known) if index < moved else known.data) if known else None
        for index, known in enumerate(inputs)
    ]
    if all(mask is not None and mask.all() for mask in masks[:moved]):
        return None
    return _run(call, masks, outputs)


def _filled(known: Known, data: Array, placeholders: Array | None) -> Known:
    shape = known.shape
    if shape is not None and None not in shape and shape != data.shape:
        return known
    # Narrow floats saturate when they are cast, which numpy does not do.
    if known.dtype not in _COMPUTED_TYPES or data.dtype.kind in "OUSc":
        return known
    data = data.astype(DTYPES[known.dtype].numpy, copy=False)
    if placeholders is None or not placeholders.any():
        return Known(known.dtype, data.shape, data)
    if placeholders.shape != data.shape or placeholders.all():
        return known
    return Known(known.dtype, data.shape, np.where(placeholders, np.ones_like(data), data), placeholders)


def _run(call: Call, arrays: list[Array | None], outputs: list[Known]) -> list[Array] | None:
    """None if the operator refuses these values; the shapes then simply stay unknown."""
    try:
        if quick := _QUICK.get(call.op_type):
            return [np.asarray(quick(call, outputs[0], *arrays))]
        if call.op_type == "Split" and arrays[0] is not None:
            return _split(arrays[0], call.attribute("axis", 0), outputs)
        return _run_reference(call, arrays)
    except MemoryError:
        raise
    except Exception:
        return None


def _run_reference(call: Call, arrays: list[Array | None]) -> list[Array] | None:
    from onnx.reference import ReferenceEvaluator  # Slow to import, and most models never need it.

    if call.schema is None:
        return None
    node = plain_node(replace(call, outputs=[True] * len(call.outputs)), call.schema)
    feeds = {f"i{index}": array for index, array in enumerate(arrays) if array is not None}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        results = ReferenceEvaluator(node, opsets={"": call.schema.since_version}).run(None, feeds)
    return [np.asarray(result) for result in results]


def _split(data: Array, axis: int, outputs: list[Known]) -> list[Array]:
    """By the inferred sizes: the reference would trust any `num_outputs`."""
    sizes = [(known.shape or ())[axis] or 0 for known in outputs]
    return list(np.split(data, np.cumsum(sizes[:-1], dtype=int), axis))


def _divide(left: Array, right: Array) -> Array:
    if left.dtype.kind not in "iu":
        return left / right
    if not right.all():
        raise ZeroDivisionError
    return np.asarray((left - np.fmod(left, right)) // right)


def _reshaped(call: Call, output: Known, data: Array, *others: Array | None) -> Array:
    return data.reshape([size or 0 for size in output.shape or ()])


def _sliced(call: Call, output: Known, data: Array, *bounds: Array | None) -> Array:
    for axis, kept in (slice_ranges(call, data.shape) or {}).items():
        data = data.take(np.array(kept, np.intp), axis)
    return data


def _quantized(call: Call, output: Known, data: Array, scale: Array, zero: Array | None = None) -> Array:
    """A quantizer also quantizes the floats that sizes are computed from. It gives those one scale."""
    limits = np.iinfo(DTYPES[output.dtype or ""].numpy)
    steps = np.rint(data / scale.reshape(())) + (0 if zero is None else zero.item())
    return np.asarray(np.clip(steps, limits.min, limits.max))


def _dequantized(call: Call, output: Known, data: Array, scale: Array, zero: Array | None = None) -> Array:
    steps = data.astype(np.int64, casting="safe") - (0 if zero is None else zero.item())
    return np.asarray(steps.astype(np.float32) * scale.reshape(()))


def _fill_value(call: Call) -> object:
    value = call.attribute("value", {"value": [0.0]})["value"][0]
    return float(value) if isinstance(value, str) else value


# What shape arithmetic mostly consists of; the reference evaluator takes twenty times as long to set up.
_QUICK: dict[str, Callable[..., object]] = {
    **dict.fromkeys(("Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity"), _reshaped),
    "Slice": _sliced,
    "QuantizeLinear": _quantized,
    "DequantizeLinear": _dequantized,
    "Add": lambda call, output, left, right: left + right,
    "Sub": lambda call, output, left, right: left - right,
    "Mul": lambda call, output, left, right: left * right,
    "Div": lambda call, output, left, right: _divide(left, right),
    "Equal": lambda call, output, left, right: left == right,
    "Where": lambda call, output, condition, left, right: np.where(condition, left, right),
    "Gather": lambda call, output, data, indices: data.take(indices, call.attribute("axis", 0)),
    "Concat": lambda call, output, *parts: np.concatenate(parts, call.attribute("axis")),
    "Cast": lambda call, output, data: data,  # Every result is converted to its output's type.
    "ConstantOfShape": lambda call, output, shape: np.full(output.shape, _fill_value(call)),
    "Range": lambda call, output, start, limit, step: (
        start.ravel() + np.arange(output.shape[0]) * step.ravel()
    ),
    "Expand": lambda call, output, data, shape: np.broadcast_to(data, output.shape).copy(),
}
