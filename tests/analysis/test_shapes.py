import numpy as np
import pytest
from onnx import helper

from tests.support.builders import graph, model, parsed, tensor, value, weight
from tests.support.checked import codes, finding, shape_of, value_named
from tests.support.runtime import compare_with_runtime, run_everything


def ints(**arrays):
    return [tensor(name, values, "int64") for name, values in arrays.items()]


def test_shapes_follow_shape_arithmetic_at_the_given_dims(report_of):
    proto = parsed(
        """g (float[batch, steps, 12] x) => (float[?, ?, ?] y) {
            shape = Shape(x)
            lead = Slice(shape, zero, two)
            rows = ReduceProd(lead)
            target = Concat<axis = 0>(rows, rest)
            y = Reshape(x, target)
        }""",
        *ints(zero=[0], two=[2], rest=[3, -1]),
    )
    report = report_of(proto, {"steps": 7})
    assert shape_of(report, "y") == [7, 3, 4]
    assert (report.summary.dims, report.summary.assumed_dims) == ({"batch": 1, "steps": 7}, ["batch"])
    assert (value_named(report, "target").constant, value_named(report, "y").static) == (
        "when_fixed",
        "when_fixed",
    )


def test_a_given_shape_binds_names_unnamed_sizes_and_unknown_ranks(report_of):
    inputs = [value("image", ["n", 3, None]), value("mask", ["n", "n + 2*m", "m"]), value("free", None)]
    nodes = [helper.make_node("Relu", [each.name], [f"{each.name}_out"]) for each in inputs]
    proto = model(graph(nodes, inputs, [value(node.output[0], None) for node in nodes]))
    report = report_of(proto, {"m": 5}, shapes={"image": [4, 3, 9], "free": [2, 6]})
    assert [node.outputs[0].shape for node in report.nodes] == [[4, 3, 9], [4, 14, 5], [2, 6]]
    assert (report.summary.dims["image[2]"], report.summary.assumed_dims) == (9, [])


@pytest.mark.parametrize("given", [{"dims": {"btach": 2}}, {"shapes": {"y": [1]}}, {"shapes": {"x": [2, 4]}}])
def test_a_size_that_the_model_lacks_is_a_finding_that_lists_its_own(report_of, given):
    report = report_of(parsed("g (float[batch, 3] x) => (float[batch, 3] y) { y = Relu(x) }"), **given)
    assert "'batch'" in finding(report, "unknown_dim").message
    assert shape_of(report, "y") == [1, 3]


def test_an_unknown_operator_costs_only_what_depends_on_it(report_of):
    text = """g (float[2, 4] x) => (float[?, ?] lost, float[?, ?] kept) {
        odd = own.Odd(x)
        lost = MatMul(odd, w)
        kept = MatMul(x, w)
    }"""
    proto = parsed(text, weight("w", 4, 3), imports=', "own" : 1')
    report = report_of(proto)
    assert (shape_of(report, "odd"), shape_of(report, "kept")) == (None, [2, 3])
    assert (report.summary.macs, report.summary.macs_complete) == (2 * 4 * 3, False)
    assert [(gap.op_type, gap.reason) for gap in report.structure.shapes.gaps] == [
        ("Odd", "unknown_operator")
    ]

    proto.graph.value_info.append(value("odd", [5, 4]))
    assert report_of(proto).summary.macs == (5 + 2) * 4 * 3


def test_stale_value_info_is_reported_and_not_believed(report_of):
    proto = parsed("g (float[batch, 3] x) => (int64[2, ?] y) { h = Relu(x) y = NonZero(h) }")
    proto.graph.value_info.extend([value("h", [1, 3])])
    proto.graph.output[0].type.tensor_type.shape.dim[1].dim_value = 3
    report = report_of(proto, {"batch": 8})
    assert (shape_of(report, "h"), shape_of(report, "y")) == ([8, 3], [2, None])
    assert [place.name for place in finding(report, "shape_mismatch").places] == ["h"]


def test_known_sizes_are_carried_past_a_data_dependent_one(report_of):
    proto = parsed(
        """g (float[10, 8] x, bool[10] keep) => (float[?, 2, 4] y, float[8] z) {
            [select] rows = Compress<axis = 0>(x, keep)
            shape = Shape(rows)
            count = Gather(shape, zero)
            width = Gather(shape, one)
            half = Div(width, two)
            target = Concat<axis = 0>(count, two, half)
            y = Reshape(rows, target)
            z = ConstantOfShape(width)
        }""",
        *ints(zero=[0], one=[1], two=[2]),
    )
    report = report_of(proto)
    assert (shape_of(report, "y"), shape_of(report, "z")) == ([None, 2, 4], [8])
    assert [(gap.node, gap.reason) for gap in report.structure.shapes.gaps] == [("select", "data_dependent")]
    assert not report.summary.peak_activation_complete


def test_a_shape_that_depends_on_a_large_constant_is_computed(report_of):
    text = """g (float[steps] x) => (int64[1, ?] positions) {
        shape = Shape(x)
        ones = ConstantOfShape<value = int64[1] {1}>(shape)
        positions = NonZero(ones)
    }"""
    report = report_of(parsed(text), {"steps": 5000})
    assert (shape_of(report, "positions"), report.structure.shapes.gaps) == ([1, 5000], [])


def test_items_of_a_sequence_keep_their_own_shapes(report_of):
    proto = parsed(
        """g (float[7, 4] x) => (float[?, 4] last, float[?, 4] joined) {
            parts = SplitToSequence(x, three)
            last = SequenceAt(parts, minus)
            fewer = SequenceErase(parts, zero)
            more = SequenceInsert(fewer, x)
            joined = ConcatFromSequence<axis = 0>(more)
        }""",
        *ints(three=3, minus=-1, zero=0),
    )
    report = report_of(proto)
    assert compare_with_runtime(report, run_everything(proto)) == ([], [])
    assert value_named(report, "parts").dtype == "seq(float32)"


def test_a_node_that_cannot_run_is_an_error_unless_dims_were_assumed(report_of):
    proto = parsed("g (float[n, k] x) => (float[n, 3] y) { y = MatMul(x, w) }", weight("w", 4, 3))
    assert codes(report_of(proto)) == {"assumed_dims_unfit"}
    assert codes(report_of(proto, {"n": 1, "k": 5})) == {"shape_error"}
    assert codes(report_of(proto, {"n": 1, "k": 4})) == set()


def test_negative_axes_work_at_opsets_that_did_not_yet_define_them(report_of):
    text = """g (float[2, 3] x) => (float[?, ?] a, float[?, ?] b) {
        wide = Concat<axis = -1>(x, x)
        deep = Unsqueeze<axes = [-1]>(wide)
        flat = Squeeze<axes = [-1]>(deep)
        a, b = Split<axis = -1, split = [1, 5]>(flat)
    }"""
    proto = parsed(text, opset=9)
    assert compare_with_runtime(report_of(proto), run_everything(proto)) == ([], [])


def windowed_node(rng):
    op_type = rng.choice(["Conv", "ConvTranspose", "MaxPool", "AveragePool", "LpPool", "Resize", "Slice"])
    if op_type == "Resize":
        scales = [1, 1, *rng.choice([0.3, 0.7, 1.1, 1 / 3, 2.6, 0.6], 2)]
        return helper.make_node(op_type, ["x", "", "s"], ["y"]), [tensor("s", scales, "float32")]
    if op_type == "Slice":
        bounds = ints(
            a=rng.integers(-25, 25, 2),
            b=rng.choice([-(2**63), -30, -3, 0, 4, 30], 2),
            c=[2, -1],
            d=rng.choice([-3, -1, 1, 2], 2),
        )
        return helper.make_node(op_type, ["x", "a", "b", "c", "d"], ["y"]), bounds
    kernel = rng.integers(1, 4, 2)
    attributes = {"kernel_shape": kernel, "strides": rng.integers(1, 4, 2)}
    if rng.random() < 0.7:
        attributes["pads"] = rng.integers(0, [*kernel, *kernel])
    else:
        attributes["auto_pad"] = str(rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"]))
        attributes["strides"] = np.minimum(
            attributes["strides"], kernel
        )  # The runtime refuses negative padding.
    if "Pool" in op_type:
        return helper.make_node(op_type, ["x"], ["y"], ceil_mode=int(rng.integers(2)), **attributes), []
    return helper.make_node(op_type, ["x", "w"], ["y"], **attributes), [weight("w", 2, 2, *kernel)]


@pytest.mark.parametrize("opset", [18, 22])
def test_rounding_in_windows_and_scales_agrees_with_the_runtime(report_of, opset):
    rng = np.random.default_rng(opset)
    wrong = []
    for _ in range(300):
        node, stored = windowed_node(rng)
        shape = [1, 2, *map(int, rng.integers(4, 21, 2))]
        proto = model(graph([node], [value("x", shape)], [value("y", None)], stored), {"": opset}, 10)
        if (differences := compare_with_runtime(report_of(proto), run_everything(proto))) != ([], []):
            wrong.append((helper.printable_node(node), shape, differences))
    assert wrong == []
