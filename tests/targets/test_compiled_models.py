"""Models that an execution provider has compiled into an EPContext node."""

import subprocess
import sys

import numpy as np

import onnxray
from onnxray.analysis import analyze, local_data_files
from tests.support.runtimes import require_runtime
from tests.targets.models import judge, write

COMPILE = """
import sys, onnxruntime, onnxruntime_qnn as qnn
onnxruntime.register_execution_provider_library(qnn.get_ep_name(), qnn.get_library_path())
options = onnxruntime.SessionOptions()
options.add_session_config_entry("ep.context_enable", "1")
options.add_session_config_entry("ep.context_embed_mode", "0")
devices = [each for each in onnxruntime.get_ep_devices() if each.ep_name == qnn.get_ep_name()]
options.add_provider_for_devices(devices[:1], {"backend_path": qnn.get_qnn_htp_path()})
onnxruntime.InferenceSession(sys.argv[1], options)
"""


def compiled(folder, source="QNNExecutionProvider", embed_mode=0):
    attributes = f'ep_cache_context = "graph.bin", embed_mode = {embed_mode}, source = "{source}"'
    graph = f"(float[1,4] x) => (float[1,4] y) {{ y = com.microsoft.EPContext<{attributes}>(x) }}"
    return write(folder, graph, imports=', "com.microsoft": 1')


def codes(result):
    return [finding.code for finding in result.findings]


def test_only_the_provider_that_compiled_it_takes_it(tmp_path):
    path = compiled(tmp_path, embed_mode=1)
    assert judge(path, "ort-qnn").verdict == "runs"
    for target in ("ort-cpu-1.32", "ort-nnapi"):
        result = judge(path, target)
        assert result.verdict == "blocked" and "only on QNNExecutionProvider" in result.issues[0].advice
    assert judge(compiled(tmp_path, "OpenVINOExecutionProvider", 1), "ort-qnn").verdict == "blocked"


def test_its_file_is_part_of_the_model(tmp_path):
    path = compiled(tmp_path)
    assert "missing_external_data" in codes(analyze(path))
    (tmp_path / "graph.bin").write_bytes(bytes(5000))
    report = analyze(path)
    assert not {"missing_external_data", "unreferenced_data"} & set(codes(report))
    assert list(local_data_files(path)) == ["graph.bin"]
    assert report.size.file_bytes == path.stat().st_size + 5000
    assert report.size.by_category["attributes"] > 5000 and report.size.by_category["unreferenced"] == 0


def test_an_embedded_graph_names_no_file(tmp_path):
    (tmp_path / "graph.bin").write_bytes(bytes(5000))
    assert local_data_files(compiled(tmp_path, embed_mode=1)) == {}


def test_a_run_on_the_cpu_blames_no_compiled_model(tmp_path):
    run = onnxray.run(compiled(tmp_path, embed_mode=1))
    assert (run.outcome, codes(run)) == ("not_tried", [])
    assert "compiled for QNNExecutionProvider" in run.error.message


def test_a_model_that_qnn_compiled(tmp_path):
    require_runtime("qnn")
    source = write(tmp_path, "(float[1,4] x) => (float[1,4] y) { y = MatMul(x, w) }", weights={"w": (4, 4)})
    subprocess.run([sys.executable, "-c", COMPILE, source], check=True, capture_output=True)
    path = tmp_path / "model_ctx.onnx"
    result = judge(path, "ort-qnn")
    assert (result.verdict, result.issues, list(local_data_files(path))) == ("runs", [], ["model_qnn.bin"])
    run = onnxray.run(path, {"x": np.ones((1, 4), np.float32)}, provider="QNN")
    assert run.outcome == "ran" and "does_not_load" not in codes(run), run.error
