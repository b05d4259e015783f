"""What a user gives: sizes, and the values of small inputs such as flags and rates."""

from collections.abc import Mapping

import ml_dtypes
import numpy as np

from onnxray.report.base import Json
from onnxray.report.graph import Port
from onnxray.running.runtimes.base import Array
from onnxray.text.suggestions import suggestion
from onnxray.text.units import format_shape


class UnfitInputError(ValueError):
    """No value can be made for an input, or the given one does not fit it."""


def check_values(inputs: list[Port], values: Mapping[str, Json]) -> None:
    """Raises UnfitInputError, a ValueError, unless each value names an input and fits it."""
    ports = {port.name: port for port in inputs}
    for name, value in values.items():
        if name not in ports:
            raise UnfitInputError(f'The model has no input "{name}".{suggestion(name, ports)}')
        _as_array(ports[name], value)


def given_value(port: Port, value: Json, shape: tuple[int, ...]) -> Array:
    """Returns the value as the input's array. One number fills the whole of `shape`."""
    array = _as_array(port, value)
    return np.full(shape, array, array.dtype) if array.ndim == 0 and port.shape else array


def numpy_dtype(name: str, dtype: str | None) -> np.dtype[np.generic]:
    try:
        return np.dtype(object if dtype == "string" else getattr(ml_dtypes, dtype or "", dtype or "unknown"))
    except (TypeError, ValueError):
        raise UnfitInputError(f'No value can be made for the input "{name}" of type {dtype}.') from None


def _as_array(port: Port, value: Json) -> Array:
    dtype = numpy_dtype(port.name, port.dtype)
    try:
        array = _converted(value, dtype)
        if array.ndim == 0 or port.shape is None:
            return array
        if array.ndim != len(port.shape):
            # A flat list fills the one free axis, or the fixed shape.
            free = [axis for axis, size in enumerate(port.shape) if not isinstance(size, int)]
            sizes = [size if isinstance(size, int) else 1 for size in port.shape]
            if free:
                sizes[free[-1]] = -1
            array = array.reshape(sizes)
        if all(
            size == own for size, own in zip(port.shape, array.shape, strict=True) if isinstance(size, int)
        ):
            return array
    except (ValueError, TypeError, OverflowError):
        pass
    takes = f"{port.dtype} {format_shape(port.shape)}"
    raise UnfitInputError(
        f'The value {str(value)[:100]} does not fit the input "{port.name}", which takes {takes}.'
    )


def _converted(value: Json, dtype: np.dtype[np.generic]) -> Array:
    if dtype.hasobject:
        return np.array(value, str).astype(object)
    given = np.array(value)
    if given.dtype.kind not in "biuf":
        raise ValueError
    with np.errstate(all="ignore"):
        array = given.astype(dtype)
    if not (np.isfinite(array).all() if "float" in dtype.name else np.array_equal(array, given)):
        raise ValueError
    return array
