"""Write a draft as files that stand alone, copying each weight through a small buffer."""

from pathlib import Path

from onnx import ModelProto, TensorProto

from onnxray.analysis.reading.payloads import RAW_DATA
from onnxray.fixing.editing.weights import Weights
from onnxray.modelfile.editing import all_tensors, refer_to
from onnxray.modelfile.skeleton import PAYLOAD_KEY, Piece
from onnxray.modelfile.writing import write_model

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
    pieces = _gather(large, weights, data)
    if external or proto.ByteSize() + pieces[-1].end > _LARGEST_SINGLE_FILE:
        for tensor, piece in zip(large, pieces, strict=True):
            refer_to(tensor, location=data.name, offset=piece.start, length=piece.end - piece.start)
        path.write_bytes(proto.SerializeToString())
        return {data.name: data}
    for index, tensor in enumerate(large):
        refer_to(tensor, **{PAYLOAD_KEY: index})
    write_model(proto.SerializeToString(), [[piece] for piece in pieces], data, path)
    data.unlink()
    return {}


def _gather(tensors: list[TensorProto], weights: Weights, path: Path) -> list[Piece]:
    """Copies the tensors' bytes into one file, and returns where each lies."""
    pieces = []
    with path.open("wb") as file:
        for tensor in tensors:
            entries = {entry.key: entry.value for entry in tensor.external_data}
            length = int(entries["length"])
            file.write(bytes(-file.tell() % (_PAGE_BYTES if length >= _LEAST_MAPPED_BYTES else _ALIGNMENT)))
            pieces.append(Piece(RAW_DATA, file.tell(), file.tell() + length))
            file.writelines(weights.chunks(entries["location"], int(entries.get("offset", 0)), length))
    return pieces
