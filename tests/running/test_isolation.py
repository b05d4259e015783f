"""A crash, a hang or a memory bomb ends its run and nothing else. Files are laid out as the runtime needs."""

import platform
import subprocess
import sys

import numpy as np
import onnx
import psutil
import pytest

from onnxray.analysis import analyze_files
from onnxray.running import Model, RunLimits, RuntimeProcess, open_model
from onnxray.running.runtimes.base import LoadOptions
from onnxray.running.session.staging import StagedModel
from tests.running.models import alarms, ints, layer_weight, layers, model
from tests.support.builders import external, noise, parsed
from tests.support.servers import eventually

SMALL = RunLimits(seconds=30, memory_bytes=200_000_000)
ENDLESS = model("""(float[1] x) => (float[1] y) <bool go = {1}> {
    y = Loop("", go, x) <body = step (int64 i, bool on, float[1] s) => (bool more, float[1] t) {
        more = Identity(on) t = Neg(s) }> }""")


def runtimes_of(parent):
    return {child.pid for child in parent.children() if "onnxray.running.session.host" in child.cmdline()}


def test_a_hang_ends_at_the_limit(run_of):
    before = runtimes_of(psutil.Process())
    run = run_of(ENDLESS, limits=RunLimits(seconds=2))
    assert (run.outcome, run.error.message) == ("not_tried", "It did not finish within the limit of 2 s.")
    assert (run.ended_at - run.created_at).total_seconds() < 3
    assert runtimes_of(psutil.Process()) == before


def test_a_base_that_hangs_leaves_the_run_whole(run_of):
    head = model("(float[1] x) => (float[1] y) { y = Neg(x) }")
    run = run_of(head, against=ENDLESS, limits=RunLimits(seconds=4), cut_short=True)
    assert (run.outcome, alarms(run), run.macs) == ("ran", {}, 0) and run.latency_ms
    assert "limit of 4 s" in run.not_compared


def test_a_memory_bomb_meets_the_limit(run_of):
    bomb = model("(int64[1] size) => (float[1] y) { big = ConstantOfShape(size) y = ReduceSum(big) }")
    run = run_of(bomb, values={"size": [10**9]}, limits=SMALL)
    assert (run.outcome, run.error.message) == ("not_tried", "It needs more memory than the limit of 200 MB.")


def test_a_model_that_cannot_fit_is_not_loaded(run_of):
    run = run_of(model("(float[1000000,100] x) => (float[1000000,100] y) { y = Relu(x) }"), limits=SMALL)
    assert run.outcome == "not_tried" and "the limit is 200 MB" in run.error.message


@pytest.mark.skipif(platform.machine() != "x86_64", reason="Only x86 traps on this division.")
def test_a_model_that_crashes_the_runtime_fails_and_harms_no_other(run_of):
    def divide(number):
        return model("(int64[2] x) => (int64[2] y) { y = Div(number, x) }", number=ints(number, number))

    samples = {"x": ints(-1, -1)}
    crashed = run_of(divide(-(2**63)), samples=samples)
    assert (crashed.outcome, alarms(crashed)) == ("failed", {"fails_to_run": "error"})
    assert crashed.error.message == "The runtime crashed (Floating point exception)."
    sound = run_of(divide(4), against=divide(-(2**63)), samples=samples)
    assert (sound.outcome, alarms(sound)) == ("ran", {}) and "crashed" in sound.not_compared


def test_the_runtime_sees_no_credentials_and_no_onnx(stored, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "made-up")
    with RuntimeProcess() as process:
        StagedModel(stored(layers(1)), tmp_path / "staged", process).load(LoadOptions())
        host = psutil.Process(process._child.pid)
        assert "made-up" not in host.environ().values() and host.environ()["ORT_DISABLE_TELEMETRY"] == "1"
        assert not any("onnx_cpp2py" in region.path for region in host.memory_maps())


def test_the_runtime_dies_with_its_parent(tmp_path):
    onnx.save(ENDLESS, tmp_path / "endless.onnx")
    script = """
import pathlib, sys
from onnxray.running import open_model, run_model
assert "onnxruntime" not in sys.modules
run_model(open_model(pathlib.Path("endless.onnx"), pathlib.Path()), scratch=pathlib.Path())"""
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path) as parent:
        try:
            eventually(lambda: runtimes_of(psutil.Process(parent.pid)))
            host = psutil.Process(*runtimes_of(psutil.Process(parent.pid)))
            eventually(lambda: host.cpu_times().user > 0.8)
        finally:
            parent.kill()
    eventually(lambda: not host.is_running() or host.status() == psutil.STATUS_ZOMBIE)


@pytest.fixture
def by_hash(tmp_path):
    """A model with external data in a subfolder, stored under other names and behind a link."""
    (tmp_path / "weights").mkdir()
    onnx.save(layers(2), tmp_path / "a1", save_as_external_data=True, location="weights/all.bin")
    (tmp_path / "weights/all.bin").rename(tmp_path / "b2")
    (tmp_path / "c3").symlink_to(tmp_path / "b2")

    def with_data(data):
        return Model(tmp_path / "a1", data, analyze_files(tmp_path / "a1", data).report, "stored@1")

    return with_data


@pytest.mark.parametrize("name", ["weights/all.bin", "all.bin"])
def test_data_files_may_lie_anywhere(run_of, by_hash, tmp_path, name):
    x = noise("x", 2, 32)
    y = np.tanh(np.tanh(x @ layer_weight(0)) @ layer_weight(1))
    run = run_of(
        by_hash({name: tmp_path / "c3"}), against=layers(2, w1=-layer_weight(1)), samples={"x": x, "y": y}
    )
    assert run.expected.relative_error < 1e-5
    assert [suspect.node for suspect in run.against.suspects] == ["/block.1/MatMul"]


def test_a_location_may_pass_through_a_folder(run_of, tmp_path):
    proto = parsed(
        "g (float[2] x) => (float[2] y) { y = Add(x, w) }", external("w", [2], location="sub/../w.bin")
    )
    (tmp_path / "w.bin").write_bytes(np.float32([1, 2]).tobytes())
    run = run_of(proto, samples={"x": np.float32([1, 1]), "y": np.float32([2, 3])})
    assert run.expected.relative_error == 0


@pytest.mark.parametrize("in_constants", [False, True])
def test_a_subgraph_may_have_external_data(run_of, tmp_path, in_constants):
    proto = model("""(float[2,32] x, bool flag) => (float[2,32] y) { y = If(flag) <
        then_branch = a () => (float[2,32] t) { t = MatMul(x, w) },
        else_branch = b () => (float[2,32] e) { e = Neg(x) }> }""")
    x, w, branch = noise("x", 2, 32), noise("w", 32, 32), proto.graph.node[0].attribute[0].g
    tensor = onnx.numpy_helper.from_array(w, "w")
    if in_constants:
        branch.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], value=tensor))
    else:
        branch.initializer.append(tensor)
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, convert_attribute=True)
    run = run_of(
        open_model(tmp_path / "m.onnx", tmp_path), samples={"x": x, "flag": np.array(True), "y": x @ w}
    )
    assert run.expected.relative_error < 1e-5


def test_missing_files_are_not_tried(run_of, by_hash, tmp_path):
    run = run_of(by_hash({}))
    assert run.outcome == "not_tried" and "weights/all.bin" in run.error.message
    gone = by_hash({"all.bin": tmp_path / "b2"})
    (tmp_path / "b2").unlink()
    assert run_of(gone).outcome == "not_tried"


def test_an_edited_copy_keeps_weights_of_every_encoding(stored, tmp_path, process):
    w = noise("w", 32, 32)
    proto = model(
        """(float[N,32] x, bool flag) => (float[N,32] y) { h = MatMul(x, raw)
        y = If(flag) <then_branch = yes () => (float[N,32] a) { a = MatMul(h, typed) },
                      else_branch = no () => (float[N,32] b) { b = Relu(h) }> }""",
        raw=w,
    )
    branch = proto.graph.node[1].attribute[0].g
    branch.initializer.append(onnx.helper.make_tensor("typed", 1, w.shape, w.ravel()))
    branch.initializer.append(onnx.helper.make_tensor("counts", 7, [2000], ints(*range(2000))))
    branch.initializer.append(onnx.helper.make_tensor("words", 8, [500], [b"word"] * 500))
    staged = StagedModel(stored(proto), tmp_path / "staged", process)
    staged.load(LoadOptions()).close()
    copy = onnx.load(tmp_path / "staged/onnxray-model.onnx")
    assert copy.graph.initializer == proto.graph.initializer
    assert copy.graph.node[1].attribute[0].g.initializer == branch.initializer
