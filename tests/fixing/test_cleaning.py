"""The clean-up, and fixing sizes."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

from onnxray.analysis import analyze
from onnxray.fixing import OptionsError
from tests.fixing.models import assert_same, codes, operators, parsed, reasons, run, unseen_inputs

W = np.random.default_rng(1).normal(size=(32, 32)).astype(np.float32)


def test_the_savings_that_the_report_promised_are_delivered(fix, tmp_path):
    graph = """(float[n,32] x) => (float[n,32] y) {
        c = MatMul(b, flipped)  a = MatMul(x, w)  b = MatMul(a, copy)  dead = MatMul(x, deadly)
        shift = Cast<to=1>(typed)  y = Add(c, shift) }"""
    model = parsed(graph, w=W, copy=W, flipped=W.T.copy(), deadly=W + 1, unused=W + 2)
    model.graph.initializer.append(helper.make_tensor("typed", TensorProto.INT8, [32], [-1] * 32))
    model.graph.node[0].doc_string = "long story " * 100
    helper.set_model_props(model, {"labels": "cat,dog"})
    result = fix(model)
    assert_same(model, result)
    assert codes(result) >= {
        "sorted",
        "duplicate_weights",
        "transposed_weights",
        "unused_weights",
        "dead_nodes",
    }
    assert codes(result) >= {"packed", "stripped"}
    assert W.nbytes < result.path.stat().st_size == result.fix.after.file_bytes < W.nbytes + 700
    assert onnx.load(result.path).metadata_props[0].value == "cat,dog"
    assert analyze(result.path).findings == []


def test_equal_weights_in_two_branches_are_stored_once(fix):
    graph = """(float[1,32] x, bool flag) => (float[1,32] y) { y = If(flag) <
        then_branch = t () => (float[1,32] r) { r = MatMul(x, w) },
        else_branch = e () => (float[1,32] r) { a = Relu(x)  r = MatMul(a, w) }> }"""
    model = parsed(graph)
    for branch in model.graph.node[0].attribute:
        branch.g.initializer.append(numpy_helper.from_array(W, "w"))
    result = fix(model)
    for flag in (False, True):
        assert_same(model, result, unseen_inputs(model) | {"flag": np.array(flag)})
    assert result.fix.after.file_bytes < 1.2 * W.nbytes


def test_zero_and_negative_zero_are_not_merged(fix):
    graph = "(float[1] x) => (float[1] y, float[1] z) { y = Div(x, a)  z = Div(x, b) }"
    model = parsed(graph, a=np.float32([0.0]), b=np.float32([-0.0]))
    assert_same(model, fix(model))


def test_a_model_that_only_its_declarations_keep_from_loading_is_mended(fix):
    model = parsed("(float[4] x) => (double[5] y) { [same] a = Relu(x)  [same] y = Neg(a) }")
    model.graph.value_info.append(helper.make_tensor_value_info("a", TensorProto.INT64, [7]))
    result = fix(model)
    assert codes(result) >= {"renamed", "stale_shapes"}
    assert "does not load" in result.fix.notes[0]
    assert run(result.path, {"x": np.float32([1, -1, 2, 0])})[0].tolist() == [-1, 0, -2, 0]


def test_external_data_stays_external_without_what_nothing_refers_to(fix, tmp_path):
    model = parsed("(float[n,32] x) => (float[n,32] y) { a = MatMul(x, w)  y = Add(a, b) }", w=W, b=(32,))
    path, stored = tmp_path / "model.onnx", onnx.ModelProto.FromString(model.SerializeToString())
    onnx.save(stored, path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    with (tmp_path / "weights.bin").open("ab") as file:
        file.write(bytes(5000))
    result = fix(path)
    assert_same(model, result)
    assert {name: each.stat().st_size for name, each in result.data.items()} == {"model.onnx.data": W.nbytes}
    (tmp_path / "weights.bin").unlink()
    assert "weights.bin" in reasons(fix(path))


def test_a_random_model_is_compared_with_seeds_and_written_without(fix):
    graph = "(float[8] x) => (float[8] y) { a = RandomNormalLike(x)  b = RandomNormalLike(x)  y = Sub(a, b) }"
    result = fix(parsed(graph))
    assert result.fix.comparison.relative_error == 0
    assert run(result.path, {"x": np.zeros(8, np.float32)})[0].any()
    assert not any(node.attribute for node in onnx.load(result.path).graph.node)


def test_folding_does_not_blow_up_a_small_model(fix):
    graph = "(float[512,512] x) => (float[512,512] y) <int64[2] s = {512, 512}> { z = ConstantOfShape(s)  y = Add(x, z) }"  # noqa: E501
    assert fix(parsed(graph)).fix.after.file_bytes < 1000


SHAPED = """(float[batch,seq,4] x) => (float[batch,flat] y) <int64[1] rest = {-1}, int64[1] one = {1}> {
    b = Shape<end=1>(x)  s = Concat<axis=0>(b, rest)  r = Reshape(x, s)  single = Equal(b, one)
    y = If(single) <then_branch = t () => (float[?,?] p) { p = Relu(r) },
                    else_branch = e () => (float[?,?] q) { q = Neg(r) }> }"""


def test_fixed_sizes_fold_the_shape_arithmetic_and_the_branches(fix):
    model = parsed(SHAPED)
    result = fix(model, dims={"batch": 2, "seq": 5})
    assert_same(model, result, unseen_inputs(model, batch=2, seq=5))
    assert operators(result.path) == ["Reshape", "Neg"]
    summary = analyze(result.path).summary
    assert (summary.inputs[0].shape, summary.outputs[0].shape) == ([2, 5, 4], [2, 20])


def test_a_size_that_is_not_given_stays_free_and_is_verified_at_two(fix):
    model = parsed(SHAPED)
    result = fix(model, dims={"seq": 5})
    for batch in (1, 7):
        assert_same(model, result, unseen_inputs(model, batch=batch, seq=5))
    assert result.fix.verified_on == [{"x": [1, 5, 4]}, {"x": [2, 5, 4]}]


def test_a_dimension_that_the_model_lacks_is_bad_usage(fix):
    with pytest.raises(OptionsError, match="batch, seq"):
        fix(parsed(SHAPED), dims={"bach": 1})


def test_a_dimension_that_a_shape_gives_too_is_bad_usage(fix):
    model = parsed("(float[batch,4] x) => (float[batch,4] y) { y = Relu(x) }")
    with pytest.raises(OptionsError, match="batch is given twice"):
        fix(model, dims={"batch": 3}, shapes={"x": [2, 4]})


def test_a_size_at_which_the_original_fails_is_not_written(fix):
    graph = "(float[n,4] x) => (float[2,4] y) <int64[2] s = {2, 4}> { [pinned] y = Reshape(x, s) }"
    result = fix(parsed(graph), dims={"n": 3})
    assert (result.path, result.fix.obstacles[0].nodes) == (None, ["pinned"])


def test_an_output_declares_the_sizes_that_became_fixed(fix):
    result = fix(parsed("(float[batch,seq] x) => (float[batch,seq] y) { y = Relu(x) }"), dims={"seq": 5})
    assert analyze(result.path).summary.outputs[0].shape == ["batch", 5]


def test_a_sparse_initializer_stays_sparse(fix):
    model = parsed("(float[n,256] x) => (float[n,256] y) { a = Identity(x)  y = MatMul(a, w) }")
    values = numpy_helper.from_array(np.arange(1, 301, dtype=np.float32), "w")
    indices = numpy_helper.from_array(np.arange(300) * 200)
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [256, 256]))
    result = fix(model)
    assert_same(model, result)
    assert operators(result.path) == ["MatMul"]
    assert result.fix.after.file_bytes < result.fix.before.file_bytes


@pytest.mark.parametrize(
    "squeezing",
    [
        "z = Squeeze(x)",
        """sizes = Shape<start=1, end=2>(x)  is_one = Equal(sizes, one)
        z = If(is_one) <then_branch = a () => (p) { p = Squeeze(x, one) },
                        else_branch = b () => (q) { q = Identity(x) }>""",
    ],
    ids=["no_axes", "branch"],
)
def test_a_rank_that_depends_on_a_size_is_not_folded(fix, squeezing):
    graph = f"(float[2,sequence,4] x) => (int64 rank) {{ {squeezing}  shape = Shape(z)  rank = Size(shape) }}"
    result = fix(parsed(graph, one=np.array([1])))
    assert result.path, reasons(result)
    for length, rank in ((1, 2), (5, 3)):
        assert run(result.path, {"x": np.ones((2, length, 4), np.float32)}) == [rank]


@pytest.mark.parametrize("options", [{"dims": {"n": 2}}, {"float16": True}, {"int8": True}], ids=str)
def test_inputs_and_outputs_keep_what_describes_them(fix, options):
    model = parsed("(float[n,64] x) => (float[n,64] y) { y = MatMul(x, w) }", w=(64, 64), opset=9, ir=4)
    for port in (*model.graph.input, *model.graph.output):
        port.doc_string, port.type.denotation = f"About {port.name}", "IMAGE"
        port.type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
        port.metadata_props.add(key="unit", value="metres")
    graph = onnx.load(fix(model, **options).path).graph
    for port in (*graph.input, *graph.output):
        assert (port.doc_string, port.type.denotation) == (f"About {port.name}", "IMAGE")
        assert [dim.denotation for dim in port.type.tensor_type.shape.dim] == ["DATA_BATCH", ""]
        assert [(each.key, each.value) for each in port.metadata_props] == [("unit", "metres")]


@pytest.mark.parametrize("options", [{}, {"dims": {"n": 2}}, {"float16": True}])
def test_the_shapes_that_a_fusion_needs_stay_declared(fix, tmp_path, options):
    graph = """(float[1,n,32] x) => (float[1,n,32] y) <float[1,n,32] a, float[1,n,32] b, float[1,n,32] sum> {
        positive = Relu(x)  shape = Shape(positive)  same = Abs(shape)  a = Reshape(positive, same)
        b = Tanh(x)  sum = Add(a, b)  y = LayerNormalization(sum, scale, bias) }"""
    model = parsed(graph, scale=(32,), bias=(32,))
    result = fix(model, **options)
    assert result.path, reasons(result)
    assert "sum" not in {value.name for value in onnx.load(result.path).graph.value_info}
    if not options.get("float16"):
        session_options = onnxruntime.SessionOptions()
        session_options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
        onnxruntime.InferenceSession(result.path, session_options)
        assert "SkipLayerNormalization" in operators(tmp_path / "optimised.onnx")


def test_a_refusal_says_if_only_the_optimiser_makes_the_difference(fix):
    # Without the second reader, Conv is fused with Mul. The sine then amplifies the other rounding.
    graph = """(float[1,32,8,8] x) => (float[1,32,8,8] y) { c = Conv(x, w)  dead = Neg(c)
        scaled = Mul(c, scale)  y = Sin(scaled) }"""
    result = fix(parsed(graph, w=W.reshape(32, 32, 1, 1), scale=np.full((32, 1, 1), 1234567, np.float32)))
    assert result.path is None
    assert "They agree without ONNX Runtime's optimisations" in reasons(result)


def test_an_input_with_a_default_can_still_be_overridden(fix):
    graph = """(float[4] x, float gain, int64[2] sizes, bool flag) => (float[?,?] y, int64[2] shape)
        <float gain = {2}, float two = {2}, int64[2] sizes = {2, 2}, bool flag = {1}> {
        factor = Mul(gain, two)  scaled = Mul(x, factor)  grid = Reshape(scaled, sizes)  shape = Shape(grid)
        y = If(flag) <then_branch = t () => (float[?,?] p) { p = Identity(grid) },
                      else_branch = e () => (float[?,?] q) { q = Neg(grid) }> }"""
    result = fix(parsed(graph))
    assert result.path, reasons(result)
    feed = {"gain": np.array(5, np.float32), "sizes": np.array([1, 4]), "flag": np.array(False)}
    y, shape = run(result.path, feed | {"x": np.float32([1, 2, 3, 4])})
    assert (y.tolist(), shape.tolist()) == ([[-10, -20, -30, -40]], [1, 4])
    assert "frozen" in codes(fix(parsed(graph), "ort-cpu-1.16"))


def test_the_module_tree_stays_and_stack_traces_go(fix):
    model = parsed("(float[4] x) => (float[4] y) { a = Relu(x)  y = Neg(a) }", ir=10)
    for node, module in zip(model.graph.node, ("encoder", "head"), strict=True):
        node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=f"['', '{module}', 'call']")
        node.metadata_props.add(key="pkg.torch.onnx.stack_trace", value="private.py")
    path = fix(model).path
    assert [node.module for node in analyze(path).nodes] == ["encoder", "head"]
    assert b"private.py" not in path.read_bytes()
    (saving,) = analyze(path.parent.with_name("original.onnx")).size.savings
    trace_bytes = len("pkg.torch.onnx.stack_trace") + len("private.py") + 6  # With three tags and lengths.
    assert (saving.code, saving.bytes) == ("strippable_metadata", 2 * trace_bytes)
    assert analyze(path).size.savings == []
