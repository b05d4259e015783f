"""Remove what no output depends on, nodes that do nothing, and nodes and weights that repeat another."""

from collections import defaultdict
from collections.abc import Hashable

import numpy as np
import onnx_ir as ir
import xxhash
from onnx import TensorProto
from onnx_ir.passes.common import RemoveUnusedFunctionsPass

from onnxray.analysis.operators.shapes.partial import PLAIN_CONSTANTS
from onnxray.analysis.reading.payloads import RAW_DATA, Payload, PayloadReader, Stored
from onnxray.analysis.weights import find_duplicates
from onnxray.fixing.draft.facts import DraftAnalysis
from onnxray.fixing.draft.graphs import (
    graph_of,
    is_pure,
    is_standard,
    is_used,
    name_of,
    remove_node,
    subgraphs,
    take_over,
)
from onnxray.fixing.draft.model import Draft
from onnxray.modelfile.skeleton import Piece
from onnxray.report.dtypes import DTYPES, DTYPES_BY_CODE
from onnxray.text.cleaning import clean_text


def remove_unused(draft: Draft) -> tuple[list[str], list[str]]:
    """Removes dead nodes and unused initializers, and returns the names of each."""
    nodes: list[str] = []
    weights: list[str] = []

    def sweep(graph: ir.Graph) -> None:
        for node in reversed(list(graph)):
            if any(map(is_used, node.outputs)):
                for inner in subgraphs(node):
                    sweep(inner)
            else:
                nodes.append(name_of(node))
                remove_node(node)
        for name, value in list(graph.initializers.items()):
            if not is_used(value) and not value.is_graph_input():
                weights.append(name)
                del graph.initializers[name]

    sweep(draft.model.graph)
    for function in draft.model.functions.values():
        sweep(function.graph)
    if draft.model.functions:
        RemoveUnusedFunctionsPass()(draft.model)  # type: ignore[no-untyped-call]
    return nodes, weights


def remove_unused_opsets(draft: Draft) -> list[str]:
    """Drops the imports of domains that no node uses, which an older runtime may refuse, and returns them."""
    used = {"", "ai.onnx", *(node.domain for node in draft.nodes())}
    for function in draft.model.functions.values():
        used |= {function.domain, *function.opset_imports}
    unused = [domain for domain in draft.model.opset_imports if domain not in used]
    for domain in unused:
        del draft.model.opset_imports[domain]
    return unused


def remove_identities(draft: Draft) -> list[str]:
    """Removes each Identity that the graph's outputs do not need, and returns their names."""
    removed = []
    for node in draft.nodes():
        if not is_standard(node, "Identity") or (source := node.inputs[0]) is None:
            continue
        result, producer = node.outputs[0], source.producer()
        if not result.is_graph_output():
            result.replace_all_uses_with(source)
        elif producer is not None and producer.graph is node.graph and not source.is_graph_output():
            take_over(result, source)
        else:
            continue
        removed.append(name_of(node))
        remove_node(node)
    return removed


def merge_equal_nodes(draft: Draft) -> list[str]:
    """Removes each node that computes what an earlier one of its graph does, and returns their names."""
    removed = []
    for graph in list(draft.model.graphs()):
        seen: dict[Hashable, ir.Node] = {}
        for node in list(graph):
            # Accelerators expect each quantized operator to have its own DequantizeLinear.
            if not is_pure(node) or node.op_type in ("Constant", "DequantizeLinear"):
                continue
            attributes = tuple(
                sorted(
                    ir.serde.serialize_attribute(each).SerializeToString()
                    for each in node.attributes.values()
                )
            )
            outputs = tuple(bool(value.name) for value in node.outputs)
            first = seen.setdefault((node.op_type, tuple(map(id, node.inputs)), attributes, outputs), node)
            if first is not node and not any(value.is_graph_output() for value in node.outputs):
                for old, new in zip(node.outputs, first.outputs, strict=True):
                    old.replace_all_uses_with(new)
                removed.append(name_of(node))
                remove_node(node)
    return removed


def lift_constants(draft: Draft) -> list[str]:
    """Turns Constant nodes into initializers, which take less room and can be shared. Returns their names."""
    lifted = []
    for node in draft.nodes():
        if not is_standard(node, "Constant") or len(node.attributes) != 1:
            continue
        (attribute,), result = node.attributes.values(), node.outputs[0]
        dtype, _ = PLAIN_CONSTANTS.get(attribute.name, (None, None))
        if result.is_graph_output():
            continue
        if attribute.name == "value":
            tensor = attribute.value  # `as_tensor` checks a protocol, which takes 0.1 ms.
        elif dtype in ("int64", "float32"):
            tensor = draft.weights.tensor(np.array(attribute.value, DTYPES[dtype].numpy))
        else:
            continue
        value = ir.Value(name=result.name, const_value=tensor)
        graph_of(node).register_initializer(value)
        result.replace_all_uses_with(value)
        lifted.append(name_of(node))
        remove_node(node)
    return lifted


def merge_duplicates(draft: Draft) -> list[str]:
    """Removes each initializer that equals another, and returns their names."""
    return [*_merge_large(draft), *_merge_small(draft.model.graph, {})]


def share_transposed(draft: Draft, facts: DraftAnalysis) -> list[str]:
    """Replaces each matrix that is another one transposed with a Transpose of it, and returns their names."""
    values = {clean_text(name_of(value)): value for value in _large_initializers(draft)}
    stored = []
    for record in facts.report.tensors:
        if record.name in values and len(record.shape) == 2:
            tensor = values[record.name].const_value
            assert isinstance(tensor, ir.ExternalTensor)
            start, path = tensor.offset or 0, draft.weights.files[str(tensor.location)]
            payload = Payload(
                TensorProto(), DTYPES_BY_CODE[tensor.dtype.value], record.shape, tensor.size, "external"
            )
            payload.path, payload.pieces = path, [Piece(RAW_DATA, start, start + tensor.nbytes)]
            stored.append(Stored(record, payload))
    with PayloadReader() as reader:
        duplicates = [each for each in find_duplicates(stored, reader) if each.transposed]
    main, shared = draft.model.graph, []
    for duplicate in duplicates:
        copy, original = values[duplicate.copy.name], values[duplicate.original.name]
        if copy.uses() and duplicate.copy.dtype in ("float16", "float32", "float64", "int8", "uint8"):
            _move_to_main_graph(draft, original)
            transpose = draft.new_node(copy.consumers()[0], "Transpose", [original], {"perm": [1, 0]})
            main.insert_before(main[0], transpose)
            shared.append(_replace(copy, transpose.outputs[0]))
    return shared


def _large_initializers(draft: Draft) -> list[ir.Value]:
    values = [value for graph in draft.model.graphs() for value in graph.initializers.values()]
    return [each for each in values if isinstance(each.const_value, ir.ExternalTensor) and _is_internal(each)]


def _is_internal(value: ir.Value) -> bool:
    return not value.is_graph_input() and not value.is_graph_output()


def _merge_large(draft: Draft) -> list[str]:
    """Equal weights may lie in sibling subgraphs, so the one that stays moves to the main graph."""
    alike: dict[Hashable, list[ir.Value]] = defaultdict(list)
    for value in _large_initializers(draft):
        tensor = value.const_value
        assert isinstance(tensor, ir.ExternalTensor)
        start = b"".join(draft.weights.chunks(str(tensor.location), tensor.offset or 0, 256))
        alike[tensor.dtype, tensor.shape.numpy(), start].append(value)
    merged = []
    for values in alike.values():
        first_by_digest: dict[bytes, ir.Value] = {}
        for value in values if len(values) > 1 else ():
            first = first_by_digest.setdefault(_digest(draft, value), value)
            if first is not value:
                if first.graph is not value.graph:
                    _move_to_main_graph(draft, first)
                merged.append(_replace(value, first))
    return merged


def _merge_small(graph: ir.Graph, outer: dict[Hashable, ir.Value]) -> list[str]:
    """Shape inference does not see the values of outer initializers, so integers stay in their graph."""
    visible, merged = dict(outer), []
    for value in list(graph.initializers.values()):
        tensor = value.const_value
        if tensor is None or isinstance(tensor, ir.ExternalTensor) or not _is_internal(value):
            continue
        is_text = isinstance(tensor, ir.StringTensor)
        content = tuple(tensor.string_data()) if isinstance(tensor, ir.StringTensor) else tensor.tobytes()
        scope = id(graph) if not is_text and tensor.size <= 64 else None
        first = visible.setdefault((tensor.dtype, tuple(tensor.shape.numpy()), content, scope), value)
        if first is not value:
            merged.append(_replace(value, first))
    for node in graph:
        for inner in subgraphs(node):
            merged += _merge_small(inner, visible)
    return merged


def _digest(draft: Draft, value: ir.Value) -> bytes:
    tensor, digest = value.const_value, xxhash.xxh3_128()
    assert isinstance(tensor, ir.ExternalTensor)
    for chunk in draft.weights.chunks(str(tensor.location), tensor.offset or 0, tensor.nbytes):
        digest.update(chunk)
    return digest.digest()


def _replace(copy: ir.Value, original: ir.Value) -> str:
    copy.replace_all_uses_with(original)
    del graph_of(copy).initializers[name_of(copy)]
    return name_of(copy)


def _move_to_main_graph(draft: Draft, value: ir.Value) -> None:
    if value.graph is not draft.model.graph:
        del graph_of(value).initializers[name_of(value)]
        draft.model.graph.register_initializer(value)
