"""Read a model file without its weights.

`onnx.load` costs twice the file in memory. This walks the wire format instead, cuts out each large tensor
payload and notes where it lies; protobuf can then parse what is left. The same walk attributes the file's bytes.
"""

from __future__ import annotations

import os
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from onnxray.modelfile import sniff, wire
from onnxray.report.errors import ModelError

# A cut tensor is marked as external data at this location. onnx.checker does not look for a file after "#".
OMITTED_LOCATION = "#omitted"
# A second external-data entry holds the tensor's index in `Skeleton.payloads`.
PAYLOAD_KEY = "onnxray_payload"
PIECE_BYTES = 512 * 1024

_LARGEST_KEPT_PAYLOAD = 1024
_LARGEST_SKELETON = 2**31 - 1  # Protobuf parses no more.
_DEEPEST_NESTING = 100  # Protobuf's own limit.
_WINDOW_BYTES = 16 * 1024
_LONGEST_HEADER = 20
_LARGEST_REMEMBERED = 128
_SHORT_DELIMITED_TAGS = frozenset(range(8 + wire.DELIMITED, 0x80, 8))
_SHORT_VARINT_TAGS = frozenset(range(8 + wire.VARINT, 0x80, 8))

_DATA_FIELDS = frozenset({4, 5, 6, 7, 9, 10, 11})
_STRING_DATA, EXTERNAL_DATA, DATA_LOCATION = 6, 13, 14
_LIST_FIELDS = frozenset({7, 8, 9})  # Of an attribute.
# How the attribute starts in which an EPContext node holds a provider's compiled graph, or names its file.
_CONTEXT_ATTRIBUTE = wire.delimited(1, b"ep_cache_context")
_LONGEST_PATH = 4096

# For each message, the fields to walk into and those that count towards a size category.
CHILDREN: dict[str, dict[int, str]] = {
    "model": {7: "graph", 25: "function", 20: "training"},
    "training": {1: "graph", 2: "graph"},
    "graph": {1: "node", 5: "tensor", 15: "sparse", 11: "port", 12: "port"},
    "function": {7: "node", 11: "attribute"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 10: "tensor", 6: "graph", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
    "port": {},
    "tensor": {},
}
_CATEGORIES: dict[str, dict[int, str]] = {
    "model": {6: "doc_strings", 14: "metadata"},
    "training": {},
    "graph": {10: "doc_strings", 16: "metadata", 13: "value_info"},
    "function": {8: "doc_strings", 14: "metadata", 12: "value_info"},
    "node": {6: "doc_strings", 9: "metadata"},
    "attribute": {},
    "sparse": {},
    "port": {3: "doc_strings", 4: "metadata"},
    "tensor": {12: "doc_strings", 16: "metadata"},
}
# Names, which make up most of a graph's fields and need only be stepped over.
_PLAIN_TAGS = {
    kind: frozenset(number << 3 | wire.DELIMITED for number in numbers)
    for kind, numbers in {"node": (1, 2, 3, 4, 7), "attribute": (1,), "tensor": (8,)}.items()
}


class Piece:
    """A run of a tensor's data: one field's payload, or, if `framed`, whole fields with their tags."""

    __slots__ = ("end", "field", "framed", "start")

    def __init__(self, field: int, start: int, end: int, framed: bool = False) -> None:
        self.field, self.start, self.end, self.framed = field, start, end, framed


@dataclass
class Skeleton:
    encoded: bytes
    file_bytes: int
    payloads: list[list[Piece]] = field(default_factory=list)
    category_bytes: Counter[str] = field(default_factory=Counter)
    locations: set[bytes] = field(default_factory=set)  # Of external data, and of compiled graphs.
    compiled_locations: set[bytes] = field(default_factory=set)  # Those that EPContext nodes name.

    def take_encoded(self) -> bytes:
        """Return the encoded model and let go of it, so that it is freed once it is parsed."""
        encoded, self.encoded = self.encoded, b""
        return encoded


def read_skeleton(path: Path, max_nodes: int | None = None) -> Skeleton:
    with path.open("rb", buffering=0) as file:
        return skeleton_of(file, file.read(sniff.HEAD_BYTES), max_nodes)


def skeleton_of(file: IO[bytes], head: bytes, max_nodes: int | None = None) -> Skeleton:
    """Read the skeleton of an open file, whose first bytes the caller has already read as `head`."""
    sniff.check_head(head)
    return _Walk(file.fileno(), max_nodes).model()


def too_many_nodes(limit: int) -> ModelError:
    return ModelError(
        "limit_exceeded",
        f"The model has more than {limit:,} nodes, with its functions expanded. Split it, or raise the node limit.",
    )


def too_deep(limit: int | None = None) -> ModelError:
    depth = "more deeply than protobuf can read" if limit is None else f"more than {limit} deep"
    return ModelError(
        "limit_exceeded", f"The model's subgraphs or functions are nested {depth}. Flatten them."
    )


class _Walk:
    def __init__(self, descriptor: int, max_nodes: int | None) -> None:
        self.descriptor = descriptor
        self.max_nodes = max_nodes
        self.node_count = 0
        self.has_graph = False
        self.copied = 0
        self.attribute_bytes: dict[bytes, int] = {}
        self.window = b""
        self.base = 0
        self.result = Skeleton(b"", os.fstat(descriptor).st_size)

    def model(self) -> Skeleton:
        size = self.result.file_bytes
        try:
            encoded = self.message("model", 0, size, 0)
        except wire.MalformedError:
            raise sniff.unrecognised() from None
        if not self.has_graph:
            raise _truncated(f"it ends after {size:,} bytes, before any graph")
        self.result.encoded = self.copy(0, size) if encoded is None else encoded
        return self.result

    def message(self, kind: str, start: int, end: int, depth: int) -> bytes | None:
        """The message without its large payloads, or None if it has none."""
        if depth > _DEEPEST_NESTING:
            raise too_deep()
        position = self.after_names(kind, start, end)
        if position == end and kind == "node":
            return None
        children, categories, counted = CHILDREN[kind], _CATEGORIES[kind], self.result.category_bytes
        plain = _PLAIN_TAGS.get(kind, ())
        is_tensor, is_attribute = kind == "tensor", kind == "attribute"
        parts: list[bytes] = []
        pieces: list[Piece] = []
        cuts: list[list[int]] = []
        is_leaf, is_external = True, False
        kept_from = start
        while position < end:
            offset = position - self.base
            if not 0 <= offset < len(self.window) - _LONGEST_HEADER:
                # The padding lets the lines below look ahead at the end of the file.
                self.window = _read_at(self.descriptor, _WINDOW_BYTES, position).ljust(_WINDOW_BYTES, b"\0")
                self.base, offset = position, 0
            window = self.window
            tag, first = window[offset], window[offset + 1]
            if tag in plain and first < 0x80 and position + first + 2 <= end:
                position += first + 2
                continue
            number, encoding = tag >> 3, tag & 7
            # Nearly every field has a one-byte tag and a short length or number; these skip the general reader.
            if tag in _SHORT_DELIMITED_TAGS and first < 0x80:
                payload = position + 2
                stop = payload + first
            elif tag in _SHORT_VARINT_TAGS and first < 0x80:
                payload, stop = position + 1, position + 2
            elif tag in _SHORT_DELIMITED_TAGS and window[offset + 2] < 0x80:
                payload = position + 3
                stop = payload + (first & 0x7F | window[offset + 2] << 7)
            else:
                number, encoding, payload, stop = self.header(kind, offset, end)
            if stop > end:
                raise self.overrun(kind, number, stop)

            if number in children and encoding == wire.DELIMITED:
                is_leaf = False
                child = children[number]
                if child == "node":
                    self.count_node()
                elif kind == "model" and child == "graph":
                    self.has_graph = True
                elif kind == "node" and self.may_name_a_compiled_file(payload, stop):
                    self.note_compiled_location(self.copy(start, end))
                if child == "attribute" and stop - payload <= _LARGEST_REMEMBERED:
                    self.small_attribute(payload, stop, depth + 1)
                elif (slimmed := self.message(child, payload, stop, depth + 1)) is not None:
                    parts += (self.copy(kept_from, position), wire.delimited(number, slimmed))
                    kept_from = stop
            elif number in categories:
                counted[categories[number]] += stop - position
            elif is_tensor:
                if number in _DATA_FIELDS and end - start > _LARGEST_KEPT_PAYLOAD:
                    _add_piece(pieces, cuts, number, encoding, position, payload, stop)
                elif number == EXTERNAL_DATA and encoding == wire.DELIMITED:
                    self.note_location(self.copy(payload, stop))
                elif number == DATA_LOCATION:
                    is_external = self.copy(payload, stop) == b"\x01"
            elif is_attribute and is_leaf and number in _LIST_FIELDS:
                break  # A tree ensemble has millions of these.
            position = stop

        if is_attribute and is_leaf:
            counted["attributes"] += end - start
        if cuts and sum(cut[1] - cut[0] for cut in cuts) > _LARGEST_KEPT_PAYLOAD:
            return self.without_payload(start, end, cuts) + (b"" if is_external else self.marker(pieces))
        return b"".join([*parts, self.copy(kept_from, end)]) if parts else None

    def after_names(self, kind: str, start: int, end: int) -> int:
        """Step over the names at the start of a message, which are all that most nodes have."""
        window, plain = self.window, _PLAIN_TAGS.get(kind, ())
        offset, last = start - self.base, end - self.base
        if offset < 0 or last >= len(window):
            return start
        while offset < last and window[offset] in plain:
            length = window[offset + 1]
            if length >= 0x80 or offset + 2 + length > last:
                break
            offset += 2 + length
        return self.base + offset

    def small_attribute(self, start: int, end: int, depth: int) -> None:
        """It has nothing to cut, and the same few recur throughout a model."""
        counted, content = self.result.category_bytes, self.copy(start, end)
        if content in self.attribute_bytes:
            counted["attributes"] += self.attribute_bytes[content]
            return
        before, others = (
            counted["attributes"],
            (sum(counted.values()) - counted["attributes"], self.node_count),
        )
        self.message("attribute", start, end, depth)
        if others == (sum(counted.values()) - counted["attributes"], self.node_count):
            self.attribute_bytes[content] = counted["attributes"] - before

    def header(self, kind: str, offset: int, end: int) -> tuple[int, int, int, int]:
        base = self.base
        try:
            number, encoding, payload, stop = wire.read_header(
                self.window, offset, min(len(self.window), end - base)
            )
        except wire.OverrunError:
            if kind == "model":
                raise _truncated("it ends in the middle of a field") from None
            raise
        return number, encoding, payload + base, stop + base

    def overrun(self, kind: str, number: int, stop: int) -> Exception:
        if kind == "model" and number in sniff.MODEL_FIELDS:
            return _truncated(f"it has {self.result.file_bytes:,} bytes and needs at least {stop:,}")
        return wire.MalformedError()

    def count_node(self) -> None:
        self.node_count += 1
        if self.max_nodes is not None and self.node_count > self.max_nodes:
            raise too_many_nodes(self.max_nodes)

    def may_name_a_compiled_file(self, start: int, end: int) -> bool:
        length = len(_CONTEXT_ATTRIBUTE)
        return (
            length < end - start <= _LONGEST_PATH and self.copy(start, start + length) == _CONTEXT_ATTRIBUTE
        )

    def note_compiled_location(self, node: bytes) -> None:
        """Notes the file of an EPContext node with embed_mode=0. Nodes that share another's file name none."""
        fields = _fields(node)
        if (4, b"EPContext") not in fields:  # Its op_type.
            return
        attributes = [dict(_fields(content)) for number, content in fields if number == 5]
        by_name = {attribute.get(1): attribute for attribute in attributes}
        location = by_name.get(b"ep_cache_context", {}).get(4)  # Its string.
        is_embedded = b"embed_mode" not in by_name or by_name[b"embed_mode"].get(3, b"\0") != b"\0"
        if location and not is_embedded:
            self.result.locations.add(location)
            self.result.compiled_locations.add(location)

    def note_location(self, entry: bytes) -> None:
        found = dict(_fields(entry))
        if found.get(1) == b"location":
            self.result.locations.add(found.get(2, b""))

    def without_payload(self, start: int, end: int, cuts: list[list[int]]) -> bytes:
        kept = []
        for first, stop in [*cuts, [end, end]]:
            kept.append(self.copy(start, first))
            start = stop
        return b"".join(kept)

    def marker(self, pieces: list[Piece]) -> bytes:
        index = str(len(self.result.payloads)).encode()
        self.result.payloads.append(pieces)
        return _OMITTED + wire.delimited(EXTERNAL_DATA, _PAYLOAD_KEY + wire.delimited(2, index))

    def copy(self, start: int, end: int) -> bytes:
        self.copied += end - start
        if self.copied > _LARGEST_SKELETON:
            raise ModelError(
                "limit_exceeded",
                "Apart from its weights the model holds more than 2 GiB, which protobuf cannot parse. "
                "Move large attributes into tensors with external data.",
            )
        offset = start - self.base
        if offset >= 0 and end - self.base <= len(self.window):
            return self.window[offset : end - self.base]
        return _read_at(self.descriptor, end - start, start)


def _fields(message: bytes) -> list[tuple[int, bytes]]:
    """Returns the number and the content of each field."""
    return [
        (number, message[start:stop]) for number, _, _, start, stop in wire.fields(message, 0, len(message))
    ]


def _read_at(descriptor: int, count: int, position: int) -> bytes:
    if hasattr(os, "pread"):
        return os.pread(descriptor, count, position)
    os.lseek(descriptor, position, os.SEEK_SET)  # Windows, where only the client runs.
    return os.read(descriptor, count)


def _add_piece(
    pieces: list[Piece], cuts: list[list[int]], number: int, encoding: int, tag: int, payload: int, stop: int
) -> None:
    if cuts and cuts[-1][1] == tag:
        cuts[-1][1] = stop
    else:
        cuts.append([tag, stop])
    last = pieces[-1] if pieces else None
    if encoding == wire.DELIMITED and number != _STRING_DATA:
        pieces.append(Piece(number, payload, stop))
    elif (
        last and last.framed and last.field == number and last.end == tag and stop - last.start <= PIECE_BYTES
    ):
        last.end = stop
    else:
        pieces.append(Piece(number, tag, stop, framed=True))


def _truncated(evidence: str) -> ModelError:
    return ModelError("truncated", f"The file is cut short: {evidence}. Download, copy or export it again.")


_PAYLOAD_KEY = wire.delimited(1, PAYLOAD_KEY.encode())
_OMITTED = bytes([DATA_LOCATION << 3, 1]) + wire.delimited(
    EXTERNAL_DATA, wire.delimited(1, b"location") + wire.delimited(2, OMITTED_LOCATION.encode())
)
