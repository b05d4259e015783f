"""A lower opset means the same by the specification, which ONNX Runtime does not hold an old operator to."""

import math

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

from onnxray.fixing.draft.model import Draft
from onnxray.fixing.targeting.opsets import lower_opset
from onnxray.running import RuntimeProcess, open_model
from tests.fixing.models import assert_same, operators, parsed, reasons, run, unseen_inputs


def up_to(opset):
    return {"extends": "ort-cpu-1.32", "opset_range": [7, opset]}


def attributes(result, op_type):
    assert result.path, reasons(result)
    (node,) = [each for each in onnx.load(result.path).graph.node if each.op_type == op_type]
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


@pytest.mark.parametrize("pool", ["MaxPool", "AveragePool", "LpPool"])
@pytest.mark.parametrize(
    ("size", "kernel", "stride", "pad"),
    [(5, 2, 2, 1), ("n", 2, 2, 1), ("n", 3, 3, 1), ("n", 2, 3, 0), ("n", 3, 2, 1)],
)
def test_a_pool_gains_no_window_in_the_padding(fix, pool, size, kernel, stride, pad):
    call = f"{pool}<kernel_shape=[{kernel}], strides=[{stride}], pads=[{pad},{pad}], ceil_mode=1>(x)"
    model = parsed(f"(float[1,1,{size}] x) => (float[1,1,?] y) {{ y = {call} }}", opset=22, ir=10)
    result = fix(model, "ort-cpu-1.16")
    written = attributes(result, pool)
    rounded = math.ceil if written["ceil_mode"] else math.floor
    for length in range(4, 10) if size == "n" else [size]:
        feed = unseen_inputs(model, n=length)
        assert_same(model, result, feed)
        by_the_old_formula = rounded((length + sum(written["pads"]) - kernel) / stride) + 1
        assert by_the_old_formula == run(model, feed)[0].shape[-1]


@pytest.mark.parametrize("shape", ["Concat<axis=0>(one, length, eight)", "Concat<axis=0>(eight, length)"])
def test_a_reshape_with_allowzero_still_takes_an_empty_tensor(fix, shape):
    graph = f"(float[n,2,4] x) => (y) {{ sizes = Shape(x)  length = Slice(sizes, zero, one)  s = {shape}  y = Reshape<allowzero=1>(x, s) }}"  # noqa: E501
    model = parsed(graph, zero=np.array([0]), one=np.array([1]), eight=np.array([8]))
    result = fix(model, {"opset_range": [11, 13], "ops": ["Shape", "Slice", "Concat", "Reshape"]})
    for rows in (0, 3):
        feed = unseen_inputs(model, n=rows)
        assert_same(model, result, feed)
        assert ReferenceEvaluator(str(result.path)).run(None, feed)[0].shape == run(model, feed)[0].shape


def test_an_idle_allowzero_is_only_dropped(fix):
    model = parsed("(float[n,4] x) => (float[?,2] y) { y = Reshape<allowzero=1>(x, s) }", s=np.array([-1, 2]))
    assert attributes(fix(model, up_to(13)), "Reshape") == {}


def test_a_reshape_that_keeps_its_dynamic_axis_in_place_stays_one_node(fix):
    graph = """(float[n,2,4] x) => (y) { sizes = Shape(x)  length = Slice(sizes, zero, one)
        s = Concat<axis=0>(length, eight)  y = Reshape<allowzero=1>(x, s) }"""
    model = parsed(graph, zero=np.array([0]), one=np.array([1]), eight=np.array([8]))
    result = fix(model, up_to(13))
    assert attributes(result, "Reshape") == {}
    assert_same(model, result, unseen_inputs(model, n=0))


def test_a_split_of_a_dynamic_axis_still_takes_every_size(fix):
    graph = "(float[2,n] x) => (a, b, c) { a, b, c = Split<axis=-1, num_outputs=3>(x) }"
    model = parsed(graph, opset=18)
    result = fix(model, up_to(17))
    for size in (3, 5, 7, 9):
        assert_same(model, result, unseen_inputs(model, n=size))


def test_a_wrapping_pad_becomes_slices(fix):
    graph = '(float[2,3] x) => (float[3,6] y) { y = Pad<mode="wrap">(x, pads) }'
    model = parsed(graph, opset=19, ir=9, pads=np.array([1, 2, 0, 1]))
    result, feed = fix(model, up_to(17)), unseen_inputs(model)
    assert "Pad" not in operators(result.path)
    np.testing.assert_array_equal(run(result.path, feed)[0], np.pad(feed["x"], [(1, 0), (2, 1)], "wrap"))


def resize(scale):
    call = 'Resize<mode="linear", coordinate_transformation_mode="half_pixel_symmetric">(x, , s)'
    return parsed(f"(float[1,1,5,5] x) => (y) {{ y = {call} }}", opset=19, s=np.float32([1, 1, scale, scale]))


def test_a_symmetric_resize_by_a_whole_factor_is_half_pixel(fix):
    result = fix(resize(2), up_to(17))
    assert_same(resize(2), result)
    assert attributes(result, "Resize")["coordinate_transformation_mode"] == b"half_pixel"


def scatter(op_type):
    graph = f'(float[1,1] x, float[1,1] u) => (y) {{ y = {op_type}<reduction="max">(x, i, u) }}'
    return parsed(graph, opset=18, i=np.array([[0]]))


@pytest.mark.parametrize(
    ("model", "opset", "cause"),
    [
        (resize(1.5), 17, "no half_pixel_symmetric"),
        (scatter("ScatterND"), 17, "no reduction max"),
        (scatter("ScatterElements"), 17, "no reduction max"),
        (parsed("(int8[2,2] x) => (y) { y = DequantizeLinear(x, s) }", s=(2,)), 12, "one scale"),
    ],
    ids=["Resize", "ScatterND", "ScatterElements", "DequantizeLinear"],
)
def test_what_an_older_opset_lacks_is_refused_with_the_cause(fix, model, opset, cause):
    result = fix(model, up_to(opset))
    assert result.path is None and cause in reasons(result)


def test_axes_and_indices_count_from_the_front_below_opset_11(fix):
    graph = "(float[n,4] x) => (y) { g = Gather<axis=-1>(x, last)  s = ReduceSum(g, last)  y = Unsqueeze(s, last) }"
    model = parsed(graph, last=np.array([-1]))
    result = fix(model, up_to(10))
    assert_same(model, result)
    written = [attributes(result, op_type) for op_type in ("Gather", "ReduceSum", "Unsqueeze")]
    assert written == [{"axis": 1}, {"axes": [1]}, {"axes": [2]}]
    assert [
        onnx.numpy_helper.to_array(each).tolist() for each in onnx.load(result.path).graph.initializer
    ] == [[3]]


@pytest.mark.parametrize(
    ("setting", "pads"),
    [('auto_pad="SAME_UPPER"', [0, 1]), ('auto_pad="SAME_LOWER"', [1, 0]), ("output_shape=[8]", [1, 0])],
)
def test_a_transposed_convolution_states_its_pads_below_opset_11(fix, setting, pads):
    model = parsed(
        f"(float[1,1,4] x) => (y) {{ y = ConvTranspose<strides=[2], {setting}>(x, w) }}", w=(1, 1, 3)
    )
    result = fix(model, up_to(10))
    assert_same(model, result)
    assert attributes(result, "ConvTranspose") == {"strides": [2], "pads": pads}


@pytest.mark.parametrize(
    ("bounds", "sizes"), [("end=1", [3]), ("start=-2", [2, 4]), ("start=1, end=-1", [2])]
)
def test_a_part_of_a_shape_is_sliced_below_opset_15(fix, bounds, sizes):
    model = parsed(f"(float[n,2,4] x) => (int64[?] y) {{ y = Shape<{bounds}>(x) }}")
    result = fix(model, up_to(14))
    assert run(result.path, unseen_inputs(model))[0].tolist() == sizes


@pytest.mark.parametrize(("rows", "dtype"), [(5, "int64"), ("n", "int64"), ("n", "int32")])
def test_computed_indices_count_from_the_front_below_opset_11(fix, rows, dtype):
    result = fix(parsed(f"(float[{rows},2] x, {dtype}[4] i) => (y) {{ y = Gather(x, i) }}"), up_to(10))
    written = onnx.load(result.path)
    onnx.checker.check_model(onnx.shape_inference.infer_shapes(written), full_check=True)
    feed = {"x": np.arange(10, dtype=np.float32).reshape(5, 2), "i": np.array([-5, -1, 0, 4], dtype)}
    (indices,) = ReferenceEvaluator(written).run([written.graph.node[-1].input[1]], feed)
    assert indices.tolist() == [0, 4, 0, 4]


def test_indices_that_cannot_be_negative_stay_as_they_are(fix):
    graph = "(float[n,4] x) => (y) { a = ArgMax<axis=1>(x)  i = Flatten(a)  y = Gather(w, i) }"
    assert operators(fix(parsed(graph, w=(4, 2)), up_to(10)).path) == ["ArgMax", "Flatten", "Gather"]


def one_hot(indices):
    graph = f"(float[2,3] x, int64[2] i) => (y) {{ {indices}  y = OneHot(at, depth, values) }}"
    return parsed(graph, depth=np.array(3), values=np.float32([0, 1]))


def hamming(settings):
    graph = f"(int64 size) => (float[?] y) {{ y = HammingWindow{settings}(size) }}"
    return parsed(graph, opset=29, ir=10)


def mod(dtype, fmod):
    return parsed(f"({dtype}[4] x, {dtype}[4] z) => (y) {{ y = Mod<fmod={fmod}>(x, z) }}", opset=28, ir=10)


def gemm(shape):
    return parsed(f"(float[{shape}] x) => (y) {{ y = Gemm(x, w) }}", opset=29, ir=10, w=(3, 2))


def lowered(model, opset, tmp_path):
    """Lowers with no runtime, which has not all of these opsets. Returns the model, and what stood in the way."""
    onnx.save(model, tmp_path / "new.onnx")
    draft = Draft(open_model(tmp_path / "new.onnx", tmp_path), tmp_path, RuntimeProcess())
    stuck = lower_opset(draft, draft.analyse(), opset)
    return onnx.load(draft.write(tmp_path / "old.onnx").path), [str(error) for error in stuck.values()]


OLD_HAMMING = f"<alpha={25 / 46}, beta={21 / 46}>"
X, Z = np.array([7, -7, 7, -7]), np.array([3, 3, -3, -3])
ROWS = np.float32([[0, 1, 5], [3, 2, 1]])


@pytest.mark.parametrize(
    ("model", "opset", "feed", "right"),
    [
        (one_hot("at = ArgMax<axis=1, keepdims=0>(x)"), 10, {"x": ROWS, "i": X[:2]}, [[0, 0, 1], [1, 0, 0]]),
        (mod("int64", 0), 27, {"x": X, "z": Z}, [1, 2, -2, -1]),
        (mod("float", 1), 27, {"x": np.float32(X), "z": np.float32(Z)}, [1, -1, 1, -1]),
        (gemm("2,3"), 28, {"x": ROWS}, ROWS @ onnx.numpy_helper.to_array(gemm("2,3").graph.initializer[0])),
        (hamming(OLD_HAMMING), 28, {"size": np.array(4)}, np.array([4, 25, 46, 25]) / 46),
    ],
    ids=["OneHot", "Mod of integers", "fmod", "Gemm", "HammingWindow"],
)
def test_a_use_that_a_revision_did_not_change_is_lowered(tmp_path, model, opset, feed, right):
    old, causes = lowered(model, opset, tmp_path)
    assert (causes, old.opset_import[0].version) == ([], opset)
    onnx.checker.check_model(onnx.shape_inference.infer_shapes(old))
    np.testing.assert_allclose(ReferenceEvaluator(old).run(None, feed)[0], right, rtol=1e-5)


@pytest.mark.parametrize(
    ("model", "opset", "cause"),
    [
        (one_hot("at = Neg(i)"), 10, "a negative index selects no class there"),
        (mod("float", 0), 27, "it needs fmod=1 for floats there"),
        (gemm("4,2,3"), 28, "it takes only matrices there"),
        (hamming(""), 28, "it has other coefficients there"),
    ],
    ids=["OneHot", "Mod", "Gemm", "HammingWindow"],
)
def test_a_use_that_only_the_revision_allows_is_not_lowered(tmp_path, model, opset, cause):
    assert lowered(model, opset, tmp_path)[1] == [cause]


def test_a_transposed_convolution_that_is_longer_than_its_windows_pads_its_output(fix):
    graph = "(float[1,1,4] x) => (y) { y = ConvTranspose<strides=[2], output_shape=[10]>(x, w) }"
    model = parsed(graph, w=(1, 1, 3))
    result = fix(model, up_to(10))
    assert_same(model, result)
    assert attributes(result, "ConvTranspose") == {"strides": [2], "pads": [0, 0], "output_padding": [1]}
