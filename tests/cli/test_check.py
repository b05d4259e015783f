import json
import zipfile
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from onnxray import running
from onnxray.cli.main import cli
from onnxray.gate import STARTER_POLICY
from tests.compare.reports import model_of

MODEL = "g (float[N,2] x) => (float[N,2] y) <float[2,2] w = {{{}}}> {{ {} }}"
MODELS = {
    "base": MODEL.format("1, 2, 3, 4", "y = MatMul(x, w)"),
    "scaled": MODEL.format("1.5, 3, 4.5, 6", "y = MatMul(x, w)"),
    "deeper": MODEL.format("1, 2, 3, 4", "a = MatMul(x, w) y = MatMul(a, w)"),
    "log": MODEL.format("1, 2, 3, 4", "a = MatMul(x, w) b = Abs(a) c = Neg(b) y = Log(c)"),
}
GROWTH = "limits: {macs: {max_increase: 10%}}"


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in MODELS.items():
        onnx.save(model_of(text), f"{name}.onnx")
    Path("page.onnx").write_text("<!doctype html><html></html>")
    Path("npu.yaml").write_text("MatMul\n")
    np.savez("cases.npz", x=np.float32([[1, 1]]), y=np.float32([[4, 6]]))
    np.savez("misnamed.npz", image=np.float32([[1, 1]]))

    def invoke(policy, arguments):
        Path("policy.yaml").write_text(policy)
        result = CliRunner().invoke(cli, ["check", "--policy", "policy.yaml", *arguments.split(" ")])
        assert result.exception is None or isinstance(result.exception, SystemExit), result.exception
        return result

    return invoke


@pytest.mark.parametrize(
    ("policy", "arguments", "exit_code", "words"),
    [
        (GROWTH, "scaled.onnx --baseline base.onnx", 0, "Passed against baseline base.onnx"),
        (GROWTH, "deeper.onnx --baseline base.onnx", 1, "from 4 to 8"),
        (GROWTH, "deeper.onnx --baseline base.onnx --dim N=3", 1, "from 12 to 24"),
        (GROWTH, "deeper.onnx --baseline base.onnx --accept Deeper", 0, '"Deeper"'),
        (GROWTH, "deeper.onnx --baseline base.onnx --accept ", 1, "FAILED"),
        (GROWTH, "deeper.onnx", 0, "skipped"),
        (GROWTH, "page.onnx", 3, "page.onnx"),
        (GROWTH, "base.onnx --baseline page.onnx", 3, "page.onnx"),
        ("limit: {}", "base.onnx", 2, 'nearest is "limits"'),
        ("targets: [tensort]", "base.onnx", 2, 'nearest is "tensorrt"'),
        ("Targets: [ORT-CPU-1.20]", "base.onnx", 0, "Runs on ort-cpu-1.20"),
        ("targets: [npu]", "base.onnx --target npu.yaml", 0, "Runs on npu"),
        ("targets: [npu.yaml]", "log.onnx", 1, "Blocked on npu.yaml"),
        ("run: {runner: phone}", "base.onnx", 1, "needs the service"),
        ("run: {samples: faces}", "base.onnx", 1, "--samples"),
        ("run: {against: float}", "base.onnx", 1, "--against"),
        ("run:", "base.onnx --samples misnamed.npz", 2, "image"),
        ("run:", "base.onnx --samples absent.npz", 2, "does not exist"),
        ("run:", "base.onnx --memory lots", 2, "--memory"),
        ("run: [{samples: a}, {samples: b}]", "base.onnx --samples cases.npz", 2, "NAME=PATH"),
    ],
)
def test_what_needs_no_run(check, monkeypatch, policy, arguments, exit_code, words):
    monkeypatch.setattr(running, "run_model", None)
    result = check(policy, arguments)
    assert result.exit_code == exit_code, result.output
    assert words in result.output


@pytest.mark.parametrize(
    ("policy", "arguments", "exit_code", "words"),
    [
        (STARTER_POLICY, "scaled.onnx --baseline base.onnx", 0, "finite outputs"),
        ("run:", "log.onnx", 0, "--samples"),
        ("run:", "log.onnx --baseline base.onnx", 1, "NaN"),
        (
            "run: {samples: a, expected: {max_relative_error: 1%}}",
            "scaled.onnx --samples cases.npz",
            1,
            "50%",
        ),
        (
            "run: {against: f, outputs: {max_relative_error: 1%}}",
            "scaled.onnx --against f=base.onnx",
            1,
            "50%",
        ),
    ],
    ids=["starter", "generated NaN", "new NaN", "expected", "against"],
)
def test_what_needs_a_run(check, policy, arguments, exit_code, words):
    result = check(policy, arguments)
    assert result.exit_code == exit_code, result.output
    assert words in result.output


def test_an_archive_is_run(check):
    with zipfile.ZipFile("model.zip", "w") as archive:
        archive.write("base.onnx")
    result = check("run: {expected: {max_relative_error: 0}}", "model.zip --samples cases.npz --json")
    assert [each["status"] for each in json.loads(result.stdout)["results"]] == ["passed", "passed"]


@pytest.mark.parametrize(("file", "rule"), [("deeper", "limits.macs.max_increase"), ("page", "check")])
def test_files_are_written_also_on_failure(check, file, rule):
    check(GROWTH, f"{file}.onnx --baseline base.onnx --markdown out/comment.md --junit out/junit.xml")
    assert "Failed" in Path("out/comment.md").read_text()
    assert ElementTree.parse("out/junit.xml").find(".//testcase[failure]").get("name") == rule


def test_the_limits_reach_the_run(check, monkeypatch):
    limits, run_model = [], running.run_model
    monkeypatch.setattr(
        running,
        "run_model",
        lambda *given, **named: limits.append(named["limits"]) or run_model(*given, **named),
    )
    result = check("run:", "base.onnx --timeout 77 --memory 10B")
    assert limits == [running.RunLimits(77, 10)]
    assert result.exit_code == 1 and "the limit is 10 B" in result.output, result.output
