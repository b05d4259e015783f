"""Wrong answers that the engines really give: the node is named, and the reproducer shows it without onnxray."""

import json
import re
import signal
import subprocess
import sys

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from onnx.reference import ReferenceEvaluator

import onnxray
from onnxray.cli.main import cli
from onnxray.running import RuntimeProcess
from onnxray.running.compare import engine_fault
from onnxray.running.reproducer import Example, write_reproducer
from onnxray.running.session.slicing import Bisection
from onnxray.running.session.staging import StagedModel
from tests.running.models import alarms, finding, ints, model
from tests.support.builders import noise
from tests.support.runtimes import engine_process, require_runtime, tiny_cnn

GATHER = {"fault": "[culprit] b0 = Gather<axis=1>(a6, order)", "order": ints(2, 1, 0, 3)}
ADD = {
    "fault": "[partner] p = Conv<kernel_shape=[1,1]>(a6, v)  [culprit] b0 = Add(shift, p)",
    "v": (4, 4, 1, 1),
    "shift": np.full((1, 1, 1, 1), 2, np.float32),
}
POOL = {"fault": "[culprit] b0 = MaxPool<kernel_shape=[2,2], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(a6)"}


def network(fault, sides="6,6", **weights):
    """Six residual blocks of three nodes, the fault, and six more."""

    def blocks(v):
        return " ".join(
            f"{v}c{n} = Conv<kernel_shape=[1,1]>({v}{n}, w{v}{n}) "
            f"{v}t{n} = Tanh({v}c{n}) {v}{n + 1} = Add({v}{n}, {v}t{n})"
            for n in range(6)
        )

    weights |= {f"w{v}{n}": noise(f"w{v}{n}", 4, 4, 1, 1) * np.float32(0.3) for v in "ab" for n in range(6)}
    ports = f"(float[1,4,{sides}] a0) => (float[1,4,{sides.upper()}] b6)"
    return model(f"{ports} {{ {blocks('a')} {fault} {blocks('b')} }}", **weights)


def run_script(folder):
    """onnxray cannot be imported there."""
    code = "import runpy, sys; sys.modules['onnxray'] = None; runpy.run_path(sys.argv[1])"
    return subprocess.run(
        [sys.executable, "-c", code, folder / "reproduce.py"], capture_output=True, text=True
    )


@pytest.mark.parametrize(
    ("runtime", "case", "nodes"),
    [
        ("ncnn", GATHER, ["culprit"]),
        ("mnn", ADD, ["culprit", "partner"]),  # Its converter fuses the two.
        ("openvino", POOL | {"sides": "height,width"}, ["culprit"]),  # Only at odd sizes.
    ],
    ids=["ncnn", "mnn", "openvino"],
)
def test_the_node_is_named_and_the_reproducer_shows_it(runtime, case, nodes, tmp_path):
    require_runtime(runtime)
    folder, proto = tmp_path / "report", network(**case)
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=runtime != "ncnn", size_threshold=64)
    arguments = ["run", str(tmp_path / "m.onnx"), "--runtime", runtime, "--reproducer", str(folder), "--json"]
    run = json.loads(CliRunner().invoke(cli, arguments).stdout)
    assert [each["node"] for each in run["reference"]["suspects"]] == nodes
    [found] = [each for each in run["findings"] if each["code"] == "runtime_mismatch"]
    assert 'node "culprit"' in found["message"] and "reproduce.py" in found["advice"]
    assert "output_mismatch" not in [each["code"] for each in run["findings"]]  # The declaration is right.

    small = onnx.load(folder / "model.onnx")
    onnx.checker.check_model(small)
    assert sorted(node.name for node in small.graph.node) == nodes
    if runtime != "openvino":  # ONNX itself is of two minds on that MaxPool.
        feed = {small.graph.input[0].name: np.load(folder / "inputs.npz")["arr_0"]}
        [right] = ReferenceEvaluator(small).run(None, feed)
        np.testing.assert_allclose(np.load(folder / "expected.npz")["arr_0"], right, atol=1e-4)
    shown = run_script(folder)
    assert shown.returncode == 1 and "WRONG" in shown.stdout, shown.stderr


# A layer norm, of which MNN's converter reports that it fuses it, and two operators that few engines have.
UNSUPPORTED = {
    "fault": """m = ReduceMean<axes=[-1]>(a6)  d = Sub(a6, m)  q = Pow(d, two)  v = ReduceMean<axes=[-1]>(q)
        e = Add(v, tiny)  s = Sqrt(e)  n = Div(d, s)  g = Mul(n, gain)  h = Add(g, bias)
        [culprit] i = Det(h)  j = Unsqueeze(i, axes)  k = Add(h, j)  [later] l = Bernoulli(k)  b0 = Add(k, l)""",
    "two": np.float32(2),
    "tiny": np.float32(1e-5),
    "gain": (6,),
    "bias": (6,),
    "axes": ints(2, 3),
}


@pytest.mark.parametrize(
    "runtime",
    [
        "mnn",
        "opencv",
        *(pytest.param(each, marks=pytest.mark.long) for each in ("openvino", "tract", "ncnn")),
    ],
)
def test_a_refusal_has_a_reproducer_of_its_node(runtime, tmp_path):
    is_opencv_5 = require_runtime(runtime).startswith("5.") and runtime == "opencv"
    op_type, name = ("Bernoulli", "later") if runtime == "mnn" or is_opencv_5 else ("Det", "culprit")
    run = onnxray.run(network(**UNSUPPORTED), runtime=runtime, reproducer=tmp_path)
    found = finding(run, "does_not_load")
    assert run.outcome == "refused" and f'{op_type} node "{name}"' in found.message
    assert "reproduce.py" in found.advice and not re.search("bizCode|FuseLayerNorm", found.message)
    assert [node.name for node in onnx.load(tmp_path / "model.onnx").graph.node] == [name]
    if op_type == "Det":
        given, expected = (np.load(tmp_path / file)["arr_0"] for file in ("inputs.npz", "expected.npz"))
        np.testing.assert_allclose(expected, np.linalg.det(given), rtol=1e-3, atol=1e-3)
    shown = run_script(tmp_path)
    assert shown.returncode == 1 and op_type in shown.stdout + shown.stderr


@pytest.mark.long
def test_a_crash_in_an_inference_has_a_reproducer_too(tmp_path):
    require_runtime("mnn")
    text = """(float[1,4,6,6] x) => (float[1,4,4,4] y) {
        a = Tanh(x)  [culprit] b = MaxPool<kernel_shape=[2,2], dilations=[2,2]>(a)  y = Neg(b) }"""
    run = onnxray.run(model(text), runtime="mnn", reproducer=tmp_path)
    assert (run.outcome, run.error.node_id) == ("failed", 1) and "crashed" in run.error.message
    assert [node.name for node in onnx.load(tmp_path / "model.onnx").graph.node] == ["culprit"]
    assert run_script(tmp_path).returncode == -signal.SIGFPE


def test_a_refusal_of_the_file_blames_no_node_and_has_no_reproducer(tmp_path):
    require_runtime("ncnn")
    onnx.save(network(**ADD), tmp_path / "m.onnx", save_as_external_data=True, size_threshold=64)
    run = onnxray.run(tmp_path / "m.onnx", runtime="ncnn", reproducer=tmp_path / "report")
    assert (run.outcome, run.error.node_id, list((tmp_path / "report").iterdir())) == ("refused", None, [])


def test_a_node_that_only_magnifies_the_error_is_not_blamed_first():
    """The Add is about 0.3% off, and the logarithm of a number so near to 1 is mostly that error."""
    require_runtime("mnn")
    text = """(float[1,4,6,6] x) => (float[1,4,6,6] y) {
        [partner] p = Conv<kernel_shape=[1,1]>(x, v)  [culprit] q = Add(shift, p)
        [lens] r = Log(q)  y = Neg(r) }"""
    weights = {"v": noise("v", 4, 4, 1, 1) * np.float32(0.004), "shift": np.ones((1, 1, 1, 1), np.float32)}
    run = onnxray.run(model(text, **weights), {"x": noise("x", 1, 4, 6, 6)}, runtime="mnn")
    assert [each.node for each in run.reference.suspects] == ["culprit", "partner", "lens"]


def test_shapes_stay_dynamic_if_the_fault_needs_that(monkeypatch):
    require_runtime("openvino")
    answer = engine_fault._answer

    def answer_rightly_at_fixed_shapes(staged, piece, options, feed):
        is_fixed = all(dim.dim_value for port in piece.graph.input for dim in port.type.tensor_type.shape.dim)
        return answer(staged.on_cpu if is_fixed else staged, piece, options, feed)

    monkeypatch.setattr(engine_fault, "_answer", answer_rightly_at_fixed_shapes)
    run = onnxray.run(network(**POOL, sides="height,width"), runtime="openvino")
    assert [each.node for each in run.reference.suspects] == ["culprit"]


@pytest.mark.parametrize("engine", ["openvino", "tract", "mnn", "ncnn", "opencv", "qnn"])
def test_a_script_passes_where_the_engine_is_right(engine, stored, tmp_path):
    proto, case = tiny_cnn()
    with engine_process(engine) as process:
        staged = StagedModel(stored(proto), tmp_path / "staged", process)
        example = Example(staged.editable(), {"x": case["x"]}, {"y": case["y"]})
        write_reproducer(tmp_path / "report", staged, example, 0.05)
    shown = run_script(tmp_path / "report")
    assert shown.returncode == 0 and "y should be (1, 5)" in shown.stdout, shown.stderr


def test_a_script_asks_for_a_hidden_option(stored, tmp_path):
    """Every build has Azure's provider, which takes no standard operator and calls nobody for one."""
    proto, case = tiny_cnn()
    with RuntimeProcess(provider="Azure", provider_options={"api_key": "hunter2"}) as process:
        staged = StagedModel(stored(proto), tmp_path / "staged", process)
        example = Example(staged.editable(), {"x": case["x"]}, {"y": case["y"]})
        write_reproducer(tmp_path / "report", staged, example, 0.05)
    assert "hunter2" not in (tmp_path / "report/reproduce.py").read_text()
    shown = run_script(tmp_path / "report")
    assert shown.returncode == 0 and "KEY=VALUE: ['api_key']" in shown.stdout, shown.stderr


def test_nothing_is_cut_or_written_if_the_answers_agree(tmp_path, monkeypatch):
    require_runtime("tract")
    monkeypatch.delattr(engine_fault, "FaultSearch")
    run = onnxray.run(tiny_cnn()[0], runtime="tract", reproducer=tmp_path)
    assert [each.code for each in run.findings] == ["measured_on_cpu"]
    assert run.reference.suspects == [] and not any(tmp_path.iterdir())


def test_a_search_that_runs_out_of_time_says_so_and_leaves_no_gap(monkeypatch):
    require_runtime("mnn")
    monkeypatch.setattr(engine_fault, "_LONGEST_SEARCH_SECONDS", -1)
    run = onnxray.run(network(**ADD), runtime="mnn")
    assert alarms(run)["runtime_mismatch"] == "error" and not run.reference.suspects and not run.gaps
    assert "ran out of time" in finding(run, "cut_short").message


@pytest.mark.parametrize(
    ("runtime", "words"), [("tract", "is not empty"), ("onnxruntime", "needs a runtime")]
)
def test_a_reproducer_overwrites_nothing(runtime, words, tmp_path):
    require_runtime(runtime)
    onnx.save(tiny_cnn()[0], tmp_path / "model.onnx")
    arguments = ["run", str(tmp_path / "model.onnx"), "--runtime", runtime, "--reproducer", str(tmp_path)]
    result = CliRunner().invoke(cli, arguments)
    assert result.exit_code == 2 and words in result.output


def test_bisection_passes_over_the_cuts_that_cannot_be_judged():
    for first in range(13):
        found = Bisection().first(12, lambda at, first=first: None if at % 3 == 2 else at >= first)
        assert found == first + (first % 3 == 2)


@pytest.mark.parametrize("unknown", [{"dim_value": -1}, {"dim_param": "?"}])
def test_a_refusal_of_an_inputs_shape_blames_no_node_and_gives_the_cure(unknown, tmp_path):
    require_runtime("tract")
    text = "(float[N,3,8,8] x) => (float[N,3,8,8] y) { a = Clip(x, low)  y = Neg(a) }"
    proto = model(text, low=np.float32(0))
    for port in (*proto.graph.input, *proto.graph.output):
        port.type.tensor_type.shape.dim[0].CopyFrom(onnx.TensorShapeProto.Dimension(**unknown))
    run = onnxray.run(proto, runtime="tract", reproducer=tmp_path / "report")
    assert len(onnx.load(tmp_path / "report/model.onnx").graph.node) == 1
    assert "TractError" in run_script(tmp_path / "report").stderr
    found = finding(run, "does_not_load")
    assert run.error.node_id is None and 'at the input "x"' in found.message and "Clip" not in found.message
    assert "`onnxray fix --shape x=1,3,8,8`" in found.advice

    source, fixed = str(tmp_path / "m.onnx"), str(tmp_path / "fixed.onnx")
    onnx.save(proto, source)
    assert CliRunner().invoke(cli, ["fix", source, "--shape", "x=1,3,8,8", "-o", fixed]).exit_code == 0
    assert onnxray.run(fixed, runtime="tract").passed
