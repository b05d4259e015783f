"""Reads the types that a model declares, and makes arrays for its elements."""

from typing import Any

import numpy as np
from onnx import TensorShapeProto, TypeProto, helper

from onnxray.report.base import Shape
from onnxray.report.dtypes import Dtype, dtype_name
from onnxray.text.cleaning import clean_text

Array = np.ndarray[Any, Any]

# Some exporters write these for every free dimension, equal or not.
NO_DIM_NAMES = ("?", "-1", "None")


def typed_field(dtype: Dtype) -> str:
    """Returns the field in which a tensor keeps its elements when it has no raw_data."""
    return helper.tensor_dtype_to_field(dtype.code)


def aligned_empty(count: int) -> Array:
    """That many bytes from the start of a cache line, where vector instructions read fastest."""
    room = np.empty(count + 64, np.uint8)
    return room[-room.ctypes.data % 64 :][:count]


def _odd_size(dim: TensorShapeProto.Dimension) -> int | str | None:
    return 0 if dim.HasField("dim_value") and dim.dim_value == 0 else clean_text(dim.dim_param) or None


def describe_type(proto: TypeProto) -> tuple[str | None, Shape]:
    """The dtype and shape that a type declares. Sequences and maps have no shape."""
    kind = proto.WhichOneof("value")
    if kind in ("tensor_type", "sparse_tensor_type"):
        tensor = getattr(proto, kind)
        if not tensor.HasField("shape"):
            return dtype_name(tensor.elem_type), None
        shape: list[int | str | None] = [
            size if (size := dim.dim_value) > 0 else _odd_size(dim) for dim in tensor.shape.dim
        ]
        return dtype_name(tensor.elem_type), shape
    if kind == "sequence_type":
        return f"seq({describe_type(proto.sequence_type.elem_type)[0] or '?'})", None
    if kind == "map_type":
        key, item = dtype_name(proto.map_type.key_type), describe_type(proto.map_type.value_type)[0]
        return f"map({key or '?'},{item or '?'})", None
    if kind == "optional_type":
        item, item_shape = describe_type(proto.optional_type.elem_type)
        return f"optional({item or '?'})", item_shape
    return ("opaque" if kind else None), None


def item_dims(proto: TypeProto) -> list[str]:
    """Return the names of the dimensions of the tensors in a sequence. Any other type has none."""
    is_sequence = False
    while (kind := proto.WhichOneof("value")) in ("sequence_type", "optional_type"):
        is_sequence |= kind == "sequence_type"
        proto = getattr(proto, kind).elem_type
    shape = describe_type(proto)[1] if is_sequence else None
    return [size for size in shape or () if isinstance(size, str) and size not in NO_DIM_NAMES]
