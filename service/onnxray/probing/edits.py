"""Single changes to a model. Each returns a copy, which may no longer be valid."""

from collections.abc import Collection, Mapping
from copy import deepcopy

import numpy as np
from onnx import (
    AttributeProto,
    GraphProto,
    ModelProto,
    TensorProto,
    defs,
    helper,
    numpy_helper,
)

from onnxray.modelfile.editing import item_type

TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
_ATTRIBUTE_TYPES = (
    TensorProto.FLOAT,
    TensorProto.FLOAT16,
    TensorProto.DOUBLE,
    TensorProto.INT32,
    TensorProto.INT64,
)


def opset_of(model: ModelProto) -> int | None:
    return next((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), None)


def without_constants(model: ModelProto) -> ModelProto:
    """Returns the model with each stored tensor as an input."""
    edited = deepcopy(model)
    graph = edited.graph
    declared = {port.name for port in graph.input}
    for tensor in graph.initializer:
        if tensor.name not in declared:
            graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    del graph.initializer[:]
    return edited


def with_constants(
    model: ModelProto, values: Mapping[str, TensorProto], names: Collection[str]
) -> ModelProto:
    """Stores the named inputs as initializers."""
    edited = deepcopy(model)
    del edited.graph.input[:]
    for port in model.graph.input:
        if port.name in names and port.name in values:
            edited.graph.initializer.append(values[port.name])
            edited.graph.initializer[-1].name = port.name
        else:
            edited.graph.input.append(port)
    edited.ir_version = max(edited.ir_version, 4)
    return edited


def with_attribute(model: ModelProto, attribute: AttributeProto) -> ModelProto:
    """Sets an attribute of the model's one node."""
    edited = without_attribute(model, attribute.name)
    edited.graph.node[0].attribute.append(attribute)
    return edited


def without_attribute(model: ModelProto, name: str) -> ModelProto:
    edited = deepcopy(model)
    attributes = edited.graph.node[0].attribute
    for attribute in [each for each in attributes if each.name == name]:
        attributes.remove(attribute)
    _forget_output_sizes(edited)
    return edited


def with_first_inputs(model: ModelProto, count: int) -> ModelProto:
    """Leaves the model's one node only its first inputs."""
    edited = deepcopy(model)
    graph = edited.graph
    del graph.node[0].input[count:]
    for port in [port for port in graph.input if port.name not in graph.node[0].input]:
        graph.input.remove(port)
    _forget_output_sizes(edited)
    return edited


def retyped(model: ModelProto, old: int, new: int, names: Collection[str] | None = None) -> ModelProto:
    """Changes one element type into another: everywhere, or for the named inputs, outputs and initializers."""
    edited = deepcopy(model)
    _retype_graph(edited.graph, old, new, names)
    return edited


def restamped(model: ModelProto, opset: int) -> ModelProto:
    """Imports another opset. A lone node's constant inputs become the attributes that they were there."""
    edited = deepcopy(model)
    for each in edited.opset_import:
        if each.domain in ("", "ai.onnx"):
            each.version = opset
    edited.ir_version = max(4, helper.find_min_ir_version_for(edited.opset_import, ignore_unknown=True))
    node = edited.graph.node[0]
    if len(edited.graph.node) == 1 and not node.domain and defs.has(node.op_type, opset):
        _fit_to_schema(edited.graph, defs.get_schema(node.op_type), defs.get_schema(node.op_type, opset))
    return edited


def _fit_to_schema(graph: GraphProto, newest: defs.OpSchema, schema: defs.OpSchema) -> None:
    node = graph.node[0]
    stored = {tensor.name: tensor for tensor in graph.initializer}
    while len(schema.inputs) < len(node.input) <= len(newest.inputs):
        name, value = newest.inputs[len(node.input) - 1].name, node.input[-1]
        if value and (value not in stored or name not in schema.attributes):
            break
        if value:
            elements = numpy_helper.to_array(stored[value]).ravel().tolist()
            kind = schema.attributes[name].type
            is_list = kind in (defs.OpSchema.AttrType.INTS, defs.OpSchema.AttrType.FLOATS)
            if not elements or stored[value].data_type not in _ATTRIBUTE_TYPES:
                break
            node.attribute.append(helper.make_attribute(name, elements if is_list else elements[0]))
            graph.initializer.remove(stored[value])
        del node.input[-1]


def _forget_output_sizes(model: ModelProto) -> None:
    for port in model.graph.output:
        for dim in port.type.tensor_type.shape.dim:
            dim.Clear()


def _retype_graph(graph: GraphProto, old: int, new: int, names: Collection[str] | None) -> None:
    for port in (*graph.input, *graph.output, *graph.value_info):
        declared = item_type(port.type)
        if (names is None or port.name in names) and declared.tensor_type.elem_type == old:
            declared.tensor_type.elem_type = new
    tensors = [tensor for tensor in graph.initializer if names is None or tensor.name in names]
    for node in graph.node:
        if names is not None and not any(name in names for name in node.output):
            continue
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _retype_graph(attribute.g, old, new, None)
            elif attribute.HasField("t"):
                tensors.append(attribute.t)
            elif attribute.name in TYPE_ATTRIBUTES and attribute.i == old:
                attribute.i = new
    for tensor in tensors:
        if tensor.data_type == old:
            tensor.CopyFrom(converted(tensor, new))


def converted(tensor: TensorProto, dtype: int) -> TensorProto:
    values = numpy_helper.to_array(tensor)
    if TensorProto.STRING in (dtype, tensor.data_type):
        values = np.full(values.shape, "1", object) if dtype == TensorProto.STRING else np.ones(values.shape)
    elif values.dtype.type.__module__ != "numpy" or values.dtype.kind == "c":
        values = values.real.astype(np.float32)  # The narrow types do not convert into each other.
    with np.errstate(all="ignore"):
        return numpy_helper.from_array(values.astype(helper.tensor_dtype_to_np_dtype(dtype)), tensor.name)
