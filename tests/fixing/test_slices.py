"""A large model is verified a slice at a time, and gives what it gives whole."""

import numpy as np
import onnx
import pytest

from onnxray.fixing.verify import loading, slices
from onnxray.running import open_model
from onnxray.running.session.staging import StagedModel
from tests.fixing.models import assert_same, parsed, run, unseen_inputs

WEIGHT_BYTES = 32 * 32 * 4
# A residual, an early output, a weight behind a node, a shared weight, a subgraph, and outputs that no node computes.
TANGLED = """(float[n,32] x, bool c) => (float[n,32] y, float[n,32] a, float[32,32] t, bool c) {
    t = Transpose(w2)  a = MatMul(x, w0)  b = MatMul(a, w1)  d = MatMul(b, t)  e = MatMul(d, w0)  f = Add(e, a)
    y = If(c) <then_branch = p () => (float[n,32] g) { g = MatMul(f, w3) },
               else_branch = q () => (float[n,32] h) { h = Add(f, b) }> }"""
WITH_A_SEQUENCE = """(float[n,32] x) => (float[n,32] y) <int64 i = {0}> {
    a = MatMul(x, w0)  s = SequenceConstruct(a, x)  b = MatMul(a, w1)  c = SequenceAt(s, i)
    d = MatMul(b, w2)  e = MatMul(d, w3)  y = Add(c, e) }"""


@pytest.fixture(autouse=True)
def one_weight_to_a_slice(monkeypatch):
    monkeypatch.setattr(slices, "_SLICE_BYTES", WEIGHT_BYTES + 8)
    monkeypatch.setattr(loading, "_LARGE_MODEL_BYTES", 0)


def saved(graph, folder):
    weights = {f"w{index}": (32, 32) for index in range(4)}
    onnx.save(parsed(graph, **weights), folder / "large.onnx", save_as_external_data=True, location="weights")
    return parsed(graph, **weights), folder / "large.onnx"


@pytest.mark.parametrize(
    ("graph", "weights"),
    [
        (TANGLED, [["w0", "w2"], ["w1"], ["w2"], ["w0"], ["w3"]]),  # The first gives the constant output.
        (WITH_A_SEQUENCE, [["w0", "w1"], ["w2"], ["w3"]]),
    ],
)
def test_slices_give_what_the_whole_gives(tmp_path, fixing_process, graph, weights):
    model, path = saved(graph, tmp_path)
    sliced = slices.SlicedModel(StagedModel(open_model(path, tmp_path), tmp_path / "staged", fixing_process))
    held = [[each.name for each in piece.graph.initializer if each.dims] for piece in sliced.slices]
    assert held == weights
    feed = unseen_inputs(model)
    for ours, whole in zip(sliced.run(feed).values(), run(model, feed), strict=True):
        np.testing.assert_allclose(ours, whole, rtol=1e-4)


def test_a_large_model_is_cleaned_and_timed(tmp_path, fix):
    model, path = saved(TANGLED, tmp_path)
    result = fix(path)
    assert_same(model, result)
    assert result.fix.before.latency_ms > 0 and result.fix.after.latency_ms > 0
