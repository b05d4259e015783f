"""The model's stored tensors, dense and sparse, streamed in chunks whatever their encoding.

This is the only place where an analysis reads weights from disk.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from types import TracebackType
from typing import Self

import numpy as np
from google.protobuf.message import DecodeError
from msgspec import Struct
from onnx import TensorProto

from onnxray.analysis.reading.attributes import NonFinite, bounded, element_count
from onnxray.analysis.reading.dtypes import Array, aligned_empty, typed_field
from onnxray.modelfile import wire
from onnxray.modelfile.packed_bits import unpack_bits
from onnxray.modelfile.skeleton import Piece
from onnxray.report.dtypes import Dtype
from onnxray.report.graph import Encoding, StoredTensor

# Stays in a processor's cache, and is a whole number of elements of every type.
CHUNK_BYTES = 384 * 1024

RAW_DATA = TensorProto.RAW_DATA_FIELD_NUMBER
_FIXED_WIDTH_FIELDS = (RAW_DATA, TensorProto.FLOAT_DATA_FIELD_NUMBER, TensorProto.DOUBLE_DATA_FIELD_NUMBER)
_FIELD_TYPES = {
    "float_data": np.float32,
    "double_data": np.float64,
    "int32_data": np.int32,
    "int64_data": np.int64,
    "uint64_data": np.uint64,
}
_CONTINUATION_BYTES = bytes(range(0x80, 0x100))
_DENSE_CHUNK_ELEMENTS = 64 * 1024


class UnreadableError(Exception):
    """A tensor's data does not fit its type and shape."""


class Payload(Struct, gc=False):
    """Where one dense tensor's elements are: in pieces of a file, or, with no path, in the proto itself."""

    proto: TensorProto
    dtype: Dtype | None
    shape: list[int]
    elements: int
    encoding: Encoding
    disk_bytes: int = 0
    path: Path | None = None
    pieces: list[Piece] = []
    location: str | None = None  # Of external data.
    missing: str | None = None  # Why external data cannot be read.


class PayloadReader:
    """Reads through one reused buffer, so a chunk is valid only until the next one."""

    def __init__(self) -> None:
        self._buffer = aligned_empty(CHUNK_BYTES)
        self._path: Path | None = None
        self._descriptor = -1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self._close()

    def array(self, payload: Payload) -> Array:
        """All the elements at once, so only for small tensors."""
        chunks = [chunk.copy() for chunk in self.chunks(payload)]
        assert payload.dtype is not None
        flat = chunks[0] if len(chunks) == 1 else np.concatenate([np.empty(0, payload.dtype.numpy), *chunks])
        try:
            return flat if len(payload.shape) == 1 else flat.reshape(payload.shape)
        except ValueError as error:
            raise UnreadableError(f"its shape cannot be used: {error}") from None

    def chunks(self, payload: Payload) -> Iterator[Array]:
        """Flat arrays of the tensor's own type. Raises UnreadableError, perhaps after some chunks."""
        dtype = payload.dtype
        if dtype is None or payload.missing:
            raise UnreadableError(payload.missing or "its element type is not one that onnx defines")
        if payload.shape and min(payload.shape) < 0:
            raise UnreadableError("its shape has a negative size")
        padding = 8 // dtype.bits if 0 < dtype.bits < 8 else 0
        remaining = payload.elements
        for chunk in self._decoded(payload, dtype):
            if len(chunk) > remaining:
                if len(chunk) - remaining > padding + (dtype.bits == 6) * 2:
                    raise UnreadableError(
                        f"it holds more than the {payload.elements:,} elements of its shape"
                    )
                chunk = chunk[:remaining]
            remaining -= len(chunk)
            if len(chunk):
                yield chunk
        if remaining:
            raise UnreadableError(
                f"it holds {payload.elements - remaining:,} of the {payload.elements:,} elements of its shape"
            )

    def _decoded(self, payload: Payload, dtype: Dtype) -> Iterator[Array]:
        if payload.path is None:
            if payload.encoding == "raw":
                yield _from_bytes(np.frombuffer(payload.proto.raw_data, np.uint8), dtype)
            else:
                yield _from_typed_field(payload.proto, dtype)
            return
        for piece in payload.pieces:
            if piece.framed:
                yield _from_fields(
                    os.pread(self._open(payload.path), piece.end - piece.start, piece.start), dtype
                )
            elif piece.field in _FIXED_WIDTH_FIELDS:
                for block in self._blocks(payload.path, piece):
                    yield _from_bytes(block, dtype)
            else:
                yield from self._from_varints(payload.path, piece, dtype)

    def _from_varints(self, path: Path, piece: Piece, dtype: Dtype) -> Iterator[Array]:
        unfinished = b""
        for block in self._blocks(path, piece):
            data = unfinished + block.tobytes()
            whole = len(data.rstrip(_CONTINUATION_BYTES))
            unfinished = data[whole:]
            if len(unfinished) > 10:
                break
            yield _from_fields(wire.delimited(piece.field, data[:whole]), dtype)
        if unfinished:
            raise UnreadableError("its data is damaged")

    def _blocks(self, path: Path, piece: Piece) -> Iterator[Array]:
        for start in range(piece.start, piece.end, CHUNK_BYTES):
            block = self._buffer[: min(CHUNK_BYTES, piece.end - start)]
            if os.preadv(self._open(path), [block.data], start) != len(block):
                raise OSError(f"{path} became shorter while it was being read")
            yield block

    def _open(self, path: Path) -> int:
        if path is not self._path:
            self._close()
            self._descriptor, self._path = os.open(path, os.O_RDONLY), path
        return self._descriptor

    def _close(self) -> None:
        if self._path is not None:
            os.close(self._descriptor)
            self._path = None


def _from_fields(encoded: bytes, dtype: Dtype) -> Array:
    try:
        return _from_typed_field(TensorProto.FromString(encoded), dtype)
    except DecodeError:
        raise UnreadableError("its data is damaged") from None


def _from_typed_field(proto: TensorProto, dtype: Dtype) -> Array:
    values = getattr(proto, typed_field(dtype))
    if dtype.name == "string":
        return np.array(list(values), object)
    stored = np.array(values, _FIELD_TYPES[typed_field(dtype)])
    if dtype.bits == 6:  # Unlike other sub-byte types, these are not packed in int32_data.
        return np.asarray(stored & 0x3F, np.uint8).view(dtype.numpy)
    if stored.itemsize > dtype.numpy.itemsize:
        stored = stored.astype(f"u{dtype.numpy.itemsize}")
    return _from_bytes(stored.view(np.uint8), dtype)


def _from_bytes(block: Array, dtype: Dtype) -> Array:
    if dtype.bits > 8 and not len(block) % dtype.numpy.itemsize:
        return block.view(dtype.numpy)
    if dtype.bits == 0:
        raise UnreadableError("strings cannot be stored as raw bytes")
    if dtype.bits < 8:
        return unpack_bits(block, dtype)
    if dtype.bits > 8:
        raise UnreadableError(f"its data is not a whole number of {dtype.name} elements")
    return (block != 0) if dtype.name == "bool" else block.view(dtype.numpy)


class Stored(Struct, gc=False):
    """A tensor's entry in the report, with the way to its data."""

    record: StoredTensor
    values: Payload
    indices: Payload | None = None  # Only a sparse tensor has them.
    problem: str | None = None  # Why its data does not fit its type and shape.
    non_finite: NonFinite | None = None
    sample: Array | None = None  # Goes into the record last, as a list takes many times the room.

    @property
    def elements(self) -> int:
        """Of the dense tensor."""
        return self.values.elements if self.indices is None else element_count(self.record.shape) or 0

    @property
    def payloads(self) -> list[Payload]:
        return [self.values] if self.indices is None else [self.values, self.indices]

    def memory_bytes(self) -> int:
        """For strings this is right only once the scan has measured them."""
        if self.indices is None and self.values.dtype:
            return bounded(self.values.dtype.bytes_for(self.values.elements))
        return bounded(
            sum(
                payload.dtype.bytes_for(payload.elements) if payload.dtype else payload.disk_bytes
                for payload in self.payloads
            )
        )

    def chunks(self, reader: PayloadReader) -> Iterator[Array]:
        """The dense elements, flat. Raises UnreadableError."""
        return reader.chunks(self.values) if self.indices is None else self._densified(reader, self.indices)

    def array(self, reader: PayloadReader) -> Array | None:
        """The whole tensor, or None if it cannot be read."""
        try:
            if self.indices is None:
                return reader.array(self.values)
            return np.concatenate(list(self.chunks(reader))).reshape(self.record.shape)
        except (UnreadableError, ValueError):
            return None

    def _densified(self, reader: PayloadReader, indices: Payload) -> Iterator[Array]:
        values, where = reader.array(self.values).ravel(), reader.array(indices)
        try:
            shape = self.record.shape
            flat = np.ravel_multi_index(tuple(where.T), shape) if where.ndim == 2 else where.ravel()
        except (ValueError, TypeError):
            raise UnreadableError("its indices do not fit its shape") from None
        total = self.elements
        if flat.dtype.kind != "i" or len(flat) != len(values) or ((flat < 0) | (flat >= total)).any():
            raise UnreadableError("its indices do not fit its values and shape")
        order = np.argsort(flat, kind="stable")
        flat, values = flat[order].astype(np.int64), values[order]
        for start in range(0, total, _DENSE_CHUNK_ELEMENTS):
            chunk = np.zeros(min(_DENSE_CHUNK_ELEMENTS, total - start), values.dtype)
            if values.dtype == object:
                chunk[:] = b""
            first, last = np.searchsorted(flat, [start, start + len(chunk)])
            chunk[flat[first:last] - start] = values[first:last]
            yield chunk
