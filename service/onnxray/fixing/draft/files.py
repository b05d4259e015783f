"""Read a draft from a model's files and write it back, with its large weights left on disk."""

from collections.abc import Callable, Hashable, Iterator
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx import ModelProto, SparseTensorProto, TensorProto, TypeProto, numpy_helper

from onnxray.analysis.reading.dtypes import Array
from onnxray.analysis.reading.locator import Locator
from onnxray.analysis.reading.payloads import RAW_DATA, Payload
from onnxray.fixing.errors import CannotFixError
from onnxray.modelfile import wire
from onnxray.modelfile.editing import (
    all_graphs,
    all_nodes,
    all_tensors,
    external_entries,
    item_type,
    refer_to,
)
from onnxray.modelfile.skeleton import PAYLOAD_KEY, Piece, read_skeleton
from onnxray.modelfile.writing import read_span, write_model
from onnxray.report.fixes import Obstacle
from onnxray.running import Model

LARGEST_HELD_BYTES = 1024


class Weights:
    """A draft's tensors. A large one is only a span of the original's files, or of a scratch file of new weights."""

    def __init__(self, folder: Path) -> None:
        self._new = folder / "new-weights"
        self._new.touch()
        self.files: dict[str, Path] = {}  # By the location that tensors name.
        self.sparse_forms: dict[tuple[str, str], bytes] = {}  # By the location and offset of the dense form.
        self.conversions: dict[
            Hashable, ir.TensorProtocol
        ] = {}  # To another type, by the span and that type.

    def location(self, path: Path) -> str:
        """Returns the name under which tensors refer to a file."""
        for name, known in self.files.items():
            if known == path:
                return name
        name = f"weights-{len(self.files)}"
        self.files[name] = path
        return name

    def append(self, content: bytes) -> tuple[str, int]:
        """Stores bytes, and returns their location and offset."""
        with self._new.open("ab") as file:
            offset = file.tell()
            file.write(content)
        return self.location(self._new), offset

    def tensor(self, array: Array) -> ir.TensorProtocol:
        """Returns the array as a tensor, which is on disk if it is large."""
        if array.dtype.hasobject:
            texts = [each.encode() if isinstance(each, str) else each for each in array.ravel()]
            return ir.StringTensor(texts, shape=ir.Shape(array.shape))
        held = ir.Tensor(array)
        if held.nbytes <= LARGEST_HELD_BYTES:
            return held
        location, offset = self.append(held.tobytes())
        return ir.ExternalTensor(location, offset, held.nbytes, held.dtype, shape=held.shape, name="")

    def array(self, tensor: ir.TensorProtocol) -> Array:
        """Reads the whole tensor into memory."""
        if not isinstance(tensor, ir.ExternalTensor):
            return np.asarray(tensor.numpy())
        path = self.files[str(tensor.location)]
        content = np.fromfile(path, np.uint8, tensor.nbytes, offset=tensor.offset or 0)
        if len(content) != tensor.nbytes:
            raise OSError(0, "A file of the model became shorter while it was being read")
        if tensor.dtype.bitwidth >= 8:
            return content.view(tensor.dtype.numpy()).reshape(tensor.shape.numpy())
        packed = TensorProto(
            data_type=tensor.dtype.value, dims=tensor.shape.numpy(), raw_data=content.tobytes()
        )
        return ir.serde.TensorProtoTensor(packed).numpy()

    def chunks(self, location: str, offset: int, length: int) -> Iterator[bytes]:
        with self.files[location].open("rb") as file:
            yield from read_span(file, offset, offset + length)


# Sparse initializers, which onnx-ir cannot hold. A draft has them dense, and each that no step changed is put back.


_MOST_DENSE_ELEMENTS = 1 << 30  # In all. A tiny file can declare any size.


def make_dense(proto: ModelProto, weights: Weights, read_whole: Callable[[TensorProto], None]) -> None:
    room = _MOST_DENSE_ELEMENTS
    for graph in all_graphs(proto):
        for sparse in graph.sparse_initializer:
            room -= int(np.prod(sparse.dims, dtype=object))
            if room < 0:
                raise CannotFixError(Obstacle("The model's sparse tensors are too large to be edited."))
            read_whole(sparse.values)
            read_whole(sparse.indices)
            dense = _dense(sparse)
            if len(dense.raw_data) > LARGEST_HELD_BYTES:
                location, offset = weights.append(dense.raw_data)
                refer_to(dense, location=location, offset=offset, length=len(dense.raw_data))
                dense.ClearField("raw_data")
                weights.sparse_forms[location, str(offset)] = sparse.SerializeToString()
            graph.initializer.append(dense)
        del graph.sparse_initializer[:]


def make_sparse_again(proto: ModelProto, weights: Weights) -> None:
    for graph in all_graphs(proto):
        for index in reversed(range(len(graph.initializer))):
            tensor = graph.initializer[index]
            entries = external_entries(tensor)
            if form := weights.sparse_forms.get((entries.get("location", ""), entries.get("offset", ""))):
                graph.sparse_initializer.append(SparseTensorProto.FromString(form))
                graph.sparse_initializer[-1].values.name = tensor.name
                del graph.initializer[index]


def _dense(sparse: SparseTensorProto) -> TensorProto:
    values, indices = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
    array = np.full(tuple(sparse.dims), "" if values.dtype.hasobject else 0, values.dtype)
    if indices.ndim == 2:
        array[tuple(indices.T)] = values
    else:
        array.reshape(-1)[indices] = values
    return numpy_helper.from_array(array, sparse.values.name)


# Read a model so that each large tensor is a span of raw bytes in some file.


_TYPED_FIELDS = ("float_data", "double_data", "int32_data", "int64_data", "uint64_data")


def read_model(model: Model, weights: Weights) -> tuple[ModelProto, list[str]]:
    """Returns the model, and the names of the tensors that moved from a wasteful typed field to raw bytes."""
    skeleton = read_skeleton(model.path)
    proto = ModelProto.FromString(skeleton.encoded)
    _refuse_what_would_be_lost(proto)
    locator = Locator(model.path, skeleton, model.data)
    packed = []
    for tensor in all_tensors(proto):
        payload = locator.locate(tensor)
        if payload.missing or payload.dtype is None:
            raise CannotFixError(Obstacle(f'The data of the tensor "{tensor.name}" cannot be read.'))
        raw_bytes = payload.dtype.bytes_for(payload.elements)
        if payload.path and payload.encoding != "typed" and raw_bytes > LARGEST_HELD_BYTES:
            location = weights.location(payload.path)
            refer_to(tensor, location=location, offset=payload.pieces[0].start, length=raw_bytes)
            continue
        if tensor.data_location == TensorProto.EXTERNAL:
            _read_into_proto(payload, weights)
        # Small integers take less room in a typed field, and stay there.
        if payload.encoding == "typed" and 0 < raw_bytes <= payload.disk_bytes:
            _pack(tensor, weights)
            if raw_bytes < payload.disk_bytes:
                packed.append(tensor.name)

    def read_whole(tensor: TensorProto) -> None:
        if tensor.data_location == TensorProto.EXTERNAL:
            _read_into_proto(locator.locate(tensor), weights)

    make_dense(proto, weights, read_whole)
    return proto, packed


def _refuse_what_would_be_lost(proto: ModelProto) -> None:
    if proto.training_info:
        reason = "The model holds training information, which a fix would lose."
        raise CannotFixError(Obstacle(reason, "Export it for inference."))
    attributes = (attribute for node in all_nodes(proto) for attribute in node.attribute)
    if any(each.HasField("sparse_tensor") or each.sparse_tensors for each in attributes):
        reason = "A node of the model holds a sparse tensor, which a fix cannot keep."
        raise CannotFixError(Obstacle(reason, "Store it as a sparse initializer instead."))


def _read_into_proto(payload: Payload, weights: Weights) -> None:
    tensor = payload.proto
    del tensor.external_data[:]
    tensor.ClearField("data_location")
    assert payload.path is not None
    for piece in payload.pieces:
        content = b"".join(
            weights.chunks(weights.location(payload.path), piece.start, piece.end - piece.start)
        )
        tensor.MergeFromString(content if piece.framed else wire.delimited(piece.field, content))


def _pack(tensor: TensorProto, weights: Weights) -> None:
    content = numpy_helper.from_array(numpy_helper.to_array(tensor)).raw_data
    for name in _TYPED_FIELDS:
        tensor.ClearField(name)
    if len(content) <= LARGEST_HELD_BYTES:
        tensor.raw_data = content
    else:
        location, offset = weights.append(content)
        refer_to(tensor, location=location, offset=offset, length=len(content))


# Write a draft as files that stand alone, copying each weight through a small buffer.


_LARGEST_SINGLE_FILE = 2**31 - 2**20  # Protobuf reads no more than 2 GiB.
# A runtime maps a weight into memory, instead of copying it, only if it starts on a page.
_PAGE_BYTES, _LEAST_MAPPED_BYTES, _ALIGNMENT = 4096, 1 << 20, 16


def data_file_name(model_name: str) -> str:
    return f"{model_name}.data"


def write_files(proto: ModelProto, weights: Weights, path: Path, *, external: bool) -> dict[str, Path]:
    """Writes the model, and returns its data file by name if it has one. `proto` is used up.

    It has one if `external` asks for that, or if it is too large for a single file.
    """
    large = [tensor for tensor in all_tensors(proto) if tensor.data_location == TensorProto.EXTERNAL]
    if not large:
        path.write_bytes(proto.SerializeToString())
        return {}
    data = path.with_name(data_file_name(path.name))
    entries = list(map(external_entries, large))
    if external or proto.ByteSize() + sum(int(each["length"]) for each in entries) > _LARGEST_SINGLE_FILE:
        for tensor, piece in zip(large, _gather(large, weights, data), strict=True):
            refer_to(tensor, location=data.name, offset=piece.start, length=piece.end - piece.start)
        path.write_bytes(proto.SerializeToString())
        return {data.name: data}
    for index, tensor in enumerate(large):
        refer_to(tensor, **{PAYLOAD_KEY: index})
    spans = [
        (weights.files[each["location"]], int(each.get("offset", 0)), int(each["length"])) for each in entries
    ]
    sources = {Piece(RAW_DATA, start, start + length): source for source, start, length in spans}
    write_model(proto.SerializeToString(), [[piece] for piece in sources], sources, path)
    return {}


def _gather(tensors: list[TensorProto], weights: Weights, path: Path) -> list[Piece]:
    """Copies the tensors' bytes into one file, and returns where each lies."""
    pieces = []
    with path.open("wb") as file:
        for tensor in tensors:
            entries = external_entries(tensor)
            length = int(entries["length"])
            file.write(bytes(-file.tell() % (_PAGE_BYTES if length >= _LEAST_MAPPED_BYTES else _ALIGNMENT)))
            pieces.append(Piece(RAW_DATA, file.tell(), file.tell() + length))
            file.writelines(weights.chunks(entries["location"], int(entries.get("offset", 0)), length))
    return pieces


# Carry map types through onnx-ir, which has none. Each travels as an opaque type that spells it out.


_DOMAIN = "onnxray.map"


def from_proto(proto: ModelProto) -> ir.Model:
    """The message is changed, and belongs to the result from now on."""
    for declared in _innermost_types(proto):
        if declared.HasField("map_type"):
            spelling = declared.map_type.SerializeToString().hex()
            declared.opaque_type.CopyFrom(TypeProto.Opaque(domain=_DOMAIN, name=spelling))
    return ir.serde.deserialize_model(proto)


def to_proto(model: ir.Model) -> ModelProto:
    proto = ir.serde.serialize_model(model)
    for declared in _innermost_types(proto):
        if declared.opaque_type.domain == _DOMAIN:
            declared.map_type.CopyFrom(TypeProto.Map.FromString(bytes.fromhex(declared.opaque_type.name)))
    return proto


def _innermost_types(proto: ModelProto) -> Iterator[TypeProto]:
    """Returns the item type of each type that the model declares."""
    values = [
        value for graph in all_graphs(proto) for value in (*graph.input, *graph.output, *graph.value_info)
    ]
    values += [value for function in proto.functions for value in function.value_info]
    types = [value.type for value in values]
    types += [each.tp for node in all_nodes(proto) for each in node.attribute if each.HasField("tp")]
    return map(item_type, types)
