"""Choose the kind of int8 from the model and the target."""

import re
from dataclasses import dataclass

from onnxray.analysis.decoders import find_decoder
from onnxray.fixing.precision.weights import NARROW, SIGNED, UNSIGNED, Grid
from onnxray.report import Report
from onnxray.report.fixes import FixOptions, Int8Mode
from onnxray.report.size import LEAST_QUANTIZED_ELEMENTS
from onnxray.targets import Target
from onnxray.targets.spec import operator_key

# What a target must have for a product to quantize its input as it runs.
_DYNAMIC_OPERATORS = ("Abs", "ReduceMax", "Add", "Div", "DynamicQuantizeLinear", "MatMulInteger")
_FIRST_RELEASE_WITH_BLOCKS = [1, 22]  # Earlier ones have MatMulNBits for 4 bits only.


@dataclass(frozen=True)
class Scheme:
    mode: Int8Mode
    target: Target | None
    is_decoder: bool
    is_asked_for: bool  # The user named the mode.
    needs_static: bool  # The model computes in integers on the target in no other way.

    @property
    def calibrates_products(self) -> bool:
        """If not, only convolutions are static. On a CPU, a dynamic product is about as fast and more accurate."""
        return self.is_asked_for or self.needs_static

    @property
    def has_dynamic_products(self) -> bool:
        return self.mode != "weights" and _has(self.target, *_DYNAMIC_OPERATORS)

    @property
    def has_blocks(self) -> bool:
        """They are faster than float for one token at a time, and slower for many."""
        return self.mode == "weights" and self.is_decoder and _has_blocks(self.target)

    @property
    def has_signed_activations(self) -> bool:
        return not self.can_dequantize("uint8")

    def can_dequantize(self, dtype: str) -> bool:
        entries = self.target.ops.get(operator_key("DequantizeLinear")) if self.target else None
        if not entries or (self.target and self.target.qdq_units):  # A unit takes in its DequantizeLinear.
            return True
        return any(
            not entry.types
            or any(
                dtype in each
                for each in (entry.types.values() if isinstance(entry.types, dict) else [entry.types])
            )
            for entry in entries
        )

    def can_quantize(self, op_type: str) -> bool:
        return not self.target or self.target.qdq_ops is None or operator_key(op_type) in self.target.qdq_ops

    def needs_one_scale(self, op_type: str) -> bool:
        entries = self.target.ops.get(operator_key(op_type), ()) if self.target else ()
        return any(rule.must_be == "per_tensor" for entry in entries for rule in entry.rules)

    def static_grid(self, op_type: str, is_depthwise: bool) -> Grid:
        """Accelerators take scales by channel only for signed weights. A depthwise convolution never saturates."""
        if self.needs_one_scale(op_type) and not self.has_signed_activations:
            return UNSIGNED
        return SIGNED if is_depthwise else NARROW


def choose_scheme(options: FixOptions, report: Report, target: Target | None, has_samples: bool) -> Scheme:
    decoder = find_decoder(report.summary.inputs, report.summary.outputs)
    is_decoder = bool(decoder and decoder.past)  # With no past, it only reads whole prompts.
    has_dynamic = _has(target, *_DYNAMIC_OPERATORS)
    has_static = _has(target, "QuantizeLinear", "DequantizeLinear")
    needs_static = target is not None and (
        target.qdq_units or (has_static and not has_dynamic and target.kind == "runtime")
    )
    if has_samples and all(tensor.parameters < LEAST_QUANTIZED_ELEMENTS for tensor in report.tensors):
        needs_static = True  # The other forms leave small weights alone.
    mode: Int8Mode
    if options.int8_mode:
        mode = options.int8_mode
    elif has_samples and (needs_static or (has_static and _is_convolutional(report))):
        mode = "static"
    elif has_dynamic and not (is_decoder and _has_blocks(target)):
        mode = "dynamic"
    else:
        mode = "weights"
    return Scheme(mode, target, is_decoder, options.int8_mode is not None, needs_static)


def _has(target: Target | None, *operators: str) -> bool:
    return target is None or all(operator_key(each) in target.ops for each in operators)


def _has_blocks(target: Target | None) -> bool:
    if target is None:
        return True
    release = [int(number) for number in re.findall(r"\d+", target.version or "")[:2]]
    is_recent = (target.onnx_runtime or target.fallback is not None) and release >= _FIRST_RELEASE_WITH_BLOCKS
    return is_recent and not target.qdq_units and _has(target, "com.microsoft::MatMulNBits")


def _is_convolutional(report: Report) -> bool:
    convolving = sum(node.macs or 0 for node in report.nodes if node.op_type in ("Conv", "ConvTranspose"))
    return 2 * convolving > (report.summary.macs or 0)
