"""ONNX's own type and shape inference, one node at a time."""

import re
from functools import lru_cache

import onnx
from onnx import NodeProto, TensorProto, TypeProto
from onnx.defs import OpSchema

from onnxray.analysis.operators.known import Call, InvalidNodeError, Known, broadcast, from_type, rule
from onnxray.analysis.operators.schemas import find_schema
from onnxray.analysis.reading.dtypes import Array
from onnxray.report.base import DEFAULT_DOMAIN
from onnxray.report.dtypes import DTYPES, dtype_name
from onnxray.text.cleaning import clean_text

# From these opsets on, ONNX infers what runtimes do at every opset: negative axes, and no pooling window that
# starts in the padding.
_RIGHT_SINCE = dict.fromkeys(("Concat", "Flatten", "Split", "Squeeze", "Unsqueeze"), 11) | dict.fromkeys(
    ("AveragePool", "LpPool", "MaxPool"), 22
)


def plain_node(call: Call, schema: OpSchema) -> NodeProto:
    """The call under simple names, without attributes that the schema would refuse."""
    node = NodeProto(
        op_type=schema.name,
        domain=schema.domain,
        input=[f"i{index}" if known else "" for index, known in enumerate(call.inputs)],
        output=[f"o{index}" if used else "" for index, used in enumerate(call.outputs)],
    )
    allowed = _attribute_names(schema)
    for attribute in call.attributes:
        if attribute.name in allowed:
            node.attribute.append(attribute.proto)
            if attribute.proto.name != attribute.name:
                node.attribute[-1].name = attribute.name
    return node


def inferred_types(call: Call, schema: OpSchema) -> list[TypeProto | None]:
    """Raises InvalidNodeError where ONNX refuses the inputs."""
    usable = _schema_with_inference(schema)
    inferred = {}
    # Some of ONNX's inference functions read an input's type without checking that it has one.
    if usable and all(known.dtype for known in call.inputs if known):
        types = {f"i{index}": known.type_proto() for index, known in enumerate(call.inputs) if known}
        data = {
            f"i{index}": _tensor_proto(known, array)
            for index, known in enumerate(call.inputs)
            if known and (array := known.whole_data) is not None and array.dtype.kind in "iuf"
        }
        imports = [_import(usable.domain, usable.since_version)]
        try:
            inferred = onnx.shape_inference.infer_node_outputs(
                usable, plain_node(call, usable), types, data, opset_imports=imports
            )
        except MemoryError:
            raise
        except Exception as error:
            if schema.has_type_and_shape_inference_function and not schema.deprecated:
                raise InvalidNodeError(_reason(error)) from None
    return [inferred.get(f"o{index}") for index in range(len(call.outputs))]


def infer_standard(call: Call, schema: OpSchema) -> list[Known]:
    """Raises InvalidNodeError where ONNX refuses the inputs."""
    outputs = []
    for index, proto in enumerate(inferred_types(call, schema)):
        known = Known() if proto is None else from_type(proto)
        if (
            proto is not None
            and not known.complete
            and any(dim.dim_value < 0 for dim in proto.tensor_type.shape.dim)
        ):
            raise InvalidNodeError("an output would have a negative size")
        known.dtype = known.dtype or output_dtype(call, schema, index)
        outputs.append(known)
    return outputs


def _tensor_proto(known: Known, data: Array) -> TensorProto:
    return TensorProto(data_type=DTYPES[known.dtype or ""].code, dims=data.shape, raw_data=data.tobytes())


def output_dtype(call: Call, schema: OpSchema, index: int) -> str | None:
    """The type that the schema alone gives an output: its only one, or an input's."""
    if not schema.outputs:
        return None
    output = schema.outputs[min(index, len(schema.outputs) - 1)]
    if len(output.types) == 1 and (match := re.fullmatch(r"tensor\((\w+)\)", next(iter(output.types)))):
        return dtype_name(TensorProto.DataType.Value(match[1].upper()))
    if isinstance(target := call.attribute("to"), int) and schema.name == "Cast":
        return dtype_name(target)
    formal = schema.inputs
    for position, known in enumerate(call.inputs if formal and output.is_homogeneous else ()):
        if known and known.dtype and formal[min(position, len(formal) - 1)].type_str == output.type_str:
            return known.dtype
    return None


@lru_cache(maxsize=4096)
def _attribute_names(schema: OpSchema) -> frozenset[str]:
    return frozenset(schema.attributes)


@lru_cache(maxsize=64)
def _import(domain: str, version: int) -> onnx.OperatorSetIdProto:
    return onnx.helper.make_opsetid(domain, version)


@lru_cache(maxsize=4096)
def _schema_with_inference(schema: OpSchema) -> OpSchema | None:
    """The oldest schemas have no inference and deprecated ones refuse it; their nearest revision serves."""
    domain = schema.domain or DEFAULT_DOMAIN
    since = max(schema.since_version, _RIGHT_SINCE.get(schema.name, 0))
    for version in (since, *((since - 1,) if schema.deprecated else ()), *range(since + 1, since + 8)):
        other = find_schema(domain, schema.name, version)
        if other and other.has_type_and_shape_inference_function and not other.deprecated:
            return other
    return None


def _reason(error: Exception) -> str:
    text = re.sub(r"\[\w+Error\]|\(op_type:[^)]*\):?|Node\(\)", "", clean_text(str(error)))
    return " ".join(text.split())[:300].rstrip(".")


# The commonest operators in their plain form, where asking ONNX takes several times as long as answering.
#
# Each rule leaves anything unusual or wrong to ONNX, which then also words the error.


def _is_plain(call: Call, input_count: int, dtype: str, since_opset: int) -> bool:
    """Whether the node has no attributes, one output, and that many inputs of that type with known shapes."""
    if call.schema is None or call.schema.since_version < since_opset:
        return False
    if call.attributes or len(call.inputs) != input_count or list(call.outputs) != [True]:
        return False
    return all(known and known.dtype == dtype and known.complete for known in call.inputs)


@rule(DEFAULT_DOMAIN, "Relu", "Sigmoid", "Tanh", "Erf", "Sqrt", "Neg")
def unary(call: Call) -> list[Known] | None:
    return [Known("float32", call.shape(0))] if _is_plain(call, 1, "float32", since_opset=6) else None


@rule(DEFAULT_DOMAIN, "Clip")
def clip(call: Call) -> list[Known] | None:
    return [Known("float32", call.shape(0))] if _is_plain(call, 3, "float32", since_opset=11) else None


@rule(DEFAULT_DOMAIN, "Add", "Sub", "Mul", "Div")
def arithmetic(call: Call) -> list[Known] | None:
    dtype = call.dtype(0)
    if dtype not in ("float32", "int64") or not _is_plain(call, 2, dtype, since_opset=7):
        return None
    try:
        return [Known(dtype, broadcast(call.shape(0), call.shape(1)))]
    except InvalidNodeError:
        return None
