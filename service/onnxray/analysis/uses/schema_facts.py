"""What an operator's schema says of one node: type bindings, defaults, violations and the function body."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any

import onnx
from onnx import FunctionProto, TypeProto
from onnx.defs import OpSchema

from onnxray.analysis.operators.schemas import body_opset, body_opsets, find_schema, function_body, revisions
from onnxray.analysis.reading.attributes import plain_attribute
from onnxray.analysis.tracing.trace import Step
from onnxray.report.base import DEFAULT_DOMAIN, Json
from onnxray.report.dtypes import canonical_type
from onnxray.report.graph import Node, Value
from onnxray.targets.catalog import operator_table

_REQUIRED = OpSchema.FormalParameterOption.Single
_VARIADIC = OpSchema.FormalParameterOption.Variadic
# The one standard operator whose schema takes any attribute. The bindings do not expose that.
_ANY_ATTRIBUTES = "LayerNormalization"


@dataclass(frozen=True, slots=True)
class Formal:
    parameter: str  # Its type parameter; "" if its type is fixed.
    allowed: frozenset[str | None] = frozenset()  # Empty if not known.
    required: bool = False
    variadic: bool = False
    homogeneous: bool = True


@dataclass(frozen=True, slots=True)
class SchemaFacts:
    """Reading these from an OpSchema is slow, so it is done once per process."""

    inputs: tuple[Formal, ...]
    outputs: tuple[Formal, ...]
    defaults: dict[str, Json]
    first_opset: int | None = None
    positions: tuple[int, ...] | None = None  # Of its inputs in the newest schema, if they have moved.
    checked: bool = False  # Whether the rest is known.
    input_names: tuple[str, ...] = ()
    max_inputs: int = 0
    max_outputs: int = 0
    attributes: frozenset[str] = frozenset()
    required_attributes: frozenset[str] = frozenset()
    has_body: bool = False


@lru_cache(maxsize=4096)
def schema_facts(domain: str, op_type: str, opset: int | None) -> SchemaFacts:
    schema = find_schema(domain, op_type, opset)
    if schema is None:
        # One of ONNX Runtime's own operators, one that is too new for the opset, or nobody's.
        known = operator_table().get(f"{domain}::{op_type}")
        sides = (known.inputs, known.outputs) if known else ((), ())
        inputs, outputs = (tuple(map(Formal, side)) for side in sides)
        history = revisions(domain, op_type)
        return SchemaFacts(inputs, outputs, {}, history[-1].since_version if history else None)
    facts = revision_facts(schema)
    is_known_opset = opset is not None and opset <= onnx.defs.onnx_opset_version()
    return facts if is_known_opset else replace(facts, checked=False)


@cache
def revision_facts(schema: OpSchema) -> SchemaFacts:
    history = revisions(schema.domain or DEFAULT_DOMAIN, schema.name)
    parameters = {constraint.type_param_str for constraint in schema.type_constraints}
    attributes = schema.attributes
    return SchemaFacts(
        inputs=tuple(_formal(each, parameters) for each in schema.inputs),
        outputs=tuple(_formal(each, parameters) for each in schema.outputs),
        defaults={
            name: plain_attribute(each.default_value)
            for name, each in attributes.items()
            if each.default_value.type
        },
        first_opset=history[-1].since_version,
        positions=_positions(schema, history[0]),
        checked=True,
        input_names=tuple(formal.name for formal in schema.inputs),
        max_inputs=schema.max_input,
        max_outputs=schema.max_output,
        attributes=frozenset(attributes),
        required_attributes=frozenset(name for name, each in attributes.items() if each.required),
        has_body=not schema.domain and bool(body_opsets(schema)),
    )


def _formal(formal: OpSchema.FormalParameter, parameters: set[str]) -> Formal:
    parameter = formal.type_str if formal.type_str in parameters else ""
    homogeneous = formal.option != _VARIADIC or formal.is_homogeneous
    return Formal(
        parameter,
        _type_names(frozenset(formal.types)),
        formal.option == _REQUIRED,
        formal.option == _VARIADIC,
        homogeneous,
    )


@cache
def _type_names(onnx_names: frozenset[str]) -> frozenset[str | None]:
    return frozenset(map(canonical_type, onnx_names))


def _positions(schema: OpSchema, newest: OpSchema) -> tuple[int, ...] | None:
    names = [formal.name for formal in newest.inputs]
    if not all(formal.name in names for formal in schema.inputs):
        return None
    positions = tuple(names.index(formal.name) for formal in schema.inputs)
    return None if positions == tuple(range(len(positions))) else positions


def bind_types(node: Node, facts: SchemaFacts) -> tuple[dict[str, str | None], str | None]:
    """The type of each type parameter, and the first way in which the types break the schema."""
    types: dict[str, str | None] = {}
    problem = None
    for side, formals, values in (
        ("input", facts.inputs, node.inputs),
        ("output", facts.outputs, node.outputs),
    ):
        last = len(formals) - 1
        for position, value in enumerate(values if formals else ()):
            formal, dtype = formals[position if position < last else last], value.dtype
            if not value.name:
                continue
            if dtype is None or "?" in dtype:
                if formal.parameter and side == "input":
                    types.setdefault(formal.parameter, None)
                continue
            # ONNX Runtime holds only inputs to the types that the schema allows.
            if side == "input" and formal.allowed and dtype not in formal.allowed:
                problem = problem or f"{side} {position} cannot be {dtype}"
            if formal.parameter:
                bound = types[formal.parameter] = types.get(formal.parameter) or dtype
                if bound != dtype and formal.homogeneous:
                    problem = problem or f"{side} {position} is {dtype} where {bound} is needed"
    return types, problem if facts.checked else None


def form_problem(node: Node, facts: SchemaFacts) -> str | None:
    """The first way in which the node's inputs, outputs or attributes break the schema."""
    if not facts.checked:
        return None
    if len(node.inputs) > facts.max_inputs:
        return f"it has {len(node.inputs)} inputs, and takes at most {facts.max_inputs}"
    if len(node.outputs) > facts.max_outputs:
        return f"it has {len(node.outputs)} outputs, and gives at most {facts.max_outputs}"
    for position, formal in enumerate(facts.inputs):
        listed_variadic = formal.variadic and position < len(node.inputs)
        if (formal.required or listed_variadic) and not _given(node.inputs, position):
            return f"input {position} is missing"
    for name in node.attributes:
        if name not in facts.attributes and node.op_type != _ANY_ATTRIBUTES and not name.startswith("__"):
            return f"it has no attribute {name[:80]}"
    for name in sorted(facts.required_attributes):
        if name not in node.attributes:
            return f"the attribute {name} is missing"
    return None


def _given(values: Sequence[Value], position: int) -> bool:
    return position < len(values) and bool(values[position].name)


def runtime_body(step: Step) -> FunctionProto | None:
    """The body that ONNX Runtime would put in the node's place."""
    schema: Any = step.schema
    opset = step.node.opset
    if schema is None or opset is None:
        return None
    types = [edge.known.type_proto() if edge else TypeProto() for edge in step.inputs]
    if schema.has_context_dependent_function:
        is_typed = all(edge.known.dtype for edge in step.inputs if edge)
        return function_body(schema, opset, step.proto, types) if is_typed else None
    body, version = function_body(schema, opset, step.proto, types), body_opset(schema, opset) or 0
    # A fixed body is void once an operator in it has a revision newer than the body.
    for node in body.node if body else ():
        used = find_schema(DEFAULT_DOMAIN, node.op_type, opset)
        if used is None or used.since_version > version:
            return None
    return body
