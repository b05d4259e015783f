"""A fix for a target is run on the target's real engine. Each test then asks that engine without onnxray."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from onnxray.fixing.engine.check import Engine, NoEngineError
from onnxray.render.fix import headline
from tests.fixing.models import lacking, operators, parsed, reasons, run, unseen_inputs
from tests.running.test_engine_faults import ADD, GATHER, POOL, network
from tests.support.runtimes import require_runtime

# Each defines `answer(path, x)`, for a model with one input and one output.
ENGINES = {
    "mnn": """
import MNN, _tools
def answer(path, x):
    _tools.mnnconvert(["mnnconvert", "-f", "ONNX", "--modelFile", path, "--MNNModel", path + ".mnn"])
    net = MNN.nn.load_module_from_file(path + ".mnn", [], [])
    (y,) = net.forward([MNN.expr.const(x, list(x.shape), MNN.expr.NCHW)])
    y = MNN.expr.convert(y, MNN.expr.NCHW)
    return np.array(y.read()).reshape(y.shape)
""",
    "ncnn": """
import importlib.util, os, re, subprocess, ncnn
def answer(path, x):
    pnnx = os.path.join(os.path.dirname(importlib.util.find_spec("pnnx").origin), "pnnx")
    subprocess.run([pnnx, path, "fp16=0"], check=True, capture_output=True)
    net, stem = ncnn.Net(), path.removesuffix(".onnx")
    net.opt.num_threads = 1
    net.load_param(stem + ".ncnn.param"), net.load_model(stem + ".ncnn.bin")
    axes = [int(axis) for axis in re.findall(r"batch_index=(\\d+)", open(stem + "_ncnn.py").read())]
    with net.create_extractor() as extractor:
        extractor.input("in0", ncnn.Mat(x, batch_index=axes[0]).clone())
        return np.array(extractor.extract("out0")[1].numpy(batch_index=axes[-1]))
""",
    "openvino": """
sys.modules["openvino.tools.ovc"] = sys.modules["openvino_telemetry"] = None  # They report usage.
import openvino
def answer(path, x):
    return openvino.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(x)[0]
""",
    "tract": """
import tract
def answer(path, x):
    return tract.onnx().load(path).into_model().into_runnable().run([x])[0].to_numpy()
""",
}


def ask(engine, folder, x, *models):
    """Returns the engine's answer for each model, from a process that cannot import onnxray."""
    np.save(folder / "x.npy", x)
    for index, model in enumerate(models):
        onnx.save(model, folder / f"m{index}.onnx")
    script = f"import sys, numpy as np; sys.modules['onnxray'] = None\n{ENGINES[engine]}\n"
    script += f"np.savez('y.npz', *(answer(f'm{{n}}.onnx', np.load('x.npy')) for n in range({len(models)})))"
    done = subprocess.run([sys.executable, "-c", script], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return list(np.load(folder / "y.npz").values())


def is_right(answer, right):
    return answer.shape == right.shape and np.allclose(answer, right, rtol=1e-2, atol=1e-2)


def between(call, shape="1,2,6,6", opset=19, **weights):
    graph = f"(float[{shape}] x) => (y) {{ a = Tanh(x)  [culprit] {call}  y = Tanh(b) }}"
    return onnx.shape_inference.infer_shapes(parsed(graph, opset=opset, ir=10, **weights))


def case(engine, model, name, *marks):
    return pytest.param(engine, model, id=f"{engine}-{name}", marks=marks)


LONG = pytest.mark.long
WRONG_ANSWERS = [
    case("ncnn", network(**GATHER), "Gather", LONG),
    case("mnn", between("b = MaxPool<kernel_shape=[2,2], dilations=[2,2], strides=[1,1]>(a)"), "MaxPool"),
    case("mnn", between("b = Mod<fmod=1>(a, w)", w=np.float32([0.3, -0.4] * 3)), "Mod"),
    case("mnn", between("b = ReduceMean(a, i)", i=np.zeros(0, np.int64)), "ReduceMean"),
    case("mnn", network(**ADD), "Add", LONG),
    case(
        "mnn",
        parsed("(float[2,1,3] x) => (float[1,1,3] y) { , y = RNN<hidden_size=3>(x, w, w) }", w=(1, 3, 3)),
        "RNN",
        LONG,
    ),
    case(
        "mnn",
        between("b = AveragePool<kernel_shape=[3,2], dilations=[2,2], strides=[1,2]>(a)"),
        "AveragePool",
        LONG,
    ),
    case("mnn", between("b = ReduceL2<keepdims=0>(a, i)", i=np.array([2])), "ReduceL2", LONG),
    case("mnn", between("b = Shrink<lambd=0.5, bias=0.25>(a)", opset=9), "Shrink", LONG),
    case(
        "mnn",
        between(
            "b, m, v = BatchNormalization<training_mode=1>(a, w, c, mean, var)",
            **dict.fromkeys(["w", "c", "mean", "var"], (2,)),
        ),
        "BatchNorm",
        LONG,
    ),
    case(
        "mnn",
        between('b = Resize<nearest_mode="ceil">(a, , , i)', i=np.array([1, 2, 12, 12])),
        "Resize",
        LONG,
    ),
    case(
        "ncnn",
        between('b = AveragePool<kernel_shape=[3,3], strides=[2,2], auto_pad="SAME_UPPER">(a)', "1,1,5,5"),
        "SAME",
        LONG,
    ),
    case(
        "ncnn",
        between("b = ConvTranspose<output_shape=[14,13], strides=[2,2]>(a, w)", w=(2, 2, 3, 3)),
        "ConvTranspose",
        LONG,
    ),
]


@pytest.mark.parametrize(("engine", "model"), WRONG_ANSWERS)
def test_a_node_that_the_engine_gets_wrong_is_right_after_a_fix(fix, tmp_path, engine, model):
    require_runtime(engine)
    result, feed = fix(model, engine), unseen_inputs(model)
    assert result.path, reasons(result)
    assert result.fix.verified_on_target is True
    assert headline(result.fix).startswith(f"Fixed and verified on {engine} ")
    (right,) = ReferenceEvaluator(model).run(None, feed)
    before, after = ask(engine, tmp_path, *feed.values(), model, onnx.load(result.path))
    assert not is_right(before, right) and is_right(after, right)


def test_a_wrong_answer_with_no_other_form_is_not_written(fix):
    require_runtime("mnn")
    model = parsed("(float[9] x) => (float[?] y) { [culprit] y = Unique<sorted=0>(x) }")
    result = fix(model, "mnn")
    assert (result.path, result.fix.verified_on_target) == (None, False)
    assert result.fix.obstacles[0].nodes == ["culprit"]


@pytest.mark.long
def test_a_fault_that_shows_only_at_other_sizes_is_mended(fix, tmp_path):
    require_runtime("openvino")
    model = network(**POOL, sides="height,width")
    result = fix(model, "openvino")
    assert result.fix.verified_on_target, reasons(result)
    feed = unseen_inputs(model, height=5, width=5)
    (right,) = run(model, feed)
    before, after = ask("openvino", tmp_path, *feed.values(), model, onnx.load(result.path))
    assert not is_right(before, right) and is_right(after, right)


@pytest.mark.long
@pytest.mark.parametrize(
    ("engine", "target"),
    [
        ("qnn", "ort-qnn"),
        ("webgpu", "ort-webgpu"),
        ("openvino", "openvino"),
        ("tract", "tract"),
        ("opencv", "opencv-4"),
    ],
)
@pytest.mark.parametrize("int8", [False, True])
def test_an_engines_rounding_is_no_alarm(fix, tmp_path, engine, target, int8):
    require_runtime(engine)
    graph = "(float[1,16,8,8] x) => (float[1,16,8,8] y) { a = Conv<kernel_shape=[1,1]>(x, w)  b = Relu(a)  y = Conv<kernel_shape=[1,1]>(b, v) }"  # noqa: E501
    generator = np.random.default_rng(0)
    w, v = generator.normal(0, 0.2, (2, 64, 16, 1, 1)).astype(np.float32)
    np.savez(tmp_path / "x.npz", x=generator.normal(size=(1, 16, 8, 8)).astype(np.float32))
    result = fix(parsed(graph, w=w, v=v.reshape(16, 64, 1, 1)), target, tmp_path / "x.npz", int8=int8)
    assert result.fix.verified_on_target, (reasons(result), result.fix.notes)
    assert not any(change.code == "rewritten" for change in result.fix.changes)


@pytest.mark.long
def test_a_near_tie_on_an_npu_is_no_alarm(fix):
    require_runtime("qnn")
    graph = """(float[1,2000] x) => (float[1,500] y) <int64[1] k = {500}> {
        s = Sigmoid(x)  top, at = TopK(s, k)  y = GatherElements<axis=1>(w, at) }"""
    result = fix(parsed(graph, w=(1, 2000)), "ort-qnn")
    assert result.path, reasons(result)
    assert result.fix.verified_on_target is False and any("near tie" in note for note in result.fix.notes)


@pytest.mark.long
def test_sizes_are_fixed_only_at_those_of_the_samples(fix, tmp_path):
    require_runtime("tract")
    model = parsed("(float[n,3] x) => (float[n,3] y) { y = Neg(x) }")
    for port in (*model.graph.input, *model.graph.output):
        port.type.tensor_type.shape.dim[0].dim_param = "?"  # tract cannot parse that name.
    (obstacle,) = fix(model, "tract").fix.obstacles
    assert "tract" in obstacle.reason and "--dim" in obstacle.advice

    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    np.savez(tmp_path / "case.npz", x=x)
    result = fix(model, "tract", tmp_path / "case.npz")
    assert "but it now takes only" in headline(result.fix)
    np.testing.assert_array_equal(*ask("tract", tmp_path, x, onnx.load(result.path)), -x)


def test_a_known_fault_stands_if_the_engine_cannot_judge_its_other_form(fix, monkeypatch):
    require_runtime("mnn")
    real = Engine.try_model

    def judge_only_the_original(self, model, *others):
        if "Sign" in operators(model.path):
            raise NoEngineError("It ran out of time.")
        return real(self, model, *others)

    monkeypatch.setattr(Engine, "try_model", judge_only_the_original)
    assert fix(between("b = Mod<fmod=1>(a, w)", w=np.float32([0.3])), "mnn").path is None


def test_without_the_engine_the_headline_calls_the_verdict_a_prediction(fix):
    model = parsed("(float[2,4] x) => (float[2,4] y) { y = Neg(x) }")
    for target, cause in (("rknn", "cannot run rknn"), ("ort-cpu-1.16", "another release")):
        answer = fix(model, target).fix
        assert (answer.verified_on_target, answer.target_runtime) == (False, None)
        assert f"the verdict for {target} is only a prediction" in headline(answer)
        assert any(cause in note for note in answer.notes)
    assert fix(model).fix.verified_on_target is None


def test_a_teams_target_runs_on_its_base_unless_it_adds_to_it(fix):
    model = parsed("(float[2,4] x) => (float[2,4] y) { y = Neg(x) }")
    narrowed = fix(model, lacking("Neg"))
    assert (operators(narrowed.path), narrowed.fix.verified_on_target) == (["Mul"], True)
    assert fix(model, {"extends": "ort-cpu-1.32", "ops": ["ours::Op"]}).fix.verified_on_target is False
