"""The models to try: each seed as it is, and with one thing changed at a time."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from functools import cache
from typing import TypeVar

import onnx
from onnx import AttributeProto, ModelProto, TensorProto, defs, helper

from onnxray.analysis.operators.schemas import revisions
from onnxray.probing import edits
from onnxray.probing.seeds import Seed
from onnxray.report.base import DEFAULT_DOMAIN
from onnxray.report.compatibility import BROADCASTING

T = TypeVar("T")

OLDEST_OPSET = 7
OTHER_FLOATS = (TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.BFLOAT16)
_WIDE_INTEGERS = (TensorProto.INT32, TensorProto.INT64)
TYPE_CODES = {f"tensor({name.lower()})": code for name, code in TensorProto.DataType.items()}
# A schema lists an attribute's choices only in prose. These count as choices where it mentions them.
_WORDS = frozenset(
    {"add", "mul", "max", "min", "mean", "sum", "avg", "tanh", "reverse", "bidirectional", "CRD"}
    | {"constant", "reflect", "edge", "wrap", "zeros", "border", "reflection", "floor", "ceil"}
    | {"nearest", "linear", "cubic", "not_larger", "not_smaller", "round_prefer_ceil"}
    | {"SAME_UPPER", "SAME_LOWER", "VALID", "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel"}
    | {"align_corners", "asymmetric", "output_half_pixel"}
)
_FULLY_VARIED = 2  # How many of an operator's seeds are tried in every type and with every attribute value.


def operator_of(model: ModelProto) -> str:
    """Returns the operator of a model of one node, and "" for any other."""
    nodes = model.graph.node
    return f"{nodes[0].domain}::{nodes[0].op_type}" if len(nodes) == 1 else ""


def probes_of(seeds: Iterable[Seed], highest_opset: int | None = None) -> Iterator[ModelProto]:
    """Yields the valid probes, some of them more than once. One that is too new is restamped."""
    by_operator = defaultdict(list)
    for seed in seeds:
        by_operator[operator_of(seed.model)].append(seed)
    for operator, group in by_operator.items():
        for position, seed in enumerate(group):
            if not operator:
                models = _graph_variants(seed, position)
            elif operator.startswith("com.microsoft::"):
                models = _contrib_variants(seed)
            else:
                is_fully_varied = position in spread(range(len(group)), _FULLY_VARIED)
                models = _node_variants(seed, group if is_fully_varied else ())
            for model in models:
                if highest_opset is not None and (edits.opset_of(model) or 0) > highest_opset:
                    model = edits.restamped(model, highest_opset)
                if is_valid(model) and _is_bidirectional(model) == _is_bidirectional(seed.model):
                    yield model


def is_valid(model: ModelProto) -> bool:
    try:
        onnx.checker.check_model(model, full_check=True)
    except Exception:  # The checker and each inference function raise errors of their own kinds.
        return False
    return True


def _is_bidirectional(model: ModelProto) -> bool:
    """A probe must keep this as its seed has it, or the weights no longer fit, which the checker overlooks."""
    return any(attribute.s == b"bidirectional" for attribute in model.graph.node[0].attribute)


def spread(items: Sequence[T], most: int) -> list[T]:
    """Returns at most so many of the items, evenly spaced."""
    count = min(len(items), most)
    return [items[index * len(items) // count] for index in range(count)]


def _graph_variants(seed: Seed, position: int) -> Iterator[ModelProto]:
    """Larger graphs are slow to load, so each is tried in only one other type."""
    yield seed.model
    yield edits.retyped(seed.model, TensorProto.FLOAT, OTHER_FLOATS[position % len(OTHER_FLOATS)])


def _contrib_variants(seed: Seed) -> Iterator[ModelProto]:
    """ONNX has no schema to tell which other forms are valid, so only what exports vary is varied."""
    # Wide integers are lengths and positions, for which a seed's ones make no sense.
    others = seed.model.graph.input[1:]
    weights = [port.name for port in others if port.type.tensor_type.elem_type not in _WIDE_INTEGERS]
    for model in (seed.model, edits.with_constants(seed.model, seed.values, weights)):
        yield model
        yield edits.retyped(model, TensorProto.FLOAT, TensorProto.FLOAT16)
    for name in weights:
        yield edits.with_constants(seed.model, seed.values, set(weights) - {name})


def _node_variants(seed: Seed, siblings: Sequence[Seed]) -> Iterator[ModelProto]:
    """With `siblings`, the seeds of the same operator, it is varied in every way."""
    names = [port.name for port in seed.model.graph.input]
    # As exporters write it: the first input is data, and the others are stored.
    exported = edits.with_constants(seed.model, seed.values, names[1:])
    yield from (seed.model, exported)
    for count in range(1, len(exported.graph.node[0].input) + 1):
        shortened = edits.with_first_inputs(exported, count)
        if (blank := with_blank_input(shortened)) is not shortened:
            yield blank
    for dtype in OTHER_FLOATS:
        yield edits.retyped(seed.model, TensorProto.FLOAT, dtype)
    for opset in opsets_of_revisions(operator_of(seed.model)):
        yield edits.restamped(exported, opset)
    if len(names) > 2 and (siblings or len(names) < 5):
        for name in names[1:]:
            yield edits.with_constants(seed.model, seed.values, set(names[1:]) - {name})
    if not siblings:
        return
    yield edits.with_constants(seed.model, seed.values, names)
    yield edits.with_constants(seed.model, seed.values, names[:1])
    for opset in opsets_of_revisions(operator_of(seed.model)):
        yield edits.restamped(seed.model, opset)
    for dtype in OTHER_FLOATS:
        yield edits.retyped(exported, TensorProto.FLOAT, dtype)
    yield from _in_every_type(exported)
    if (
        seed.model.graph.node[0].op_type in BROADCASTING
    ):  # A runtime may refuse a type only where it is stored.
        yield from _in_every_type(seed.model)
    for attribute in attribute_values(siblings):
        yield edits.with_attribute(exported, attribute)
    node = seed.model.graph.node[0]
    for attribute in node.attribute:
        if not _must_fit_the_inputs(attribute.name):
            yield edits.without_attribute(exported, attribute.name)
    for count in range(1, len(node.input)):
        yield edits.with_first_inputs(seed.model, count)


@cache
def opsets_of_revisions(operator: str) -> list[int]:
    """Returns the opsets at which a standard operator changed."""
    domain, _, op_type = operator.partition("::")
    if domain:
        return []
    return sorted({max(schema.since_version, OLDEST_OPSET) for schema in revisions(DEFAULT_DOMAIN, op_type)})


def schema_of(model: ModelProto) -> defs.OpSchema:
    node = model.graph.node[0]
    opset = next(each.version for each in model.opset_import if each.domain == node.domain)
    return defs.get_schema(node.op_type, opset, node.domain)


def with_blank_input(model: ModelProto) -> ModelProto:
    """Exporters may write an empty name for an optional input that they leave out, even for the last."""
    following = schema_of(model).inputs[len(model.graph.node[0].input) :]
    if not following or following[0].option != defs.OpSchema.FormalParameterOption.Optional:
        return model
    edited = deepcopy(model)
    edited.graph.node[0].input.append("")
    return edited


def _in_every_type(model: ModelProto) -> Iterator[ModelProto]:
    """Binds each type parameter in turn to each type that it allows."""
    graph, schema = model.graph, schema_of(model)
    node = graph.node[0]
    types = {port.name: port.type.tensor_type.elem_type for port in (*graph.input, *graph.output)}
    types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    bound = defaultdict(list)
    for formals, values in ((schema.inputs, node.input), (schema.outputs, node.output)):
        for position, name in enumerate(values):
            if types.get(name):
                bound[formals[min(position, len(formals) - 1)].type_str].append(name)
    for constraint in schema.type_constraints:
        names = bound[constraint.type_param_str]
        for allowed in sorted(constraint.allowed_type_strs) if names else ():
            if allowed in TYPE_CODES:
                old, new = types[names[0]], TYPE_CODES[allowed]
                edited = edits.retyped(model, old, new, names)
                # The type of an output may follow from an input's without sharing its parameter.
                yield edited if is_valid(edited) else edits.retyped(model, old, new)


def attribute_values(seeds: Sequence[Seed]) -> list[AttributeProto]:
    """Returns the words that the seeds or the schema give to attributes, and both values of each flag."""
    values = {}
    for seed in seeds:
        for attribute in seed.model.graph.node[0].attribute:
            if attribute.type == AttributeProto.STRING and attribute.name != "equation":
                values[attribute.name, attribute.s] = attribute
    for name, formal in sorted(schema_of(seeds[0].model).attributes.items()):
        default = formal.default_value
        if default.type == AttributeProto.INT and default.i in (0, 1) and not _must_fit_the_inputs(name):
            values |= {(name, bytes(flag)): helper.make_attribute(name, flag) for flag in (0, 1)}
        elif default.type == AttributeProto.STRING:
            mentioned = set(re.findall(r"\w+", formal.description)) & _WORDS
            choices = [word for word in sorted(mentioned) if word.isupper() == default.s.isupper()]
            for word in (default.s.decode(), *choices):
                values[name, word.encode()] = helper.make_attribute(name, word)
    return list(values.values())


def _must_fit_the_inputs(attribute: str) -> bool:
    """Changing such an attribute alone can break a node unseen by the checker, and its value would get the blame."""
    return "axis" in attribute or attribute in ("group", "layout")
