"""Writes an edited model, without holding its weights in memory.

The graph was parsed from the skeleton, where each large tensor is only a marker. Writing copies the bytes that
a marker stands for from the file that has them.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

from onnxray.modelfile import wire
from onnxray.modelfile.skeleton import CHILDREN, DATA_LOCATION, EXTERNAL_DATA, PAYLOAD_KEY, Piece

_MARKER = PAYLOAD_KEY.encode()
_CHUNK_BYTES = 4 << 20

_Part = bytes | Piece
_Payloads = Sequence[Sequence[Piece]]


def write_model(
    encoded: bytes, payloads: _Payloads, weights: Path | Mapping[Piece, Path], path: Path
) -> None:
    """Writes the encoded ModelProto. `payloads` says where in `weights` each marker's bytes lie."""
    with path.open("wb") as file:
        for part in _restored("model", encoded, payloads):
            if isinstance(part, bytes):
                file.write(part)
                continue
            with (weights if isinstance(weights, Path) else weights[part]).open("rb", buffering=0) as source:
                file.writelines(read_span(source, part.start, part.end))


def read_span(file: BinaryIO, start: int, end: int) -> Iterator[bytes]:
    """Yields those bytes of the file, a few megabytes at a time. Raises OSError if it ends before them."""
    for offset in range(start, end, _CHUNK_BYTES):
        size = min(_CHUNK_BYTES, end - offset)
        chunk = os.pread(file.fileno(), size, offset)
        if len(chunk) != size:
            raise OSError(0, "A file of the model became shorter while it was being read")
        yield chunk


def _restored(kind: str, message: bytes, payloads: _Payloads) -> list[_Part]:
    if kind == "tensor":
        return _restored_tensor(message, payloads)
    parts: list[_Part] = []
    kept_from = 0
    for number, encoding, tag, start, end in wire.fields(message, 0, len(message)):
        is_child = number in CHILDREN[kind] and encoding == wire.DELIMITED
        if is_child and message.find(_MARKER, start, end) >= 0:
            inner = _restored(CHILDREN[kind][number], message[start:end], payloads)
            parts += [message[kept_from:tag], _header(number, inner), *inner]
            kept_from = end
    return [*parts, message[kept_from:]]


def _restored_tensor(message: bytes, payloads: _Payloads) -> list[_Part]:
    parts: list[_Part] = []
    index = b""
    for number, _, tag, start, end in wire.fields(message, 0, len(message)):
        if number == EXTERNAL_DATA:
            entry = [message[first:last] for *_, first, last in wire.fields(message, start, end)]
            index = entry[-1] if entry[:1] == [_MARKER] else index
        elif number != DATA_LOCATION:
            parts.append(message[tag:end])
    if not index.isdigit() or int(index[:20]) >= len(payloads):
        return [message]
    for piece in payloads[int(index[:20])]:
        parts += [piece] if piece.framed else [_header(piece.field, [piece]), piece]
    return parts


def _header(number: int, parts: list[_Part]) -> bytes:
    length = sum(len(part) if isinstance(part, bytes) else part.end - part.start for part in parts)
    return wire.encode_varint(number << 3 | wire.DELIMITED) + wire.encode_varint(length)
