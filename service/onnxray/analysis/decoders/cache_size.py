"""How many bytes a KV cache grows by with each token."""

from collections.abc import Collection

from onnxray.analysis.decoders.ports import CachePort, Decoder
from onnxray.analysis.reading.numbers import bounded, element_count
from onnxray.report.dtypes import DTYPES
from onnxray.report.graph import Graph, Value


def bytes_per_token(decoder: Decoder | None, main: Graph, assumed: Collection[str]) -> int | None:
    """Return the bytes for one sequence, over all layers. The cache of an encoder's output does not grow."""
    if decoder is None:
        return None
    values = {value.name: value for value in (main.inputs if decoder.past else main.outputs)}
    sizes = [_of_port(port, values[port.name], assumed) for port in decoder.past or decoder.present]
    return None if None in sizes else bounded(sum(size or 0 for size in sizes))


def _of_port(port: CachePort, value: Value, assumed: Collection[str]) -> int | None:
    dtype = DTYPES.get(value.dtype or "")
    if dtype is None or value.shape is None or len(value.shape) != len(port.axes):
        return None
    if len(port.axes) == 3 and "head" in str(port.axes[port.batch_axis]):
        return None  # The heads are folded into the batch, and the file does not say how many there are.
    kept = [axis for axis in range(len(port.axes)) if axis not in (port.batch_axis, port.length_axis)]
    if any(port.axes[axis] in assumed for axis in kept):
        return None
    elements = element_count(value.shape[axis] for axis in kept)
    return None if elements is None else dtype.bytes_for(elements)
