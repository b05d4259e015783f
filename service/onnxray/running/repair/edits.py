"""List the edits that are worth trying on a model, the likeliest first, and apply them."""

import math
from collections import ChainMap, Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, defs, helper, numpy_helper

from onnxray.modelfile.editing import all_graphs, subgraphs
from onnxray.report.base import DEFAULT_DOMAIN
from onnxray.report.dtypes import NUMPY_TYPES
from onnxray.report.graph import Node
from onnxray.running.dataflow import Dataflow
from onnxray.running.repair.usual_values import (
    INPUT_FORMS,
    Call,
    Settings,
    has_usual_settings,
    usual_settings,
)
from onnxray.running.runtimes.base import Array
from onnxray.text.cleaning import clean_text

# Where a node is, in any copy or slice of the model: its function and the nodes that hold it, and its own outputs.
Address = tuple[object, ...]
_LARGEST_EPSILON = 0.01
_MOST_ELEMENTS = 16


class ConstantInput(NamedTuple):
    slot: int
    dtype: Any
    shape: tuple[int, ...]  # What a single number is stored as.


@dataclass(frozen=True, eq=False)
class Site:
    """A node that can be edited."""

    address: Address
    node: Node
    call: Call
    inputs: Mapping[str, ConstantInput]  # Which of its settings are inputs.
    unknown: frozenset[str]  # Settings that are computed, or that a function takes from its caller.


@dataclass(frozen=True, eq=False)
class Edit:
    """The same change to one node or to several of one kind, since an exporter repeats its mistakes."""

    sites: tuple[Site, ...]
    settings: Settings
    words: str  # Such as "mode linear → nearest".


def possible_edits(proto: ModelProto, flow: Dataflow) -> list[Edit]:
    """Returns the edits in the order in which to try them: first those that make a node like its peers."""
    sites = list(_sites(proto, flow))
    in_use: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    numbers: dict[tuple[str, str], Counter[float]] = defaultdict(Counter)
    for site in sites:
        for name, value in site.call.settings.items():
            in_use[site.call.op_type, name][_shown(value)] += 1
            if name in ("epsilon", "alpha"):
                numbers[site.call.op_type, name][value] += 1

    alike: dict[tuple[str, str], list[Edit]] = defaultdict(list)
    for site in sites:
        of_peers = [
            {name: value}
            for name in ("epsilon", "alpha")
            for value, _ in numbers[site.call.op_type, name].most_common(2)
        ]
        edits = (_edit(site, settings) for settings in (*usual_settings(site.call), *of_peers))
        for words, edit in {edit.words: edit for edit in edits if edit}.items():
            alike[site.call.op_type, words].append(edit)

    def likelihood(edit: Edit) -> float:
        call = edit.sites[0].call
        return min(
            (in_use[call.op_type, name][_shown(new)] + len(edit.sites))
            / max(in_use[call.op_type, name][_shown(call.settings.get(name))], 1)
            for name, new in edit.settings.items()
        ) / len(edit.settings)

    found = []
    for same in alike.values():
        found += same
        if len(same) > 1:
            found.append(replace(same[0], sites=tuple(edit.sites[0] for edit in same)))
    return sorted(found, key=likelihood, reverse=True)


def apply_edits(proto: ModelProto, edits: Iterable[Edit]) -> None:
    """Edits those of the nodes that the model has. A constant that other nodes share stays as it is for them."""
    wanted = {site.address: (site, edit.settings) for edit in edits for site in edit.sites}
    for address, node, holder, _ in list(_walk(proto)):
        if address in wanted:
            site, settings = wanted[address]
            for name, value in settings.items():
                if name in site.inputs:
                    _set_input(proto, node, holder, name, site.inputs[name], value)
                else:
                    _set_attribute(node, name, value)


def addresses(proto: ModelProto) -> set[Address]:
    return {address for address, *_ in _walk(proto)}


def forget_shapes(proto: ModelProto, *, of_outputs: bool) -> None:
    """Drops the shapes that a model declares for computed values, since an edit may change them."""
    declared = [value for function in proto.functions for value in function.value_info]
    for graph in all_graphs(proto):
        declared += [*graph.value_info, *(graph.output if of_outputs else ())]
    for value in declared:
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")


def _edit(site: Site, wanted: Settings) -> Edit | None:
    own = site.call.settings
    changed = {name: value for name, value in wanted.items() if _shown(value) != _shown(own.get(name))}
    if not changed or site.unknown.intersection(changed):
        return None
    words = ", ".join(f"{name} {_shown(own.get(name))} → {_shown(new)}" for name, new in changed.items())
    return Edit((site,), changed, words)


def _shown(value: Any) -> str:
    return "unset" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)


def _set_attribute(node: NodeProto, name: str, value: Any) -> None:
    for index in reversed(range(len(node.attribute))):
        if node.attribute[index].name == name:
            del node.attribute[index]
    if value is not None:
        node.attribute.append(helper.make_attribute(name, value))


def _set_input(
    proto: ModelProto,
    node: NodeProto,
    holder: GraphProto | FunctionProto,
    name: str,
    form: ConstantInput,
    value: Any,
) -> None:
    node.input.extend([""] * (form.slot + 1 - len(node.input)))
    node.input[form.slot] = "" if value is None else f"{node.output[0]}_repaired_{name}"
    if value is not None:
        array = np.array(value) if isinstance(value, list) else np.full(form.shape, value)
        tensor = numpy_helper.from_array(array.astype(form.dtype), node.input[form.slot])
        if isinstance(holder, GraphProto) and proto.ir_version > 3:  # This keeps the ids of the nodes.
            holder.initializer.append(tensor)
        else:
            holder.node.insert(0, helper.make_node("Constant", [], [tensor.name], value=tensor))


class _Visit(NamedTuple):
    address: Address
    node: NodeProto
    holder: GraphProto | FunctionProto
    constants: Mapping[str, TensorProto | NodeProto]  # The initializers and nodes in its scope.


def _walk(proto: ModelProto) -> Iterator[_Visit]:
    def visit(holder: GraphProto | FunctionProto, path: Address, outer: Any) -> Iterator[_Visit]:
        own: dict[str, TensorProto | NodeProto] = {
            each.name: each for each in getattr(holder, "initializer", ())
        }
        constants = ChainMap(own, outer)
        for node in holder.node:
            address = (*path, tuple(node.output))
            if node.op_type in ("Constant", "Identity") and node.output:
                own[node.output[0]] = node
            yield _Visit(address, node, holder, constants)
            for index, graph in enumerate(subgraphs(node)):
                yield from visit(graph, (*address, index), constants)

    yield from visit(proto.graph, (), {})
    for function in proto.functions:
        yield from visit(function, (function.domain, function.name, function.overload), {})


def _sites(proto: ModelProto, flow: Dataflow) -> Iterator[Site]:
    # Sibling subgraphs may repeat an output's name, so such nodes are paired in their order.
    by_output: dict[tuple[str, str], list[Node]] = defaultdict(list)
    for node in flow.nodes:
        if node.outputs and node.domain == DEFAULT_DOMAIN and has_usual_settings(node.op_type):
            by_output[node.op_type, node.outputs[0].name].append(node)
    for visit in _walk(proto):
        key = visit.node.op_type, clean_text(visit.node.output[0] if visit.node.output else "")
        if visit.node.domain in ("", DEFAULT_DOMAIN) and by_output.get(key):
            node = by_output[key].pop(0)
            if not node.dead and node.inputs and node.opset and (site := _site(visit, node, flow)):
                yield site


def _site(visit: _Visit, node: Node, flow: Dataflow) -> Site | None:
    opset, first = node.opset or 0, node.inputs[0]
    if not defs.has(node.op_type, opset):
        return None
    schema = defs.get_schema(node.op_type, opset)
    defaults = {
        name: each.default_value for name, each in schema.attributes.items() if each.default_value.type
    }
    unknown = {each.name for each in visit.node.attribute if each.ref_attr_name}
    given = {each.name: each for each in visit.node.attribute if not each.ref_attr_name}
    settings = {name: helper.get_attribute_value(each) for name, each in (defaults | given).items()}
    settings |= {name: clean_text(value) for name, value in settings.items() if isinstance(value, bytes)}

    slots = {
        name: slot for name, (since, slot) in INPUT_FORMS.get(node.op_type, {}).items() if opset >= since
    }
    if node.op_type == "Add":
        if (slot := _epsilon_slot(visit, node, flow)) is None:
            return None
        slots = {"epsilon": slot}
    inputs = {}
    for name, slot in slots.items():
        source = visit.node.input[slot] if slot < len(visit.node.input) else ""
        if (array := _constant(visit, source)) is not None:
            is_list = name in ("axes", "pads")
            settings[name] = array.ravel().tolist() if is_list or array.size != 1 else array.item()
            inputs[name] = ConstantInput(slot, array.dtype, array.shape)
        elif not source and name == "k":
            settings[name], inputs[name] = 0, ConstantInput(slot, np.int64, ())
        elif not source and first.dtype in NUMPY_TYPES:
            inputs[name] = ConstantInput(slot, first.dtype, ())
        else:
            unknown.add(name)

    kernel = settings.get("kernel_shape") or []
    if node.op_type.startswith("Conv") and not kernel and len(node.inputs) > 1:
        kernel = [size for size in (node.inputs[1].shape or [])[2:] if isinstance(size, int)]
    if kernel and settings.get("auto_pad") == "NOTSET":
        settings.setdefault("pads", [0] * 2 * len(kernel))
    call = Call(node.op_type, opset, settings, first.shape, kernel)
    return Site(visit.address, node, call, inputs, frozenset(unknown))


def _epsilon_slot(visit: _Visit, node: Node, flow: Dataflow) -> int | None:
    """Returns which input of an Add is a small constant that keeps a root or a divisor above zero."""
    if any(reader.op_type in ("Sqrt", "Pow", "Div") for reader, _ in flow.readers(node.outputs[0])):
        for slot, name in enumerate(visit.node.input):
            array = _constant(visit, name)
            is_number = array is not None and array.size == 1 and array.dtype.kind == "f"
            if array is not None and is_number and 0 <= array.item() <= _LARGEST_EPSILON:
                return slot
    return None


def _constant(visit: _Visit, name: str) -> Array | None:
    """Returns the value of this name, if it is a small constant."""
    source = visit.constants.get(name)
    for _ in range(8):  # Exporters share a constant through Identity nodes.
        if isinstance(source, NodeProto) and source.op_type == "Identity" and source.input:
            source = visit.constants.get(source.input[0])
    if isinstance(source, NodeProto):
        if len(source.attribute) != 1 or source.attribute[0].ref_attr_name:
            return None
        attribute = source.attribute[0]
        if attribute.name.startswith(("value_int", "value_float")):
            dtype = np.int64 if attribute.name.startswith("value_int") else np.float32
            return np.array(helper.get_attribute_value(attribute), dtype)
        source = attribute.t if attribute.HasField("t") else None
    if source is None or source.external_data or math.prod(source.dims) > _MOST_ELEMENTS:
        return None
    return numpy_helper.to_array(source)
