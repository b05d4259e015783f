"""Move the nodes of functions, and of the branches and trips that a feed takes, into the main graph.

Only a main graph's values can be read or replaced. While nodes are moved and renamed, each keeps the id that it
has in its report as its doc string.
"""

import itertools
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from onnx import (
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    helper,
    numpy_helper,
)

from onnxray.analysis import analyze_files
from onnxray.modelfile.editing import (
    bind_attributes,
    import_default_domain,
    keep_only,
    set_nodes,
    subgraphs,
    with_nested,
)
from onnxray.modelfile.writing import write_model
from onnxray.report import Report
from onnxray.report.graph import Graph, Node
from onnxray.report.input_sizes import InputSizes
from onnxray.running.runtimes.base import Feed
from onnxray.running.session.staging import StagedModel
from onnxray.text.cleaning import clean_texts

_DEEPEST_SUBGRAPH = 4
_MOST_UNROLLED_NODES = 2000  # Of one Loop.
_TRIP = "onnxray_trip"


@contextmanager
def inline_both(
    head: StagedModel, feed: Feed, base: StagedModel, base_feed: Feed
) -> Iterator[tuple[StagedModel, StagedModel, dict[int, int]]]:
    """Gives the inlined head and base, and the ids that the inlined head's nodes have in the head itself.

    A model with nothing to inline is given as it is, with no ids. Raises RuntimeFailure.
    """
    new, old = _Inliner(head, feed), _Inliner(base, base_feed)
    for _ in range(_DEEPEST_SUBGRAPH):
        taken, taken_in_base = new.courses(), old.courses()
        # If the two take different courses, the cause lies before the If or Loop, which must then stay.
        if not (taken or taken_in_base) or (len(taken) == len(taken_in_base) and taken != taken_in_base):
            break
        new.follow(taken)
        old.follow(taken_in_base)
    with ExitStack() as stack:
        (flat_head, ids), (flat_base, _) = new.staged(stack), old.staged(stack)
        yield flat_head, flat_base, ids


class _Inliner:
    def __init__(self, model: StagedModel, feed: Feed) -> None:
        self._model, self._feed = model, feed
        self._proto = model.editable()
        self._held = model.report.graphs_by_parent()
        self._functions = {(each.domain, each.name, each.overload): each for each in self._proto.functions}
        self._has_inlined = False
        self._numbers = itertools.count()
        self._taken = {tensor.name for tensor in self._proto.graph.initializer}
        self._taken.update(name for node in self._proto.graph.node for name in node.output)
        self._closed_loops: set[str] = set()  # Too long to unroll, by their doc strings.
        if self._held:
            import_default_domain(self._proto)
            self._inline_functions(self._proto.graph, model.report.graphs[0])

    def courses(self) -> list[int]:
        """Returns, for the main graph, the condition of each If as 0 or 1, and the trips of each Loop."""
        proto = ModelProto.FromString(self._proto.SerializeToString())
        probes: list[tuple[str, str]] = []
        for node in filter(self._can_open, proto.graph.node):
            if node.op_type == "Loop":
                body = helper.get_node_attr_value(node, "body")
                body.node.append(helper.make_node("Identity", [body.input[0].name], [_TRIP]))
                body.output.append(helper.make_tensor_value_info(_TRIP, TensorProto.INT64, None))
                node.output.append(f"{_TRIP}s_{len(probes)}")
            probes.append((node.op_type, node.input[0] if node.op_type == "If" else node.output[-1]))
        if not probes:
            return []
        keep_only(proto.graph, list(dict.fromkeys(name for _, name in probes)))
        with self._model.load_edited(proto) as session:
            values = session.run(self._feed)
        return [int(values[name].all()) if kind == "If" else values[name].size for kind, name in probes]

    def follow(self, courses: list[int]) -> None:
        """Replaces each If by the branch that it takes, and each Loop by its trips."""
        remaining, nodes = iter(courses), []
        for node, can_open in [(each, self._can_open(each)) for each in self._proto.graph.node]:
            if not can_open:
                nodes.append(node)
            elif node.op_type == "Loop":
                nodes += self._unrolled(node, next(remaining))
            else:
                branch = helper.get_node_attr_value(node, "then_branch" if next(remaining) else "else_branch")
                names = self._hoist_weights(branch) | self._fresh_names(branch.node)
                nodes += _connected(branch.node, names, [port.name for port in branch.output], node)
        set_nodes(self._proto.graph, nodes)

    def staged(self, stack: ExitStack) -> tuple[StagedModel, dict[int, int]]:
        """Returns the inlined model, whose files last as long as the stack, and its nodes' original ids."""
        model, graph = self._model, self._proto.graph
        if not self._has_inlined:
            return model, {}
        keep_only(graph, [port.name for port in graph.output])
        with model.process.noting_machine_faults():
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=model.folder.parent)))
            path = folder / "inlined.onnx"
            write_model(self._proto.SerializeToString(), model.skeleton.payloads, model.model.path, path)
            report = analyze_files(path, model.model.data, InputSizes(model.report.summary.dims)).report
        flat = StagedModel(replace(model.model, path=path, report=report), folder / "staged", model.process)
        return flat, dict(_original_ids(graph, report, report.graphs[0], report.graphs_by_parent()))

    def _inline_functions(self, proto: GraphProto, graph: Graph) -> None:
        set_nodes(proto, self._expanded(proto.node, graph))

    def _expanded(self, protos: Sequence[NodeProto], graph: Graph) -> list[NodeProto]:
        """Returns the nodes in execution order, marked with their ids, and with each call replaced by its body."""
        expanded = []
        for proto, node in _paired(protos, self._model.report, graph):
            proto.doc_string = str(node.id)
            if node.id in self._model.names.given:
                proto.name = ""  # The inlined model gives out the same names again.
            held = {each.attribute: each for each in self._held.get(node.id, ())}
            for attribute in proto.attribute:
                if attribute.HasField("g") and attribute.name in held:
                    self._inline_functions(attribute.g, held[attribute.name])
            function = self._functions.get((proto.domain, proto.op_type, proto.overload))
            expanded += self._body(proto, function, held[None]) if function and None in held else [proto]
        return expanded

    def _body(self, call: NodeProto, function: FunctionProto, graph: Graph) -> list[NodeProto]:
        nodes = list(GraphProto(node=function.node).node)
        given = {attribute.name: attribute for attribute in (*function.attribute_proto, *call.attribute)}
        for node in with_nested(nodes):
            bind_attributes(node, given)
        nodes = self._expanded(nodes, graph)
        imported = {opset.domain for opset in self._proto.opset_import}
        self._proto.opset_import.extend(each for each in function.opset_import if each.domain not in imported)
        arguments = dict.fromkeys(function.input, "") | dict(zip(function.input, call.input, strict=False))
        return _connected(nodes, self._fresh_names(nodes) | arguments, function.output, call)

    def _can_open(self, node: NodeProto) -> bool:
        if node.domain not in ("", "ai.onnx") or node.doc_string in self._closed_loops:
            return False
        has_sequences = (self._model.report.summary.opset or 0) >= 11
        return node.op_type == "If" or (node.op_type == "Loop" and has_sequences)

    def _unrolled(self, loop: NodeProto, trips: int) -> list[NodeProto]:
        body = helper.get_node_attr_value(loop, "body")
        if not 0 < trips * len(list(with_nested(body.node))) <= _MOST_UNROLLED_NODES:
            self._closed_loops.add(loop.doc_string)
            return [loop]
        nodes: list[NodeProto] = []

        def add(op_type: str, inputs: list[str], output: str, **attributes: Any) -> str:
            if output:
                nodes.append(
                    helper.make_node(op_type, inputs, [output], doc_string=loop.doc_string, **attributes)
                )
            return output

        weights, carried, per_trip = self._hoist_weights(body), list(loop.input[2:]), []
        going = add("Constant", [], self._new_name(), value=numpy_helper.from_array(np.array(True)))
        for trip in range(trips):
            number = add(
                "Constant", [], self._new_name(), value=numpy_helper.from_array(np.array(trip, np.int64))
            )
            copies = GraphProto(node=body.node).node
            arguments = dict(zip((port.name for port in body.input), [number, going, *carried], strict=True))
            results = [self._new_name() for _ in body.output[1:]]
            names = weights | self._fresh_names(copies) | arguments
            holder = NodeProto(output=results, doc_string=loop.doc_string)
            nodes += _connected(copies, names, [port.name for port in body.output[1:]], holder)
            carried = results[: len(carried)]
            per_trip.append(results[len(carried) :])
        for last, output in zip(carried, loop.output, strict=False):
            add("Identity", [last], output)
        for pieces, output in zip(zip(*per_trip, strict=True), loop.output[len(carried) :], strict=False):
            sequence = add("SequenceConstruct", list(pieces), self._new_name())
            add("ConcatFromSequence", [sequence], output, axis=0, new_axis=1)
        return nodes

    def _hoist_weights(self, body: GraphProto) -> dict[str, str]:
        """Copies a subgraph's initializers to the main graph, and returns their new names."""
        names = {}
        for tensor in (*body.initializer, *(each.values for each in body.sparse_initializer)):
            names[tensor.name] = (
                f"{tensor.name}_{self._new_name()}" if tensor.name in self._taken else tensor.name
            )
            tensor.name = names[tensor.name]
            self._taken.add(tensor.name)
        self._proto.graph.initializer.extend(body.initializer)
        self._proto.graph.sparse_initializer.extend(body.sparse_initializer)
        return names

    def _fresh_names(self, nodes: Sequence[NodeProto]) -> dict[str, str]:
        """Returns new names for the values that a body defines. Its nodes lose theirs, which copies would repeat."""
        self._has_inlined = True
        names: list[str] = []
        for node in with_nested(nodes):
            node.name = ""
            names += node.output
            names += [port.name for graph in subgraphs(node) for port in graph.input]
        return {name: self._new_name() for name in names if name}

    def _new_name(self) -> str:
        return f"onnxray_inlined_{next(self._numbers)}"


def _paired(protos: Sequence[NodeProto], report: Report, graph: Graph) -> list[tuple[NodeProto, Node]]:
    """Pairs a graph's nodes with the report's, in execution order. Within a graph, its outputs identify a node."""
    by_outputs = {tuple(clean_texts(list(proto.output))): proto for proto in protos}
    nodes = map(report.node, graph.nodes)
    return [(by_outputs[tuple(value.name for value in node.outputs)], node) for node in nodes]


def _original_ids(
    proto: GraphProto, report: Report, graph: Graph, held: dict[int, list[Graph]]
) -> Iterator[tuple[int, int]]:
    for node_proto, node in _paired(proto.node, report, graph):
        original = int(node_proto.doc_string)
        yield node.id, original
        for inner in held.get(node.id, ()):
            if inner.attribute is not None:
                yield from _original_ids(
                    helper.get_node_attr_value(node_proto, inner.attribute), report, inner, held
                )


def _connected(
    nodes: Sequence[NodeProto], names: dict[str, str], results: Sequence[str], holder: NodeProto
) -> list[NodeProto]:
    """Returns a body's nodes with their values renamed, so that its results are the holder's outputs."""
    made, copies = {name for node in nodes for name in node.output}, []
    for result, output in zip(results, holder.output, strict=False):
        if output and result in made:
            made.remove(result)
            names[result] = output
        elif output:
            source = names.get(result, result)
            copies.append(helper.make_node("Identity", [source], [output], doc_string=holder.doc_string))
    for node in with_nested(nodes):
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
        for graph in subgraphs(node):
            for port in (*graph.input, *graph.output, *graph.value_info):
                port.name = names.get(port.name, port.name)
            for tensor in graph.initializer:
                tensor.name = names.get(tensor.name, tensor.name)
    return [*nodes, *copies]
