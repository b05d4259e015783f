"""Node attributes and numbers as the plain data that a report may hold: finite floats and 64-bit integers.

`report.graph.Node` describes the forms that attributes take.
"""

import math
from collections.abc import Iterable

import numpy as np
import xxhash
from msgspec import Struct
from onnx import AttributeProto

from onnxray.analysis.reading.dtypes import Array, describe_type
from onnxray.report.base import Json
from onnxray.text.cleaning import clean_text

LARGEST_INTEGER = 2**63 - 1


def bounded(count: int) -> int:
    """Only a shape that no machine could hold reaches the bound."""
    return count if count < LARGEST_INTEGER else LARGEST_INTEGER


def element_count(shape: Iterable[int | str | None] | None) -> int | None:
    """None unless every size is known."""
    if shape is None:
        return None
    count = 1
    for size in shape:
        if type(size) is not int:
            return None
        count *= size
        if count > LARGEST_INTEGER:
            count = LARGEST_INTEGER
    return count


def finite(number: float) -> float | None:
    return number if math.isfinite(number) else None


def plain_float(number: float) -> float | str:
    if math.isfinite(number):
        return number
    return "NaN" if math.isnan(number) else "Infinity" if number > 0 else "-Infinity"


def plain_elements(array: Array) -> list[Json]:
    """The flattened elements. A float32 keeps its shortest spelling: 1e-05, not 9.99999974e-06."""
    flat = array.ravel()
    kind = flat.dtype.kind
    if kind in "ib":
        return flat.tolist()
    if kind == "u":
        return [number if number <= LARGEST_INTEGER else str(number) for number in flat.tolist()]
    if kind in "OUSc":
        return [clean_text(item if isinstance(item, bytes) else str(item)) for item in flat.tolist()]
    if flat.dtype.type is np.float32:
        numbers = list(map(float, map(str, flat)))
    elif "int" in flat.dtype.name:
        return [int(number) for number in flat]
    else:
        numbers = list(map(float, flat))
    return numbers if all(map(math.isfinite, numbers)) else [plain_float(number) for number in numbers]


_LONGEST_KEPT = 4096
_FIRST = 16
# Files of IR version 1 leave the type out.
_TYPE_OF_FIELD = {
    "f": AttributeProto.FLOAT,
    "i": AttributeProto.INT,
    "s": AttributeProto.STRING,
    "t": AttributeProto.TENSOR,
    "g": AttributeProto.GRAPH,
    "floats": AttributeProto.FLOATS,
    "ints": AttributeProto.INTS,
    "strings": AttributeProto.STRINGS,
}


def attribute_type(attribute: AttributeProto) -> int:
    if attribute.type:
        return attribute.type
    found = (_TYPE_OF_FIELD.get(field.name) for field, _ in attribute.ListFields())
    return next(filter(None, found), AttributeProto.UNDEFINED)


def plain_attribute(attribute: AttributeProto) -> Json:
    """Any attribute but a tensor or a graph, for which it gives None."""
    match attribute_type(attribute):
        case AttributeProto.INT:
            return attribute.i
        case AttributeProto.INTS:
            if len(attribute.ints) <= _LONGEST_KEPT:
                return list(attribute.ints)
            return _abridged(len(attribute.ints), np.array(attribute.ints).tobytes(), attribute.ints[:_FIRST])
        case AttributeProto.FLOAT:
            return plain_float(float(str(np.float32(attribute.f))))
        case AttributeProto.FLOATS:
            numbers = np.array(attribute.floats, np.float32)
            if len(numbers) <= _LONGEST_KEPT:
                return plain_elements(numbers)
            return _abridged(len(numbers), numbers.tobytes(), plain_elements(numbers[:_FIRST]))
        case AttributeProto.STRING:
            return _text(attribute.s)
        case AttributeProto.STRINGS:
            texts = attribute.strings
            if len(texts) <= _LONGEST_KEPT:
                return [_text(text) for text in texts]
            return _abridged(len(texts), b"\0".join(texts), [_text(text) for text in texts[:_FIRST]])
        case AttributeProto.TYPE_PROTO:
            return {"type": describe_type(attribute.tp)[0]}
        case AttributeProto.TYPE_PROTOS:
            return [{"type": describe_type(proto)[0]} for proto in attribute.type_protos]
    return None


def _text(encoded: bytes) -> Json:
    if len(encoded) <= _LONGEST_KEPT:
        return clean_text(encoded)
    return _abridged(len(encoded), encoded, clean_text(encoded[: _FIRST * 16]))


def _abridged(length: int, content: bytes, first: Json) -> Json:
    return {"length": length, "hash": xxhash.xxh3_128_hexdigest(content), "first": first}


class NonFinite(Struct, gc=False):
    """The NaN and infinity that a tensor or an attribute holds."""

    elements: int  # All of them, finite or not.
    has_nan: bool
    has_infinity: bool
    has_positive_infinity: bool
    rest_is_zero: bool  # No finite element is other than 0.
