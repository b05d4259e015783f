"""ONNX's element types, under the names that reports use. Importing this loads neither onnx nor numpy."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np

# The floats that models compute in, and the largest finite value of each. The narrower ones only store weights.
LARGEST_FLOAT = {"float16": 65504.0, "bfloat16": 3.38e38, "float32": 3.4e38, "float64": 1.79e308}
FLOAT_TYPES = tuple(LARGEST_FLOAT)
# The real numbers and booleans that numpy has without ml_dtypes.
NUMPY_TYPES = frozenset(
    "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64".split()
)

# The width in bits of each type, in the order of ONNX's type codes, from 1.
_BITS = {"float32": 32, "uint8": 8, "int8": 8, "uint16": 16, "int16": 16, "int32": 32, "int64": 64}
_BITS |= {"string": 0, "bool": 8, "float16": 16, "float64": 64, "uint32": 32, "uint64": 64}
_BITS |= {"complex64": 64, "complex128": 128, "bfloat16": 16}
_BITS |= {"float8_e4m3fn": 8, "float8_e4m3fnuz": 8, "float8_e5m2": 8, "float8_e5m2fnuz": 8}
_BITS |= {"uint4": 4, "int4": 4, "float4_e2m1fn": 4, "float8_e8m0fnu": 8, "uint2": 2, "int2": 2}
_BITS |= {"float6_e2m3fn": 6, "float6_e3m2fn": 6}


@dataclass(frozen=True)
class Dtype:
    code: int
    name: str
    bits: int  # 0 for strings.

    @property
    def is_float(self) -> bool:
        return "float" in self.name

    @property
    def is_packed(self) -> bool:
        """Whether several elements share a byte in a file. In an array each has a byte of its own."""
        return 0 < self.bits < 8

    @cached_property
    def numpy(self) -> "np.dtype[Any]":
        import numpy as np

        if self.name == "string":
            return np.dtype(object)
        if not hasattr(np, self.name):
            import ml_dtypes  # noqa: F401 - it teaches numpy the names of bfloat16 and the narrower types.
        return np.dtype(self.name)

    def bytes_for(self, elements: int) -> int:
        return (elements * self.bits + 7) // 8


DTYPES = {name: Dtype(code, name, bits) for code, (name, bits) in enumerate(_BITS.items(), 1)}
DTYPES_BY_CODE = {dtype.code: dtype for dtype in DTYPES.values()}

_SPELLINGS = {name.replace("_", ""): name for name in DTYPES} | {
    "float": "float32",
    "fp32": "float32",
    "double": "float64",
    "fp64": "float64",
    "half": "float16",
    "fp16": "float16",
    "bf16": "bfloat16",
    "float8e8m0": "float8_e8m0fnu",
    "float4e2m1": "float4_e2m1fn",
    "float6e2m3": "float6_e2m3fn",
    "float6e3m2": "float6_e3m2fn",
}
_TENSOR = re.compile(r"\b(?:sparse_)?tensor\((\w+)\)")
_WORD = re.compile(r"\w+\b(?!\()")
_TYPE = re.compile(r"(?:(?:seq|optional)\(|map\(\w+,)*\w+\)*")


def dtype_name(code: int) -> str | None:
    """Returns None for an undefined type, or for one that is newer than this table."""
    return DTYPES_BY_CODE[code].name if code in DTYPES_BY_CODE else None


def canonical_type(text: str) -> str | None:
    """Reads `FP16`, `tensor(float)` and `seq(tensor(float8e5m2))` alike. None if it names no type."""
    text = _TENSOR.sub(r"\1", text.lower().replace(" ", ""))
    if not _TYPE.fullmatch(text) or text.count("(") != text.count(")"):
        return None
    try:
        return _WORD.sub(lambda word: _SPELLINGS[word[0].replace("_", "")], text)
    except KeyError:
        return None
