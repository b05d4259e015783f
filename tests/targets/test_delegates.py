"""Shares, partitions and quantized units. The expected figures are counted from the graphs."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization

from onnxray.targets import placement_text
from tests.targets.models import blamed, judge, write

DELEGATE = "{kind: delegate, ops: [MatMul, Relu, Add]}"


def test_shares_partitions_and_cuts(tmp_path):
    graph = """(float[1,4] x) => (float[1,2] y) {
        a = Sin(x)  b = MatMul(a, v)  c = Erf(b)  d = Relu(c)  e = Gemm(d, w)  y = Cos(e)
    }"""
    result = judge(write(tmp_path, graph, weights={"v": (4, 8), "w": (8, 2)}), DELEGATE)
    assert (result.verdict, result.partitions, result.cut_node_ids) == ("partial", 2, [2])
    assert (result.node_share, result.macs_share) == (2 / 6, 32 / (32 + 16))
    assert result.issues[0].op_type == "Gemm"  # The costliest comes first.
    assert {issue.op_type for issue in result.issues if issue.cut_count} == {"Erf"}


@pytest.mark.parametrize(
    ("body", "partitions"),
    [
        ("a = Relu(x)  b = Erf(x)  y = Add(a, b)", 1),  # The CPU's node can run first.
        ("a = Relu(x)  b = Erf(a)  y = Add(a, b)", 2),
        ("a = Relu(x)  b = Erf(a)  c = Sin(a)  y = Add(b, c)", 2),
        ("a = Relu(x)  b = Identity(a)  k = Erf(w)  y = Add(b, k)", 1),
        ("a = Relu(x)  b = local.F(a)  y = Relu(b)", 2),
        (
            "a = Relu(x)  y = If <then_branch = t () => (p) { p = Relu(a) },"
            "else_branch = e () => (q) { q = Erf(a) }> (c0)",
            1,
        ),
        ("y = Erf(x)", 0),
    ],
)
def test_partition_counts(tmp_path, body, partitions):
    function = '<domain: "local", opset_import: ["": 17]> F (i) => (o) { j = Relu(i)  o = Erf(j) }'
    graph = f"(float[2] x, bool c0) => (float[2] y) {{ {body} }} {function}"
    path = write(tmp_path, graph, imports=', "local": 1', weights={"w": (2,)})
    assert judge(path, DELEGATE).partitions == partitions


def test_the_same_figures_with_fixed_shapes(tmp_path):
    graph = "(float[{0},4] x) => (float[{0},8] y) {{ a = MatMul(x, w)  b = Erf(a)  y = Relu(b) }}"
    free = judge(write(tmp_path, graph.format("N"), weights={"w": (4, 8)}), "ort-nnapi")
    fixed = judge(write(tmp_path, graph.format(1), weights={"w": (4, 8)}), "ort-nnapi")
    assert (free.verdict, free.node_share, free.macs_share, free.partitions) == ("partial", 0, 0, 0)
    assert [(issue.code, issue.node_ids) for issue in free.issues] == [
        ("dynamic_shape", [0, 2]),
        ("operator", [1]),
    ]
    for placement in (free.if_fixed, fixed):
        assert (placement.node_share, placement.macs_share, placement.partitions) == (2 / 3, 1, 2)


def test_a_node_that_the_cpu_cannot_run_blocks_unless_the_delegate_takes_it(tmp_path):
    path = write(tmp_path, "(bfloat16[2,2] x) => (bfloat16[2,2] y) { y = MatMul(x, x) }")
    assert [judge(path, id).verdict for id in ("ort-cpu-1.30", "ort-nnapi", "ort-cuda")] == [
        "blocked",
        "blocked",
        "runs",
    ]


def test_a_function_is_expanded_only_where_the_cpu_has_no_kernel_either(tmp_path):
    swish = write(tmp_path, "(float[2] x) => (float[2] y) { y = HardSwish(x) }")
    assert judge(swish, "ort-coreml").verdict == "runs"  # As HardSigmoid and Mul.
    assert judge(swish, "ort-nnapi").verdict == "partial"
    softmax = write(tmp_path, "(float[2] x) => (float[2] y) { y = Softmax(x) }")
    assert judge(softmax, "{kind: delegate, ops: [ReduceMax, Sub, Exp, ReduceSum, Div]}").verdict == "partial"


def test_outside_its_opsets_a_delegate_leaves_all_to_the_cpu(tmp_path):
    path = write(tmp_path, "(float[2] x) => (float[2] y) { y = Relu(x) }")
    result = judge(path, "{kind: delegate, opset_range: [11, 13], ops: [Relu]}")
    assert (result.verdict, result.node_share, result.issues[0].code) == ("partial", 0, "opset_range")


def test_xnnpack_takes_an_activation_only_fused(tmp_path):
    graph = """(float[1,2,4,4] x) => (float[1,2,4,4] y) {
        a = Conv(x, w)  b = BatchNormalization(a, p, p, p, p)  c = Relu(b)  d = Add(c, x)  y = Relu(d)
    }"""
    result = judge(write(tmp_path, graph, weights={"w": (2, 2, 1, 1), "p": (2,)}), "ort-xnnpack")
    assert (result.node_share, sorted(issue.node_id for issue in result.issues)) == (2 / 4, [3, 4])


class _Samples(quantization.CalibrationDataReader):
    def __init__(self):
        self._samples = iter([{"x": np.linspace(-1, 1, 128, dtype=np.float32).reshape(1, 2, 8, 8)}])

    def get_next(self):
        return next(self._samples, None)


def _quantized(folder, activations, **options):
    graph = "(float[1,2,8,8] x) => (float[1,32,4,4] y) { a = Conv(x, v)  y = Conv(a, w) }"
    source = write(folder, graph, weights={"v": (32, 2, 3, 3), "w": (32, 32, 3, 3)})
    quantization.quantize_static(
        source, folder / "qdq.onnx", _Samples(), activation_type=activations, **options
    )
    return folder / "qdq.onnx"


def test_a_qdq_group_is_one_unit_where_the_target_makes_it_one(tmp_path):
    path = _quantized(tmp_path, quantization.QuantType.QUInt8)
    assert judge(path, "ort-nnapi").verdict == "runs"
    # Left: the first QuantizeLinear, two units, the last DequantizeLinear.
    xnnpack = judge(path, "ort-xnnpack")
    assert (xnnpack.node_share, xnnpack.macs_share, xnnpack.partitions) == (2 / 4, 1, 1)
    coreml = judge(path, "ort-coreml-nn")
    assert (coreml.macs_share, coreml.issues[0].code) == (0, "constant_input")


def test_nnapi_takes_only_unsigned_activations(tmp_path):
    result = judge(_quantized(tmp_path, quantization.QuantType.QInt8), "ort-nnapi")
    assert (result.node_share, result.issues[0].reason) == (
        0,
        "Conv is not supported with input 0 quantized as int8.",
    )
    assert all("uint8" in issue.advice for issue in result.issues)


@pytest.mark.parametrize(
    ("activation", "scale", "zero_point", "is_unit"),
    [
        ("Relu(c)", 0.1, 0, True),
        ("Relu(c)", 0.1, 128, False),  # Negative values would pass the quantizer.
        ("Clip(c, low, high)", 6 / 255, 0, True),
        ("Clip(c, low, high)", 0.01, 0, True),
        ("Clip(c, low, high)", 0.1, 0, False),  # The range ends at 25.5.
        ("Clip(c, low, high)", 0.01, 1, False),
    ],
)
def test_a_redundant_activation_is_part_of_the_unit(tmp_path, activation, scale, zero_point, is_unit):
    graph = f"""(uint8[1,1,2,2] x) => (uint8[1,1,2,2] y) <float s = {{0.5}}, uint8 z = {{0}},
        uint8[1,1,1,1] q = {{3}}, float low = {{0}}, float high = {{6}},
        float scale = {{{scale}}}, uint8 zero = {{{zero_point}}}> {{
        a = DequantizeLinear(x, s, z)  w = DequantizeLinear(q, s, z)  c = Conv(a, w)
        r = {activation}  y = QuantizeLinear(r, scale, zero) }}"""
    path = write(tmp_path, graph)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    onnxruntime.InferenceSession(path, options)
    optimised = [node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node]
    assert (optimised == ["QLinearConv"]) == is_unit
    for target in ("ort-nnapi", "ort-xnnpack"):
        result = judge(path, target)
        assert (result.verdict, result.node_total) == (("runs", 1) if is_unit else ("partial", 5))
        assert is_unit or "within its bounds" in result.issues[0].advice


def test_tensorrt_needs_zero_points_of_zero(tmp_path):
    symmetric = {"per_channel": True, "extra_options": {"ActivationSymmetric": True}}
    assert (
        judge(_quantized(tmp_path, quantization.QuantType.QInt8, **symmetric), "tensorrt").verdict == "runs"
    )
    result = judge(_quantized(tmp_path, quantization.QuantType.QInt8), "tensorrt")
    assert (result.verdict, set(blamed(result))) == ("blocked", {"QuantizeLinear", "DequantizeLinear"})
    assert "symmetrically" in result.issues[0].advice


def test_a_summary_of_a_delegate_names_its_partitions(tmp_path):
    graph = "(float[1,8] x) => (float[1,8] y) { a = MatMul(x, w)  b = Erf(a)  y = MatMul(b, w) }"
    path = write(tmp_path, graph, weights={"w": (8, 8)})
    texts = [placement_text(judge(path, f"kind: delegate\nops: [{ops}]")) for ops in ("MatMul", "Relu")]
    assert texts == ["100% of MACs in 2 partitions", "all on the CPU"]
    assert placement_text(judge(path, "ort-cpu-1.32")) is None
