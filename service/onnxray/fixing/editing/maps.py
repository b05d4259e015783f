"""Carry map types through onnx-ir, which has none. Each travels as an opaque type that spells it out."""

from collections.abc import Iterator

import onnx_ir as ir
from onnx import ModelProto, TypeProto

from onnxray.modelfile.editing import all_graphs, all_nodes

_DOMAIN = "onnxray.map"


def from_proto(proto: ModelProto) -> ir.Model:
    """The message is changed, and belongs to the result from now on."""
    for declared in _innermost_types(proto):
        if declared.HasField("map_type"):
            spelling = declared.map_type.SerializeToString().hex()
            declared.opaque_type.CopyFrom(TypeProto.Opaque(domain=_DOMAIN, name=spelling))
    return ir.serde.deserialize_model(proto)


def to_proto(model: ir.Model) -> ModelProto:
    proto = ir.serde.serialize_model(model)
    for declared in _innermost_types(proto):
        if declared.opaque_type.domain == _DOMAIN:
            declared.map_type.CopyFrom(TypeProto.Map.FromString(bytes.fromhex(declared.opaque_type.name)))
    return proto


def _innermost_types(proto: ModelProto) -> Iterator[TypeProto]:
    """Yields each declared type, or what it holds if it is a sequence or an optional."""
    values = [
        value for graph in all_graphs(proto) for value in (*graph.input, *graph.output, *graph.value_info)
    ]
    values += [value for function in proto.functions for value in function.value_info]
    types = [value.type for value in values]
    types += [each.tp for node in all_nodes(proto) for each in node.attribute if each.HasField("tp")]
    for declared in types:
        while (kind := declared.WhichOneof("value")) in ("sequence_type", "optional_type"):
            declared = getattr(declared, kind).elem_type
        yield declared
