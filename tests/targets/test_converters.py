"""The targets whose converters fold constants: ncnn and OpenCV 4."""

import numpy as np
import pytest

from onnxray.probing.runtime import RuntimeLoader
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


@pytest.mark.parametrize(
    ("graph", "verdict"),
    [
        ("(float[1,4] x) => (y) { same = Identity(x)  y = Relu(same) }", "runs"),
        # From opset 18 pnnx gets one axis wrong and several right, and a report does not count them.
        (MEAN.format([1, 5, 8], 1, "-1"), "blocked"),
        (MEAN.format([1, 8, 6, 6], 2, "2, 3"), "unknown"),
    ],
)
def test_ncnn_is_not_blocked_by_what_only_a_lone_probe_showed(tmp_path, graph, verdict):
    assert judge(write(tmp_path, graph, opset=18), "ncnn").verdict == verdict
