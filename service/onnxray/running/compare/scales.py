"""Tell a quantization scale that is wrong from one that merely rounds.

A wrong scale need not add much error: halving one often lowers it. So a scale is also checked against the bias that
was made for it, against the ranges around an Add, and against how full the ranges of the Q/DQ pairs beside it are.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from onnxray.report import Report
from onnxray.report.graph import Node, Value
from onnxray.running.compare.isolation import IsolatedValue, thinned
from onnxray.running.compare.matching import pair_start, tensor_scale
from onnxray.running.node_names import node_in_words
from onnxray.text.units import format_percent

_TOO_COARSE = 0.1  # A well-used 8-bit range adds 1% to 3%.
_FAR_BEYOND_RANGE = 1.5  # Inputs that calibration did not see go a little beyond it.
_NOTABLE_ERROR = 0.01
_SAME_SCALE = 0.05
_UNLIKE_NEIGHBOURS = 1.8  # Just under 2, so that a doubled scale shows.
_BEYOND_SUM = 1.25  # Leaves room for calibration that drops outliers.
_MOST_NODES_BETWEEN = 3
_MOST_ODD_PAIRS = 3  # One wrong scale can make a neighbour look odd too.


def lost_share(value: IsolatedValue) -> float:
    """Estimates the share of the nonzero elements that are off by more than half of their size."""
    own, base = (thinned(array).astype(np.float64) for array in (value.own, value.base))
    counted = np.isfinite(base) & (base != 0)
    own, base = own[counted], base[counted]
    return float(np.mean(np.abs(own - base) > np.abs(base) / 2)) if base.size else 0.0


@dataclass(frozen=True)
class PairRange:
    """The range that a Q/DQ pair can hold, and the range of the base's values there."""

    start: Node
    scale: float
    low: float
    high: float
    lowest_value: float
    highest_value: float
    error: float

    @classmethod
    def measure(cls, start: Node, value: IsolatedValue, error: float) -> "PairRange | None":
        """Returns None unless the pair has one 8-bit scale."""
        if (scale := tensor_scale(start, 1)) is None:
            return None
        limits = np.iinfo(scale.dtype)
        low, high = ((end - scale.zero_point) * scale.scale for end in (limits.min, limits.max))
        return cls(start, scale.scale, low, high, float(value.base.min()), float(value.base.max()), error)

    @property
    def fullest_end(self) -> tuple[float, float]:
        """The end of the range that the values come nearest to or go furthest past, and the value there."""
        ends = [(self.high, self.highest_value), (self.low, self.lowest_value)]
        return max((each for each in ends if each[0]), key=lambda each: each[1] / each[0])

    @property
    def fill(self) -> float:
        """How far the values reach, as a share of the range. Above 1 they are clipped."""
        end, reached = self.fullest_end
        return reached / end

    @property
    def clips(self) -> bool:
        return self.fill > _FAR_BEYOND_RANGE


def range_fault(pair: PairRange, value: IsolatedValue) -> str | None:
    """Says how the Q/DQ pair that makes this value is too narrow or too coarse for it, if it is."""
    if pair.error < (_NOTABLE_ERROR if pair.clips else _TOO_COARSE):
        return None
    within = value.base.clip(pair.low, pair.high).astype(np.float64)
    is_mostly_clipping = np.linalg.norm(value.base - within) > np.linalg.norm(value.own - within)
    if pair.clips or (pair.fill > 1 and is_mostly_clipping):
        end, reached = pair.fullest_end
        return f"scale {pair.scale:.3g} clips at {end:.3g}, and the values reach {reached:.3g}"
    zeroed = np.count_nonzero((value.own == 0) & (value.base != 0)) / value.base.size
    return f"scale {pair.scale:.3g} turns {format_percent(zeroed)} of the values into 0"


class BiasCheck(NamedTuple):
    """An integer kernel needs a bias whose scale is the input's times the weight's."""

    start_id: int  # The QuantizeLinear of the layer's input.
    layer: Node
    weight_id: int  # The DequantizeLinear of the layer's weight.
    scale: float
    expected_scale: float

    @property
    def deviation(self) -> float:
        return abs(self.scale / self.expected_scale - 1)

    @property
    def agrees(self) -> bool:
        return self.deviation <= _SAME_SCALE

    @property
    def change(self) -> str:
        layer = node_in_words(self.layer)
        return f"scale {self.scale:.3g}, though the bias of {layer} was made for {self.expected_scale:.3g}"


def check_biases(report: Report) -> list[BiasCheck]:
    """Checks each layer that has an int32 bias. Returns nothing if most disagree: the quantizer had no such rule."""
    checks = []
    for layer in report.nodes:
        if layer.op_type not in ("Conv", "ConvTranspose", "Gemm") or len(layer.inputs) != 3:
            continue
        sources = [report.node(value.producer) for value in layer.inputs if value.producer is not None]
        if [(node.op_type, len(node.inputs) > 1) for node in sources] != [("DequantizeLinear", True)] * 3:
            continue
        start = pair_start(report, sources[0])
        own, weight, bias = (_first_element(report, node.inputs[1]) for node in sources)
        if start and own and weight and bias and sources[2].inputs[0].dtype == "int32":
            checks.append(BiasCheck(start.id, layer, sources[1].id, own, bias / weight))
    return checks if 2 * sum(each.agrees for each in checks) >= len(checks) else []


def _first_element(report: Report, value: Value) -> float | None:
    """Returns the first of a stored tensor's sample, whose place is the same in all tensors of one size."""
    return None if value.tensor is None else next(iter(report.tensors[value.tensor].sample), None)


def odd_ranges(report: Report, pairs: dict[int, PairRange], biases: list[BiasCheck]) -> dict[int, str]:
    """Describes each pair whose range does not suit the pairs around it, by the id of its QuantizeLinear.

    A pair with a bias behind it is judged by that alone. Evidence that marks many pairs describes the quantizer or
    the inputs, and is dropped.
    """
    with_bias = {each.start_id for each in biases}
    contradicted = {each.start_id for each in biases if not each.agrees}
    pairs = {key: pair for key, pair in pairs.items() if key not in contradicted and pair.fill > 0}
    odd: dict[int, str] = {}
    for evidence in (_unlike_neighbours, _beyond_sums):
        found = {
            pair.start.id: change
            for pair, change in evidence(report, pairs)
            if pair.start.id not in with_bias
        }
        if len(found) <= _MOST_ODD_PAIRS:
            odd |= found
    return odd


def _unlike_neighbours(report: Report, pairs: dict[int, PairRange]) -> Iterator[tuple[PairRange, str]]:
    """Inputs unlike the calibration's fill the ranges of adjacent pairs alike. A wrong scale changes only one."""
    before = {key: list(_pairs_before(report, pair.start.inputs[0], pairs)) for key, pair in pairs.items()}
    after = defaultdict(list)
    for key, sources in before.items():
        for source in sources:
            after[source.start.id].append(pairs[key])
    for key, pair in pairs.items():
        if not (before[key] and after[key]) or pair.error < _NOTABLE_ERROR or _is_inherited(report, pair):
            continue
        fills = [each.fill for each in (*before[key], *after[key])]
        if pair.fill * _UNLIKE_NEIGHBOURS < min(*fills, 1):
            theirs = f"at least {format_percent(min(fills))}"
        elif pair.fill > max(_UNLIKE_NEIGHBOURS * max(fills), 1):
            theirs = f"at most {format_percent(max(fills))}"
        else:
            continue
        own = f"the values reach {format_percent(pair.fill)} of its range"
        yield pair, f"scale {pair.scale:.3g}: {own}, and {theirs} in the pairs beside it"


def _beyond_sums(report: Report, pairs: dict[int, PairRange]) -> Iterator[tuple[PairRange, str]]:
    """The largest sum that calibration saw is at least one term's largest value plus the other's smallest."""
    for total in pairs.values():
        producer = total.start.inputs[0].producer
        if producer is None or (node := report.node(producer)).op_type != "Add":
            continue
        terms = [pair for value in node.inputs for pair in _pairs_before(report, value, pairs, 0)]
        if len(terms) != 2 or total.high <= 0:
            continue
        for term, other in (terms, terms[::-1]):
            is_symmetric = abs(term.high + term.low) < 2 * term.scale
            if is_symmetric or _is_inherited(report, term):
                continue  # Calibration may never have seen the top of this range.
            has_folded_clip = total.highest_value < term.highest_value + other.lowest_value - total.scale
            least = term.high + other.low
            if least > _BEYOND_SUM * total.high and not has_folded_clip:
                conflict = f"the input range of {node_in_words(node)} needs a sum of {least:.3g}"
                for pair in (term, total):
                    yield (
                        pair,
                        f"scale {pair.scale:.3g}: {conflict}, but its output range ends at {total.high:.3g}",
                    )


def _is_inherited(report: Report, pair: PairRange) -> bool:
    """Returns whether the pair has the scale of the value before it, as after a Gather or a Slice."""
    producer = pair.start.inputs[0].producer
    inputs = [] if producer is None else report.node(producer).inputs
    sources = [report.node(value.producer) for value in inputs if value.producer is not None]
    return any(
        node.op_type == "DequantizeLinear" and [value.value for value in node.inputs[1:2]] == [[pair.scale]]
        for node in sources
    )


def _pairs_before(
    report: Report, value: Value, pairs: dict[int, PairRange], most_nodes: int = _MOST_NODES_BETWEEN
) -> Iterator[PairRange]:
    """Yields the nearest pairs that the value is computed from, through at most so many other nodes."""
    if value.producer is None:
        return
    node = report.node(value.producer)
    if start := pair_start(report, node):
        if start.id in pairs:
            yield pairs[start.id]
    elif most_nodes:
        for source in node.inputs:
            yield from _pairs_before(report, source, pairs, most_nodes - 1)
