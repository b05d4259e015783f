"""The service answers once a run has what the rules need, and finishes the run afterwards."""

from contextlib import contextmanager

import pytest

from onnxray.db import tables
from onnxray.registry.runs import progress
from onnxray.report.runs import RunError
from tests.gate.runs import busy_run, sound_run
from tests.service.test_runs import check, latest_run, linear, parsed
from tests.support.servers import eventually
from tests.support.stack import ok, refused, unique

OUTPUTS = "run: {outputs: {max_relative_error: 1%}}"
MIXING = "(float[batch,8] x) => (float[batch,8] y) { m = ReduceMean<axes=[0]>(x) y = Sub(x, m) }"


@contextmanager
def holding_latency(rig):
    eventually(lambda: not rig.count(tables.jobs))  # An earlier run would be held too.
    hold = rig.folder / "hold-latency"
    hold.touch()
    try:
        yield
    finally:
        hold.unlink()


def test_only_a_rule_that_needs_a_later_stage_waits_for_it(service_with_runs, name):
    rig = service_with_runs
    rig.upload(name, linear())
    with holding_latency(rig):
        rig.upload(name, linear(1.001))
        assert ok(check(rig, name, OUTPUTS, wait=120), 200)["passed"]
        assert ok(check(rig, name, "run: {peak_memory: {max: 1GB}}", wait=120), 200)["passed"]
        so_far = rig.get(f"/models/{name}/versions/2/runs/latest")
        assert (so_far["status"], so_far["outcome"]) == ("running", None)
        assert so_far["against"]["relative_error"] == pytest.approx(0.001, rel=0.01)
        for waiting in (
            "latency: {max: 1000}",
            "latency: {max_increase: 900%}",
            "outputs: {max_relative_error: 0}",
        ):
            refused(check(rig, name, f"run: {{{waiting}}}", wait=0.1), 429, "run_pending")
    [_, failed] = ok(check(rig, name, "run: {outputs: {max_relative_error: 0}}", wait=120), 200)["results"]
    assert failed["causes"][0]["node"] == "scale"
    run = latest_run(rig, name)
    assert run["id"] == so_far["id"] and run["latency_ms"] and run["against"]["latency_ratio"]
    assert rig.get(f"/models/{name}/versions/2/runs/latest/profile")["total_ms"] > 0


def test_a_run_so_far_hides_a_base_that_the_token_may_not_see(service_with_runs, name):
    rig, secret = service_with_runs, unique("secret")
    for model in (secret, name):
        rig.upload(model, linear(), run="false")
    with holding_latency(rig):
        ok(check(rig, name, f"run: {{against: {secret}}}", wait=120), 200)
        path = f"/models/{name}/versions/1/runs/latest"
        assert secret in str(rig.get(path)) and secret not in str(rig.client("read", name).get(path))
        page = rig.request("GET", f"{rig.url}/models/{name}/versions/1/runs/{rig.get(path)['id']}")
        assert page.status_code == 200 and "It is running" in page.text


def test_an_early_verdict_lists_a_new_warning(service_with_runs, name):
    rig = service_with_runs
    with holding_latency(rig):
        rig.upload(name, parsed(MIXING))
        verdict = ok(check(rig, name, "run: {}", wait=120), 200)
        so_far = rig.get(f"/models/{name}/versions/1/runs/latest")
    for each in (verdict, so_far):
        assert [finding["code"] for finding in each["findings"]] == ["batch_dependent"]


def test_a_push_right_behind_another_waits_for_no_measurement_and_repeats_no_warning(service_with_runs, name):
    rig = service_with_runs
    with holding_latency(rig):
        for codes in (["batch_dependent"], []):
            rig.upload(name, parsed(MIXING))
            verdict = ok(check(rig, name, "forbid: [batch_dependent]", wait=120), 200)
            assert [finding["code"] for finding in verdict["findings"]] == codes
    assert all(latest_run(rig, name, version)["latency_ms"] for version in "12")


def test_a_run_that_is_cancelled_after_its_verdict_keeps_its_checks(service_with_runs, name):
    rig = service_with_runs
    with holding_latency(rig):
        rig.upload(name, linear())
        assert ok(check(rig, name, "run: {}", wait=120), 200)["passed"]
        ok(rig.request("DELETE", f"/models/{name}/versions/1/runs/latest"), 204)
    run = latest_run(rig, name)
    assert (run["outcome"], [each["code"] for each in run["findings"]]) == ("ran", ["cut_short"])
    assert ok(check(rig, name, "run: {}"), 200)["passed"]
    assert not ok(check(rig, name, "run: {latency: {max: 1000}}"), 200)["passed"]


def test_a_cancelled_run_keeps_no_busy_latency_that_was_to_be_timed_again():
    """A busy figure only warns where the second timing could have failed the limit."""

    def latency_kept(run, pending):
        return progress._cut_short(run, pending, RunError("The run was cancelled.", cause="setup")).latency_ms

    assert latency_kept(busy_run(30, 1), ["profile", "searches"]) is None
    assert latency_kept(busy_run(30, 1), ["searches"]).median == 30
    assert latency_kept(sound_run(30, 30), ["profile", "searches"]).median == 30
