"""Gives a lone node the neighbours that it has in a real graph, where a delegate treats the model's edge apart."""

from collections.abc import Sequence
from copy import deepcopy

from onnx import ModelProto, TensorProto, TensorShapeProto, ValueInfoProto, helper

from onnxray.probing.probes import operator_of
from onnxray.probing.runtime import SUBJECT
from onnxray.report.compatibility import NOISE_LIKE, QUANTIZERS
from onnxray.targets.spec import Target

_INDEXING = ("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND", "Where")


def placements(model: ModelProto, delegate: Target) -> list[ModelProto]:
    """Returns the models in which to try a probe's node."""
    operator, graph = operator_of(model), model.graph
    if operator and graph.node[0].op_type in QUANTIZERS:
        return [model if delegate.edge_quantizers else _inner_quantizer(model)]
    if not operator.startswith("::"):
        return [model]
    if graph.node[0].op_type in NOISE_LIKE and [*map(_type_of, graph.input)] == [
        *map(_type_of, graph.output)
    ]:
        return [model, _as_added_noise(model)]
    ports = (*graph.input, *graph.output)
    ranks = [len(_dims(port)) for port in ports if _type_of(port) == TensorProto.INT64]
    # On an empty tensor a neighbour may fail, and hide what became of the node.
    is_empty = any(dim.HasField("dim_value") and not dim.dim_value for port in ports for dim in _dims(port))
    if delegate.max_int64_edge_rank is not None and max(ranks, default=0) > delegate.max_int64_edge_rank:
        return []  # It would fail for that, and neighbours would too if the node fell back.
    return [model] if is_empty or not graph.input else [model, *_with_inner_int64(model)]


def _as_subject(model: ModelProto) -> ModelProto:
    edited = deepcopy(model)
    edited.graph.node[0].name = SUBJECT
    return edited


def _inner_quantizer(model: ModelProto) -> ModelProto:
    edited = _as_subject(model)
    graph, node = edited.graph, edited.graph.node[0]
    if node.op_type == "QuantizeLinear":
        outer, node.input[0] = node.input[0], "inner"
        graph.node.insert(0, helper.make_node("Abs", [outer], ["inner"]))
        return edited
    outer, node.output[0] = node.output[0], "inner"
    if graph.input:
        graph.node.append(helper.make_node("Abs", ["inner"], [outer]))
    else:  # It dequantizes a weight.
        graph.input.append(helper.make_tensor_value_info("data", _type_of(graph.output[0]), [1]))
        graph.node.append(helper.make_node("Add", ["inner", "data"], [outer]))
    return edited


def _as_added_noise(model: ModelProto) -> ModelProto:
    """Alone, it reads no element of its input, and a partition that reads nothing may fail for that."""
    edited = _as_subject(model)
    node = edited.graph.node[0]
    outer, node.output[0] = node.output[0], "inner"
    edited.graph.node.append(helper.make_node("Add", ["inner", node.input[0]], [outer]))
    return edited


def _with_inner_int64(model: ModelProto) -> list[ModelProto]:
    """Returns a node that has int64 data with int32 ports, on each side and on both."""
    graph, node = model.graph, model.graph.node[0]
    outputs = {port.name for port in graph.output if _type_of(port) == TensorProto.INT64}
    data = node.input if outputs or node.op_type in _INDEXING else node.input[:1]
    inputs = {port.name for port in graph.input if _type_of(port) == TensorProto.INT64 and port.name in data}
    choices = (inputs, outputs, inputs | outputs) if inputs and outputs else (inputs | outputs,)
    return [_with_int32_ports(model, names) for names in choices if names]


def _with_int32_ports(model: ModelProto, ports: set[str]) -> ModelProto:
    edited = _as_subject(model)
    graph, node = edited.graph, edited.graph.node[0]
    inputs, outputs = ([port for port in side if port.name in ports] for side in (graph.input, graph.output))
    names = {name: f"{name} inside" for name in ports}
    node.input[:] = [names.get(name, name) for name in node.input]
    node.output[:] = [names.get(name, name) for name in node.output]
    for port in outputs:  # The Abs keeps two Casts from being merged.
        graph.node.append(helper.make_node("Abs", [names[port.name]], [f"{port.name} wide"]))
        graph.node.append(helper.make_node("Cast", [f"{port.name} wide"], [port.name], to=TensorProto.INT32))
    for port in inputs:
        graph.node.insert(0, helper.make_node("Cast", [port.name], [names[port.name]], to=TensorProto.INT64))
    for port in (*inputs, *outputs):
        port.type.tensor_type.elem_type = TensorProto.INT32
    return edited


def _type_of(port: ValueInfoProto) -> int:
    return port.type.tensor_type.elem_type


def _dims(port: ValueInfoProto) -> Sequence[TensorShapeProto.Dimension]:
    return port.type.tensor_type.shape.dim
