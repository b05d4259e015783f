"""A killed runtime, a full disk or a time limit never passes a bad build, nor fails a good one."""

import dataclasses
import json
import platform
import tempfile
import threading
import zipfile
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
import numpy as np
import onnx
import psutil
import pytest
import sqlalchemy as sa
from click.testing import CliRunner

from onnxray.cli.main import cli
from onnxray.db.tables import runs
from onnxray.registry import Access, Catalog, Registry
from onnxray.registry.versions.verdicts import VersionGate
from tests.cli.test_push import NO_CI
from tests.gate.runs import finding
from tests.running.models import model
from tests.service.test_runners import real_runner
from tests.support.disks import filled, small_disk
from tests.support.stack import Stack, ok, refused, unique

# y = x times w. The loop only spends time: about 2 microseconds for each of its trips.
SLOW = """(float[1] x, int64 trips) => (float[1] y) <bool go = {1}> {
    same = Loop(trips, go, x) <body = step (int64 i, bool on, float[1] s) => (bool more, float[1] t) {
        more = Identity(on) t = Identity(s) }>
    y = Mul(same, w) }"""
# 2 MB of weights, which have to be written out for the runtime, since the nodes have no names.
# It also gives x, slowly enough that a comparison with it can be killed.
HEAVY = """(float[1] x) => (float[1] y) <int64[2] size = {16, 500000}> {
    row = Mul(x, w) all = Expand(row, size) most = ReduceMax<keepdims = 0>(all) y = Min(x, most) }"""
MODELS = {
    "slow": model(SLOW, w=np.float32([2])),
    "heavy": model(HEAVY, w=np.ones(500_000, np.float32)),
    "sound": model("(float[1] x) => (float[1] y) { y = Identity(x) }"),
    "twin": model("(float[1] x) => (float[1] y) { y = Max(x, x) }"),
    "nan": model("(float[1] x) => (float[1] y) { a = Abs(x) b = Neg(a) y = Log(b) }"),
    "unloadable": model("(float[1] x) => (float[1] y) { y = Relu(x) }"),
    "custom": model("(float[1] x) => (float[1] y) { y = acme.Swirl(x) }", imports=', "acme": 1'),
}
MODELS["unloadable"].ir_version = 99
EXPECTED = "run: {expected: {max_relative_error: 1%}}"
OUTPUTS = "run: {outputs: {max_relative_error: 1%}}"
ERRORS = "forbid: [{severity: error}]"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, proto in MODELS.items():
        Path(name).mkdir()
        onnx.save(proto, f"{name}/part.onnx")


def save_cases(endless_at=None):
    """Saves 200 cases for the slow model. It gets the last 20 wrong."""
    Path("cases").mkdir()
    for number in range(200):
        trips = np.int64(10**15 if number == endless_at else 6000)
        np.savez(
            f"cases/{number:03}.npz", x=np.float32([1]), trips=trips, y=np.float32([2 + (number >= 180)])
        )


@contextmanager
def killing(parent, scratch, staged="head", times=1, after_seconds=0.0):
    """Kills the runtimes below a process of ours, once a run has laid out that model and computed for so long."""
    killed, spent_before, done = [], {}, threading.Event()

    def watch():
        while not done.wait(0.005) and len(killed) < times:
            with suppress(psutil.Error, OSError):
                for host in psutil.Process(parent).children(recursive=True):
                    is_runtime = "onnxray.running.session.host" in host.cmdline() and host not in killed
                    if is_runtime and any(scratch.glob(f"**/{staged}/onnxray-model.onnx")):
                        spent = host.cpu_times().user
                        if spent - spent_before.setdefault(host, spent) >= after_seconds:
                            host.kill()
                            killed.append(host)

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
    assert killed, "No runtime was killed."


def statuses(result):
    return {
        each["rule"].removeprefix("part:"): each["status"] for each in json.loads(result.stdout)["results"]
    }


def invoke(*arguments, policy=None, env=None):
    if policy:
        Path("policy.yaml").write_text(policy)
        arguments += ("--policy", "policy.yaml")
    return CliRunner().invoke(cli, [*arguments, "--json"], env=env, catch_exceptions=False)


# `onnxray check`


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    folder = tmp_path / "scratch"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def check(head, *options, base=None, policy=None):
    baseline = ["--baseline", f"{base}/part.onnx"] if base else []
    return invoke("check", f"{head}/part.onnx", *baseline, *options, policy=policy)


def test_a_kill_among_the_samples_hides_no_wrong_answer(scratch):
    save_cases()
    with killing(psutil.Process().pid, scratch, after_seconds=0.35):
        result = check("slow", "--samples", "cases", policy=EXPECTED)
    run, expected = json.loads(result.stdout)["results"]
    # 20 cases give 2 for 3, and 180 give 2 for 2.
    assert expected["breach"]["value"] == pytest.approx((20 / (20 * 9 + 180 * 4)) ** 0.5)
    assert (result.exit_code, run["status"]) == (1, "passed")


@pytest.mark.parametrize("policy", [EXPECTED, None])
def test_samples_that_outlast_the_limit_fail_and_say_what_to_raise(policy):
    save_cases(endless_at=3)
    result = check("slow", "--samples", "cases", "--timeout", "3", policy=policy)
    assert result.exit_code == 1
    for each in json.loads(result.stdout)["results"]:
        assert each["breach"]["unchecked"] and "--timeout" in each["message"]


def test_a_kill_while_the_baseline_runs_lowers_no_error(scratch):
    with killing(psutil.Process().pid, scratch, staged="base"):
        result = check("nan", base="heavy", policy=f"{ERRORS}\nrun: {{}}")
    assert statuses(result) == {"forbid.severity.error": "failed", "run": "failed"}
    assert "NaN" in result.stdout


def test_check_gives_no_verdict_if_every_runtime_is_killed(scratch):
    save_cases(endless_at=0)
    with killing(psutil.Process().pid, scratch, times=99):
        result = check("slow", "--samples", "cases", "--markdown", "out.md")
    assert result.exit_code == 4 and "was killed" in result.stderr
    assert "Failed" in Path("out.md").read_text()


@pytest.mark.parametrize("room", [0, 1_000_000], ids=["for no model", "for the head alone"])
def test_check_gives_no_verdict_on_a_full_disk(scratch, room):
    with small_disk(scratch, 4), filled(scratch, room):
        result = check("nan", base="heavy")
    assert result.exit_code == 4 and "No space left" in result.stderr


def test_check_gives_no_verdict_if_an_archive_finds_no_room(scratch):
    with zipfile.ZipFile("heavy.zip", "w") as archive:
        archive.write("heavy/part.onnx")
    with small_disk(scratch, 4), filled(scratch, 1_000_000):
        result = invoke("check", "heavy.zip")
    assert result.exit_code == 4 and "No space left" in result.stderr


@pytest.mark.skipif(platform.machine() != "x86_64", reason="Only x86 traps on this division.")
def test_one_crash_after_a_killed_try_is_no_fact_about_the_model(scratch):
    dividing = SLOW.replace("float", "int64").replace("Mul(same, w)", "Div(lowest, same)")
    onnx.save(model(dividing, lowest=np.int64([-(2**63)])), "sound/part.onnx")
    np.savez("case.npz", x=np.int64([-1]), trips=np.int64(200_000))
    with killing(psutil.Process().pid, scratch):
        spoiled = check("sound", "--samples", "case.npz")
    assert spoiled.exit_code == 4 and "was killed" in spoiled.stderr
    assert check("sound", "--samples", "case.npz").exit_code == 1


@pytest.mark.parametrize(
    ("head", "status"), [("sound", "passed"), ("unloadable", "failed"), ("custom", "warning")]
)
def test_check_with_no_policy_forbids_errors(head, status):
    result = check(head)
    assert statuses(result) == {"forbid.severity.error": status}
    assert result.exit_code == (status == "failed")


# `onnxray push`


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    settings = {"run": "on", "auth": "tokens", "sweep_seconds": 20, "runner_wait_seconds": 1}
    with Stack(tmp_path_factory.mktemp("lost"), **settings) as stack:
        yield stack


class Pushes:
    def __init__(self, stack, kind):
        self.stack, self.kind, self.name = stack, kind, unique()
        self.path = f"/{kind}s/{self.name}/versions"
        self.model = self.name if kind == "model" else f"{self.name}.part"
        self._env = NO_CI | {"ONNXRAY_URL": stack.url, "ONNXRAY_TOKEN": stack.token("write")}

    def __call__(self, head, *options, policy=None):
        file = f"{head}/part.onnx" if self.kind == "model" else head
        policy = policy and f"baseline: auto\n{policy}"
        arguments = [file, f"--{self.kind}", self.name, "--branch", "main", *options]
        return invoke("push", *arguments, policy=policy, env=self._env)

    def killing(self, **options):
        return killing(self.stack.supervisor.pid, self.stack.data_dir, **options)


@pytest.fixture(params=["model", "bundle"])
def push(stack, request):
    return Pushes(stack, request.param)


def test_push_with_no_policy_forbids_errors(push):
    assert statuses(push("sound")) == {"forbid.severity.error": "passed"}
    result = push("unloadable")
    assert (result.exit_code, statuses(result)) == (1, {"forbid.severity.error": "failed"})
    result = push("custom")
    assert (result.exit_code, statuses(result)) == (0, {"forbid.severity.error": "warning"})
    assert "acme::Swirl" in result.stdout


def test_a_version_whose_run_is_lost_has_no_verdict_and_is_no_baseline(push):
    assert push("heavy").exit_code == 0
    with push.killing(staged="base", times=99):
        lost = push("nan", policy=ERRORS)
    assert lost.exit_code == 4 and "was killed" in lost.stderr and "evidence_lost" in lost.stderr
    assert json.loads(push("sound", policy=ERRORS).stdout)["baseline"] == "1"
    again = push("nan", "--version", "2", policy=ERRORS)
    assert again.exit_code == 1 and "NaN" in again.stdout


def test_a_good_build_passes_although_two_runtimes_were_killed(push):
    assert push("heavy").exit_code == 0
    with push.killing(staged="base", times=2):
        result = push("sound", policy=OUTPUTS)
    assert set(statuses(result).values()) == {"passed"}


def test_a_run_on_a_runner_with_a_full_disk_is_not_reused(stack, tmp_path):
    push, folder = Pushes(stack, "model"), tmp_path / "runner"
    policy = f"run: {{runner: {push.name}, outputs: {{max_relative_error: 1%}}}}"
    assert push("heavy").exit_code == 0
    cache = folder / "cache"
    with small_disk(cache, 8), real_runner(stack, folder, push.name, stack.token("runner")):
        with filled(cache, 3_000_000):  # Room to fetch the baseline, and none to lay it out.
            lost = push("sound", policy=policy)
        assert lost.exit_code == 4 and "No space left" in lost.stderr
        verdict = stack.request(
            "POST", f"{push.path}/2/check", data=f"baseline: '1'\n{policy}", params={"wait": 60}
        )
    assert [each["status"] for each in ok(verdict, 200)["results"]] == ["passed", "passed"]


def test_a_full_disk_of_the_workers_gives_no_verdict(stack):
    push = Pushes(stack, "model")
    assert push("heavy").exit_code == 0
    stack.upload(push.name, MODELS["nan"].SerializeToString(), run="false")
    ask = {"data": f"baseline: '1'\n{ERRORS}", "params": {"wait": 60}}
    scratch = stack.registry.storage.scratch.root
    with small_disk(scratch, 4), filled(scratch, 1_000_000):
        refused(stack.request("POST", f"{push.path}/2/check", **ask), 409, "evidence_lost")
    assert ok(stack.request("POST", f"{push.path}/2/check", **ask), 200)["passed"] is False


@pytest.mark.parametrize(
    "spoiled",
    [
        {"against": None, "not_compared": "The runtime's process was killed."},
        {"outcome": "not_tried", "error": {"message": "The runtime's process was killed."}},
        {"findings": [msgspec.to_builtins(finding("cut_short", "info"))]},
    ],
    ids=["not compared", "not tried", "cut short"],
)
def test_a_run_that_release_0_2_0_left_incomplete_is_repeated(stack, spoiled):
    push = Pushes(stack, "model")
    push("twin")
    push("sound")
    run = stack.get(f"{push.path}/2/runs/latest", wait=60)
    with stack.registry.database.write() as connection:
        stored = json.loads(connection.scalar(sa.select(runs.c.result).where(runs.c.id == run["id"])))
        del stored["gaps"]
        connection.execute(
            runs.update().where(runs.c.id == run["id"]).values(result=json.dumps(stored | spoiled))
        )
    verdict = stack.request(
        "POST", f"{push.path}/2/check", data=f"baseline: '1'\n{OUTPUTS}", params={"wait": 60}
    )
    assert ok(verdict, 200)["passed"] and len(stack.items(f"{push.path}/2/runs")) == 2


def test_a_run_still_counts_once_runs_are_switched_off(stack):
    push = Pushes(stack, "model")
    push("unloadable")
    stack.upload(push.name, MODELS["sound"].SerializeToString(), run="false")
    registry = Registry(dataclasses.replace(stack.registry.settings, run="off"))
    gates = [VersionGate(Catalog(registry, Access()), push.name, label) for label in "12"]
    assert [gate.judge(None, 60).results[0].status for gate in gates] == ["failed", "warning"]
    registry.database.engine.dispose()
