"""The shape arithmetic that ONNX Runtime removes although the sizes are dynamic.

It stores a Reshape's computed shape if 0 (the input's size on that axis) and one -1 (the rest) can express it,
and then folds whatever that has made constant.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

from onnxray.analysis.tracing.trace import Trace
from onnxray.analysis.uses.loaded_shapes import FreeShapes
from onnxray.analysis.uses.products import Readers
from onnxray.report.graph import Node, Value

_PASSES = 10  # Of its optimizers. The sizes that a stored shape brings back are seen only in the next.


class StoredShapes:
    def __init__(
        self,
        trace: Trace,
        nodes: Sequence[Node],
        readers: Readers,
        graph_outputs: set[int | None],
        passed_on: Mapping[int | None, Value],
    ) -> None:
        """`passed_on` has what each node that is dropped for changing nothing gives, by its id."""
        self._trace = trace
        self._nodes = nodes
        self._readers = readers
        self._graph_outputs = graph_outputs
        self._passed_on = passed_on
        self._folded: set[int] = set()
        self._shapes: dict[int, list[int]] = {}
        self._loaded = FreeShapes(trace.graphs[0])

    def follow(self, *, finds_sized: bool) -> tuple[set[int], set[int]]:
        """Returns the ids of the needless nodes and, if asked, of those whose shapes turn out to be fixed."""
        shared = self._shared_concats()
        pending = {
            node.id: concat
            for node in self._nodes
            if node.op_type == "Reshape" and not node.attributes.get("allowzero")
            if (concat := self._source(node, 1, "Concat"))
            and _is_arithmetic(concat)
            and concat.id not in shared
        }
        sized: set[int] = set()
        for _ in range(_PASSES):
            count = len(self._folded)
            self._loaded.restart(dict(self._shapes), set(self._folded))
            for node in self._nodes:
                if node.id in pending and self._stores(node, pending[node.id]):
                    del pending[node.id]
                if self._folded and _is_arithmetic(node) and all(map(self._is_constant, node.inputs)):
                    self._folded.add(node.id)
                elif finds_sized and node.graph == 0 and self._is_sized(node):
                    (self._folded if node.op_type == "Shape" else sized).add(node.id)
            if len(self._folded) == count or not (pending or finds_sized):
                break
        return self._with_unread(), sized

    def _is_sized(self, node: Node) -> bool:
        free = [value for value in (*node.inputs, *node.outputs) if value.name and value.static != "always"]
        return bool(free) and all(map(self._loaded.is_fixed, free))

    def _with_unread(self) -> set[int]:
        """Returns the ids of the nodes that are folded, or that compute nothing but what such nodes read."""
        removed = set(self._folded)
        pending = [value for node_id in removed for value in self._nodes[node_id].inputs]
        while pending:
            producer = pending.pop().producer
            if producer is None or producer in removed or producer in self._graph_outputs:
                continue
            if all(reader.id in removed for reader in self._readers[producer]):
                removed.add(producer)
                pending += self._nodes[producer].inputs
        return removed

    def _shared_concats(self) -> set[int]:
        """Returns those that have several readers, once nodes that compute the same have been merged."""
        first_by_call: dict[object, int] = {}
        originals: dict[int | None, int] = {}

        def identity(value: Value) -> object:
            value = self._original(value)
            if value.constant == "always" and value.value is not None:
                return value.dtype, len(value.shape or ()), *value.value
            return (originals[value.producer], value.slot) if value.producer in originals else value.name

        arithmetic = list(filter(_is_arithmetic, self._nodes))
        for node in arithmetic:
            settings = (attribute.key for attribute in self._trace.steps[node.id].attributes)
            call = (node.graph, node.op_type, *settings, *map(identity, node.inputs))
            originals[node.id] = first_by_call.setdefault(call, node.id)
        concats = [node.id for node in arithmetic if node.op_type == "Concat"]
        reads: Counter[int] = Counter()
        for node_id in concats:
            reads[originals[node_id]] += len(self._readers.get(node_id, ())) + (
                node_id in self._graph_outputs
            )
        return {node_id for node_id in concats if reads[originals[node_id]] > 1}

    def _stores(self, reshape: Node, concat: Node) -> bool:
        """Stores the Reshape's shape if it can, and returns whether it did."""
        shape: list[int] = []
        for position, part in enumerate(concat.inputs):
            if self._is_constant(part) and part.value is not None:
                shape += [size for size in part.value if isinstance(size, int)]
            elif part.shape == [1]:
                unsqueeze = self._source(concat, position, "Unsqueeze")
                shape.append(0 if self._copies_size(unsqueeze, reshape.inputs[0], len(shape)) else -1)
            else:
                return False
            if shape.count(-1) > 1:
                return False
        self._shapes[reshape.id] = shape
        self._folded.update({concat.id, reshape.inputs[1].producer or concat.id})
        return True

    def _copies_size(self, unsqueeze: Node | None, data: Value, axis: int) -> bool:
        gather = self._source(unsqueeze, 0, "Gather")
        shape = self._source(gather, 0, "Shape")
        if gather is None or shape is None or not shape.inputs or any(shape.attributes.values()):
            return False
        if [value.value for value in gather.inputs[1:]] != [[axis]]:
            return False
        measured = shape.inputs[0]
        if self._original(measured).name == self._original(data).name:
            return True
        size = self._loaded.size(measured, axis)
        return size is not None and size == self._loaded.size(data, axis)

    def _is_constant(self, value: Value) -> bool:
        return not value.name or value.constant == "always" or value.producer in self._folded

    def _original(self, value: Value) -> Value:
        return self._passed_on.get(value.producer, value)

    def _source(self, node: Node | None, position: int, op_type: str) -> Node | None:
        if node is None or position >= len(node.inputs):
            return None
        producer = self._original(node.inputs[position]).producer
        source = None if producer is None else self._nodes[producer]
        return source if source and source.op_type == op_type else None


def _is_arithmetic(node: Node) -> bool:
    return bool(node.outputs) and node.outputs[0].constant == "when_fixed"
