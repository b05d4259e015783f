"""Rewrites of operators that pick elements."""

import math

from onnxray.report.compatibility import OperatorUse
from onnxray.targets.rewrites.table import (
    Operand,
    Site,
    Tensor,
    cast,
    fixed_count,
    from_the_front,
    has_constant_second_input,
    of_floats,
    require,
    reshape,
    rewrite,
    sizes,
)

_MOST_SLICES = 64
_LARGEST_ONE_HOT = 1 << 20  # Elements of a stored matrix.
_END = 2**31 - 1  # To the end, also for a target that counts in int32.


def _constant_indices_of_floats(use: OperatorUse) -> bool:
    return has_constant_second_input(use) and of_floats(use)


def _on_first_axis(use: OperatorUse) -> bool:
    return bool(use.attributes.get("axis", 0) == 0)


def _is_embedding(use: OperatorUse) -> bool:
    table = use.operand(0)
    is_table = table is not None and table.constant == "always" and table.rank in (1, 2)
    return is_table and of_floats(use) and _on_first_axis(use)


def _runs(indices: list[int]) -> list[list[int]]:
    """Returns the start and end of each stretch of adjacent indices."""
    runs: list[list[int]] = []
    for index in indices:
        if runs and runs[-1][1] == index and index != 0:
            runs[-1][1] = index + 1
        else:
            runs.append([index, index + 1])
    return runs


def _with_axes_of_indices(site: Site, picked: Tensor, axis: int) -> Tensor:
    """`picked` has one axis for the indices, where Gather's output has as many as they do."""
    data, indices = site.inputs
    if indices.rank == 1:
        return picked
    if indices.rank == 0 and not data.has_fixed_shape:
        return site.op("Squeeze", picked, axes=[axis])
    return reshape(site, picked, [0] * axis, indices.shape, sizes(site, data, axis + 1, data.rank))


@rewrite(
    "Gather",
    "Slice Concat",
    "Write it as Slice, with Concat, since its indices are constant.",
    when=has_constant_second_input,
)
def gather_by_slices(site: Site) -> Tensor:
    data, indices = site.inputs
    axis, runs = from_the_front(site.setting("axis"), data), _runs(indices.numbers())
    require(0 < len(runs) <= _MOST_SLICES)
    slices = [site.op("Slice", data, starts=[start], ends=[end or _END], axes=[axis]) for start, end in runs]
    picked = slices[0] if len(slices) == 1 else site.op("Concat", *slices, axis=axis)
    return _with_axes_of_indices(site, picked, axis)


@rewrite(
    "Gather",
    "Slice",
    "Write it as Slice, if its constant indices are adjacent.",
    when=has_constant_second_input,
)
def gather_by_slice(site: Site) -> Tensor:
    require(len(_runs(site.inputs[1].numbers())) == 1)
    return gather_by_slices(site)


@rewrite("Gather", "GatherND Reshape Transpose", "Move its axis to the front, and write it as a GatherND.")
@rewrite(
    "Gather",
    "GatherND Reshape",
    "Write it as a GatherND, with an axis added to the indices.",
    when=_on_first_axis,
)
def gather_by_gather_nd(site: Site) -> Tensor:
    data, indices = site.inputs
    axis, count = from_the_front(site.setting("axis"), data), indices.rank
    positions = site.op("Reshape", cast(site, indices, "int64"), [0] * count + [1])
    if axis == 0:
        return site.op("GatherND", data, positions)
    in_front = site.op("Transpose", data, perm=[axis, *range(axis), *range(axis + 1, data.rank)])
    picked = site.op("GatherND", in_front, positions)
    order = [*range(count, count + axis), *range(count), *range(count + axis, count + data.rank - 1)]
    return site.op("Transpose", picked, perm=order) if count else picked


@rewrite(
    "Gather",
    "MatMul",
    "Write it as a MatMul with a one-hot matrix of its constant indices, which spreads any NaN or infinity.",
    when=_constant_indices_of_floats,
    approximates=True,
    caveat="A NaN or infinity in the data now turns the elements that are picked beside it into NaN.",
)
def gather_by_stored_one_hot(site: Site) -> Tensor:
    data, indices = site.inputs
    axis = from_the_front(site.setting("axis"), data)
    size, picks = data.size(axis), indices.numbers()
    require(0 < size * len(picks) <= _LARGEST_ONE_HOT)
    if axis == data.rank - 1:
        columns = [float(pick % size == row) for row in range(size) for pick in picks]
        picked = site.op("MatMul", data, site.constant(columns, data.dtype, [size, len(picks)]))
        return _with_axes_of_indices(site, picked, axis)
    rows = [float(pick % size == column) for pick in picks for column in range(size)]
    one_hot = site.constant(rows, data.dtype, [len(picks), size])
    if axis == data.rank - 2:
        return _with_axes_of_indices(site, site.op("MatMul", one_hot, data), axis)
    matrices = reshape(site, data, data.shape[: axis + 1], [math.prod(data.shape[axis + 1 :])])
    return reshape(site, site.op("MatMul", one_hot, matrices), site.outputs[0].shape)


@rewrite(
    "Gather",
    "Reshape Equal Cast Add MatMul",
    "Write the lookup as a MatMul with one-hot rows, made by Equal and Cast. That reads the whole table each time.",
    when=_is_embedding,
    is_costly=True,
)
def embedding_by_one_hot(site: Site) -> Tensor:
    table, indices = site.inputs
    require(table.is_finite)
    size = table.shape[0]
    column = site.op("Reshape", indices, [0] * indices.rank + [1])
    rows = site.constant(range(size), indices.dtype, [size])
    # A negative index counts from the end.
    matches = [site.op("Equal", each, rows) for each in (column, site.op("Add", column, size))]
    one_hot = site.op("Add", *(cast(site, match, table.dtype) for match in matches))
    return site.op("MatMul", one_hot, table)


@rewrite("Split", "Slice", "Write it as one Slice for each output.")
def split(site: Site) -> list[Tensor]:
    x, axis, count = site.inputs[0], site.setting("axis"), len(site.outputs)
    if not site.setting("split") and fixed_count(x, [axis]) is None:
        size = site.op("Slice", site.op("Shape", x), starts=[axis], ends=[axis + 1 or _END])
        step = site.op("Div", site.op("Add", size, [count - 1]), [count])
        bounds: list[Operand] = [[0], step, *(site.op("Mul", step, [each]) for each in range(2, count)), size]
        return [site.op("Slice", x, starts=bounds[i], ends=bounds[i + 1], axes=[axis]) for i in range(count)]
    lengths = site.setting("split") or [math.ceil(x.size(axis) / count)] * count
    starts = [sum(lengths[:index]) for index in range(count)]
    return [
        site.op("Slice", x, starts=[start], ends=[start + length], axes=[axis])
        for start, length in zip(starts, lengths, strict=True)
    ]
