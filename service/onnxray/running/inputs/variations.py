"""A few more inputs of other sizes, since batch 1, square, unpadded and short hides a family of export faults.

Generated inputs are generated again. Samples are resampled and stacked instead, so that their values stay in the
range for which a quantized model was tuned. What is tried follows from the model and not from the clock.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import numpy as np

from onnxray.analysis.decoders import axis_names
from onnxray.analysis.tracing.binding import bind_inputs
from onnxray.report import Report
from onnxray.report.dimensions import axes_of, has_image_sides, is_batch
from onnxray.report.graph import Port
from onnxray.report.input_sizes import InputSizes
from onnxray.running.compare.outputs import pair_across_precision
from onnxray.running.dataflow import Dataflow
from onnxray.running.inputs.generating import InputGenerator
from onnxray.running.inputs.padding import Padding
from onnxray.running.inputs.trials import Trial
from onnxray.running.items import is_float
from onnxray.running.runtimes.base import Array

# Of each item of a batch. None is above 1, which would leave the range that a quantized model was tuned to.
_ITEM_SCALES = (0.5, 1.0, 0.25)
_ITEM_LENGTHS = (0.7, 1.0, 0.4)
WHOLE_ITEM = 1  # The item that keeps its scale and its length.
_SMALL_SIDE = 96
_SHORTEST = 8
_CHEAP_MACS = 2 * 10**9
_HEAVY_MACS = 5 * 10**9  # From here on a batch has two items.
_MOST_MACS_FOR_A_BOUND = 10**11
_MOST_ELEMENTS = 2**22  # Unless the usual inputs have more.
_LONGEST, _LONGEST_WITH_ATTENTION = 200_000, 4200
_MOST_LENGTHS = 6
_LISTED_DIMS = 6


@dataclass(frozen=True)
class Variation:
    what: str  # Such as "a long input".
    trial: Trial

    @property
    def in_words(self) -> str:
        sizes = InputSizes(self.trial.sizes.dims).describe(_LISTED_DIMS)
        return f"{self.what} ({sizes})" if sizes else self.what


class Variations:
    """Varies the trials that a model ran on. `given` names the inputs whose values the user chose."""

    def __init__(self, flow: Dataflow, ran: list[Trial], given: Collection[str], macs: int | None) -> None:
        self._report = flow.report
        self._ports = flow.report.summary.inputs
        self._ran = ran
        self._first = ran[0]
        self._given = given
        self._macs = macs
        self._generator = InputGenerator(flow, {})
        self._has_attention = any(
            "Softmax" in each.op_type or "Attention" in each.op_type for each in flow.nodes
        )
        self.padding = Padding(flow.report.summary, self._generator.roles, self._first.feed)
        independent = bind_inputs(self._ports, {}, {}).assumed
        self._usual = {name: self._first.sizes.dims.get(name, 1) for name in independent}
        times = {axis_names(time.port)[time.axis] for time in self.padding.lengths.values()}
        self.batch_dims = [name for name in independent if is_batch(name, self._ports) and name not in times]
        self._is_image = has_image_sides(self._ports, independent)

    def against(self, base: Report) -> Iterator[Iterator[Variation]]:
        """Yields the alternatives for each kind of variation. Use the first of them that the base runs."""
        return self._kinds(self._free_dims(base), _bounds(self._report) - _bounds(base))

    def alone(self, fixed: Collection[str], past_bounds: bool) -> Iterator[Iterator[Variation]]:
        """Is like `against`, with no base. `past_bounds` makes the long input pass the model's own constants."""
        free = [name for name in self._free_dims(self._report) if name not in fixed]
        return self._kinds(free, _bounds(self._report) if past_bounds else set())

    def _kinds(self, free: list[str], bounds: set[int]) -> Iterator[Iterator[Variation]]:
        batches = [name for name in free if name in self.batch_dims]
        sides = [name for name in free if name not in batches]
        if batches:
            yield self._batches(batches, sides, 1 if self._usual[batches[0]] > 1 else None)
        if sides:
            yield self._odd_sizes(sides)
        if not self.padding.shows_padding(self._first.feed):
            yield self._padded(sides)
        if free:
            # What looks like a batch may be a sequence.
            yield self._long(sides or batches, bounds)

    def unlike_items(self) -> Iterator[Variation]:
        """Yields alternatives for a batch of several unlike items."""
        free = self._free_dims(self._report)
        if self.batch_dims and set(self.batch_dims) <= set(free):
            yield from self._batches(self.batch_dims, [name for name in free if name not in self.batch_dims])

    def one_item(self, batch: Trial, index: int) -> Trial:
        feed = dict(batch.feed)
        for port in self._ports:
            if (axis := self._batch_axis(port)) is not None and isinstance(feed.get(port.name), np.ndarray):
                feed[port.name] = feed[port.name].take([index], axis)
        dims = {name: batch.sizes.dims[name] for name in self._usual} | dict.fromkeys(self.batch_dims, 1)
        return replace(batch, feed=feed, sizes=self._sizes(dims))

    def _free_dims(self, base: Report) -> list[str]:
        """Returns the dimensions that this model declares dynamic and that the base may take at another size."""
        held = {name for name, size in self._usual.items() if size == 0}
        names = pair_across_precision(base.summary.inputs, self._ports)
        base_ports = {names[port.name]: port for port in base.summary.inputs if port.name in names}
        for port in self._ports:
            own = axes_of(port, self._usual)
            held |= {own[axis] for axis in self._generator.roles[port.name].axis_sizes if axis < len(own)}
            if port.name in base_ports:
                for name, size in zip(own, axis_names(base_ports[port.name]), strict=False):
                    if isinstance(size, int) or size in base.summary.pinned_dims:
                        held.add(name)
        return [name for name in self._usual if name not in held]

    def _batches(self, batches: list[str], sides: list[str], count: int | None = None) -> Iterator[Variation]:
        small = {name: min(self._usual[name], _SMALL_SIDE) for name in sides if self._is_image}
        for dims in _distinct([self._usual | small | self._long_enough(sides), self._usual]):
            is_heavy = (self._cost(dims | dict.fromkeys(batches, 1)) or 0) > _HEAVY_MACS
            size = count or (2 if is_heavy else 3)
            trial = self._trial(dims | dict.fromkeys(batches, size))
            if size > 1:
                trial = replace(trial, feed=self.padding.shortened(trial.feed, _ITEM_LENGTHS))
            yield Variation("another batch", trial)

    def _odd_sizes(self, sides: list[str]) -> Iterator[Variation]:
        """Many networks take only multiples of their stride, and some need two of their inputs equally long."""
        most = _SMALL_SIDE if self._is_image else math.inf
        start = {name: int(min(max(self._usual[name], _SHORTEST), most)) for name in sides}
        rank = self._side_ranks(sides)
        alternatives = [
            {name: (start[name] + rank[name] * (start[name] // 3 + 2)) // 2 * 2 + 1 for name in sides},
            {name: start[name] // 2 * 2 + 1 for name in sides if not self._is_image},
            {name: 128 + 64 * rank[name] for name in sides if self._is_image},
            {name: self._usual[name] * (1 + rank[name]) for name in sides},
        ]
        for dims in _distinct([self._usual | each for each in alternatives]):
            if dims != self._usual:
                yield Variation("other sizes", self._trial(dims))

    def _side_ranks(self, sides: list[str]) -> dict[str, int]:
        """Returns 0 or 1 for each side, by turns. Unnamed ones at the same axis of two inputs must often agree."""
        keys = {name: name.rpartition("[")[2] if name.endswith("]") else name for name in sides}
        order = list(dict.fromkeys(keys.values()))
        return {name: order.index(key) % 2 for name, key in keys.items()}

    def _padded(self, sides: list[str]) -> Iterator[Variation]:
        if self.padding.shows_padding(self.padding.shortened(self._first.feed, [0])):
            for dims in _distinct([self._usual | self._long_enough(sides), self._usual]):
                trial = self._trial(dims)
                yield Variation(
                    "padded inputs", replace(trial, feed=self.padding.shortened(trial.feed, [0.6]))
                )

    def _long_enough(self, sides: list[str]) -> dict[str, int]:
        """Returns sizes that leave room for padding."""
        times = {axis_names(time.port)[time.axis] for time in self.padding.lengths.values()}
        return {name: max(self._usual[name], _SHORTEST) for name in sides if name in times}

    def _long(self, sides: list[str], bounds: set[int]) -> Iterator[Variation]:
        """Yields the longest first. A bound may apply after a stride, and the base may have one a little higher."""
        grown = sides[-1:] if self._is_image else sides
        usual = max(self._usual[name] for name in grown)
        others = self._usual | {name: min(self._usual[name], _SMALL_SIDE) for name in sides}
        budgets = {} if self._is_image else dict.fromkeys([4 * usual + 1, 301], _CHEAP_MACS)
        for bound in bounds:
            budgets[4 * bound + 9] = _CHEAP_MACS
            budgets |= dict.fromkeys([bound + bound // 4 + 1, bound + 1], _MOST_MACS_FOR_A_BOUND)
        longest = _LONGEST_WITH_ATTENTION if self._has_attention else _LONGEST
        longest = max(longest, 4 * usual + 1)  # Sound is shortened before attention reads it.
        lengths = [each for each in sorted(budgets, reverse=True) if usual < each <= longest]
        count = 0
        for length in lengths:
            dims = others | dict.fromkeys(grown, length)
            is_small = _elements(self._sizes(dims)) <= max(_MOST_ELEMENTS, _elements(self._first.sizes))
            cost = self._cost(dims)
            if cost is None:
                cost = 0 if length <= 4 * usual + 1 else _MOST_MACS_FOR_A_BOUND
            if is_small and cost <= budgets[length]:
                yield Variation("a long input", self._trial(dims))
                count += 1
                if count == _MOST_LENGTHS:
                    return

    def _cost(self, dims: dict[str, int]) -> float | None:
        """Estimates the MACs at these sizes."""
        if self._macs is None:
            return None
        usual = self._first.sizes.shapes
        shapes = self._sizes(dims).shapes
        growth = [math.prod(shape) / max(math.prod(usual[name]), 1) for name, shape in shapes.items()]
        return self._macs * max(growth, default=1)

    def _sizes(self, dims: dict[str, int]) -> InputSizes:
        binding = bind_inputs(self._ports, dims, {})
        shapes = {}
        for name, usual in self._first.sizes.shapes.items():
            shape = binding.shapes.get(name)
            is_bound = shape is not None and len(shape) == len(usual)
            shapes[name] = [size or 0 for size in shape or ()] if is_bound else usual
        return InputSizes(binding.dims, shapes)

    def _trial(self, dims: dict[str, int]) -> Trial:
        first, sizes = self._first, self._sizes(dims)
        generated = (
            {} if first.is_sample else self._generator.feed(sizes, first.style, any(first.flags.values()))
        )
        feed = dict(first.feed)
        for port in self._ports:
            name, shape = port.name, sizes.shapes.get(port.name)
            if shape is None or not isinstance(feed.get(name), np.ndarray):
                continue
            if shape == first.sizes.shapes[name] and name not in self.padding.lengths:
                continue
            if first.is_sample or name in self._given:
                feed[name] = self._stacked(port, shape, sizes)
            else:
                feed[name] = self._scaled(port, generated[name])
        if not first.is_sample:
            for name, time in self.padding.lengths.items():
                feed[name] = np.full_like(feed[name], feed[time.port.name].shape[time.axis])
        return Trial(feed, sizes, flags=first.flags, style=first.style)

    def _batch_axis(self, port: Port) -> int | None:
        return next((axis for axis, name in enumerate(axes_of(port, self.batch_dims)) if name), None)

    def _scaled(self, port: Port, array: Array) -> Array:
        axis = self._batch_axis(port)
        is_data = is_float(array) and self._generator.roles[port.name].meaning == "data"
        if axis is None or not is_data or not 1 < array.shape[axis] <= len(_ITEM_SCALES):
            return array
        shape = [size if each == axis else 1 for each, size in enumerate(array.shape)]
        return np.asarray(array * np.resize(_ITEM_SCALES, shape)).astype(array.dtype)

    def _stacked(self, port: Port, shape: list[int], sizes: InputSizes) -> Array:
        """Returns an input of this shape, with its items from as many samples as there are."""
        axis = self._batch_axis(port)
        usual = self._first.sizes.shapes[port.name]
        if axis is None or shape[axis] == usual[axis] or shape[axis] > len(_ITEM_SCALES):
            return self._resized(port, self._first, shape, sizes)
        sources = [
            (trial, row)
            for trial in self._ran[: len(_ITEM_SCALES)]
            for row in range(min(trial.feed[port.name].shape[axis], len(_ITEM_SCALES)))
        ]
        items = []
        for index in range(shape[axis] if sources else 0):
            trial, row = sources[index % len(sources)]
            whole = [*shape[:axis], trial.feed[port.name].shape[axis], *shape[axis + 1 :]]
            item = self._resized(port, trial, whole, sizes).take([row], axis)
            is_data = is_float(item) and self._generator.roles[port.name].meaning == "data"
            if item.ndim >= 3 and is_data and not self.padding.shows_padding(trial.feed):
                # An item that is used again is shifted, to be unlike itself, unless padding would become data.
                shift = index // len(sources) * (max(item.shape) // 3 + 1)
                item = np.roll(item, shift, int(np.argmax(item.shape)))
            items.append(item)
        return np.concatenate(items, axis) if items else self._resized(port, self._first, shape, sizes)

    def _resized(self, port: Port, source: Trial, shape: list[int], sizes: InputSizes) -> Array:
        """Stretches or thins out each axis, which keeps a mask's padding at its end."""
        name = port.name
        array: Array = (
            self._lengths(name, source, sizes) if name in self.padding.lengths else source.feed[name]
        )
        if not array.size:
            return np.zeros(shape, array.dtype)
        counts_up = self._generator.roles[name].meaning == "positions" and array.shape[-1] != shape[-1]
        for axis, size in enumerate(shape):
            if size != array.shape[axis]:
                array = array.take(np.arange(size) * array.shape[axis] // max(size, 1), axis)
        return (array[..., :1] + np.arange(shape[-1])).astype(array.dtype) if counts_up else array

    def _lengths(self, name: str, source: Trial, sizes: InputSizes) -> Array:
        """Returns a sample's lengths, stretched as its data is."""
        time = self.padding.lengths[name]
        before = max(source.feed[time.port.name].shape[time.axis], 1)
        after = sizes.shapes[time.port.name][time.axis]
        return np.asarray(
            np.ceil(source.feed[name] * (after / before)).clip(0, after), source.feed[name].dtype
        )


def _distinct(alternatives: list[dict[str, int]]) -> list[dict[str, int]]:
    return [dims for index, dims in enumerate(alternatives) if dims not in alternatives[:index]]


def _elements(sizes: InputSizes) -> int:
    return sum(math.prod(shape) for shape in sizes.shapes.values())


def _bounds(report: Report) -> set[int]:
    """Returns the constants that could limit a length: a table's size, or a number that a size is held against."""
    bounds: set[int] = set()
    for node in (*report.nodes, *report.function_nodes):
        constants = [value for value in node.inputs if value.constant == "always"]
        if node.op_type in ("Slice", "Gather") and node.inputs and node.inputs[0].constant == "always":
            bounds.update(size for size in node.inputs[0].shape or () if isinstance(size, int))
        if node.op_type in ("Slice", "Min", "Clip", "Range", "Mod", "Loop") or node.op_type.startswith(
            ("Less", "Greater")
        ):
            numbers = [each for value in constants for each in value.value or ()]
            numbers += node.attributes.get("ends") or []
            bounds.update(abs(int(each)) for each in numbers if isinstance(each, int | float))
    return {bound for bound in bounds if _SHORTEST <= bound <= _LONGEST}
