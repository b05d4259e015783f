"""Short ways to build test models. IR version and opset are pinned, since onnx's defaults run ahead of runtimes."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import (
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    ValueInfoProto,
    helper,
    numpy_helper,
)

Shape = Sequence[int | str | None] | None


def value(name: str, shape: Shape, dtype: int = TensorProto.FLOAT) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, dtype, shape)


def noise(seed: str, *shape: int) -> np.ndarray:
    """Repeatable float32 values that differ from one seed to the next."""
    rng = np.random.default_rng(zlib.crc32(seed.encode()))
    return rng.uniform(-1, 1, shape).astype(np.float32)


def weight(name: str, *shape: int) -> TensorProto:
    return numpy_helper.from_array(noise(name, *shape), name)


def tensor(name: str, values: Any, dtype: str) -> TensorProto:
    return numpy_helper.from_array(np.array(values, dtype), name)


def raw(name: str, dtype: int, dims: Sequence[int], data: bytes) -> TensorProto:
    return TensorProto(name=name, data_type=dtype, dims=dims, raw_data=data)


def external(name: str, dims: Sequence[int], **where: str | int) -> TensorProto:
    """A float32 tensor whose bytes are in another file."""
    proto = TensorProto(name=name, data_type=TensorProto.FLOAT, dims=dims)
    proto.data_location = TensorProto.EXTERNAL
    for key, entry in where.items():
        proto.external_data.add(key=key, value=str(entry))
    return proto


def constant(stored: TensorProto) -> NodeProto:
    return helper.make_node("Constant", [], [stored.name], value=stored)


def graph(
    nodes: Sequence[NodeProto],
    inputs: Sequence[ValueInfoProto],
    outputs: Sequence[ValueInfoProto],
    initializers: Sequence[TensorProto] = (),
) -> GraphProto:
    return helper.make_graph(nodes, f"to_{outputs[-1].name}", inputs, outputs, initializers)


def model(
    main_graph: GraphProto,
    opsets: Mapping[str, int] | None = None,
    ir_version: int = 8,
    functions: Sequence[FunctionProto] = (),
) -> ModelProto:
    imports = [helper.make_opsetid(*pair) for pair in (opsets or {"": 17}).items()]
    return helper.make_model(main_graph, opset_imports=imports, ir_version=ir_version, functions=functions)


def varint(number: int) -> bytes:
    low, rest = number & 0x7F, number >> 7
    return bytes([low | 0x80]) + varint(rest) if rest else bytes([low])


def delimited(number: int, payload: bytes) -> bytes:
    """A length-delimited protobuf field."""
    return varint(number << 3 | 2) + varint(len(payload)) + payload


def with_encoded_initializer(proto: ModelProto, encoded: bytes) -> bytes:
    """Serialise a model, adding one initializer that was encoded by hand."""
    versions = ModelProto(ir_version=proto.ir_version, opset_import=proto.opset_import)
    header: bytes = versions.SerializeToString()
    body = proto.graph.SerializeToString() + delimited(GraphProto.INITIALIZER_FIELD_NUMBER, encoded)
    return header + delimited(ModelProto.GRAPH_FIELD_NUMBER, body)


def parsed(text: str, *initializers: TensorProto, opset: int = 18, imports: str = "") -> ModelProto:
    """A model from a graph, and perhaps functions, in `onnx.parser` syntax."""
    proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}{imports}]> {text}')
    proto.graph.initializer.extend(initializers)
    return proto
