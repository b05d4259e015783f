"""Uses a service as a team would, over HTTP and the command, so that it stores some of everything."""

import io

import numpy as np

from tests.bundles.parts import encoder, pair, reading
from tests.service.receiver import answer
from tests.service.samples import chain, dense, tarred, with_data, zipped
from tests.support import decoders
from tests.support.servers import eventually, kill_tree
from tests.support.stack import Client, ok

# The options of `onnxray token create`, by the token's name.
TOKENS = {
    "admin": ["--scope", "admin"],
    "reader": ["--scope", "read", "--models", "shop*"],
    "kiosk": ["--scope", "runner"],
}
# This model's only version is stored with its analysis still queued.
WAITING = "/models/waiting"
WAITING_MACS = 7 * 8 * 3

GROWTH = """# Kept as typed.
baseline: auto
limits: {macs: {max_increase: 10%}, file_bytes: 1MB}
targets: [ort-cpu-1.20, {target: npu, level: warn}]
forbid: [{op_type: Tanh}]
scenarios: {wide: {dims: {batch: 5}, limits: {macs: 1M}}}
"""
MEASURED = """run:
  - {samples: ones, outputs: {min_cosine: 0.99}, latency: 1s}
  - {runner: kiosk}
"""
BUNDLE = """baseline: auto
limits: {parameter_count: {max_increase: 5%}}
total: {file_bytes: 1MB}
parts: {"encoder*": {limits: {node_count: 5}}}
"""


def create_tokens(stack):
    """Returns their secrets by name."""
    return {name: stack.run("token", "create", name, *how).stdout.strip() for name, how in TOKENS.items()}


def write_history(stack, secrets, receiver):
    """Fills a stack that is serving, and stops it. Its webhooks must be allowed to reach the receiver."""
    admin = Client(stack.url, secrets["admin"])
    _send(admin, "PUT", "/targets/npu", data="ops: [MatMul]")
    _webhooks(admin, receiver)
    _measured_model(admin, stack, secrets["kiosk"])
    _gated_model(admin)
    _other_models(admin)
    _bundles(admin)
    _send(admin, "POST", "/models/measured/versions/1/runs", json={"runner": "kiosk", "dims": {"batch": 2}})
    eventually(lambda: _is_quiet(admin))
    stack.close()

    stack.wait_until_up(stack.start("web", "--port", str(stack.port)))
    assert ok(admin.send("waiting", dense(3), dim="batch=7", run="false"), 202)["status"] == "queued"
    stack.close()


def _send(client, method, path, **options):
    return ok(client.request(method, path, **options), 200, 201, 202)


def _webhooks(admin, receiver):
    receiver.answers["deploy"].append(answer(410))
    deploy = {"url": f"http://{receiver.host}/deploy", "events": ["alias.moved"]}
    _send(admin, "PUT", "/webhooks/deploy", json=deploy)
    audit = {"url": f"http://{receiver.host}/audit", "models": ["measured", "speech"]}
    _send(admin, "PUT", "/webhooks/audit", json=audit)
    _send(admin, "POST", "/webhooks/audit/secret")


def _measured_model(admin, stack, runner_secret):
    """Samples, runs on the service and on a runner, and fixes."""
    options = ["--url", stack.url, "--name", "kiosk", "--cache-dir", "cache"]
    runner = stack.start("runner", *options, ONNXRAY_TOKEN=runner_secret)
    eventually(lambda: admin.get("/runners")["total"])
    model = "/models/measured"
    samples = io.BytesIO()
    np.savez(samples, x=np.ones((3, 8), np.float32))
    _send(admin, "PUT", f"{model}/samples/ones", data=samples.getvalue())
    _send(admin, "PUT", f"{model}/policy", data=MEASURED)
    for label, activation in [("1", "Relu"), ("2", "Neg")]:
        admin.upload("measured", dense(4, activation), version=label, branch="main")
        _send(admin, "POST", f"{model}/versions/{label}/verdict")
    kill_tree(runner)
    _send(admin, "POST", f"{model}/versions/2/acceptances", json={"reason": "Another activation"})
    _send(admin, "POST", f"{model}/versions/1/runs?wait=120", json={"shapes": {"x": [6, 8]}})
    for fix in ({"dims": {"batch": 1}}, {"target": "npu", "store_as": "measured-npu"}):
        _send(admin, "POST", f"{model}/versions/1/fixes?wait=120", json=fix)


def _gated_model(admin):
    """A pull request that fails, is accepted and is merged, then a broken main and a cancelled build."""
    model = "/models/shop"

    def build(content, commit, **origin):
        origin = {"branch": "main", "gated": "true", "run": "false", "commit": commit * 8, **origin}
        label = admin.upload("shop", content, **origin)["version"]
        return _send(admin, "POST", f"{model}/versions/{label}/verdict")["passed"]

    pull_request = {"branch": "wider", "pull_request": "7", "base_branch": "main"}
    first = {"dim": "batch=2", "tag": "team=search", "build_url": "https://ci.example.com/1"}
    admin.upload("shop", dense(4), commit="a" * 8, branch="main", run="false", **first)
    _send(admin, "PUT", f"{model}/policy", data=GROWTH)
    _send(admin, "PUT", f"{model}/aliases/production", json={"version": "1"})
    assert not build(dense(8), "b", **pull_request)
    _send(admin, "POST", f"{model}/versions/2/acceptances", json={"reason": "Wider", "lasting": True})
    merged = dense(8)
    assert build(merged, "c", **pull_request)
    assert build(merged, "c")
    _send(admin, "PUT", f"{model}/aliases/production", json={"version": "3"})
    assert not build(dense(16, "Tanh"), "d")
    admin.upload("shop", dense(8), commit="e" * 8, branch="main", gated="true", run="false")


def _other_models(admin):
    admin.upload("split", *with_data(), version="1.0+a", run="false")
    admin.upload("split", with_data()[0], version="lacks-data", run="false")
    admin.upload("archive", tarred({"out/model.onnx": chain(30), "out/vocab.json": b"{}"}), run="false")
    assert admin.upload("broken", dense()[:-40])["status"] == "failed"
    admin.upload("llm", decoders.decoder(), run="false")
    _send(
        admin,
        "POST",
        "/models/llm/versions/1/check?record=true",
        data="scenarios: {decode: {limits: {macs: 1}}}",
    )
    _send(admin, "POST", "/models/llm/versions/1/runs?wait=120", json={"scenario": "decode"})


def _bundles(admin):
    """The same story as a model's, with one acceptance on a release and one on a part."""
    bundle = "/bundles/speech"

    def build(files, commit, **origin):
        origin = {"branch": "main", "gated": "true", "run": "false", "commit": commit * 8, **origin}
        release = _send(admin, "POST", f"{bundle}/versions?wait=120", params=origin, data=zipped(files))
        return _send(admin, "POST", f"{bundle}/versions/{release['version']}/verdict")["passed"]

    pull_request = {"branch": "words", "pull_request": "8", "base_branch": "main"}
    _send(admin, "PUT", f"{bundle}/policy", data=BUNDLE)
    assert build(pair(10), "a", dim="batch=2", tag="team=speech")
    assert not build(pair(12), "b", **pull_request)
    _send(admin, "POST", f"{bundle}/versions/2/acceptances", json={"reason": "More words", "lasting": True})
    assert build(pair(12), "b")
    _send(admin, "PUT", f"{bundle}/aliases/production", json={"version": "2"})
    assert not build(pair(20), "c")
    on_part = {"reason": "On the part alone", "rules": ["limits.parameter_count.max_increase"]}
    _send(admin, "POST", "/models/speech.decoder/versions/3/acceptances", json=on_part)

    files = {"out/a.onnx": reading("w.bin"), "out/w.bin": bytes(128), "out/int8/b.onnx": encoder()}
    _send(admin, "POST", "/bundles/plain/versions?wait=120&run=false&version=1.0", data=tarred(files))


def _is_quiet(admin):
    """Whether all work has ended, apart from the run that waits for the stopped runner."""
    versions = admin.items("/versions")
    runs = [
        run
        for version in versions
        for run in admin.items(f"/models/{version['model']}/versions/{version['version']}/runs")
    ]
    return (
        all(version["status"] in ("succeeded", "failed") for version in versions)
        and sum(run["status"] in ("queued", "running") for run in runs) == 1
        and not any(
            admin.items(f"/webhooks/{name}/deliveries", status="pending") for name in ("audit", "deploy")
        )
        and admin.get("/versions", target="npu", verdict="blocked")["total_complete"]
    )
