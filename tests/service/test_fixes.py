"""Fixes in the service: a job whose result is an ordinary, linked version."""

import io

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

from tests.service.test_runs import check
from tests.support.runtimes import require_runtime
from tests.support.stack import ok, refused, unique

WEIGHTS = np.random.default_rng(0).normal(size=(32, 64)).astype(np.float32)
X = np.random.default_rng(1).normal(size=(3, 32)).astype(np.float32)


@pytest.fixture(scope="module")
def rig(service_with_runs):
    return service_with_runs


def dense():
    text = "(float[batch,32] x) => (float[batch,64] y) { [dense] y = Gemm(x, w) }"
    proto = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> main {text}')
    proto.graph.initializer.append(numpy_helper.from_array(WEIGHTS, "w"))
    proto.doc_string = unique()
    return proto.SerializeToString()


def post(rig, model, body=None):
    path = f"/models/{model}/versions/1/fixes"
    return rig.request("POST", path, json=body, params={"wait": 120})


def target(rig, definition):
    name = unique()
    ok(rig.request("PUT", f"/targets/{name}", data=definition), 201)
    return name


def test_the_result_is_a_linked_version_that_the_target_takes(rig, name):
    rig.upload(name, dense(), commit="abc1234", run="false")
    own = target(rig, "ops: [MatMul, Add]")
    answer = post(rig, name, {"target": own, "dims": {"batch": 3}})
    fix = ok(answer, 201)
    assert (fix["outcome"], fix["stored_as"]) == ("fixed", f"{name}-fixed@1")
    assert (fix["before"]["verdict"], fix["after"]["verdict"]) == ("blocked", "runs")
    assert answer.headers["Location"].endswith(f"/fixes/{fix['id']}")
    assert rig.get(f"/models/{name}/versions/1/fixes")["items"] == [fix]
    assert rig.get(f"/models/{name}/versions/1/fixes/latest") == fix

    result = rig.get(f"/models/{name}-fixed/versions/1", wait=120)
    assert (result["derived_from"], result["commit"]) == (f"{name}@1", "abc1234")
    assert result["summary"]["inputs"][0]["shape"] == [3, 32]
    assert rig.get(f"/models/{name}/versions/1")["derived_from"] is None

    ok(rig.request("DELETE", f"/models/{name}"), 204)  # The result stands alone.
    content = rig.request("GET", f"/models/{name}-fixed/versions/1/files/model.onnx").content
    (y,) = onnxruntime.InferenceSession(content).run(None, {"x": X})
    np.testing.assert_allclose(y, X @ WEIGHTS, atol=1e-4)


def test_a_result_is_compared_with_its_source_and_not_with_an_earlier_fix(rig, name):
    rig.upload(name, dense(), run="false")
    ok(post(rig, name, {"int8": True}), 201)
    assert ok(post(rig, name), 201)["stored_as"] == f"{name}-fixed@2"
    against = rig.get(f"/models/{name}-fixed/versions/2/runs/latest", wait=120)["against"]
    assert (against["version"], against["relative_error"]) == (f"{name}@1", 0)
    digest = rig.request("GET", f"{rig.url}/models/{name}-fixed/versions/2/changes").text
    assert f"base={name}@1" in digest.replace("%40", "@")


def test_the_worker_verifies_on_the_targets_engine_and_the_pages_say_so(rig, name):
    require_runtime("mnn")
    text = "(float[2,3] x) => (float[2,3] y) <float[1] w = {0.3}> { y = Mod<fmod=1>(x, w) }"
    proto = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> main {text}')
    rig.upload(name, proto.SerializeToString(), run="false")
    verified, predicted = (ok(post(rig, name, {"target": each}), 201) for each in ("mnn", "ort-cpu-1.16"))
    assert (verified["verified_on_target"], verified["target_runtime"]["name"]) == (True, "mnn")
    assert "rewritten" in [change["code"] for change in verified["changes"]]
    assert predicted["verified_on_target"] is False
    fixes = f"{rig.url}/models/{name}/versions/1/fixes"
    assert "Fixed and verified on mnn" in rig.request("GET", f"{fixes}/{verified['id']}").text
    assert "is only a prediction" in rig.request("GET", f"{fixes}/{predicted['id']}").text
    listed = rig.request("GET", fixes).text
    assert "verified on the target" in listed and "predicted for the target" in listed


def test_stored_samples_calibrate(rig, name):
    rig.upload(name, dense(), run="false")
    samples = io.BytesIO()
    np.savez(samples, x=X)
    ok(rig.request("PUT", f"/models/{name}/samples/real", data=samples.getvalue()), 201)
    fix = ok(
        post(rig, name, {"int8": True, "int8_mode": "static", "samples": "real", "store_as": f"{name}-int8"}),
        201,
    )
    assert (fix["stored_as"], fix["samples"]) == (f"{name}-int8@1", "real")
    assert "QDQ" in fix["changes"][-1]["message"]


def test_a_goal_that_cannot_be_met_stores_nothing(rig, name):
    rig.upload(name, dense(), run="false")
    fix = ok(post(rig, name, {"target": target(rig, "ops: [Relu]")}), 201)
    assert (fix["outcome"], fix["stored_as"], fix["after"]) == ("not_fixed", None, None)
    assert fix["obstacles"][0]["nodes"] == ["dense"]
    refused(rig.request("GET", f"/models/{name}-fixed"), 404, "model_not_found")


def test_a_bad_request_queues_nothing(rig, name):
    rig.upload(name, dense(), run="false")
    refused(post(rig, name, {"target": "no-such"}), 404, "target_not_found")
    refused(post(rig, name, {"samples": "no-such"}), 404, "samples_not_found")
    refused(post(rig, name, {"store_as": "a/b"}), 422, "invalid_name")
    for body in ({"float16": True, "int8": True}, {"dims": {"bach": 1}}, {"min_cosine": 2}, {"colour": 1}):
        assert post(rig, name, body).status_code == 422
    refused(rig.request("GET", f"/models/{name}/versions/1/fixes/7"), 404, "fix_not_found")
    assert rig.get(f"/models/{name}/versions/1/fixes")["items"] == []


def test_the_token_must_be_allowed_to_write_the_result(rig, name):
    rig.upload(name, dense(), run="false")
    refused(post(rig.client("write", name), name), 403, "model_not_allowed")


def test_a_label_that_is_used_again_is_neither_an_old_fixs_result_nor_its_source(rig, name):
    rig.upload(name, dense(), run="false")
    old = ok(post(rig, name, {"dims": {"batch": 3}}), 201)
    ok(rig.request("DELETE", f"/models/{name}-fixed"), 204)
    assert ok(post(rig, name, {"dims": {"batch": 5}}), 201)["stored_as"] == old["stored_as"]
    path = f"/models/{name}/versions/1/fixes/{old['id']}"
    assert rig.get(path)["stored_as"] is None
    page = rig.request("GET", rig.url + path).text
    assert "has been deleted" in page and f"{name}-fixed/versions/1/files" not in page

    ok(rig.request("DELETE", f"/models/{name}"), 204)
    rig.upload(name, dense(), run="false")
    assert rig.get(f"/models/{name}-fixed/versions/1")["derived_from"] is None


def softmax(axis):
    text = f"(float[batch,32] x) => (float[batch,32] y) {{ [weigh] y = Softmax<axis = {axis}>(x) }}"
    proto = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> main {text}')
    proto.doc_string = unique()
    return proto.SerializeToString()


def store_softmax_samples(rig, model, set_name):
    content = io.BytesIO()
    np.savez(content, x=X, y=np.exp(X) / np.exp(X).sum(-1, keepdims=True))
    ok(rig.request("PUT", f"/models/{model}/samples/{set_name}", data=content.getvalue()), 201)


def suspected_changes(rig, model):
    run = rig.get(f"/models/{model}/versions/1/runs/latest", wait=120)
    return [(each["node"], each["change"]) for each in run["expected"]["suspects"]]


def test_a_wrong_attribute_is_named_and_repaired(rig, name):
    store_softmax_samples(rig, name, "build-1")
    rig.upload(name, softmax(0), samples="build-1")
    assert suspected_changes(rig, name) == [("weigh", "axis 0 → -1")]
    assert "needs samples" in post(rig, name, {"repair": True}).text
    fix = ok(post(rig, name, {"repair": True, "samples": "default"}), 201)
    assert (fix["outcome"], fix["changes"][0]["names"]) == ("fixed", ["weigh"])
    content = rig.request("GET", f"/models/{name}-fixed/versions/1/files/model.onnx").content
    (y,) = onnxruntime.InferenceSession(content).run(None, {"x": 2 * X})
    np.testing.assert_allclose(y.sum(-1), 1, atol=1e-5)


def test_a_stored_set_is_searched_only_when_a_rule_fails_on_it(rig, name):
    store_softmax_samples(rig, name, "default")
    rig.upload(name, softmax(0))
    assert suspected_changes(rig, name) == []
    assert ok(check(rig, name, "run: {expected: {min_cosine: 0.1}}"), 200)["passed"]
    assert rig.get(f"/models/{name}/versions/1/runs")["total"] == 1
    verdict = ok(check(rig, name, "run: {expected: {max_relative_error: 1%}}"), 200)
    [failed] = [result for result in verdict["results"] if result["status"] == "failed"]
    assert "axis 0 → -1" in failed["causes"][0]["message"]
