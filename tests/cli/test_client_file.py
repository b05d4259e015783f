"""/onnxray.pyz, run by a Python that has nothing installed."""

import ast
import json
import os
import shutil
import subprocess
import sys
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest
import requests

from onnxray.client.progress import Wait
from tests.service.samples import dense, with_data
from tests.support.real_models import real_model
from tests.support.servers import ROOT
from tests.support.stack import unique


@pytest.fixture(scope="module")
def client_file(running_service, tmp_path_factory):
    answer = requests.get(f"{running_service.url}/onnxray.pyz", timeout=60)
    assert answer.status_code == 200 and len(answer.content) < 1_000_000
    path = tmp_path_factory.mktemp("client") / "onnxray.pyz"
    path.write_bytes(answer.content)
    return path


@pytest.fixture(scope="module")
def oldest_python():
    installed = [
        ROOT / ".tools/python3.9/bin/python3.9",
        *Path.home().glob(".pyenv/versions/3.9*/bin/python"),
    ]
    for python in filter(None, [*installed, shutil.which("python3.9")]):
        with suppress(OSError, subprocess.CalledProcessError):
            subprocess.run([python, "-V"], check=True, capture_output=True)
            return python
    pytest.skip("Python 3.9 is not installed; .ci/services fetches it.")


@pytest.fixture
def run(running_service, client_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    service = {"ONNXRAY_URL": running_service.url, "ONNXRAY_TOKEN": running_service.token("write")}

    def run(python, *arguments, **variables):
        command = [python, "-IS", client_file, *arguments]
        return subprocess.run(command, env=os.environ | service | variables, capture_output=True, text=True)

    return run


def test_it_pushes_minilm_and_prints_the_verdict(run):
    Path("onnxray.yaml").write_text("limits: {file_bytes: 50MB}")
    result = run(
        sys.executable, "push", real_model("minilm"), "--model", unique(), "--policy", "onnxray.yaml"
    )
    assert result.returncode == 1, result.stderr
    assert "| FAILED | limits.file_bytes.max" in result.stdout and "90.4 MB" in result.stdout


def test_every_step_works_on_the_oldest_python(run, oldest_python, running_service, code_host):
    name = unique()
    content, data = with_data("w.bin")
    Path("split.onnx").write_bytes(content)
    Path("w.bin").write_bytes(data["w.bin"])
    Path("wider.onnx").write_bytes(dense(8))
    Path("onnxray.yaml").write_text("baseline: previous\nlimits: {parameter_count: {max_increase: 5%}}")
    options = ["--model", name, "--policy", "onnxray.yaml", "--markdown", "out.md", "--junit", "out.xml"]
    options += ["--comment", "--pull-request", "5"]

    def push(*arguments):
        result = run(oldest_python, "push", *arguments, *options, **code_host.gitlab())
        assert "Traceback" not in result.stderr and "Notice" not in result.stderr
        return result

    assert json.loads(push("split.onnx", "--json").stdout)["passed"]
    assert (
        running_service.get(f"/models/{name}/versions/1")["summary"]["file_bytes"] == len(content) + 8 * 4 * 4
    )
    assert push("wider.onnx").returncode == 1
    assert run(oldest_python, "accept", f"{name}@2", "Wider").returncode == 0
    assert push("onnxray.yaml").returncode == 3
    assert push("wider.onnx", "--samples", ".").returncode == 2
    (comment,) = code_host.bodies(5)
    assert "holds no samples" in comment


def test_it_holds_all_that_it_imports(client_file):
    with zipfile.ZipFile(client_file) as archive:
        sources = {name: archive.read(name) for name in archive.namelist()}
    for name, source in sources.items():
        for node in ast.walk(ast.parse(source, name, feature_version=(3, 9))):
            modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            for module in [node.module] if isinstance(node, ast.ImportFrom) else modules:
                path = module.replace(".", "/")
                packed = f"{path}.py" in sources or f"{path}/__init__.py" in sources
                assert packed or module.partition(".")[0] in sys.stdlib_module_names, (name, module)


def test_the_wheel_packs_the_same_bytes(client_file, tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    script = "import sys, onnxray.web.client_file as module; assert '.whl' in module.__file__\n"
    script += "sys.stdout.buffer.write(module.packed_client())"
    variables = os.environ | {"PYTHONPATH": str(wheel)}
    assert subprocess.check_output([sys.executable, "-c", script], env=variables) == client_file.read_bytes()


def test_a_wait_says_each_state_once(capsys):
    wait = Wait(100)
    for state in ["queued"] * 3 + ["running"] * 3:
        wait.report(state)
    assert capsys.readouterr().err == "queued\nrunning\n"
