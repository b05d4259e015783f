"""Limits that users of TensorRT, OpenVINO and CoreML have met, each beside the forms that those still take."""

import msgspec
import pytest

from onnxray.analysis import analyze
from onnxray.targets import builtin_targets, check_targets
from tests.targets.models import judge, write


def quantized(scales):
    zeros = ", ".join("0" for _ in scales)
    size = len(scales)
    return f"""(float[1,{size}] x) => (float[1,{size}] y)
        <float[{size}] s = {{{", ".join(map(str, scales))}}}, int8[{size}] z = {{{zeros}}}> {{
        q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z) }}"""


def top(k):
    return f"(float[1,8400] x) => (best, at) <int64[1] k = {{{k}}}> {{ best, at = TopK(x, k) }}"


def squeezing(size, then="Squeeze(x, one)", declared="1,4"):
    return f"""(float[1,{size},4] x) => (float[1,K] y) <int64[1] one = {{1}}> {{
        size = Shape <start = 1, end = 2> (x)  single = Equal(size, one)
        h = If(single) <then_branch = t () => (float[{declared}] a) {{ a = {then} }},
                        else_branch = e () => (float[1,{size},4] b) {{ b = Identity(x) }}>
        y = Flatten(h) }}"""


def flagged(shape):
    return f"""(float[1,4] x, bool{shape} c) => (float[1,4] y) {{
        y = If(c) <then_branch = t () => (float[1,4] a) {{ a = Relu(x) }},
                   else_branch = e () => (float[1,4] b) {{ b = Tanh(x) }}> }}"""


def audio(batch, length):
    return f"(float[{batch},1,{length}] x) => (y) <float[1,1,3] w = {{1, 2, 3}}> {{ y = Conv(x, w) }}"


RELU = "(float[2] x) => (float[2] y) { y = Relu(x) }"
IMAGE = "(float[1,1,4,4] x) => (y) <float[4] s = {1, 1, 2, 2}> "
# The target, the graph, its opset, the verdict, and words from the first issue's reason or advice.
CASES = {
    "zero scale": ("tensorrt", quantized([0.0]), 17, "blocked", "Calibrate on data"),
    "negative scale": ("tensorrt", quantized([-0.5]), 17, "blocked", "to be positive"),
    "one zero among many scales": ("tensorrt", quantized([0.5] * 99 + [0.0]), 17, "blocked", "positive"),
    "tiny scale": ("tensorrt", quantized([1e-30]), 17, "runs", None),
    "many positive scales": ("tensorrt", quantized([0.5] * 100), 17, "runs", None),
    "top 5,000": ("tensorrt", top(5000), 17, "blocked", "at most 3,840, not 5,000"),
    "top 3,841": ("tensorrt", top(3841), 17, "blocked", "Lower input 1 to 3,840"),
    "top 3,840": ("tensorrt", top(3840), 17, "runs", None),
    "top 300": ("tensorrt", top(300), 17, "runs", None),
    "branches of two ranks": ("tensorrt", squeezing("C"), 17, "blocked", "the same rank"),
    "branches of two ranks, one taken": ("tensorrt", squeezing(1), 17, "runs", None),
    "branches of one rank": ("tensorrt", squeezing("C", "Relu(x)", "1,C,4"), 17, "runs", None),
    "squeeze of a free shape": (
        *("tensorrt", "(float[2,1,T] x) => (y) { y = Squeeze(x) }", 17, "blocked", "Name the axes"),
    ),
    "old squeeze of a free shape": (
        *("tensorrt", "(float[2,1,T] x) => (y) { y = Squeeze(x) }", 11, "blocked", "Name the axes"),
    ),
    "squeeze of a fixed shape": ("tensorrt", "(float[2,1,3] x) => (y) { y = Squeeze(x) }", 17, "runs", None),
    "squeeze of a given axis": (
        *("tensorrt", "(float[2,1,T] x) => (y) <int64[1] a = {1}> { y = Squeeze(x, a) }", 17, "runs", None),
    ),
    "old squeeze of a given axis": (
        *("tensorrt", "(float[2,1,T] x) => (y) { y = Squeeze <axes = [1]> (x) }", 11, "runs", None),
    ),
    "Swish": ("tensorrt", RELU.replace("Relu", "Swish"), 24, "runs", None),
    "DFT": ("tensorrt", "(float[1,8,1] x) => (y) { y = DFT(x) }", 17, "runs", None),
    "5-D GridSample": (
        *(
            "tensorrt",
            "(float[1,1,2,2,2] x, float[1,2,2,2,3] g) => (y) { y = GridSample(x, g) }",
            20,
            "runs",
            None,
        ),
    ),
    "cubic Resize": ("tensorrt", IMAGE + '{ y = Resize <mode = "cubic"> (x, "", s) }', 17, "runs", None),
    "antialiased Resize": (
        *("tensorrt", IMAGE + '{ y = Resize <antialias = 1> (x, "", s) }', 18, "blocked", "antialias"),
    ),
    **{
        f"1-D {name}": (
            "tensorrt",
            f"(float[1,1,8] x) => (y) {{ y = {name} <kernel_shape = [2]> (x) }}",
            17,
            "runs",
            None,
        )
        for name in ("MaxPool", "AveragePool")
    },
    "opset 8": ("tensorrt", RELU, 8, "runs", "opsets 9 to 25"),
    "opset 25": ("tensorrt", RELU, 25, "runs", None),
    "matrix as a condition": ("openvino", flagged("[1,1]"), 17, "blocked", "rank 0 or 1"),
    "cube as a condition": ("openvino", flagged("[1,1,1]"), 13, "blocked", "rank 0 or 1"),
    "vector as a condition": ("openvino", flagged("[1]"), 17, "runs", None),
    "scalar as a condition": ("openvino", flagged(""), 17, "runs", None),
    "long axis": ("ort-coreml", audio(1, 48000), 17, "partial", "longer than 16,384"),
    "long axis, older format": ("ort-coreml-nn", audio(1, 16385), 17, "partial", "pieces of at most 16,384"),
    "long axis behind a free batch": ("ort-coreml", audio("N", 48000), 17, "partial", "16,384"),
    "longest axis that is taken": ("ort-coreml", audio(1, 16384), 17, "runs", None),
    "long axis of a ConvTranspose": (
        *("ort-coreml", audio(1, 16385).replace("Conv", "ConvTranspose"), 17, "partial", "16,384"),
    ),
    "long axis outside a convolution": ("ort-coreml", RELU.replace("2", "48000"), 17, "runs", None),
    "free axis": ("ort-coreml", audio(1, "T"), 17, "runs", None),
}


@pytest.mark.parametrize("case", CASES)
def test_a_limit_and_its_near_misses(tmp_path, case):
    target, graph, opset, verdict, words = CASES[case]
    result = judge(write(tmp_path, graph, opset=opset), target)
    assert result.verdict == verdict, result.issues
    if words:
        assert words in f"{result.issues[0].reason} {result.issues[0].advice}"
    else:
        assert result.issues == []


def test_a_free_axis_that_is_given_a_large_size_is_not_held_against_coreml(tmp_path):
    report = analyze(write(tmp_path, audio(1, "T")), {"T": 48000})
    assert check_targets(report, [builtin_targets()["ort-coreml"]])[0].verdict == "runs"


@pytest.mark.parametrize("target", ["ort-coreml", "ort-coreml-nn"])
def test_coreml_limits_the_weights_of_a_convolution_only(tmp_path, target):
    vocabulary = "(float[1,2] x) => (y) { y = MatMul(x, w) }"
    assert judge(write(tmp_path, vocabulary, weights={"w": (2, 20000)}), target).verdict == "runs"
    filters = "(float[1,1,4] x) => (y) { y = Conv(x, w) }"
    (issue,) = judge(write(tmp_path, filters, weights={"w": (20000, 1, 1)}), target).issues
    assert (issue.code, issue.advice[:16]) == ("long_axis", "Split the weight")


def test_a_limit_on_every_axis_keeps_a_large_vocabulary_on_the_cpu(tmp_path):
    path = write(tmp_path, "(int64[4] i) => (y) { h = Gather(w, i)  y = Relu(h) }", weights={"w": (20000, 2)})
    assert judge(path, "ort-coreml").verdict == "runs"
    result = judge(path, "{extends: ort-coreml, max_axis: 16384}")
    assert (result.node_share, result.issues[0].code) == (0.5, "long_axis")


NEW_FACTS = {
    *("empty", "long_axis", "large_value", "not_positive", "free_axes"),
    *("uneven_branches", "untyped_body", "has_value_info", "scales", "quantized_as", "bounds", "product"),
}


def without_new_facts(stored):
    if isinstance(stored, dict):
        return {name: without_new_facts(item) for name, item in stored.items() if name not in NEW_FACTS}
    return [without_new_facts(item) for item in stored] if isinstance(stored, list) else stored


@pytest.mark.parametrize("case", [case for case in CASES if CASES[case][3] == "runs"])
def test_a_report_of_the_first_release_is_not_falsely_blocked(tmp_path, case):
    target, graph, opset, _, _ = CASES[case]
    report = analyze(write(tmp_path, graph, opset=opset))
    stored = without_new_facts(msgspec.to_builtins(report.operator_uses))
    report.operator_uses = msgspec.convert(stored, type(report.operator_uses))
    assert check_targets(report, [builtin_targets()[target]])[0].verdict == "runs"
