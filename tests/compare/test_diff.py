"""What counts as a change, on small models written out."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from onnxray.analysis import analyze
from onnxray.compare import diff
from onnxray.compare.matching.growth import fingerprints
from onnxray.compare.matching.side import Side
from onnxray.compare.records import Change
from tests.compare.reports import diff_of, model_of, node_edits, report_of, weight_edits
from tests.support.cases import CASES
from tests.support.scramble import scrambled

NO_NODES = ([], [], [])


def graph(body, weights="", signature="(float[2,3] x) => (float[2,3] y)"):
    return f"g {signature} {f'<{weights}>' if weights else ''} {{ {body} }}"


def dense(weight):
    model = model_of(graph("y = MatMul(x, w)", signature="(float[N,64] x) => (float[N,?] y)"))
    model.graph.initializer.append(numpy_helper.from_array(weight, "w"))
    return model


WEIGHT = np.random.default_rng(0).standard_normal((64, 32)).astype(np.float32)
BIAS = "float[3] b = {1, 2, 3}"
IMAGE = "(float[1,1,4,4] x) => (float[1,1,?,?] y)"
KERNEL = "float[1,1,2,2] w = {1, 2, 3, 4}"
LONG = ", ".join(map(str, range(20)))
WIDE = "(float[20] x) => (float[20] y)"
SAME = {
    "constant or initializer": (
        graph("y = Add(x, b)", BIAS),
        graph("b = Constant <value = float[3] {1, 2, 3}> () y = Add(x, b)"),
    ),
    "constant as a list": (
        graph("y = Reshape(x, s)", "int64[2] s = {2, 3}"),
        graph("s = Constant <value_ints = [2, 3]> () y = Reshape(x, s)"),
    ),
    "constant as a long list": (
        graph("y = Gather(x, i)", f"int64[20] i = {{{LONG}}}", WIDE),
        graph(f"i = Constant <value_ints = [{LONG}]> () y = Gather(x, i)", "", WIDE),
    ),
    "shared or stored twice": (
        graph("a = Add(x, b) y = Mul(a, b)", BIAS),
        graph("a = Add(x, b) y = Mul(a, c)", f"{BIAS}, float[3] c = {{1, 2, 3}}"),
    ),
    "default spelled out": (graph("y = LeakyRelu(x)"), graph("y = LeakyRelu <alpha = 0.01> (x)")),
    "defaults given in prose": (
        graph("y = Conv(x, w)", KERNEL, IMAGE),
        graph(
            "y = Conv <strides = [1, 1], pads = [0, 0, 0, 0], kernel_shape = [2, 2]> (x, w)", KERNEL, IMAGE
        ),
    ),
    "omitted optional inputs": (graph("y = Clip(x)"), graph('y = Clip(x, "", "")')),
    "dim renamed": (
        graph("y = Relu(x)", signature="(float[N] x) => (float[N] y)"),
        graph("y = Relu(x)", signature="(float[batch] x) => (float[batch] y)"),
    ),
}


@pytest.mark.parametrize("case", SAME)
def test_another_spelling_is_identical(case):
    first, second = SAME[case]
    assert diff_of(first, second).identical
    assert diff_of(second, first).identical


def test_storage_is_no_change(tmp_path):
    typed = dense(WEIGHT)
    typed.graph.initializer[0].CopyFrom(
        helper.make_tensor("w", TensorProto.FLOAT, WEIGHT.shape, WEIGHT.ravel())
    )
    onnx.save(dense(WEIGHT), tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    assert diff(report_of(typed), analyze(tmp_path / "m.onnx")).identical


def test_weights_that_could_not_be_read_are_not_called_equal(tmp_path):
    onnx.save(dense(WEIGHT), tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    (tmp_path / "m.data").unlink()
    changes = diff(analyze(tmp_path / "m.onnx"), analyze(tmp_path / "m.onnx"))
    assert not changes.identical
    assert (len(changes.weights.unknown), changes.weights.unchanged, changes.weights.changed) == (1, 0, [])
    assert "could not be read" in changes.warnings[0]


def test_other_dims_are_a_warning_and_no_change():
    model = model_of(graph("s = Shape(x) y = Reshape(x, s)", signature="(float[N,3] x) => (float[N,3] y)"))
    changes = diff(report_of(model, {"N": 2}), report_of(model, {"N": 8}))
    assert changes.identical
    assert 'axis 0 of "x" is 2 in the base and 8 in the head' in changes.warnings[0]


def test_an_attribute_changes_from_its_default():
    [node] = diff_of(graph("y = Softmax(x)"), graph("y = Softmax <axis = 0> (x)")).nodes.changed
    assert node.attributes == {"axis": Change(-1, 0)}


def test_a_reshape_target_is_an_attribute():
    base, head = (graph("y = Reshape(x, s)", f"int64[2] s = {{{size}, 3}}") for size in (-1, -2))
    changes = diff_of(base, head)
    assert changes.nodes.changed[0].attributes == {"shape": Change([-1, 3], [-2, 3])}
    assert weight_edits(changes) == (0, 0, 0)


def test_swapped_operands_are_rewired():
    changes = diff_of(*(graph(f"a = Relu(x) b = Tanh(x) y = Sub({order})") for order in ("a, b", "b, a")))
    assert node_edits(changes) == ([], [], ["Sub"])
    assert set(changes.nodes.changed[0].rewired) == {"input 0", "input 1"}


def test_an_inserted_node_does_not_hide_a_rewiring():
    base = graph("a = Relu(x) b = Tanh(x) c = Sub(a, b) y = Mul(c, a)")
    head = graph("a = Relu(x) b = Tanh(x) c = Sub(a, b) n = Neg(b) y = Mul(c, n)")
    assert node_edits(diff_of(base, head)) == (["Neg"], [], ["Mul"])


def test_swapped_outputs_are_a_change():
    signature = "(float[2] x) => (float[2] y, float[2] z)"
    changes = diff_of(
        graph("y = Relu(x) z = Tanh(x)", "", signature), graph("z = Relu(x) y = Tanh(x)", "", signature)
    )
    assert not changes.identical
    assert [change.code for change in changes.interface] == ["output_rewired"] * 2


def test_swapped_branches_are_a_change():
    branch = " = b () => (float[2] a) {{ a = {}(x) }}"
    branches = f"then_branch{branch}, else_branch{branch}"
    base, head = (
        graph(f"y = If <{branches.format(*ops)}> (c)", signature="(float[2] x, bool c) => (float[2] y)")
        for ops in (("Relu", "Tanh"), ("Tanh", "Relu"))
    )
    assert not diff_of(base, head).identical


def test_another_operator_is_one_removed_and_one_added():
    changes = diff_of(*(graph(f"a = Abs(x) b = {op}(a) y = Neg(b)") for op in ("Relu", "Tanh")))
    assert node_edits(changes) == (["Tanh"], ["Relu"], [])
    assert changes.nodes.unchanged == 2
    assert {change.op_type: change.count.delta for change in changes.operators} == {"Relu": -1, "Tanh": 1}


def with_function(alpha):
    function = f'<domain: "local", opset_import: ["": 17]> F (p) => (q) {{ q = Elu <alpha = {alpha}> (p) }}'
    return model_of(f"{graph('a = Abs(x) y = local.F(a)')} {function}", imports=', "local": 1')


def test_a_function_is_compared_by_its_body():
    assert diff_of(with_function(0.5), scrambled(with_function(0.5))).identical
    [node] = diff_of(with_function(0.5), scrambled(with_function(2.5))).nodes.changed
    assert (node.op_type, node.attributes) == ("Elu", {"alpha": Change(0.5, 2.5)})


def test_another_opset_is_a_change_but_its_new_defaults_are_not():
    text = graph("y = Reshape(x, s)", "int64[2] s = {2, 3}")
    changes = diff_of(model_of(text, opset=13), model_of(text, opset=17))
    assert not changes.identical
    assert node_edits(changes) == NO_NODES
    assert changes.headline == "Same architecture; no weight changed; opset 13 → 17."


def test_metadata_is_reported_but_is_no_change():
    head = dense(WEIGHT)
    helper.set_model_props(head, {"epoch": "9"})
    changes = diff_of(dense(WEIGHT), head)
    assert changes.identical
    assert changes.metadata == {"properties.epoch": Change(None, "9")}


def test_how_far_a_weight_moved():
    noise = np.random.default_rng(1).standard_normal(WEIGHT.shape).astype(np.float32) / 10
    changes = diff_of(dense(WEIGHT), dense(WEIGHT + noise))
    [weight] = changes.weights.changed
    assert changes.headline == "Same architecture; 1 of 1 weight changed."
    assert (weight.aspects, weight.head.node_ids) == (["values"], [0])
    assert weight.distance == pytest.approx(np.linalg.norm(noise) / np.linalg.norm(WEIGHT), rel=0.3)


def test_a_change_that_the_sample_missed_has_no_distance():
    nudged = WEIGHT.copy()
    nudged[0, 0] += 1
    [weight] = diff_of(dense(WEIGHT), dense(nudged)).weights.changed
    assert weight.distance is None


def test_a_reshaped_weight():
    changes = diff_of(dense(WEIGHT), dense(WEIGHT[:, :16]))
    assert [weight.aspects for weight in changes.weights.changed] == [["shape"]]
    assert changes.summary.macs.delta == -64 * 16
    assert [change.code for change in changes.breaking] == ["output_reshaped"]


def test_a_weight_is_followed_through_an_inserted_cast():
    head = dense(WEIGHT.astype(np.float16))
    head.graph.node[0].input[1] = "wide"
    head.graph.node.insert(0, helper.make_node("Cast", ["w"], ["wide"], to=TensorProto.FLOAT))
    changes = diff_of(dense(WEIGHT), scrambled(head))
    assert node_edits(changes) == (["Cast"], [], [])
    assert weight_edits(changes) == (0, 0, 1)
    assert changes.weights.changed[0].distance < 2**-11


def test_findings_and_targets_that_a_change_brings():
    head = model_of(graph("y = com.acme.Warp(x)"), imports=', "com.acme": 1')
    changes = diff_of(graph("y = Relu(x)"), head)
    assert "custom_operator" in [finding.code for finding in changes.findings.added]
    assert ("ort-cpu-1.20", "runs") in [(change.target, change.base) for change in changes.compatibility]


BASE_SIGNATURE = "(float[N,3] a, float[1] b) => (float[N,3] y, float[1] z)"


@pytest.mark.parametrize(
    ("edit", "breaking", "harmless"),
    [
        (("float[1] b", "float[1] b, int64 c"), ["input_added"], []),
        ((", float[1] b", ""), ["input_removed"], []),
        (("float[1] b", "float[1] c"), ["input_renamed"], []),
        (("float[1] b", "double[1] b"), ["input_retyped"], []),
        (("float[N,3] a", "float[1,3] a"), ["input_narrowed"], []),
        (("float[1] b", "float[1,1] b"), ["input_narrowed"], []),
        (("float[1] b", "float[M] b"), [], ["input_widened"]),
        (("float[N,3] a, float[1] b", "float[1] b, float[N,3] a"), [], ["input_reordered"]),
        (("float[N,3] y, ", ""), ["output_removed"], []),
        (("float[1] z", "float[1] w"), ["output_renamed"], []),
        (("float[N,3] y, float[1] z", "float[1] z, float[N,3] y"), ["output_reordered"] * 2, []),
        (("float[1] z", "double[1] z"), ["output_retyped"], []),
        (("float[1] z", "float[2] z"), ["output_reshaped"], []),
        (("float[1] z", "float[1] z, float[1] w"), [], ["output_added"]),
    ],
)
def test_what_breaks_a_caller(edit, breaking, harmless):
    def model(signature):
        body = "y = Relu(a) z = RandomNormal <shape = [1]> () w = RandomUniform <shape = [1]> ()"
        return graph(body, signature=signature)

    changes = diff_of(model(BASE_SIGNATURE), model(BASE_SIGNATURE.replace(*edit)))
    assert not changes.identical
    assert [change.code for change in changes.breaking] == breaking
    assert [change.code for change in changes.interface if change.code != "output_rewired"] == harmless


def test_a_renamed_input_changes_no_node():
    base, head = (
        graph(f"y = Relu({x})", signature=f"(float[2] {x}) => (float[2] y)") for x in ("x", "image")
    )
    assert node_edits(diff_of(base, head)) == NO_NODES


@pytest.mark.parametrize("head_batch", [1, 8])
def test_operators_match_across_quantize_and_dequantize(head_batch):
    """Look-alike convolutions, with the activations folded away as a static quantizer leaves them."""
    plain, quantized, plain_weights, quantized_weights = [], [], [], []
    for n in range(5):
        plain.append(f"c{n} = Conv(h{n}, w{n}) h{n + 1} = Relu(c{n})")
        plain_weights.append(f"float[1,1,1,1] w{n} = {{{n + 1}}}")
        quantized.append(
            f"q{n} = QuantizeLinear(h{n}, s) d{n} = DequantizeLinear(q{n}, s) "
            f"v{n} = DequantizeLinear(w{n}, s) h{n + 1} = Conv(d{n}, v{n})"
        )
        quantized_weights.append(f"int8[1,1,1,1] w{n} = {{{n + 1}}}")
    signature = "(float[N,1,4,4] h0) => (float[N,1,4,4] h5)"
    base = graph(" ".join(plain), ", ".join(plain_weights), signature)
    head = model_of(graph(" ".join(quantized), ", ".join([*quantized_weights, "float s = {1}"]), signature))
    changes = diff(report_of(base), report_of(scrambled(head), {"N": head_batch}))
    added, removed, changed = node_edits(changes)
    assert (len(added), removed, changed) == (15, ["Relu"] * 5, [])
    assert [weight.aspects for weight in changes.weights.changed] == [["dtype"]] * 5


@pytest.mark.parametrize("name", [name for name in CASES if "error.code" not in CASES[name]().expect])
def test_an_awkward_file_compares(name, tmp_path):
    report = analyze(CASES[name]().write(tmp_path))
    assert diff(report, report).identical == all(tensor.hash for tensor in report.tensors)
    assert not diff(report, report_of(dense(WEIGHT))).identical


def test_fingerprints_tell_swapped_operands_apart():
    """A sum of plain tuple hashes often cannot, and matches then depend on the process's hash seed."""
    for seed in range(40):
        sides = []
        for operands in ("a, b", "b, a"):
            nodes = f"a = LeakyRelu<alpha={seed}.0>(x) b = Tanh(x) y = Sub({operands})"
            sides.append(Side(report_of(f"g (float[2] x) => (float[2] y) {{ {nodes} }}"), {}, {}, {}))
        base, head = (fingerprints(side, [vertex.form for vertex in side.vertices]) for side in sides)
        assert base.above[-1] != head.above[-1]
        assert base.below[0] != head.below[0]


def test_other_sizes_are_noticed_when_an_input_and_its_dimension_are_renamed():
    base = report_of("g (float[n, 2] x) => (float[n, 2] y) { y = Relu(x) }", {"n": 3})
    renamed = "g (float[rows, 2] image) => (float[rows, 2] y) { y = Relu(image) }"
    [warning] = diff(base, report_of(renamed, {"rows": 5})).warnings
    assert 'axis 0 of "image" is 3 in the base and 5 in the head' in warning
    assert diff(base, report_of(renamed, {"rows": 3})).warnings == []
