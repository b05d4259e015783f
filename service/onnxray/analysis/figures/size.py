"""Attribute every byte of an upload, and find the ways to make it smaller."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

from onnxray.analysis.facts import Facts
from onnxray.analysis.figures.modules import DYNAMO_SCOPES
from onnxray.analysis.reading.source import SourceModel
from onnxray.modelfile.locations import compiled_files
from onnxray.modelfile.skeleton import Skeleton
from onnxray.modelfile.wire import encode_varint
from onnxray.report import size
from onnxray.report.base import DEFAULT_DOMAIN
from onnxray.report.findings import with_fix_command
from onnxray.report.graph import Node, StoredTensor
from onnxray.report.size import FileSize, LargeTensor, ModuleSize, Saving, Size
from onnxray.report.structure import Module
from onnxray.text.cleaning import clean_text
from onnxray.text.units import format_bytes, plural

_LARGEST = 20
_UNUSED = "(unused)"
_NEARLY_ALL = 0.9


def measure_size(
    skeleton: Skeleton,
    model: SourceModel,
    nodes: Sequence[Node],
    modules: Module,
    data_files: Mapping[str, int],
    unreferenced: Mapping[str, int],
) -> Size:
    tensors = [stored.record for stored in model.tensors]
    by_dtype: Counter[str] = Counter()
    by_op_type: Counter[str] = Counter()
    by_module: Counter[str] = Counter()
    for tensor in tensors:
        by_dtype[tensor.dtype or "unknown"] += tensor.disk_bytes
        by_op_type[_op_type(tensor, nodes) or _UNUSED] += tensor.disk_bytes
        by_module[tensor.module] += tensor.disk_bytes

    counted = skeleton.category_bytes
    compiled = set(compiled_files(skeleton, data_files).values())
    compiled_bytes = sum(size for name, size in data_files.items() if name in compiled)
    by_category = {
        "weights": by_dtype.total(),
        "graph": 0,
        "attributes": counted["attributes"]
        + compiled_bytes
        + sum(payload.disk_bytes for payload in model.attribute_payloads),
        "value_info": counted["value_info"],
        "doc_strings": counted["doc_strings"],
        "metadata": counted["metadata"],
        "training": sum(payload.disk_bytes for payload in model.training_payloads),
        "unreferenced": sum(unreferenced.values()),
    }
    file_bytes = skeleton.file_bytes + sum(data_files.values())
    # Names, edges, declared inputs and outputs, and protobuf's own tags and lengths.
    by_category["graph"] = file_bytes - sum(by_category.values())
    largest = [
        LargeTensor(
            each.id,
            each.name,
            each.dtype,
            each.shape,
            each.disk_bytes,
            each.module,
            _op_type(each, nodes),
            each.bytes,
        )
        # A weight whose data is missing takes no room on disk, and is no smaller for that.
        for each in heapq.nlargest(
            _LARGEST, tensors, key=lambda each: (each.disk_bytes or each.bytes, each.bytes)
        )
    ]
    return Size(
        file_bytes=file_bytes,
        by_category=by_category,
        by_dtype=dict(by_dtype.most_common()),
        by_op_type=dict(by_op_type.most_common()),
        by_module=_module_size(modules, by_module),
        largest=largest,
        savings=[],
        data_files=[FileSize(clean_text(name), size) for name, size in sorted(data_files.items())],
    )


def _op_type(tensor: StoredTensor, nodes: Sequence[Node]) -> str | None:
    return None if tensor.owner is None else nodes[tensor.owner].op_type


def _module_size(module: Module, own_bytes: Counter[str]) -> ModuleSize:
    if not module.children:
        return ModuleSize(module.name, own_bytes[module.path], [])
    children = [size for child in module.children if (size := _module_size(child, own_bytes)).bytes]
    children.sort(key=lambda child: -child.bytes)
    return ModuleSize(module.name, own_bytes[module.path] + sum(child.bytes for child in children), children)


def find_savings(facts: Facts) -> list[Saving]:
    """Exact ones before estimates, each kind largest first."""
    exact = list(_exact(facts))
    for saving in exact:
        saving.message = with_fix_command(saving.code, saving.message)
    savings = [saving for saving in (*exact, *_estimates(facts)) if saving.bytes > 0]
    return sorted(savings, key=lambda saving: (saving.estimate, -saving.bytes))


def _exact(facts: Facts) -> Iterator[Saving]:
    copies = [each.copy for each in facts.duplicates if not each.transposed]
    yield _saving("duplicate_weights", copies, "Share the original of {} stored twice.")

    # A reader of the report cannot find these again, so they are all listed.
    mirrored = [each.copy for each in facts.duplicates if each.transposed]
    message = "Replace {} with a Transpose of the tensor that holds the same values."
    yield _saving("transposed_weights", mirrored, message, most_listed=len(mirrored))

    dead = size.read_by_dead_nodes(facts.tensors, lambda user: facts.trace.steps[user].node)
    yield _saving("unused_weights", facts.unused_tensors + dead, "Remove {} that no output depends on.")

    wasteful = size.wastefully_encoded(facts.tensors)
    message = "Store {} as raw_data, not in a typed field."
    yield _saving("wasteful_encoding", wasteful, message, lambda each: each.disk_bytes - each.bytes)

    categories = facts.size.by_category
    strippable = categories["doc_strings"] + categories["metadata"] + categories["value_info"]
    strippable -= _module_name_bytes(facts) if categories["metadata"] else 0
    message = (
        "Strip doc strings, metadata and value_info, keeping any properties that your application reads."
    )
    yield Saving("strippable_metadata", strippable, False, message, [])
    message = "Drop the files, or parts of data files, that no tensor refers to."
    yield Saving("unreferenced_data", categories["unreferenced"], False, message, [])


def _module_name_bytes(facts: Facts) -> int:
    """The module tree is read from this metadata, so a fix keeps it."""
    sources = {id(step.source): step.source for step in facts.trace.steps}  # A function's nodes repeat.
    entries = (entry for source in sources.values() for entry in source.proto.metadata_props)
    sizes = (entry.ByteSize() for entry in entries if entry.key == DYNAMO_SCOPES)
    return sum(1 + len(encode_varint(size)) + size for size in sizes)  # Its tag, its length and itself.


def _estimates(facts: Facts) -> Iterator[Saving]:
    wide = size.wider_than_float16(facts.tensors)
    fixable = [each for each in wide if each.dtype == "float32"]
    yield _estimate("float16", wide, fixable, "Convert {} to float16.", width=2)

    if facts.structure.quantization.scheme is None:
        code, message = "int8", "Quantize {} to int8, leaving biases and small tensors in float."
        matrices = size.float_matrices(facts.tensors)
    else:
        code, message = "float_in_quantized_model", "Quantize {} of 64 KiB or more still in float to int8."
        matrices = size.large_float_matrices(facts.tensors)
    fixable = [each for each in matrices if _is_quantized_by_a_fix(each, facts)]
    yield _estimate(code, matrices, fixable, message, width=1)


def _estimate(
    code: str, tensors: Sequence[StoredTensor], fixable: Sequence[StoredTensor], message: str, width: int
) -> Saving:
    """Names the fix only if that converts some of the tensors, and says so if it leaves many."""

    def saved(tensor: StoredTensor) -> int:
        return max(0, tensor.disk_bytes - tensor.parameters * width)

    saving = _saving(code, tensors, message, saved, estimate=True)
    if delivered := sum(map(saved, fixable)):
        saving.message = with_fix_command(code, saving.message)
        if delivered < _NEARLY_ALL * saving.bytes:
            saving.message += f" The command saves about {format_bytes(delivered)} of this."
    return saving


def _is_quantized_by_a_fix(tensor: StoredTensor, facts: Facts) -> bool:
    def reads_as_weight(node: Node) -> bool:
        if node.domain != DEFAULT_DOMAIN:
            return False
        slot = size.WEIGHT_SLOTS.get(node.op_type)
        if slot is None:  # A fix folds these away, and then sees their readers.
            return node.op_type in ("Identity", "Transpose")
        is_in_slot = any(value.tensor == tensor.id for value in node.inputs[slot : slot + 1])
        axis = node.attributes.get("axis", 0)
        return is_in_slot and size.is_quantizable(node.op_type, len(tensor.shape), axis)

    return tensor.dtype == "float32" and any(
        reads_as_weight(facts.trace.steps[user].node) for user in tensor.users
    )


def _saving(
    code: str,
    tensors: Sequence[StoredTensor],
    message: str,
    saved: Callable[[StoredTensor], int] = lambda tensor: tensor.disk_bytes,
    *,
    estimate: bool = False,
    most_listed: int = size.LISTED_TENSORS,
) -> Saving:
    listed = [tensor.id for tensor in heapq.nlargest(most_listed, tensors, key=saved)]
    return Saving(
        code, sum(map(saved, tensors)), estimate, message.format(plural(len(tensors), "tensor")), listed
    )
