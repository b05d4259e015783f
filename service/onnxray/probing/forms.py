"""Draws nodes of the common operators at random, so that no size or setting goes with another by chance.

The node tests try each setting once and at one size, which cannot tell which of the two an engine objects to.
"""

import math
from collections.abc import Callable, Sequence
from random import Random
from typing import Any, NamedTuple, TypeVar

import numpy as np
from onnx import helper

from onnxray.running.runtimes.base import Array

T = TypeVar("T")
Sizes = list[int]

_RANKS = (0, 1, 1, 1, 1, 2, 2, 2, 2, 2, 3, 3, 3, 3, 3, 3, 4, 4, 4, 4, 4, 4, 5, 5)

_CAST_TYPES = ("float32", "float32", "float16", "float64", "int64", "int32", "bool", "uint8", "int8")

_EQUATIONS = (
    *("ij,jk->ik", "bij,bjk->bik", "bhik,bhjk->bhij", "bij,jk->bik", "...ij,...jk->...ik", "bij,bij->bi"),
    *("ij,j->i", "i,j->ij", "i,i->", "i,i", "ij->ji", "bij->bji"),
    *("ij->i", "ij->", "ii->i", "...ii->...i", "->"),
)
# Real models have these, which would be rare among all the pairings of Resize's settings.
_EXPORTED_RESIZES = (
    *(("nearest", "asymmetric"), ("nearest", "asymmetric"), ("linear", "align_corners")),
    *(("linear", "half_pixel"), ("linear", "half_pixel"), ("linear", "pytorch_half_pixel")),
)


class Form(NamedTuple):
    inputs: Sequence[Array | None]
    attributes: dict[str, Any] = {}  # One that is None is left unset.
    output_count: int = 1
    highest_opset: int | None = None  # If later ones write it otherwise.


class Chance(Random):
    def one(self, *choices: T) -> T:
        return self.choice(choices)

    def often(self, value: T, share: float = 0.5) -> T | None:
        return value if self.random() < share else None

    def several(self, count: int, *choices: T) -> list[T]:
        return self.choices(choices, k=count)

    def shape(self, lowest_rank: int = 0, rank: int | None = None) -> Sizes:
        rank = self.choice([each for each in _RANKS if each >= lowest_rank]) if rank is None else rank
        sizes = self.several(rank, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6)
        if rank > 1 and self.often(True, 0.4):
            sizes[0] = 1
        if rank and self.often(True, 0.06):
            sizes[self.randrange(rank)] = 0
        return sizes

    def image(self, channels: int | None = None, spatial_axes: int | None = None) -> Sizes:
        sides = self.several(spatial_axes or self.one(1, 2, 2, 2, 2, 3), 5, 6, 7, 8)
        return [self.one(1, 1, 2), channels or self.one(1, 2, 3), *sides]

    def narrower(self, shape: Sizes) -> Sizes:
        """Returns a shape that broadcasts to this one."""
        kept = shape[self.one(0, self.randint(0, len(shape))) :]
        return self.one(kept, [self.one(size, 1) for size in kept])

    def axis(self, rank: int) -> int:
        return self.randrange(rank) - self.one(0, 0, rank)

    def axes(self, rank: int) -> Sizes:
        chosen = sorted(self.sample(range(rank), self.one(1, self.randint(1, rank))))
        shift = self.one(0, 0, rank)
        return [axis - shift for axis in chosen]

    def data(self, shape: Sequence[int], low: float = -3, high: float = 3) -> Array:
        random = np.random.default_rng(self.getrandbits(32))
        return np.asarray(random.uniform(low, high, shape), np.float32)

    def indices(self, shape: Sequence[int], length: int) -> Array:
        lowest = self.one(0, 0, -length)
        return _integers([self.randrange(lowest, max(length, 1)) for _ in range(math.prod(shape))]).reshape(
            shape
        )


def _integers(values: Any) -> Array:
    return np.asarray(values, np.int64)


def _optional(values: Sizes | None) -> Array | None:
    return None if values is None else _integers(values)


def _with_size(shape: Sizes, axis: int, size: int) -> Sizes:
    changed = list(shape)
    changed[axis] = size
    return changed


def _unary(chance: Chance, op_type: str) -> Form:
    ranges = dict.fromkeys(("Log", "Sqrt", "Reciprocal", "Acosh"), (1, 5.0))
    ranges |= dict.fromkeys(("Acos", "Asin", "Atanh", "Tan"), (0, 0.9))
    takes_alpha = op_type in ("Celu", "Elu", "HardSigmoid", "LeakyRelu", "Selu", "ThresholdedRelu", "Swish")
    alpha = chance.often(0.5) if takes_alpha else None
    return Form([chance.data(chance.shape(), *ranges.get(op_type, ()))], {"alpha": alpha})


def _elementwise(chance: Chance, op_type: str) -> Form:
    shape = chance.shape()
    count = (
        chance.one(1, 2, 2, 2, 3) if op_type in ("Max", "Min", "Sum", "Mean") else 2 + (op_type == "Where")
    )
    shapes = [shape] + [chance.narrower(shape) for _ in range(count - 1)]
    if op_type != "PRelu" and chance.often(True, 0.3):
        shapes = chance.one(shapes[::-1], [chance.narrower(shape), *shapes[1:]])
    inputs = [chance.data(each, *((1, 4) if op_type in ("Div", "Mod", "Pow") else ())) for each in shapes]
    if op_type in ("And", "Or", "Xor", "Where"):
        inputs = [
            np.asarray(each > 0) if op_type != "Where" or not at else each for at, each in enumerate(inputs)
        ]
    elif op_type.startswith(("Equal", "Greater", "Less")):
        inputs = [np.asarray(each.round()) for each in inputs]
    return Form(inputs, {"fmod": 1} if op_type == "Mod" else {})


def _clip(chance: Chance, _: str) -> Form:
    bounds = (chance.often(np.asarray(bound, np.float32), 0.7) for bound in (chance.one(-1, 0), 2))
    return Form([chance.data(chance.shape()), *bounds])


def _reduction(chance: Chance, op_type: str) -> Form:
    shape = chance.shape(1)
    axes = chance.one(None, [], *[chance.axes(len(shape))] * 6)
    attributes = {
        "keepdims": chance.one(None, 0, 1),
        "noop_with_empty_axes": chance.often(1, 0.1 if axes else 0.3),
    }
    return Form(
        [chance.data(shape, *((1, 2) if op_type in ("ReduceLogSum", "ReduceProd") else ())), _optional(axes)],
        attributes,
    )


def _along_an_axis(chance: Chance, op_type: str) -> Form:
    shape = chance.shape(1)
    axis = chance.axis(len(shape))
    data, attributes = chance.data(shape), {"axis": chance.often(axis, 0.8)}
    if op_type in ("ArgMax", "ArgMin"):
        attributes |= {"keepdims": chance.one(None, 0, 1), "select_last_index": chance.often(1, 0.3)}
        data = np.asarray(data.round()) if attributes["select_last_index"] else data
    elif op_type == "LpNormalization":
        attributes["p"] = chance.one(None, 1, 2)
    elif op_type == "CumSum":
        return Form(
            [data, _integers(axis)], {name: chance.often(1, 0.3) for name in ("exclusive", "reverse")}
        )
    elif op_type == "TopK":
        count = _integers([min(chance.randint(1, 3), shape[axis])])
        # Ties, which a cast to integers would make, leave the indices to chance on some engines.
        data = np.asarray(data.argsort(axis), np.float32)
        return Form([data, count], {"axis": axis, "largest": chance.one(None, 0, 1)}, 2)
    return Form([data], attributes)


def _window(chance: Chance, count: int, *, dilates: float) -> dict[str, Any]:
    auto_pad = chance.often(chance.one("SAME_UPPER", "SAME_LOWER", "VALID"), 0.3)
    even, uneven = chance.several(count, 1, 1, 0) * 2, chance.several(2 * count, 0, 1)
    return {
        "kernel_shape": chance.one([2] * count, [3] * count, chance.several(count, 2, 3)),
        "strides": chance.one(None, [1] * count, [2] * count, chance.several(count, 1, 2, 3)),
        # ONNX Runtime, the judge of answers, leaves dilations out of automatic padding.
        "dilations": chance.often([2] * count, dilates * (auto_pad in (None, "VALID")))
        or chance.often([1] * count, 0.2),
        "auto_pad": auto_pad,
        "pads": None if auto_pad else chance.one(None, None, [0] * 2 * count, even, even, uneven),
    }


def _pool(chance: Chance, op_type: str) -> Form:
    shape = chance.image()
    if op_type.startswith("Global"):
        return Form([chance.data(shape)])
    attributes = _window(chance, len(shape) - 2, dilates=0.2)
    attributes["ceil_mode"] = None if attributes["auto_pad"] else chance.one(None, None, 0, 1)
    has_indices = op_type == "MaxPool" and bool(chance.often(True, 0.2))
    if op_type == "AveragePool":
        attributes["count_include_pad"] = chance.one(None, 0, 1)
    elif op_type == "LpPool":
        attributes["p"] = chance.one(None, None, 1, 2, 3, 4)
    elif has_indices:
        attributes["storage_order"] = chance.often(1, 0.3)
    return Form([chance.data(shape)], attributes, 1 + has_indices)


def _max_unpool(chance: Chance, _: str) -> Form:
    shape = chance.image()
    result = [*shape[:2], *(2 * side for side in shape[2:])]
    steps = [1, 1, *[2] * len(shape[2:])]
    corners = np.arange(math.prod(result)).reshape(result)[tuple(slice(None, None, step) for step in steps)]
    sizes = chance.often([*result[:2], *(side + 1 for side in result[2:])], 0.3)
    window = [2] * len(shape[2:])
    return Form(
        [chance.data(shape), _integers(corners), _optional(sizes)],
        {"kernel_shape": window, "strides": window},
    )


def _convolution(chance: Chance, op_type: str) -> Form:
    group, each_in, each_out = chance.one(1, 1, 1, 2, 3), chance.one(1, 2, 3), chance.one(1, 2)
    shape = chance.image(group * each_in)
    attributes = _window(chance, len(shape) - 2, dilates=0.25)
    kernel = attributes["kernel_shape"]
    attributes |= {
        "group": group if group > 1 else chance.often(1),
        "kernel_shape": chance.often(kernel, 0.7),
    }
    channels = [group * each_out, each_in]
    if op_type == "ConvTranspose":
        channels, strides = [group * each_in, each_out], attributes["strides"] or [1] * len(kernel)
        attributes["output_padding"] = chance.often([min(stride - 1, 1) for stride in strides], 0.3)
        if not (attributes["auto_pad"] or attributes["pads"] or attributes["dilations"]):
            sides = [
                (side - 1) * stride + size
                for side, stride, size in zip(shape[2:], strides, kernel, strict=True)
            ]
            attributes["output_shape"] = chance.often(sides, 0.4)
    weights = [chance.data([*channels, *kernel]), chance.often(chance.data([group * each_out]))]
    return Form([chance.data(shape), *weights], attributes)


def _product(chance: Chance, op_type: str) -> Form:
    rows, inner, columns = chance.shape(rank=3)
    if op_type == "MatMul":
        batch = chance.shape(rank=chance.one(0, 1, 1, 2, 2, 3))
        left, right = [*batch, rows, inner], [*chance.one(batch, [], chance.narrower(batch)), inner, columns]
        if chance.often(True, 0.15):
            left = [*chance.narrower(batch), rows, inner]
        return Form(
            [
                chance.data(chance.often([inner], 0.12) or left),
                chance.data(chance.often([inner], 0.12) or right),
            ]
        )
    flips = {name: chance.often(1, share) for name, share in (("transA", 0.25), ("transB", 0.5))}
    left, right = (
        [rows, inner][:: -1 if flips["transA"] else 1],
        [inner, columns][:: -1 if flips["transB"] else 1],
    )
    bias = chance.often(chance.data(chance.one([columns], chance.narrower([rows, columns]))), 0.75)
    factors = {"alpha": chance.one(None, None, 1.0, 0.5), "beta": chance.one(None, None, 1.0, 1.0, 0.5, 0.0)}
    return Form([chance.data(left), chance.data(right), bias], flips | factors)


def _normalization(chance: Chance, op_type: str) -> Form:
    shape = chance.shape(3 if op_type in ("InstanceNormalization", "GroupNormalization") else 2)
    attributes: dict[str, Any] = {"epsilon": chance.often(0.01)}
    sizes, count = [shape[1]], 4 if op_type == "BatchNormalization" else 2
    if op_type in ("LayerNormalization", "RMSNormalization"):
        axis = chance.one(-1, chance.axis(len(shape)))
        attributes["axis"] = chance.often(-1) if axis == -1 else axis
        sizes, count = shape[axis:], 1 if op_type == "RMSNormalization" else chance.one(1, 2, 2)
    elif op_type == "GroupNormalization":
        attributes["num_groups"] = chance.one(1, max(shape[1], 1), 2 - shape[1] % 2)
    inputs = [chance.data(shape), *(chance.data(sizes, 1, 2) for _ in range(count))]
    return Form(inputs, attributes, chance.one(1, 1, 3) if op_type == "LayerNormalization" else 1)


def _reshape(chance: Chance, _: str) -> Form:
    shape = chance.shape()
    factors = [*shape, *chance.several(chance.one(0, 1, 2), 1)]
    if chance.often(True, 0.4):
        chance.shuffle(factors)
    cuts = sorted(chance.sample(range(1, len(factors)), chance.randrange(len(factors)))) if factors else []
    sizes = [math.prod(factors[start:end]) for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    if chance.often(True, 0.3):  # The other way, which splits axes.
        shape, sizes = sizes, shape or [1]
    if 0 in shape:
        return Form([chance.data(shape), _integers(sizes)], {"allowzero": 1})
    if chance.often(True, 0.4):
        sizes = _with_size(sizes, chance.axis(len(sizes)), -1)
    if chance.often(True, 0.2):
        sizes = [0 if shape[axis : axis + 1] == [size] else size for axis, size in enumerate(sizes)]
    return Form([chance.data(shape), _integers(sizes)], {"allowzero": chance.often(0, 0.3)})


def _unit_axes(chance: Chance, op_type: str) -> Form:
    shape = chance.shape(1)
    axes = chance.axes(len(shape))
    for axis in axes:
        shape[axis] = 1
    if op_type == "Squeeze":
        return Form([chance.data(shape), _optional(chance.often(axes, 0.85))])
    kept = [size for axis, size in enumerate(shape) if axis not in axes and axis - len(shape) not in axes]
    return Form([chance.data(kept), _integers(axes)])


def _transpose(chance: Chance, _: str) -> Form:
    shape = chance.shape(2, chance.often(6, 0.08))
    rest = chance.sample(range(1, len(shape)), len(shape) - 1)
    order = chance.one([0, *rest], chance.sample(range(len(shape)), len(shape)))
    return Form([chance.data(shape)], {"perm": chance.often(order, 0.85)})


def _repetition(chance: Chance, op_type: str) -> Form:
    shape = chance.shape()
    if op_type == "Tile":
        return Form([chance.data(shape), _integers(chance.several(len(shape), 1, 1, 2))])
    sizes = chance.one(shape, shape, chance.narrower(shape) or shape)
    return Form([chance.data(chance.narrower(shape) if sizes == shape else shape), _integers(sizes)])


def _concat(chance: Chance, _: str) -> Form:
    shape = chance.shape(1)
    axis = chance.axis(len(shape))
    sizes = [shape[axis], *chance.several(chance.one(0, 1, 1, 1, 1, 1, 2, 2), shape[axis], 1, 3)]
    return Form([chance.data(_with_size(shape, axis, size)) for size in sizes], {"axis": axis})


def _split(chance: Chance, _: str) -> Form:
    shape, count = chance.shape(1), chance.one(1, 2, 2, 2, 2, 3, 3)
    axis = chance.axis(len(shape))
    how = chance.one("sizes", "sizes", "count", "outputs")
    sizes = [2] * count if how == "outputs" else chance.one([2] * count, [3] * (count - 1) + [2])
    if how == "sizes" and chance.often(True, 0.05):
        sizes[0] = 0
    attributes = {"axis": axis or chance.often(0), "num_outputs": count if how == "count" else None}
    data = chance.data(_with_size(shape, axis, sum(sizes)))
    return Form(
        [data, _integers(sizes) if how == "sizes" else None],
        attributes,
        count,
        17 if how == "outputs" else None,
    )


def _slice(chance: Chance, _: str) -> Form:
    shape = chance.shape(1)
    axes = chance.axes(len(shape))
    steps = chance.several(len(axes), *chance.one((1,), (1,), (1,), (1, 2), (-1, 1), (-2, -1)))
    starts, ends = [], []
    for axis, step in zip(axes, steps, strict=True):
        low = chance.randrange(max(shape[axis], 1))
        high = chance.randint(low + 1, max(shape[axis], 1))
        starts.append((low if step > 0 else high - 1) - chance.one(0, 0, 0, shape[axis]))
        ends.append(
            chance.one(high, high, high - shape[axis] or 2**63 - 1, 1000)
            if step > 0
            else low - shape[axis] - 1
        )
    given = steps if steps != [1] * len(axes) else chance.often(steps)
    has_axes = given or axes != list(range(len(axes))) or chance.often(True)
    return Form([chance.data(shape), *map(_optional, (starts, ends, axes if has_axes else None, given))])


def _indexed(chance: Chance, op_type: str) -> Form:
    shape = chance.shape(1)
    axis = chance.axis(len(shape))
    data, attributes = chance.data(shape), {"axis": axis or chance.often(0)}
    if op_type == "Gather":
        # Exporters give indices leading axes of length 1, to broadcast them.
        sizes = [
            *chance.several(chance.one(0, 0, 0, 1, 2, 3), 1),
            *chance.shape(rank=chance.one(0, 0, 1, 1, 2)),
        ]
        return Form([data, chance.indices(sizes, shape[axis])], attributes)
    if op_type == "GatherElements":
        return Form(
            [data, chance.indices(_with_size(shape, axis, chance.one(1, 2, 3)), shape[axis])], attributes
        )
    reduction = {"reduction": chance.often(chance.one("add", "mul", "max", "min"), 0.4)}
    if op_type == "ScatterElements":  # One index along the axis, so that no two collide.
        places = chance.indices(_with_size(shape, axis, 1), shape[axis])
        return Form([data, places, chance.data(places.shape)], attributes | reduction)
    depth = chance.randint(1, len(shape))
    places = chance.indices(
        [chance.one(1, 2, 3, 5, 8) if op_type == "GatherND" else 1, depth], min(shape[:depth])
    )
    if op_type == "GatherND" and len(shape) > 1 and chance.often(True, 0.25):
        return Form([data, chance.indices([shape[0], 1], shape[1])], {"batch_dims": 1})
    if op_type == "GatherND":
        return Form([data, places])
    return Form([data, places, chance.data([1, *shape[depth:]])], reduction)


def _pad(chance: Chance, _: str) -> Form:
    shape = [size and size + 2 for size in chance.shape(1, chance.often(4, 0.3))]
    axes = chance.one(chance.axes(len(shape)), list(range(len(shape)))[chance.one(-2, -2, -1) :])
    is_named = chance.often(True, 0.2)
    listed = axes if is_named else range(len(shape))
    widths = chance.one((0, 1, 2), (1,), (1, 2), (0, 1, 2), (-1, 1))
    pads = [chance.choice(widths) * (axis in axes or axis - len(shape) in axes) for axis in [*listed] * 2]
    mode = chance.one(None, "constant", "constant", "reflect", "edge", "wrap")
    if chance.often(True, 0.15):  # As TensorFlow pads for a stride.
        pads = [0] * len(listed) + [chance.one(1, 2) * (at >= len(listed) - 2) for at in range(len(listed))]
    value = chance.often(np.asarray(chance.one(0, 2), np.float32)) if mode in (None, "constant") else None
    return Form(
        [chance.data(shape), _integers(pads), value, _integers(axes) if is_named else None], {"mode": mode}
    )


def _resize(chance: Chance, _: str) -> Form:
    shape = [chance.one(1, 1, 2), chance.one(1, 2), *chance.several(chance.one(1, 2, 2, 2, 2, 2, 2, 3), 4, 6)]
    factors = chance.one((2,), (2,), (2, 3), (1, 2), (0.5,), (0.5, 0.75), (1.5, 2.5), (0.6, 1.3), (1.3, 2.3))
    scales = [1, 1, *chance.several(len(shape) - 2, *factors)]
    sizes = [int(size * scale) for size, scale in zip(shape, scales, strict=True)]
    if chance.often(True, 0.45):
        kind, coordinates = chance.choice(_EXPORTED_RESIZES)
        amounts: list[Array | None] = chance.one([np.asarray(scales, np.float32)], [None, _integers(sizes)])
        settings = {"mode": kind, "coordinate_transformation_mode": coordinates, "nearest_mode": "floor"}
        return Form([chance.data(shape), None, *amounts], settings)
    mode = chance.one(None, "nearest", "linear", "linear", "cubic" if len(shape) == 4 else "linear")
    if mode != "cubic" and chance.often(True, 0.08):
        return Form([chance.data(shape), np.asarray(scales, np.float32)], {"mode": mode}, 1, 10)
    modes = ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners", "half_pixel_symmetric")
    attributes: dict[str, Any] = {
        "mode": mode,
        "coordinate_transformation_mode": chance.often(chance.choice(modes), 0.7),
    }
    if mode in (None, "nearest"):
        attributes["nearest_mode"] = chance.one(None, "floor", "floor", "ceil", "round_prefer_ceil")
    else:
        attributes |= {"antialias": chance.often(1, 0.15), "nearest_mode": chance.often("floor", 0.3)}
    if mode == "cubic":
        attributes |= {"cubic_coeff_a": chance.often(-0.5, 0.3), "exclude_outside": chance.often(1, 0.3)}
    region = None
    if chance.often(True, 0.08):
        attributes["coordinate_transformation_mode"] = "tf_crop_and_resize"
        region = np.asarray([0, 0, *[0.2] * len(shape[2:]), 1, 1, *[0.9] * len(shape[2:])], np.float32)
    elif chance.often(True, 0.15):
        attributes["axes"] = list(range(2, len(shape)))
    first = 2 if "axes" in attributes else 0
    if chance.often(True):
        return Form([chance.data(shape), region, np.asarray(scales[first:], np.float32)], attributes)
    if first:
        attributes["keep_aspect_ratio_policy"] = chance.one(None, "not_larger", "not_smaller")
    return Form([chance.data(shape), region, None, _integers(sizes[first:])], attributes)


def _grid_sample(chance: Chance, _: str) -> Form:
    shape = chance.image(spatial_axes=chance.one(2, 2, 2, 2, 3))
    grid = chance.data([shape[0], *chance.several(len(shape) - 2, 2, 3, 4), len(shape) - 2], -1.3, 1.3)
    is_old = len(shape) == 4 and chance.often(True)
    smooth = ("bilinear", "bicubic") if is_old else ("linear", "cubic")[: 6 - len(shape)]
    attributes = {
        "mode": chance.one(None, "nearest", *smooth),
        "padding_mode": chance.one(None, "zeros", "border", "reflection"),
        "align_corners": chance.one(None, 0, 1),
    }
    return Form([chance.data(shape), grid], attributes, 1, 19 if is_old else None)


def _loss(chance: Chance, _: str) -> Form:
    shape = [size or 1 for size in chance.shape(2)]
    labels = np.abs(chance.indices([shape[0], *shape[2:]], shape[1])) % shape[1]
    weights = chance.often(chance.data([shape[1]], 1, 2))
    attributes = {"reduction": chance.one(None, "none", "sum", "mean"), "ignore_index": chance.often(-100)}
    return Form([chance.data(shape), labels, weights], attributes)


def _blocks(chance: Chance, op_type: str) -> Form:
    batch, channels, height, width = chance.shape(rank=4)
    if op_type == "SpaceToDepth":
        return Form([chance.data([batch, channels, 2 * height, 2 * width])], {"blocksize": 2})
    attributes = {"blocksize": 2, "mode": chance.one(None, "DCR", "CRD")}
    return Form([chance.data([batch, 4 * channels, height, width])], attributes)


def _triangle(chance: Chance, _: str) -> Form:
    diagonal = chance.often(_integers(chance.one(-1, 0, 1)))
    return Form([chance.data(chance.shape(2)), diagonal], {"upper": chance.one(None, 0, 1)})


def _dropout(chance: Chance, _: str) -> Form:
    ratio = chance.often(np.asarray(0.2, np.float32))
    return Form([chance.data(chance.shape(1)), ratio], {"seed": chance.often(0, 0.3)}, chance.one(1, 2))


def _einsum(chance: Chance, _: str) -> Form:
    equation = chance.choice(_EQUATIONS)
    sizes = dict(zip("bhijk.", chance.several(6, 2, 3, 4), strict=True))
    terms = equation.replace("...", ".").partition("->")[0].split(",")
    return Form([chance.data([sizes[letter] for letter in term]) for term in terms], {"equation": equation})


def _cast(chance: Chance, op_type: str) -> Form:
    source, result = chance.several(2, *_CAST_TYPES)
    data = chance.data(chance.shape(), 0, 6)
    data = np.asarray(data > 3 if source == "bool" else data, source)
    if op_type == "CastLike":
        return Form([data, np.ones(chance.one([], [1], data.shape), result)])
    return Form([data], {"to": helper.np_dtype_to_tensor_dtype(np.dtype(result))})


def _recurrent(chance: Chance, op_type: str) -> Form:
    steps, batch, width, hidden = chance.one(1, 3), chance.one(1, 1, 2), chance.one(2, 3), chance.one(3, 4)
    direction = chance.one(None, None, "forward", "reverse", "bidirectional")
    layout, count = chance.often(1, 0.15), 2 if direction == "bidirectional" else 1
    rows = hidden * {"RNN": 1, "GRU": 3, "LSTM": 4}[op_type]
    data = chance.data([batch, steps, width] if layout else [steps, batch, width], -1, 1)
    weights = [chance.data([count, rows, columns], -1, 1) for columns in (width, hidden)]
    bias = chance.often(chance.data([count, 2 * rows], -1, 1), 0.7)
    lengths = chance.often(np.full(batch, steps, np.int32), 0.1)
    state = chance.often(chance.data([batch, count, hidden] if layout else [count, batch, hidden], -1, 1))
    states = [state] * (2 if op_type == "LSTM" else 1)
    attributes = {"hidden_size": hidden, "direction": direction, "layout": layout}
    if op_type == "GRU":
        attributes["linear_before_reset"] = chance.often(1)
    return Form([data, *weights, bias, lengths, *states], attributes, chance.one(1, 1 + len(states)))


def _each(form: Callable[[Chance, str], Form], op_types: str) -> dict[str, Callable[[Chance, str], Form]]:
    return dict.fromkeys(op_types.split(), form)


FORMS = {
    **_each(
        _unary, "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid"
    ),
    **_each(
        _unary, "HardSwish IsInf IsNaN LeakyRelu Log Mish Neg Reciprocal Relu Round Selu Shape Shrink Sigmoid"
    ),
    **_each(_unary, "Sign Sin Sinh Size Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu"),
    **_each(_elementwise, "Add Sub Mul Div Pow Mod Max Min Sum Mean PRelu Where And Or Xor"),
    **_each(_elementwise, "Equal Greater GreaterOrEqual Less LessOrEqual"),
    **_each(_reduction, "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin"),
    **_each(_reduction, "ReduceProd ReduceSum ReduceSumSquare"),
    **_each(_along_an_axis, "ArgMax ArgMin CumSum Flatten Hardmax LogSoftmax LpNormalization Softmax TopK"),
    **_each(_pool, "AveragePool LpPool MaxPool GlobalAveragePool GlobalMaxPool"),
    **_each(_convolution, "Conv ConvTranspose"),
    **_each(_product, "Gemm MatMul"),
    **_each(_normalization, "BatchNormalization GroupNormalization InstanceNormalization"),
    **_each(_normalization, "LayerNormalization RMSNormalization"),
    **_each(_unit_axes, "Squeeze Unsqueeze"),
    **_each(_repetition, "Expand Tile"),
    **_each(_indexed, "Gather GatherElements GatherND ScatterElements ScatterND"),
    **_each(_blocks, "DepthToSpace SpaceToDepth"),
    **_each(_cast, "Cast CastLike"),
    **_each(_recurrent, "GRU LSTM RNN"),
    **_each(_loss, "NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss"),
    "Clip": _clip,
    "Concat": _concat,
    "Dropout": _dropout,
    "Einsum": _einsum,
    "GridSample": _grid_sample,
    "MaxUnpool": _max_unpool,
    "Pad": _pad,
    "Reshape": _reshape,
    "Resize": _resize,
    "Slice": _slice,
    "Split": _split,
    "Transpose": _transpose,
    "Trilu": _triangle,
}
