"""float16 and int8."""

import numpy as np
import onnx
import pytest

from onnxray.samples import SamplesError
from tests.fixing.models import assert_same, cosine, operators, parsed, reasons, run, unseen_inputs

RANDOM = np.random.default_rng(2)


def normal(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def kept(result):
    return [name for change in result.fix.changes if change.code == "kept_in_float" for name in change.names]


def test_float16_halves_the_weights_and_keeps_the_interface(fix):
    graph = "(float[n,64] x) => (float[n,64] y) { a = MatMul(x, w)  b = Tanh(a)  y = MatMul(b, v) }"
    model = parsed(graph, w=normal(64, 64) / 8, v=normal(64, 64) / 8)
    result = fix(model, float16=True)
    assert_same(model, result, tolerance=5e-3)
    assert operators(result.path) == ["Cast", "MatMul", "Tanh", "MatMul", "Cast"]
    assert result.fix.after.file_bytes < 0.52 * result.fix.before.file_bytes


def test_float16_clips_a_mask_and_keeps_an_epsilon_above_zero(fix):
    graph = """(float[2,8] x, float[2,8] mask) => (float[2,8] y) <float one = {1}, float lowest = {-3e38}, float eps = {1e-12}> {
        off = Sub(one, mask)  bias = Mul(off, lowest)  s = Add(x, bias)  p = Softmax(s)  d = Add(p, eps)  y = Div(p, d) }"""  # noqa: E501
    result = fix(parsed(graph), float16=True, min_cosine=0.9)
    constants = [onnx.numpy_helper.to_array(each) for each in onnx.load(result.path).graph.initializer]
    assert all(each.dtype == np.float16 and np.isfinite(each) and each != 0 for each in constants)


def test_float16_leaves_out_nodes_that_would_overflow_off_the_cpu(fix):
    graph = """(float[n,64] x) => (float[n,64] y) <float big = {3000}> {
        [grow] a = Mul(x, big)  [square] b = Mul(a, a)  [root] c = Sqrt(b)  [shrink] y = Div(c, big) }"""
    assert kept(fix(parsed(graph), float16=True)) == ["square", "root"]


def outlier_model():
    """One column of `loud` reads an input a thousand times larger than those that matter."""
    gain = np.ones(64, np.float32)
    gain[0] = 1000
    weights = normal(64, 64)
    weights[0] = 0
    graph = """(float[n,64] x) => (float[n,64] y) {
        [first] a = MatMul(x, w)  b = Mul(a, gain)  [loud] c = MatMul(b, v)  [last] y = MatMul(c, u) }"""
    return parsed(graph, w=normal(64, 64), gain=gain, v=weights, u=normal(64, 64))


def test_int8_keeps_just_the_worst_node_in_float(fix):
    model = outlier_model()
    result = fix(model, int8=True, min_cosine=0.995)
    assert kept(result) == ["loud"]
    assert operators(result.path).count("MatMulInteger") == 2
    assert cosine(model, result, unseen_inputs(model)) > 0.995


def test_a_cosine_that_int8_cannot_reach_writes_nothing(fix):
    result = fix(outlier_model(), int8=True, min_cosine=0.99999999)
    assert (result.path, result.fix.obstacles[0].nodes[0]) == (None, "loud")


def test_a_tied_table_leaves_no_float_copy(fix):
    graph = "(int64[n] i) => (float[n,256] y) { e = Gather(w, i)  t = Transpose(w)  y = MatMul(e, t) }"
    model = parsed(graph, w=normal(256, 64))
    result = fix(model, int8=True)
    assert cosine(model, result, unseen_inputs(model)) > 0.999
    assert result.fix.after.file_bytes < 0.6 * result.fix.before.file_bytes


def convolutions():
    graph = """(float[n,3,8,8] x) => (float[n,8,8,8] y) {
        a = Conv<pads=[1,1,1,1]>(x, w, b)  r = Relu(a)  c = Conv<pads=[1,1,1,1]>(r, v)  y = Add(c, r) }"""
    return parsed(graph, opset=11, w=normal(8, 3, 3, 3), b=normal(8), v=normal(8, 8, 3, 3))


def test_samples_calibrate_the_qdq_format(fix, tmp_path):
    model, x = convolutions(), RANDOM.uniform(0, 51, (16, 3, 8, 8)).astype(np.float32)
    x.flat[0] = 51
    np.savez(tmp_path / "samples.npz", x=x)
    result = fix(model, int8=True, samples=tmp_path / "samples.npz")
    graph = onnx.load(result.path).graph
    producers = {name: node.op_type for node in graph.node for name in node.output}
    for node in graph.node:
        if node.op_type in ("Conv", "Add"):
            assert {producers[name] for name in node.input} == {"DequantizeLinear"}
    first = next(node for node in graph.node if node.input[0] == "x")
    scale = next(each for each in graph.initializer if each.name == first.input[1])
    assert onnx.numpy_helper.to_array(scale) == pytest.approx(51 / 255)
    unseen = {"x": RANDOM.uniform(0, 51, (2, 3, 8, 8)).astype(np.float32)}
    assert cosine(model, result, unseen, optimise=False) > 0.999
    assert run(result.path, unseen)[0].dtype == np.float32
    assert len(result.fix.verified_on) == 2


def test_samples_of_another_size_than_the_fixed_one_are_bad_usage(fix, tmp_path):
    np.savez(tmp_path / "samples.npz", x=normal(2, 3, 8, 8))
    with pytest.raises(SamplesError, match="sizes"):
        fix(convolutions(), int8=True, dims={"n": 1}, samples=tmp_path / "samples.npz")


def test_a_model_with_nothing_to_convert_says_so(fix):
    assert "no float32 weights" in reasons(
        fix(parsed("(float[4] x) => (float[4] y) { y = Relu(x) }"), int8=True)
    )


@pytest.mark.parametrize(
    "graph",
    [
        "(float[n,8] x) => (float[n,4] y) { [small] y = MatMul(x, w) }",
        "(int64[n] x) => (float[n,4] y) { [small] y = Gather(w, x) }",
    ],
)
def test_weights_that_are_too_small_for_int8_are_named_as_the_cause(fix, graph):
    result = fix(parsed(graph, w=np.arange(32, dtype=np.float32).reshape(8, 4)), int8=True)
    assert "too small to quantize: the largest has 32 elements, and int8 starts at 1,024" in reasons(result)
    assert result.fix.obstacles[0].nodes == ["small"]


def test_an_integer_product_does_not_saturate(fix):
    """Two neighbouring products of 255 and 127 overflow the 16 bits that AVX2 adds them in."""
    model = parsed("(float[n,64] x) => (float[n,32] y) { y = MatMul(x, w) }", w=np.ones((64, 32), np.float32))
    result = fix(model, int8=True)
    assert "MatMulInteger" in operators(result.path)
    np.testing.assert_allclose(run(result.path, {"x": np.ones((1, 64), np.float32)})[0], 64, rtol=1e-5)


@pytest.mark.parametrize("positions", ["p = Cast<to=1>(ids)", "c = Cast<to=1>(ids)  p = CumSum(c, zero)"])
def test_float16_keeps_the_angles_of_far_positions(fix, positions):
    graph = f"""(float[n,8] x, int64[n,1] ids) => (float[n,8] y) <int64 zero = {{0}}> {{
        {positions}  [angle] a = MatMul(p, rates)  [cos] r = Cos(a)  h = MatMul(x, w)  y = Mul(h, r) }}"""
    model = parsed(graph, rates=(1, 8), w=(8, 8))
    result = fix(model, float16=True)
    assert kept(result) == ["angle", "cos"]
    assert cosine(model, result, {"x": normal(2, 8), "ids": np.int64([[30_001], [70_001]])}) > 0.99999


def test_float16_converts_a_sine_of_activations(fix):
    result = fix(
        parsed("(float[n,8] x) => (float[n,8] y) { a = MatMul(x, w)  y = Sin(a) }", w=(8, 8)), float16=True
    )
    assert result.path and kept(result) == []


def test_float16_moves_no_node_off_a_delegate(fix):
    graph = "(float[2,8] x) => (float[2,8] y) { [product] a = MatMul(x, w)  [squash] y = Tanh(a) }"
    model, only_float32 = parsed(graph, w=(8, 8)), {"types": ["float32"]}
    result = fix(
        model, {"kind": "delegate", "ops": {"MatMul": {}, "Cast": {}, "Tanh": only_float32}}, float16=True
    )
    assert (kept(result), result.fix.after.verdict) == (["squash"], "runs")
    result = fix(model, "ort-nnapi", float16=True)
    assert result.path is None and "takes none of the nodes in float16" in reasons(result)


def detector(threshold):
    graph = f"""(float[64,64] x) => (float[found] y) <float least = {{{threshold}}}> {{
        a = MatMul(x, w)  sure = Greater(a, least)  at = NonZero(sure)  t = Transpose(at)  y = GatherND(a, t) }}"""
    return parsed(graph, w=normal(64, 64))


def test_empty_outputs_do_not_vouch_for_a_lower_precision(fix):
    result = fix(detector(1e6), int8=True)
    assert result.path is None and '"y" is empty on every input' in reasons(result)
    cleaned = fix(detector(1e6))
    assert cleaned.path and any("is empty on every input" in note for note in cleaned.fix.notes)


def test_a_lower_cosine_is_not_advised_for_another_shape(fix):
    (obstacle,) = fix(detector(1), int8=True).fix.obstacles
    assert "was expected" in obstacle.reason and "cosine" not in obstacle.advice


@pytest.mark.parametrize("options", [{}, {"int8": True}, {"float16": True}, {"target": "ort-cpu-1.16"}])
def test_maps_stay_in_the_interface(fix, options):
    graph = f"""(map(int64, float) features) => (seq(map(int64, float)) scores) {{
        x = ai.onnx.ml.DictVectorizer<int64_vocabulary = {list(range(64))}>(features)
        y = MatMul(x, w)
        scores = ai.onnx.ml.ZipMap<classlabels_int64s = {list(range(16))}>(y) }}"""
    weights = np.abs(normal(64, 16))
    model = parsed(graph, opset=9, imports=', "ai.onnx.ml": 1', w=weights)
    result = fix(model, **options)
    assert result.path, reasons(result)
    fixed = onnx.load(result.path).graph
    assert (fixed.input, fixed.output) == (model.graph.input, model.graph.output)
    ((scores,),) = run(result.path, {"features": {5: 2.0}})
    np.testing.assert_allclose(list(scores.values()), 2 * weights[5], atol=0.05)
