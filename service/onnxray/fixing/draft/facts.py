"""What an analysis of a draft says of its nodes and values. An edit outdates it for what the edit touches."""

import math
from collections.abc import Iterable
from functools import cached_property

import onnx_ir as ir
from onnx import ModelProto, TensorShapeProto, shape_inference

from onnxray.fixing.draft.graphs import name_of, stored_tensor
from onnxray.modelfile.editing import all_graphs
from onnxray.report import Report
from onnxray.report.compatibility import OperatorUse
from onnxray.report.dtypes import DTYPES, DTYPES_BY_CODE
from onnxray.report.graph import Statistics, Value
from onnxray.text.cleaning import clean_text


class DraftAnalysis:
    def __init__(self, report: Report, proto: ModelProto, nodes: list[ir.Node]) -> None:
        self._proto = proto
        self.report = report
        self._ids = {node.name: node.id for node in report.nodes}
        self._nodes = {clean_text(name_of(node)): node for node in nodes}
        self._values = {value.name: value for graph in report.graphs[:1] for value in graph.inputs}
        for node in report.nodes:
            self._values |= {value.name: value for value in (*node.inputs, *node.outputs)}

    def nodes(self, node_ids: Iterable[int]) -> list[ir.Node]:
        """Returns the draft's nodes with these ids, leaving out those inside functions."""
        listed = self.report.nodes
        return [self._nodes[listed[node_id].name] for node_id in node_ids if node_id < len(listed)]

    def use(self, node: ir.Node) -> OperatorUse | None:
        uses, node_id = self.report.operator_uses, self._ids.get(clean_text(name_of(node)))
        return None if node_id is None else uses.uses[uses.by_node[node_id]]

    def value(self, value: ir.Value) -> Value:
        known = self._values.get(clean_text(name_of(value)))
        if known is None and (tensor := stored_tensor(value)) is not None:
            dtype = DTYPES_BY_CODE[tensor.dtype.value].name
            return Value("", dtype, list(tensor.shape.numpy()), constant="always", static="always")
        return known or Value("")

    def dtype(self, value: ir.Value | None) -> str | None:
        return None if value is None else self.value(value).dtype

    def statistics(self, value: ir.Value) -> Statistics | None:
        """Returns those of a stored tensor, and None for any other value."""
        tensor = self.value(value).tensor
        return None if tensor is None else self.report.tensors[tensor].statistics

    def fixed_shape(self, value: ir.Value) -> list[int] | None:
        """Returns the shape, if it is the same for every input."""
        known = self.value(value)
        if known.static != "always" or known.shape is None:
            return None
        sizes = [size for size in known.shape if isinstance(size, int)]
        return sizes if len(sizes) == len(known.shape) else None

    def fixed_bytes(self, value: ir.Value) -> int | None:
        """Returns the size of a tensor of numbers whose shape is fixed."""
        shape, dtype = self.fixed_shape(value), DTYPES.get(self.dtype(value) or "")
        return None if shape is None or dtype is None or not dtype.bits else dtype.bytes_for(math.prod(shape))

    def fixed_size(self, value: ir.Value, axis: int) -> int | None:
        """Returns the size of one axis, if that is the same for every input."""
        if (shape := self.fixed_shape(value)) is not None:
            return shape[axis]
        traced, symbolic = self.value(value).shape, self._symbolic_shapes.get(name_of(value))
        if traced is None or symbolic is None or len(traced) != len(symbolic.dim):
            return None
        if not -len(traced) <= axis < len(traced):
            return None
        size = symbolic.dim[axis].dim_value
        return size if size and size == traced[axis] else None

    def has_same_size(self, first: ir.Value, second: ir.Value, axis: int) -> bool:
        """Returns whether a dynamic axis is known to have one size in both values, for every input."""
        shapes = [self._symbolic_shapes.get(name_of(value)) for value in (first, second)]
        names = {shape.dim[axis].dim_param if shape and axis < len(shape.dim) else "" for shape in shapes}
        return len(names) == 1 and "" not in names

    @cached_property
    def _symbolic_shapes(self) -> dict[str, TensorShapeProto]:
        """A report has shapes at one size of the inputs. ONNX's inference knows fewer, and for all sizes."""
        try:
            inferred = shape_inference.infer_shapes(self._proto, data_prop=True)
        except shape_inference.InferenceError:
            return {}
        ports = [
            port
            for graph in all_graphs(inferred)
            for port in (*graph.input, *graph.value_info, *graph.output)
        ]
        return {port.name: port.type.tensor_type.shape for port in ports}
