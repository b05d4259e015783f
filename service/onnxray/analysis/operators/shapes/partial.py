"""Rules that keep what is known of a shape or a sequence's items, where ONNX's inference says too little."""

import numpy as np

from onnxray.analysis.operators.known import (
    CARRIED_ELEMENTS,
    Call,
    Dims,
    InvalidNodeError,
    Known,
    add,
    broadcast,
    divide,
    merge,
    multiply,
    rule,
    sequence,
    tensor,
)
from onnxray.analysis.reading.attributes import element_count
from onnxray.report.base import DEFAULT_DOMAIN
from onnxray.report.dtypes import DTYPES, dtype_name
from onnxray.report.vocabularies import ML_DOMAIN as ML

# For each attribute of Constant that is no tensor, its element type and the field that holds it.
PLAIN_CONSTANTS = {
    "value_int": ("int64", "i"),
    "value_ints": ("int64", "ints"),
    "value_float": ("float32", "f"),
    "value_floats": ("float32", "floats"),
    "value_string": ("string", "s"),
    "value_strings": ("string", "strings"),
}


def _from_sizes(sizes: Dims, shape: Dims) -> Known:
    data = np.array([1 if size is None else size for size in sizes], np.int64).reshape(shape)  # type: ignore[arg-type]
    placeholders = np.array([size is None for size in sizes]).reshape(data.shape) if None in sizes else None
    return Known("int64", shape, data, placeholders)


def _is_whole(call: Call, *indices: int) -> bool:
    return all(known.whole_data is not None for known in map(call.input, indices) if known)


@rule(DEFAULT_DOMAIN, "Constant")
def constant(call: Call) -> list[Known] | None:
    """A `value` tensor is a stored tensor, which the tracer handles."""
    for attribute in call.attributes:
        if attribute.name in PLAIN_CONSTANTS:
            dtype, field = PLAIN_CONSTANTS[attribute.name]
            elements = getattr(attribute.proto, field)
            data = np.array([*elements] if field == "strings" else elements, DTYPES[dtype].numpy)
            return [Known(dtype, data.shape, data)]
        given = attribute.value
        if attribute.name in ("value", "sparse_value") and isinstance(given, dict) and "dtype" in given:
            # A function's Constant whose tensor comes from the caller.
            known = tensor(given["dtype"], given["shape"])
            if given["value"] is not None and known.dtype in ("int64", "int32", "float32", "bool"):
                known.data = np.array(given["value"], DTYPES[known.dtype].numpy).reshape(given["shape"])
            return [known]
    return None


@rule(DEFAULT_DOMAIN, "Identity")
def identity(call: Call) -> list[Known] | None:
    known = call.input(0)
    return [known] if known else None


@rule(DEFAULT_DOMAIN, "Shape")
def shape_of(call: Call) -> list[Known]:
    shape = call.shape(0)
    if shape is None:
        return [tensor("int64", [None])]
    sizes = shape[call.attribute("start", 0) : call.attribute("end")]
    return [_from_sizes(sizes, (len(sizes),))]


@rule(DEFAULT_DOMAIN, "Size")
def size_of(call: Call) -> list[Known]:
    return [_from_sizes((element_count(call.shape(0)),), ())]


@rule(DEFAULT_DOMAIN, "Reshape")
def reshape(call: Call) -> list[Known]:
    target = call.setting(1, "shape")
    if target is None:
        return [Known(call.dtype(0))]
    source = call.shape(0)
    if target.count(-1) > 1 or any(size is not None and size < -1 for size in target):
        raise InvalidNodeError(f"{target} is not a valid shape")
    sizes = [None if size == -1 else size for size in target]
    if not call.attribute("allowzero"):
        sizes = [(source[axis] if source else None) if size == 0 else size for axis, size in enumerate(sizes)]
    count = element_count(source)
    if sizes.count(None) == 1:
        sizes[sizes.index(None)] = divide(count, multiply(*(size for size in sizes if size is not None)))
    if count is not None and multiply(*sizes) not in (None, count):
        raise InvalidNodeError(f"a tensor of shape {list(source or ())} cannot be reshaped to {target}")
    return [tensor(call.dtype(0), sizes)]


@rule(DEFAULT_DOMAIN, "Expand")
def expand(call: Call) -> list[Known]:
    target = call.integers(1)
    return [tensor(call.dtype(0), broadcast(call.shape(0), None if target is None else tuple(target)))]


@rule(DEFAULT_DOMAIN, "ConstantOfShape")
def constant_of_shape(call: Call) -> list[Known]:
    return [tensor(call.attribute("value", {"dtype": "float32"})["dtype"], call.integers(0))]


@rule(DEFAULT_DOMAIN, "Tile")
def tile(call: Call) -> list[Known] | None:
    shape, repeats = call.shape(0), call.integers(1)
    if shape is None or repeats is None or _is_whole(call, 1):
        return None
    return [tensor(call.dtype(0), [multiply(*pair) for pair in zip(shape, repeats, strict=True)])]


@rule(DEFAULT_DOMAIN, "Pad")
def pad(call: Call) -> list[Known] | None:
    shape, pads = call.shape(0), call.integers(1)
    axes = call.integers(3) if call.input(3) else list(range(len(shape or ())))
    if shape is None or pads is None or axes is None or None in axes or len(pads) != 2 * len(axes):
        return None
    sizes = list(shape)
    for position, axis in enumerate(axes):
        sizes[axis or 0] = add(sizes[axis or 0], *pads[position :: len(axes)])
    return [tensor(call.dtype(0), sizes)]


@rule(DEFAULT_DOMAIN, "TopK")
def top_unknown_k(call: Call) -> list[Known] | None:
    shape = call.shape(0)
    if shape is None or _is_whole(call, 1):
        return None
    sizes = list(shape)
    sizes[call.attribute("axis", -1)] = None
    return [tensor(call.dtype(0), sizes), tensor("int64", sizes)]


@rule(DEFAULT_DOMAIN, "Split")
def split_into_unknown_parts(call: Call) -> list[Known] | None:
    shape = call.shape(0)
    if shape is None or _is_whole(call, 1):
        return None
    axis = call.attribute("axis", 0) % len(shape)
    parts = call.integers(1) or [None] * len(call.outputs)
    return [tensor(call.dtype(0), (*shape[:axis], part, *shape[axis + 1 :])) for part in parts]


@rule(DEFAULT_DOMAIN, "Squeeze", "Unsqueeze")
def unknown_axes(call: Call) -> list[Known] | None:
    shape, axes = call.shape(0), call.integers(1)
    if shape and axes == [] and call.op_type == "Squeeze" and None not in shape:
        return [tensor(call.dtype(0), [size for size in shape if size != 1])]  # To runtimes, as if not given.
    if shape is None or not axes or None not in axes:
        return None
    rank = len(shape) + len(axes) * (1 if call.op_type == "Unsqueeze" else -1)
    return [tensor(call.dtype(0), [None] * min(rank, CARRIED_ELEMENTS))]


@rule(DEFAULT_DOMAIN, "Dropout")
def dropout(call: Call) -> list[Known]:
    """Before opset 10 the mask has the input's type, and ONNX infers nothing of it."""
    is_old = call.schema is not None and call.schema.since_version < 10
    return [tensor(call.dtype(0), call.shape(0)), tensor(call.dtype(0) if is_old else "bool", call.shape(0))]


def _rows(call: Call) -> int | None:
    shape = call.shape(0)
    return None if not shape else shape[0] if len(shape) > 1 else 1


@rule(ML, "Imputer", "Normalizer", "Scaler")
def same_shape(call: Call) -> list[Known]:
    return [tensor(call.dtype(0) if call.op_type == "Imputer" else "float32", call.shape(0))]


@rule(ML, "LinearRegressor", "SVMRegressor", "TreeEnsembleRegressor")
def regressor(call: Call) -> list[Known]:
    unstated = None if call.op_type == "TreeEnsembleRegressor" else 1
    return [
        tensor("float32", [_rows(call), call.attribute("targets", call.attribute("n_targets", unstated))])
    ]


@rule(ML, "TreeEnsembleClassifier", "SVMClassifier")
def classifier(call: Call) -> list[Known]:
    labels = next(
        (each for each in call.attributes if each.name.startswith("classlabels") and each.value), None
    )
    if labels is None:
        raise InvalidNodeError("it has no class labels")
    classes = len(labels.proto.strings) or len(labels.proto.ints)
    # Without probabilities, a kernel machine scores each pair of classes.
    if (
        call.op_type == "SVMClassifier"
        and call.attribute("vectors_per_class")
        and not call.attribute("prob_a")
    ):
        classes = max(2, classes * (classes - 1) // 2)
    label = tensor("string" if labels.proto.strings else "int64", [_rows(call)])
    return [label, tensor("float32", [_rows(call), classes if classes > 1 else None])]


@rule(ML, "ArrayFeatureExtractor")
def features(call: Call) -> list[Known]:
    shape = call.shape(0)
    return [tensor(call.dtype(0), (*(shape[:-1] or (1,)), element_count(call.shape(1))) if shape else None)]


# Rules that follow the items of a sequence, which ONNX's types cannot tell apart.


_MOST_ITEMS = 4096
_MOST_EDITED_ITEMS = 128  # Each edit copies them all.


def _items(call: Call) -> list[Known] | None:
    known = call.input(0)
    return None if known is None or known.items is None else list(known.items)


def _position(call: Call, index: int, default: int) -> int | None:
    return call.integer(index) if call.input(index) else default


@rule(DEFAULT_DOMAIN, "SequenceEmpty")
def empty(call: Call) -> list[Known]:
    return [sequence([], dtype_name(call.attribute("dtype", 1)))]


@rule(DEFAULT_DOMAIN, "SequenceConstruct")
def construct(call: Call) -> list[Known]:
    return [sequence([known for known in call.inputs if known], call.dtype(0))]


@rule(DEFAULT_DOMAIN, "SequenceInsert")
def insert(call: Call) -> list[Known] | None:
    items, item = _items(call), call.input(1)
    if items is None or item is None or len(items) >= _MOST_EDITED_ITEMS:
        return None
    position = _position(call, 2, len(items))
    if position is None:
        return [sequence([merge([*items, item])] * (len(items) + 1), item.dtype)]
    items.insert(position, item)
    return [sequence(items, item.dtype)]


@rule(DEFAULT_DOMAIN, "SequenceErase")
def erase(call: Call) -> list[Known] | None:
    items, position = _items(call), _position(call, 1, -1)
    if items is None or position is None or len(items) > _MOST_EDITED_ITEMS:
        return None
    erased = items.pop(position)
    return [sequence(items, erased.dtype)]


@rule(DEFAULT_DOMAIN, "SequenceAt")
def at(call: Call) -> list[Known] | None:
    items, position = _items(call), _position(call, 1, 0)
    return None if items is None or position is None else [items[position]]


@rule(DEFAULT_DOMAIN, "SequenceLength")
def length(call: Call) -> list[Known] | None:
    items = _items(call)
    return None if items is None else [Known("int64", (), np.array(len(items), np.int64))]


@rule(DEFAULT_DOMAIN, "SplitToSequence")
def split(call: Call) -> list[Known] | None:
    shape, given = call.shape(0), call.input(1)
    if not shape or (given and given.whole_data is None):
        return None
    axis = call.attribute("axis", 0) % len(shape)
    total, parts = shape[axis], call.integers(1) or [1]
    if not (given and given.shape):
        step = parts[0]
        if total is None or not step or total > step * _MOST_ITEMS:
            return None
        parts = [min(step, total - start) for start in range(0, total, step)]
    keeps_axis = given is not None or call.attribute("keepdims", 1)
    shapes = [(*shape[:axis], *([part] if keeps_axis else []), *shape[axis + 1 :]) for part in parts]
    return [sequence([tensor(call.dtype(0), each) for each in shapes], call.dtype(0))]


@rule(DEFAULT_DOMAIN, "ConcatFromSequence")
def concatenate(call: Call) -> list[Known] | None:
    items = _items(call)
    if not items or (common := merge(items)).shape is None:
        return None
    sizes, axis = list(common.shape), call.attribute("axis")
    if call.attribute("new_axis"):
        sizes.insert(axis % (len(sizes) + 1), len(items))
    else:
        sizes[axis] = add(*((item.shape or ())[axis] for item in items))
    return [tensor(common.dtype, sizes)]
