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


def test_sizes_that_were_quantized_still_give_a_shape(report_of):
    text = """g (float[24] x) => (float[?, ?] y) <float[2] sizes = {4.1, 200}, float s = {0.5}, uint8 z = {243}> {
        q = QuantizeLinear(sizes, s, z)
        d = DequantizeLinear(q, s, z)
        shape = Cast<to = 7>(d)
        y = Reshape(x, shape)
    }"""
    # 4.1 is 8 steps of 0.5, and 200 saturates at the 12 steps that are left.
    assert shape_of(report_of(parsed(text)), "y") == [4, 6]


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
    wide_kernel = parsed(
        "g (float[1, 1, k] x) => (float[1, 1, m] y) { y = Conv(x, w) }", weight("w", 1, 1, 20_000)
    )
    assert codes(report_of(wide_kernel)) == {"assumed_dims_unfit"}
    assert codes(report_of(proto, {"n": 1, "k": 5})) == {"shape_error"}
    assert codes(report_of(proto, {"n": 1, "k": 4})) == set()


@pytest.mark.parametrize(
    ("body", "stored"),
    [
        ("y = Conv(x, w)", weight("w", 4, 5, 1, 1)),
        ("y = Add(x, w)", tensor("w", 1, "float16")),
        ("y = MatMul(x, w)", weight("w", 7, 4)),
        ("y = com.microsoft.MatMulNBits<K = 16, N = 1>(x, w, w)", weight("w", 1)),
    ],
)
def test_a_node_that_fails_at_any_size_is_an_error_although_the_batch_is_assumed(report_of, body, stored):
    text = f"g (float[batch, 3, 8, 8] x) => (float[?, ?, ?, ?] y) {{ {body} }}"
    assert codes(report_of(parsed(text, stored, imports=', "com.microsoft" : 1'))) == {"shape_error"}


def test_a_model_that_works_at_no_assumed_size_gives_no_figures(report_of):
    text = "g (float[1, 3, h, w] x) => (float[1, 4, ?, ?] y) { y = Conv<dilations = [99, 99]>(x, k) }"
    report = report_of(parsed(text, weight("k", 4, 3, 16, 16)))
    assert (codes(report), report.summary.macs, report.summary.macs_complete) == (
        {"assumed_dims_unfit"},
        None,
        False,
    )


@pytest.mark.parametrize(
    ("inputs", "body", "stored", "opset"),
    [
        ("float[1, 2, 3] x", 'y = Einsum<equation = "bij,bjk->bik">(x, w)', [weight("w", 4, 3, 5)], 18),
        ("float[1, 1, 10, 10] x", "y = Upsample<scales = [1.0, 1.0, 1.3, 2.0]>(x)", [], 7),
        (
            "float[1, 1, 5] x",
            'y = ConvTranspose<auto_pad = "SAME_UPPER", strides = [2], output_padding = [1]>(x, w)',
            [weight("w", 1, 1, 3)],
            18,
        ),
        ("float[5] x", "y = Slice(x, a, b, c, a)", ints(a=[-1], b=[2**63 - 1], c=[0]), 18),
        ("float[5, 4] x", "y = Slice<starts = [-3], ends = [99], axes = [-1]>(x)", [], 9),
        ("float[1, 3, 1] x", "y = Squeeze(x, none)", ints(none=[]), 18),
    ],
)
def test_where_onnx_and_the_runtime_disagree_the_runtime_is_followed(report_of, inputs, body, stored, opset):
    proto = parsed(f"g ({inputs}) => (float y) {{ {body} }}", *stored, opset=opset)
    proto.graph.output[0].type.tensor_type.ClearField("shape")
    assert compare_with_runtime(report_of(proto), run_everything(proto)) == ([], [])


def test_resizing_to_sizes_that_nothing_is_known_of_is_no_error(report_of):
    text = """g (float[1, 3, 4, 4] x) => (float[?, ?, ?, ?] y) {
        odd = own.Odd(x) sizes = Shape(odd) y = Resize(x, none, none, sizes)
    }"""
    report = report_of(parsed(text, tensor("none", [], "float32"), opset=11, imports=', "own" : 1'))
    assert (codes(report), shape_of(report, "y")) == ({"custom_operator"}, [None] * 4)


def test_dims_reach_into_optional_inputs_and_placeholder_names_are_not_shared(report_of):
    text = "g (optional(float[n, 2]) maybe, float[a, a] x) => (float[?, ?] y, float[a, a] z)"
    proto = parsed(text + "{ y = OptionalGetElement(maybe) z = Relu(x) }")
    for port in (proto.graph.input[1], proto.graph.output[1]):
        for dim in port.type.tensor_type.shape.dim:
            dim.dim_param = "-1"
    report = report_of(proto, {"n": 5, "x[1]": 3})
    assert (shape_of(report, "y"), shape_of(report, "z"), codes(report)) == ([5, 2], [1, 3], set())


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
        # The runtime refuses negative padding.
        attributes["strides"] = np.minimum(attributes["strides"], kernel)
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
