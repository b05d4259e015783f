"""Tell a quantization scale that is wrong from one that merely rounds."""

from typing import NamedTuple

import numpy as np

from onnxray.report import Report
from onnxray.report.graph import Node, Value
from onnxray.running.compare.isolation import IsolatedValue, thinned
from onnxray.running.compare.matching import pair_start, tensor_scale
from onnxray.running.node_names import node_in_words
from onnxray.text.units import format_percent

_TOO_COARSE = 0.1  # The sound 8-bit pairs of ResNet-50 add 0.3% to 9%.
_FAR_BEYOND_RANGE = 1.5  # Inputs that calibration did not see go a little beyond it.
_NOTABLE_ERROR = 0.01
_SAME_SCALE = 0.05


def lost_share(value: IsolatedValue) -> float:
    """Estimates the share of the nonzero elements that are off by more than half of their size."""
    own, base = (thinned(array).astype(np.float64) for array in (value.own, value.base))
    counted = np.isfinite(base) & (base != 0)
    own, base = own[counted], base[counted]
    return float(np.mean(np.abs(own - base) > np.abs(base) / 2)) if base.size else 0.0


def range_fault(start: Node, value: IsolatedValue, error: float) -> str | None:
    """Says how the Q/DQ pair that makes this value is too narrow or too coarse for it, if it is."""
    scale = tensor_scale(start, 1)
    if scale is None or error < _NOTABLE_ERROR:
        return None
    limits = np.iinfo(scale.dtype)
    low, high = ((end - scale.zero_point) * scale.scale for end in (limits.min, limits.max))
    for end, reached in ((high, float(value.base.max())), (low, float(value.base.min()))):
        if end and reached / end > _FAR_BEYOND_RANGE:
            return f"scale {scale.scale:.3g} clips at {end:.3g}, and the values reach {reached:.3g}"
    if error < _TOO_COARSE:
        return None
    zeroed = np.count_nonzero((value.own == 0) & (value.base != 0)) / value.base.size
    return f"scale {scale.scale:.3g} turns {format_percent(zeroed)} of the values into 0"


class BiasConflict(NamedTuple):
    layer_id: int
    weight_id: int  # The DequantizeLinear of the layer's weight.
    change: str


def bias_conflicts(report: Report) -> dict[int, BiasConflict]:
    """Returns, by the id of its QuantizeLinear, each Q/DQ pair whose scale is not the one that a bias was made for.

    An integer kernel needs a bias whose scale is the input's times the weight's. If most layers break that rule,
    the quantizer did not follow it, and nothing is returned.
    """
    conflicts, layer_count = {}, 0
    for layer in report.nodes:
        if layer.op_type not in ("Conv", "ConvTranspose", "Gemm") or len(layer.inputs) != 3:
            continue
        sources = [report.node(value.producer) for value in layer.inputs if value.producer is not None]
        if [(node.op_type, len(node.inputs) > 1) for node in sources] != [("DequantizeLinear", True)] * 3:
            continue
        start = pair_start(report, sources[0])
        own, weight, bias = (_first_element(report, node.inputs[1]) for node in sources)
        if not (start and own and weight and bias) or sources[2].inputs[0].dtype != "int32":
            continue
        layer_count += 1
        if abs(bias / weight / own - 1) > _SAME_SCALE:
            change = (
                f"scale {own:.3g}, though the bias of {node_in_words(layer)} was made for {bias / weight:.3g}"
            )
            conflicts[start.id] = BiasConflict(layer.id, sources[1].id, change)
    return conflicts if 2 * len(conflicts) <= layer_count else {}


def _first_element(report: Report, value: Value) -> float | None:
    """Returns the first of a stored tensor's sample, whose place is the same in all tensors of one size."""
    return None if value.tensor is None else next(iter(report.tensors[value.tensor].sample), None)
