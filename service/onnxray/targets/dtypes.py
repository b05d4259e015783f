"""Element types under the names that reports use, from any of their usual spellings."""

import re

DTYPES = (
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128", "bool", "string"),
    *(f"{sign}int{bits}" for bits in (2, 4, 8, 16, 32, 64) for sign in ("", "u")),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
    *("float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn"),
)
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


def canonical_type(text: str) -> str | None:
    """Reads `FP16`, `tensor(float)` and `seq(tensor(float8e5m2))` alike. None if it names no type."""
    text = _TENSOR.sub(r"\1", text.lower().replace(" ", ""))
    if not _TYPE.fullmatch(text) or text.count("(") != text.count(")"):
        return None
    try:
        return _WORD.sub(lambda word: _SPELLINGS[word[0].replace("_", "")], text)
    except KeyError:
        return None
