"""Teams share a service: none holds up another's builds, or learns of another's models."""

import io
import zipfile
from contextlib import contextmanager

import msgspec
import onnx.parser
import pytest

from onnxray.db import tables
from onnxray.gate.verdict import RuleResult, Verdict
from onnxray.registry import Access
from onnxray.registry.hiding import visible_verdict
from tests.service.conftest import WAYS, running
from tests.service.samples import dense
from tests.support.servers import alive, eventually
from tests.support.stack import ok, refused, unique


@pytest.fixture(scope="module", params=WAYS)
def rig(request, tmp_path_factory):
    settings = {"auth": "tokens", "run": "on", "max_queue": 6, "lease_seconds": 12}
    with running(request, tmp_path_factory.mktemp("sharing"), **settings) as rig:
        yield rig


@contextmanager
def held(rig, queue):
    """Inside, no job of this queue gets past its start."""
    # A runner's job may wait for ever, and a delivery for its next attempt.
    own = tables.jobs.c.runner.is_(None), tables.jobs.c.queue != "deliveries"
    eventually(lambda: not rig.count(tables.jobs, *own))
    (rig.folder / f"hold-{queue}").touch()
    try:
        yield
    finally:
        (rig.folder / f"hold-{queue}").unlink()


def uploaded(rig, **params):
    name = unique()
    rig.upload(name, dense(), **params)
    return name, f"/models/{name}/versions/1"


def test_a_gates_run_waits_for_no_fix(rig):
    _, version = uploaded(rig, run="false")
    with held(rig, "fixes"):
        ok(rig.request("POST", f"{version}/fixes"), 202)
        rig.held_child()
        verdict = ok(rig.request("POST", f"{uploaded(rig)[1]}/check", data="run: {}"), 200)
        assert verdict["passed"] and rig.get(f"{version}/fixes/latest")["status"] == "running"
    assert rig.get(f"{version}/fixes/latest", wait=120)["outcome"] == "fixed"


def test_a_gates_run_goes_before_queued_runs_and_a_long_one_gives_way(rig):
    _, version = uploaded(rig, run="false")
    with held(rig, "runs"):
        others = [ok(rig.request("POST", f"{version}/runs", json={"dims": {"batch": 2}}), 202) for _ in "12"]
        rig.held_child()
        refused(
            rig.request("POST", f"{version}/check", data="run: {}", params={"wait": 0}), 429, "run_pending"
        )
        gates = rig.get(f"{version}/runs/latest")["id"]
        eventually(lambda: rig.get(f"{version}/runs/{gates}")["status"] == "running")
        assert [rig.get(f"{version}/runs/{run['id']}")["status"] for run in others] == ["queued"] * 2
    assert [rig.get(f"{version}/runs/{run['id']}", wait=120)["outcome"] for run in others] == ["ran"] * 2


def test_a_models_name_means_what_the_commit_built_and_not_its_fix(rig):
    (source, original), (_, version) = (uploaded(rig, commit="abc", run="false") for _ in "12")
    ok(rig.request("POST", f"{original}/fixes", json={"store_as": source}, params={"wait": 120}), 201)
    assert rig.get(f"/models/{source}/versions/2", wait=120)["commit"] == "abc"
    ok(rig.request("POST", f"{version}/check", data=f"run: {{against: {source}}}"), 200)
    assert rig.get(f"{version}/runs/latest")["against"]["version"] == f"{source}@1"


def test_a_bundles_parts_take_one_turn(rig, name):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as parts:
        for index in range(4):
            parts.writestr(f"part{index}.onnx", dense())
    with held(rig, "runs"):
        ok(
            rig.request("POST", f"/bundles/{name}/versions", data=archive.getvalue(), params={"wait": 120}),
            201,
        )
        rig.held_child()
        model, _ = uploaded(rig)
    names = [model, *(f"{name}.part{index}" for index in range(4))]
    ends = {each: rig.get(f"/models/{each}/versions/1/runs/latest", wait=120)["ended_at"] for each in names}
    assert sorted(ends, key=ends.get).index(model) == 1


@pytest.mark.parametrize(("kind", "outcome"), [("runs", "not_tried"), ("fixes", "not_fixed")])
def test_cancelling_stops_the_work_and_stores_nothing(rig, kind, outcome):
    model, version = uploaded(rig, run="false")
    with held(rig, kind):
        first, second = (
            f"{version}/{kind}/{ok(rig.request('POST', f'{version}/{kind}'), 202)['id']}" for _ in "12"
        )
        child = rig.held_child()
        refused(rig.client("read").request("DELETE", first), 403, "insufficient_scope")
        for path, status in ((second, "queued"), (first, "running")):
            assert rig.get(path)["status"] == status
            ok(rig.request("DELETE", path), 204)
            assert rig.get(path)["outcome"] == outcome and "was cancelled by" in str(rig.get(path))
        eventually(lambda: not alive(child))
    refused(rig.request("DELETE", first), 409, "already_ended")
    refused(rig.request("GET", f"/models/{model}-fixed"), 404, "model_not_found")
    assert ok(rig.request("POST", f"{version}/{kind}", params={"wait": 120}), 201)["outcome"] in (
        "ran",
        "fixed",
    )


def test_a_cancelled_run_passes_no_gate(rig):
    with held(rig, "runs"):
        _, version = uploaded(rig)
        ok(rig.request("DELETE", f"{version}/runs/latest"), 204)
    for policy in ("run: {}", "forbid: [{severity: error}]"):
        verdict = ok(rig.request("POST", f"{version}/check", data=policy), 200)
        assert not verdict["passed"] and "cancelled" in verdict["results"][0]["message"]


def test_no_backlog_gets_another_models_gate_refused(rig):
    others = [uploaded(rig, run="false")[0] for _ in range(4)]
    (_, flooded), (_, quiet) = uploaded(rig, run="false"), uploaded(rig, run="false")

    def check(client, version, policy):
        return ok(client.request("POST", f"{version}/check", data=policy, params={"wait": 0}), 429)["code"]

    with held(rig, "runs"):
        ok(rig.request("POST", f"{flooded}/runs"), 202)
        rig.held_child()
        reader = rig.client("read")
        codes = [check(reader, flooded, f"run: {{against: {other}}}") for other in others]
        assert codes == ["run_pending", "queue_full", "queue_full", "queue_full"]
        assert check(rig, flooded, f"run: {{against: {others[-1]}}}") == "run_pending"
        assert [rig.request("POST", f"{flooded}/runs").status_code for _ in range(5)] == [202] * 4 + [429]
        assert check(rig, quiet, "run: {}") == "run_pending"


def test_a_limited_token_learns_nothing_of_a_model_that_its_own_was_compared_with(rig):
    (secret, _), (own, version) = uploaded(rig), uploaded(rig)
    policy = f"run: {{against: {secret}, outputs: {{min_cosine: 0.99999}}, latency: {{max: 0.00001ms}}}}"
    verdict = ok(rig.request("POST", f"{version}/check", data=policy, params={"record": "true"}), 200)
    ok(rig.request("POST", f"{version}/acceptances", json={"reason": "Meant."}), 201)
    run = rig.get(f"{version}/runs/latest")
    assert secret in str(verdict) and run["against"]["version"] == f"{secret}@1"

    limited = rig.client("read", own)
    paths = ["runs", f"runs/{run['id']}", "acceptances", "nodes/0", "findings"]
    paths += [f"verdict?format={form}" for form in ("json", "markdown", "junit", "comment", "text")]
    pages = [version, f"{version}/runs", f"{version}/runs/{run['id']}", f"{version}/graph", f"/models/{own}"]
    for path in [*(f"{version}/{each}" for each in paths), *(rig.url + each for each in pages)]:
        answer = limited.request("GET", path)
        assert answer.status_code == 200 and secret not in answer.text, path
    assert limited.get(f"{version}/runs/latest")["against"] is None
    shown = limited.get(f"{version}/verdict")
    assert "cosine " not in str(shown) and len(shown["results"]) == len(verdict["results"])


def test_a_stored_policy_does_not_name_a_hidden_model(rig):
    (secret, _), (own, version) = uploaded(rig), uploaded(rig)
    policy, text = f"/models/{own}/policy", f"run: {{against: {secret}@1}}\nforbid: [{{severity: error}}]"
    ok(rig.request("PUT", policy, data=text), 200)
    limited = rig.client("write", own)
    pages = [f"{rig.url}/models/{own}", rig.url + version]
    for path in (policy, f"{policy}?format=text", f"{version}/check", f"{version}/check?format=text", *pages):
        answer = limited.request("GET", path)
        assert answer.status_code == 200 and secret not in answer.text, path
    shown = limited.request("GET", f"{policy}?format=text").text
    refused(limited.request("PUT", policy, data=shown), 422, "invalid_policy")
    assert rig.request("GET", f"{policy}?format=text").text == text


def test_a_verdict_does_not_say_what_was_kept_of_a_hidden_models_decisions():
    result = RuleResult("run[against=secret]", True, "passed", "Runs.")
    answers = ["Against secret@1 it keeps 3 of 4 classes.", "Its accuracy is 75%."]
    verdict = Verdict(True, None, "Passed.", [result], answers=answers, bases={"secret@1": answers[:1]})
    assert visible_verdict(Access(pattern="own"), verdict).answers == answers[1:]


def test_a_verdict_of_an_earlier_release_names_no_hidden_model():
    results = [
        {"rule": "run[against=secret]", "passed": True, "status": "passed", "message": "Runs."},
        {"rule": "forbid.fails_to_run", "passed": False, "status": "failed", "message": "secret is gone."},
        {"rule": "limits.macs.max", "passed": True, "status": "passed", "message": "Few enough."},
    ]
    stored = {"passed": False, "baseline": None, "headline": "Failed.", "results": results}
    verdict = msgspec.convert(stored | {"measurements": ["Against secret@1: cosine 1."]}, Verdict)
    shown = visible_verdict(Access(pattern="own"), verdict)
    assert "secret" not in str(shown) and shown.results[2].message == "Few enough."


@pytest.mark.parametrize(
    "body",
    [
        "(float[1,2] x) => (float[1,2] y) { z = Sub(x, x) y = Div(z, z) }",
        "(float[3] a) => (float[3] y) { y = Neg(a) }",
    ],
    ids=["non_finite", "not_comparable"],
)
def test_no_finding_names_a_hidden_base(rig, body):
    secret, own = unique(), unique()
    for name, graph in ((secret, "(float[1,2] x) => (float[1,2] y) { y = Relu(x) }"), (own, body)):
        model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> g {graph}')
        rig.upload(name, model.SerializeToString(), run="false")
    version = f"/models/{own}/versions/1"
    policy = f"run: {{against: {secret}}}\nforbid: [{{severity: info}}, non_finite_output]"
    ok(rig.request("POST", f"{version}/check", data=policy, params={"record": "true"}), 200)
    for path in (f"{version}/runs/latest", f"{version}/verdict"):
        assert secret in str(rig.get(path)["findings" if "runs" in path else "results"])
        assert secret not in str(rig.client("read", own).get(path))


def test_a_policy_without_runs_does_not_tell_of_a_hidden_base(rig):
    """Its verdict shows what the version's first run measured, and someone else chose that run's base."""
    (secret, _), (own, version) = uploaded(rig), uploaded(rig, run="false")
    ok(rig.request("POST", f"{version}/runs", json={"against": f"{secret}@1"}, params={"wait": 120}), 201)
    for client, is_told in ((rig, True), (rig.client("read", own), False)):
        verdict = ok(client.request("POST", f"{version}/check", data="limits: {macs: 1G}"), 200)
        assert (secret in str(verdict)) == is_told
    ok(rig.request("PUT", f"/models/{own}/policy", data="limits: {macs: 1G}"), 200)
    assert secret not in rig.client("read", own).request("GET", rig.url + version).text


def test_a_fix_does_not_name_a_hidden_source_or_result(rig):
    (source, version), result = uploaded(rig, run="false"), unique()
    fix = ok(rig.request("POST", f"{version}/fixes", json={"store_as": result}, params={"wait": 120}), 201)
    rig.get(f"/models/{result}/versions/1", wait=120)
    for own, hidden, paths in (
        (source, result, [f"{version}/fixes", f"{version}/fixes/{fix['id']}"]),
        (result, source, [f"/models/{result}", f"/models/{result}/versions/1"]),
    ):
        limited = rig.client("read", own)
        for path in (*paths, *(rig.url + each for each in paths)):
            answer = limited.request("GET", path)
            assert answer.status_code == 200 and hidden not in answer.text, path


def test_the_page_of_pending_work_offers_to_cancel_it(rig):
    _, version = uploaded(rig, run="false")
    for kind in ("runs", "fixes"):
        with held(rig, kind):
            path = f"{version}/{kind}/{ok(rig.request('POST', f'{version}/{kind}'), 202)['id']}"
            form = f'data-method="DELETE" data-url="/api/v1{path}"'
            assert form in rig.request("GET", rig.url + path).text
            assert form not in rig.client("read").request("GET", rig.url + path).text
