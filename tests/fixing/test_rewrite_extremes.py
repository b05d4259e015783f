"""Each exact rewrite at the extremes of its types.

The rewrite runs in onnx's reference evaluator, which rounds every value to its type, where ONNX Runtime would
compute float16 in float32. The truth is the original node in float64.
"""

import math

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from onnxray.fixing.draft.model import Draft
from onnxray.fixing.targeting.rewriting import NodeSite
from onnxray.running import open_model
from onnxray.targets.rewrites import REWRITES
from onnxray.targets.rewrites.table import DoesNotApplyError
from tests.fixing.models import lacking, parsed, reasons, run, unseen_inputs
from tests.fixing.test_rewrites import MODELS, one, operator_of


def gelu(x):
    return x / 2 * np.vectorize(math.erfc)(-x / np.sqrt(2))


def tanh_gelu(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def standardized(x, axes, epsilon=0):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


def by_channel(weight):
    return weight.reshape(-1, 1, 1)


# For operators that the reference evaluator lacks, or computes by a textbook formula or in float32.
FORMULAS = {
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "LogSoftmax": lambda x: x - np.logaddexp.reduce(x, -1, keepdims=True),
    "MeanVarianceNormalization": lambda x: standardized(x, (0, 2, 3), 1e-18),
    "GroupNormalization": lambda x, w, b: (
        standardized(x.reshape(2, 2, -1), -1, 1e-5).reshape(x.shape) * by_channel(w) + by_channel(b)
    ),
    "SimplifiedLayerNormalization": lambda x, w: x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * w,
    "com.microsoft::SkipLayerNormalization": lambda x, w, b: standardized(2 * x, -1, 1e-12) * w + b,
    "com.microsoft::Gelu": lambda x, w: gelu(x),
    "com.microsoft::BiasGelu": lambda x, w: gelu(x + w),
    "com.microsoft::FastGelu": lambda x, w: tanh_gelu(x + w),
    "com.microsoft::QuickGelu": lambda x, w: x / (1 + np.exp(-1.702 * x)),
    "com.microsoft::FusedMatMul": lambda x, w: 2 * x.T @ w,
}
# A result of these can be tiny and still matter, so it is judged by its own size.
RELATIVE = ("Softplus", "ReduceL2", "Pow", "Reciprocal")
EXTRA_MODELS = [
    one("Pow(x, e)", constants="<float e = {-2}>"),
    one("LeakyRelu<alpha=0.0>(x)"),
    one("Gemm<alpha=0.125>(x, w)", output="float[2,3] y", w=np.ones((4, 3), np.float32)),
    one("ReduceLogSumExp<axes=[0], keepdims=0>(x)", output="float[4] y"),
    one("Flatten<axis=2>(x)", "float[a,b,c] x", "float[?,?] y"),
    one("Squeeze(x, axes)", "float[1,a,b] x", "float[a,b] y", constants="<int64[1] axes = {0}>"),
    one("Unsqueeze(x, axes)", "float[a,b] x", "float[1,a,b] y", constants="<int64[1] axes = {0}>"),
]
EXACT = [
    (name, each)
    for name, entries in REWRITES.items()
    for each in entries
    if each.replacement and not each.approximates
]


def in_type(model, dtype):
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for port in (*model.graph.input, *model.graph.output):
        if port.type.tensor_type.HasField("elem_type") and port.type.tensor_type.elem_type in (1, 10):
            port.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    for tensor in model.graph.initializer:
        if (array := numpy_helper.to_array(tensor)).dtype.kind == "f":
            tensor.CopyFrom(numpy_helper.from_array(array.astype(dtype), tensor.name))
    return model


def extreme_feeds(model, dtype):
    # These operators add to their input first, and that sum must fit.
    adds = operator_of(model) in ("Sum", "com.microsoft::SkipLayerNormalization")
    largest = (30_000 if adds else 60_000) if dtype == "float16" else 1e12
    for centre, spread in (
        (0, 1),
        (0, 1e-3),
        (0, 300),
        (-30, 1),
        (100, 1),
        (1013, 0.2),
        (largest, 1e3),
        (-largest, 1e3),
    ):
        if dtype == "float32" and abs(centre) == largest:
            spread = largest / 10
        feed = unseen_inputs(model)
        yield {
            name: (centre + spread * item.astype(np.float64)).astype(dtype)
            if item.dtype.kind == "f"
            else item
            for name, item in feed.items()
        }


def truth(model, feed):
    wide = in_type(model, "float64")
    feed = {name: item.astype(np.float64) if item.dtype.kind == "f" else item for name, item in feed.items()}
    if formula := FORMULAS.get(operator_of(model)):
        return [
            formula(**feed, **{each.name: numpy_helper.to_array(each) for each in wide.graph.initializer})
        ]
    return ReferenceEvaluator(wide).run(None, feed)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(
    ("name", "rewrite"), EXACT, ids=[f"{name}-{'+'.join(each.needs)}" for name, each in EXACT]
)
def test_a_rewrite_is_right_wherever_the_result_fits_its_type(tmp_path, fixing_process, name, rewrite, dtype):
    checked = 0
    for index, model in enumerate(
        in_type(each, dtype) for each in MODELS + EXTRA_MODELS if operator_of(each) == name
    ):
        (folder := tmp_path / str(index)).mkdir()
        onnx.save(model, folder / "model.onnx")
        draft = Draft(open_model(folder / "model.onnx", folder), folder, fixing_process)
        facts, (node,) = draft.analyse(), draft.nodes()
        if not rewrite.applies(facts.use(node)):
            continue
        site = NodeSite(draft, facts, node)
        try:
            site.commit(rewrite.replacement(site))
        except DoesNotApplyError:
            continue
        evaluator, info = ReferenceEvaluator(draft.proto()), np.finfo(dtype)
        if name == "Mish":  # The evaluator's Softplus is the textbook one.
            evaluator = ReferenceEvaluator(draft.proto(), new_ops=[Softplus])
        for feed in extreme_feeds(model, dtype):
            with np.errstate(all="ignore"):
                pairs = zip(evaluator.run(None, feed), truth(model, feed), strict=True)
            for got, expected in pairs:
                expected = expected.astype(np.float64)
                fits = np.abs(expected) <= info.max
                # Rounding a mean of 1013 in float32 moves a deviation of 0.2 by this much.
                tolerance = max(8 * float(info.eps), 2e-3 if "Normalization" in name else 0)
                floor = (
                    info.smallest_subnormal * 4
                    if name in RELATIVE
                    else tolerance * np.abs(expected[fits]).max(initial=1)
                )
                np.testing.assert_allclose(
                    got[fits].astype(np.float64), expected[fits], rtol=tolerance, atol=floor
                )
                checked += fits.sum()
    assert checked


class Softplus(OpRun):
    def _run(self, x):
        return (np.logaddexp(x, x.dtype.type(0)),)


def test_a_row_that_is_all_masked_has_a_log_sum_exp_of_minus_infinity(fix):
    result = fix(
        one("ReduceLogSumExp<axes=[1]>(x)", "float[2,2] x", "float[2,1] y"), lacking("ReduceLogSumExp")
    )
    (y,) = run(result.path, {"x": np.float32([[-np.inf, -np.inf], [500, 500]])})
    np.testing.assert_allclose(y.ravel(), [-np.inf, 500 + np.log(2)])


@pytest.mark.parametrize(
    ("call", "ops"),
    [
        ("Softplus(x)", "Exp Add Log"),
        ("LogSoftmax(x)", "Softmax Log"),
        ("ReduceLogSumExp(x)", "Cast Exp ReduceSum Log"),
    ],
)
def test_a_formula_that_overflows_is_not_written(fix, call, ops):
    result = fix(parsed(f"(float[2,4] x) => (y) {{ y = {call} }}", opset=18), {"ops": ops.split()})
    assert result.path is None and call.removesuffix("(x)") in reasons(result)
