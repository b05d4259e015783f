"""A fault of the engine that the usual inputs do not show is found on other values, and rounding is no alarm."""

import numpy as np
import onnx
import pytest

from tests.fixing.models import parsed, reasons
from tests.fixing.test_engines import ask, is_right
from tests.support.runtimes import require_runtime

pytestmark = pytest.mark.long


def test_a_power_of_zero_is_right_on_ncnn_after_a_fix(fix, tmp_path):
    require_runtime("ncnn")
    exponents, x = np.linspace(0.4, 2.2, 8, dtype=np.float32)[None], np.arange(8, dtype=np.float32)[None]
    model = parsed("(float[1,8] x) => (float[1,8] y) { y = Pow(x, w) }", w=exponents)
    result = fix(model, "ncnn")
    assert result.fix.verified_on_target, reasons(result)
    before, after = ask("ncnn", tmp_path, x, model, onnx.load(result.path))
    assert not is_right(before, x**exponents) and is_right(after, x**exponents)


def test_a_fault_on_other_values_with_no_other_form_is_not_written(fix):
    require_runtime("ncnn")
    result = fix(parsed("(float[1,8] x, float[1,8] z) => (float[1,8] y) { [culprit] y = Pow(x, z) }"), "ncnn")
    assert result.path is None and result.fix.obstacles[0].nodes == ["culprit"]


@pytest.mark.parametrize("engine", ["mnn", "ncnn", "openvino", "tract"])
def test_a_normalised_constant_is_no_alarm(fix, engine):
    """On zeros the norm sees only the bias, and magnifies its own rounding."""
    require_runtime(engine)
    graph = """(float[1,4,7,7] x) => (float[1,4,7,7] y) { a = Conv<kernel_shape=[1,1]>(x, w, b)
        y = InstanceNormalization<epsilon=1e-12>(a, scale, bias) }"""
    result = fix(parsed(graph, w=(4, 4, 1, 1), b=(4,), scale=(4,), bias=(4,)), engine)
    assert result.fix.verified_on_target, reasons(result)
    assert not any(change.code == "rewritten" for change in result.fix.changes)


def embedding():
    graph = """(float[1,64] x) => (float[1,32] y) <float eps = {1e-12}> { a = MatMul(x, w)  t = Tanh(a)
        z = MatMul(t, v)  size = ReduceL2<axes=[1]>(z)  safe = Max(size, eps)  y = Div(z, safe) }"""
    w, v = np.split(np.random.default_rng(0).normal(0, 0.3, (96, 32)).astype(np.float32), [64])
    return parsed(graph, opset=17, w=w, v=v)


def test_a_normalised_zero_is_no_alarm(fix):
    """ncnn's Tanh of 0 is not quite 0, and the model makes a unit vector of that."""
    require_runtime("ncnn")
    result = fix(embedding(), "ncnn")
    assert result.fix.verified_on_target, reasons(result)


@pytest.mark.parametrize(("engine", "precision"), [("mnn", "int8"), ("tract", "float16")])
def test_a_lower_precision_answers_zeros_on_the_engine(fix, tmp_path, engine, precision):
    require_runtime(engine)
    result = fix(embedding(), engine, **{precision: True})
    assert result.fix.verified_on_target, reasons(result)
    assert result.fix.after.file_bytes < 0.6 * result.fix.before.file_bytes
    (answer,) = ask(engine, tmp_path, np.zeros((1, 64), np.float32), onnx.load(result.path))
    np.testing.assert_allclose(answer, 0, atol=1e-3)
