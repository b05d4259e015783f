"""Measure the error that each value of a model adds by itself.

Error spreads, so the node that is furthest off is seldom the cause. Instead the head runs with every matched
value replaced, for its readers, by the base's. Each value then shows only the error added since the last replaced
ones. The graph is taken in slices, so that only one slice's values are in memory.
"""

import math
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
from onnx import GraphProto, helper

from onnxray.modelfile.editing import import_default_domain, keep_only, names_read, set_nodes
from onnxray.report.dtypes import LARGEST_FLOAT
from onnxray.running.compare.matching import match_values, output_quantization
from onnxray.running.compare.outputs import Distance, pair_across_precision
from onnxray.running.dataflow import Dataflow
from onnxray.running.inputs.given import numpy_dtype
from onnxray.running.items import arrays_in, is_float
from onnxray.running.runtimes.base import Array, Feed, Item, LoadOptions, RuntimeFailure
from onnxray.running.session.client import RemoteSession
from onnxray.running.session.staging import StagedModel
from onnxray.running.timing import thread_count

_SLICE_BYTES = 192 * 2**20  # Of the head's values. About four times as much is held at once.
_MASK_LEVEL = -9e3  # The mildest usual mask adds -10,000 to a score.
_SECONDS_TO_MATCH_A_NODE = 5e-4  # Generous: the matching cannot be interrupted.
_MOST_PASSES = 4  # A better candidate for one value can change the best for the next.
_SAMPLED_ELEMENTS = 20_000
_OWN, _SHAPE = "/onnxray_own", "/onnxray_shape"


class IsolatedValue(NamedTuple):
    """A value of the head, computed from the base's values before it."""

    name: str
    base_name: str
    own: Array
    base: Array
    error: float


def isolated_errors(head: StagedModel, feed: Feed, base: StagedModel, base_feed: Feed) -> dict[str, float]:
    """Returns the relative error that each matched value of the head has when its inputs are the base's."""
    return {value.name: value.error for value in Isolation(head, feed, base, base_feed).values()}


def on_every_core() -> LoadOptions:
    return LoadOptions(thread_count(), optimise=False)


def slice_bytes(model: StagedModel) -> int:
    """Returns how many bytes of a model's values may be kept at once."""
    return min(_SLICE_BYTES, model.process.limits.memory_bytes // 16)


def item_error(own: Item, base: Item) -> float:
    """Returns the relative error of floats, or the share that differs of anything else. A mismatch is 1."""
    distance = Distance()
    distance.add(own, base)
    if distance.mismatch:
        return 1.0
    if all(map(is_float, arrays_in(base))):
        return distance.relative_error
    return 1 - distance.agreed / distance.judged if distance.judged else 0.0


def as_dtype(array: Array, dtype: np.dtype[np.generic]) -> Array:
    """Converts between float types. A mask's lowest float32 does not become an infinity in float16."""
    if dtype.itemsize < array.dtype.itemsize:
        largest = LARGEST_FLOAT[dtype.name]
        array = np.where(np.isfinite(array), array.clip(-largest, largest), array)
    return np.asarray(array).astype(dtype, copy=False)


class Isolation:
    """Its methods raise RuntimeFailure."""

    def __init__(self, head: StagedModel, feed: Feed, base: StagedModel, base_feed: Feed) -> None:
        require_time_to_match(head)
        self._head, self._feed = head, feed
        self._base, self._base_feed = base, base_feed
        self._producers = Dataflow(head.report).main_producers
        self._candidates = match_values(base.report, head.report)
        self._shapes = self._real_shapes() if self._candidates else {}
        self.value_bytes = sum(4 * math.prod(shape) for shape in self._shapes.values())

    def values(self, only: Collection[str] | None = None) -> Iterator[IsolatedValue]:
        """Yields the matched float values, or only those named, in execution order."""
        for names in self._slices([name for name in self._candidates if only is None or name in only]):
            yield from self._measure(names)

    def other_outputs(self) -> dict[str, float]:
        """Returns the error of each output that `values` left out, as it is no float or has another shape."""
        paired = pair_across_precision(self._base.report.summary.outputs, self._head.report.summary.outputs)
        base_names = {
            new: old
            for old, new in paired.items()
            if new in self._producers and not self._candidates.get(new)
        }
        if not base_names:
            return {}
        options = self._base_values(self._read_from_before(list(base_names)))
        with self._load_cut(options, list(base_names)) as session:
            own = session.run(self._replaced_feed(options))
        expected = self._run_base(list(base_names.values()))
        return {new: item_error(own[new], expected[old]) for new, old in base_names.items()}

    def _slices(self, all_names: list[str]) -> Iterator[list[str]]:
        names: list[str] = []
        size = 0
        for name in all_names:
            own_size = 4 * math.prod(self._shapes[name])
            if names and size + own_size > slice_bytes(self._head):
                yield names
                names, size = [], 0
            names.append(name)
            size += own_size
        if names:
            yield names

    def _measure(self, names: list[str]) -> list[IsolatedValue]:
        options = self._base_values([*names, *self._read_from_before(names)])
        names = [name for name in names if name in options]
        if not names:
            return []
        with self._load_cut(options, [name + _OWN for name in names]) as session:
            for _ in range(_MOST_PASSES):
                computed, has_changed = session.run(self._replaced_feed(options)), False
                own = {name: self._as_real(name, computed[name + _OWN]) for name in names}
                for name in names:
                    best = _closest(own[name], options[name])
                    for each in (options[name], self._candidates[name]):
                        _move_to_front(each, best)
                    has_changed = has_changed or best > 0
                if not has_changed:
                    break
        return [
            IsolatedValue(
                name,
                self._candidates[name][0],
                array,
                options[name][0],
                _error(_distance(array, options[name][0])),
            )
            for name, array in own.items()
        ]

    def _as_real(self, name: str, array: Array) -> Array:
        quantization = output_quantization(self._producers[name])
        return quantization.dequantize(array) if quantization else array

    def _load_cut(self, options: dict[str, list[Array]], outputs: list[str]) -> RemoteSession:
        proto = self._head.editable()
        self._cut(proto.graph, options)
        keep_only(proto.graph, outputs)
        return self._head.load_edited(proto, on_every_core())

    def _replaced_feed(self, options: dict[str, list[Array]]) -> Feed:
        return self._feed | {name: self._as_head_type(name, each[0]) for name, each in options.items()}

    def _run_base(self, names: list[str]) -> Feed:
        if not names:
            return {}
        proto = self._base.editable()
        keep_only(proto.graph, list(dict.fromkeys(names)))
        with self._base.load_edited(proto, on_every_core()) as session:
            return session.run(self._base_feed)

    def _dtype(self, name: str) -> np.dtype[np.generic]:
        value = next(value for value in self._producers[name].outputs if value.name == name)
        return numpy_dtype(name, value.dtype)

    def _as_head_type(self, name: str, array: Array) -> Array:
        if quantization := output_quantization(self._producers[name]):
            return quantization.quantize(array)
        return as_dtype(array, self._dtype(name))

    def _real_shapes(self) -> dict[str, tuple[int, ...]]:
        proto = self._head.editable()
        nodes = []
        for node in proto.graph.node:
            shaped = [name for name in node.output if name in self._candidates]
            nodes += [node, *(helper.make_node("Shape", [name], [name + _SHAPE]) for name in shaped)]
        set_nodes(proto.graph, nodes)
        import_default_domain(proto)
        keep_only(proto.graph, [name + _SHAPE for name in self._candidates])
        with self._head.load_edited(proto, on_every_core()) as session:
            shapes = session.run(self._feed)
        return {name: tuple(shapes[name + _SHAPE].tolist()) for name in self._candidates}

    def _read_from_before(self, names: list[str]) -> list[str]:
        """Returns the matched values of earlier slices that these are computed from."""
        needed, found = set(names), set()
        for node in reversed(self._head.editable().graph.node):
            if needed.intersection(node.output):
                read = names_read(node)
                matched = {name for name in read if self._candidates.get(name)}
                found |= matched
                needed |= read - matched
        return sorted(found.difference(names))

    def _base_values(self, names: list[str]) -> dict[str, list[Array]]:
        """Returns the values of each name's candidates, and forgets the candidates of another shape."""
        values = self._run_base([each for name in names for each in self._candidates[name]])
        for name in names:
            self._candidates[name] = [
                each for each in self._candidates[name] if values[each].shape == self._shapes[name]
            ]
        return {
            name: [values[each] for each in self._candidates[name]]
            for name in names
            if self._candidates[name]
        }

    def _cut(self, graph: GraphProto, replaced: dict[str, list[Array]]) -> None:
        """Turns each replaced value into an input, and gives what its node computes another name."""
        for node in graph.node:
            for slot, name in enumerate(node.output):
                if name in replaced:
                    node.output[slot] = name + _OWN
        for name in replaced:
            code = helper.np_dtype_to_tensor_dtype(self._dtype(name))
            graph.input.append(helper.make_tensor_value_info(name, code, self._shapes[name]))
        del graph.value_info[:]


def _move_to_front(items: list[Any], index: int) -> None:
    items.insert(0, items.pop(index))


def thinned(array: Array) -> Array:
    """Returns evenly spaced elements of a large array, and all of a small one."""
    return array.ravel()[:: array.size // _SAMPLED_ELEMENTS | 1]


def _closest(own: Array, options: list[Array]) -> int:
    """Returns which candidate the value stands for.

    Direction decides, since a value that is ten times too large is still the same value.
    """
    if len(options) == 1:
        return 0
    distances = [_distance(thinned(own), thinned(option)) for option in options]
    angles = [1.0 if each.mismatch else 1 - each.cosine for each in distances]
    alike = [index for index, angle in enumerate(angles) if angle <= 1.5 * min(angles) + 1e-9]
    return min(alike, key=lambda index: _error(distances[index]))


def _error(distance: Distance) -> float:
    """A value that cannot be compared, as it has NaN where the base has none, counts as wholly wrong."""
    return 1.0 if distance.mismatch else distance.relative_error


def _distance(own: Array, base: Array) -> Distance:
    if own.shape == base.shape and base.size and base.min() <= _MASK_LEVEL:
        is_masked = (own <= _MASK_LEVEL) & (base <= _MASK_LEVEL)
        own, base = own[~is_masked], base[~is_masked]
    distance = Distance()
    distance.add(own.ravel(), base.ravel())
    return distance


def require_time_to_match(head: StagedModel) -> None:
    if len(head.report.nodes) * _SECONDS_TO_MATCH_A_NODE > head.process.seconds_left():
        raise RuntimeFailure("The time left is too short for so many nodes.", "unsupported")
