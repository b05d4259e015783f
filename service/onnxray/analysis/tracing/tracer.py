"""Walk the model in execution order at the bound dims, into subgraphs and function bodies."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter

from msgspec import structs
from onnx import FunctionProto, ValueInfoProto

from onnxray.analysis.operators.inference import Gap
from onnxray.analysis.operators.known import (
    ALWAYS,
    FIXITY_NAMES,
    NEVER,
    WHEN_FIXED,
    Known,
    from_type,
    without_shapes,
)
from onnxray.analysis.operators.schemas import find_schema
from onnxray.analysis.reading.reader import SourceReader
from onnxray.analysis.reading.source import (
    Attribute,
    FunctionKey,
    SourceFunction,
    SourceGraph,
    SourceModel,
    SourceNode,
)
from onnxray.analysis.tracing.binding import Binding, with_value
from onnxray.analysis.tracing.control_flow import NodeSubgraphs
from onnxray.analysis.tracing.memo import Memo
from onnxray.analysis.tracing.trace import OMITTED, Edge, Frame, Scope, Step, Trace, TracedGraph, release
from onnxray.modelfile.skeleton import too_deep, too_many_nodes
from onnxray.report.graph import Graph, Node, Value

# Count a model's nodes before tracing it, so that one which expands without bound is refused quickly.


# Of subgraphs and function calls together. Each level takes a few Python stack frames.
DEEPEST_NESTING = 100


def function_key(node: SourceNode) -> FunctionKey:
    return node.domain, node.op_type, node.proto.overload


def listed_nodes(graph: SourceGraph) -> int:
    """The graph's nodes and those of its subgraphs."""
    nested = (each for node in graph.nodes for attribute in node.attributes for each in attribute.graphs)
    return len(graph.nodes) + sum(map(listed_nodes, nested))


def expanded_nodes(model: SourceModel) -> int:
    sizes: dict[FunctionKey, int] = {}

    def count(graph: SourceGraph, depth: int) -> int:
        if depth > DEEPEST_NESTING:
            raise too_deep(DEEPEST_NESTING)
        total = len(graph.nodes)
        for node in graph.nodes:
            total += sum(count(each, depth + 1) for attribute in node.attributes for each in attribute.graphs)
            if (key := function_key(node)) in model.functions:
                if key not in sizes:
                    sizes[key] = 0  # A function that calls itself is not expanded again.
                    sizes[key] = count(model.functions[key].body, depth + 1)
                total += sizes[key]
        return total

    return count(model.graph, 0)


_GRAPHS_OF = attrgetter("graphs")
# Loop bodies are traced again until their shapes settle, which nested loops multiply.
_RETRACE_FACTOR = 4


class Tracer:
    def __init__(
        self, model: SourceModel, binding: Binding, memo: Memo, reader: SourceReader, max_nodes: int
    ) -> None:
        self.model = model
        self.binding = binding
        self.memo = memo
        self.reader = reader
        self.max_nodes = max_nodes
        self.listed: list[Step] = []
        self.inlined: list[Step] = []
        self.graphs: list[TracedGraph] = []
        self.first_inlined_id = 0
        self._stop_after: int | None = None
        self._work_left = max_nodes * _RETRACE_FACTOR

    def at(self, binding: Binding) -> "Tracer":
        """Return a new tracer of the same model at other sizes, which shares what has been inferred."""
        return Tracer(self.model, binding, self.memo, self.reader, self.max_nodes)

    def run_until_failure(self, last_node: int | None) -> tuple[list[Step], Step | None]:
        """Trace until a node fails or `last_node` is traced, and return the steps so far and the one that fails."""
        self._stop_after = self.max_nodes if last_node is None else last_node
        trace = self._trace_model()
        return trace.steps, trace.graphs[0].failure

    def run(self) -> Trace:
        """Trace the whole model. A tracer serves once."""
        trace = self._trace_model()
        invalid = [step for step in trace.steps if step.gap and step.is_invalid]
        if invalid and self.binding.assumed:
            # A node that fails without the assumed sizes too is broken at any size.
            loose = self.at(self.binding.without_assumptions()).run()
            broken = {step.node.id for step in loose.steps if step.is_invalid}
            release(loose.steps)
            for step in invalid:
                assert step.gap is not None
                step.gap = replace(step.gap, by_assumption=step.node.id not in broken)
        return trace

    def bound_inputs(self) -> dict[str, Known]:
        """Return what is known of each input of the model at this tracer's sizes."""
        graph = self.model.graph
        return {
            name: self._graph_input(known, port)
            for name, known, port in zip(graph.input_names, self._sized_inputs(), graph.inputs, strict=True)
            if name not in graph.initializers
        }

    def _trace_model(self) -> Trace:
        model = self.model
        if model.functions:
            if expanded_nodes(model) > self.max_nodes:
                raise too_many_nodes(self.max_nodes)
            self.first_inlined_id = listed_nodes(model.graph)
        record = Graph(0, "main", model.graph.name, None, None, [], [], [])
        scope = self._bind(record, model.graph, self._sized_inputs())
        self._graph(record, model.graph, scope, Frame(model.opsets))
        return Trace(self.listed + self.inlined, len(self.listed), self.graphs)

    def _sized_inputs(self) -> list[Known]:
        declared = {port.name: port for port in self.model.inputs}
        inputs = []
        for name, proto in zip(self.model.graph.input_names, self.model.graph.inputs, strict=True):
            known = from_type(proto.type, self.binding.dims)
            if name in declared and known.container is None:
                known.shape = self.binding.shapes[name]
                is_fixed = declared[name].shape == (known.shape and list(known.shape)) or known.shape == ()
                known.static = NEVER if known.shape is None else ALWAYS if is_fixed else WHEN_FIXED
                if name in self.binding.values:
                    known = with_value(known, self.binding.values[name])
                known.free_rank = declared[name].shape is None
            inputs.append(known)
        return inputs

    def _graph_input(self, given: Known, port: ValueInfoProto) -> Known:
        known = from_type(without_shapes(port.type)) if given.dtype is None else given
        return self.memo.intern(known, NEVER, known.static, free_rank=known.free_rank)

    def expand(self, proto: FunctionProto, step: Step) -> list[Step]:
        """Trace a schema's function body at a step's inputs. The steps that it gives are no part of any trace."""
        reader = self.reader.apart()
        function = reader.function(proto)
        for name, formal in step.schema.attributes.items() if step.schema else ():
            if formal.default_value.type:
                function.defaults[name] = reader.attribute(formal.default_value)
        apart = Tracer(replace(self.model, functions={}), self.binding, self.memo, reader, self.max_nodes)
        apart.first_inlined_id = step.node.id + 1
        apart._function_body(step, function, function_key(step.source), Frame(step.opsets))
        return apart.inlined

    def _bind(self, record: Graph, source: SourceGraph, inputs: Sequence[Known]) -> Scope:
        """The scope of a graph's own inputs and initializers."""
        scope: Scope = {}
        for name, stored in source.initializers.items():
            known = self.memo.stored(stored)
            scope[name] = Edge(_value(name, known, tensor=stored.record.id), known, stored=stored)
        for position, name in enumerate(source.input_names):
            if name in source.initializers and (record.kind == "main" or position >= len(inputs)):
                continue
            given = inputs[position] if position < len(inputs) else Known()
            known = self._graph_input(given, source.inputs[position])
            value = _value(name, known, graph=record.id, slot=len(record.inputs))
            scope[name] = Edge(value, known)
            record.inputs.append(value)
        return scope

    def _graph(self, record: Graph, source: SourceGraph, scope: Scope, frame: Frame) -> TracedGraph:
        if frame.depth > DEEPEST_NESTING:
            raise too_deep(DEEPEST_NESTING)
        self._work_left -= len(source.nodes) + 1
        if self._work_left < 0 or len(self.listed) + len(self.inlined) > self.max_nodes:
            raise too_many_nodes(self.max_nodes)
        own_inputs = [edge for edge in scope.values() if edge and edge.value.graph == record.id]
        traced = TracedGraph(record, source, own_inputs)
        scope[""] = None
        self.graphs.append(traced)
        steps, first_id = (self.inlined, self.first_inlined_id) if frame.functions else (self.listed, 0)
        functions, opsets = self.model.functions, frame.opsets
        stop_after = self._stop_after if record.kind == "main" else None
        for written in source.nodes:
            # One plain loop: this runs for every input of every node.
            edges, values, knowns = [], [], []
            for name in written.inputs:
                edge = scope[name] if name in scope else self._undefined(name)
                edges.append(edge)
                values.append(edge.value if edge else OMITTED)
                knowns.append(edge.known if edge else None)
            node_id, opset = first_id + len(steps), opsets.get(written.domain)
            node = Node(
                node_id, written.name, written.op_type, written.domain, opset, record.id, {}, values, []
            )
            attributes = (
                _resolved(written.attributes, frame.arguments) if frame.functions else written.attributes
            )
            step = Step(node, written, attributes, opsets, tuple(edges))
            steps.append(step)
            traced.steps.append(step)
            has_subgraphs = attributes and any(map(_GRAPHS_OF, attributes))
            if has_subgraphs or (functions and function_key(written) in functions):
                origins = self._trace_inside(step, scope, frame)
                self._define(step, [edge.known for edge in origins], source, scope, origins)
            else:
                inferred = self.memo.infer(step, knowns)
                step.signature, step.schema, step.gap = inferred.signature, inferred.schema, inferred.gap
                node.attributes = inferred.attributes
                self._define(step, inferred.outputs, source, scope)
            if (step.gap or step.graphs) and traced.failure is None:
                traced.failure = self._failure_in(step)
            if stop_after is not None and (traced.failure or len(self.listed) > stop_after):
                break
        traced.outputs = [scope.get(name) or self._undefined(name) for name in source.output_names]
        record.outputs = [edge.value for edge in traced.outputs]
        record.nodes = [step.node.id for step in traced.steps]
        return traced

    def _failure_in(self, step: Step) -> Step | None:
        if step.is_invalid:
            return step
        graphs = [self.graphs[index] for index in step.graphs]
        return next((graph.failure for graph in graphs if graph.failure and graph.repeats.times), None)

    def _trace_inside(self, step: Step, scope: Scope, frame: Frame) -> list[Edge]:
        """Trace a node's subgraphs, or the local function that it calls, and return its outputs."""
        node, key = step.node, function_key(step.source)
        function = self.model.functions.get(key)
        step.signature = self.memo.new_signature()
        step.recursive = key in frame.functions
        subgraphs = NodeSubgraphs(
            step,
            partial(self._subgraph, step, scope, frame),
            partial(self._rewind, len(self.listed), len(self.inlined), len(self.graphs)),
        )
        if function is None:
            step.schema = find_schema(node.domain, node.op_type, node.opset)
            edges = [Edge(OMITTED, known) for known in subgraphs.infer_outputs(self.memo.intern)]
        elif step.recursive:
            subgraphs.trace_as_declared()
            edges, step.gap = [], Gap("unknown_operator")
        else:
            subgraphs.trace_as_declared()
            body = self._function_body(step, function, key, frame)
            step.graphs += (body.record.id,)
            edges = body.outputs
        return edges + [Edge(OMITTED, self.memo.unknown)] * (len(step.source.outputs) - len(edges))

    def _subgraph(
        self,
        step: Step,
        outer: Scope,
        frame: Frame,
        source: SourceGraph,
        attribute: str,
        inputs: Sequence[Known],
    ) -> TracedGraph:
        record = Graph(len(self.graphs), "subgraph", source.name, step.node.id, attribute, [], [], [])
        scope = {name: outer[name] for name in source.free_names if name in outer}
        scope |= self._bind(record, source, inputs)
        return self._graph(record, source, scope, replace(frame, depth=frame.depth + 1))

    def _rewind(self, listed: int, inlined: int, graphs: int) -> None:
        """Drop what was traced since the lists had these lengths."""
        release(self.listed[listed:] + self.inlined[inlined:])
        del self.listed[listed:], self.inlined[inlined:], self.graphs[graphs:]

    def _function_body(
        self, step: Step, function: SourceFunction, key: FunctionKey, frame: Frame
    ) -> TracedGraph:
        body = function.body
        record = Graph(len(self.graphs), "function", body.name, step.node.id, None, step.node.inputs, [], [])
        scope: Scope = dict.fromkeys(body.input_names) | dict(
            zip(body.input_names, step.inputs, strict=False)
        )
        arguments = function.defaults | {attribute.name: attribute for attribute in step.attributes}
        inner = Frame(frame.opsets | function.opsets, arguments, (*frame.functions, key), frame.depth + 1)
        return self._graph(record, body, scope, inner)

    def _define(
        self, step: Step, outputs: list[Known], graph: SourceGraph, scope: Scope, origins: Sequence[Edge] = ()
    ) -> None:
        node = step.node
        stored = step.attributes[0].stored if node.op_type == "Constant" and step.attributes else None
        for known in outputs:
            if known.shape is None and graph.declared:
                outputs = self._with_declared(step, outputs, graph)
                break
        edges = []
        for slot, name in enumerate(step.source.outputs):
            known = outputs[slot]
            value = (
                _value(name, known, node.id, None, slot, stored.record.id if stored else None)
                if name
                else OMITTED
            )
            if origins:
                edge = structs.replace(origins[slot], value=value, known=known)
            else:
                edge = Edge(value, known, None if stored else step, slot, stored)
            if name:
                scope[name] = edge
            node.outputs.append(value)
            edges.append(edge)
        step.outputs = tuple(edges)

    def _with_declared(self, step: Step, outputs: list[Known], graph: SourceGraph) -> list[Known]:
        """Fill in outputs of unknown shape from the types that the graph declares.

        Stored types can be stale, so their shapes serve only behind an operator that we know nothing of.
        """
        inputs = [edge.known for edge in step.inputs if edge]
        behind_unknown = (
            step.gap.reason == "unknown_operator" if step.gap else not all(each.dtype for each in inputs)
        )
        static = min([max(each.static, WHEN_FIXED) for each in inputs], default=ALWAYS)
        filled = list(outputs)
        for slot, name in enumerate(step.source.outputs):
            known = outputs[slot]
            if known.shape is not None or known.container is not None or name not in graph.declared:
                continue
            if behind_unknown:
                declared = from_type(graph.declared[name], self.binding.dims)
            elif known.dtype is None:
                declared = from_type(without_shapes(graph.declared[name]))
            else:
                continue
            declared.dtype = known.dtype or declared.dtype
            filled[slot] = self.memo.intern(declared, NEVER, static if declared.complete else NEVER)
        return filled

    def _undefined(self, name: str) -> Edge:
        return Edge(Value(name), self.memo.unknown)


def _value(
    name: str,
    known: Known,
    producer: int | None = None,
    graph: int | None = None,
    slot: int | None = None,
    tensor: int | None = None,
) -> Value:
    constant, static = FIXITY_NAMES[known.constant], FIXITY_NAMES[known.static]
    return Value(
        name,
        known.dtype,
        known.listed_shape,
        producer,
        graph,
        slot,
        tensor,
        constant,
        static,
        known.listed_value,
    )


def _resolved(attributes: tuple[Attribute, ...], arguments: dict[str, Attribute]) -> tuple[Attribute, ...]:
    if not any(attribute.reference for attribute in attributes):
        return attributes
    resolved = []
    for attribute in attributes:
        if not attribute.reference:
            resolved.append(attribute)
        elif given := arguments.get(attribute.reference):
            resolved.append(structs.replace(given, name=attribute.name, key=(attribute.name, given.key)))
    return tuple(resolved)
