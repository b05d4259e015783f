"""Cuts a model into slices, each of which is a model that takes the values of those before it, and bisects."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy

from onnx import GraphProto, ModelProto, helper

from onnxray.modelfile.editing import keep_only, names_read, set_nodes
from onnxray.report import Report
from onnxray.report.dtypes import DTYPES, NUMPY_TYPES


def slice_model(proto: ModelProto, report: Report, slice_bytes: int) -> list[ModelProto]:
    """Returns models to run in turn, each with about that many bytes of weights. `proto` is in execution order."""
    types = {
        value.name: DTYPES[value.dtype].code
        for node_id in report.graphs[0].nodes
        for value in report.node(node_id).outputs
        if value.dtype in NUMPY_TYPES  # Only these can be handed from one slice to the next.
    }
    graph = GraphCutter(proto.graph)
    slices = []
    for part in graph.parts(slice_bytes, passable=set(types)):
        piece = deepcopy(proto)
        graph.cut_down(piece.graph, part, types)
        if piece.graph.output:
            slices.append(piece)
    return slices


class SearchTimeError(Exception):
    """A search has used the time that it was given. The run may have more."""


class Bisection:
    """Searches among the cuts of a graph, for so many seconds in all."""

    def __init__(self, seconds: float = math.inf) -> None:
        self._end = time.monotonic() + seconds

    def check_time(self) -> None:
        if time.monotonic() > self._end:
            raise SearchTimeError

    def first(self, count: int, shows_fault: Callable[[int], bool | None]) -> int:
        """Returns the first position below `count` that shows the fault, or else `count`. Raises SearchTimeError.

        A position for which `shows_fault` returns None cannot be judged, and is passed over.
        """
        candidates, first = list(range(count)), count
        while candidates:
            self.check_time()
            middle = (len(candidates) - 1) // 2
            shows = shows_fault(candidates[middle])
            if shows is None:
                del candidates[middle]
            elif shows:
                first, candidates = candidates[middle], candidates[:middle]
            else:
                candidates = candidates[middle + 1 :]
        return first


class GraphCutter:
    """A graph in execution order. A node that reads only weights is repeated in each slice that needs it."""

    def __init__(self, graph: GraphProto) -> None:
        self._nodes = list(graph.node)
        self._outputs = [port.name for port in graph.output]
        self._bytes = {
            tensor.name: math.prod(tensor.dims) * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
            for tensor in graph.initializer
        }
        # For each constant, the weights that it is made of. For each other value, the node that computes it.
        self._weights = {name: {name} for name in self._bytes}
        self._producers: dict[str, int] = {}
        self._last_readers: dict[str, int] = {}
        for index, node in enumerate(self._nodes):
            read, outputs = names_read(node), filter(None, node.output)
            self._last_readers |= dict.fromkeys(read, index)
            if read <= self._weights.keys():
                self._weights |= dict.fromkeys(outputs, self._weights_behind(read))
            else:
                self._producers |= dict.fromkeys(outputs, index)
        self.computing = sorted(set(self._producers.values()))  # The nodes that read more than weights.

    def parts(self, slice_bytes: int, passable: set[str]) -> Iterator[range]:
        """Yields the nodes of each slice. One grows past its size while a value cannot be handed on."""
        start = 0
        held: set[str] = set()
        for index in self.computing:
            needed = self._weights_behind(names_read(self._nodes[index]))
            is_full = bool(held and needed - held) and self._size(held | needed) > slice_bytes
            if is_full and passable.issuperset(self._crossing(index)):
                yield range(start, index)
                start, held = index, set()
            held |= needed
        yield range(start, len(self._nodes))

    def cut_down(self, copy: GraphProto, part: range, types: Mapping[str, int]) -> None:
        """Leaves a copy of the graph only one part, with the values that enter and leave it as its ports."""
        others = set(self.computing).difference(part)
        set_nodes(copy, [node for index, node in enumerate(self._nodes) if index not in others])
        leaving = (*self._crossing(part.stop), *self._outputs)
        outputs = [name for name in dict.fromkeys(leaving) if self._producers.get(name, -1) in part]
        if part.start == 0:
            outputs += [name for name in self._outputs if name in self._weights]
        entering = [
            helper.make_tensor_value_info(name, types[name], None) for name in self._crossing(part.start)
        ]
        ports = [deepcopy(port) for port in copy.input] + entering
        del copy.input[:]
        keep_only(copy, outputs)
        read = set(outputs).union(*map(names_read, copy.node))
        copy.input.extend(port for port in ports if port.name in read)

    def _crossing(self, index: int) -> Sequence[str]:
        """Returns the values that are computed before this node, and read by it or by a later one."""
        return [
            name
            for name, producer in self._producers.items()
            if producer < index <= self._last_readers.get(name, -1)
        ]

    def _weights_behind(self, names: set[str]) -> set[str]:
        return {weight for name in names for weight in self._weights.get(name, ())}

    def _size(self, weights: set[str]) -> int:
        return sum(self._bytes[name] for name in weights)
