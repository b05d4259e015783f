"""Find the nodes that no trial reaches, since nothing is known of what a change does to them."""

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from onnxray.modelfile.editing import all_graphs, subgraphs, with_nested
from onnxray.running.inputs.trials import Trial
from onnxray.running.session.staging import StagedModel

_FIRST_OPSET_WITH_AXES_AS_INPUT = 18


def unreached_values(model: StagedModel, trials: list[Trial]) -> set[str]:
    """Returns the outputs of the nodes in each branch or loop that never ran. Names must be unique."""
    proto = model.editable()
    count = len(list(all_graphs(proto)))
    if count == 1:
        return set()
    tracer = _Tracer(count, model.report.summary.opset or 1)
    values = {name for node in with_nested(proto.graph.node) for name in node.output}
    marks = tracer.trace(proto.graph)
    with model.load_edited(proto) as session:
        for trial in trials:
            for index in np.flatnonzero(np.asarray(session.run(trial.feed)[marks])):
                values -= tracer.values[index]
    return values


class _Tracer:
    """Gives each graph one more output: a row with a 1 for itself and for each graph that ran within it."""

    def __init__(self, graph_count: int, opset: int) -> None:
        self.values: list[set[str]] = []  # What each graph computes whenever it runs.
        self._width = graph_count
        self._opset = opset
        self._name_count = 0

    def trace(self, graph: GraphProto) -> str:
        own = np.zeros((1, self._width), np.float32)
        own[0, len(self.values)] = 1
        self.values.append(_computed_in(graph))
        rows = [self._constant(graph, own)]
        for node in [node for node in graph.node if _is_traced(node)]:
            for inner in subgraphs(node):
                self.trace(inner)
            node.output.append(self._name())  # A Loop stacks the rows of its trips.
            shape = self._constant(graph, np.array([-1, self._width], np.int64))
            rows.append(self._add(graph, "Reshape", [node.output[-1], shape]))
        stacked = self._add(graph, "Concat", rows, axis=0)
        if self._opset >= _FIRST_OPSET_WITH_AXES_AS_INPUT:
            marks = self._add(graph, "ReduceMax", [stacked, self._constant(graph, np.zeros(1, np.int64))])
        else:
            marks = self._add(graph, "ReduceMax", [stacked], axes=[0])
        graph.output.append(helper.make_tensor_value_info(marks, TensorProto.FLOAT, [1, self._width]))
        return marks

    def _constant(self, graph: GraphProto, array: np.typing.NDArray[np.generic]) -> str:
        graph.initializer.append(numpy_helper.from_array(array, self._name()))
        return str(graph.initializer[-1].name)

    def _add(self, graph: GraphProto, op_type: str, inputs: list[str], **attributes: int | list[int]) -> str:
        node = helper.make_node(op_type, inputs, [self._name()])
        node.attribute.extend(helper.make_attribute(*each) for each in attributes.items())
        graph.node.append(node)
        return str(node.output[0])

    def _name(self) -> str:
        self._name_count += 1
        return f"onnxray_trace_{self._name_count}"


def _is_traced(node: NodeProto) -> bool:
    return node.op_type in ("If", "Loop") and node.domain in ("", "ai.onnx")


def _computed_in(graph: GraphProto) -> set[str]:
    """The body of another operator, such as Scan, runs with its node."""
    names = {name for node in graph.node for name in node.output}
    bodies = [body for node in graph.node if not _is_traced(node) for body in subgraphs(node)]
    return names.union(*map(_computed_in, bodies))
