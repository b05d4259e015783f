"""Replace a node with the function body by which ONNX defines its operator."""

from collections.abc import Callable, Iterator

import onnx_ir as ir
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, TypeProto, ValueInfoProto, helper

from onnxray.analysis.operators.schemas import body_opsets, function_body, revisions
from onnxray.fixing.draft.facts import DraftAnalysis
from onnxray.fixing.draft.graphs import graph_of, is_used, remove_node, standard_schema, subgraphs, take_over
from onnxray.fixing.draft.model import Draft
from onnxray.modelfile import editing
from onnxray.report.base import DEFAULT_DOMAIN
from onnxray.report.dtypes import DTYPES

# These bodies are textbook formulas, which overflow or cancel where the operator does not. Each has a stable rewrite.
_UNSTABLE = (
    "GroupNormalization",
    "LayerNormalization",
    "MeanVarianceNormalization",
    "ReduceLogSumExp",
    "Softplus",
)
_UNSTABLE_IN_FLOAT16 = (*_UNSTABLE, "LogSoftmax", "ReduceL2", "ReduceLogSum", "Softmax")


def expand_body(
    draft: Draft, facts: DraftAnalysis, node: ir.Node, allows: Callable[[str], bool]
) -> list[ir.Node] | None:
    """Returns the nodes that took its place, or None if it has no stable body whose operators `allows` accepts."""
    schema = standard_schema(node, draft.opset)
    is_float16 = facts.dtype(next(iter(node.inputs), None)) == "float16"
    if schema is None or node.op_type in (_UNSTABLE_IN_FLOAT16 if is_float16 else _UNSTABLE):
        return None
    call = ir.serde.serialize_node(node)
    function = function_body(schema, draft.opset, call, [_type_of(facts, value) for value in node.inputs])
    if function is None or not all(map(allows, _computing_operators(function))):
        return None
    given = {name: each.default_value for name, each in schema.attributes.items() if each.default_value.type}
    given |= {attribute.name: attribute for attribute in call.attribute}
    arguments = {name: value for name, value in zip(function.input, node.inputs, strict=False) if value}
    results = {
        name: value for name, value in zip(function.output, node.outputs, strict=False) if is_used(value)
    }
    proto = GraphProto(
        node=function.node,
        input=[ValueInfoProto(name=name) for name in arguments],
        output=[ValueInfoProto(name=name) for name in results],
    )
    for written in proto.node:
        _bind(written, given, set(function.input) - arguments.keys())

    body = ir.serde.deserialize_graph(proto)
    outputs, nodes, every_node = list(body.outputs), list(body), list(body.all_nodes())
    for formal, actual in zip(body.inputs, arguments.values(), strict=True):
        formal.replace_all_uses_with(actual)
    body.outputs.clear()
    body.remove(nodes)
    for inner in every_node:
        draft.adopt(node, inner)
        for graph in subgraphs(inner):
            for value in (*graph.inputs, *graph.initializers.values()):
                value.name = draft.unique_name(f"{inner.name}_input")
    graph_of(node).insert_before(node, nodes)
    for old, new in zip(results.values(), outputs, strict=True):
        take_over(old, new)
    remove_node(node)
    return every_node


def first_opset_with_body(op_type: str) -> int | None:
    """An old operator may have got its body later, as Relu did at opset 18."""
    opsets = [opset for schema in revisions(DEFAULT_DOMAIN, op_type) for opset in body_opsets(schema)]
    return min(opsets, default=None)


def _computing_operators(function: FunctionProto) -> Iterator[str]:
    """Yields the operators that read the data. The others can be folded."""
    computed = set(function.input)
    for node in function.node:
        read = node.input[:1] if node.op_type == "CastLike" else node.input
        if computed.intersection(read) and node.op_type not in ("Shape", "Size"):
            computed.update(node.output)
            yield node.op_type


def _type_of(facts: DraftAnalysis, value: ir.Value | None) -> TypeProto:
    if value is None or (dtype := DTYPES.get(facts.dtype(value) or "")) is None:
        return TypeProto()
    shape = facts.value(value).shape
    unsized = None if shape is None else [None] * len(shape)
    return helper.make_tensor_type_proto(dtype.code, facts.fixed_shape(value) or unsized)


def _bind(node: NodeProto, given: dict[str, AttributeProto], left_out: set[str]) -> None:
    """Fills in the call's attributes, and blanks the optional inputs that the call leaves out."""
    for slot, name in enumerate(node.input):
        if name in left_out:
            node.input[slot] = ""
    for graph in editing.subgraphs(node):
        for inner in graph.node:
            _bind(inner, given, left_out)
    editing.bind_attributes(node, given)
