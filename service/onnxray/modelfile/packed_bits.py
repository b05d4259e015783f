"""Elements narrower than a byte. ONNX packs them from the lowest bit up, and numpy gives each a byte."""

from typing import Any

import numpy as np

from onnxray.report.dtypes import Dtype

_Array = np.ndarray[Any, Any]


def unpack_bits(packed: _Array, dtype: Dtype) -> _Array:
    """Returns every element that the bytes have room for, so the last few may be padding."""
    bits = dtype.bits
    if bits == 6:
        stream = np.unpackbits(packed, bitorder="little")
        rows = stream[: len(stream) // 6 * 6].reshape(-1, 6)
        return np.packbits(rows, axis=1, bitorder="little").ravel().view(dtype.numpy)
    per_byte = 8 // bits
    elements = np.empty(len(packed) * per_byte, np.uint8)
    for index in range(per_byte):
        elements[index::per_byte] = (packed >> (index * bits)) & ((1 << bits) - 1)
    return elements.view(dtype.numpy)


def pack_bits(array: _Array, dtype: Dtype) -> _Array:
    elements = array.ravel().view(np.uint8)
    element_bits = np.unpackbits(elements[:, None], axis=1, count=dtype.bits, bitorder="little")
    return np.packbits(element_bits, bitorder="little")
