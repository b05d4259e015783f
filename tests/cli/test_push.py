"""`onnxray push` against the real service."""

import hashlib
import http.client
import http.server
import json
import os
import pty
import re
import subprocess
import sys
import threading
import zipfile
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from onnxray.cli.main import cli
from tests.compare.reports import model_of
from tests.support.servers import free_ports
from tests.support.stack import ONNXRAY, Stack, ok, unique

POLICY = "limits: {parameter_count: {max_increase: 10%}}\ntargets: [ort-cpu-1.20]\n"
NO_CI = dict.fromkeys(("GITHUB_ACTIONS", "GITLAB_CI", "JENKINS_URL", "JENKINS_HOME"), "")


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("stack"), auth="tokens") as running:
        yield running


@pytest.fixture
def name():
    return unique()


@pytest.fixture
def environment(stack, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save("small.onnx", 8)
    save("large.onnx", 16)
    Path("policy.yaml").write_text(POLICY)
    return NO_CI | {"ONNXRAY_URL": stack.url, "ONNXRAY_TOKEN": stack.token("write")}


@pytest.fixture
def push(name, environment):
    def run(*arguments, **variables):
        options = {"env": environment | variables, "catch_exceptions": False}
        return CliRunner().invoke(cli, ["push", "--model", name, *arguments], **options)

    return run


def save(path, width, **options):
    model = model_of("g (float[N,64] x) => (float[N,?] y) { y = MatMul(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((64, width), np.float32), "w"))
    onnx.save(model, path, **options)


def test_a_regression_fails_until_it_is_accepted(push, stack, name):
    first = push("small.onnx", "--policy", "policy.yaml")
    assert first.exit_code == 0
    assert "first version" in first.stdout
    assert f"{stack.url}/models/{name}/versions/1" in first.stdout

    options = ["--policy", "policy.yaml", "--markdown", "out/comment.md", "--junit", "out/report.xml"]
    second = push("large.onnx", *options, "--accept", "")
    assert second.exit_code == 1
    assert "Failed against baseline 1" in second.stdout
    assert stack.get(f"/models/{name}/versions/2/verdict")["passed"] is False
    assert "from 512 to 1.02 k" in second.stdout
    assert "**Breaking changes**" in Path("out/comment.md").read_text()
    failed = ElementTree.parse("out/report.xml").findall(".//testcase[failure]")
    assert [case.get("name") for case in failed] == ["limits.parameter_count.max_increase"]

    assert push("large.onnx", *options, "--accept", "More classes").exit_code == 0
    later = push("large.onnx", "--policy", "policy.yaml", "--json")
    assert json.loads(later.stdout)["version"] == "2"
    assert json.loads(later.stdout)["results"][0]["accepted_because"] == "More classes"

    save("larger.onnx", 32)
    assert push("larger.onnx", "--policy", "policy.yaml").exit_code == 1


def test_the_stored_policy_applies_without_a_file(push, stack, name):
    assert push("small.onnx").exit_code == 0
    ok(stack.request("PUT", f"/models/{name}/policy", data=POLICY), 200)
    assert push("large.onnx").exit_code == 1


def test_data_files_and_build_details_go_along(push, stack, name):
    Path("parts").mkdir()
    location = 'parts/gewichte "ü" 100%.data'
    save("split.onnx", 32, save_as_external_data=True, location=location)
    build = {"GITLAB_CI": "true", "CI_COMMIT_SHA": "abc123", "CI_COMMIT_BRANCH": "main"}
    assert (
        push("split.onnx", "--version", "1.0+a", "--dim", "N=4", "--tag", "team=nlp", **build).exit_code == 0
    )
    version = stack.get(f"/models/{name}/versions/latest")
    assert (version["version"], version["commit"], version["branch"]) == ("1.0+a", "abc123", "main")
    assert version["tags"] == {"team": "nlp"}
    assert version["sha256"] == hashlib.sha256(Path("split.onnx").read_bytes()).hexdigest()
    assert version["summary"]["macs"] == 4 * 64 * 32
    assert version["summary"]["file_bytes"] == Path("split.onnx").stat().st_size + 64 * 32 * 4
    assert "missing_external_data" not in str(stack.get(f"/models/{name}/versions/latest/findings"))


def test_an_archive(push):
    with zipfile.ZipFile("model.zip", "w") as archive:
        archive.write("small.onnx")
    assert push("model.zip").exit_code == 0


@pytest.mark.parametrize(
    ("arguments", "variables", "exit_code", "words"),
    [
        (["--policy", "typo.yaml"], {}, 2, 'nearest is "limits"'),
        (["--policy", "target.yaml"], {}, 2, 'nearest is "tensorrt"'),
        (["--dim", "N=many"], {}, 2, "many"),
        (["--url", "localhost:8000"], {}, 2, "https://"),
        (["--junit", "small.onnx/report.xml"], {}, 2, "cannot be written"),
        ([], {"ONNXRAY_TOKEN": ""}, 4, "needs a token. Set ONNXRAY_TOKEN"),
        ([], {"ONNXRAY_TOKEN": "wrong"}, 4, "token"),
    ],
)
def test_a_mistake_stores_nothing(push, stack, name, arguments, variables, exit_code, words):
    Path("typo.yaml").write_text("limit: {}")
    Path("target.yaml").write_text("targets: [tensor-rt]")
    result = push("small.onnx", *arguments, **variables)
    assert result.exit_code == exit_code
    assert words in result.stderr
    assert stack.request("GET", f"/models/{name}").status_code == 404


def test_a_label_that_is_taken(push):
    assert [push(file, "--version", "1").exit_code for file in ("small.onnx", "large.onnx")] == [0, 4]


@pytest.mark.parametrize("code", ["git_lfs_pointer", "truncated", "empty_file"])
def test_a_file_that_is_no_model(push, code):
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
    contents = {"git_lfs_pointer": pointer, "truncated": Path("large.onnx").read_bytes()[:3000]}
    Path("bad.onnx").write_bytes(contents.get(code, b""))
    result = push("bad.onnx", "--junit", "report.xml")
    assert result.exit_code == 3
    assert code in result.stderr
    assert code in ElementTree.parse("report.xml").findtext(".//failure")


def test_no_service(push):
    result = push("small.onnx", "--url", f"http://127.0.0.1:{free_ports(1)[0]}", "--retries", "1")
    assert result.exit_code == 4
    assert "Connection refused. Retry 1 of 1" in result.stderr


def test_no_worker(push, tmp_path):
    idle = Stack(tmp_path / "idle")
    try:
        assert idle.run("migrate").returncode == 0
        idle.wait_until_up(idle.start("web", "--port", str(idle.port)))
        result = push("small.onnx", "--url", idle.url, "--timeout", "1", "--token", idle.token("write"))
    finally:
        idle.close()
    assert result.exit_code == 4
    assert "still queued" in result.stderr


def test_passing_faults_are_retried_and_store_one_version(push, stack, name):
    faults = {"preflight": "busy", "versions": "lost answer"}

    class Proxy(http.server.BaseHTTPRequestHandler):
        def forward(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            fault = faults.pop(self.path.partition("?")[0].rpartition("/")[2], None)
            if fault == "busy":
                return self.send_error(503)
            upstream = http.client.HTTPConnection("127.0.0.1", stack.port)
            upstream.request(self.command, self.path, body, dict(self.headers))
            answer = upstream.getresponse()
            content = answer.read()
            upstream.close()
            if not fault:
                self.send_response(answer.status)
                self.end_headers()
                self.wfile.write(content)

        do_GET = do_POST = forward

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        result = push("small.onnx", "--url", f"http://127.0.0.1:{proxy.server_port}")
        proxy.shutdown()
    assert (result.exit_code, faults) == (0, {})
    assert stack.get(f"/models/{name}/versions")["total"] == 1


def test_a_terminal_shows_progress(environment, name):
    screen, terminal = pty.openpty()
    command = [*ONNXRAY, "push", "small.onnx", "--model", name]
    variables = os.environ | environment | {"TERM": "xterm"}
    subprocess.run(
        command, env=variables, stdout=subprocess.DEVNULL, stderr=terminal, check=True, timeout=180
    )
    assert "━" in os.read(screen, 1 << 16).decode(errors="replace")
    os.close(screen)
    os.close(terminal)


def test_push_does_not_load_the_engine():
    heavy = {"onnx", "numpy", "flask", "rich", "msgspec"}
    probe = f"import sys, onnxray.cli.client_commands; print(*{heavy} & sys.modules.keys())"
    assert (
        subprocess.run([sys.executable, "-c", probe], capture_output=True, check=True).stdout.strip() == b""
    )


def test_the_curl_recipe_of_the_docs(environment, name):
    page = (Path(__file__).parents[2] / "docs" / "ci.md").read_text()
    recipe = re.search(r"### curl alone\s+```sh\n(.*?)```", page, re.DOTALL)[1].replace("minilm", name)
    Path("onnxray.yaml").write_text(POLICY)
    for commit, width, request, exit_code, words in (
        ("a1", 8, "", 0, "Passed"),
        ("b2", 16, "7", 1, "b2-pr7"),
        ("b2", 16, "", 1, "Failed against baseline a1"),
    ):
        save("model.onnx", width)
        variables = os.environ | environment | {"COMMIT": commit, "BRANCH": "main"}
        variables |= {"PULL_REQUEST": request, "BASE_BRANCH": "main"}
        result = subprocess.run(
            ["sh", "-c", recipe], env=variables, capture_output=True, text=True, timeout=180
        )
        assert result.returncode == exit_code, result.stderr
        assert words in result.stdout


def test_the_log_shows_error_findings_whatever_the_policy(push):
    save("split.onnx", 32, save_as_external_data=True, location="gone.data")
    Path("gone.data").unlink()
    Path("lenient.yaml").write_text("run: []")
    result = push("split.onnx", "--policy", "lenient.yaml")
    assert result.exit_code == 0
    assert "missing_external_data" in result.stderr
