"""Look into what a model takes or gives: an array, or a sequence, map or optional of them."""

import numpy as np

from onnxray.running.runtimes.base import Array, Feed, Item


def is_float(array: Array) -> bool:
    return "float" in array.dtype.name or array.dtype.kind == "c"


def arrays_in(item: Item) -> list[Array]:
    """Returns an item's arrays. A sequence of maps, as ZipMap gives, is one array with a row for each."""
    if item is None:
        return []
    if isinstance(item, dict):
        return arrays_in([item])
    if not isinstance(item, list):
        return [np.asarray(item)]
    if item and isinstance(item[0], dict):
        rows = np.array([[row.get(key, np.nan) for key in sorted(item[0])] for row in item])
        return [rows.astype(object) if rows.dtype.kind == "U" else rows]
    return [array for each in item for array in arrays_in(each)]


def keys_in(item: Item) -> list[object]:
    """Returns the keys of a map, or of the first in a sequence of maps."""
    first = item[0] if isinstance(item, list) and item else item
    return sorted(first) if isinstance(first, dict) else []


def count_non_finite(item: Item) -> int:
    return sum(array.size - int(np.isfinite(array).sum()) for array in arrays_in(item) if is_float(array))


def has_nan(item: Item) -> bool:
    return any(np.isnan(array).any() for array in arrays_in(item) if is_float(array))


def is_finite(feed: Feed) -> bool:
    return not any(count_non_finite(item) for item in feed.values())


def type_name(array: Array) -> str:
    return "string" if array.dtype.hasobject else array.dtype.name
