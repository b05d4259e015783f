"""Split an output into the unlike quantities that it joins, and notice one that has gone constant.

Boxes from 0 to 640 drown scores from 0 to 1 in any figure of the whole tensor. Sums are therefore kept for
each channel, and the channels are grouped at the end, so the order of the samples does not matter.
"""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from onnxray.report import Report
from onnxray.report.graph import Node, Value
from onnxray.running.runtimes.base import Array

_CHUNK_ELEMENTS = 1 << 20
_MOST_PARTS = 8  # More pieces than this are steps or items of one kind.
_MOST_CHANNELS = 2048
_MOST_NESTED_JOINS = 3
# Groups of channels are unlike if one is this many times the other. A few values can be so by chance.
_UNLIKE, _UNLIKE_IN_FEW_VALUES, _FEW_VALUES = 30, 100, 16
_LARGE = 8  # The larger group must exceed this, since probabilities differ by any factor and are of one kind.
_MOST_GROUPS = 4
_NEARLY_ZERO = 0.02  # Of 1, or of the output's largest value if that is less.
# A base varies if it moves by this much, and by this share of its size. Less can be lost to rounding.
_LEAST_MOVE, _LEAST_SHARE_MOVED = 0.01, 0.02
_FLOAT_MOVES, _INTEGER_MOVES = 3, 6  # How often it must have moved. One tie can flip an integer.

_SAME_LAYOUT = {"Identity", "Cast", "QuantizeLinear", "DequantizeLinear"}
_RESHAPES = {"Reshape", "Flatten", "Squeeze", "Unsqueeze"}
ONLY_MOVES_VALUES = {*_SAME_LAYOUT, *_RESHAPES, "Transpose"}


class Join(NamedTuple):
    axis: int
    bounds: tuple[int, ...]  # From 0 to the size of the axis.


def find_join(report: Report, value: Value, depth: int = 0) -> Join | None:
    """Returns where the last Concat joined the value, as an axis of the value itself."""
    moves: list[Node] = []
    while value.producer is not None and (node := report.node(value.producer)).op_type in ONLY_MOVES_VALUES:
        if not node.inputs or node in moves:
            return None
        moves.append(node)
        value = node.inputs[0]
    if value.producer is None or depth > _MOST_NESTED_JOINS:
        return None
    join = _join_at(report, report.node(value.producer), depth)
    for node in reversed(moves):
        axis = None if join is None else _axis_after(node, join.axis)
        join = None if join is None or axis is None else Join(axis, join.bounds)
    return join


def _join_at(report: Report, node: Node, depth: int) -> Join | None:
    pieces = {"Concat": node.inputs, "QLinearConcat": node.inputs[2::3]}.get(node.op_type, [])
    axis, shape = node.attributes.get("axis"), pieces[0].shape if pieces else None
    if not shape or not isinstance(axis, int) or len(pieces) > _MOST_PARTS:
        return None
    # A cache grows by joining the model's input to more of the same.
    if any(piece.graph is not None for piece in pieces):
        return None
    axis %= len(shape)
    inner = [find_join(report, piece, depth + 1) for piece in pieces]
    if inner[0] and inner[0].axis != axis and len(set(inner)) == 1:
        return inner[0]  # Rows of one kind, as from a detector's three scales, that each join the same parts.
    bounds = [0]
    for piece, join in zip(pieces, inner, strict=True):
        size = piece.shape[axis] if piece.shape and len(piece.shape) > axis else None
        if not isinstance(size, int):
            return None
        start = bounds[-1]
        bounds += [start + end for end in (join.bounds[1:] if join and join.axis == axis else [size]) if end]
    return Join(axis, tuple(bounds)) if 2 < len(bounds) <= _MOST_PARTS + 1 else None


def _axis_after(node: Node, axis: int) -> int | None:
    """Returns what the axis becomes in the node's output, or None if it is merged with another or split."""
    before, after = node.inputs[0].shape, node.outputs[0].shape
    if node.op_type in _SAME_LAYOUT:
        return axis
    if before is None or after is None or axis >= len(before):
        return None
    if node.op_type == "Transpose":
        order = list(node.attributes.get("perm") or reversed(range(len(before))))
        return order.index(axis) if axis in order else None

    def outer_size(sizes: list[int | str | None]) -> int:
        return math.prod(size for size in sizes if isinstance(size, int))

    same_size = (index for index, size in enumerate(after) if size == before[axis])
    return next(
        (index for index in same_size if outer_size(after[:index]) == outer_size(before[:axis])), None
    )


class Part(NamedTuple):
    slice: str
    sums: Array | None  # As a column of `Channels.sums`. None if the part is nearly zero in both models.
    is_dead: bool
    last_error: float  # The relative error in the newest trial.


class Channels:
    """Running figures for each index along one axis of an output. With no axis, the output is one channel."""

    def __init__(self, axis: int | None, size: int) -> None:
        self.axis, self.size = axis, size
        self.sums = np.zeros((4, size))  # Of head * base, head², base² and (head - base)².
        self._last_sums = self.sums
        self._count = 0
        self._base_peak = np.zeros(size)
        self._head_low, self._head_high = np.full(size, np.inf), np.full(size, -np.inf)
        self._head_moved = np.zeros(size, bool)
        # In how many trials the base varied within the channel, and in how many it left the trial before.
        self._base_spreads, self._base_moves = np.zeros(size, int), np.zeros(size, int)
        self._trials = self._pairs = 0

    def add(self, head: Array, base: Array, previous: tuple[Array, Array] | None) -> None:
        """Takes finite arrays of one shape, and the two of the trial before if they had that shape too."""
        low, high, move = np.full(self.size, np.inf), np.full(self.size, -np.inf), np.zeros(self.size)
        self._last_sums = np.zeros_like(self.sums)
        for new, old, *earlier in zip(*map(self._chunks, (head, base, *(previous or ()))), strict=True):
            low, high = np.minimum(low, old.min(1)), np.maximum(high, old.max(1))
            self._head_low = np.minimum(self._head_low, new.min(1))
            self._head_high = np.maximum(self._head_high, new.max(1))
            if earlier:
                self._head_moved |= (new != earlier[0]).any(1)
                move = np.maximum(move, np.abs(old - earlier[1]).max(1))
            if self.axis is not None:
                error = new - old
                pairs = (new, old), (new, new), (old, old), (error, error)
                self._last_sums += [np.einsum("ij,ij->i", *pair) for pair in pairs]
        self.sums += self._last_sums
        peak = np.maximum(high, -low)
        least = np.maximum(_LEAST_MOVE, _LEAST_SHARE_MOVED * peak)
        self._base_peak = np.maximum(self._base_peak, peak)
        self._base_spreads += np.maximum(high - low, move) > least
        self._base_moves += move > least
        self._count += base.size // self.size
        self._trials += 1
        self._pairs += previous is not None

    def is_dead(self, span: slice, is_float: bool) -> bool:
        """Whether the head gave one value, or one tensor for every input, where the base did not."""

        def is_often(counts: Array, chances: int) -> bool:
            needed = min(_FLOAT_MOVES, max(1, math.ceil(chances / 2))) if is_float else _INTEGER_MOVES
            return bool(counts[span].max() >= needed)

        if (self._head_low[span] == self._head_high[span]).all() and is_often(
            self._base_spreads, self._trials
        ):
            return True
        is_frozen = self._pairs == self._trials - 1 and not self._head_moved[span].any()
        return is_frozen and is_often(self._base_moves, self._pairs)

    def bounds_by_size(self) -> tuple[int, ...]:
        """Returns the bounds of a few runs of channels whose sizes differ by orders of magnitude, or none."""
        sizes = np.sqrt(self.sums[2] / self._count)
        ordered = np.sort(sizes)
        factor = _UNLIKE if self._count >= _FEW_VALUES else _UNLIKE_IN_FEW_VALUES
        steps = ordered[1:][(ordered[1:] > _LARGE) & (ordered[1:] > factor * ordered[:-1])]
        cuts = np.flatnonzero(np.diff(np.searchsorted(steps, sizes, side="right"))) + 1
        return (0, *cuts.tolist(), self.size) if 0 < len(cuts) < _MOST_GROUPS else ()

    def parts(self, bounds: tuple[int, ...]) -> Iterator[Part]:
        peaks = np.maximum(self._base_peak, np.maximum(self._head_high, -self._head_low))
        floor = _NEARLY_ZERO * min(1, self._base_peak.max())
        for start, end in pairwise(bounds):
            span = slice(start, end)
            sums = self.sums[:, span].sum(1) if peaks[span].max() > floor else None
            last_error = 0 if sums is None else self._last_error(span)
            name = f"[{':, ' * (self.axis or 0)}{start}:{end}]"
            yield Part(name, sums, self.is_dead(span, is_float=True), last_error)

    def _last_error(self, span: slice) -> float:
        """The base counts as at least its usual size, or an image with nothing in it would always be the worst."""
        base_square, error_square = self._last_sums[2:, span].sum(1)
        base_square = max(base_square, self.sums[2, span].sum() / self._trials)
        return math.sqrt(error_square / base_square) if base_square else float(error_square > 0)

    def _chunks(self, array: Array) -> Iterator[Array]:
        """Yields float64 pieces with a row for each channel."""
        rows = (array if self.axis is None else np.moveaxis(array, self.axis, 0)).reshape(self.size, -1)
        step = max(_CHUNK_ELEMENTS // self.size, 1)
        for start in range(0, rows.shape[1], step):
            yield rows[:, start : start + step].astype(np.float64)


class PartSums:
    """Follows one output over the trials. It keeps the last trial's arrays, and nothing for each trial."""

    def __init__(self, report: Report, name: str, is_float: bool) -> None:
        summary = report.summary
        self._join = next(
            (find_join(report, each) for each in report.graphs[0].outputs if each.name == name), None
        )
        shape = next((port.shape for port in summary.outputs if port.name == name), None) or []
        self._dynamic_axes = {axis for axis, size in enumerate(shape) if size in summary.dims}
        self._is_float = is_float
        # Generated inputs can all fall into one class, or one leaf of every tree.
        self._needs_samples = not is_float or bool(summary.tree_count)
        self._whole = Channels(None, 1)
        self._axes: dict[int, Channels] = {}
        self._previous: tuple[Array, Array] | None = None

    def add(self, head: Array, base: Array, is_sample: bool) -> None:
        """Takes finite arrays of one shape that are not empty."""
        self._needs_samples &= not is_sample
        if self._previous is None and self._is_float and base.ndim:
            axes = {min(1, base.ndim - 1), base.ndim - 1} - self._dynamic_axes
            axes = {axis for axis in axes if 1 < base.shape[axis] <= _MOST_CHANNELS}
            if self._join and base.shape[self._join.axis :][:1] == self._join.bounds[-1:]:
                axes.add(self._join.axis)
            self._axes = {axis: Channels(axis, base.shape[axis]) for axis in sorted(axes)}
        # An axis whose size changes holds no fixed quantities.
        self._axes = {
            axis: each for axis, each in self._axes.items() if base.shape[axis:][:1] == (each.size,)
        }
        is_alike = self._previous is not None and self._previous[1].shape == base.shape
        for channels in (self._whole, *self._axes.values()):
            channels.add(head, base, self._previous if is_alike else None)
        self._previous = head, base

    def is_dead(self) -> bool:
        return not self._needs_samples and self._whole.is_dead(slice(None), self._is_float)

    def parts(self) -> list[Part]:
        """Returns the graph's parts, refined by size. Sizes alone decide if they differ along another axis."""
        by_size = {axis: bounds for axis, each in self._axes.items() if (bounds := each.bounds_by_size())}
        join = self._join
        has_join = join and join.axis in self._axes and self._axes[join.axis].size == join.bounds[-1]
        if join and has_join and (join.axis in by_size or not by_size):
            by_size = {join.axis: tuple(sorted({*join.bounds, *by_size.get(join.axis, ())}))}
        parts = next((list(self._axes[axis].parts(bounds)) for axis, bounds in by_size.items()), [])
        return [part._replace(is_dead=False) for part in parts] if self._needs_samples else parts
