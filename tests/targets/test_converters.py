"""The targets whose converters fold constants: ncnn and OpenCV 4."""

import numpy as np
import onnx
import pytest

from benchmarks.target_agreement_unseen import plain_inputs
from onnxray.probing.runtime import RuntimeLoader
from onnxray.targets.runtimes import runtime_of, target_of
from tests.support.runtimes import engine_process
from tests.targets.models import blamed, judge, write

IMAGE = "(float[1,6,5,5] x) => (float[1,4,5,5] y)"
CHANNELS = f"{IMAGE} <int64[4] i = {{5, 0, 1, 2}}> {{ y = Gather <axis = 1> (x, i) }}"
SLICES = f"""{IMAGE} <int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] three = {{3}}, int64[1] five = {{5}},
int64[1] six = {{6}}> {{ a = Slice(x, five, six, one)  b = Slice(x, zero, three, one)
y = Concat <axis = 1> (a, b) }}"""
FLATTENED = """(float[n,4,2] x) => (y) <int64[1] zero = {0}, int64[1] rest = {-1}> {
s = Shape(x)  n = Gather(s, zero)  sizes = Concat <axis = 0> (n, rest)  y = Reshape(x, sizes) }"""
COUNTED = "(float[4] x) => (y) { n = Size(x)  f = Cast <to = 1> (n)  y = Mul(x, f) }"


def test_ncnn_gathers_several_channels_wrongly_and_slices_are_advised(tmp_path):
    result = judge(write(tmp_path, CHANNELS), "ncnn")
    (issue,) = result.issues
    assert (result.verdict, issue.code, issue.fix) == ("blocked", "wrong_answer", "rewrite")
    assert "write it as slice, with concat" in issue.advice.lower()
    assert judge(write(tmp_path, SLICES), "ncnn").verdict == "runs"


def test_the_real_ncnn_agrees(tmp_path):
    inputs = {"x": np.random.default_rng(0).normal(size=(1, 6, 5, 5)).astype(np.float32)}
    with engine_process("ncnn") as process:
        loader = RuntimeLoader(process)
        answers = [loader.outcome(write(tmp_path, graph), inputs).answer for graph in (CHANNELS, SLICES)]
    assert answers == ["wrong", "right"]


@pytest.mark.parametrize("target", ["ncnn", "opencv-4"])
def test_arithmetic_on_shapes_is_folded_and_not_blamed(tmp_path, target):
    assert judge(write(tmp_path, FLATTENED), target).verdict == "runs"


def test_a_converter_may_fold_only_some_operators(tmp_path):
    path, folding = write(tmp_path, COUNTED), "probes: 9\nfolds_constants: true\nops: [Mul, Cast]\n"
    assert judge(path, folding).verdict == "runs"
    assert blamed(judge(path, f"{folding}folds_only: [Shape]")) == ["Size"]


def test_a_type_may_be_refused_only_where_it_is_stored(tmp_path):
    target = "ops: [Where]\nrefused_constant_types: [bool]"
    given = "(float[2] x, bool[2] mask) => (y) { y = Where(mask, x, x) }"
    stored = "(float[2] x) => (y) <bool[2] mask = {1, 0}> { y = Where(mask, x, x) }"
    assert judge(write(tmp_path, given), target).verdict == "runs"
    result = judge(write(tmp_path, stored), target)
    assert result.verdict == "blocked" and '"mask"' in result.issues[0].reason


MEAN = "(float{} x) => (y) <int64[{}] axes = {{{}}}> {{ y = ReduceMean(x, axes) }}"
UNSQUEEZED = "(float[1,4] x) => (y) <int64[{}] axes = {{{}}}> {{ y = Unsqueeze(x, axes) }}"
SOFTMAX = "(float[1,4,3,3] x) => (y) {{ y = Softmax <axis = {}> (x) }}"
RESHAPED = "(float[1,4,2] x) => (y) {{ s = Constant <{}> ()  y = Reshape(x, s) }}"
SHUFFLED = """(float[1,6,2,2] x) => (y) <int64[5] a = {{1, 2, 3, 2, 2}}, int64[4] b = {{1, 6, 2, 2}}> {{
h = Reshape(x, a)  t = Transpose <perm = {}> (h)  y = Reshape(t, b) }}"""
RECURRENT = """(float[3,1,1] x) => (y) <float[1,3,1] w = {{0.1, 0.2, 0.3}}, int64[1] axis = {{1}},
float[1,6] b = {{0.3, 0.1, 0.4, 0.1, 0.5, 0.9}}, float[1,1,1] state = {{0}}> {{
h = GRU <hidden_size = 1, linear_before_reset = {}> (x, w, w, b, "", state)  y = Squeeze(h, axis) }}"""
RESIZED = """(float[1,2,5,5] x) => (y) <int64[4] sizes = {{1, 2, 17, 17}}> {{
y = Resize <mode = "{}", coordinate_transformation_mode = "align_corners"> (x, "", "", sizes) }}"""
SLICED_SHAPE = """(float[1,4,2] x) => (y) <int64[1] rest = {{-1}}> {{
s = Shape <end = {}> (x)  sizes = Concat <axis = 0> (s, rest)  y = Reshape(x, sizes) }}"""
ROW = "(float[3,4,5] x) => (y) <int64 i = {{1}}> {{ y = Gather {} (x, i) }}"
SWAPPED = "(float[2,3,4,5] x) => (y) {{ y = Transpose {} (x) }}"
WITH_LAST_STATE = """(float[3,1,1] x) => (y, last) <float[1,3,1] w = {{0.1, 0.2, 0.3}}, int64[1] axis = {{1}},
float[1,6] b = {{0.3, 0.1, 0.4, 0.1, 0.5, 0.9}}, float[1,1,1] state = {{0.5}}> {{
h, last = GRU <hidden_size = 1, linear_before_reset = 1> (x, w, w, b{})  y = Squeeze(h, axis) }}"""
LSTM_STATES = """(float[3,1,1] x) => ({}) <float[1,4,1] w = {{0.1, 0.2, 0.3, 0.4}}, int64[1] axis = {{1}},
float[1,8] b = {{0.3, 0.1, 0.4, 0.1, 0.5, 0.9, 0.2, 0.6}}, float[1,1,1] state = {{0.5}}> {{
h, last, cell = LSTM <hidden_size = 1> (x, w, w, b, "", state, state)  y = Squeeze(h, axis) }}"""
IN_A_BATCH = """(float[3,2,1] x) => (y) <float[1,3,1] w = {{0.1, 0.2, 0.3}}, int64[1] axis = {{1}},
float[1,6] b = {{0.3, 0.1, 0.4, 0.1, 0.5, 0.9}}, float[1,2,1] state = {{{}}}> {{
h = GRU <hidden_size = 1, linear_before_reset = 1> (x, w, w, b, "", state)  y = Squeeze(h, axis) }}"""
STATE_PASSED_IN = RECURRENT.replace(", float[1,1,1] state = {{0}}", "").replace(
    " x)", " x, float[1,1,1] state)"
)
# As Swin computes the positions of its windows.
OUTER_SUM = """(float[3,3] x) => (y) <float[3,1] a = {{1, 2, 3}}, float[{}] b = {{10, 20, 30}}> {{
s = Add(a, b)  y = Add(x, s) }}"""
STORED_LAYER = """(float[2,2] x) => (y) <float[2,2] a = {1, 2, 3, 4}, float[2] b = {10, 20}> {
s = Gemm(a, a, b)  y = Add(x, s) }"""
PAIRS = [
    ("opencv-4", 17, STORED_LAYER, OUTER_SUM.format("3")),
    ("ncnn", 17, LSTM_STATES.format("y, last, cell"), LSTM_STATES.format("y, last")),
    ("ncnn", 17, IN_A_BATCH.format("0, 0"), IN_A_BATCH.format("0.9, -0.9")),
    ("opencv-4", 17, RECURRENT.format(1), WITH_LAST_STATE.format(', "", state')),
    ("opencv-4", 17, RECURRENT.format(1), STATE_PASSED_IN.format(1)),
    ("opencv-4", 17, OUTER_SUM.format("1,3"), OUTER_SUM.format("3")),
    ("ncnn", 17, WITH_LAST_STATE.format(', "", state'), WITH_LAST_STATE.format("")),
    ("ncnn", 17, ROW.format("<axis = 0>"), ROW.format("")),
    ("ncnn", 17, SWAPPED.format("<perm = [2, 1, 0, 3]>"), SWAPPED.format("")),
    ("ncnn", 17, SHUFFLED.format([0, 2, 1, 3, 4]), SHUFFLED.format([0, 1, 3, 2, 4])),
    ("ncnn", 17, RECURRENT.format(1), RECURRENT.format(0)),
    ("opencv-4", 17, RECURRENT.format(1), RECURRENT.format(0)),
    ("opencv-4", 17, RESIZED.format("linear"), RESIZED.format("cubic")),
    ("opencv-4", 17, SLICED_SHAPE.format(3), SLICED_SHAPE.format(1)),
    ("ncnn", 18, MEAN.format([1, 8, 6, 6], 2, "2, 3"), MEAN.format([1, 8, 6, 6], 1, "1")),
    (
        "ncnn",
        18,
        "(float[1,4] x) => (y) { same = Identity(x)  y = Atan(same) }",
        "(double[1,4] x) => (y) { y = Atan(x) }",
    ),
    ("opencv-4", 17, UNSQUEEZED.format(1, "2"), UNSQUEEZED.format(2, "2, 3")),
    ("opencv-4", 11, SOFTMAX.format(3), SOFTMAX.format(1)),
    ("opencv-4", 17, RESHAPED.format("value = int64[2] {1, 8}"), RESHAPED.format("value_ints = [1, 8]")),
]


@pytest.mark.parametrize(("target", "opset", "sound", "failing"), PAIRS)
def test_two_nodes_that_differ_in_one_thing_get_the_real_engines_verdicts(
    tmp_path, target, opset, sound, failing
):
    with engine_process(runtime_of(target)) as process:
        loader = RuntimeLoader(process)
        if target_of(loader.runtime) != target:
            pytest.skip(f"{loader.identity} is another release.")
        for graph, verdict in ((sound, "runs"), (failing, "blocked")):
            path = write(tmp_path, graph, opset=opset)
            onnx.shape_inference.infer_shapes_path(path)  # OpenCV needs a type for each output.
            assert judge(path, target).verdict == verdict
            outcome = loader.outcome(path, plain_inputs(path))
            assert outcome.answer == "right" if verdict == "runs" else outcome.is_failure, outcome


def test_a_refusal_by_the_converters_own_runtime_is_named_as_such(tmp_path):
    path = write(tmp_path, "(double[4] x) => (y) { y = Atan(x) }", opset=18)
    assert judge(path, "ops: [Atan]").verdict == "runs"
    (issue,) = judge(path, "ops: [Atan]\nconverter_runtime: ort-cpu-1.30").issues
    assert (
        issue.reason
        == "Its converter loads the model in ONNX Runtime 1.30. There: Atan is not supported for float64."
    )


def test_the_converters_runtime_may_refuse_an_operator_that_only_a_function_body_has(tmp_path):
    path = write(tmp_path, "(bfloat16[4] x) => (y) { y = LeakyRelu(x) }", opset=18)
    (issue,) = judge(path, "ncnn").issues
    assert issue.effect == "blocks" and "float32" in issue.advice


def test_a_converter_may_refuse_a_type_in_a_function_whose_operators_ncnn_lacks(tmp_path):
    result = judge(write(tmp_path, "(bfloat16[2] x) => (bfloat16[2] y) { y = LeakyRelu(x) }"), "ncnn")
    assert result.verdict == "blocked"
    assert [issue.code for issue in result.issues if issue.op_type == "LeakyRelu"] == ["dtype"]


@pytest.mark.parametrize("target", ["ncnn", "opencv-4"])
def test_a_split_into_equal_parts_is_not_blocked(tmp_path, target):
    halves = "(float[1,8,4,4] x) => (a, b) { a, b = Split <axis = 1, num_outputs = 2> (x) }"
    assert judge(write(tmp_path, halves, opset=18), target).verdict != "blocked"


def test_ncnn_says_which_recurrent_layers_it_converts(tmp_path):
    (issue,) = judge(write(tmp_path, LSTM_STATES.format("y, last")), "ncnn").issues
    assert "last states can be used only all together" in issue.reason and "hidden_size" not in issue.reason
