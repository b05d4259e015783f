"""Runners on other machines: the requests that they make, and the real command in a process of its own."""

import os
import signal
import subprocess
from contextlib import contextmanager

import numpy as np
import psutil
import pytest
import requests

from onnxray.db import tables
from onnxray.registry import access
from onnxray.registry.jobs import queue
from tests.service.conftest import WAYS, running
from tests.service.samples import dense, digest, with_data
from tests.service.test_access import routes
from tests.service.test_runs import X, check, linear, npz
from tests.support.relay import Relay
from tests.support.runtimes import ENGINES, engine_arguments, require_runtime, tiny_cnn
from tests.support.servers import alive, eventually, kill_tree
from tests.support.stack import ONNXRAY, Client, ok, refused, unique

MACHINE = {"system": "Linux", "architecture": "aarch64", "processor": None, "cores": 6, "memory_bytes": None}
TRACT = {"name": "tract", "version": "0.23.9"}
on_sqlite = pytest.mark.parametrize("rig", WAYS[:1], indirect=True)


@pytest.fixture(scope="module", params=WAYS)
def rig(request, tmp_path_factory):
    """Its built-in runner is off, which leaves the others on."""
    settings = {"auth": "tokens", "run": "off", "lease_seconds": 4, "runner_wait_seconds": 1}
    with running(request, tmp_path_factory.mktemp("runners"), **settings) as rig:
        yield rig


class ByHand(Client):
    """A runner whose every request the test makes."""

    def __init__(self, rig, runtime=TRACT, models=None):
        super().__init__(rig.url, rig.token("runner", models))
        self.name, self.runtime = unique("runner"), runtime
        self.path = f"/runners/{self.name}"
        ok(self.register(), 201)

    def register(self, path=None):
        return self.request("PUT", path or self.path, json={"runtime": self.runtime, "machine": MACHINE})

    def claim(self):
        return ok(self.request("POST", f"{self.path}/jobs", json=self.runtime), 200)["job"]

    def on(self, job, method, path, **options):
        return self.request(method, f"{self.path}/jobs/{job['id']}/{path}", **options)

    def post(self, job, **fields):
        return self.on(
            job, "PUT", "result", json={"run": {"runtime": self.runtime, "outcome": "ran"} | fields}
        )


def ask_for_run(rig, model, runner, **body):
    """Returns the run's path."""
    runs = f"/models/{model}/versions/latest/runs"
    return f"{runs}/{ok(rig.request('POST', runs, json={'runner': runner, **body}), 201, 202)['id']}"


def expire_leases(rig, runner):
    with rig.registry.database.write() as connection:
        held = tables.jobs.c.runner == runner, tables.jobs.c.lease_until.is_not(None)
        connection.execute(tables.jobs.update().where(*held).values(lease_until=tables.jobs.c.created_at))
    queue.recover_expired(rig.registry)


@contextmanager
def real_runner(rig, folder, name, token, runtime="onnxruntime", url=None, arguments=()):
    """It knows the URL and its token, and none of the service's settings."""
    options = [
        "--url",
        url or rig.url,
        "--name",
        name,
        *engine_arguments(runtime),
        *arguments,
        "--cache-dir",
        folder / "cache",
    ]
    environment = {"PATH": os.environ["PATH"], "ONNXRAY_TOKEN": token}
    with (folder / "log").open("ab") as log:
        process = subprocess.Popen([*ONNXRAY, "runner", *options], cwd=folder, env=environment, stderr=log)
    try:
        eventually(lambda: process.poll() is not None or rig.request("GET", f"/runners/{name}").ok)
        assert process.poll() is None, (folder / "log").read_text()
        yield process
    finally:
        kill_tree(process)


def busy_family(runner):
    """Returns the runner's task and the runtime's process, once it has both."""
    process = psutil.Process(runner.pid)
    return eventually(lambda: len(family := process.children(recursive=True)) >= 2 and family)


@on_sqlite
@pytest.mark.parametrize("engine", ENGINES)
def test_a_runner_runs_a_cnn_and_no_rule_trusts_an_emulators_time(rig, name, tmp_path, engine):
    require_runtime(engine)
    proto, case = tiny_cnn()
    rig.upload(name, proto.SerializeToString())
    ok(rig.request("PUT", f"/models/{name}/samples/default", data=npz(**case)), 201)
    with real_runner(rig, tmp_path, name, rig.token("runner"), engine):
        run = rig.get(ask_for_run(rig, name, name), wait=120)
        assert run["outcome"] == "ran" and run["expected"]["relative_error"] < 0.03, run
        verdict = check(rig, name, f"run: {{runner: '{name}', latency: {{max: 10s}}}}", wait=120).json()
    runtime = run["runtime"]
    assert run["confined"]
    assert runtime.get("provider", runtime["name"]).lower().startswith(engine)
    is_emulated = runtime.get("emulated", False)
    assert (verdict["passed"], "the device was emulated" in str(verdict)) == (not is_emulated, is_emulated)


@on_sqlite
def test_a_secret_in_a_providers_option_stays_on_the_runner(rig, name, tmp_path):
    """The provider starts only if it gets the real value of the cache mode, which is hidden too."""
    require_runtime("webgpu")
    rig.upload(name, tiny_cnn()[0].SerializeToString())
    options = ["api_key=hunter2", "storageBufferCacheMode=simple", "preferredLayout=NCHW"]
    arguments = [f"--provider-option={option}" for option in options]
    with real_runner(rig, tmp_path, name, rig.token("runner"), "webgpu", arguments=arguments):
        run = rig.get(ask_for_run(rig, name, name), wait=120)
    recorded = {"api_key": "<hidden>", "storageBufferCacheMode": "<hidden>", "preferredLayout": "NCHW"}
    assert (run["outcome"], run["runtime"]["provider_options"]) == ("ran", recorded)
    assert "hunter2" not in f"{run} {rig.get(f'/runners/{name}')} {(tmp_path / 'log').read_text()}"


@on_sqlite
def test_a_hidden_option_is_never_stored_and_may_have_changed_at_a_restart(rig, name):
    runtime = {"name": "onnxruntime", "version": "1", "provider": "X", "provider_options": {"pin": "8642"}}
    runner = ByHand(rig, runtime)
    assert rig.get(runner.path)["runtime"]["provider_options"] == {"pin": "<hidden>"}
    rig.upload(name, tiny_cnn()[0].SerializeToString())
    ask_for_run(rig, name, runner.name)
    assert runner.post(runner.claim()).ok

    def reusable_runs():
        with rig.registry.database.read() as connection:
            rows = connection.execute(tables.runs.select().where(tables.runs.c.runner == runner.name))
            return sum(row.key is not None for row in rows)

    assert reusable_runs() == 1
    ok(runner.register(), 200)
    assert reusable_runs() == 0


@on_sqlite
@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino", "tract", "mnn"])
def test_a_runner_runs_a_model_with_external_data(rig, name, tmp_path, runtime):
    require_runtime(runtime)
    content, data = with_data()
    weights = np.frombuffer(data["weights/w.bin"], np.float32).reshape(8, 4)
    rig.upload(name, content, data)
    ok(rig.request("PUT", f"/models/{name}/samples/default", data=npz(x=X[:1], y=X[:1] @ weights)), 201)
    with real_runner(rig, tmp_path, name, rig.token("runner"), runtime) as runner:
        run = rig.get(ask_for_run(rig, name, name), wait=120)
        sockets = psutil.Process(runner.pid).net_connections()
        assert {each.raddr and each.raddr.port for each in sockets} <= {rig.port}  # And it listens on none.
        runner.terminate()
        assert runner.wait(30) == 0
    assert (run["outcome"], run["runner"], run["runtime"]["name"]) == ("ran", name, runtime), run
    assert run["samples"] == "default" and run["expected"]["relative_error"] < 0.02  # bfloat16 is allowed.
    assert rig.get(f"/runners/{name}")["runtime"] == run["runtime"]
    cached = {path.name for path in tmp_path.glob("cache/onnxray-files/*")}
    assert len(cached) == 3 and {digest(content), digest(data["weights/w.bin"])} < cached


def test_a_runner_that_is_killed_loses_no_job(rig, name, tmp_path):
    rig.upload(name, linear())
    rig.upload(name, linear(1.5))
    token, ended = rig.token("runner"), rig.metric("onnxray_queue_ended_total", queue="runs")
    with real_runner(rig, tmp_path, name, token) as runner:
        path = ask_for_run(rig, name, name)
        family = busy_family(runner)
        runner.kill()
        eventually(lambda: not any(map(alive, family)))
    eventually(lambda: rig.get(path)["status"] == "queued")
    assert rig.registry.broker.waiting("runs") == 0
    with real_runner(rig, tmp_path, name, token):
        run = rig.get(path, wait=120)
    assert run["outcome"] == "ran" and run["against"]["relative_error"] == pytest.approx(0.5, rel=1e-4)
    assert rig.metric("onnxray_queue_ended_total", queue="runs") == ended + 1
    assert rig.get(path.rpartition("/")[0])["total"] == 1
    assert (tmp_path / "log").read_text().count("Fetching a file") == 2  # Each once, for both attempts.


@on_sqlite
def test_a_runner_that_sleeps_drops_its_attempt_and_takes_the_job_again(rig, name, tmp_path):
    rig.upload(name, linear())
    with real_runner(rig, tmp_path, name, rig.token("runner")) as runner:
        path = ask_for_run(rig, name, name)
        busy_family(runner)
        runner.send_signal(signal.SIGSTOP)
        eventually(lambda: rig.get(path)["status"] == "queued")
        runner.send_signal(signal.SIGCONT)
        assert rig.get(path, wait=120)["outcome"] == "ran"
        ok(rig.request("DELETE", f"/runners/{name}"), 204)
        assert runner.wait(30) == 1
    log = (tmp_path / "log").read_text()
    assert "this attempt was dropped" in log and "was deleted" in log


@on_sqlite
def test_a_runner_outlasts_the_network_and_hands_its_job_back_when_stopped(rig, name, tmp_path):
    rig.upload(name, linear())
    with (
        Relay(rig.port) as relay,
        real_runner(rig, tmp_path, name, rig.token("runner"), url=relay.url) as runner,
    ):
        path = ask_for_run(rig, name, name)
        busy_family(runner)
        with relay.cut():
            eventually(lambda: rig.get(path)["status"] == "queued")
        assert rig.get(path, wait=120)["outcome"] == "ran"

        handed_back = rig.metric("onnxray_job_retries_total", cause="handed_back")
        path = ask_for_run(rig, name, name)
        busy_family(runner)
        runner.terminate()
        assert runner.wait(30) == 0
    assert rig.get(path)["status"] == "queued"
    assert rig.metric("onnxray_job_retries_total", cause="handed_back") == handed_back + 1


def test_only_the_latest_attempt_counts_and_a_job_ends_once(rig, name):
    rig.upload(name, dense())
    runner = ByHand(rig)
    path = ask_for_run(rig, name, runner.name)
    assert queue.claim_next(rig.registry, ["runs"]) is None and ByHand(rig).claim() is None
    first = runner.claim()
    assert rig.get(f"/runners/{runner.name}")["running_runs"] == 1 and runner.claim() is None
    expire_leases(rig, runner.name)
    second = runner.claim()
    for late in (runner.post(first, macs=1), runner.on(first, "PUT", "lease")):
        refused(late, 409, "job_lost")
    ok(runner.post(second, macs=2, id=10**6, runner="local"), 204)
    refused(runner.post(second, macs=3), 409, "job_lost")
    run = rig.get(path)
    assert (run["macs"], run["runner"], run["id"]) == (2, runner.name, second["run"])


def test_a_job_that_keeps_crashing_ends_and_one_handed_back_does_not(rig, name):
    rig.upload(name, dense())
    runner = ByHand(rig)
    path = ask_for_run(rig, name, runner.name)
    for crashed in (False, True, False, True, True):
        ok(runner.on(eventually(runner.claim), "DELETE", "lease", params={"crashed": crashed}), 204)
    assert runner.claim() is None
    assert "cut short 3 times" in rig.get(path)["error"]["message"]


def test_models_take_turns(rig):
    runner, busy, other = ByHand(rig), unique(), unique()
    for model, count in ((busy, 3), (other, 1)):
        rig.upload(model, dense())
        for _ in range(count):
            ask_for_run(rig, model, runner.name)
    assert [runner.claim()["head"]["name"] for _ in range(3)] == [f"{busy}@1", f"{other}@1", f"{busy}@1"]
    ok(rig.request("DELETE", runner.path), 204)
    assert {run["outcome"] for run in rig.items(f"/models/{busy}/versions/1/runs")} == {"not_tried"}


@on_sqlite
def test_a_runners_token_reads_nothing_else(rig, name):
    rig.upload(name, dense())
    token = rig.token("runner")
    client, opened = Client(rig.url, token), set()
    for rule, method, url in routes(rig, name):
        if method != "OPTIONS" and client.request(method, url).status_code != 403:
            opened.add(rule.endpoint)
    public = {"health.healthz", "health.readyz", "sessions.sign_in", "client_file.download"}
    others = {each for each in opened - public if not each.endswith((".static", ".asset"))}
    assert len(others) == 6 and all(each == "runners.register_runner" or "_job" in each for each in others)
    assert access.start_session(rig.registry, token) is None
    refused(rig.client("write").request("PUT", "/runners/mine", json={}), 403, "insufficient_scope")
    assert requests.get(f"{rig.url}/api/v1/runners", timeout=60).status_code == 401


def test_a_token_fetches_only_the_files_of_a_job_that_it_holds(rig, name):
    elsewhere, content = dense(), dense()
    rig.upload(unique(), elsewhere)
    rig.upload(name, content)
    runner, stranger = ByHand(rig), ByHand(rig)
    ask_for_run(rig, name, runner.name)
    job, file = runner.claim(), f"files/{digest(content)}"
    assert runner.on(job, "GET", file).content == content
    refused(runner.on(job, "GET", f"files/{digest(elsewhere)}"), 404, "file_not_found")
    refused(stranger.on(job, "GET", file), 409, "job_lost")
    refused(stranger.request("GET", f"{runner.path}/jobs/{job['id']}/{file}"), 403, "runner_taken")
    refused(stranger.register(runner.path), 403, "runner_taken")
    for reserved in ("local", "LOCAL"):
        refused(stranger.register(f"/runners/{reserved}"), 422, "invalid_name")
    ok(runner.post(job), 204)
    refused(runner.on(job, "GET", file), 409, "job_lost")


@on_sqlite
def test_a_runner_gets_no_model_outside_its_pattern(rig, name):
    outside = unique("outside")
    content = dense()
    for model in (name, outside):
        rig.upload(model, content)
    runner = ByHand(rig, models=name)
    for model, body in ((outside, {}), (name, {"against": f"{outside}@1"})):
        asked = rig.request("POST", f"/models/{model}/versions/1/runs", json={"runner": runner.name, **body})
        refused(asked, 409, "runner_not_allowed")
    verdict = ok(check(rig, outside, f"run: {{runner: {runner.name}}}"), 200)
    assert not verdict["passed"] and "does not cover" in verdict["results"][0]["message"]

    # A new token of the same name takes the runner over, and its narrower pattern holds for what is pending.
    ask_for_run(rig, name, runner.name)
    held = runner.claim()
    path = ask_for_run(rig, name, runner.name)
    owner = access.token_access(rig.registry, runner.headers["Authorization"].split()[1]).name
    access.revoke_token(rig.registry, owner)
    runner.headers = Client(rig.url, access.create_token(rig.registry, owner, "runner", "nothing")).headers
    refused(runner.on(held, "GET", f"files/{digest(content)}"), 403, "model_not_allowed")
    assert runner.claim() is None and rig.get(path)["outcome"] == "not_tried"


@on_sqlite
def test_a_posted_result_is_checked_and_bounded(rig, name):
    rig.upload(name, dense())
    runner = ByHand(rig)
    path = ask_for_run(rig, name, runner.name)
    job = runner.claim()
    found = {"code": "cut_short", "severity": "info", "message": "", "advice": "", "count": 1, "places": []}
    for wrong in [
        {"outcome": None},
        {"outcome": "refused"},
        {"outcome": "failed", "error": {"message": "x", "node_id": 2}},
        {"status": "queued"},
        {"format_version": 99},
        {"runtime": {"name": "onnxruntime", "version": "1.30.0"}},
        {"latency_ms": {"median": -1, "p90": 1, "load": 1}},
        {"expected": {"cosine": 1e308, "relative_error": 0, "outputs": []}},
        {"macs": 2**63},
        {"macs": "many"},
        {"findings": [found | {"code": "made_up"}]},
        {"findings": [found] * 201},
    ]:
        refused(runner.post(job, **wrong), 422, "invalid_body")
        ok(runner.on(job, "PUT", "lease"), 204)
    for body in (b"", b"\xff", b"[" * 100_000, b'{"run": {"macs": NaN}}'):
        refused(runner.on(job, "PUT", "result", data=body), 422, "invalid_body")
    refused(runner.on(job, "PUT", "result", data=bytes(8_000_001)), 413, "limit_exceeded")
    ok(runner.post(job, outcome="failed", error={"message": "a\x00" + "b" * 10**5, "node_id": 1}), 204)
    assert rig.get(path)["error"]["message"] == "a\\x00" + "b" * 1995


def test_a_gate_gives_up_on_an_offline_runner_and_judges_afresh_when_it_is_back(rig, name):
    rig.upload(name, dense())
    runner = ByHand(rig)
    policy = f"run: {{runner: {runner.name}, latency: {{max: 20ms}}}}"
    assert runner.name in refused(check(rig, name, policy, wait=0), 429, "run_pending")
    assert f'"{runner.name}" is offline' in refused(check(rig, name, policy, wait=100), 409, "evidence_lost")
    optional = policy.replace("{runner", "{level: warn, runner") + "\nforbid: [{severity: error}]"
    verdict = ok(check(rig, name, optional), 200)
    assert verdict["passed"] and f'"{runner.name}" is offline' in verdict["results"][0]["message"]
    shown = rig.get(runner.path)
    assert (shown["status"], shown["queued_runs"], shown["machine"]) == ("offline", 1, MACHINE)

    ok(runner.post(runner.claim(), latency_ms={"median": 12, "p90": 13, "load": 1}), 204)
    assert ok(check(rig, name, policy), 200)["passed"]
    assert not ok(check(rig, name, policy.replace("20ms", "10ms")), 200)["passed"]
    assert {"name": runner.name, "status": "online"}.items() <= rig.get(runner.path).items()

    # With another release of its runtime, the earlier run no longer answers the policy.
    runner.runtime = TRACT | {"version": "0.24.0"}
    refused(runner.request("POST", f"{runner.path}/jobs", json=runner.runtime), 409, "runner_changed")
    ok(runner.register(), 200)
    refused(check(rig, name, policy, wait=0), 429, "run_pending")


@on_sqlite
def test_a_restart_lets_a_gate_retry_what_was_not_tried(rig, name):
    rig.upload(name, dense())
    runner = ByHand(rig)
    policy = f"run: {{runner: {runner.name}}}"
    refused(check(rig, name, policy, wait=0), 429, "run_pending")
    ok(runner.post(runner.claim(), outcome="not_tried", error={"message": "The cache is too small."}), 204)
    assert "too small" in ok(check(rig, name, policy), 200)["results"][0]["message"]
    ok(runner.register(), 200)
    refused(check(rig, name, policy, wait=0), 429, "run_pending")


def test_each_runtime_keeps_its_own_real_load(rig, name):
    rig.upload(name, dense())
    refusal = {"outcome": "refused", "error": {"message": "No.", "node_id": 1}}
    loads = [
        ("ort-cpu-1.20", {"name": "onnxruntime", "version": "1.20.1"}, {}, "runs"),
        ("ort-cpu-1.23", {"name": "onnxruntime", "version": "1.23.0"}, refusal, "blocked"),
        ("tract", TRACT, refusal, "blocked"),
        ("mnn", {"name": "mnn", "version": "3.6.1"}, {}, "runs"),
    ]
    confirming = {}
    for target, runtime, fields, _ in loads:
        runner = ByHand(rig, runtime)
        ask_for_run(rig, name, runner.name)
        job = runner.claim()
        ok(runner.post(job, **fields), 204)
        confirming[target] = job["run"]
    for target, *_, verdict in loads:
        entry = rig.get(f"/models/{name}/versions/1/compatibility/{target}")
        assert (entry["verdict"], entry["confirmed_by_run"]) == (verdict, confirming[target])
        assert rig.get("/versions", q=name, target=target, verdict=verdict)["total"] == 1
        assert ok(check(rig, name, f"targets: [{target}]"), 200)["passed"] == (verdict == "runs")
