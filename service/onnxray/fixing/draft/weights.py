"""A draft's tensors. A large one is only a span of a file: of the original, or of a scratch file of new weights."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx import TensorProto

from onnxray.analysis.reading.dtypes import Array
from onnxray.modelfile.writing import read_span

LARGEST_HELD_BYTES = 1024


class Weights:
    def __init__(self, folder: Path) -> None:
        self._new = folder / "new-weights"
        self._new.touch()
        self.files: dict[str, Path] = {}  # By the location that tensors name.
        self.sparse_forms: dict[tuple[str, str], bytes] = {}  # By the location and offset of the dense form.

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
        content = b"".join(self.chunks(str(tensor.location), tensor.offset or 0, tensor.nbytes))
        if tensor.dtype.bitwidth >= 8:
            return np.frombuffer(content, tensor.dtype.numpy()).reshape(tensor.shape.numpy())
        packed = TensorProto(data_type=tensor.dtype.value, dims=tensor.shape.numpy(), raw_data=content)
        return ir.serde.TensorProtoTensor(packed).numpy()

    def chunks(self, location: str, offset: int, length: int) -> Iterator[bytes]:
        with self.files[location].open("rb") as file:
            yield from read_span(file, offset, offset + length)
