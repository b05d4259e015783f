"""Infer each distinct call once: real graphs repeat themselves about tenfold."""

from operator import attrgetter

from msgspec import Struct
from msgspec.structs import replace
from onnx.defs import OpSchema

from onnxray.analysis.operators.checks import GATHERING, index_problem
from onnxray.analysis.operators.inference import Gap, constant_level, has_free_rank, infer, static_level
from onnxray.analysis.operators.known import (
    ALWAYS,
    CARRIED_ELEMENTS,
    NEVER,
    WHEN_FIXED,
    Call,
    Interner,
    Known,
)
from onnxray.analysis.operators.schemas import find_schema
from onnxray.analysis.reading.payloads import PayloadReader, Stored
from onnxray.analysis.tracing.folding import Folder
from onnxray.analysis.tracing.trace import Step
from onnxray.report.base import DEFAULT_DOMAIN, Json
from onnxray.report.graph import MAX_LISTED_ELEMENTS, Node

_KEY_OF = attrgetter("key")
# Operators that often have small weights, and whose outputs' shapes follow from their inputs' shapes alone.
_SHAPED_BY_SHAPES = frozenset(
    "Add Sub Mul Div Pow PRelu Clip Conv Gemm BatchNormalization InstanceNormalization LayerNormalization "
    "QuantizeLinear DequantizeLinear ConvInteger MatMulInteger QLinearConv QLinearMatMul".split()
)


class Inferred(Struct, gc=False):
    signature: int
    schema: OpSchema | None
    attributes: dict[str, Json]
    outputs: list[Known]
    gap: Gap | None


class Memo:
    """Lives for one analysis."""

    def __init__(self, reader: PayloadReader) -> None:
        self.intern = Interner()
        self.unknown = self.intern(Known(), NEVER, NEVER)
        self._reader = reader
        self._folder = Folder(reader)
        self._inferred: dict[object, Inferred] = {}
        self._stored: dict[object, Known] = {}
        self._signatures = 0

    def new_signature(self) -> int:
        self._signatures += 1
        return self._signatures - 1

    def stored(self, stored: Stored) -> Known:
        record = stored.record
        # Small biases would only make equal calls look different.
        is_float = stored.values.dtype is None or stored.values.dtype.is_float
        is_small = stored.elements <= (MAX_LISTED_ELEMENTS if is_float else CARRIED_ELEMENTS)
        key = (
            record.dtype,
            (record.hash or stored.values.proto.SerializeToString()) if is_small else None,
            *record.shape,
        )
        known = self._stored.get(key)
        if known is None:
            shape = tuple(size if size >= 0 else None for size in record.shape)
            data = stored.array(self._reader) if is_small else None
            known = self._stored[key] = self.intern(Known(record.dtype, shape, data), ALWAYS, ALWAYS)
        return known

    def infer(self, step: Step, inputs: list[Known | None]) -> Inferred:
        """Infer a step from its own inputs, computing large constants if its shape depends on them."""
        inferred = self.infer_at(step, inputs)
        if inferred.gap and inferred.gap.reason == "data_dependent":
            return self._after_folding(step, inferred)
        return inferred

    def infer_at(self, step: Step, inputs: list[Known | None]) -> Inferred:
        """Infer a step's node from any inputs."""
        source, attributes = step.source, step.attributes
        if source.op_type == "Constant" and len(attributes) == 1 and attributes[0].stored:
            return self._constant(step, attributes[0].stored)
        key = (
            source.op_type,
            source.domain,
            step.node.opset,
            *map(_KEY_OF, attributes),
            *inputs,
            *map(bool, source.outputs),
        )
        inferred = self._inferred.get(key)
        if inferred is None:
            inferred = self._inferred[key] = self._infer_new(step, inputs)
        is_gather = source.op_type in GATHERING and not inferred.gap
        if is_gather and (problem := _stored_index_problem(step, inputs)):
            return replace(inferred, signature=self.new_signature(), gap=Gap("invalid", problem))
        return inferred

    def _infer_new(self, step: Step, inputs: list[Known | None]) -> Inferred:
        node = step.node
        if _has_idle_values(node, inputs):
            # Each layer has its own scales and biases, which would hide that the layers are alike.
            bare = [known and self._without_values(known) for known in inputs]
            return replace(self.infer_at(step, bare), signature=self.new_signature())
        step.schema = find_schema(node.domain, node.op_type, node.opset)
        call = step.call(inputs)
        outputs, gap = infer(call)
        values = {attribute.name: attribute.value for attribute in step.attributes}
        return Inferred(self.new_signature(), step.schema, values, self._settled(call, outputs, gap), gap)

    def _without_values(self, known: Known) -> Known:
        if known.data is None:
            return known
        return self.intern(known.without_data(), known.constant, known.static, free_rank=known.free_rank)

    def _constant(self, step: Step, stored: Stored) -> Inferred:
        known, attribute = self.stored(stored), step.attributes[0]
        key = (known, step.node.opset, attribute.name, len(step.source.outputs))
        if key not in self._inferred:
            schema = find_schema(step.node.domain, "Constant", step.node.opset)
            self._inferred[key] = Inferred(self.new_signature(), schema, {}, [known] * key[-1], None)
        shared = self._inferred[key]
        return Inferred(
            shared.signature, shared.schema, {attribute.name: attribute.value}, shared.outputs, None
        )

    def _after_folding(self, step: Step, inferred: Inferred) -> Inferred:
        step.schema = inferred.schema
        outputs = self._folder.infer_again(step)
        if outputs is None or not all(known.complete for known in outputs):
            return inferred
        small = [
            known
            if (known.elements or 0) <= CARRIED_ELEMENTS
            else replace(known, data=None, placeholders=None)
            for known in outputs
        ]
        level = min(edge.known.constant or WHEN_FIXED for edge in step.inputs if edge)
        outputs = [
            self.intern(each, each.constant, min(each.static, level))
            for each in self._settled(step.call(), small, None)
        ]
        return replace(inferred, signature=self.new_signature(), outputs=outputs, gap=None)

    def _settled(self, call: Call, outputs: list[Known], gap: Gap | None) -> list[Known]:
        constant = NEVER if gap and gap.reason == "unknown_operator" else constant_level(call)
        free_rank = has_free_rank(call)
        return [
            self.intern(known, constant, static_level(call, known), free_rank=free_rank) for known in outputs
        ]


def _has_idle_values(node: Node, inputs: list[Known | None]) -> bool:
    """Whether some inputs have known values that cannot matter, since another is too large to compute with."""
    if node.op_type not in _SHAPED_BY_SHAPES or node.domain != DEFAULT_DOMAIN:
        return False
    given = list(filter(None, inputs))
    without_values = [known for known in given if known.data is None]
    return len(without_values) < len(given) and any(
        (known.elements or 0) > CARRIED_ELEMENTS for known in without_values
    )


def _stored_index_problem(step: Step, inputs: list[Known | None]) -> str | None:
    """Indices too many to carry along are checked by their least and greatest."""
    indices = step.inputs[1] if len(step.inputs) == 2 and step.node.domain == DEFAULT_DOMAIN else None
    if indices is None or indices.stored is None or indices.known.data is not None:
        return None
    statistics = indices.stored.record.statistics
    if statistics is None or statistics.min is None or statistics.max is None:
        return None
    return index_problem(step.call(inputs), int(statistics.min), int(statistics.max))
