"""NNAPI's limits on MatMul, Gemm and Clip, as the provider's operator builders state them."""

import onnx
import onnxruntime
import pytest

from tests.targets.models import judge, write


def causes(path):
    return [issue.code for issue in judge(path, "ort-nnapi").issues]


@pytest.mark.parametrize(
    ("inputs", "call", "expected"),
    [
        ("float[3,4] x", "MatMul(x, w)", []),
        ("float[2,3,4] x", "MatMul(x, w)", ["broadcast"]),
        ("float[4] x", "MatMul(x, w)", ["broadcast"]),
        ("float[3,4] x, float[4,4] v", "MatMul(x, v)", ["constant_input"]),
        ("float[2,3,4] x, float[2,4,5] v", "MatMul(x, v)", []),
        ("float[2,3,4] x, float[1,4,5] v", "MatMul(x, v)", ["broadcast"]),
        ("float[3,4] x", "Gemm(x, w)", []),
        ("float[3,4] x", "Gemm<alpha = 2.0>(x, w)", ["attribute"]),
        ("float[3,4] x, float[4,4] v", "Gemm(x, v)", ["constant_input"]),
        ("float[3,4] x, float[4,4] v", "Gemm<transB = 1>(x, v)", []),
    ],
)
def test_the_shapes_of_a_product(tmp_path, inputs, call, expected):
    assert causes(write(tmp_path, f"({inputs}) => (y) {{ y = {call} }}", weights={"w": (4, 4)})) == expected


ATTENTION = (
    "n = LayerNormalization(x, b)  "
    + "".join(f"{name}0 = MatMul(n, w{name})  {name} = Add({name}0, b)  " for name in "qkv")
    + "g = Mul(q, k)  h = Mul(g, v)  o = MatMul(h, w)  p = Add(o, b)  y = Add(p, n)"
)


@pytest.mark.parametrize(
    "body",
    [
        "a = MatMul(x, w)  y = Add(a, b)",
        "a = MatMul(x, w)  y = Add(b, a)",
        "a = MatMul(x, w)  y = Add(a, x)",
        "a = MatMul(x, w)  c = Add(a, b)  y = Mul(a, c)",
        ATTENTION,
        ATTENTION.replace("Add(p, n)", "Add(p, x)"),
    ],
)
def test_only_a_matmul_that_onnx_runtime_keeps_is_refused_for_its_ranks(tmp_path, body):
    weights = dict.fromkeys(("w", "wq", "wk", "wv"), (4, 4)) | {"b": (4,)}
    path = write(tmp_path, f"(float[2,3,4] x) => (float[2,3,4] y) {{ {body} }}", weights=weights)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    onnxruntime.InferenceSession(path, options)
    kept = [
        node for node in onnx.load(options.optimized_model_filepath).graph.node if node.op_type == "MatMul"
    ]
    issues = judge(path, "ort-nnapi").issues
    assert sum(issue.node_count for issue in issues if issue.code == "broadcast") == len(kept)


@pytest.mark.parametrize(
    "body",
    [
        "y = QLinearMatMul(x, s, z, q, scales, zeros, s, z)",
        *(
            f"a = DequantizeLinear(x, s, z)  w = DequantizeLinear(q, scales, zeros)  p = {name}(a, w)"
            "  y = QuantizeLinear(p, s, z)"
            for name in ("MatMul", "Gemm")
        ),
    ],
)
@pytest.mark.parametrize("per_channel", [False, True])
def test_a_weight_must_have_one_scale(tmp_path, body, per_channel):
    parameters = "float scales = {0.5}, int8 zeros = {0}"
    if per_channel:
        parameters = "float[2] scales = {0.5, 0.25}, int8[2] zeros = {0, 0}"
    constants = f"<float s = {{0.5}}, uint8 z = {{0}}, int8[1,2] q = {{1, 2}}, {parameters}>"
    result = judge(write(tmp_path, f"(uint8[3,1] x) => (y) {constants} {{ {body} }}"), "ort-nnapi")
    assert ["quantized per channel" in issue.reason for issue in result.issues] == [True] * per_channel


def test_a_quantized_matmul_takes_no_batches(tmp_path):
    graph = """(uint8[2,3,3] x) => (y) <float s = {0.5}> {
        a = DequantizeLinear(x, s)  b = DequantizeLinear(x, s)  p = MatMul(a, b)  y = QuantizeLinear(p, s) }"""
    assert causes(write(tmp_path, graph)) == ["quantized"]


@pytest.mark.parametrize(
    ("low", "high", "is_taken"), [(0, 6, True), (-1, 1, True), (0, 1, False), (-1, 6, False)]
)
def test_the_bounds_of_a_clip(tmp_path, low, high, is_taken):
    forms = {
        10: f"{{ y = Clip<min = {low}.0, max = {high}.0>(x) }}",
        17: f"<float low = {{{low}}}, float high = {{{high}}}> {{ y = Clip(x, low, high) }}",
    }
    for opset, form in forms.items():
        result = judge(write(tmp_path, f"(float[2] x) => (float[2] y) {form}", opset=opset), "ort-nnapi")
        refusals = [(issue.reason, issue.fix) for issue in result.issues]
        reason = f"Clip is not supported with the bounds [{low}, {high}]."
        assert refusals == ([] if is_taken else [(reason, "rewrite")])
