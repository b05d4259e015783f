"""A report's nodes counted by use, and the part of them that each kind of target gets to see."""

from collections import defaultdict
from functools import cached_property
from typing import NamedTuple

from onnxray.report import Report
from onnxray.report.base import DEFAULT_DOMAIN
from onnxray.report.compatibility import OperatorUse
from onnxray.report.graph import Node, Value
from onnxray.targets.judging.partitions import Flow
from onnxray.targets.spec import Target

_READING_NO_ELEMENTS = ("Shape", "Size", "EyeLike")


class DataFlow:
    def __init__(self, report: Report) -> None:
        self._report = report
        self._makes_data: set[int] = set()
        for node in report.nodes:
            # Another domain's operator, or a local function, may do no more than read a shape.
            if node.domain == DEFAULT_DOMAIN and node.op_type not in _READING_NO_ELEMENTS:
                inputs = node.inputs[:1] if node.op_type == "CastLike" else node.inputs
                if any(map(self._is_data, inputs)):
                    self._makes_data.add(node.id)

    def reads_only_data(self, node_id: int) -> bool:
        """Returns whether each input of the node is data, a constant or omitted."""
        inputs = self._report.node(node_id).inputs
        return all(not value.name or value.constant == "always" or self._is_data(value) for value in inputs)

    def _is_data(self, value: Value) -> bool:
        return value.graph == 0 or value.producer in self._makes_data


class Census:
    def __init__(self, report: Report) -> None:
        self.report = report
        self.uses = report.operator_uses.uses
        node_ids = defaultdict(list)
        self.macs = [0] * len(self.uses)
        for node, use in zip(
            report.nodes + report.function_nodes, report.operator_uses.by_node, strict=False
        ):
            node_ids[use].append(node.id)
            if node.macs:
                self.macs[use] += node.macs
        self.node_ids: dict[int, list[int]] = dict(node_ids)
        self._views: dict[_Style, View] = {}
        self._flows: dict[tuple[frozenset[int], frozenset[int]], Flow] = {}

    @cached_property
    def has_free_dims(self) -> bool:
        return any(
            use.vanishes == "when_fixed"
            or any(operand and operand.static == "when_fixed" for operand in use.inputs)
            for use in self.uses
        )

    @cached_property
    def newest_operator(self) -> OperatorUse | None:
        """The standard operator that was introduced last: the model cannot be exported below its opset."""
        used = (self.uses[index] for index in self.node_ids)
        standard = [use for use in used if use.is_standard]
        return max(standard, key=lambda use: use.first_opset or 0, default=None)

    @cached_property
    def has_lost_shapes(self) -> bool:
        """Whether the model reads a shape that would not be known even with fixed inputs."""
        return any(use.op_type == "Shape" and use.folds == "never" for use in self.uses)

    def reads_only_data(self, index: int) -> bool:
        """Whether a node of this use has no input but constants and what the inputs' elements decide."""
        return any(self._data_flow.reads_only_data(node_id) for node_id in self.node_ids[index])

    @cached_property
    def _data_flow(self) -> DataFlow:
        return DataFlow(self.report)

    @cached_property
    def calls(self) -> set[int]:
        """The uses that call a local function, whose nodes are judged in their place."""
        callers = (graph.parent for graph in self.report.graphs if graph.kind == "function")
        return {self.report.operator_uses.by_node[node_id] for node_id in callers if node_id is not None}

    @cached_property
    def output_uses(self) -> set[int]:
        makers = (value.producer for value in self.report.graphs[0].outputs)
        return {self.report.operator_uses.by_node[node_id] for node_id in makers if node_id is not None}

    @cached_property
    def nodes_with_duplicate_names(self) -> list[Node]:
        """The nodes that share their name with another in the same graph or function."""
        report = self.report
        is_reported = any(finding.code == "duplicate_node_name" for finding in report.findings)
        by_name = defaultdict(list)
        for node in (*(report.nodes if is_reported else ()), *report.function_nodes):
            if node.name and not node.is_constant_node:  # ONNX Runtime first turns those into initializers.
                by_name[node.graph, node.name].append(node)
        return [node for nodes in by_name.values() if len(nodes) > 1 for node in nodes]

    def view(self, target: Target, *, fixed: bool) -> "View":
        style = _Style(fixed, target.kind == "delegate", target.qdq_units)
        if style not in self._views:
            self._views[style] = View(self, style)
        return self._views[style]

    def flow(self, view: "View") -> Flow:
        """Returns the graph as a view sees it. Views that leave the same uses share one."""
        key = frozenset(view.seen), frozenset(view.constant)
        if key not in self._flows:
            self._flows[key] = Flow(self.report, *key)
        return self._flows[key]


class _Style(NamedTuple):
    fixed: bool
    fuses: bool
    qdq_units: bool


class View:
    """The uses that are left after folding, with the input shapes as declared or fixed."""

    def __init__(self, census: Census, style: _Style) -> None:
        self.fixed = style.fixed
        gone = ("always", "when_fixed") if style.fixed else ("always",)
        self.seen: dict[int, OperatorUse] = {}
        self.loaded: dict[int, OperatorUse] = {}  # Also what ONNX Runtime checks, or needs a kernel to fold.
        self._written: dict[int, OperatorUse] = {}
        self.constant: set[int] = set()
        for index in census.node_ids:
            use = census.uses[index]
            if use.op_type != "Constant" and index not in census.calls:
                self._written[index] = use
            is_needless = style.fuses and use.needless
            if use.folds in gone or is_needless:
                self.constant.add(index)
            if use.vanishes not in gone or use.invalid:
                self.loaded[index] = use
            absorbed = (style.fuses and use.fused) or (style.qdq_units and use.qdq == "member")
            # ONNX Runtime answers a Shape before it asks a delegate, but not a Size. It folds no NonZero.
            stays = style.fuses and (
                use.op_type == "NonZero"
                or (use.op_type == "Size" and any(each and each.constant == "never" for each in use.inputs))
            )
            is_folded = is_needless or (use.folds in gone and not stays)
            if not absorbed and not is_folded and use.vanishes not in gone:
                self.seen[index] = use
        self.node_count = sum(len(census.node_ids[index]) for index in self.seen)
        self.macs = sum(census.macs[index] for index in self.seen)
        self._census = census

    def _unfolded(self, runtime: Target) -> dict[int, OperatorUse]:
        """A node that makes one of the model's outputs stays even if it folds, since some layer must give that."""

        def is_folded(use: OperatorUse) -> bool:
            only = runtime.folds_only
            return use.folds != "never" and (
                only is None or use.operator in only or use.operator in runtime.ops
            )

        kept = self._census.output_uses
        return {index: use for index, use in self._written.items() if index in kept or not is_folded(use)}

    def judged_by(self, runtime: Target) -> dict[int, OperatorUse]:
        """Returns the uses that can stop a runtime. Most that were probed read every node before they fold."""
        if runtime.onnx_runtime:
            return self.loaded
        if runtime.probes and runtime.folds_constants:
            return self._unfolded(runtime)
        return self._written if runtime.probes else self.seen
