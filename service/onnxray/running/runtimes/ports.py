"""A model's inputs and outputs, for the runtimes that keep neither their order nor their types."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from onnx import ModelProto, ValueInfoProto

from onnxray.modelfile.skeleton import read_skeleton
from onnxray.report.dtypes import DTYPES_BY_CODE
from onnxray.running.runtimes.base import Array, RuntimeFailure


class Port(NamedTuple):
    name: str
    dtype: str | None
    shape: list[int | None] | None  # None for a dynamic dimension, or for an unknown rank.


class Ports(NamedTuple):
    inputs: list[Port]  # Without the weights.
    outputs: list[Port]
    unread: set[str]  # The inputs that no node of the main graph reads.
    has_external_data: bool

    def require_one_file(self, reader: str) -> None:
        """For a reader that would take other bytes for the weights, or fail at some node, without saying why."""
        if self.has_external_data:
            raise RuntimeFailure(
                f"{reader} does not read external data. Save the model as one file: onnx.save(onnx.load(OLD), NEW)."
            )


def read_ports(path: str) -> Ports:
    """It reads no large weight."""
    skeleton = read_skeleton(Path(path))
    graph = ModelProto.FromString(skeleton.encoded).graph
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [_port(value) for value in graph.input if value.name not in weights]
    unread = {port.name for port in inputs}.difference(*(node.input for node in graph.node))
    return Ports(inputs, [_port(value) for value in graph.output], unread, bool(skeleton.locations))


def _port(value: ValueInfoProto) -> Port:
    tensor = value.type.tensor_type
    dtype = DTYPES_BY_CODE.get(tensor.elem_type) if tensor.elem_type else None
    shape = [dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim]
    return Port(value.name, dtype.name if dtype else None, shape if tensor.HasField("shape") else None)


def with_unit_axes(array: Array, shape: Sequence[int | None] | None) -> Array:
    """Adds or drops axes of length 1 if that gives the shape. Any other difference is the runtime's to answer for."""
    if shape is None or array.ndim == len(shape):
        return array
    lengths = [length for length in array.shape if length != 1]
    spare = len(lengths) - sum(size not in (1, None) for size in shape)  # Left for the dynamic dimensions.
    fitted = []
    for size in reversed(shape):  # A leading dynamic dimension is the likeliest to be 1.
        takes_one = size not in (1, None) or (size is None and spare > 0)
        spare -= size is None
        fitted.append(lengths.pop() if takes_one and lengths else 1)
    fitted.reverse()
    fits = not lengths and all(size in (None, length) for size, length in zip(shape, fitted, strict=True))
    return array.reshape(fitted) if fits else array
