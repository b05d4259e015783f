"""Store weights in int8, and quantize activations as the model runs or by calibration."""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from onnx import NodeProto, ValueInfoProto, helper

from onnxray.analysis.reading.dtypes import Array
from onnxray.fixing.draft.facts import DraftAnalysis
from onnxray.fixing.draft.graphs import graph_of, is_standard, name_of, remove_node, stored_tensor, take_over
from onnxray.fixing.draft.model import Draft
from onnxray.modelfile.editing import set_nodes
from onnxray.report.size import LEAST_QUANTIZED_ELEMENTS, WEIGHT_SLOTS, is_quantizable
from onnxray.running.inputs.trials import Trial
from onnxray.running.session.staging import StagedModel

UNSIGNED_ZERO = 128
Ranges = dict[str, tuple[float, float]]  # By a value's name. An empty value has none.
_REDUCTIONS = ("ReduceMin", "ReduceMax")
# What a target must have for a product to be computed in integers.
PRODUCT_OPERATORS = ("Abs", "ReduceMax", "Add", "Div", "DynamicQuantizeLinear", "MatMulInteger")
_FIRST_OPSET_WITH_AXES_AS_INPUT = 18
_MOST_BIAS_STEPS = 2**30  # Half of int32's range, which leaves room for the products.
_TINY = 1e-30  # Keeps a row of zeros from being divided by 0.
# These have no weights, and are quantized where all their inputs are, so that an accelerator keeps them.
_COMBINING = ("Add", "AveragePool", "Concat", "GlobalAveragePool")
_KEEPING_THE_SCALE = ("Flatten", "MaxPool", "Reshape", "Squeeze", "Transpose", "Unsqueeze")

Scale = tuple[float, int]  # With its zero point.


class WeightOperand(NamedTuple):
    slot: int
    value: ir.Value
    axis: int  # Each index along it has a scale of its own.


def weight_of(node: ir.Node, least_elements: int = LEAST_QUANTIZED_ELEMENTS) -> WeightOperand | None:
    if not is_standard(node, *WEIGHT_SLOTS):
        return None
    slot = WEIGHT_SLOTS[node.op_type]
    value = node.inputs[slot]
    tensor = stored_tensor(value)
    if value is None or tensor is None or tensor.dtype != ir.DataType.FLOAT:
        return None
    if tensor.size < least_elements:
        return None
    if not is_quantizable(node.op_type, len(tensor.shape), node.attributes.get_int("axis", 0)):
        return None
    by_column = node.op_type in ("MatMul", "ConvTranspose") or (
        node.op_type == "Gemm" and not node.attributes.get_int("transB", 0)
    )
    return WeightOperand(slot, value, 1 if by_column else 0)


class QuantizedWeights:
    """Quantizes each weight once, symmetrically and by channel."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._done: dict[tuple[ir.Value, int, bool, bytes], ir.Value] = {}

    def get(
        self, weight: WeightOperand, *, unsigned: bool = False, least_scales: Array | None = None
    ) -> tuple[ir.Value, Array]:
        """Returns the int8 initializer, and its scales in a shape that broadcasts against it.

        An unsigned one is uint8, with the zero point UNSIGNED_ZERO.
        """
        assert weight.value.const_value is not None
        array = self._draft.weights.array(weight.value.const_value)
        others = tuple(axis for axis in range(array.ndim) if axis != weight.axis)
        scales = (np.abs(array).max(others, keepdims=True) / 127).astype(np.float32)
        # A channel of zeros still needs a scale.
        scales = np.where(scales > 0, scales, scales.max() or np.float32(1))
        if least_scales is not None:
            least = (
                least_scales.reshape(scales.shape) if least_scales.size == scales.size else least_scales.max()
            )
            scales = np.maximum(scales, least).astype(np.float32)
        key = weight.value, weight.axis, unsigned, scales.tobytes()
        if key not in self._done:
            steps = np.rint(array / scales).clip(-127, 127)
            integers = (steps + UNSIGNED_ZERO).astype(np.uint8) if unsigned else steps.astype(np.int8)
            name = f"{weight.value.name}_int8"
            self._done[key] = self._draft.new_constant(graph_of(weight.value), integers, name)
        return self._done[key], scales


def measure_ranges(model: StagedModel, names: Collection[str], trials: list[Trial]) -> Ranges:
    """Returns the least and greatest element of these float32 values of the main graph, over all trials.

    They are measured in the runtime's own process.
    """
    if not names:
        return {}
    proto = model.editable()
    graph = proto.graph

    def probes(values: list[str]) -> list[NodeProto]:
        return [
            helper.make_node(op_type, [name], [f"{name}/onnxray_{op_type}"], keepdims=0)
            for name in values
            if name in names
            for op_type in _REDUCTIONS
        ]

    # Each probe follows its value at once, so that the runtime need not keep the value.
    nodes = probes([port.name for port in graph.input])
    for node in graph.node:
        nodes += [node, *probes(list(node.output))]
    set_nodes(graph, nodes)
    graph.output.extend(ValueInfoProto(name=f"{name}/onnxray_{op}") for name in names for op in _REDUCTIONS)
    ranges: Ranges = {}
    with model.load_edited(proto) as session:
        for trial in trials:
            outputs = session.run(trial.feed)
            for name in names:
                low, high = (float(np.asarray(outputs[f"{name}/onnxray_{op}"])) for op in _REDUCTIONS)
                if low <= high:
                    known_low, known_high = ranges.get(name, (low, high))
                    ranges[name] = min(low, known_low), max(high, known_high)
    return ranges


class DynamicInt8:
    """int8 without calibration: weights are stored in int8, and a product quantizes its input as it runs."""

    name = "int8"

    def __init__(self, draft: Draft, has_integer_products: bool) -> None:
        self._draft = draft
        self._add, self._constant = draft.add_before, draft.constant_for
        self._has_integer_products = has_integer_products
        self.ranges: Ranges = {}

    def values_to_measure(self) -> list[ir.Value]:
        return []

    def candidates(self) -> list[ir.Node]:
        return [node for node in self._draft.nodes() if weight_of(node)]

    def convert(self, names: Collection[str]) -> dict[str, list[str]]:
        weights, watched = QuantizedWeights(self._draft), {}
        for node in self._draft.nodes():
            if node.name not in names or (weight := weight_of(node)) is None:
                continue
            watched[name_of(node)] = [name_of(node.outputs[0])]
            if node.op_type == "Gather":
                self._look_up(node, *weights.get(weight))
                text = "Stored the tables of {} in int8, with a scale for each row."
            elif node.op_type == "MatMul" and self._has_integer_products:
                # On x86 without VNNI, a product of uint8 and int8 saturates, and one of two uint8 does not.
                self._multiply(node, *weights.get(weight, unsigned=True))
                text = "Quantized {} to int8 by channel. Each quantizes its input by row as it runs."
            else:
                self._store_only(node, weight, *weights.get(weight))
                text = "Stored the weights of {} in int8 by channel. They still compute in float."
            self._draft.changes.add("int8", text, f"{node.op_type} node", [name_of(node)], approximates=True)
        return watched

    def _look_up(self, node: ir.Node, integers: ir.Value, scales: Array) -> None:
        indices = node.inputs[1]
        rows = self._as_float(node, self._add(node, "Gather", integers, indices))
        row_scales = self._add(node, "Gather", self._constant(node, scales), indices)
        self._finish(node, self._add(node, "Mul", rows, row_scales))

    def _multiply(self, node: ir.Node, integers: ir.Value, scales: Array) -> None:
        """Each row of the input is scaled by itself first.

        A few tokens of real text have activations many times the others', which generated inputs do not show.
        With one scale for the whole tensor, they would take the precision from all the rest.
        """
        # Copies for one input are merged later.
        quantize, row_scales = self._quantize_rows(node, node.inputs[0])
        quantized, scale, zero_point = quantize.outputs
        zeros = self._constant(node, np.full(scales.size, UNSIGNED_ZERO, np.uint8))
        # ONNX Runtime fuses just this pattern into one kernel.
        product = self._as_float(
            node, self._add(node, "MatMulInteger", quantized, integers, zero_point, zeros)
        )
        both_scales = self._add(node, "Mul", scale, self._constant(node, scales.ravel()))
        self._finish(node, self._add(node, "Mul", self._add(node, "Mul", product, both_scales), row_scales))

    def _quantize_rows(self, node: ir.Node, data: ir.Value | None) -> tuple[ir.Node, ir.Value]:
        sizes = self._add(node, "Abs", data)
        if self._draft.opset >= _FIRST_OPSET_WITH_AXES_AS_INPUT:
            largest = self._add(node, "ReduceMax", sizes, self._constant(node, np.array([-1], np.int64)))
        else:
            largest = self._add(node, "ReduceMax", sizes, axes=[-1])
        row_scales = self._add(node, "Add", largest, self._constant(node, np.array(_TINY, np.float32)))
        scaled = self._add(node, "Div", data, row_scales)
        quantize = self._draft.new_node(node, "DynamicQuantizeLinear", [scaled], output_count=3)
        graph_of(node).insert_before(node, quantize)
        return quantize, row_scales

    def _store_only(self, node: ir.Node, weight: WeightOperand, integers: ir.Value, scales: Array) -> None:
        restored = self._add(node, "Mul", self._as_float(node, integers), self._constant(node, scales))
        node.replace_input_with(weight.slot, restored)

    def _as_float(self, node: ir.Node, value: ir.Value) -> ir.Value:
        return self._add(node, "Cast", value, to=ir.DataType.FLOAT.value)

    def _finish(self, node: ir.Node, result: ir.Value) -> None:
        take_over(node.outputs[0], result)
        remove_node(node)


class CalibratedInt8:
    """int8 in the QDQ format: each quantized node reads from DequantizeLinear and feeds a QuantizeLinear.

    Activations are uint8 over their measured range, weights int8 by channel, and biases int32. Tables, and nodes
    inside subgraphs, whose values cannot be measured, are left to `DynamicInt8`.
    """

    name = "int8"

    def __init__(self, draft: Draft, facts: DraftAnalysis, others: DynamicInt8) -> None:
        self._draft = draft
        self._facts = facts
        self._others = others
        self._constant = draft.constant_for
        self.ranges: Ranges = {}
        self._scales: dict[ir.Value, Scale] = {}  # Of the outputs of DequantizeLinear.
        self._dequantized: dict[ir.Value, ir.Value] = {}

    def values_to_measure(self) -> list[ir.Value]:
        values: list[ir.Value | None] = []
        for node in self._draft.model.graph:
            if self._weight(node):
                values += [node.inputs[0], _result(node)]
            elif is_standard(node, *_COMBINING):
                values.append(_result(node))
        computed = [value for value in values if value and not value.is_initializer()]
        return [value for value in computed if self._facts.dtype(value) == "float32"]

    def candidates(self) -> list[ir.Node]:
        others = set(self._others.candidates())
        return [node for node in self._draft.nodes() if node in others or self._is_calibrated(node)]

    def convert(self, names: Collection[str]) -> dict[str, list[str]]:
        weights, watched, followers = QuantizedWeights(self._draft), {}, []
        self._scales, self._dequantized = {}, {}
        nodes = list(self._draft.model.graph)
        chosen = {node for node in nodes if node.name in names and self._is_calibrated(node)}
        for node in nodes:
            if node in chosen and (weight := self._weight(node)):
                self._quantize_inputs(node, weight, weights)
                result = self._quantize_result(_result(node), self._measured(_result(node)))
                watched[name_of(node)] = [
                    name_of(value) for value in (node.outputs[0], result, node.inputs[0]) if value
                ]
                text = "Quantized {} to int8 in the QDQ format, calibrated on the samples."
                self._draft.changes.add(
                    "int8", text, f"{node.op_type} node", [name_of(node)], approximates=True
                )
            elif self._follow(node):
                followers.append(name_of(node))
        self._draft.changes.add("int8", "Quantized {} between those.", "node", followers, approximates=True)
        return watched | self._others.convert({name for name in names if name not in watched})

    def _weight(self, node: ir.Node) -> WeightOperand | None:
        # Even a small convolution is quantized, since one in float would cut an accelerator's graph.
        is_eligible = node.op_type != "Gather" and node.graph is self._draft.model.graph
        return weight_of(node, least_elements=1) if is_eligible else None

    def _is_calibrated(self, node: ir.Node) -> bool:
        return self._weight(node) is not None and all(map(self._has_range, (node.inputs[0], _result(node))))

    def _has_range(self, value: ir.Value | None) -> bool:
        """A value that was always 0, as a first state is, says nothing of the scale that it needs."""
        ends = self.ranges.get(name_of(value), ()) if value else ()
        return any(ends) and all(map(math.isfinite, ends))

    def _measured(self, value: ir.Value) -> Scale:
        low, high = self.ranges[name_of(value)]
        low, high = min(low, 0), max(high, 0)
        scale = float(np.float32((high - low) / 255)) or 1.0
        return scale, round(-low / scale)

    def _quantize_inputs(self, node: ir.Node, weight: WeightOperand, weights: QuantizedWeights) -> None:
        data = node.inputs[0]
        assert data is not None
        if data not in self._scales:
            if data not in self._dequantized:
                quantize, dequantize = self._pair(node, data, self._measured(data))
                self._draft.model.graph.insert_before(node, [quantize, dequantize])
                self._dequantized[data] = dequantize.outputs[0]
            data = self._dequantized[data]
            node.replace_input_with(0, data)
        bias = stored_tensor(node.inputs[2]) if len(node.inputs) > 2 else None
        least = None
        if (
            bias is not None
        ):  # It must fit int32 in steps of both scales, or a runtime that fuses the node loses it.
            least = np.abs(self._draft.weights.array(bias)) / self._scales[data][0] / _MOST_BIAS_STEPS
        integers, scales = weights.get(weight, least_scales=least)
        node.replace_input_with(1, self._restored(node, integers, scales.ravel(), weight.axis))
        if bias is not None and bias.shape.numpy() == (scales.size,):
            bias_scales = (scales.ravel() * self._scales[data][0]).astype(np.float32)
            steps = np.rint(self._draft.weights.array(bias).astype(np.float64) / bias_scales)
            if np.abs(steps).max() < 2**31 - 1:
                stored = self._constant(node, steps.astype(np.int32))
                node.replace_input_with(2, self._restored(node, stored, bias_scales, 0))

    def _follow(self, node: ir.Node) -> bool:
        """Quantizes the result of a node without weights if it reads only quantized values."""
        if is_standard(node, *_KEEPING_THE_SCALE) and node.inputs[0] in self._scales:
            assert node.inputs[0] is not None
            self._quantize_result(node.outputs[0], self._scales[node.inputs[0]])
        elif is_standard(node, *_COMBINING) and all(value in self._scales for value in node.inputs):
            if not self._has_range(_result(node)):
                return False
            self._quantize_result(_result(node), self._measured(_result(node)))
        else:
            return False
        return True

    def _quantize_result(self, value: ir.Value, scale: Scale) -> ir.Value:
        """Returns the dequantized value, which has taken the name and the readers of `value`."""
        producer = value.producer()
        assert producer is not None
        quantize, dequantize = self._pair(producer, None, scale)
        self._draft.model.graph.insert_after(producer, [quantize, dequantize])
        take_over(value, dequantize.outputs[0])
        quantize.replace_input_with(0, value)
        return dequantize.outputs[0]

    def _pair(self, node: ir.Node, value: ir.Value | None, scale: Scale) -> tuple[ir.Node, ir.Node]:
        settings = [
            self._constant(node, np.array(scale[0], np.float32)),
            self._constant(node, np.array(scale[1], np.uint8)),
        ]
        quantize = self._draft.new_node(node, "QuantizeLinear", [value, *settings])
        dequantize = self._draft.new_node(node, "DequantizeLinear", [quantize.outputs[0], *settings])
        self._scales[dequantize.outputs[0]] = scale
        return quantize, dequantize

    def _restored(self, node: ir.Node, integers: ir.Value, scales: Array, axis: int) -> ir.Value:
        assert integers.const_value is not None
        zeros: Any = np.zeros(scales.size, integers.const_value.dtype.numpy())
        inputs = [integers, self._constant(node, scales), self._constant(node, zeros)]
        return self._draft.add_before(node, "DequantizeLinear", *inputs, axis=axis)


def _result(node: ir.Node) -> ir.Value:
    """Returns the node's output or, if only a Relu or Clip reads that, the output of that."""
    value = node.outputs[0]
    readers = value.consumers()
    if len(readers) == 1 and not value.is_graph_output():
        reader = readers[0]
        if is_standard(reader, "Relu", "Clip") and reader.graph is node.graph and reader.inputs[0] is value:
            return reader.outputs[0]
    return value
