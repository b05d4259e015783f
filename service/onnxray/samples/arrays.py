"""Read one array from NumPy's .npy format or from a .pb file of ONNX's test data, checking its size first."""

import math
import tokenize
from collections import defaultdict
from typing import IO

import numpy as np
from numpy.lib import format as npy_format

from onnxray.modelfile import wire
from onnxray.modelfile.packed_bits import unpack_bits
from onnxray.report.dtypes import DTYPES_BY_CODE
from onnxray.samples.records import MAX_STRINGS, Allowance, Array, Item, SamplesError
from onnxray.text.cleaning import clean_text

MAGIC = b"\x93NUMPY"
_CHUNK_BYTES = 1 << 20


def read_npy(stream: IO[bytes], label: str, allowance: Allowance) -> Array:
    """Returns the array in native byte order, with any text as Python strings."""
    shape, is_fortran, dtype = _header(stream, label)
    if dtype.hasobject:
        raise SamplesError(
            f"{label} holds pickled Python objects, which are never read. "
            "Save numbers or text, as in np.array(texts, dtype=str)."
        )
    if dtype.kind not in "biufcSU" or not dtype.itemsize:
        raise SamplesError(f"{label} has the type {dtype.str}, which ONNX lacks. Save it as numbers or text.")
    count = math.prod(shape)
    is_text = dtype.kind in "SU"
    allowance.take(count * dtype.itemsize, count if is_text else 0)

    content = np.empty(count * dtype.itemsize, np.uint8)
    for start in range(0, content.size, _CHUNK_BYTES):
        part = content[start : start + _CHUNK_BYTES]
        chunk = stream.read(part.size)
        if len(chunk) < part.size:
            raise SamplesError(f"{label} is cut short. Save the samples again.")
        part[:] = np.frombuffer(chunk, np.uint8)
    stream.read(1)  # A zip checks a member's checksum at its end.

    array = content.view(dtype).reshape(shape, order="F" if is_fortran else "C")
    if is_text:
        return _as_strings(array, label)
    return array.astype(dtype.newbyteorder("="), order="C", copy=False)


def _header(stream: IO[bytes], label: str) -> tuple[tuple[int, ...], bool, np.dtype[np.generic]]:
    try:
        major, _ = npy_format.read_magic(stream)
        # The later formats exist for structured types, and may claim a header of 4 GB.
        if major == 1:
            shape, is_fortran, dtype = npy_format.read_array_header_1_0(stream)
            if all(size >= 0 for size in shape):
                return shape, is_fortran, dtype
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError):
        pass
    raise SamplesError(f"{label} is not a plain NumPy array. Save the samples with np.savez.")


def _as_strings(array: Array, label: str) -> Array:
    try:
        encoded = [each if isinstance(each, bytes) else each.encode() for each in array.ravel().tolist()]
        return np.array([each.decode() for each in encoded], object).reshape(array.shape)
    except (ValueError, SystemError):  # numpy raises the second for a code point beyond Unicode.
        raise SamplesError(f"{label} holds text that is not valid Unicode.") from None


# Read a .pb file of ONNX's test data: a TensorProto, a SequenceProto or an OptionalProto.


# Fields of TensorProto.
_DIMS, _DATA_TYPE, _STRINGS, _NAME, _RAW_DATA, _DATA_LOCATION = 1, 2, 6, 8, 9, 14
_FLOAT_FIELDS, _VARINT_FIELDS = (4, 10), (5, 7, 11)
# Fields of SequenceProto and OptionalProto.
_CONTAINER_NAME, _TENSORS, _CONTAINERS = 1, 3, 5

_DEEPEST_NESTING = 2
_LARGEST_RANK = 32
_PROTO_CHUNK_BYTES = 1 << 18

_Fields = dict[int, list[bytes]]


def read_proto(content: bytes, label: str, allowance: Allowance) -> tuple[str, Item]:
    """Returns the name inside the file, which may be empty, and its value."""
    try:
        return _item(content, allowance, 0)
    except SamplesError:
        raise
    except (wire.MalformedError, ValueError, KeyError):
        raise SamplesError(
            f"{label} is not an ONNX tensor or sequence of tensors with its data inside, or it is damaged."
        ) from None


def _item(content: bytes, allowance: Allowance, depth: int) -> tuple[str, Item]:
    """A file does not say which message it holds, but a container never parses as a whole tensor."""
    fields = _fields(content)
    try:
        return clean_text(b"".join(fields[_NAME])), _tensor(fields, allowance)
    except (wire.MalformedError, KeyError):
        used = {number for number, payloads in fields.items() if payloads}
        is_container = _DATA_TYPE in used and used <= {_CONTAINER_NAME, _DATA_TYPE, _TENSORS, _CONTAINERS}
        if depth == _DEEPEST_NESTING or not is_container:
            raise
    allowance.take(0)
    items: list[Item] = [_tensor(_fields(each), allowance) for each in fields[_TENSORS]]
    items += [_item(each, allowance, depth + 1)[1] for each in fields[_CONTAINERS]]
    return clean_text(b"".join(fields[_CONTAINER_NAME])), items


def _fields(content: bytes) -> _Fields:
    fields: _Fields = defaultdict(list)
    for count, (number, _, _, start, end) in enumerate(wire.fields(content, 0, len(content))):
        if count > 2 * MAX_STRINGS:
            raise wire.MalformedError
        fields[number].append(content[start:end])
    return fields


def _tensor(fields: _Fields, allowance: Allowance) -> Array:
    dims = b"".join(fields[_DIMS])
    if fields[_TENSORS] or len(dims) > 10 * _LARGEST_RANK or b"\x01" in fields[_DATA_LOCATION]:
        raise wire.MalformedError
    dtype = DTYPES_BY_CODE[int.from_bytes(b"".join(fields[_DATA_TYPE]), "little")]
    shape = _varints(dims, np.dtype(np.uint64)).tolist()
    count = math.prod(shape)
    if dtype.name == "string":
        _expect(len(fields[_STRINGS]) == count)
        allowance.take(sum(map(len, fields[_STRINGS])), count)
        return np.array([text.decode() for text in fields[_STRINGS]], object).reshape(shape)

    width = dtype.numpy.itemsize
    varints = b"".join(part for number in _VARINT_FIELDS for part in fields[number])
    # Unlike the other narrow types, six-bit floats are not packed in a typed field.
    is_packed = dtype.is_packed and not (varints and dtype.bits == 6)
    stored_count = dtype.bytes_for(count) if is_packed else count
    raw = b"".join(part for number in (_RAW_DATA, *_FLOAT_FIELDS) for part in fields[number])
    if varints:
        _expect(np.count_nonzero(np.frombuffer(varints, np.uint8) < 0x80) == stored_count)
        _expect(dtype.numpy.kind != "c")
    else:
        _expect(len(raw) == stored_count * width)
    allowance.take(count * width)
    # Typed fields hold a narrow float as the integer with the same bits.
    content = _varints(varints, np.dtype(f"u{width}")) if varints else np.frombuffer(raw, np.uint8)
    return (unpack_bits(content, dtype)[:count] if is_packed else content.view(dtype.numpy)).reshape(shape)


def _varints(content: bytes, dtype: np.dtype[np.generic]) -> Array:
    """Decodes a run of varints a chunk at a time, keeping the low bits that `dtype` holds."""
    parts = [np.empty(0, dtype)]
    position = 0
    while position < len(content):
        chunk = np.frombuffer(content[position : position + _PROTO_CHUNK_BYTES], np.uint8)
        ends = np.flatnonzero(chunk < 0x80) + 1
        _expect(ends.size > 0)
        starts = np.concatenate([[0], ends[:-1]])
        places = np.arange(ends[-1]) - np.repeat(starts, ends - starts)
        _expect(places.max() < 10)
        digits = (chunk[: ends[-1]] & 0x7F).astype(np.uint64) << (7 * places).astype(np.uint64)
        parts.append(np.bitwise_or.reduceat(digits, starts).astype(dtype))
        position += int(ends[-1])
    return np.concatenate(parts)


def _expect(condition: bool | np.bool_) -> None:
    if not condition:
        raise wire.MalformedError
