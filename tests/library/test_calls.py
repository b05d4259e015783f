"""The five Python calls: what they take, how their results show, and the manual's page on them."""

import io
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec
import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import onnxray
from onnxray.cli.main import cli
from onnxray.report import ModelError
from onnxray.running import open_model, timing
from tests.manual.pages import code_blocks
from tests.running.models import layer_weight, layers, model
from tests.support.builders import noise
from tests.support.servers import ROOT

RELU = model("(float[N,4] file) => (float[N,4] y) { y = Relu(file) }")
X = noise("x", 2, 4)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seconds in ("_RATIO_SECONDS", "_LATENCY_SECONDS"):
        monkeypatch.setattr(timing, seconds, 0.02)
    onnx.save(layers(), "old.onnx")
    onnx.save(layers(w2=-layer_weight(2)), "new.onnx")
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    yield
    assert not any(scratch.iterdir())


def test_the_manual_page(capsys):
    names = {}
    for block in code_blocks((ROOT / "docs" / "python.md").read_text()):
        if block.language == "python":
            exec(block.text, names)
    assert names["report"].summary.macs == 4 * 2 * 32 * 32
    assert [weight.name for weight in names["changes"].weights.changed] == ["w2"]
    assert names["run"].against.cosine == pytest.approx(-1)  # Tanh is odd.
    assert names["run"].against.suspects[0].node == "/block.2/MatMul"
    assert "Wrote half.onnx" in capsys.readouterr().out and Path("half.onnx").exists()
    with pytest.raises(AssertionError, match=r"(?s)run\.outputs\.min_cosine.*/block\.2/MatMul"):
        names["test_the_export"]()
    onnx.save(layers(), "new.onnx")
    names["test_the_export"]()


def test_importing_it_imports_nothing_else():
    script = "import sys, onnxray; print(*(m for m in sys.modules if m.startswith(('onnx', 'numpy'))))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["onnxray"]


def test_every_form_of_a_model():
    content, written = Path("old.onnx").read_bytes(), io.BytesIO()
    written.write(content)
    with open("old.onnx", "rb") as file:
        for source in ("old.onnx", Path("old.onnx"), content, layers(), written, file):
            assert onnxray.analyze(source, shapes={"x": (np.int64(3), 32)}).summary.macs == 4 * 3 * 32 * 32
    assert onnxray.diff(onnxray.analyze("old.onnx"), content).identical
    assert open_model("old.onnx", ".").report.summary.node_count == 8


@pytest.mark.parametrize(
    ("samples", "count"), [(X, 1), ([X, X[:1]], 2), ({"file": X}, 1), ([{"file": X}] * 11, 11)]
)
def test_every_form_of_samples(samples, count):
    run = onnxray.run(RELU, samples)
    assert (run.case_count, run.input_shapes) == (count, {"file": [2, 4]})
    run.raise_for_status()


def test_a_wrong_answer_raises_only_when_asked():
    run = onnxray.run(RELU, {"file": X, "y": X})
    assert run.expected.outputs[0].max_error == pytest.approx(-X.min())
    with pytest.raises(AssertionError, match="differs_from_expected"):
        run.raise_for_status()


def test_every_form_of_a_policy():
    Path("policy.yaml").write_text(text := "limits: {node_count: {max: 7}}")
    for policy in ("policy.yaml", Path("policy.yaml"), text, {"limits": {"node_count": {"max": 7}}}):
        [result] = onnxray.check("old.onnx", policy=policy).results
        assert (result.status, result.breach.value) == ("failed", 8)
    onnxray.check("old.onnx", policy=text, accept="It grew.").raise_for_status()


def test_named_samples_and_models():
    runs = [
        {"samples": name, "against": "float", "expected": {"min_cosine": 0.9999}} for name in ("good", "bad")
    ]
    samples = {"good": {"file": X, "y": X.clip(0)}, "bad": [{"file": X, "y": X}]}
    verdict = onnxray.check(RELU, policy={"run": runs}, samples=samples, against={"float": RELU})
    assert [each.passed for each in verdict.results if each.rule.endswith("min_cosine")] == [True, False]


@pytest.mark.parametrize(
    ("call", "arguments", "line"),
    [
        (onnxray.analyze, ["new.onnx"], "analyze new.onnx"),
        (onnxray.diff, ["old.onnx", "new.onnx"], "diff old.onnx new.onnx"),
        (
            onnxray.check,
            ["new.onnx", "old.onnx", "policy.yaml"],
            "check new.onnx --baseline old.onnx --policy policy.yaml",
        ),
    ],
)
def test_a_result_shows_as_the_command_prints_it(call, arguments, line):
    Path("policy.yaml").write_text("limits: {macs: {max: 1}}")
    result = call(*arguments)
    assert f"{result}\n" == CliRunner().invoke(cli, line.split()).stdout
    printed = CliRunner().invoke(cli, [*line.split(), "--json"]).stdout
    assert json.loads(msgspec.json.encode(result)) == json.loads(printed)
    assert len(repr(result)) < 120 and result._repr_markdown_().startswith("### ")


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: onnxray.analyze("absent.onnx"), FileNotFoundError, "absent.onnx"),
        (lambda: onnxray.analyze("."), ValueError, "is a folder"),
        (lambda: onnxray.diff("old.onnx", b"text"), ModelError, "head: This is not an ONNX model"),
        (lambda: onnxray.analyze(RELU.graph), TypeError, "not GraphProto"),
        (lambda: onnxray.analyze(RELU, dims={"N": -1}), ValueError, "not a whole number"),
        (lambda: onnxray.run(RELU, {"z": X, "y": X}), ValueError, '"z"'),
        (lambda: onnxray.run(RELU, {"file": None}), ValueError, '"file" is not an array'),
        (lambda: onnxray.run(RELU, runtime="tracct"), ValueError, "tract"),
        (lambda: onnxray.run(RELU, memory="much"), ValueError, "much"),
        (lambda: onnxray.check(RELU, policy={"limit": {}}), ValueError, "limits"),
        (lambda: onnxray.fix("old.onnx", "old.onnx"), ValueError, "never changed"),
    ],
)
def test_a_bad_argument_names_its_cause(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_a_verdict_names_a_wrong_attribute_once_and_says_what_to_do():
    wrong = model("(float[N,4] x) => (float[N,4] y) { [act] y = LeakyRelu<alpha=0.01>(x) }")
    x = np.linspace(-4, 1, 16, dtype=np.float32).reshape(4, 4)
    verdict = onnxray.check(wrong, samples={"x": x, "y": np.where(x < 0, 0.2 * x, x)})
    assert not verdict.passed
    assert str(verdict).count('LeakyRelu node "act": alpha 0.01 → 0.2') == 1
    assert "differs_from_expected: Correct that node" in str(verdict)
    assert '"y": differs_from_expected' not in str(verdict)
