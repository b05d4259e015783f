"""`onnxray fix`: its exit codes, and what it leaves on disk."""

import json
import os
import re

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from onnxray.analysis import analyze
from onnxray.cli.local import progress
from onnxray.cli.main import cli
from onnxray.text.units import format_bytes
from tests.fixing.models import operators, parsed

GRAPH = "(float[n,32] x) => (float[n,32] y) { a = Gemm(x, w)  [wave] y = Sin(a) }"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(parsed(GRAPH, w=(32, 32)), "model.onnx", save_as_external_data=True, location="old.onnx.data")
    (tmp_path / "small.yaml").write_text("ops: [MatMul, Add, Sin]")
    (tmp_path / "tiny.yaml").write_text("ops: [MatMul, Add]")
    return tmp_path


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def fix(arguments):
    return CliRunner().invoke(cli, ["fix", *arguments.split()])


def test_a_written_model_exits_0(folder):
    before = contents(folder)
    done = fix("model.onnx -o out.onnx --target small.yaml --dim n=2 --json")
    answer, after = json.loads(done.stdout), contents(folder)
    assert (done.exit_code, answer["outcome"], answer["after"]["verdict"]) == (0, "fixed", "runs")
    assert answer["before"]["latency_ms"] > 0 and answer["after"]["latency_ms"] > 0
    assert answer["after"]["file_bytes"] == len(after.pop("out.onnx")) + len(after.pop("out.onnx.data"))
    assert after == before
    assert operators("out.onnx") == ["MatMul", "Sin"]


def test_only_a_long_fix_shows_its_steps_and_never_in_the_json(folder, monkeypatch):
    arguments = "model.onnx -o out.onnx --target small.yaml --json"
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 3600)
    assert fix(arguments).stderr == ""
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    done = fix(arguments)
    assert json.loads(done.stdout)["outcome"] == "fixed"
    assert re.search(
        r"\[\d+:\d\d\] Rewriting for small at opset 17, round 2\n.*Comparing", done.stderr, re.DOTALL
    )


def test_a_goal_that_cannot_be_met_exits_1_and_leaves_an_earlier_result(folder):
    (folder / "out.onnx").write_text("earlier")
    before = contents(folder)
    done = fix("model.onnx -o out.onnx --target tiny.yaml")
    assert (done.exit_code, contents(folder)) == (1, before)
    assert "Sin is not supported. (1 Sin node: wave)" in done.stdout


@pytest.mark.parametrize(
    "options",
    [
        "-o model.onnx",
        "-o soft.onnx",
        "-o hard.onnx",
        "-o old.onnx.data",
        "-o old.onnx",  # Its data file would be the original's.
        "-o small.yaml --target small.yaml",
        "-o nowhere/out.onnx",
        "-o out.onnx --float16 --int8",
        "-o out.onnx --min-cosine nan",
        "-o out.onnx --int8 --min-kept 97",
        "-o out.onnx --int8 --min-kept 97%",  # It needs samples.
        "-o out.onnx --int8 --max-accuracy-drop 1%",
        "-o out.onnx --dim m=1",
        "-o out.onnx --target no-such",
        "-o out.onnx --samples small.yaml",
    ],
)
def test_bad_usage_exits_2_and_touches_nothing(folder, options):
    os.symlink("model.onnx", "soft.onnx")
    os.link("model.onnx", "hard.onnx")
    before = contents(folder)
    assert (fix(f"model.onnx {options}").exit_code, contents(folder)) == (2, before)


def test_a_file_that_is_no_model_exits_3(folder):
    assert fix("small.yaml -o out.onnx").exit_code == 3


def test_what_a_fix_can_mend_names_a_command_that_does(folder):
    graph = "(float[n,32] x) => (float[n,32] y) { dead = Relu(x)  a = Neg(x)  b = MatMul(a, w)  y = LayerNormalization(b, g) }"  # noqa: E501
    onnx.save(parsed(graph, w=(32, 32), g=(32,), spare=(32, 32)), "messy.onnx")
    report = analyze("messy.onnx")

    def follow(text):
        command = re.search(r"`onnxray fix (.*?)`", text)[1]
        assert fix(command.replace("MODEL", "messy.onnx").replace("SIZE", "1")).exit_code == 0
        return analyze("OUT")

    def nnapi(report):
        return next(each for each in report.compatibility if each.target == "ort-nnapi")

    assert {finding.code for finding in report.findings} == {"dead_node", "unused_initializer"}
    assert all("`onnxray fix MODEL -o OUT`" in finding.advice for finding in report.findings)
    assert follow(report.findings[0].advice).findings == []
    halving = next(saving for saving in report.size.savings if saving.code == "float16")
    assert {tensor.dtype for tensor in follow(halving.message).tensors} == {"float16"}
    assert all("--target ort-nnapi" in issue.advice for issue in nnapi(report).issues)
    assert (
        nnapi(follow(next(each.advice for each in nnapi(report).issues if "--dim" in each.advice))).verdict
        == "runs"
    )


@pytest.mark.parametrize(
    ("body", "dtype", "ending"),
    [
        ("a = MatMul(x, w)  y = MatMul(a, v)", "float", "--int8`."),
        (
            "a = MatMul(x, w)  y = Add(a, v)",
            "float",
            f"The command saves about {format_bytes(64 * 64 * 3)} of this.",
        ),
        ("a = MatMul(w, x)  y = Add(a, v)", "float", "in float."),
        ("i = ArgMax<keepdims=0>(x)  a = Gather<axis=1>(w, i)  y = Add(a, v)", "float", "in float."),
        ("a = MatMul(x, w)  y = MatMul(a, v)", "double", "in float."),
    ],
)
def test_a_saving_names_the_fix_only_for_what_that_converts(folder, body, dtype, ending):
    weights = np.arange(64 * 64).reshape(64, 64).astype("f" if dtype == "float" else "d")
    graph = f"({dtype}[64,64] x) => ({dtype}[64,64] y) {{ {body} }}"
    onnx.save(parsed(graph, w=weights, v=weights + 1), "two.onnx")
    messages = {saving.code: saving.message for saving in analyze("two.onnx").size.savings}
    assert messages["int8"].endswith(ending)
    assert fix("two.onnx -o out.onnx --int8").exit_code == (0 if "onnxray fix" in messages["int8"] else 1)
    assert ("onnxray fix" in messages["float16"]) == (dtype == "float")


def test_the_data_file_of_a_neighbour_is_not_replaced(folder):
    assert fix("model.onnx -o out.onnx").exit_code == 0
    assert fix("model.onnx -o out.onnx").exit_code == 0  # An earlier result goes with its own data file.
    os.rename("out.onnx", "kept.onnx")
    for earlier in (None, b"no model", parsed(GRAPH, w=(32, 32)).SerializeToString()):
        if earlier:
            (folder / "out.onnx").write_bytes(earlier)
        before = contents(folder)
        done = fix("model.onnx -o out.onnx --float16")
        assert (done.exit_code, contents(folder)) == (2, before)
        assert "another model may need it" in done.stderr
    assert fix("out.onnx -o old.onnx").exit_code == 0  # This result has no data file.


@pytest.mark.parametrize("length", [253, 300])
def test_a_name_that_is_too_long_is_bad_usage(folder, length):
    done = fix(f"model.onnx -o {'x' * length}")
    assert done.exit_code == 2 and "too long" in done.stderr


def test_the_error_is_printed_as_a_percentage(folder):
    error = json.loads(fix("model.onnx -o a.onnx --int8 --json").stdout)["comparison"]["relative_error"]
    printed = re.search(r"relative error of ([\d.]+)%\.", fix("model.onnx -o b.onnx --int8").stdout)
    assert float(printed[1]) == pytest.approx(100 * error, rel=0.05)
