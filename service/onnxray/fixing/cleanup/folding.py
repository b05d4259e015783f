"""Compute now what does not depend on the inputs: shape arithmetic, small constants, and known branches."""

import math
from collections.abc import Collection

import numpy as np
import onnx_ir as ir
from onnx import GraphProto, ModelProto, ValueInfoProto, helper

from onnxray.analysis.reading.dtypes import Array
from onnxray.fixing.draft.facts import DraftAnalysis
from onnxray.fixing.draft.files import write_files
from onnxray.fixing.draft.graphs import (
    graph_of,
    is_pure,
    is_standard,
    is_used,
    name_of,
    remove_node,
    stored_tensor,
    subgraphs,
    take_over,
)
from onnxray.fixing.draft.model import Draft
from onnxray.report.dtypes import DTYPES
from onnxray.running.runtimes.base import LoadOptions, RuntimeFailure
from onnxray.running.session.client import OutOfTimeError

_ABOUT_A_NODE_BYTES = 256  # A result this small takes no more room than the nodes that it replaces.
_LARGEST_READ_BYTES = 1 << 20
_LARGEST_DEMANDED_BYTES = 1 << 30
# Folding these would undo a model's quantization.
_KEPT = ("Constant", "DequantizeLinear", "QuantizeLinear")


def fold_constants(draft: Draft, facts: DraftAnalysis, demanded: Collection[ir.Node] = ()) -> list[str]:
    """Replaces constant nodes with their results, and returns their names.

    A node is folded only if the model does not grow by that, unless it is `demanded` or one of those reads it.
    """
    nodes = draft.nodes()
    known: dict[ir.Value, Array] = {}
    constant: dict[ir.Node, None] = {}  # In execution order.
    unsettled = _unsettled_nodes(draft, nodes, facts)
    for node in nodes:
        if not is_pure(node) or node.op_type == "Constant" or node in unsettled:
            continue
        if (result := _known_result(node, facts)) is not None:
            known[node.outputs[0]] = result
            constant[node] = None
        elif node.op_type not in _KEPT or node in demanded:
            sources = [value for value in node.inputs if value is not None]
            has_sizes = all(facts.fixed_bytes(value) is not None for value in node.outputs if value.name)
            if has_sizes and all(each.is_initializer() or each.producer() in constant for each in sources):
                constant[node] = None

    chosen = _choose(list(constant), known, facts, demanded)
    needed = [
        value
        for node in chosen
        for value in node.outputs
        if value.is_graph_output() or any(reader not in chosen for reader in value.consumers())
    ]
    results = known | _evaluate(draft, list(chosen), known, [each for each in needed if each not in known])
    for value in needed:
        if value in results:
            _replace_with_constant(draft, value, results[value])
    folded = []
    for node in reversed(chosen):
        if not any(map(is_used, node.outputs)):
            folded.append(name_of(node))
            remove_node(node)
    return folded[::-1]


def inline_known_branches(draft: Draft) -> list[str]:
    """Replaces each If whose condition is constant with the branch that it takes, and returns their names."""
    inlined = []
    for node in reversed(draft.nodes()):  # Inner ones first.
        condition = stored_tensor(node.inputs[0]) if is_standard(node, "If") else None
        if (
            condition is None
            or condition.size != 1
            or any(each and each.is_graph_input() for each in node.inputs)
        ):
            continue
        branch = node.attributes["then_branch" if condition.numpy().item() else "else_branch"].as_graph()
        graph, results, moved = graph_of(node), list(branch.outputs), list(branch)
        branch.outputs.clear()
        branch.remove(moved)
        graph.insert_before(node, moved)
        for name in list(branch.initializers):
            graph.register_initializer(branch.initializers.pop(name))
        for old, result in zip(node.outputs, results, strict=True):
            if not result.is_initializer():
                result.type = result.shape = None
            take_over(old, draft.add_before(node, "Identity", result))
        inlined.append(name_of(node))
        remove_node(node)
    return inlined


def _unsettled_nodes(draft: Draft, nodes: list[ir.Node], facts: DraftAnalysis) -> set[ir.Node]:
    """Returns the nodes that depend on something which the analysis takes for constant, and which can change.

    That is an initializer which a caller may override, or a rank: a Squeeze without axes, or an If, can give
    another at other sizes.
    """
    defaults = {value for value in draft.model.graph.inputs if value.is_initializer()}
    found: set[ir.Node] = set()
    for node in nodes:
        sources = [value for value in node.inputs if value is not None]
        squeezes_all = is_standard(node, "Squeeze") and len(sources) == 1 and "axes" not in node.attributes
        is_dynamic = (squeezes_all or is_standard(node, "If")) and any(
            facts.fixed_shape(value) is None for value in node.outputs
        )
        for graph in subgraphs(node) if defaults else ():
            sources += [value for inner in graph.all_nodes() for value in inner.inputs if value is not None]
        if is_dynamic or any(value in defaults or value.producer() in found for value in sources):
            found.add(node)
    return found


def _known_result(node: ir.Node, facts: DraftAnalysis) -> Array | None:
    """Returns the integers that the analysis worked out for a node, such as a Shape of a fixed shape."""
    if len(node.outputs) != 1:
        return None
    value, shape = facts.value(node.outputs[0]), facts.fixed_shape(node.outputs[0])
    if value.constant != "always" or value.value is None or shape is None:
        return None
    if value.dtype not in ("int64", "int32", "bool") or len(value.value) != math.prod(shape):
        return None
    if node.op_type in _KEPT or not all(isinstance(element, int) for element in value.value):
        return None
    return np.array(value.value, DTYPES[value.dtype].numpy).reshape(shape)


def _choose(
    constant: list[ir.Node], known: dict[ir.Value, Array], facts: DraftAnalysis, demanded: Collection[ir.Node]
) -> dict[ir.Node, None]:
    forced = set(demanded)
    for node in reversed(constant):
        if node in forced and node.outputs[0] not in known:
            forced.update(producer for value in node.inputs if value and (producer := value.producer()))
    chosen: dict[ir.Node, None] = {}
    for node in constant:
        sources = {value for value in node.inputs if value is not None}
        written = sum(facts.fixed_bytes(value) or 0 for value in node.outputs)
        if node.outputs[0] in known:
            chosen[node] = None
        elif all(each.is_initializer() or each.producer() in chosen for each in sources):
            read = sum(facts.fixed_bytes(each) or 0 for each in sources)
            freed = sum(facts.fixed_bytes(each) or 0 for each in sources if len(each.consumers()) == 1)
            is_worthwhile = read <= _LARGEST_READ_BYTES and written <= max(freed, _ABOUT_A_NODE_BYTES)
            if is_worthwhile or (node in forced and written <= _LARGEST_DEMANDED_BYTES):
                chosen[node] = None
    return chosen


def _evaluate(
    draft: Draft, nodes: list[ir.Node], known: dict[ir.Value, Array], wanted: list[ir.Value]
) -> dict[ir.Value, Array]:
    """Returns the values as the runtime computes them, or none of them if it cannot."""
    if not wanted:
        return {}
    graph = GraphProto(name="constants", output=[ValueInfoProto(name=value.name) for value in wanted])
    pending, used = set(wanted), []
    for node in reversed(nodes):
        if node.outputs[0] not in known and pending.intersection(node.outputs):
            used.append(ir.serde.serialize_node(node))
            pending.update(value for value in node.inputs if value is not None)
    graph.node.extend(reversed(used))
    for value in pending:
        tensor = ir.Tensor(known[value]) if value in known else stored_tensor(value)
        if tensor is not None:
            graph.initializer.append(ir.serde.serialize_tensor(tensor))
            graph.initializer[-1].name = name_of(value)
    opsets = [helper.make_opsetid("", draft.opset)]
    proto = ModelProto(ir_version=draft.model.ir_version, graph=graph, opset_import=opsets)
    with draft.scratch() as folder:
        write_files(proto, draft.weights, folder / "constants.onnx", external=False)
        try:
            with draft.process.load(folder / "constants.onnx", LoadOptions(optimise=False)) as session:
                outputs = session.run({})
        except OutOfTimeError:
            raise
        except RuntimeFailure:
            return {}
    return {value: np.asarray(outputs[name_of(value)]) for value in wanted}


def _replace_with_constant(draft: Draft, value: ir.Value, array: Array) -> None:
    graph, tensor, producer = graph_of(value), draft.weights.tensor(array), value.producer()
    assert producer is not None
    if value.is_graph_output():
        tensor.name = ""
        take_over(value, draft.add_before(producer, "Constant", value=ir.AttrTensor("value", tensor)))
        return
    constant = ir.Value(name=value.name, const_value=tensor)
    value.name = draft.unique_name("folded")
    graph.register_initializer(constant)
    value.replace_all_uses_with(constant)
