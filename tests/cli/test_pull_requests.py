"""A team's builds on GitHub Actions, through the real client and a real service that runs its models."""

import json
import shlex
import uuid
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from onnxray.cli.main import cli
from onnxray.gate import STARTER_POLICY
from tests.compare.reports import model_of
from tests.support.stack import Stack, ok, unique

SIZE_POLICY = "baseline: auto\nlimits: {parameter_count: {max_increase: 5%}}\n"


def dense(width, output="y", weight=1):
    """With inputs of 1, every output is 64 * weight. It has 64 * width parameters."""
    model = model_of(f"g (float[N,64] x) => (float[N,?] {output}) {{ {output} = MatMul(x, w) }}")
    model.graph.initializer.append(
        onnx.numpy_helper.from_array(np.full((64, width), weight, np.float32), "w")
    )
    return model.SerializeToString()


class Team:
    def __init__(self, service, code_host):
        self.service, self.code_host, self.model = service, code_host, unique()
        self.variables = {"ONNXRAY_URL": service.url, "ONNXRAY_TOKEN": service.token("write")}

    def run(self, *arguments, **variables):
        return CliRunner().invoke(cli, arguments, env=self.variables | variables, catch_exceptions=False)

    def build(self, content, *options, pull_request=None, commit=None, token="job"):
        """A build of main, or of a pull request into it."""
        self.commit = commit or uuid.uuid4().hex
        job = {"GITHUB_SHA": self.commit, "GITHUB_REF_NAME": "main", "GITHUB_REF": "refs/heads/main"}
        event = {}
        if pull_request:
            head = {"sha": self.commit, "ref": "topic"}
            event = {"pull_request": {"number": pull_request, "head": head, "base": {"ref": "main"}}}
            job = {"GITHUB_SHA": "temporary-merge", "GITHUB_REF": f"refs/pull/{pull_request}/merge"}
        Path("event.json").write_text(json.dumps(event))
        Path("summary.md").write_text("")
        Path("model.onnx").write_bytes(content)
        job |= {
            "GITHUB_ACTIONS": "true",
            "GITHUB_EVENT_PATH": "event.json",
            "GITHUB_STEP_SUMMARY": "summary.md",
        }
        job |= self.code_host.github(token)
        return self.run("push", "model.onnx", "--model", self.model, "--comment", *options, **job)

    def store_policy(self, text):
        ok(self.service.request("PUT", f"/models/{self.model}/policy", data=text), 200)

    def get(self, path):
        return self.service.get(f"/models/{self.model}/{path}")


@pytest.fixture
def team(running_service, code_host, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Team(running_service, code_host)


def test_the_whole_story(team, code_host):
    def build(content, **details):
        return team.build(content, "--policy", "onnxray.yaml", **details).exit_code

    Path("onnxray.yaml").write_text(STARTER_POLICY)
    sound, wider, renamed = dense(10), dense(20), dense(20, output="logits")

    # The gate is added, and merged.
    assert [build(sound, pull_request=1), build(sound, pull_request=1), build(sound)] == [0, 0, 0]
    main = team.commit
    assert len(code_host.bodies(1)) == 1

    # A regression fails on its second commit as on its first.
    assert [build(wider, pull_request=2), build(wider, pull_request=2)] == [1, 1]
    version = team.get("versions/latest")
    assert (version["commit"], version["pull_request"], version["base_branch"]) == (team.commit, "2", "main")
    (comment,) = code_host.bodies(2)
    assert (
        "### Failed" in comment and f"commit {main[:12]} on main" in comment and team.commit[:12] in comment
    )
    assert Path("summary.md").read_text().strip() in comment

    # It is accepted with the comment's own command. That holds for its next commit, and after the merge.
    (command,) = [line for line in comment.splitlines() if line.startswith("onnxray accept")]
    accepted = team.run(*shlex.split(command.replace("reason", "More classes"))[1:])
    assert accepted.exit_code == 0 and "limits.macs.max_increase" in accepted.stdout
    assert team.get("versions/latest")["verdict"] == "passed"
    assert [build(wider, pull_request=2), build(wider)] == [0, 0]
    (comment,) = code_host.bodies(2)
    assert "### Passed with an accepted regression" in comment and "More classes" in comment

    # Main breaks. Its fault is not the new normal, and the revert passes in silence.
    assert [build(renamed), build(renamed, pull_request=3)] == [1, 1]
    assert [build(wider, pull_request=4), build(wider)] == [0, 0]
    assert code_host.bodies(4) == []


def test_the_stored_policys_verdict_is_recorded_and_agrees_with_an_acceptance(team):
    team.build(dense(10))
    team.store_policy(SIZE_POLICY)
    assert team.build(dense(12), pull_request=1, token="fork").exit_code == 1
    accepted = team.build(dense(13), "--accept", "-wider", "--json", pull_request=2, token="fork")
    assert accepted.exit_code == 0 and "Notice" in accepted.stderr
    team.store_policy("forbid: [dead_node]")

    printed = json.loads(accepted.stdout)
    assert team.get("versions/3/verdict").items() <= printed.items()
    assert "Passed against baseline 1" in team.service.request("GET", printed["url"]).text
    assert team.get("versions/2/verdict")["headline"].startswith("Failed against baseline 1")


def test_a_verdict_by_a_policy_file_can_be_accepted(team):
    Path("onnxray.yaml").write_text(SIZE_POLICY)
    assert [team.build(dense(width), "--policy", "onnxray.yaml").exit_code for width in (10, 12)] == [0, 1]
    assert team.run("accept", team.model, "Wider").exit_code == 2
    assert team.run("accept", f"{team.model}@2", " ").exit_code == 2
    assert "No rule fails" in team.run("accept", f"{team.model}@1", "Wider").stderr
    assert team.run("accept", f"{team.model}@latest", "Wider").exit_code == 0
    assert team.get("versions/2/verdict")["passed"]


def test_a_comment_shows_errors_that_no_rule_forbids(team, code_host):
    broken = model_of("g (float[2] x) => (float[2] y) { a = Add(b, gone) b = Relu(a) y = Add(x, b) }")
    Path("lenient.yaml").write_text("run: []")
    assert team.build(broken.SerializeToString(), "--policy", "lenient.yaml", pull_request=1).exit_code == 0
    (comment,) = code_host.bodies(1)
    assert "the model has errors" in comment and "cyclic_graph" in comment and "dangling_input" in comment


def test_a_push_with_no_verdict_corrects_the_comment(team, code_host):
    team.build(dense(10), pull_request=1)
    assert team.build(dense(10)[:1000], pull_request=1).exit_code == 3
    (comment,) = code_host.bodies(1)
    assert "### Failed" in comment and "cut short" in comment and "Passed" not in comment


def test_each_build_is_held_to_its_own_samples(team):
    Path("onnxray.yaml").write_text("run: {expected: {max_relative_error: 1%}}")
    Path("cases").mkdir()
    np.savez("cases/one.npz", x=np.ones((1, 64)), y=np.full((1, 4), 64, np.float32))
    np.savez("doubled.npz", x=np.ones((1, 64), np.float32), y=np.full((1, 4), 128, np.float32))

    def build(weight, samples):
        return team.build(dense(4, weight=weight), "--policy", "onnxray.yaml", "--samples", samples)

    first = build(1, "cases")
    assert first.exit_code == 0 and "samples_converted" in first.stderr
    assert build(2, "doubled.npz").exit_code == 0
    Path("cases/one.npz").touch()
    Path("cases/notes.txt").write_text("No samples")
    wrong = build(2, "cases")
    assert wrong.exit_code == 1 and "run.expected.max_relative_error" in wrong.stdout
    assert team.get("samples")["total"] == 2

    np.savez("misnamed.npz", pixels=np.ones((1, 64), np.float32))
    misnamed = build(1, "misnamed.npz")
    assert misnamed.exit_code == 1 and "pixels" in misnamed.stdout


def test_a_lone_npy_can_be_pushed_as_samples(team):
    np.save("photo.npy", np.ones(64, np.float32))
    assert team.build(dense(4), "--samples", "photo.npy").exit_code == 0
    run = team.get("versions/1/runs/latest?wait=60")
    assert run["samples"].startswith("push-") and run["input_shapes"] == {"x": [1, 64]}


def test_a_value_reaches_the_run(team):
    model = model_of("g (int64[1] size) => (float[?] y) { y = ConstantOfShape(size) }")
    assert team.build(model.SerializeToString(), "--value", "size=7").exit_code == 0
    assert team.get("versions/1/runs/latest?wait=60")["outputs"][0]["shape"] == [7]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--samples", "absent.npz"], "absent.npz cannot be read"),
        (["--samples", "empty"], "holds no samples"),
        (["--samples", "event.json"], "event.json: This file holds no samples"),
        (["--policy", "summary.md"], "The policy is empty"),
        (["--policy", "huge.yaml"], "huge.yaml: "),
        (["--base-branch", "main"], "--pull-request"),
    ],
)
def test_a_mistake_is_found_before_the_upload(team, options, words):
    Path("empty").mkdir()
    Path("huge.yaml").write_text("run:\n" + "#" * (2 << 20))
    result = team.build(dense(4), *options)
    assert result.exit_code == 2 and words in result.stderr
    assert team.service.request("GET", f"/models/{team.model}").status_code == 404


def test_no_worker_takes_the_run(code_host, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("onnxray.yaml").write_text("run:")
    idle = Stack(tmp_path / "idle", run="on")
    try:
        assert idle.run("migrate").returncode == 0
        idle.start("worker", "--queues", "analyses,reports")
        idle.wait_until_up(idle.start("web", "--port", str(idle.port)))
        team = Team(idle, code_host)
        Path("lenient.yaml").write_text("run: []")
        assert "has not ended" in team.build(dense(4), "--policy", "lenient.yaml", commit="abc").stderr
        result = team.build(dense(4), "--policy", "onnxray.yaml", "--timeout", "1", commit="abc")
    finally:
        idle.close()
    assert result.exit_code == 4
    assert "no verdict after 1 s. Run 1 is waiting for a worker" in result.stderr
