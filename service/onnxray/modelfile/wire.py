"""The one reader of protobuf's wire format. Every offset from a file is checked here."""

from __future__ import annotations

from collections.abc import Iterator

VARINT, FIXED64, DELIMITED, FIXED32 = 0, 1, 2, 5

_ONE_BYTE = [bytes([number]) for number in range(0x80)]

# Field number, wire type, and the offsets of its tag, its payload and its end.
Field = tuple[int, int, int, int, int]


class MalformedError(Exception):
    """The bytes are not a protobuf message."""


class OverrunError(MalformedError):
    """A field claims more bytes than its message has."""


def read_varint(data: bytes, position: int, end: int) -> tuple[int, int]:
    """The number at `position`, and the position after it."""
    number = 0
    for shift in range(0, 70, 7):
        if position >= end:
            raise OverrunError
        byte = data[position]
        position += 1
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number, position
    raise MalformedError


def read_header(data: bytes, position: int, end: int) -> tuple[int, int, int, int]:
    """Field number, wire type, and where the payload starts and ends, which may lie past `end`."""
    tag, position = read_varint(data, position, end)
    kind = tag & 7
    if not 8 <= tag < 1 << 32:
        raise MalformedError
    if kind == DELIMITED:
        length, position = read_varint(data, position, end)
        return tag >> 3, kind, position, position + length
    if kind == VARINT:
        return tag >> 3, kind, position, read_varint(data, position, end)[1]
    if kind in (FIXED32, FIXED64):
        return tag >> 3, kind, position, position + (4 if kind == FIXED32 else 8)
    raise MalformedError


def fields(data: bytes, position: int, end: int) -> Iterator[Field]:
    while position < end:
        number, kind, start, stop = read_header(data, position, end)
        if stop > end:
            raise OverrunError
        yield number, kind, position, start, stop
        position = stop


def encode_varint(number: int) -> bytes:
    if number < 0x80:
        return _ONE_BYTE[number]
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


def delimited(number: int, payload: bytes) -> bytes:
    return encode_varint(number << 3 | DELIMITED) + encode_varint(len(payload)) + payload
