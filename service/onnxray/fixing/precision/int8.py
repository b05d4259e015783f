"""The forms that a node can take in int8, and how each is written."""

from collections.abc import Mapping
from typing import Literal

import numpy as np
import onnx_ir as ir

from onnxray.analysis.reading.dtypes import Array
from onnxray.fixing.draft.graphs import graph_of, name_of, remove_node, take_over
from onnxray.fixing.draft.model import Draft
from onnxray.fixing.precision.qdq import FIRST_OPSET_WITH_CHANNEL_SCALES, Qdq, dequantized
from onnxray.fixing.precision.ranges import Ranges
from onnxray.fixing.precision.scheme import Scheme
from onnxray.fixing.precision.weights import (
    BLOCK_SIZE,
    SIGNED,
    UNSIGNED,
    QuantizedWeights,
    WeightOperand,
    weight_of,
)

Form = Literal["static", "dynamic", "blocks", "table", "stored", "dequantized", "float16"]
Plan = Mapping[str, Form]  # By a node's name. The others stay in float.
# These save size and time. The others save only size, and add far less error.
COMPUTING_IN_INTEGERS: tuple[Form, ...] = ("static", "dynamic", "blocks")

_STORED = "Stored the weights of {} in int8 by channel. They still compute in float."
_CHANGES: dict[Form, str] = {
    "static": "Quantized {} to int8 in the QDQ format, calibrated on the samples.",
    "dynamic": "Quantized {} to int8 by channel. Each quantizes its input by row as it runs.",
    "blocks": (
        f"Quantized {{}} to 8 bits in blocks of {BLOCK_SIZE}, as MatMulNBits. That needs ONNX Runtime 1.22, "
        "and speeds up one token at a time, not a long prompt."
    ),
    "table": f"Stored the tables of {{}} in 8 bits, in blocks of {BLOCK_SIZE}.",
    "stored": _STORED,
    "dequantized": _STORED,
    "float16": "Stored the weights of {} in float16, as int8 harms the outputs. They still compute in float32.",
}
_TABLES = "Stored the tables of {} in int8, with a scale for each row."
_FIRST_OPSET_WITH_AXES_AS_INPUT = 18
_TINY = 1e-30  # Keeps a row of zeros from being divided by 0.
_INT8_ARITHMETIC = 4  # At any other accuracy level, MatMulNBits restores the whole matrix in every inference.


class Int8:
    def __init__(self, draft: Draft, scheme: Scheme, ranges: Ranges) -> None:
        """`ranges` is empty unless the scheme is static."""
        self._draft = draft
        self._scheme = scheme
        self._add, self._constant = draft.add_before, draft.constant_for
        self._weights = QuantizedWeights(draft)
        self.qdq = Qdq(draft, scheme, self._weights, ranges)

    def forms(self, node: ir.Node) -> list[Form]:
        """Returns the forms that the node can take, the preferred first."""
        forms: list[Form] = ["static"] if self.qdq.is_calibrated(name_of(node)) else []
        if (weight := weight_of(node)) is None:
            return forms
        if (
            node.op_type == "Gather"
            and self._scheme.has_blocks
            and weight.tensor.shape.numpy()[1] % BLOCK_SIZE == 0
        ):
            forms.append("table")
        if _is_plain_product(node) and self._scheme.has_blocks:
            forms.append("blocks")
        if _is_plain_product(node) and self._scheme.has_dynamic_products:
            forms.append("dynamic")
        forms.append("stored")
        if self._scheme.target and self._draft.opset >= FIRST_OPSET_WITH_CHANNEL_SCALES:
            forms.append("dequantized")
        return forms

    def can_store_in_float16(self, node: ir.Node) -> bool:
        """That is the last resort before float32, for weights that int8 harms."""
        weight = weight_of(node)
        return weight is not None and self._weights.fits_float16(weight)

    def convert(self, plan: Plan) -> None:
        followers = self.qdq.followers({name for name, form in plan.items() if form == "static"})
        following, log = set(followers), self._draft.changes.add
        for node in self._draft.nodes():
            if (name := name_of(node)) in following:
                self.convert_node(node, name, "static")
            elif form := plan.get(name):
                if form == "float16":
                    log("kept_in_float", _CHANGES[form], "node", [name], approximates=True)
                else:
                    text = _TABLES if node.op_type == "Gather" and form != "table" else _CHANGES[form]
                    log("int8", text, f"{node.op_type} node", [name], approximates=True)
                self.convert_node(node, name, form)
        log("int8", "Quantized {} between those.", "node", followers, approximates=True)

    def convert_node(self, node: ir.Node, name: str, form: Form) -> None:
        """Converts the node of this name, or a copy of it."""
        if form == "static":
            return self.qdq.quantize(node, name)
        weight = weight_of(node)
        assert weight is not None
        if form == "blocks":
            return self._finish(node, self._with_bias(node, self._multiply_in_blocks(node, weight)))
        if form == "table":
            return self._finish(node, self._gather_blocks(node, weight))
        if form == "dynamic":
            return self._finish(node, self._with_bias(node, self._multiply(node, weight)))
        if form == "float16":
            return node.replace_input_with(
                weight.slot, self._as_float(node, self._weights.in_float16(weight))
            )
        integers, scales = self._weights.by_channel(weight, SIGNED)
        if form == "dequantized":
            restored = dequantized(self._draft, node, integers, scales, weight.axis)
        elif node.op_type == "Gather":
            rows = self._as_float(node, self._add(node, "Gather", integers, node.inputs[1]))
            row_scales = self._add(node, "Gather", self._constant(node, scales), node.inputs[1])
            return self._finish(node, self._add(node, "Mul", rows, row_scales))
        else:  # A runtime computes this once, as it loads.
            restored = self._add(node, "Mul", self._as_float(node, integers), self._constant(node, scales))
        return node.replace_input_with(weight.slot, restored)

    def _gather_blocks(self, node: ir.Node, weight: WeightOperand) -> ir.Value:
        """A head that is tied to the table has the same three tensors, which are merged later."""
        integers, scales, zero_points = self._weights.in_blocks(weight)
        indices, by_block = node.inputs[1], self._constant(node, np.array([*scales.shape, 1], np.int64))

        def rows_of(array: Array) -> ir.Value:
            return self._add(
                node, "Gather", self._add(node, "Reshape", self._constant(node, array), by_block), indices
            )

        steps = self._as_float(node, self._add(node, "Gather", integers, indices))
        centred = self._add(node, "Sub", steps, self._as_float(node, rows_of(zero_points)))
        width = self._constant(node, np.array(weight.tensor.shape.numpy()[1:], np.int64))
        shape = self._add(node, "Concat", self._add(node, "Shape", indices), width, axis=0)
        return self._add(node, "Reshape", self._add(node, "Mul", centred, rows_of(scales)), shape)

    def _multiply_in_blocks(self, node: ir.Node, weight: WeightOperand) -> ir.Value:
        integers, scales, zero_points = self._weights.in_blocks(weight)
        shape = weight.tensor.shape.numpy()
        product = self._draft.new_node(
            node,
            "MatMulNBits",
            [node.inputs[0], integers, self._constant(node, scales), self._constant(node, zero_points)],
            {
                "K": shape[1 - weight.axis],
                "N": shape[weight.axis],
                "bits": 8,
                "block_size": BLOCK_SIZE,
                "accuracy_level": _INT8_ARITHMETIC,
            },
        )
        product.domain = "com.microsoft"
        self._draft.model.opset_imports.setdefault(product.domain, 1)
        graph_of(node).insert_before(node, product)
        return product.outputs[0]

    def _multiply(self, node: ir.Node, weight: WeightOperand) -> ir.Value:
        """Each row of the input is scaled by itself first.

        A few tokens of real text have activations many times the others', which generated inputs do not show.
        With one scale for the whole tensor, they would take the precision from all the rest.
        """
        integers, scales = self._weights.by_channel(weight, UNSIGNED, transposed=weight.axis == 0)
        # Copies for one input are merged later.
        quantize, row_scales = self._quantize_rows(node, node.inputs[0])
        quantized, scale, zero_point = quantize.outputs
        zeros = self._constant(node, np.full(scales.size, UNSIGNED.zero_point, np.uint8))
        # ONNX Runtime fuses just this pattern into one kernel.
        product = self._as_float(
            node, self._add(node, "MatMulInteger", quantized, integers, zero_point, zeros)
        )
        both_scales = self._add(node, "Mul", scale, self._constant(node, scales.ravel()))
        return self._add(node, "Mul", self._add(node, "Mul", product, both_scales), row_scales)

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

    def _with_bias(self, node: ir.Node, product: ir.Value) -> ir.Value:
        bias = node.inputs[2] if len(node.inputs) > 2 else None
        return product if bias is None else self._add(node, "Add", product, bias)

    def _as_float(self, node: ir.Node, value: ir.Value) -> ir.Value:
        return self._add(node, "Cast", value, to=ir.DataType.FLOAT.value)

    def _finish(self, node: ir.Node, result: ir.Value) -> None:
        take_over(node.outputs[0], result)
        remove_node(node)


def _is_plain_product(node: ir.Node) -> bool:
    attributes = node.attributes
    is_scaled = attributes.get_float("alpha", 1.0) != 1 or attributes.get_float("beta", 1.0) != 1
    return node.op_type in ("MatMul", "Gemm") and not is_scaled and not attributes.get_int("transA", 0)
