"""Checks of the files as a whole: their form, their checksums, and what `onnx.checker` objects to."""

import hashlib
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto

from onnxray.analysis.facts import Facts
from onnxray.analysis.findings.registry import MOST_QUOTED, Found, at_node, check, grouped, quoted, shortened
from onnxray.analysis.reading.reader import NEWEST_IR, NEWEST_OPSET, is_newer_than_onnx
from onnxray.modelfile.editing import external_entries
from onnxray.modelfile.locations import normalise_location
from onnxray.modelfile.writing import read_span
from onnxray.report.findings import Place
from onnxray.text.cleaning import clean_text, clean_texts
from onnxray.text.units import format_bytes

# Objections that have a finding of their own.
_REPORTED_OTHERWISE = re.compile(r"topologically sorted|is not an output of any node")
# The specification asks for SHA-1. A digest of another length is checked by the algorithm that it suggests.
_OTHER_ALGORITHMS = {32: "md5", 64: "sha256"}
Described = ModelProto | GraphProto | FunctionProto | NodeProto

_PROTOBUF_LIMIT = 2**31
# One pattern with these as its branches would search megabytes of metadata several times more slowly.
_PATHS = [
    re.compile(r'File "'),
    re.compile(r'\.py(?:[:(]\d|", line)'),
    re.compile(r"/(?:home|Users|root|mnt|tmp|opt|usr|var)/\w"),
    re.compile(r":\\{1,2}(?:Users|\w+\\)"),
]


@check("checker_error")
def checker_error(facts: Facts) -> Iterator[Found]:
    yield from _backslashes(facts)
    yield from _objection(facts)


def _backslashes(facts: Facts) -> Iterator[Found]:
    """The checker would refuse these on Linux, but is not shown the data files."""
    locations = {
        clean_text(location): None
        for location in sorted(facts.skeleton.locations, key=clean_text)
        if b"\\" in location and normalise_location(location)
    }
    if places := [Place(location) for location in locations]:
        yield Found(
            f"The data file {quoted(locations)} is named with a backslash, which separates folders only on "
            "Windows. On Linux, Android and macOS a runtime does not find the file.",
            'ONNX asks for "/" in a location. Save the model again with that.',
            places,
            named=places[:MOST_QUOTED],
        )


def _objection(facts: Facts) -> Iterator[Found]:
    text = facts.checker_objection
    if text is None or _REPORTED_OTHERWISE.search(text):
        return
    named = re.search(r"Name: (.+?) OpType:", text)
    steps = [step for step in facts.trace.steps if named and step.node.name == named[1]]
    yield Found(
        f"onnx.checker objects: {shortened(' '.join(text.split()), 500)}",
        "The file breaks the ONNX specification, so a runtime may refuse it. Mend it or export it again.",
        [at_node(step) for step in steps[:1]],
    )


@check("checksum_mismatch")
def checksum_mismatch(facts: Facts) -> Iterator[Found]:
    """The checksum is that of the whole file. One of the tensor's own bytes is accepted too."""
    digest = cache(_digest)
    damaged: dict[str, None] = {}
    for payload in facts.model.external_payloads:
        entries = external_entries(payload.proto)
        stated = clean_text(entries.get("checksum", "")).strip().lower()
        location = payload.location or ""
        if not stated or payload.path is None or location in damaged:
            continue
        algorithm, own = _OTHER_ALGORITHMS.get(len(stated), "sha1"), payload.pieces[0]
        spans = (0, payload.path.stat().st_size), (own.start, own.end)
        if all(digest(payload.path, algorithm, *span) != stated for span in spans):
            damaged[location] = None
    yield from grouped(
        "The checksum that the model states does not match {}",
        "data file",
        [Place(location) for location in damaged],
        "The file is damaged or belongs to another export, and ONNX Runtime would load it without a word.",
    )


def _digest(path: Path, algorithm: str, start: int, end: int) -> str:
    digest = hashlib.new(algorithm, usedforsecurity=False)
    with path.open("rb") as file:
        for chunk in read_span(file, start, end):
            digest.update(chunk)
    return digest.hexdigest()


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
