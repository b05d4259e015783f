"""The values that a caller gives to small inputs, such as the flag of a merged decoder."""

import numpy as np

from onnxray.analysis.operators.known import CARRIED_ELEMENTS, Known
from onnxray.analysis.reading.dtypes import Array
from onnxray.analysis.reading.numbers import element_count
from onnxray.report.base import Json
from onnxray.report.dtypes import DTYPES
from onnxray.report.input_sizes import MOST_VALUE_ELEMENTS


def as_array(value: Json, dtype_name: str | None) -> Array | None:
    """Return a scalar or a short list as an array of the type, or None if the type cannot hold it."""
    elements = list(value) if isinstance(value, list | tuple) else [value]
    dtype = DTYPES.get(dtype_name or "")
    if dtype is None or len(elements) > MOST_VALUE_ELEMENTS:
        return None
    if dtype.name == "string":
        return np.array([str(each).encode(errors="replace") for each in elements], object)
    if not all(isinstance(each, bool | int | float) for each in elements):
        return None
    try:
        with np.errstate(all="ignore"):
            array = np.array(elements, dtype.numpy)
    except (OverflowError, ValueError, TypeError):
        return None
    fits = np.isfinite(array.astype(np.float64)).all() if dtype.is_float else array.tolist() == elements
    return array if fits else None


def with_value(known: Known, value: Json) -> Known:
    """Return an input with its elements. A scalar fills it; one too large to carry along stays as it is."""
    count, array = element_count(known.shape), as_array(value, known.dtype)
    if array is None or count is None or count > CARRIED_ELEMENTS or array.size not in (1, count):
        return known
    shape = [size or 0 for size in known.shape or ()]
    if not count or len(shape) > 32:
        return known
    return Known(known.dtype, known.shape, np.resize(array, shape), static=known.static)
