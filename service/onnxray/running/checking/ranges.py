"""Measure the range of every float value in one inference, and find where NaN, infinity or overflow begins.

The model reduces each value to three numbers as it runs, so no activation is kept.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from onnx import NodeProto, TensorProto, helper

from onnxray.modelfile.editing import import_default_domain, set_nodes
from onnxray.report import Report
from onnxray.report.dtypes import FLOAT_TYPES
from onnxray.report.graph import Node, Value
from onnxray.running.runtimes.base import Feed
from onnxray.running.staging import StagedModel

_ROUNDS_TO_INFINITY = 65520
_MASK_LEVEL = -30_000  # A value this low is there to be hidden by a Softmax.
_MAKE_INFINITY_BY_DESIGN = {"Log", "Div", "Reciprocal", "Where", "Pad", "ConstantOfShape"}


@dataclass(frozen=True)
class Range:
    low: float = 0
    high: float = 0
    has_nan: bool = False

    @property
    def has_infinity(self) -> bool:
        return self.low == -math.inf or self.high == math.inf

    @property
    def largest(self) -> float:
        return max(-self.low, self.high)


class Ranges:
    """Covers the main graph. What happens in a subgraph or a function shows at the node that holds it."""

    def __init__(self, report: Report, ranges: dict[str, Range]) -> None:
        self._report = report
        self._ranges = ranges

    def of(self, value: Value) -> Range:
        if value.name in self._ranges or value.tensor is None:
            return self._ranges.get(value.name, Range())
        stored = self._report.tensors[value.tensor].statistics
        if stored is None:
            return Range()
        low = -math.inf if stored.inf_count else stored.min or 0
        return Range(low, stored.max or 0, stored.nan_count > 0)

    def sources(self, output: str) -> tuple[Node | None, Node | None]:
        """Returns the node that first makes the output's NaN, and the one that first makes its infinity.

        For an output with NaN, the second is the source of an infinity that the first reads.
        """
        value = next(value for value in self._report.graphs[0].outputs if value.name == output)
        nan_source = self._walk_back([value], lambda each: self.of(each).has_nan)
        return nan_source, self._walk_back(nan_source.inputs if nan_source else [value], self._is_infinite)

    def overflows(self) -> list[tuple[Node, float]]:
        """Returns each node whose float16 output is out of range while its inputs are not, with that size."""
        found = []
        for node in _main_nodes(self._report):
            for value in node.outputs:
                if value.dtype == "float16" and value.constant == "never" and self._overflows(node, value):
                    found.append((node, self.of(value).largest))
                    break
        return found

    def _overflows(self, node: Node, value: Value) -> bool:
        own = self.of(value)
        if not own.largest >= _ROUNDS_TO_INFINITY:
            return False
        if own.has_infinity and node.op_type in _MAKE_INFINITY_BY_DESIGN:
            return False
        inputs = [(each.dtype, self.of(each)) for each in node.inputs]
        if own.high < _ROUNDS_TO_INFINITY and any(given.low <= _MASK_LEVEL for _, given in inputs):
            return False
        return not any(
            given.has_nan
            or given.has_infinity
            or (dtype == "float16" and given.largest >= _ROUNDS_TO_INFINITY)
            for dtype, given in inputs
        )

    def _is_infinite(self, value: Value) -> bool:
        return self.of(value).largest >= (_ROUNDS_TO_INFINITY if value.dtype == "float16" else math.inf)

    def _walk_back(self, values: list[Value], is_faulty: Callable[[Value], bool]) -> Node | None:
        source = None
        while faulty := [each.producer for each in values if is_faulty(each)]:
            earlier = [each for each in faulty if each is not None and (source is None or each < source.id)]
            if not earlier:
                break
            source = self._report.node(min(earlier))
            values = source.inputs
        return source


def _main_nodes(report: Report) -> list[Node]:
    nodes = (report.node(node_id) for node_id in report.graphs[0].nodes)
    return [node for node in nodes if not node.dead]


def measure_ranges(model: StagedModel, feeds: list[Feed]) -> list[Ranges]:
    """Returns the ranges for each feed. Raises RuntimeFailure."""
    values = [value for node in _main_nodes(model.report) for value in node.outputs]
    types = {value.name: value.dtype for value in values if value.name and value.dtype in FLOAT_TYPES}
    proto = model.editable()
    import_default_domain(proto)
    nodes, watched = [], []
    for node in proto.graph.node:
        nodes.append(node)
        for name in node.output:
            if name in types:
                nodes += _reducers(name, types[name])
                watched.append(name)
    if not watched:
        return [Ranges(model.report, {}) for _ in feeds]
    set_nodes(proto.graph, nodes)
    del proto.graph.output[:]
    for name in watched:
        for figure in ("low", "high", "sum"):
            proto.graph.output.add(name=f"{name}/onnxray_{figure}")
    with model.load_edited(proto) as session:
        return [Ranges(model.report, _read_ranges(session.run(feed), watched)) for feed in feeds]


def _read_ranges(figures: Feed, watched: list[str]) -> dict[str, Range]:
    ranges = {}
    for name in watched:
        low, high, total = (float(figures[f"{name}/onnxray_{each}"]) for each in ("low", "high", "sum"))
        is_empty = low > high
        ranges[name] = Range(0 if is_empty else low, 0 if is_empty else high, math.isnan(total))
    return ranges


def _reducers(name: str, dtype: str | None) -> list[NodeProto]:
    """Where the CPU computes a float16 node in float32, the Cast reads the value before it is rounded."""
    wide, sizes = f"{name}/onnxray_wide", f"{name}/onnxray_abs"
    return [
        helper.make_node(
            "Cast", [name], [wide], to=TensorProto.DOUBLE if dtype == "float64" else TensorProto.FLOAT
        ),
        helper.make_node("ReduceMin", [wide], [f"{name}/onnxray_low"], keepdims=0),
        helper.make_node("ReduceMax", [wide], [f"{name}/onnxray_high"], keepdims=0),
        # A sum of absolute values is NaN only if one of them is.
        helper.make_node("Abs", [wide], [sizes]),
        helper.make_node("ReduceSum", [sizes], [f"{name}/onnxray_sum"], keepdims=0),
    ]
