"""A broken model never gets `runs` where it does not load, nor `blocked` where it does."""

import onnx
import pytest

from onnxray.analysis import analyze
from onnxray.targets import builtin_targets, check_targets
from tests.support.builders import tensor
from tests.support.runtime import onnxruntime
from tests.targets.models import write

PLAIN = "(float[2] x) => (float[2] y) <float[2] w = {1, 2}> { a = Add(x, w)  y = Elu <alpha = 0.5> (a) }"
BRANCHING = """(float[2] x, bool c) => (float[2] y) {
    y = If(c) <then_branch = t () => (float[2] p) { p = Relu(x) },
               else_branch = e () => (float[2] q) { q = Neg(x) }> }"""
TWO_LAYERS = "(float[N,8] x) => (float[N,3] y) { h = MatMul(x, a)  y = MatMul(h, b) }"
WRONG_WIDTH = {"a": (8, 4), "b": (6, 3)}


def written(graph, weights=None, dims=None, edit=None):
    def build(folder):
        path = write(folder, graph, weights=weights)
        if edit:
            model = onnx.load(path)
            edit(model.graph)
            onnx.save(model, path)
        return path, analyze(path, dims)

    return build


def edited(edit, graph=PLAIN):
    return written(graph, edit=edit)


def loads(path):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    try:
        onnxruntime.InferenceSession(path, options)
    except Exception:
        return False
    return True


def has_error(report):
    return any(finding.severity == "error" for finding in report.findings)


def verdicts(report):
    return {entry.target: entry.verdict for entry in report.compatibility}


REFUSED = {
    "head of another width": written(TWO_LAYERS, WRONG_WIDTH),
    "head of another width, at a given batch": written(TWO_LAYERS, WRONG_WIDTH, {"N": 4}),
    "head of another width, behind a pinned batch": written(
        "(float[N,8] x) => (float[1,3] y) <int64[2] s = {1, 8}> { h = Reshape(x, s)  y = MatMul(h, b) }",
        {"b": (6, 3)},
        {"N": 3},
    ),
    "head of another width, beside a pinned batch": written(
        "(float[N,8] x) => (float[1,8] h, float[N,3] y) <int64[2] s = {1, 8}> { h = Reshape(x, s)  y = MatMul(x, b) }",
        {"b": (6, 3)},
        {"N": 3},
    ),
    "bias of another width": written("(float[N,8] x) => (float[N,8] y) { y = Add(x, b) }", {"b": (6,)}),
    "nameless subgraph": edited(lambda graph: graph.node[0].attribute[0].g.ClearField("name"), BRANCHING),
    "input without a type": edited(lambda graph: graph.input[0].ClearField("type")),
    "output without an element type": edited(lambda g: g.output[0].type.tensor_type.ClearField("elem_type")),
    "attribute with two values": edited(lambda graph: setattr(graph.node[1].attribute[0], "i", 2)),
    "value defined twice": written("(float[2] x) => (float[2] y) { a = Neg(x)  a = Abs(x)  y = Relu(a) }"),
    "invalid node that folds": written(
        "(float[2] x) => (float[2] y) { a = Relu <slope = 1> (w)  y = Add(x, a) }", {"w": (2,)}
    ),
    "operator newer than the opset": written("(float[2] x) => (float[2] y) { y = Gelu(x) }"),
    "retired operator": written(
        "(float[1,1,2,2] x) => (float[1,1,4,4] y) <float[4] s = {1, 1, 2, 2}> { y = Upsample(x, s) }"
    ),
}


@pytest.mark.parametrize("case", REFUSED)
def test_an_error_that_stops_the_load_runs_nowhere(tmp_path, case):
    path, report = REFUSED[case](tmp_path)
    assert has_error(report) and not loads(path)
    assert set(verdicts(report).values()) <= {"blocked", "unknown"}


FAIL_LATER = {
    "wrong channels": written(
        "(float[N,2,6,6] x) => (float[N,4,4,4] y) { y = Conv(x, w) }", {"w": (4, 3, 3, 3)}
    ),
    "unfit given size": written(
        "(float[N,K] x) => (float[N,3] y) { y = MatMul(x, w) }", {"w": (4, 3)}, {"K": 5}
    ),
    "baked batch": written(
        "(float[N,8] x) => (float[1,8] y) <int64[2] s = {1, 8}> { y = Reshape(x, s) }", dims={"N": 3}
    ),
}


@pytest.mark.parametrize("case", FAIL_LATER)
def test_an_error_that_shows_only_in_a_run_does_not_block(tmp_path, case):
    path, report = FAIL_LATER[case](tmp_path)
    assert has_error(report) and loads(path)
    assert "blocked" not in [verdicts(report)[target] for target in ("ort-cpu-1.32", "ort-cuda", "openvino")]


def test_a_size_that_was_given_wrongly_is_only_a_warning_where_another_works(tmp_path):
    _, report = FAIL_LATER["baked batch"](tmp_path)
    assert verdicts(report)["ort-cpu-1.32"] == "runs"


OVERLOOKED = {
    "nameless graph": edited(lambda graph: graph.ClearField("name")),
    "input without a shape": edited(lambda graph: graph.input[0].type.tensor_type.ClearField("shape")),
    "output without a type": edited(lambda graph: graph.output[0].ClearField("type")),
    "initializer stored twice": edited(
        lambda graph: graph.initializer.append(tensor("w", [1, 2], "float32"))
    ),
    "nameless initializer": edited(lambda graph: graph.initializer.append(tensor("", [1, 2], "float32"))),
    "values in two fields": edited(lambda graph: setattr(graph.initializer[0], "raw_data", bytes(8))),
    "type newer than the IR version": written("(float[2] x) => (float8e5m2[2] y) { y = Cast <to = 19> (x) }"),
    "default domain by name": edited(lambda graph: setattr(graph.node[0], "domain", "ai.onnx")),
}


@pytest.mark.parametrize("case", OVERLOOKED)
def test_an_objection_that_the_runtime_overlooks_still_runs(tmp_path, case):
    path, report = OVERLOOKED[case](tmp_path)
    assert has_error(report) and loads(path)
    assert verdicts(report)["ort-cpu-1.32"] == "runs"


STALE = {
    "type": ("(float16[N] x) => (float16[N] y) <float[N] a> { a = Neg(x)  y = Relu(a) }", False),
    "type in a loop": (
        """(float16[N] x) => (float16[N] y) <int64 n = {3}, bool go = {1}> {
        y = Loop(n, go, x) <body = b (int64 i, bool on, float[N] s) => (bool more, float[N] t) {
            more = Identity(on)  t = Tanh(s) }> }""",
        False,
    ),
    "type after a shape": (
        "(float[2] x) => (float[2] y) <float[3] a, double[2] b> { a = Neg(x)  b = Abs(a)  y = Relu(b) }",
        False,
    ),
    "shape": ("(float[2] x) => (float[2] y) <float[3] a> { a = Neg(x)  y = Relu(a) }", True),
    "type of a constant": (
        "(float[2] x) => (float[2] y) <double a> { a = Constant <value_float = 1.0> ()  y = Add(x, a) }",
        True,
    ),
}


@pytest.mark.parametrize("case", STALE)
def test_a_stale_declaration_blocks_where_the_runtime_refuses_it(tmp_path, case):
    graph, is_loaded = STALE[case]
    path, report = written(graph)(tmp_path)
    assert loads(path) == is_loaded
    assert verdicts(report)["ort-cpu-1.32"] == ("runs" if is_loaded else "blocked")


def test_a_stale_type_blocks_whatever_the_message_says_and_in_a_report_of_0_2_0(tmp_path):
    _, report = written(STALE["type"][0])(tmp_path)
    (finding,) = [each for each in report.findings if each.code == "shape_mismatch"]
    assert finding.dtypes == ("float32", "float16")
    stored = "'a' is declared as float32 [N] but comes out as float16 [1]."
    for dtypes, message in [(("float32", "float16"), "Reworded."), (None, stored)]:
        finding.dtypes, finding.message = dtypes, message
        assert check_targets(report, [builtin_targets()["ort-cpu-1.32"]])[0].verdict == "blocked"
