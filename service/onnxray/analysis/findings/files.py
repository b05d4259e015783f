"""Checks of the files as a whole."""

import re
from collections.abc import Iterator

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto

from onnxray.analysis.facts import Facts
from onnxray.analysis.findings.registry import Found, at_node, check, grouped
from onnxray.analysis.reading.versions import NEWEST_IR, NEWEST_OPSET, is_newer_than_onnx
from onnxray.report.findings import Place
from onnxray.text.cleaning import clean_text, clean_texts
from onnxray.text.units import format_bytes

Described = ModelProto | GraphProto | FunctionProto | NodeProto

_PROTOBUF_LIMIT = 2**31
# One pattern with these as its branches would search megabytes of metadata several times more slowly.
_PATHS = [
    re.compile(r'File "'),
    re.compile(r'\.py(?:[:(]\d|", line)'),
    re.compile(r"/(?:home|Users|root|mnt|tmp|opt|usr|var)/\w"),
    re.compile(r":\\{1,2}(?:Users|\w+\\)"),
]


@check("near_protobuf_limit")
def near_protobuf_limit(facts: Facts) -> Iterator[Found]:
    size = facts.skeleton.file_bytes
    if size >= 0.9 * _PROTOBUF_LIMIT:
        where = "beyond" if size >= _PROTOBUF_LIMIT else "close to"
        yield Found(
            f"The model file is {format_bytes(size)}, {where} the 2 GiB that protobuf can load.",
            "Save the weights as external data.",
            [],
        )


@check("newer_than_analyser")
def newer_than_analyser(facts: Facts) -> Iterator[Found]:
    if is_newer_than_onnx(facts.model):
        yield Found(
            f"The model is newer than IR version {NEWEST_IR} or opset {NEWEST_OPSET}, the last known here. "
            "Its operators were read by their newest known definitions, and onnx.checker was not run.",
            "Upgrade the onnx package where onnxray runs, then analyse it again.",
            [],
        )


@check("unreferenced_data")
def unreferenced_data(facts: Facts) -> Iterator[Found]:
    """Padding between tensors is usual, so only a file that is mostly unreferenced counts."""
    sizes = {file.path: file.bytes for file in facts.size.data_files}
    spare = {clean_text(name): count for name, count in facts.unreferenced.items()}
    idle = [
        name for name, count in spare.items() if count == sizes[name] or count > max(sizes[name] / 3, 1 << 20)
    ]
    size = format_bytes(sum(spare[name] for name in idle))
    advice = "Delete a data file before exporting over it."
    yield from grouped(
        f"No tensor refers to {size} in {{}}", "data file", [Place(name) for name in idle], advice
    )


@check("leaked_paths")
def leaked_paths(facts: Facts) -> Iterator[Found]:
    counted = facts.skeleton.category_bytes
    if not counted["doc_strings"] and not counted["metadata"]:
        return
    model = facts.model.proto
    holders: list[tuple[Place, Described]] = [(Place("the model"), model), (Place("the graph"), model.graph)]
    holders += [(Place(each.body.name), each.proto) for each in facts.model.functions.values()]
    places = [place for place, proto in holders if _has_path(proto)]
    places += [at_node(step) for step in facts.trace.steps if _has_path(step.source.proto)]
    advice = "They show your source code and folders to whoever gets the model. Strip doc_string and metadata_props."
    yield from grouped("Stack traces or file paths are left in {}", "place", places, advice)


def _has_path(proto: Described) -> bool:
    texts = [proto.doc_string, *[entry.value for entry in proto.metadata_props[:]]]
    text = "\n".join(clean_texts(texts))
    return bool(text) and any(pattern.search(text) for pattern in _PATHS)
