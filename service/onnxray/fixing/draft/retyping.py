"""Make single nodes compute in another type, with casts around them that cancel between neighbours."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from onnx import TensorProto, defs

from onnxray.analysis.reading.dtypes import Array
from onnxray.fixing.draft.facts import DraftAnalysis
from onnxray.fixing.draft.graphs import (
    RANDOM_OPERATORS,
    graph_of,
    is_used,
    standard_schema,
    stored_tensor,
    subgraphs,
    take_over,
)
from onnxray.fixing.draft.model import Draft
from onnxray.report.dtypes import DTYPES

# The type of these is set by an attribute, or is part of what they mean.
_NEVER_RETYPED = RANDOM_OPERATORS | frozenset(
    "BitCast BitShift CastLike Constant ConstantOfShape EyeLike Shape Size".split()
)
# Half of float16's range, so that a mask can be added to a score and stay finite.
_FLOAT16_MASK = 32752.0
_SMALLEST_FLOAT16 = 2.0**-24

Slots = tuple[list[int], list[int]]  # Of a node's inputs, and of its outputs.


class Retyper:
    def __init__(self, draft: Draft, facts: DraftAnalysis) -> None:
        self._draft = draft
        self._facts = facts
        self._copies: dict[tuple[ir.Value, str], ir.Value] = {}  # Of a value, in another type.

    def slots(self, node: ir.Node, old: str, new: str) -> Slots | None:
        """Returns where the node can exchange one type for the other, or None if it cannot."""
        schema = standard_schema(node, self._draft.opset)
        if schema is None or node.op_type in _NEVER_RETYPED or any(subgraphs(node)):
            return None
        is_quantized = any(mark in node.op_type for mark in ("uantize", "QLinear", "Integer"))
        dtypes = [self._facts.dtype(value) for value in (*node.inputs, *node.outputs) if value and value.name]
        if is_quantized or not all(dtype in DTYPES for dtype in dtypes):
            return None
        wanted = f"tensor({TensorProto.DataType.Name(DTYPES[new].code).lower()})"
        free = {each.type_param_str for each in schema.type_constraints if wanted in each.allowed_type_strs}
        inputs = self._matching(list(node.inputs), schema.inputs, old, free)
        if node.op_type == "Cast":
            outputs = self._matching(list(node.outputs), schema.outputs, old, free)
        else:  # Only a type that an input binds carries over to an output.
            bound = {_parameter(schema.inputs, slot) for slot in inputs}
            outputs = self._matching(list(node.outputs), schema.outputs, old, bound)
        return (inputs, outputs) if inputs or outputs else None

    def retype(self, node: ir.Node, slots: Slots, old: str, new: str) -> None:
        """Nodes must be retyped in execution order. Casts that nothing reads any more are left behind."""
        inputs, outputs = slots
        for slot in inputs:
            value = node.inputs[slot]
            assert value is not None
            node.replace_input_with(slot, self._copy(node, value, new))
        if node.op_type == "Cast" and outputs:
            node.attributes["to"] = ir.AttrInt64("to", DTYPES[new].code)
        for value in [node.outputs[slot] for slot in outputs]:
            if is_used(value):
                back = self._draft.new_node(node, "Cast", [None], {"to": DTYPES[old].code})
                graph_of(node).insert_after(node, back)
                take_over(value, back.outputs[0])
                back.replace_input_with(0, value)
                self._copies[back.outputs[0], new] = value
            value.type = value.shape = None

    def _matching(
        self,
        values: list[ir.Value | None],
        formals: Sequence[defs.OpSchema.FormalParameter],
        old: str,
        free: set[str],
    ) -> list[int]:
        return [
            slot
            for slot, value in enumerate(values)
            if self._facts.dtype(value) == old and _parameter(formals, slot) in free
        ]

    def _copy(self, reader: ir.Node, value: ir.Value, dtype: str) -> ir.Value:
        if (value, dtype) in self._copies:
            return self._copies[value, dtype]
        graph, tensor, producer = graph_of(value), stored_tensor(value), value.producer()
        if tensor is not None:
            name = self._draft.unique_name(f"{value.name}_{dtype}")
            copy = ir.Value(name=name, const_value=self._converted(tensor, dtype))
            graph.register_initializer(copy)
        else:
            cast = self._draft.new_node(reader, "Cast", [value], {"to": DTYPES[dtype].code})
            if producer is None:
                graph.insert_before(graph[0], cast)
            else:
                graph.insert_after(producer, cast)
            copy = cast.outputs[0]
        self._copies[value, dtype] = copy
        return copy

    def _converted(self, tensor: ir.TensorProtocol, dtype: str) -> ir.TensorProtocol:
        """A large weight is converted and written once, however many rounds a search takes."""
        weights = self._draft.weights
        if not isinstance(tensor, ir.ExternalTensor):
            return weights.tensor(converted(weights.array(tensor), dtype))
        key = str(tensor.location), tensor.offset, tensor.dtype, tensor.shape.numpy(), dtype
        if key not in weights.conversions:
            weights.conversions[key] = weights.tensor(converted(weights.array(tensor), dtype))
        return weights.conversions[key]


def converted(array: Array, dtype: str) -> Array:
    """Returns the array in a narrower type, in which "as large as possible" keeps that meaning."""
    numpy_type = DTYPES[dtype].numpy
    if numpy_type.kind == "i" and array.dtype.kind == "i" and numpy_type.itemsize < array.itemsize:
        array = array.clip(np.iinfo(numpy_type).min, np.iinfo(numpy_type).max)
    elif dtype == "float16":
        if (is_too_large := np.abs(array) > np.finfo(np.float16).max).any():
            array = np.where(is_too_large & np.isfinite(array), np.sign(array) * _FLOAT16_MASK, array)
        if array.size == 1 and 0 < abs(array.item()) < _SMALLEST_FLOAT16:  # An epsilon must not become 0.
            array = np.sign(array) * _SMALLEST_FLOAT16
    return np.asarray(array).astype(numpy_type)


def _parameter(formals: Sequence[defs.OpSchema.FormalParameter], slot: int) -> str:
    return formals[min(slot, len(formals) - 1)].type_str if formals else ""
