"""Values given for small inputs, and sizes that need not be assumed."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

from onnxray.cli.local import analyze, diff
from onnxray.report.input_sizes import parse_values
from tests.support.builders import parsed, weight
from tests.support.checked import codes, finding, shape_of
from tests.support.runtime import real_macs, run_everything

RESHAPING = parsed(
    "g (float[n, 4] x, int64[k] size) => (float[?, 5] y) { flat = Reshape(x, size)  y = MatMul(flat, w) }",
    weight("w", 2, 5),
)


def test_values_are_parsed_as_people_type_them():
    typed = ["a=true", "b=False", "c=-3", "d=1e-3", "e=[2, 3]", "f=2,3", "g=[7]", "h=en", "i=[]", "j=(1,)"]
    expected = [True, False, -3, 0.001, [2, 3], [2, 3], [7], "en", [], [1]]
    assert list(parse_values(typed).values()) == expected


@pytest.mark.parametrize("text", ["a", "a=", "=1", "a=1,,2", "a=[[1]]", "a=1e999", "a=" + "1," * 65])
def test_a_malformed_value_is_refused(text):
    with pytest.raises(ValueError, match=r"value|large"):
        parse_values([text])


def test_a_list_gives_a_shape_and_the_length_of_its_input(report_of):
    report = report_of(RESHAPING, {"n": 3}, values={"size": [6, 2]})
    flowed = run_everything(RESHAPING, {"n": 3}, {"size": np.array([6, 2])})
    summary = report.summary
    assert (summary.macs, summary.macs_complete) == (real_macs(RESHAPING, flowed), True)
    assert (summary.values, summary.dims) == ({"size": [6, 2]}, {"n": 3, "k": 2})
    assert (summary.pinned_dims, codes(report)) == ({}, set())
    assert report.nodes[0].outputs[0].static != "always"


@pytest.mark.parametrize(
    "values",
    [{"sise": [6, 2]}, {"size": [1.5, 2]}, {"size": "big"}, {"size": 2**70}, {"x": [1, 2, 3]}, {"x": None}],
)
def test_a_value_that_does_not_fit_is_reported_and_not_used(report_of, values):
    report = report_of(RESHAPING, {"n": 3}, values=values)
    assert repr(*values) in finding(report, "unknown_dim").message
    assert (report.summary.values, report.summary.macs_complete) == ({}, False)


def test_an_unbound_pinned_dimension_takes_its_one_size(report_of):
    proto = parsed("g (float[n, k] x) => (float[n, 3] y) { y = MatMul(x, w) }", weight("w", 4, 3))
    summary = report_of(proto).summary
    assert (summary.dims, summary.assumed_dims, summary.implied_dims) == ({"n": 1, "k": 4}, ["n"], ["k"])
    assert (summary.macs, summary.macs_complete) == (4 * 3, True)


def test_dimensions_inside_a_sequence_are_listed(report_of):
    proto = parsed("g (seq(float[rows, 4]) xs, int64 i) => (float[?, 4] y) { y = SequenceAt(xs, i) }")
    assert report_of(proto).summary.assumed_dims == ["rows"]
    report = report_of(proto, {"rows": 7})
    assert (report.summary.dims, shape_of(report, "y"), codes(report)) == ({"rows": 7}, [7, 4], set())


def test_the_commands_take_values(tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(RESHAPING.SerializeToString())
    options = ["--dim", "n=3", "--value", "size=6,2"]
    assert "size=[6, 2]" in CliRunner().invoke(analyze.command, [str(path), *options]).output
    changes = json.loads(CliRunner().invoke(diff.command, [str(path), str(path), *options, "--json"]).output)
    assert (changes["identical"], changes["summary"]["macs"]["head"]) == (True, 6 * 2 * 5)
    assert CliRunner().invoke(analyze.command, [str(path), "--value", "size"]).exit_code == 2


@pytest.mark.parametrize(
    ("declared", "operator", "static"),
    [
        ("float[n, 3]", "Relu", "always"),
        ("float[]", "Relu", "when_fixed"),
        ("float[]", "Flatten", "always"),
        ("float[n, 3]", "Squeeze", "when_fixed"),
        ("float[2, 3]", "Squeeze", "always"),
    ],
)
def test_the_length_of_a_shape_is_fixed_only_if_the_rank_is(report_of, declared, operator, static):
    proto = parsed(f"g ({declared} x) => (int64[?] y) {{ h = {operator}(x) y = Shape(h) }}")
    (output,) = report_of(proto, shapes={"x": [2, 3]}).nodes[-1].outputs
    assert (output.value, output.static) == ([2, 3], static)
