"""The types that a refused one can be exchanged for, the least harmful first."""

ADVISED_CASTS = {
    "float64": ("float32",),
    "bfloat16": ("float32", "float16"),
    "float32": ("float16",),
    "float16": ("float32",),
    "int64": ("int32", "float32"),
    "int32": ("int64", "float32"),
    "int16": ("int32", "int64", "float32"),
    "int8": ("uint8", "int32", "float32"),
    "uint64": ("int64", "int32"),
    "uint32": ("int64", "int32"),
    "uint16": ("int32", "int64", "float32"),
    "uint8": ("int8", "int32", "float32"),
    "bool": ("int32", "uint8", "float32"),
}
# A fix turns no integer into a float, narrows no float32, and changes no sign that the values may need.
CASTS_OF_A_FIX = {
    "int64": ("int32",),
    "int32": ("int64",),
    "int16": ("int32", "int64"),
    "int8": ("int32", "int64"),
    "uint32": ("int64",),
    "uint16": ("int32", "int64"),
    "uint8": ("int32", "int64"),
    "bool": ("uint8", "int32", "float32"),
    "float16": ("float32",),
    "bfloat16": ("float32",),
    "float64": ("float32",),
}
