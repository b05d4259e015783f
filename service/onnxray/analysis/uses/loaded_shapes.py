"""Shapes as ONNX Runtime knows them when it loads a model: by ONNX's own inference, which knows less than the trace."""

from collections.abc import Container, Mapping, Sequence

import numpy as np
from onnx import TypeProto, helper

from onnxray.analysis.operators.known import ALWAYS, InvalidNodeError, Known
from onnxray.analysis.operators.shapes.standard import inferred_types
from onnxray.analysis.reading.dtypes import describe_type
from onnxray.analysis.tracing.trace import Edge, Step, TracedGraph
from onnxray.report.compatibility import QUANTIZERS
from onnxray.report.dtypes import DTYPES
from onnxray.report.graph import Value

LoadedShape = tuple[int | str | None, ...]  # A free axis has its name, for as long as inference carries that.


def loaded_shapes(
    step: Step,
    shapes: Sequence[LoadedShape | None],
    folded: Sequence[bool],
    stored_shape: list[int] | None = None,
) -> list[LoadedShape | None]:
    """Returns the shapes of the outputs, from those of the inputs that differ from the trace.

    `folded` says of each input whether its elements are known. A Reshape may have a `stored_shape`.
    """
    unknown: list[LoadedShape | None] = [None] * len(step.source.outputs)
    if step.node.op_type in QUANTIZERS:  # ONNX has no inference for ONNX Runtime's own.
        return [*shapes[:1], *unknown][: len(unknown)]
    if step.schema is None or step.graphs:
        return unknown
    inputs = [
        _as_loaded(edge, shape, is_folded=is_folded) if edge else None
        for edge, shape, is_folded in zip(step.inputs, shapes, folded, strict=True)
    ]
    if stored_shape is not None:
        inputs[1] = Known("int64", (len(stored_shape),), np.array(stored_shape, np.int64))
    try:
        types = inferred_types(step.call(inputs), step.schema)
    except InvalidNodeError:
        return unknown
    return list(map(_described, types))


def with_declared(shape: LoadedShape | None, declared: TypeProto | None) -> LoadedShape | None:
    """An inferred length outranks what the graph declares, which outranks an inferred name."""
    given = _described(declared)
    if shape is None or given is None or len(shape) != len(given):
        return given if shape is None else shape
    return tuple(
        own if isinstance(own, int) else other or own for own, other in zip(shape, given, strict=True)
    )


def _as_loaded(edge: Edge, shape: LoadedShape | None, *, is_folded: bool) -> Known:
    known = edge.known
    if known.shape is None or is_folded:
        return known
    if shape is not None and known.dtype in DTYPES:
        return Known(known.dtype, tensor_type=helper.make_tensor_type_proto(DTYPES[known.dtype].code, shape))
    return Known(known.dtype, known.shape if known.static == ALWAYS else (None,) * len(known.shape))


class FreeShapes:
    """The main graph's shapes that depend on free dimensions. A name is lost at the first shape that is computed."""

    def __init__(self, graph: TracedGraph) -> None:
        self._graph = graph
        self._declared = graph.source.declared
        self._inferred: dict[object, list[LoadedShape | None]] = {}
        self.restart({}, ())

    def restart(self, stored_shapes: Mapping[int, list[int]], folded: Container[int | None]) -> None:
        """Infers anew, with the shapes that Reshapes were given and the nodes that were folded, both by id."""
        self._stored_shapes = stored_shapes
        self._folded = folded
        self._pending = self._graph.steps[::-1]
        self._shapes = {port.name: _described(port.type) for port in self._graph.source.inputs}

    def size(self, value: Value, axis: int) -> int | str | None:
        """Returns the length or the name of an axis, or None if neither is known."""
        shape = self._shape(value)
        return shape[axis] if shape and axis < len(shape) else None

    def is_fixed(self, value: Value) -> bool:
        shape = self._shape(value)
        return shape is not None and all(isinstance(size, int) for size in shape)

    def _shape(self, value: Value) -> Sequence[int | str | None] | None:
        while self._pending and value.producer is not None and self._pending[-1].node.id <= value.producer:
            self._follow(self._pending.pop())
        return value.shape if value.static == "always" else self._shapes.get(value.name)

    def _follow(self, step: Step) -> None:
        node = step.node
        if not node.outputs or node.outputs[0].static == "always":
            return
        shapes = [self._shapes.get(name) for name in step.source.inputs]
        folded = [value.constant == "always" or value.producer in self._folded for value in node.inputs]
        stored = self._stored_shapes.get(node.id)
        key = (step.signature, *shapes, *folded, *(stored or ()))
        if key not in self._inferred:
            self._inferred[key] = loaded_shapes(step, shapes, folded, stored)
        for name, shape in zip(step.source.outputs, self._inferred[key], strict=True):
            self._shapes[name] = (
                with_declared(shape, self._declared[name]) if name in self._declared else shape
            )


def _described(proto: TypeProto | None) -> LoadedShape | None:
    shape = describe_type(proto)[1] if proto else None
    return None if shape is None else tuple(shape)
