"""Faults that one cosine on the usual inputs does not show. onnx's reference evaluator judges float16."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from onnxray.fixing import OptionsError
from tests.fixing.models import assert_same, operators, parsed, reasons, run


@pytest.fixture
def normal():
    generator = np.random.default_rng(5)
    return lambda *shape, scale=1.0: (scale * generator.normal(size=shape)).astype(np.float32)


@pytest.fixture
def samples(tmp_path):
    def save(feeds):
        folder = tmp_path / "samples"
        folder.mkdir()
        for index, feed in enumerate(feeds):
            np.savez(folder / f"{index:02}.npz", **feed)
        return folder

    return save


def kept(result):
    return {name for change in result.fix.changes if change.code == "kept_in_float" for name in change.names}


def error(model, result, feed, part=..., in_float16=False):
    assert result.path, reasons(result)
    outputs = ReferenceEvaluator(str(result.path)).run(None, feed) if in_float16 else run(result.path, feed)
    new, old = outputs[0][part], run(model, feed, optimise=False)[0][part]
    return np.linalg.norm(new - old) / np.linalg.norm(old)


def is_halved(result):
    return result.fix.after.file_bytes < 0.6 * result.fix.before.file_bytes


@pytest.mark.parametrize("centre", [20, 50, 150])
def test_a_variance_that_cancels_stays_in_float32(fix, normal, samples, centre):
    graph = """(float[4,128] x) => (float[4,128] y) <float eps = {1e-5}> {
        mean = ReduceMean<axes=[-1]>(x)  squares = Mul(x, x)  power = ReduceMean<axes=[-1]>(squares)
        square = Mul(mean, mean)  gap = Sub(power, square)  variance = Relu(gap)  safe = Add(variance, eps)
        spread = Sqrt(safe)  centred = Sub(x, mean)  unit = Div(centred, spread)  y = MatMul(unit, w) }"""
    model = parsed(graph, w=normal(128, 128))
    result = fix(model, float16=True, samples=samples({"x": centre + normal(4, 128)} for _ in range(4)))
    assert error(model, result, {"x": centre + normal(4, 128)}, in_float16=True) < 0.02
    assert is_halved(result)


@pytest.mark.parametrize("has_samples", [True, False])
def test_squares_that_underflow_stay_in_float32(fix, normal, samples, has_samples):
    graph = """(float[4,64] x) => (float[4,64] y) <int64[1] last = {-1}> {
        squares = Mul(x, x)  total = ReduceSum(squares, last)  norm = Sqrt(total)  unit = Div(x, norm)
        y = MatMul(unit, w) }"""
    model = parsed(graph, w=normal(64, 64))
    result = fix(
        model, float16=True, samples=samples([{"x": normal(4, 64, scale=5e-5)}]) if has_samples else None
    )
    assert error(model, result, {"x": normal(4, 64, scale=5e-5)}, in_float16=True) < 0.02
    assert is_halved(result)


@pytest.mark.parametrize("flooring", ["Max", "Add"])
@pytest.mark.parametrize("labels", ["", ", int64[8,1] best"])
def test_silence_keeps_its_floor(fix, normal, flooring, labels):
    graph = f"""(float[8,64] x) => (float[8,64] y{labels}) <float floor = {{1e-10}}> {{
        power = Mul(x, x)  floored = {flooring}(power, floor)  level = Log(floored)  y = MatMul(level, w)
        best = ArgMax<axis=1>(y) }}"""
    model = parsed(graph, w=normal(64, 64))
    result = fix(model, float16=True)
    for quiet in (0, 3e-5):
        assert error(model, result, {"x": normal(8, 64, scale=quiet)}, in_float16=True) < 0.02
    assert is_halved(result) and "zeros" in result.fix.probes


@pytest.mark.parametrize(
    "steps",
    [
        "c = Sub(x, mean)  unit = Div(c, spread)",
        "unit = Div(x, spread)",
        "f = Flatten(x)  unit = Mul(rate, f)",
    ],
)
def test_the_constants_tell_the_scale_of_raw_values(fix, normal, steps):
    graph = f"(float[n,64] x) => (float[n,64] y) {{ {steps}  z = MatMul(unit, w)  y = Tanh(z) }}"
    mean, spread = np.full(64, 52_000, np.float32), np.full(64, 31_000, np.float32)
    model = parsed(graph, mean=mean, spread=spread, rate=1 / spread, w=normal(64, 64, scale=0.05))
    result = fix(model, float16=True)
    assert error(model, result, {"x": mean + spread * normal(3, 64)}, in_float16=True) < 0.02


def test_a_large_index_stays_exact(fix, normal):
    graph = """(float[2,9216] x, float[2,8] z) => (float[2,1] column, float[2,8] y) <float width = {96}> {
        best = ArgMax<axis=1>(x)  index = Cast<to=1>(best)  ratio = Div(index, width)  row = Floor(ratio)
        start = Mul(row, width)  column = Sub(index, start)  y = MatMul(z, w) }"""
    result = fix(parsed(graph, w=(8, 8)), float16=True)
    x = np.zeros((2, 9216), np.float32)
    x[0, 9001] = x[1, 4099] = 1
    column, _ = ReferenceEvaluator(str(result.path)).run(None, {"x": x, "z": normal(2, 8)})
    assert column.ravel().tolist() == [9001 % 96, 4099 % 96]


def test_boxes_that_are_moved_apart_are_still_suppressed(fix, samples):
    graph = """(float[1,4,4] boxes, float[1,1,4] scores, float[1,4,1] labels) => (float[found,4] y)
        <float offset = {7680}, int64[1] most = {9}, float[1] overlap = {0.5}, int64 two = {2}, int64[1] first = {0}> {
        shifts = Mul(labels, offset)  [apart] apart = Add(boxes, shifts)
        picks = NonMaxSuppression(apart, scores, most, overlap)  rows = Gather<axis=1>(picks, two)
        listed = Squeeze(boxes, first)  y = Gather(listed, rows) }"""
    corners = np.float32([15, 17, 303, 305])[None, :, None] + np.float32([0, 0, 14, 14])
    feed = {
        "boxes": corners,
        "scores": np.float32([[[4, 3, 2, 1]]]),
        "labels": np.full((1, 4, 1), 7, np.float32),
    }
    result = fix(parsed(graph), float16=True, samples=samples([feed]))
    assert "apart" in kept(result)
    np.testing.assert_array_equal(run(result.path, feed)[0], corners[0, ::2])


def test_float16_raises_an_opset_whose_cast_takes_text(fix):
    model = parsed("(float[2,8] x) => (float[2,4] y) { y = MatMul(x, w) }", opset=5, w=(8, 4))
    assert_same(model, fix(model, float16=True), tolerance=0.01)


def test_int8_supplies_a_missing_import(fix, normal):
    graph = "(float[n,32] x) => (float[n,32] y) { z = MatMul(x, w)  y = com.microsoft.Gelu(z) }"
    model = parsed(graph, opset=10, w=normal(32, 32))
    assert error(model, fix(model, int8=True), {"x": normal(3, 32)}) < 0.05


def test_int8_keeps_scores_beside_boxes_by_default(fix, normal, samples):
    graph = """(float[64,16] x) => (float[64,7] y) <int64[2] sizes = {4, 3}> {
        features = MatMul(x, w)  [head] raw = Gemm(features, head, bias)  boxes, logits = Split<axis=1>(raw, sizes)
        scores = Sigmoid(logits)  y = Concat<axis=1>(boxes, scores) }"""
    head = np.hstack([normal(16, 4, scale=20), normal(16, 3, scale=0.4)])
    model = parsed(graph, w=normal(16, 16, scale=0.25), head=head, bias=np.float32([320] * 4 + [-1] * 3))
    result = fix(model, int8=True, samples=samples({"x": normal(64, 16)} for _ in range(8)))
    assert error(model, result, {"x": normal(64, 16)}, np.s_[:, 4:]) < 0.15
    assert kept(result) == {"head"}


def test_int8_keeps_the_bias_of_a_channel_with_tiny_weights(fix, normal, samples):
    w, b = normal(32, 1, 3, 3, scale=0.4), normal(32, scale=0.1)
    w[5], b[5] = w[5] * 1e-9, 1.5
    graph = "(float[1,32,6,6] x) => (float[1,32,6,6] y) { y = Conv<group=32, pads=[1,1,1,1]>(x, w, b) }"
    result = fix(
        parsed(graph, w=w, b=b), int8=True, samples=samples({"x": normal(1, 32, 6, 6)} for _ in range(8))
    )
    np.testing.assert_allclose(run(result.path, {"x": normal(1, 32, 6, 6)})[0][:, 5], 1.5, atol=0.05)


def test_a_state_that_is_zero_in_every_sample_gets_no_invented_scale(fix, normal, samples):
    graph = """(float[8,16] x, float[8,32] state) => (float[8,32] y) {
        fresh = MatMul(x, w)  old = MatMul(state, u)  both = Sum(fresh, old)  y = Tanh(both) }"""
    model = parsed(graph, w=normal(16, 32, scale=0.2), u=normal(32, 32, scale=0.25))
    feeds = [{"x": normal(8, 16), "state": normal(8, 32, scale=0)} for _ in range(8)]
    result = fix(model, int8=True, int8_mode="static", samples=samples(feeds))
    assert error(model, result, {"x": normal(8, 16), "state": normal(8, 32, scale=0.4)}) < 0.1


def branching(condition, normal, loop=False):
    """`inner` is ruined by int8: its largest weights read an input that is always 0."""
    w = normal(64, 64, scale=0.01)
    w[0] = 5
    choice = """If(taken) <then_branch = t () => (float[n,64] a) { [inner] a = MatMul(h, w) },
                           else_branch = e () => (float[n,64] b) { b = Relu(h) }>"""
    if loop:
        choice = f"""Loop(two, "", h) <body = l (int64 i, bool go, float[n,64] last) => (bool on, float[n,64] next) {{
            on = Identity(go)  next = {choice} }}>"""
    graph = f"""(float[n,64] x) => (float[n,64] y) <int64 zero = {{0}}, int64 two = {{2}}, int64 limit = {{128}}, float far = {{1e9}}> {{
        [outer] g = MatMul(x, v)  h = Mul(g, keep)  {condition}  y = {choice} }}"""  # noqa: E501
    return parsed(graph, w=w, v=normal(64, 64), keep=np.float32([0] + [1] * 63))


def test_a_long_input_takes_the_branch_that_int8_ruins(fix, normal):
    model = branching("s = Shape(x)  rows = Gather(s, zero)  taken = Greater(rows, limit)", normal)
    result = fix(model, int8=True)
    assert error(model, result, {"x": normal(200, 64)}) < 0.05
    assert kept(result) == {"inner"}


@pytest.mark.parametrize("loop", [False, True])
def test_a_branch_that_never_ran_stays_unchanged(fix, normal, loop):
    result = fix(
        branching("top = ReduceMax<keepdims=0>(x)  taken = Greater(top, far)", normal, loop), int8=True
    )
    (change,) = [each for each in result.fix.changes if each.code == "kept_in_float"]
    assert change.names == ["inner"] and "no input that was tried reaches" in change.message
    assert operators(result.path).count("MatMulInteger") == 1


def test_a_branch_that_ran_within_a_loop_is_converted(fix, normal):
    model = branching("top = ReduceMax<keepdims=0>(x)  taken = Less(top, far)", normal, loop=True)
    result = fix(model, float16=True)
    assert is_halved(result) and kept(result) == {"Relu"}


def test_a_loop_of_no_trips_stays_unchanged(fix, normal):
    graph = """(float[2,8] x) => (float[2,8] y) <float far = {1e9}, int64 two = {2}> {
        h = MatMul(x, w)  top = ReduceMax<keepdims=0>(x)  go = Greater(top, far)
        y = Loop(two, go, h) <body = l (int64 i, bool c, float[2,8] last) => (bool on, float[2,8] next) {
            on = Identity(c)  [inner] next = Exp(last) }> }"""
    assert "inner" in kept(fix(parsed(graph, w=(8, 8)), float16=True))


def test_a_fix_for_a_target_says_that_a_branch_never_ran(fix, normal):
    model = branching("top = ReduceMax<keepdims=0>(x)  taken = Greater(top, far)", normal)
    assert any("never ran" in note for note in fix(model, "ort-cpu-1.16").fix.notes)
    assert not any("never ran" in note for note in fix(model).fix.notes)


@pytest.mark.parametrize(("as_rows", "scales"), [(False, (1, 10)), (True, (1, 10)), (False, (10, 10))])
def test_int8_is_judged_on_samples_that_calibration_did_not_see(fix, normal, samples, as_rows, scales):
    """Where the samples that are set aside are ten times larger than the others, their range would be clipped."""
    model = parsed("(float[batch,64] x) => (float[batch,64] y) { y = MatMul(x, w) }", w=normal(64, 64))
    rows = [normal(1, 64, scale=scale) for scale in scales * 4]
    feeds = [{"x": np.vstack(rows)}] if as_rows else [{"x": row} for row in rows]
    result = fix(model, int8=True, int8_mode="static", samples=samples(feeds))
    is_calibrated = "QuantizeLinear" in operators(result.path)
    assert is_calibrated == (scales[0] == scales[1]) == (not kept(result))
    assert result.fix.int8_mode == ("static" if is_calibrated else "weights")
    assert ("other_mode" in [each.code for each in result.fix.drawbacks]) != is_calibrated
    assert error(model, result, {"x": normal(1, 64, scale=10)}) < 0.05


@pytest.fixture
def close_calls(normal, samples):
    """A classifier whose classes share a large offset, so that int8 keeps its cosine and loses its decisions."""
    graph = """(float[batch,32] x) => (float[batch,10] logits) {
        h = MatMul(x, w)  [head] logits = Gemm(h, head, bias) }"""
    bias = np.full(10, 300, np.float32)
    model = parsed(graph, w=normal(32, 32, scale=0.2), head=normal(32, 10, scale=0.2), bias=bias)
    feeds = [{"x": normal(100, 32)} for _ in range(4)]
    return model, samples(feed | {"labels": run(model, feed)[0].argmax(1)} for feed in feeds)


@pytest.mark.parametrize("goal", [{}, {"min_kept": 0.9}, {"min_kept": 0, "max_accuracy_drop": 0.1}])
def test_int8_keeps_the_decisions(fix, normal, close_calls, goal):
    model, folder = close_calls
    result = fix(model, int8=True, int8_mode="static", samples=folder, **goal)
    assert kept(result) == {"head"}, reasons(result)
    feed = {"x": normal(500, 32)}
    new, old = (run(each, feed, optimise=False)[0].argmax(1) for each in (result.path, model))
    assert np.mean(new == old) > 0.9


def test_the_goal_on_decisions_can_be_lifted(fix, close_calls):
    result = fix(close_calls[0], int8=True, int8_mode="static", samples=close_calls[1], min_kept=0)
    assert result.path and not kept(result) and result.fix.comparison.decisions.share < 0.9


@pytest.mark.parametrize("goal", [{"min_kept": 0.9}, {"max_accuracy_drop": 0.01}])
def test_a_goal_that_cannot_be_measured_is_not_met(fix, normal, samples, goal):
    model = parsed("(float[64] x) => (float[64] y) { y = MatMul(x, w) }", w=normal(64, 64))
    with pytest.raises(OptionsError, match="needs samples"):
        fix(model, float16=True, **goal)
    result = fix(model, float16=True, samples=samples([{"x": normal(64)}]), **goal)
    assert result.path is None and "is unknown" in reasons(result)


def test_a_model_that_only_the_optimiser_refuses_is_cleaned(fix, normal):
    graph = """(float[n,8] x) => (float[n,4] y) <float one = {1}> {
        z = MatMul(x, w)  d = Dropout(z)  unit = Div(one, one)  y = Mul(d, unit) }"""
    model = parsed(graph, w=(8, 4))
    result = fix(model)
    assert error(model, result, {"x": normal(3, 8)}) < 1e-6
    onnx.checker.check_model(result.path)


def test_a_fix_takes_the_task_that_it_is_told(fix, close_calls):
    model, folder = close_calls
    result = fix(model, int8=True, int8_mode="static", samples=folder, task="none")
    assert result.path and not kept(result) and result.fix.comparison.decisions is None


def test_a_sum_over_a_loops_trips_stays_in_float32(fix, normal):
    """Generated inputs make one trip, and in float16 a sum stops growing at 2,048 times its term."""
    graph = """(float[1,64] x, int64 trips) => (float[1,64] y) <bool go = {1}> { h = MatMul(x, w)  s = Sigmoid(h)
        y = Loop(trips, go, s) <body = step (int64 i, bool on, float[1,64] old) => (bool more, float[1,64] new) {
            more = Identity(on)  [total] new = Add(old, s) }> }"""
    model = parsed(graph, w=normal(64, 64, scale=0.1))
    result = fix(model, float16=True)
    assert error(model, result, {"x": normal(1, 64), "trips": np.array(3000)}, in_float16=True) < 0.01
    assert kept(result) == {"total"} and is_halved(result)


def test_an_integer_input_is_tried_at_the_scale_of_the_models_constants(fix, normal):
    graph = """(float[1,64] x, int64[1,1] seconds) => (float[1,64] y) <float day = {50000}> {
        amount = Cast<to=1>(seconds)  days = Div(amount, day)  h = MatMul(x, w)  y = Add(h, days) }"""
    model = parsed(graph, w=normal(64, 64, scale=0.1))
    result = fix(model, float16=True)
    assert error(model, result, {"x": normal(1, 64), "seconds": np.array([[70000]])}, in_float16=True) < 0.01
    assert is_halved(result)
