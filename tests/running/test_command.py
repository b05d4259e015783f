"""`onnxray run`, and a run in words."""

import json
import shutil

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from onnxray.cli.main import cli
from onnxray.render.run import run_blocks
from onnxray.report.runs import RUN_FINDING_SEVERITIES, Run, RunError
from onnxray.text.blocks import to_markdown
from onnxray.text.units import format_cosine, format_share
from tests.running.models import layer_weight, layers, model


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(layers(), "base.onnx")
    onnx.save(layers(w2=layer_weight(2) * 2), "head.onnx")
    onnx.save(model("(float[2] x) => (float[2] y) { y = NoSuchOperator(x) }"), "refused.onnx")
    np.savez("wrong.npz", image=np.ones(3))
    return lambda line: CliRunner().invoke(cli, ["run", *line.split()])


def test_the_text_says_what_moved_and_where(command):
    result = command("head.onnx --against base.onnx --dim N=3")
    assert result.exit_code == 0
    for words in (
        "head.onnx: ran on onnxruntime",
        "N=3",
        "y float32 [3, 32]",
        "Against base.onnx: cosine 0.",
    ):
        assert words in result.output
    assert "| /block.2/MatMul | MatMul   | 100%" in result.output


def test_json_for_an_archive_with_a_value(command):
    shutil.make_archive("packed", "zip", base_dir="base.onnx")
    result = command("packed.zip --json --runtime onnxruntime --shape x=2x32 --value x=0.5")
    run = json.loads(result.output)
    assert (result.exit_code, run["outcome"], run["dims"], run["values"]) == (0, "ran", {"N": 2}, {"x": 0.5})


@pytest.mark.parametrize(
    ("line", "code", "words"),
    [
        ("refused.onnx", 1, "error does_not_load"),
        ("base.onnx --samples wrong.npz", 2, '"image", which is neither an input (x)'),
        ("base.onnx --samples base.onnx", 2, "holds no samples"),
        ("base.onnx --value z=1", 2, 'no input "z"'),
        ("base.onnx --value x=fast", 2, "does not fit"),
        ("base.onnx --dim M=1", 2, "'M'"),
        ("base.onnx --runtime other", 2, "onnxruntime"),
        ("wrong.npz", 3, "wrong.npz"),
        ("base.onnx --against wrong.npz", 3, "wrong.npz"),
    ],
)
def test_exit_codes(command, line, code, words):
    result = command(line)
    assert result.exit_code == code and words in result.output


def test_runs_that_did_not_happen_read_well():
    assert "its run is queued" in to_markdown(run_blocks(Run(status="queued"), "m"))
    assert "Too large." in to_markdown(
        run_blocks(Run(outcome="not_tried", error=RunError("Too large.")), "m")
    )


def test_a_cosine_below_one_never_reads_as_one():
    assert [format_cosine(each) for each in (1, 0.98473, 0.999994, 1 - 1e-12)] == [
        "1",
        "0.9847",
        "0.9999940",
        "0.9999999",
    ]


def test_a_tiny_error_is_written_without_an_exponent():
    assert [format_share(each) for each in (0, 1.6e-8, 1e-6, 0.193)] == [
        "0%",
        "under 0.0001%",
        "0.0001%",
        "19.3%",
    ]


def test_the_manual_explains_every_finding_code(pytestconfig):
    manual = (pytestconfig.rootpath / "docs" / "runs.md").read_text()
    assert [code for code in RUN_FINDING_SEVERITIES if f"| `{code}` |" not in manual] == []
