"""Static int8 in the QDQ format: each quantized node reads from DequantizeLinear and feeds a QuantizeLinear.

Activations are rounded over their measured range, weights by channel, and biases to int32.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxray.analysis.reading.dtypes import Array
from onnxray.fixing.draft.facts import DraftAnalysis
from onnxray.fixing.draft.graphs import graph_of, is_standard, name_of, stored_tensor, take_over
from onnxray.fixing.draft.model import Draft
from onnxray.fixing.precision.ranges import Ranges
from onnxray.fixing.precision.scheme import Scheme
from onnxray.fixing.precision.weights import QuantizedWeights, weight_of

FIRST_OPSET_WITH_CHANNEL_SCALES = 13
_MOST_BIAS_STEPS = 2**30  # Half of int32's range, which leaves room for the products.
# These have no weights, and are quantized where all their inputs are, so that an accelerator keeps them.
_COMBINING = ("Add", "AveragePool", "Concat", "GlobalAveragePool")
_KEEPING_THE_SCALE = ("Flatten", "MaxPool", "Reshape", "Squeeze", "Transpose", "Unsqueeze")

Scale = tuple[float, int]  # With its zero point.


class _Site(NamedTuple):
    """A node that can be quantized. Its values go by their names before any conversion."""

    inputs: list[str]
    result: str
    has_weights: bool
    keeps_scale: bool = False


def values_to_calibrate(draft: Draft, facts: DraftAnalysis, scheme: Scheme) -> set[str]:
    """Returns values of the main graph only, since those in a subgraph cannot be measured."""
    values: list[ir.Value | None] = []
    for node in draft.model.graph:
        if _is_weighted(node, scheme):
            values += [node.inputs[0], _result(node)]
        elif is_standard(node, *_COMBINING):
            values.append(_result(node))
    computed = [value for value in values if value and not value.is_initializer()]
    return {name_of(value) for value in computed if facts.dtype(value) == "float32"}


class Qdq:
    def __init__(self, draft: Draft, scheme: Scheme, weights: QuantizedWeights, ranges: Ranges) -> None:
        self._draft = draft
        self._scheme = scheme
        self._weights = weights
        self._constant = draft.constant_for
        # A value that was always 0, as a first state is, says nothing of the scale that it needs.
        self._ranges = {
            name: ends for name, ends in ranges.items() if any(ends) and all(map(math.isfinite, ends))
        }
        self._sites = {name_of(node): site for node in draft.model.graph if (site := self._site(node))}
        self._scales: dict[ir.Value, Scale] = {}  # Of the outputs of DequantizeLinear.

    def is_calibrated(self, name: str) -> bool:
        return name in self._sites and self._sites[name].has_weights

    def followers(self, chosen: Collection[str], *, rounding_only: bool = False) -> list[str]:
        """Returns the nodes without weights that read only quantized values once the chosen ones are quantized.

        `rounding_only` leaves out those that keep their input's scale, and so add no error.
        """
        quantized: set[str] = set()
        found = []
        for name, site in self._sites.items():
            if name in chosen if site.has_weights else quantized.issuperset(site.inputs):
                quantized.add(site.result)
                if not site.has_weights and not (rounding_only and site.keeps_scale):
                    found.append(name)
        return found

    def quantize(self, node: ir.Node, name: str) -> None:
        """Quantizes the node of this name, or a copy of it. Nodes must come in execution order."""
        site = self._sites[name]
        if site.has_weights:
            self._quantize_inputs(node, site)
        if site.keeps_scale:
            assert node.inputs[0] is not None
            result, scale = node.outputs[0], self._scales[node.inputs[0]]
        else:
            result, scale = _result(node), self._measured(site.result)
        producer = result.producer()
        assert producer is not None
        quantize, dequantize = self._pair(node, None, scale)
        graph_of(node).insert_after(producer, [quantize, dequantize])
        take_over(result, dequantize.outputs[0])
        quantize.replace_input_with(0, result)

    def _site(self, node: ir.Node) -> _Site | None:
        if not (node.inputs and node.outputs and self._scheme.can_quantize(node.op_type)):
            return None
        inputs, result = [name_of(value) for value in node.inputs if value], name_of(_result(node))
        if is_standard(node, *_KEEPING_THE_SCALE):
            return _Site(inputs[:1], name_of(node.outputs[0]), has_weights=False, keeps_scale=True)
        if is_standard(node, *_COMBINING) and result in self._ranges:
            return _Site(inputs, result, has_weights=False)
        if _is_weighted(node, self._scheme) and inputs[0] in self._ranges and result in self._ranges:
            return _Site(inputs[:1], result, has_weights=True)
        return None

    def _measured(self, name: str) -> Scale:
        low, high = self._ranges[name]
        low, high = min(low, 0), max(high, 0)
        if self._scheme.has_signed_activations:
            return float(np.float32(max(high, -low) / 127)) or 1.0, 0
        scale = float(np.float32((high - low) / 255)) or 1.0
        return scale, round(-low / scale)

    def _quantize_inputs(self, node: ir.Node, site: _Site) -> None:
        data, weight = node.inputs[0], weight_of(node, least_elements=1)
        assert data is not None and weight is not None
        if data not in self._scales:  # The QuantizeLinear nodes of one value are merged later.
            quantize, dequantize = self._pair(node, data, self._measured(site.inputs[0]))
            graph_of(node).insert_before(node, [quantize, dequantize])
            data = dequantize.outputs[0]
            node.replace_input_with(0, data)
        data_scale = self._scales[data][0]
        stored = stored_tensor(node.inputs[2]) if len(node.inputs) > 2 else None
        bias = None if stored is None else self._draft.weights.array(stored)
        shape = weight.tensor.shape.numpy()
        is_depthwise = node.op_type == "Conv" and shape[:2] == (node.attributes.get_int("group", 1), 1)
        grid = self._scheme.static_grid(node.op_type, is_depthwise and shape[0] > 1)
        integers, scales = self._weights.by_channel(
            weight,
            grid,
            one_scale=self._scheme.needs_one_scale(node.op_type)
            or self._draft.opset < FIRST_OPSET_WITH_CHANNEL_SCALES,
            # The bias must fit int32 in steps of both scales, or a runtime that fuses the node loses it.
            least_scales=None if bias is None else np.abs(bias) / data_scale / _MOST_BIAS_STEPS,
        )
        node.replace_input_with(
            1, dequantized(self._draft, node, integers, scales, weight.axis, grid.zero_point)
        )
        if bias is not None and bias.shape == (shape[weight.axis],) and self._scheme.can_dequantize("int32"):
            bias_scales = (scales.ravel() * data_scale).astype(np.float32)
            steps = np.rint(bias.astype(np.float64) / bias_scales)
            if np.abs(steps).max() < 2**31 - 1:
                integers = self._constant(node, steps.astype(np.int32))
                node.replace_input_with(2, dequantized(self._draft, node, integers, bias_scales, 0))

    def _pair(self, node: ir.Node, value: ir.Value | None, scale: Scale) -> tuple[ir.Node, ir.Node]:
        dtype = np.int8 if self._scheme.has_signed_activations else np.uint8
        settings = [
            self._constant(node, np.array(scale[0], np.float32)),
            self._constant(node, np.array(scale[1], dtype)),
        ]
        quantize = self._draft.new_node(node, "QuantizeLinear", [value, *settings])
        dequantize = self._draft.new_node(node, "DequantizeLinear", [quantize.outputs[0], *settings])
        self._scales[dequantize.outputs[0]] = scale
        return quantize, dequantize


def dequantized(
    draft: Draft, node: ir.Node, integers: ir.Value, scales: Array, axis: int, zero_point: int = 0
) -> ir.Value:
    """Puts a DequantizeLinear of an initializer before the node, and returns its output."""
    assert integers.const_value is not None
    scales, attributes = (scales.ravel(), {"axis": axis}) if scales.size > 1 else (scales.reshape(()), {})
    zero_points = np.full(scales.shape, zero_point, integers.const_value.dtype.numpy())
    settings = [draft.constant_for(node, each) for each in (scales, zero_points)]
    return draft.add_before(node, "DequantizeLinear", integers, *settings, **attributes)


def _is_weighted(node: ir.Node, scheme: Scheme) -> bool:
    """Even a small convolution counts, since one in float would cut an accelerator's graph."""
    products = ("MatMul", "Gemm") if scheme.calibrates_products else ()
    return (
        is_standard(node, "Conv", "ConvTranspose", *products)
        and weight_of(node, least_elements=1) is not None
    )


def _result(node: ir.Node) -> ir.Value:
    """Returns the node's output or, if only a Relu or Clip reads that, the output of that."""
    value = node.outputs[0]
    readers = value.consumers()
    if len(readers) == 1 and not value.is_graph_output():
        reader = readers[0]
        if is_standard(reader, "Relu", "Clip") and reader.graph is node.graph and reader.inputs[0] is value:
            return reader.outputs[0]
    return value
