"""Nodes that ONNX Runtime refuses although it has a kernel or a function body for them.

The registry does not show these. Each is written into a target only if that wheel refuses the example.
"""

from typing import Any, NamedTuple


class Failure(NamedTuple):
    op_type: str
    opset: int
    example: str  # A graph in onnx.parser syntax.
    entry: dict[str, Any]  # The nodes that fail alike; its caveat says why.


def _is(attribute: str, *values: object) -> dict[str, Any]:
    return {"attribute": attribute, "one_of": list(values)}


def _has(attribute: str) -> dict[str, Any]:
    return {"attribute": attribute, "must_be": "present"}


def _batch_first(op_type: str, gates: int) -> Failure:
    return Failure(
        op_type,
        14,
        f"(float[1,1,1] x, float[1,{gates},1] w) => (y) {{ y = {op_type} <hidden_size=1, layout=1> (x, w, w) }}",
        {
            "rules": [_has("layout"), _is("layout", 1)],
            "caveat": "it needs layout=0, with the sequence axis first",
        },
    )


def _attention(opset: int, dtype: str, call: str, entry: dict[str, Any]) -> Failure:
    ports = f"({dtype}[1,1,2,2] x, {dtype}[2,2] mask, int64[1] lengths) => (y)"
    return Failure("Attention", opset, f"{ports} {{ y = Attention {call} }}", entry)


def _masked_float64(opset: int, call: str, rule: dict[str, Any]) -> Failure:
    entry = {
        "types": {"T1": ["float64"], "U": ["float64"]},
        "rules": [{"input": 3, "must_be": "present"}, rule],
        "caveat": "its function body mixes types when the mask is float64",
    }
    return _attention(opset, "double", call, entry)


def _grid_sample(opset: int, opsets: list[int | None], modes: list[str]) -> Failure:
    return Failure(
        "GridSample",
        opset,
        f'(float[1,1,2,2] x) => (y) {{ y = GridSample <mode="{modes[0]}"> (x, x) }}',
        {
            "opsets": opsets,
            "rules": [_is("mode", *modes)],
            "caveat": "the names of its modes changed at opset 20",
        },
    )


def _float16_body(op_type: str) -> Failure:
    return Failure(
        op_type,
        18,
        f"(float16[2] x) => (y) {{ y = {op_type}(x) }}",
        {"opsets": [18, None], "types": ["float16"], "caveat": "in float16 it loads only up to opset 17"},
    )


FAILURES = [
    _batch_first("RNN", 1),
    _batch_first("GRU", 3),
    _batch_first("LSTM", 4),
    *(
        _attention(
            25, "float", f"<{name}=1> (x, x, x)", {"rules": [_has(name)], "caveat": f"it has no {name}"}
        )
        for name in ("left_window_size", "right_window_size")
    ),
    _masked_float64(23, "(x, x, x, mask)", _is("is_causal", 0)),
    _masked_float64(23, "<is_causal=1> (x, x, x, mask)", _is("is_causal", 1)),
    _masked_float64(24, '(x, x, x, mask, "", "", lengths)', {"input": 6, "must_be": "present"}),
    _grid_sample(16, [16, 19], ["linear", "cubic"]),
    _grid_sample(20, [20, None], ["bilinear", "bicubic"]),
    _float16_body("Softmax"),
    _float16_body("LogSoftmax"),
    Failure(
        "DFT",
        17,
        "(float[1,3,2] x) => (y) { y = DFT <inverse=1, onesided=1> (x) }",
        {
            "rules": [_is("inverse", 1), _is("onesided", 1)],
            "caveat": "it cannot be both inverse and onesided",
        },
    ),
]
