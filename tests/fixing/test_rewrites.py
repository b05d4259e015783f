"""Each rewrite is advised on a target that has only what it needs, and the fix then runs there unchanged."""

import numpy as np
import pytest

from onnxray.analysis import analyze
from onnxray.targets import check_targets, parse_target
from onnxray.targets.rewrites import REWRITES
from tests.fixing.models import assert_same, lacking, operators, parsed, reasons, run, unseen_inputs

MICROSOFT = {"imports": ', "com.microsoft": 1'}
IMAGE = "float[2,4,2,2] x"


def one(call, inputs="float[2,4] x", output="float[2,4] y", constants="", **options):
    return parsed(f"({inputs}) => ({output}) {constants} {{ y = {call} }}", **options)


def usual_nodes():
    """Models of one node. Together they meet the condition of every rewrite."""
    unary = "Abs Erf HardSigmoid HardSwish LeakyRelu LogSoftmax Neg Reciprocal Relu Softmax Softplus"
    yield from (one(f"{name}(x)") for name in unary.split())
    yield one("Clip(x, low, high)", constants="<float low = {-0.25}, float high = {0.5}>")
    yield one("Mish(x)", opset=18)
    yield one("Swish<alpha=0.5>(x)", opset=24, ir=10)
    yield one("Gelu(x)", opset=20)
    yield one('Gelu<approximate="tanh">(x)', opset=20)
    for call in ("Gelu(x)", "QuickGelu(x)", "BiasGelu(x, w)", "FastGelu(x, w)"):
        yield one(f"com.microsoft.{call}", w=(4,), **MICROSOFT)
    yield from (one(call, w=(4,)) for call in ("Sub(w, x)", "Sum(x, w, x)", "Mean(x, w, x)"))
    yield one("IsNaN(x)", output="bool[2,4] y")
    yield one("Pow(x, e)", constants="<float e = {3}>")
    yield from (
        one(f"Reduce{kind}<axes=[1]>(x)", output="float[2,1] y") for kind in ("L2", "LogSum", "LogSumExp")
    )
    yield one("MeanVarianceNormalization(x)", IMAGE, "float[2,4,2,2] y")
    yield one("ReduceMean<axes=[0], keepdims=0>(x)", output="float[4] y")
    yield one("ReduceSum(x, a)", output="float[2,1] y", constants="<int64[1] a = {-1}>")
    yield from (
        one(f"Global{kind}Pool(x)", "float[n,4,2,3] x", "float[n,4,1,1] y") for kind in ("Average", "Max")
    )
    yield one("Gather<axis=1>(x, i)", output="float[2,2] y", constants="<int64[2] i = {-2, -1}>")
    yield one("Gather(w, i)", "int64[n,5] i", "float[n,5,4] y", w=(6, 4))
    yield one("Scatter<axis=1>(x, i, w)", constants="<int64[2,1] i = {3, 0}>", w=(2, 1), opset=10)
    yield parsed("(float[2,4] x) => (float[2,2] y, float[2,2] z) { y, z = Split<axis=1>(x) }")
    yield one("Flatten(x)", "float[n,4,2] x", "float[n,8] y")
    yield one("Squeeze(x, a)", "float[n,1,4] x", "float[n,4] y", "<int64[1] a = {1}>")
    yield one("Unsqueeze(x, a)", "float[n,4] x", "float[n,1,4] y", "<int64[1] a = {-2}>")
    yield one("DepthToSpace<blocksize=2>(x)", "float[n,4,2,3] x", "float[n,1,4,6] y")
    yield one("SpaceToDepth<blocksize=2>(x)", "float[n,2,2,4] x", "float[n,8,1,2] y")
    yield one("Upsample(x, s)", IMAGE, "float[2,4,4,6] y", "<float[4] s = {1, 1, 2, 3}>", opset=9)
    yield one("Gemm<transB=1, beta=0.5>(x, w, b)", output="float[2,3] y", w=(3, 4), b=(3,))
    yield one(
        "com.microsoft.FusedMatMul<transA=1, alpha=2.0>(x, w)", output="float[4,3] y", w=(2, 3), **MICROSOFT
    )
    yield one('Einsum<equation="bchw,hwk->kbc">(x, w)', IMAGE, "float[3,2,4] y", w=(2, 2, 3))
    yield one("LayerNormalization(x, w, b)", w=(4,), b=(4,))
    yield one("RMSNormalization(x, w)", w=(4,), opset=23, ir=10)
    yield one("SimplifiedLayerNormalization(x, w)", w=(4,))
    sequence = "float[1,2,4] x", "float[1,2,4] y"
    yield one("com.microsoft.SkipLayerNormalization(x, x, w, b)", *sequence, w=(4,), b=(4,), **MICROSOFT)
    images = {"inputs": IMAGE, "output": "float[2,4,2,2] y", "w": (4,), "b": (4,)}
    yield one("InstanceNormalization(x, w, b)", **images)
    yield one("GroupNormalization<num_groups=2>(x, w, b)", opset=21, ir=10, **images)
    yield one("BatchNormalization(x, w, b, m, v)", m=(4,), v=(4,), **images)


def operator_of(model):
    node = model.graph.node[0]
    return f"{node.domain}::{node.op_type}".removeprefix("::")


ENTRIES = [
    (name, each) for name, entries in REWRITES.items() for each in entries if each.replacement or each.opset
]
MODELS = list(usual_nodes())


@pytest.mark.parametrize(
    ("name", "rewrite"), ENTRIES, ids=[f"{name}-{'+'.join(each.needs)}" for name, each in ENTRIES]
)
def test_the_advice_and_the_fix_agree_and_both_forms_give_the_same(fix, tmp_path, name, rewrite):
    target = {"ops": list(rewrite.needs)}
    for model in [each for each in MODELS if operator_of(each) == name]:
        path = tmp_path / "model.onnx"
        path.write_bytes(model.SerializeToString())
        report = analyze(path)
        (entry,) = check_targets(report, [parse_target(target, "ours")])
        advice = " ".join(issue.advice or "" for issue in entry.issues)
        if rewrite.advice.lower() in advice.lower():
            break
    else:
        pytest.fail("No model of this test is given the advice.")
    result = fix(model, target)
    assert_same(model, result, tolerance=1e-3 if rewrite.approximates else 1e-5)
    assert set(operators(result.path)) <= set(rewrite.needs)
    (change,) = [each for each in result.fix.changes if each.code in ("rewritten", "opset")]
    assert change.approximates == rewrite.approximates


@pytest.mark.parametrize("name", ["HardSwish", "HardSigmoid"])
def test_a_hard_activation_becomes_a_clip_that_nnapi_takes(fix, name):
    model = one(f"{name}(x)")
    result = fix(model, "ort-nnapi")
    assert_same(model, result)
    assert (result.fix.after.verdict, "Clip" in operators(result.path)) == ("runs", True)


UNUSUAL = {
    "gemm": one("Gemm<transA=1, alpha=0.5>(x, w)", output="float[4,3] y", w=(2, 3)),
    "gather_scalar": one("Gather<axis=1>(x, i)", "float[n,4,2] x", "float[n,2] y", "<int64 i = {-1}>"),
    "gather_grid": one("Gather<axis=1>(x, i)", IMAGE, "float[2,2,2,2,2] y", "<int64[2,2] i = {-1, 0, 1, 3}>"),
    "gather_computed": one("Gather<axis=1>(x, i)", "float[n,4,2] x, int32[m,2] i", "float[n,m,2,2] y"),
    "flatten_free": one("Flatten<axis=2>(x)", "float[n,m,k,2] x", "float[a,b] y"),
    "unsqueeze_free": one("Unsqueeze(x, a)", "float[n,m] x", "float[1,n,m] y", "<int64[1] a = {0}>"),
    "norm_axis": one(
        "LayerNormalization<axis=1>(x, w)", "float[n,4,2] x", "float[n,4,2] y", w=(4, 2), opset=18
    ),
    "old_softmax": one("Softmax(x)", IMAGE, "float[2,4,2,2] y", opset=11),
    "old_clip": one("Clip<min=0.25>(x)", opset=10),
    "open_clip": one('Clip(x, "", high)', constants="<float high = {0.25}>"),
    "steep_leak": one("LeakyRelu<alpha=2.0>(x)"),
    "inverse_square": one("Pow(x, e)", constants="<int64 e = {-2}>"),
    "lone_sum": one("Sum(x)"),
    "crd": one('DepthToSpace<blocksize=2, mode="CRD">(x)', "float[1,8,2,2] x", "float[1,2,4,4] y"),
    "ellipsis": one('Einsum<equation="...ij,...kj">(x, x)', "float[n,4,2] x", "float[n,4,4] y"),
    "uneven": parsed("(float[5] x) => (float[3] y, float[2] z) { y, z = Split<num_outputs=2>(x) }", opset=18),
    "scale_by_group": one(
        "GroupNormalization<num_groups=2>(x, w, b)", IMAGE, "float[2,4,2,2] y", opset=18, w=(2,), b=(2,)
    ),
    "function_body": one("Celu<alpha=2.0>(x)"),
    "later_function_body": one("Softsign(x)", opset=13),
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_an_unusual_node(fix, name):
    model, operator = UNUSUAL[name], operator_of(UNUSUAL[name])
    result = fix(model, lacking(operator, "PRelu"))
    assert_same(model, result, unseen_inputs(model, m=5))
    assert operator not in operators(result.path)


@pytest.mark.parametrize(
    ("call", "shape", "rank"),
    [
        ("Flatten(x)", "n,4,2", 2),
        ("Flatten<axis=2>(x)", "n,3,4,2", 2),
        ("Flatten<axis=2>(x)", "3,n,4,2", 2),
        ("Unsqueeze(x, one)", "n,4", 3),
        ("Squeeze(x, one)", "n,1,4", 2),
        ("Flatten(x)", "n,m,2", 2),
        ("Unsqueeze(x, one)", "n,m", 3),
        ("Squeeze(x, one)", "m,1,n", 2),
    ],
)
def test_a_reshape_takes_no_rows_as_when_nothing_was_detected(fix, call, shape, rank):
    model = one(call, f"float[{shape}] x", f"float[{','.join('?' * rank)}] y", "<int64[1] one = {1}>")
    result = fix(model, lacking(operator_of(model)))
    for rows in (0, 5):
        assert_same(model, result, unseen_inputs(model, n=rows))


def test_a_result_that_fails_only_on_an_empty_input_is_not_written(fix):
    """Reshape alone cannot say [0, 1, m]. With the batch fixed, it need not."""
    model = one("Unsqueeze(x, one)", "float[n,m] x", "float[n,1,m] y", "<int64[1] one = {1}>")
    (obstacle,) = fix(model, {"ops": ["Reshape"]}).fix.obstacles
    assert "on an empty input, it fails" in obstacle.reason and "Fix the sizes" in obstacle.advice
    assert_same(model, fix(model, {"ops": ["Reshape"]}, dims={"n": 3}))


def test_a_gather_by_matmul_says_that_it_spreads_infinity(fix):
    model = one("Gather<axis=1>(x, i)", output="float[2,2] y", constants="<int64[2] i = {0, 2}>")
    (change,) = [each for each in fix(model, {"ops": ["MatMul"]}).fix.changes if each.code == "rewritten"]
    assert change.approximates and "NaN or infinity" in change.message


def test_a_rewrite_that_holds_for_only_one_rank_is_not_written(fix):
    graph = (
        "(float[2,sequence,4] x) => (y) <int64[2] i = {1, 3}> { z = Squeeze(x)  y = Gather<axis=-1>(z, i) }"
    )
    model = parsed(graph)
    result = fix(model, lacking("Gather"))
    assert result.path is None and "The result could not be run" in reasons(result)
    fixed = fix(model, lacking("Gather"), dims={"sequence": 1})
    assert_same(model, fixed, unseen_inputs(model, sequence=1))


def test_a_rewritten_is_nan_still_finds_nan(fix):
    result = fix(one("IsNaN(x)", "float[4] x", "bool[4] y"), "mnn")
    assert operators(result.path) == ["Equal", "Not"]
    (found,) = run(result.path, {"x": np.float32([1, np.nan, np.inf, 0])})
    assert found.tolist() == [False, True, False, False]
