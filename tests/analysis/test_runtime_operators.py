"""ONNX Runtime's own operators: shapes against really running them, MACs against arithmetic."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from tests.support.builders import graph, model
from tests.support.runtime import compare_with_runtime, run_everything


def f(*shape):
    return np.ones(shape, np.float32)


def u(*shape):
    return np.ones(shape, np.uint8)


def i(values):
    return np.array(values, np.int32)


Q = [f(), u()]  # A scale and a zero point.
X = f(2, 5, 16)
WINDOW = {"kernel_shape": [2, 2], "strides": [2, 2]}
SCORES = 2 * 2 * 5 * 16  # Both products, for 2 x 5 queries of width 16 and one attended step.
LEAF = {
    **{f"nodes_{name}": [0] for name in ("treeids", "nodeids", "featureids", "truenodeids", "falsenodeids")},
    **{f"class_{name}": [0] for name in ("treeids", "nodeids", "ids")},
    "nodes_modes": ["LEAF"],
    "nodes_values": [0.0],
    "class_weights": [1.0],
    "classlabels_strings": [*"abc"],
}
KERNEL_MACHINE = {
    "classlabels_ints": [0, 1, 2, 3],
    "vectors_per_class": [1] * 4,
    "support_vectors": [1.0] * 8,
    "coefficients": [1.0] * 12,
    "rho": [0.0] * 6,
    "kernel_params": [1.0, 0.0, 1.0],
}

CALLS = [
    *((name, [X], 1, {}, 0) for name in ("Gelu", "FastGelu", "QuickGelu")),
    ("BiasGelu", [X, f(16)], 1, {}, 0),
    ("SkipLayerNormalization", [X, X, f(16), f(16)], "x  x", {}, 0),
    ("SkipSimplifiedLayerNormalization", [X, X, f(16)], "x  x", {}, 0),
    ("ai.onnx:SimplifiedLayerNormalization", [X, f(16)], 1, {}, 0),
    ("ai.onnx:LayerNormalization", [X, f(5, 16), f(5, 16)], 3, {"axis": 1}, 0),
    ("EmbedLayerNormalization", [i([[1] * 5] * 2), None, f(9, 16), f(7, 16), None, f(16), f(16)], 3, {}, 0),
    ("ai.onnx:LayerNormalization", [X, X, X], 3, {"axis": 0}, 0),
    ("RotaryEmbedding", [X, np.zeros(1, np.int64), f(9, 4), f(9, 4)], 1, {}, 0),
    ("Attention", [X, f(16, 48), f(48)], 1, {"num_heads": 2}, 10 * 16 * 48 + 5 * SCORES),
    (
        "Attention",
        [X, f(16, 48), f(48), None, f(2, 2, 2, 3, 8)],
        2,
        {"num_heads": 2},
        10 * 16 * 48 + 8 * SCORES,
    ),
    (
        "Attention",
        [X, f(16, 20), f(20)],
        1,
        {"num_heads": 2, "qkv_hidden_sizes": [8, 8, 4]},
        10 * (16 * 20 + 5 * 12),
    ),
    ("QAttention", [u(2, 5, 16), u(16, 48), f(48), f(), f()], 1, {"num_heads": 2}, 10 * 16 * 48 + 5 * SCORES),
    ("MultiHeadAttention", [X, f(2, 7, 16), f(2, 7, 4)], 1, {"num_heads": 2}, 10 * 7 * (16 + 4)),
    ("MultiHeadAttention", [X, f(2, 2, 7, 8), f(2, 2, 7, 8)], 1, {"num_heads": 2}, 7 * SCORES),
    (
        "MultiHeadAttention",
        [X, X, X, None, None, None, f(2, 2, 3, 8), f(2, 2, 3, 8)],
        3,
        {"num_heads": 2},
        8 * SCORES,
    ),
    (
        "GroupQueryAttention",
        [X, f(2, 5, 8), f(2, 5, 8), None, None, i([4, 4]), i(5)],
        3,
        {"num_heads": 2, "kv_num_heads": 1},
        5 * SCORES,
    ),
    (
        "GroupQueryAttention",
        [f(1, 1, 32), None, None, f(1, 1, 3, 8), f(1, 1, 3, 8), i([3]), i(4)],
        3,
        {"num_heads": 2, "kv_num_heads": 1},
        2 * 16 * 4,
    ),
    (
        "GroupQueryAttention",
        [f(1, 1, 32), None, None, f(1, 1, 9, 8), f(1, 1, 9, 8), i([3]), i(4)],
        3,
        {"num_heads": 2, "kv_num_heads": 1},
        2 * 16 * 4,
    ),
    ("MatMulNBits", [X, u(3, 1, 8), f(3)], 1, {"K": 16, "N": 3, "bits": 4, "block_size": 16}, 10 * 16 * 3),
    ("MatMulBnb4", [X, u(24), f(3)], 1, {"K": 16, "N": 3, "block_size": 16, "quant_type": 1}, 10 * 16 * 3),
    ("GatherBlockQuantized", [u(6, 16), i([[0, 1, 2]]), f(6, 2)], 1, {"block_size": 16, "bits": 4}, 0),
    ("FusedMatMul", [X, f(2, 3, 5)], 1, {"transA": 1, "transB": 1}, 2 * 16 * 5 * 3),
    ("FusedMatMul", [X, f(5, 16, 3)], 1, {"transBatchA": 1}, 5 * 2 * 16 * 3),
    ("FusedMatMul", [X, f(5, 2, 3)], 1, {"transBatchA": 1, "transA": 1}, 5 * 16 * 2 * 3),
    ("FusedGemm", [f(4, 2), f(4, 3), f(3)], 1, {"transA": 1, "activation": "Relu"}, 2 * 4 * 3),
    ("FusedConv", [f(1, 2, 6, 6), f(3, 2, 2, 2)], 1, {"activation": "Relu", **WINDOW}, 3 * 9 * 8),
    ("DynamicQuantizeMatMul", [X, u(16, 3), f()], 1, {}, 10 * 16 * 3),
    ("MatMulIntegerToFloat", [u(2, 16), u(16, 3), f(), f()], 1, {}, 2 * 16 * 3),
    ("QGemm", [u(2, 4), *Q, u(3, 4), *Q], 1, {"transB": 1}, 2 * 4 * 3),
    ("QGemm", [u(2, 4), *Q, u(4, 3), *Q, None, *Q], 1, {}, 2 * 4 * 3),
    (
        "DynamicQuantizeLSTM",
        [X, u(1, 16, 12), u(1, 3, 12), *[None] * 5, f(1), u(1), f(1), u(1)],
        3,
        {"hidden_size": 3},
        10 * 12 * 19,
    ),
    ("QLinearConv", [u(1, 6, 6, 2), *Q, u(3, 2, 2, 2), *Q, *Q], 1, {"channels_last": 1, **WINDOW}, 3 * 9 * 8),
    *((name, [u(2, 1), *Q, u(3), *Q, *Q], 1, {}, 0) for name in ("QLinearAdd", "QLinearMul")),
    *((name, [u(2, 3), *Q, *Q], 1, {}, 0) for name in ("QLinearSigmoid", "QLinearLeakyRelu")),
    ("QLinearSoftmax", [u(2, 3), *Q, *Q], 1, {"opset": 13}, 0),
    ("QLinearConcat", [*Q, u(2, 3), *Q, u(2, 4), *Q], 1, {"axis": 1}, 0),
    ("QLinearWhere", [np.ones((2, 1), bool), u(3), *Q, u(1), *Q, *Q], 1, {}, 0),
    ("QLinearAveragePool", [u(1, 6, 4, 3), *Q, *Q], 1, {"channels_last": 1, **WINDOW}, 0),
    ("QLinearGlobalAveragePool", [u(1, 3, 4, 4), *Q, *Q], 1, {}, 0),
    ("NhwcMaxPool", [u(1, 6, 4, 3)], 1, WINDOW, 0),
    ("QuantizeLinear", [X, *Q], 1, {}, 0),
    ("DequantizeLinear", [u(2, 3), *Q], 1, {}, 0),
    ("GridSample", [f(1, 2, 4, 4), f(1, 3, 5, 2)], 1, {}, 0),
    ("CDist", [f(2, 4), f(3, 4)], 1, {"metric": "euclidean"}, 0),
    ("MoE", [X, f(10, 4), f(4, 8, 16), None, f(4, 16, 8)], 1, {"k": 2}, 10 * 2 * 2 * 8 * 16),
    ("ai.onnx.ml:ArrayFeatureExtractor", [f(2, 5), np.zeros(3, np.int64)], 1, {}, 0),
    ("ai.onnx.ml:TreeEnsembleClassifier", [f(4, 2)], 2, LEAF, 0),
    ("ai.onnx.ml:SVMClassifier", [f(4, 2)], 2, KERNEL_MACHINE, 0),
    ("ai.onnx.ml:Scaler", [f(2, 3)], 1, {"scale": [1.0], "offset": [0.0]}, 0),
    ("ai.onnx.ml:LinearRegressor", [f(4, 2)], 1, {"coefficients": [1.0] * 6, "targets": 3}, 0),
]


@pytest.mark.parametrize(
    ("name", "inputs", "outputs", "attributes", "macs"), CALLS, ids=[call[0] for call in CALLS]
)
def test_shapes_and_macs(report_of, name, inputs, outputs, attributes, macs):
    domain, _, op_type = name.rpartition(":")
    pattern = "x" * outputs if isinstance(outputs, int) else outputs
    results = [f"y{index}" if mark == "x" else "" for index, mark in enumerate(pattern)]
    names = ["" if array is None else f"x{index}" for index, array in enumerate(inputs)]
    node = helper.make_node(
        op_type, names, results, domain={"": "com.microsoft", "ai.onnx": ""}.get(domain, domain), **attributes
    )
    stored = [numpy_helper.from_array(array, name) for name, array in zip(names, inputs, strict=True) if name]
    proto = model(
        graph([node], [], [onnx.ValueInfoProto(name="y0")], stored),
        {"": 14, "com.microsoft": 1, "ai.onnx.ml": 1},
    )
    report = report_of(proto)
    assert compare_with_runtime(report, run_everything(proto)) == ([], [])
    assert (report.summary.macs, report.summary.macs_complete) == (macs, True)
