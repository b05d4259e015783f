"""Trace what a node holds: its subgraphs, or the body of the local function that it calls."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from onnxray.analysis.reading.source import (
    Attribute,
)
from onnxray.analysis.shapes.inference import Gap
from onnxray.analysis.shapes.known import (
    ALWAYS,
    NEVER,
    WHEN_FIXED,
    Known,
    from_type,
)
from onnxray.analysis.shapes.standard import find_schema
from onnxray.analysis.trace import Edge, Step, TracedGraph
from onnxray.analysis.tracing.control_flow import UNKNOWN_RUNS, infer_control_flow
from onnxray.analysis.tracing.expansion import function_key
from onnxray.analysis.tracing.scope import OMITTED, Frame, Scope
from onnxray.report.graph import Graph

if TYPE_CHECKING:
    from onnxray.analysis.tracing.tracer import Tracer


class Holder:
    def __init__(self, tracer: "Tracer", step: Step, scope: Scope, frame: Frame) -> None:
        self.tracer, self.step, self.scope, self.frame = tracer, step, scope, frame
        self.traced: dict[tuple[str, int], TracedGraph] = {}
        self.marks = (len(tracer.listed), len(tracer.inlined), len(tracer.graphs))

    def outputs(self) -> list[Edge]:
        tracer, step, node = self.tracer, self.step, self.step.node
        key = function_key(step.source)
        function = tracer.model.functions.get(key)
        step.signature = tracer.memo.new_signature()
        step.schema = None if function else find_schema(node.domain, node.op_type, node.opset)
        step.recursive = key in self.frame.functions
        results = None if function else infer_control_flow(step.call(), self)
        if results is None:
            self._trace_as_declared()
        node.attributes = {attribute.name: self._shown(attribute) for attribute in step.attributes}
        step.graphs = tuple(graph.record.id for graph in self.traced.values())

        if function and not step.recursive:
            body = tracer.function_body(step, function, key, self.frame)
            step.graphs += (body.record.id,)
            edges = body.outputs
        elif results is None:
            edges, step.gap = [], Gap("unknown_operator")
        else:
            edges = [Edge(OMITTED, self._settled(known)) for known in results]
            inner = [edge for graph in self.traced.values() for edge in graph.outputs]
            if all(edge.known.complete for edge in inner) and not all(known.complete for known in results):
                step.gap = Gap("data_dependent")
        return edges + [Edge(OMITTED, tracer.memo.unknown)] * (len(step.source.outputs) - len(edges))

    def trace(self, attribute: str, inputs: Sequence[Known], index: int = 0) -> TracedGraph:
        tracer = self.tracer
        if (attribute, index) in self.traced:
            listed, inlined, graphs = self.marks
            del tracer.listed[listed:], tracer.inlined[inlined:], tracer.graphs[graphs:]
        source = [graph for each in self.step.attributes if each.name == attribute for graph in each.graphs][
            index
        ]
        record = Graph(len(tracer.graphs), "subgraph", source.name, self.step.node.id, attribute, [], [], [])
        scope = {name: self.scope[name] for name in source.free_names if name in self.scope}
        scope |= tracer.bind(record, source, inputs)
        frame = replace(self.frame, depth=self.frame.depth + 1)
        self.traced[attribute, index] = tracer.graph(record, source, scope, frame)
        return self.traced[attribute, index]

    def _trace_as_declared(self) -> None:
        for attribute in self.step.attributes:
            for source in attribute.graphs:
                index = sum(name == attribute.name for name, _ in self.traced)
                self.trace(
                    attribute.name, [from_type(port.type) for port in source.inputs], index
                ).runs = UNKNOWN_RUNS

    def _shown(self, attribute: Attribute) -> object:
        if not attribute.graphs:
            return attribute.value
        ids = [
            {"graph": graph.record.id} for (name, _), graph in self.traced.items() if name == attribute.name
        ]
        return ids[0] if len(ids) == 1 else ids

    def _settled(self, known: Known) -> Known:
        used = [edge.known for edge in self.step.inputs if edge]
        used += [edge.known for graph in self.traced.values() for edge in graph.outputs]
        constant = min([each.constant for each in used], default=NEVER)
        # A trip count or a condition that is known only at these dims makes the shapes so too.
        levels = [WHEN_FIXED if WHEN_FIXED in (each.static, each.constant) else ALWAYS for each in used]
        return self.tracer.memo.intern(
            known, constant, min(levels, default=ALWAYS) if known.complete else NEVER
        )
