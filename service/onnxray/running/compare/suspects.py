"""Name the nodes that introduce the error between two models."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
from onnx import GraphProto, helper

from onnxray.modelfile.editing import import_default_domain, keep_only, names_read, set_nodes
from onnxray.report import Report
from onnxray.report.dtypes import LARGEST_FLOAT
from onnxray.report.graph import Node
from onnxray.report.runs import NodeError, Suspect
from onnxray.running.compare.matching import match_values, output_quantization
from onnxray.running.compare.outputs import Distance
from onnxray.running.dataflow import Dataflow
from onnxray.running.inputs.given import numpy_dtype
from onnxray.running.node_names import node_label
from onnxray.running.runtimes.base import Array, Feed, RuntimeFailure
from onnxray.running.session.staging import StagedModel

# Measure the error that each value of a model adds by itself.
#
# Error spreads, so the node that is furthest off is seldom the cause. Instead the head runs with every matched
# value replaced, for its readers, by the base's. Each value then shows only the error added since the last replaced
# ones. The graph is taken in slices, so that only one slice's values are in memory.


_SLICE_BYTES = 192 * 2**20  # Of the head's values. About four times as much is held at once.
_MASK_LEVEL = -1e4
_SECONDS_TO_MATCH_A_NODE = 5e-4  # Generous: the matching cannot be interrupted.
_OWN, _SHAPE = "/onnxray_own", "/onnxray_shape"


def isolated_errors(head: StagedModel, feed: Feed, base: StagedModel, base_feed: Feed) -> dict[str, float]:
    """Returns the relative error that each matched value of the head has when its inputs are the base's."""
    if len(head.report.nodes) * _SECONDS_TO_MATCH_A_NODE > head.process.seconds_left():
        raise RuntimeFailure("The time left is too short for so many nodes.", "unsupported")
    isolation = _Isolation(head, feed, base, base_feed)
    errors: dict[str, float] = {}
    for names in isolation.slices():
        errors |= isolation.errors(names)
    return errors


class _Isolation:
    def __init__(self, head: StagedModel, feed: Feed, base: StagedModel, base_feed: Feed) -> None:
        self._head, self._feed = head, feed
        self._base, self._base_feed = base, base_feed
        self._producers = Dataflow(head.report).main_producers
        self._candidates = match_values(base.report, head.report)
        if not self._candidates:
            raise RuntimeFailure("The two models have no float values in common.", "unsupported")
        self._shapes = self._real_shapes()

    def slices(self) -> Iterator[list[str]]:
        most = min(_SLICE_BYTES, self._head.process.limits.memory_bytes // 16)
        names: list[str] = []
        size = 0
        for name in self._candidates:
            own_size = 4 * math.prod(self._shapes[name])
            if names and size + own_size > most:
                yield names
                names, size = [], 0
            names.append(name)
            size += own_size
        yield names

    def errors(self, names: list[str]) -> dict[str, float]:
        options = self._base_values([*names, *self._read_from_before(names)])
        names = [name for name in names if name in options]
        if not names:
            return {}
        proto = self._head.editable()
        self._cut(proto.graph, options)
        keep_only(proto.graph, [name + _OWN for name in names])
        with self._head.load_edited(proto) as session:
            for _ in range(2):
                replacements = {name: self._as_head_type(name, each[0]) for name, each in options.items()}
                computed = session.run(self._feed | replacements)
                errors, has_changed = {}, False
                for name in names:
                    own = computed[name + _OWN]
                    if quantization := output_quantization(self._producers[name]):
                        own = quantization.dequantize(own)
                    best, errors[name] = _closest(own, options[name])
                    for each in (options[name], self._candidates[name]):
                        _move_to_front(each, best)
                    has_changed = has_changed or best > 0
                if not has_changed:
                    break
        return errors

    def _dtype(self, name: str) -> np.dtype[np.generic]:
        value = next(value for value in self._producers[name].outputs if value.name == name)
        return numpy_dtype(name, value.dtype)

    def _as_head_type(self, name: str, array: Array) -> Array:
        if quantization := output_quantization(self._producers[name]):
            return quantization.quantize(array)
        dtype = self._dtype(name)
        if dtype.itemsize < array.dtype.itemsize:
            # A mask's lowest float32 must not become an infinity in float16.
            largest = LARGEST_FLOAT[dtype.name]
            array = np.where(np.isfinite(array), array.clip(-largest, largest), array)
        return np.asarray(array).astype(dtype, copy=False)

    def _real_shapes(self) -> dict[str, tuple[int, ...]]:
        proto = self._head.editable()
        nodes = []
        for node in proto.graph.node:
            shaped = [name for name in node.output if name in self._candidates]
            nodes += [node, *(helper.make_node("Shape", [name], [name + _SHAPE]) for name in shaped)]
        set_nodes(proto.graph, nodes)
        import_default_domain(proto)
        keep_only(proto.graph, [name + _SHAPE for name in self._candidates])
        with self._head.load_edited(proto) as session:
            shapes = session.run(self._feed)
        return {name: tuple(shapes[name + _SHAPE].tolist()) for name in self._candidates}

    def _read_from_before(self, names: list[str]) -> list[str]:
        """Returns the matched values of earlier slices that these are computed from."""
        needed, found = set(names), set()
        for node in reversed(self._head.editable().graph.node):
            if needed.intersection(node.output):
                read = names_read(node)
                found |= read & self._candidates.keys()
                needed |= read - self._candidates.keys()
        return sorted(found.difference(names))

    def _base_values(self, names: list[str]) -> dict[str, list[Array]]:
        """Returns the values of each name's candidates, and forgets the candidates of another shape."""
        proto = self._base.editable()
        keep_only(proto.graph, list(dict.fromkeys(each for name in names for each in self._candidates[name])))
        if not proto.graph.output:
            return {}
        with self._base.load_edited(proto) as session:
            values = session.run(self._base_feed)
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


def _closest(own: Array, options: list[Array]) -> tuple[int, float]:
    """Returns which candidate the value stands for, and its relative error.

    Direction decides, since a value that is ten times too large is still the same value. One that cannot be
    compared, as it has NaN where the base has none, counts as wholly wrong.
    """
    distances = [_distance(own, option) for option in options]
    angles = [1.0 if each.mismatch else 1 - each.cosine for each in distances]
    errors = [1.0 if each.mismatch else each.relative_error for each in distances]
    alike = [index for index, angle in enumerate(angles) if angle <= 1.5 * min(angles) + 1e-9]
    best = min(alike, key=errors.__getitem__)
    return best, errors[best]


def _distance(own: Array, base: Array) -> Distance:
    if own.shape == base.shape and base.size and base.min() <= _MASK_LEVEL * 3:
        is_masked = (own <= _MASK_LEVEL) & (base <= _MASK_LEVEL * 3)
        own, base = own[~is_masked], base[~is_masked]
    distance = Distance()
    distance.add(own.ravel(), base.ravel())
    return distance


MOST_SUSPECTS = 20
_MOST_NODE_ERRORS = 2000
_SMALLEST_ERROR = 1e-5


def is_retrained(base: Report, head: Report) -> bool:
    """Returns whether the same kind of weights nearly all hold other values, so that every layer is to blame."""
    base_weights, head_weights = (
        [each for each in report.tensors if each.parameters >= 64] for report in (base, head)
    )
    if len(head_weights) < 8 or {each.dtype for each in base_weights} != {
        each.dtype for each in head_weights
    }:
        return False
    if head.structure.quantization.scheme is not None:
        return False  # Quantizing again changes every weight too.
    layouts = Counter(tuple(each.shape) for each in base_weights)
    hashes = {each.hash for each in base_weights}
    changed = [each for each in head_weights if each.hash not in hashes and layouts[tuple(each.shape)]]
    return len(changed) > 0.9 * len(head_weights)


def find_suspects(
    head: StagedModel, feed: Feed, base: StagedModel, base_feed: Feed
) -> tuple[list[Suspect], list[NodeError]]:
    """Returns the suspects, and the error of every measured node, each worst first. Raises RuntimeFailure."""
    errors = isolated_errors(head, feed, base, base_feed)
    flow = Dataflow(head.report)
    # Where both are random, two draws differ and nobody is to blame.
    random_ids = {node.id for node in flow.random_nodes} if Dataflow(base.report).random_nodes else set()
    blamed: dict[int, Suspect] = {}
    for name, error in sorted(errors.items(), key=lambda entry: -entry[1]):
        if len(blamed) == _MOST_NODE_ERRORS:
            break
        stretch = _stretch(head.report, flow.main_producers[name], errors)
        if random_ids.isdisjoint(stretch):
            # The costliest is to blame, such as the MatMulInteger before a Cast and a Mul.
            node = max(stretch.values(), key=lambda node: (node.macs != 0, node.id))
            blamed.setdefault(node.id, Suspect(node.id, node_label(node), node.op_type, node.module, error))
    suspects = [each for each in blamed.values() if each.error >= _SMALLEST_ERROR]
    node_errors = [NodeError(each.node_id, float(f"{each.error:.4g}")) for each in blamed.values()]
    return suspects[:MOST_SUSPECTS], node_errors


def _stretch(report: Report, producer: Node, measured: dict[str, float]) -> dict[int, Node]:
    """Returns, by id, the nodes that compute a value from the measured values before it."""
    stretch, pending = {producer.id: producer}, [producer]
    while pending and len(stretch) < 50:
        for value in pending.pop().inputs:
            is_own = value.name not in measured and value.constant != "always"
            if is_own and value.producer is not None and value.producer not in stretch:
                stretch[value.producer] = report.node(value.producer)
                pending.append(stretch[value.producer])
    return stretch
