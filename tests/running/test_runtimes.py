"""One suite for every runtime, and what holds only beside ONNX Runtime on the CPU."""

import json
import os
import platform
import subprocess
import sys

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from onnxray.cli.main import cli
from onnxray.running import RUNTIMES, RuntimeProcess, open_model
from onnxray.running.checks.outputs import fallback_finding, provider_nodes
from onnxray.running.compare.reference import ReferenceCheck
from onnxray.running.runtimes import open_backend
from onnxray.running.runtimes.base import PlacedNode, RuntimeFailure
from onnxray.running.runtimes.ports import with_unit_axes
from onnxray.running.runtimes.providers import PLUGINS, providers_in_order
from onnxray.running.session.client import RemoteSession
from onnxray.running.session.staging import StagedModel
from tests.running.models import alarms, finding, ints, layer_weight, layers, model
from tests.support.builders import noise
from tests.support.runtimes import ENGINES, engine_arguments, engine_process, require_runtime, tiny_cnn
from tests.support.servers import program


@pytest.fixture(scope="module", params=ENGINES)
def process(request):
    with engine_process(request.param) as started:
        yield started


# What a plugin provider leaves, ONNX Runtime does on the CPU, so some tests would only repeat themselves there.
on_each_runtime = pytest.mark.parametrize("process", RUNTIMES, indirect=True)


def is_opencv_4(process):
    return process.runtime == "opencv" and process.identify().version.startswith("4.")


def tolerance(run):
    """bfloat16 keeps 8 bits of a number."""
    return 1e-5 if run.precision in (None, "float32") else 0.03


def with_external_data(folder):
    onnx.save(layers(2), folder / "model.onnx", save_as_external_data=True, location="weights.bin")
    return folder / "model.onnx"


def tiny_cnn_files(folder):
    proto, case = tiny_cnn()
    onnx.save(proto, folder / "cnn.onnx")
    np.savez(folder / "case.npz", **case)
    return [str(folder / "cnn.onnx"), "--samples", str(folder / "case.npz")]


@on_each_runtime
def test_a_model_with_external_data_gives_what_numpy_does(result_of, process, tmp_path):
    cases = [{"x": noise("x", rows, 32)} for rows in (3, 5)]
    for case in cases:
        case["y"] = np.tanh(np.tanh(case["x"] @ layer_weight(0)) @ layer_weight(1))
    result = result_of(open_model(with_external_data(tmp_path), tmp_path), samples=cases)
    run = result.run
    if process.runtime == "ncnn" or is_opencv_4(process):
        assert run.outcome == "refused" and "does not read external data" in run.error.message
        return
    assert (run.outcome, alarms(run), run.case_count, run.macs) == ("ran", {}, 2, 2 * 3 * 32 * 32)
    assert run.runtime.name == process.runtime
    assert run.expected.relative_error < tolerance(run) and run.latency_ms.median > 0
    assert (result.profile is not None) == (process.runtime in ("onnxruntime", "openvino"))
    if process.runtime == "onnxruntime":
        assert run.reference is None
    else:
        assert run.reference.relative_error < tolerance(run)
        assert ("no time by node" in finding(run, "measured_on_cpu").message) == (result.profile is None)


@on_each_runtime
def test_outputs_keep_their_names_and_types(run_of, process):
    proto = model(
        """(int64[N] i, bool[N] b, float unused) => (int64[N] z, bool[N] a, int64 total) {
        [add] z = Add(i, i)  [not] a = Not(b)  total = ReduceSum<keepdims=0>(i) }"""
    )
    case = {"i": ints(3, -4, 9), "b": np.array([True, False, True]), "unused": np.float32(0)}
    case |= {"z": ints(6, -8, 18), "a": ~case["b"], "total": np.int64(8)}
    run = run_of(proto, samples=case)
    if process.runtime == "ncnn":  # pnnx has no booleans.
        assert run.outcome == "refused" and "unsupported tensor elem data type 9" in run.error.message
        return
    assert (run.outcome, alarms(run), run.expected.relative_error) == ("ran", {}, 0)
    described = [(output.name, output.dtype, output.shape) for output in run.outputs]
    assert described == [("z", "int64", [3]), ("a", "bool", [3]), ("total", "int64", [])]


def test_inputs_reach_the_right_place_when_their_readers_are_optimised_away(run_of):
    text = "(float[3] b, float[3] a) => (float[3] y) { c = Dropout(b)  d = Identity(a)  y = Sub(c, d) }"
    a, b = np.float32([1, 2, 3]), np.float32([8, 6, 4])
    run = run_of(model(text), samples={"a": a, "b": b, "y": b - a})
    assert alarms(run) == {} and run.expected.relative_error <= (1e-6 if run.precision == "float16" else 0)


def test_a_refusal_names_its_node(run_of):
    text = (
        "(float[4] x) => (float[4] y) { a = Relu(x)  [odd] b = MelWeightMatrix(a, a, a, a, a)  y = Neg(b) }"
    )
    run = run_of(model(text))
    assert (run.outcome, run.error.node_id, alarms(run)) == ("refused", 1, {"does_not_load": "error"})
    assert "MelWeightMatrix" in run.error.message and len(run.error.message) < 300


def test_a_custom_operator_says_nothing_of_the_model(run_of):
    run = run_of(model("(float[4] x) => (float[4] y) { y = acme.Swirl(x) }", imports=', "acme": 1'))
    assert run.outcome == "not_tried" and "acme::Swirl" in run.error.message


@on_each_runtime
def test_a_refusal_of_free_dimensions_says_that_fixing_them_helps(run_of, process):
    run = run_of(
        model(
            "(float[1,C,8,8] x) => (float[1,4,6,6] y) { y = Conv<kernel_shape=[3,3]>(x, w) }", w=(4, 3, 3, 3)
        )
    )
    if process.runtime == "tract" or is_opencv_4(process):
        assert "dynamic dimensions are fixed" in finding(run, "does_not_load").advice
    else:
        assert (run.outcome, alarms(run)) == ("ran", {})


@on_each_runtime
def test_suspects_are_found_whatever_the_runtime(run_of):
    run = run_of(layers(3, w1=-layer_weight(1)), against=layers(3))
    # Tanh is odd, so the output changes sign.
    assert run.against.relative_error == pytest.approx(2, rel=0.05)
    assert [suspect.node for suspect in run.against.suspects] == ["/block.1/MatMul"]
    ratio = run.against.latency_ratio
    assert 0 < ratio.low <= ratio.value <= ratio.high


@pytest.mark.parametrize(
    ("gain", "severity"), [(1.002, None), (1.05, "warning"), (1.5, "error"), (np.nan, "error")]
)
@on_each_runtime
def test_a_wrong_answer_is_caught(run_of, process, monkeypatch, gain, severity):
    run_really = RemoteSession.run

    def run_wrongly(session, feed):
        outputs = run_really(session, feed)
        if session._process is not process or "y" not in outputs:  # The search for a NaN has other outputs.
            return outputs
        return {"y": outputs["y"] * np.float32(gain)}

    monkeypatch.setattr(RemoteSession, "run", run_wrongly)
    run = run_of(model("(float[4,8] x) => (float[4,8] y) { y = Neg(x) }"))
    assert alarms(run).get("runtime_mismatch") == (None if process.is_reference else severity)
    if np.isfinite(gain) and not process.is_reference:
        assert run.reference.relative_error == pytest.approx(gain - 1, abs=0.003)


@pytest.mark.parametrize("process", ["tract"], indirect=True)
def test_an_answer_worse_than_zeros_is_an_error_however_noisy_the_model(run_of, process, monkeypatch):
    """The int8 MiniLM moves by 14% with ONNX Runtime's optimisations, and MNN's answer to it is 132% off."""
    run_really = RemoteSession.run

    def run_wrongly(session, feed):
        gain = np.float32(-0.32 if session._process is process else 1)
        return {name: item * gain for name, item in run_really(session, feed).items()}

    monkeypatch.setattr(RemoteSession, "run", run_wrongly)
    monkeypatch.setattr(ReferenceCheck, "_noise", {"y": 0.14})
    run = run_of(model("(float[4,8] x) => (float[4,8] y) { y = Neg(x) }"))
    assert alarms(run) == {"runtime_mismatch": "error"}


@pytest.mark.parametrize("process", ["qnn"], indirect=True)
def test_qnn_says_that_it_needs_fixed_shapes(run_of, process):
    run = run_of(model("(float[N,8] x) => (float[N,8] y) { y = Neg(x) }"))
    assert run.provider_nodes.taken == 0 and "fix --dim" in finding(run, "provider_fallback").advice


@pytest.mark.parametrize("process", ["tract", "mnn"], indirect=True)
def test_an_answer_that_is_wrong_in_some_loads_is_not_put_down_to_precision(run_of, process, monkeypatch):
    load_really, run_really, asked_for_full = StagedModel.load, RemoteSession.run, []

    def load(staged, options):
        """Every load is wrong until the first in full precision."""
        session = load_really(staged, options)
        asked_for_full.append(options.full_precision)
        session.is_wrong = session._process is process and not any(asked_for_full)
        return session

    def run_wrongly(session, feed):
        gain = np.float32(2 if getattr(session, "is_wrong", False) else 1)
        return {name: item * gain for name, item in run_really(session, feed).items()}

    monkeypatch.setattr(StagedModel, "load", load)
    monkeypatch.setattr(RemoteSession, "run", run_wrongly)
    run = run_of(model("(float[4,8] x) => (float[4,8] y) { y = Neg(x) }"))
    assert alarms(run) == {"runtime_mismatch": "error"}
    assert "from one load to the next" in finding(run, "runtime_mismatch").message


@on_each_runtime
def test_a_narrower_type_is_not_taken_for_a_wrong_conversion(run_of):
    """The products cancel but for a thousandth, which bfloat16 cannot hold."""
    w = noise("w", 32, 32)
    text = "(float[4,32] x) => (float[4,32] y) { a = MatMul(x, w)  b = MatMul(x, v)  y = Sub(b, a) }"
    run = run_of(model(text, w=w, v=w * np.float32(1.001)))
    assert alarms(run) == ({} if run.precision in (None, "float32") else {"reduced_precision": "warning"})


def test_random_outputs_are_no_mismatch(run_of, process):
    run = run_of(
        model("(float[4,8] x) => (float[4,8] y) { r = RandomUniform<shape=[4,8]>()  y = Add(x, r) }")
    )
    if is_opencv_4(process):
        assert run.outcome == "refused" and "RandomUniform" in run.error.message
        return
    assert (run.outcome, alarms(run)) == ("ran", {})


@pytest.mark.parametrize("engine", ENGINES)
def test_the_command_runs_a_cnn_and_nothing_calls_out(engine, tmp_path):
    """Every socket is denied and logged. CI is unset, since OpenVINO's telemetry keeps quiet there anyway.

    With --seccomp-bpf, strace would not see a call that the runtime's own filter denies.
    """
    version = require_runtime(engine)
    strace = program("strace")
    tracing = ["-f", "-qq", "-o", tmp_path / "calls", "-e", "trace=socket,socketpair,execve"]
    command = [
        sys.executable,
        "-m",
        "onnxray.cli",
        "run",
        *tiny_cnn_files(tmp_path),
        "--json",
        *engine_arguments(engine),
    ]
    environment = {name: value for name, value in os.environ.items() if name != "CI"}
    traced = [strace, *tracing, "-e", "inject=socket:error=EACCES", *command]
    run = json.loads(subprocess.run(traced, check=True, capture_output=True, env=environment).stdout)
    assert [each for each in run["findings"] if each["severity"] != "info"] == []
    precision = "float16" if engine == "ncnn" else run["precision"]  # ncnn may hold weights so, unasked.
    assert run["expected"]["relative_error"] < {"float16": 2e-3, "bfloat16": 0.03}.get(precision, 1e-5)
    assert run["confined"] is (sys.platform == "linux")
    assert version.startswith(run["runtime"].get("provider_version", run["runtime"]["version"]))
    if engine in PLUGINS:
        assert run["provider_nodes"]["taken"] == run["provider_nodes"]["total"] > 0
    if engine != "webgpu":  # Which may have a real GPU.
        assert run["runtime"].get("emulated", False) == (engine == "qnn" and platform.machine() == "x86_64")
    calls = (tmp_path / "calls").read_text().splitlines()
    assert any("socketpair(" in call for call in calls)  # The trace does see our own.
    assert [call for call in calls if "AF_INET" in call] == []
    assert all(sys.executable in call or '/pnnx/pnnx"' in call for call in calls if "execve(" in call)


def onnxray_run(tmp_path, *arguments):
    return CliRunner().invoke(cli, ["run", str(with_external_data(tmp_path)), *arguments])


def test_a_provider_that_takes_nothing_is_said(tmp_path):
    """Every build has Azure's provider, which takes no standard operator and calls nobody for one."""
    run = json.loads(onnxray_run(tmp_path, "--provider", "azure", "--json").stdout)
    assert run["runtime"]["provider"] == "AzureExecutionProvider"
    nodes = run["provider_nodes"]
    assert (nodes["taken"], nodes["total"], nodes["node_share"]) == (0, 4, 0)
    assert (nodes["cpu_operators"], nodes["cpu_node_ids"]) == ({"MatMul": 2, "Tanh": 2}, [0, 1, 2, 3])
    assert (run["findings"][0]["code"], run["findings"][0]["severity"]) == ("provider_fallback", "warning")


def test_a_provider_that_takes_some_nodes_names_the_rest(stored, tmp_path):
    staged = StagedModel(stored(layers(2)), tmp_path, RuntimeProcess())
    placed = [PlacedNode(node.name, node.op_type, node.id != 3) for node in staged.report.nodes]
    nodes = provider_nodes(placed, staged.names)
    assert (nodes.node_share, nodes.cpu_node_ids) == (0.75, [3])
    found = fallback_finding("X", nodes, staged)
    assert (found.severity, found.message) == ("info", "X took 3 of 4 nodes. The CPU ran the rest: 1 Tanh.")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--provider", "Abacus"], "no provider 'Abacus'. It has"),
        (["--runtime", "tract", "--provider", "CUDA"], "Only onnxruntime has providers"),
        (["--provider-option", "device_id=1"], "need a provider"),
        (["--provider", "Azure", "--provider-option", "device_id"], "is not KEY=VALUE"),
    ],
)
def test_a_provider_that_is_not_there_is_bad_usage(tmp_path, arguments, words):
    result = onnxray_run(tmp_path, *arguments)
    assert result.exit_code == 2 and words in result.output


@pytest.mark.parametrize(
    ("module", "runtime", "provider"),
    [
        ("tract", "tract", None),
        ("ncnn", "ncnn", None),
        ("cv2", "opencv", None),
        ("onnxruntime_qnn", "onnxruntime", "QNN"),
        ("onnxruntime_ep_webgpu", "onnxruntime", "WebGPU"),
    ],
)
def test_an_engine_that_is_not_installed_names_its_extra(monkeypatch, module, runtime, provider):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(RuntimeFailure, match=rf"extra \[{(provider or runtime).lower()}\]"):
        open_backend(runtime, provider)


def test_an_option_reaches_the_provider_and_is_recorded(tmp_path):
    require_runtime("webgpu")
    onnx.save(model("(float[4] x) => (float[4] y) { [kept] a = Neg(x)  y = Exp(a) }"), tmp_path / "m.onnx")
    options = ["--provider", "WebGPU", "--provider-option", "forceCpuNodeNames=kept", "--json"]
    run = json.loads(CliRunner().invoke(cli, ["run", str(tmp_path / "m.onnx"), *options]).stdout)
    assert run["runtime"]["provider_options"] == {"forceCpuNodeNames": "kept"}
    assert (run["provider_nodes"]["taken"], run["provider_nodes"]["cpu_node_ids"]) == (1, [0])


@pytest.mark.parametrize(
    "command",
    [
        ["run", __file__],
        ["probe", "-o", "target.json"],
    ],
)
def test_no_model_is_blamed_for_a_bad_option(command, tmp_path, monkeypatch):
    require_runtime("webgpu")
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(
        cli, [*command, "--provider", "WebGPU", "--provider-option", "preferredLayout=X"]
    )
    assert result.exit_code == 2 and "could not be started" in result.output


def test_a_providers_message_does_not_quote_a_hidden_value():
    require_runtime("webgpu")
    process = RuntimeProcess(provider="WebGPU", provider_options={"storageBufferCacheMode": "hunter2"})
    with process, pytest.raises(RuntimeFailure, match="cache mode: <hidden>") as raised:
        process.identify()
    assert "hunter2" not in raised.value.message


def test_a_software_driver_is_said_to_be_one(monkeypatch):
    require_runtime("webgpu")
    driver = "/usr/lib/chromium/vk_swiftshader_icd.json"
    if not os.path.exists(driver):
        pytest.skip("Chromium's software Vulkan driver is not installed.")
    monkeypatch.setenv("VK_ICD_FILENAMES", driver)
    with engine_process("webgpu") as started:
        assert started.identify().emulated and started.identify().in_words.endswith("(emulated)")


def test_what_tensorrt_leaves_goes_to_cuda_on_the_same_gpu():
    tensorrt, cuda, cpu = (f"{name}ExecutionProvider" for name in ("Tensorrt", "CUDA", "CPU"))
    options = {"device_id": "1", "trt_fp16_enable": "1"}
    expected = [(tensorrt, options), (cuda, {"device_id": "1"}), (cpu, {})]
    assert providers_in_order(tensorrt, options, [tensorrt, cuda, cpu]) == expected


@pytest.mark.parametrize(
    ("given", "declared", "expected"),
    [
        ((3, 1), [None], (3,)),
        ((1, 1), [], ()),
        ((4,), [1, 4, 1, 1], (1, 4, 1, 1)),
        ((4,), [None, 4], (1, 4)),
        ((3, 4), [None, 4, 1], (3, 4, 1)),
        ((4, 3), [1, 3, 4], (4, 3)),
        ((12,), [3, 4], (12,)),
    ],
)
def test_only_axes_of_length_one_are_forgiven(given, declared, expected):
    assert with_unit_axes(np.zeros(given), declared).shape == expected
