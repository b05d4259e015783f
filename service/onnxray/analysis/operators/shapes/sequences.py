"""Rules that follow the items of a sequence, which ONNX's types cannot tell apart."""

import numpy as np

from onnxray.analysis.operators.known import Call, Known, add, merge, rule, sequence, tensor
from onnxray.report.base import DEFAULT_DOMAIN
from onnxray.report.dtypes import dtype_name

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
