"""Runs in the service: queued with a report, started by hand or by a gate, and fed by sample sets."""

import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

from onnxray.db import tables
from tests.service.samples import dense, digest, with_data
from tests.support.servers import eventually
from tests.support.stack import ok, refused, unique

INSTALLED = "ort-cpu-" + ".".join(onnxruntime.__version__.split(".")[:2])
WEIGHTS = np.arange(32, dtype=np.float32).reshape(8, 4) / 16 - 1
X = np.linspace(-1, 1, 24, dtype=np.float32).reshape(3, 8)


@pytest.fixture(scope="module")
def rig(service_with_runs):
    return service_with_runs


def parsed(text, **weights):
    proto = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> main {text}')
    proto.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    proto.doc_string = unique()
    return proto.SerializeToString()


def linear(gain=1.0):
    """y = (x @ WEIGHTS) * gain, so against a gain of 1 its relative error is |gain - 1|."""
    text = "(float[batch,8] x) => (float[batch,4] y) { h = MatMul(x, w)  [scale] y = Mul(h, gain) }"
    return parsed(text, w=WEIGHTS, gain=np.float32([gain] * 4))


def npz(**arrays):
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()


def latest_run(rig, model, ref="latest"):
    return rig.get(f"/models/{model}/versions/{ref}/runs/latest", wait=120)


def check(rig, model, policy, **params):
    return rig.request("POST", f"/models/{model}/versions/latest/check", data=policy, params=params)


def test_a_plain_upload_is_run_against_its_baseline(rig, name):
    rig.upload(name, linear(), dim="batch=5")
    ok(rig.send(name, linear(1.5)), 202)
    run, first = latest_run(rig, name), latest_run(rig, name, "1")
    assert (first["outcome"], first["runner"], first["against"]) == ("ran", "local", None)
    assert first["runtime"] == {"name": "onnxruntime", "version": onnxruntime.__version__}
    assert (run["dims"], run["outputs"][0]["shape"], run["macs"]) == ({"batch": 5}, [5, 4], 5 * 8 * 4)
    assert run["against"]["version"] == f"{name}@1"
    assert run["against"]["relative_error"] == pytest.approx(0.5, rel=1e-4)
    assert run["against"]["suspects"][0]["node"] == "scale"

    runs = f"/models/{name}/versions/2/runs"
    assert rig.items(runs) == [run] and rig.get(f"{runs}/{run['id']}") == run
    assert rig.get(f"{runs}/latest/profile")["total_ms"] > 0
    refused(rig.request("GET", f"{runs}/{first['id']}"), 404, "run_not_found")
    ok(rig.request("POST", f"/models/{name}/versions/2/reanalyze?wait=60"), 200)
    assert rig.get(runs)["total"] == 1


def test_external_data_is_run_and_a_run_can_be_declined(rig, name):
    rig.upload(name, *with_data(), run="false")
    runs = f"/models/{name}/versions/1/runs"
    refused(rig.request("GET", f"{runs}/latest"), 404, "run_not_found")
    started = rig.request("POST", runs, params={"wait": 120})
    assert ok(started, 201)["outcome"] == "ran" and rig.get(started.headers["Location"]) == started.json()


def test_a_run_delays_no_analysis_and_outlives_its_worker(rig, name):
    (worker,) = eventually(lambda: [each for each in rig.parts("worker") if each.cmdline()[-1] == "runs"])
    eventually(lambda: not rig.count(tables.jobs))
    worker.suspend()
    try:
        assert [rig.upload(name, dense())["status"] for _ in range(2)] == ["succeeded"] * 2
        assert rig.get(f"/models/{name}/versions/2/runs/latest")["status"] == "queued"
        refused(rig.request("GET", f"/models/{name}/versions/2/runs/latest/profile"), 409, "run_pending")
        assert "runs queue" in refused(check(rig, name, "run: {}", wait=0.2), 429, "run_pending")
        assert ok(check(rig, name, "limits: {macs: 1G}"), 200)["passed"]
    finally:
        worker.kill()
    assert ok(check(rig, name, "run: {}"), 200)["passed"]
    assert rig.get(f"/models/{name}/versions/2/runs")["total"] == 1


def test_a_real_refusal_corrects_the_verdicts_and_is_found_by_search(rig, name):
    text = "(float[N,2,6,6] x) => (float[N,2,9,9] y) { y = MaxPool<kernel_shape=[2,2], pads=[2,2,2,2]>(x) }"
    rig.upload(name, parsed(text))
    run = latest_run(rig, name)
    assert (run["outcome"], run["findings"][0]["code"]) == ("refused", "does_not_load")
    refused(rig.request("GET", f"/models/{name}/versions/1/runs/latest/profile"), 404, "profile_not_found")
    for _ in range(2):
        entries = {each["target"]: each for each in rig.items(f"/models/{name}/versions/1/compatibility")}
        assert (entries[INSTALLED]["verdict"], entries[INSTALLED]["confirmed_by_run"]) == (
            "blocked",
            run["id"],
        )
        assert entries["ort-cpu-1.20"]["verdict"] == "unknown"
        for filters, total in [
            ({"finding": "does_not_load"}, 1),
            ({"target": INSTALLED, "verdict": "blocked"}, 1),
            ({"target": INSTALLED, "verdict": "runs"}, 0),
        ]:
            assert rig.get(f"/models/{name}/versions", **filters)["total"] == total
        for policy in (f"targets: [{INSTALLED}]", "forbid: [does_not_load]", "forbid: [{severity: error}]"):
            assert not ok(check(rig, name, policy), 200)["passed"]
        ok(rig.request("POST", f"/models/{name}/versions/1/reanalyze?wait=60"), 200)


def test_samples_with_expected_outputs(rig, name):
    samples = f"/models/{name}/samples"
    content = npz(x=X.astype(np.float64), y=X @ WEIGHTS)
    assert ok(rig.request("PUT", f"{samples}/default", data=content), 201)["case_count"] == 1
    rig.upload(name, linear(1.25))
    run = latest_run(rig, name)
    assert (run["samples"], run["outputs"][0]["shape"]) == ("default", [3, 4])
    assert run["expected"]["relative_error"] == pytest.approx(0.25, rel=1e-4)
    assert "float64" in rig.get(f"{samples}/default")["notes"][0]
    assert rig.request("GET", f"{samples}/default/file").content == content

    policy = "run: {expected: {max_relative_error: 1%}}"
    assert not ok(check(rig, name, policy), 200)["passed"]
    ok(rig.request("PUT", f"{samples}/default", data=npz(x=X, y=X @ WEIGHTS * 1.25)), 200)
    assert ok(check(rig, name, policy), 200)["passed"]
    assert rig.get(f"/models/{name}/versions/1/runs")["total"] == 3  # The failed rule asked for a cause.
    eventually(lambda: digest(content) not in rig.stored_digests())

    (kept,) = rig.items(samples)
    assert kept["sha256"] in rig.stored_digests()
    ok(rig.request("DELETE", f"/models/{name}"), 204)
    eventually(lambda: kept["sha256"] not in rig.stored_digests())


def test_only_a_versions_own_expected_outputs_count_by_default(rig, name):
    policy = "run:\nforbid: [{severity: error}]"
    for samples in ("default", "build-2"):
        ok(rig.request("PUT", f"/models/{name}/samples/{samples}", data=npz(x=X, y=X @ WEIGHTS)), 201)
    rig.upload(name, linear(1.25))
    assert ok(check(rig, name, policy), 200)["passed"]
    rig.upload(name, linear(1.25), samples="build-2")
    assert not ok(check(rig, name, policy), 200)["passed"]
    codes = [[each["code"] for each in latest_run(rig, name, ref)["findings"]] for ref in "12"]
    assert ["differs_from_expected" in each for each in codes] == [False, True]


def test_a_stored_set_that_becomes_a_versions_own_is_run_again(rig, name):
    policy = "forbid: [{severity: error}]"
    ok(rig.request("PUT", f"/models/{name}/samples/default", data=npz(x=X, y=X @ WEIGHTS)), 201)
    content = linear(1.25)
    rig.upload(name, content, version="1")
    assert ok(check(rig, name, policy), 200)["passed"]
    rig.upload(name, content, version="1", samples="default")
    assert not ok(check(rig, name, policy), 200)["passed"]


def test_one_npy_with_no_batch_axis_is_a_sample_set(rig, name):
    content = io.BytesIO()
    np.save(content, X[0])
    ok(rig.request("PUT", f"/models/{name}/samples/default", data=content.getvalue()), 201)
    rig.upload(name, linear())
    run = latest_run(rig, name)
    assert (run["outcome"], run["input_shapes"]) == ("ran", {"x": [1, 8]})


def test_samples_that_come_with_a_version_serve_it_alone(rig, name):
    ok(rig.request("PUT", f"/models/{name}/samples/build-1", data=npz(x=X)), 201)
    assert "build-1" in refused(rig.send(name, linear(), samples="build1"), 404, "samples_not_found")
    rig.upload(name, linear(), samples="build-1")
    assert ok(check(rig, name, "run: {samples: default}"), 200)["passed"]
    rig.upload(name, linear())
    assert [latest_run(rig, name, ref)["samples"] for ref in "12"] == ["build-1", None]
    assert "default" in ok(check(rig, name, "run: {samples: default}"), 200)["results"][0]["message"]


@pytest.mark.parametrize(
    ("content", "code", "words"),
    [
        (npz(input=X), "samples_do_not_fit", "x"),
        (npz(x=X[:, :7]), "samples_do_not_fit", "[batch, 8]"),
        (npz(x=X.astype(str)), "samples_do_not_fit", "float32"),
        (npz(x=np.array([{}], object)), "invalid_samples", "pickle"),
        (b"x,y\n1,2\n", "invalid_samples", "npz"),
    ],
    ids=["name", "shape", "type", "pickle", "text"],
)
def test_wrong_samples_are_refused_with_the_cause(rig, name, content, code, words):
    rig.upload(name, linear(), run="false")
    assert words in refused(rig.request("PUT", f"/models/{name}/samples/default", data=content), 422, code)
    assert rig.items(f"/models/{name}/samples") == [] and digest(content) not in rig.stored_digests()


def test_samples_that_no_longer_fit_say_nothing_about_the_model(rig, name):
    ok(rig.request("PUT", f"/models/{name}/samples/default", data=npz(pixels=X)), 201)
    rig.upload(name, linear())
    run = latest_run(rig, name)
    assert run["outcome"] == "not_tried" and "pixels" in run["error"]["message"]
    refused(rig.request("POST", f"/models/{name}/versions/1/runs"), 422, "samples_do_not_fit")


def test_a_gate_compares_with_another_model_of_the_same_commit_once(rig, name):
    reference = unique("float")
    for commit, gain in [("aaaaaaa", 1.0), ("bbbbbbb", 3.0)]:
        rig.upload(reference, linear(gain), commit=commit, run="false")
    rig.upload(name, linear(1.1), commit="aaaaaaa", run="false")
    policy = f"run: {{against: {reference}, outputs: {{max_relative_error: %s}}}}"
    with ThreadPoolExecutor(3) as pool:
        verdicts = list(pool.map(lambda most: ok(check(rig, name, policy % most), 200), ["5%", "15%", "20%"]))
    assert [verdict["passed"] for verdict in verdicts] == [False, True, True]
    assert [run["against"]["version"] for run in rig.items(f"/models/{name}/versions/1/runs")] == [
        f"{reference}@1"
    ]

    hidden = ok(check(rig.client("read", name), name, policy % "15%"), 200)
    assert not hidden["passed"] and "no model" in hidden["results"][0]["message"]
    rig.upload(name, linear(), commit="ccccccc", run="false")
    assert "ccccccc" in ok(check(rig, name, policy % "15%"), 200)["results"][0]["message"]


@pytest.mark.parametrize(
    ("body", "status", "code"),
    [
        ({"runner": "jetson"}, 404, "runner_not_found"),
        ({"samples": "absent"}, 404, "samples_not_found"),
        ({"against": "absent@1"}, 404, "model_not_found"),
        ({"dims": {"batch": -1}}, 422, "invalid_parameter"),
        ({"dims": {"batch": "many"}}, 422, "invalid_parameter"),
        ({"values": {"flag": {}}}, 422, "invalid_parameter"),
        ({"dim": {"batch": 1}}, 422, "unknown_parameter"),
    ],
)
def test_a_bad_request_starts_no_run(rig, name, body, status, code):
    rig.upload(name, linear(), run="false")
    refused(rig.request("POST", f"/models/{name}/versions/1/runs", json=body), status, code)
    assert rig.items(f"/models/{name}/versions/1/runs") == []


def test_a_version_whose_files_are_gone_is_not_tried(rig, name):
    content = linear()
    rig.upload(name, content, run="false")
    rig.registry.storage.delete(digest(content))
    run = ok(rig.request("POST", f"/models/{name}/versions/1/runs?wait=60"), 201)
    assert run["outcome"] == "not_tried" and "Upload them again" in run["error"]["message"]
    assert "Upload them again" in refused(check(rig, name, "run: {}"), 409, "evidence_lost")
    rig.upload(name, content)
    assert ok(check(rig, name, "run: {}"), 200)["passed"]


def test_with_runs_off_nothing_is_run_and_no_run_rule_passes(service, name):
    service.upload(name, linear())
    runs = f"/models/{name}/versions/1/runs"
    assert service.items(runs) == []
    refused(service.request("POST", runs), 409, "runs_off")
    verdict = ok(check(service, name, "run: {}"), 200)
    assert not verdict["passed"] and "ONNXRAY_RUN" in verdict["results"][0]["message"]


def test_a_run_on_other_inputs_does_not_change_a_verdict_and_check_agrees(rig, name, tmp_path):
    policy = "forbid: [{severity: error}]"
    for file, op_type in [("base", "Abs"), ("head", "Sqrt")]:
        (tmp_path / file).write_bytes(parsed(f"(float[2,8] x) => (float[2,8] y) {{ y = {op_type}(x) }}"))
        rig.upload(name, tmp_path / file)
    assert not ok(check(rig, name, policy), 200)["passed"]
    ok(rig.request("PUT", f"/models/{name}/samples/ones", data=npz(x=np.ones((2, 8), np.float32))), 201)
    assert ok(check(rig, name, "run: {samples: ones}"), 200)["passed"]
    assert not ok(check(rig, name, policy), 200)["passed"]

    (tmp_path / "policy").write_text(policy)
    local = rig.run(
        "check", f"{tmp_path}/head", "--baseline", f"{tmp_path}/base", "--policy", f"{tmp_path}/policy"
    )
    assert local.returncode == 1 and "NaN" in local.stdout
