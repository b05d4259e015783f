"""Rewrites of operators that only rearrange elements."""

from onnxray.targets.rewrites.table import (
    Site,
    Tensor,
    fixed_count,
    from_the_front,
    require,
    reshape,
    rewrite,
    sizes,
)

_AS_RESHAPE = "Write it as a Reshape."
_REARRANGED = "Write it as Reshape, Transpose and Reshape."


def _to_output_shape(site: Site) -> Tensor:
    shape = site.outputs[0].shape
    require(0 not in shape)  # To Reshape, a 0 means "as it is".
    return reshape(site, site.inputs[0], shape)


def _merging(site: Site, groups: list[list[int]]) -> Tensor:
    """Reshapes so that each axis of the result spans a group of the input's axes, which may be empty.

    It serves where several axes are dynamic, since Reshape cannot work out a -1 beside a size of 0.
    """
    x, parts = site.inputs[0], list[Tensor | list[int]]()
    is_dynamic = [fixed_count(x, group) is None for group in groups]
    moved = [group for position, group in enumerate(groups) if is_dynamic[position] and group != [position]]
    require(moved and sum(is_dynamic) > 1)
    for group in groups:
        if (count := fixed_count(x, group)) is not None:
            parts.append([count])
            continue
        size, *others = (sizes(site, x, axis, axis + 1) for axis in group)
        for other in others:
            size = site.op("Mul", size, other)
        parts.append(size)
    return site.op("Reshape", x, site.op("Concat", *parts, axis=0), allowzero=1 if site.opset >= 14 else None)


@rewrite("Flatten", "Reshape Shape Slice Concat Mul", _AS_RESHAPE)
def flatten_by_sizes(site: Site) -> Tensor:
    x = site.inputs[0]
    axis = from_the_front(site.setting("axis"), x)
    return _merging(site, [list(range(axis)), list(range(axis, x.rank))])


@rewrite("Squeeze", "Reshape Shape Slice Concat", _AS_RESHAPE)
def squeeze_by_sizes(site: Site) -> Tensor:
    return _merging(site, [[axis] for axis in _squeezed_axes(site)])


@rewrite("Unsqueeze", "Reshape Shape Slice Concat", _AS_RESHAPE)
def unsqueeze_by_sizes(site: Site) -> Tensor:
    return _merging(site, [[] if axis is None else [axis] for axis in _unsqueezed_axes(site)])


@rewrite("Flatten", "Reshape", _AS_RESHAPE)
def flatten(site: Site) -> Tensor:
    x = site.inputs[0]
    if site.outputs[0].has_fixed_shape:
        return _to_output_shape(site)
    axis = from_the_front(site.setting("axis"), x)
    # A number is better than -1, which Reshape cannot work out when another axis is empty.
    if columns := fixed_count(x, range(axis, x.rank)):
        return reshape(site, x, [-1, columns])
    if axis <= 1:
        return reshape(site, x, [0 if axis else 1, -1])
    merged = reshape(site, x, [0] * axis, [-1])
    return reshape(
        site, merged, [-1], site.op("Slice", site.op("Shape", merged), starts=[axis], ends=[axis + 1])
    )


@rewrite("Squeeze", "Reshape", _AS_RESHAPE)
def squeeze(site: Site) -> Tensor:
    if site.outputs[0].has_fixed_shape:
        return _to_output_shape(site)
    return _from_axes(site, [*_squeezed_axes(site)])


def _squeezed_axes(site: Site) -> list[int]:
    x = site.inputs[0]
    require(site.setting("axes"))
    removed = {from_the_front(axis, x) for axis in site.setting("axes")}
    return [axis for axis in range(x.rank) if axis not in removed]


@rewrite("Unsqueeze", "Reshape", _AS_RESHAPE)
def unsqueeze(site: Site) -> Tensor:
    if site.outputs[0].has_fixed_shape:
        return _to_output_shape(site)
    return _from_axes(site, _unsqueezed_axes(site))


def _unsqueezed_axes(site: Site) -> list[int | None]:
    rank = site.inputs[0].rank + len(site.setting("axes"))
    added, old = {axis % rank for axis in site.setting("axes")}, iter(range(rank))
    return [None if axis in added else next(old) for axis in range(rank)]


def _from_axes(site: Site, axes: list[int | None]) -> Tensor:
    """Reshapes to the sizes of these axes of the input, where None is a new axis of size 1."""
    x, parts = site.inputs[0], list[Tensor | list[int]]()
    has_inferred_size = False
    for position, axis in enumerate(axes):
        if axis is None or axis == position:
            parts.append([1 if axis is None else 0])
        elif size := fixed_count(x, [axis]):
            parts.append([size])
        elif not has_inferred_size:
            parts.append([-1])
            has_inferred_size = True
        else:
            parts.append(sizes(site, x, axis, axis + 1))
    return reshape(site, x, *parts)


@rewrite("DepthToSpace", "Reshape Transpose", _REARRANGED)
def depth_to_space(site: Site) -> Tensor:
    x, block = site.inputs[0], site.setting("blocksize")
    channels, height, width = map(x.size, (1, 2, 3))
    channels //= block * block
    if site.setting("mode", "DCR") == "DCR":
        parted, order = [0, block, block, channels, height, width], [0, 3, 4, 1, 5, 2]
    else:
        parted, order = [0, channels, block, block, height, width], [0, 1, 4, 2, 5, 3]
    moved = site.op("Transpose", reshape(site, x, parted), perm=order)
    return reshape(site, moved, [0, channels, height * block, width * block])


@rewrite("SpaceToDepth", "Reshape Transpose", _REARRANGED)
def space_to_depth(site: Site) -> Tensor:
    x, block = site.inputs[0], site.setting("blocksize")
    channels, height, width = map(x.size, (1, 2, 3))
    parted = reshape(site, x, [0, channels, height // block, block, width // block, block])
    order = [0, 3, 5, 1, 2, 4] if site.setting("mode", "DCR") == "DCR" else [0, 1, 3, 5, 2, 4]
    moved = site.op("Transpose", parted, perm=order)
    return reshape(site, moved, [0, channels * block * block, height // block, width // block])
