"""Probes tell a wrong answer from rounding, ties and chance, and a target says where answers are wrong."""

from contextlib import closing

import numpy as np
import pytest

from onnxray.probing.answers import Reference
from onnxray.running.runtimes.base import RuntimeFailure
from onnxray.running.session.client import RuntimeProcess
from tests.targets.models import judge, write


@pytest.fixture(scope="module")
def cpu():
    with RuntimeProcess() as process:
        yield process


def floats(*numbers):
    return np.array(numbers, np.float32)


def unary(call, result="float[3]"):
    return f"(float[3] x) => ({result} y) {{ y = {call}(x) }}"


LARGEST = unary("ArgMax", "int64[1]")
# A sigmoid of 8 is 0.99966, which float16 holds as 0.99951. The logarithm of the rest is then -7.6.
SOFTPLUS = "(float[3] x) => (float[3] y) <float one = {1}> { s = Sigmoid(x)  r = Sub(one, s)  y = Log(r) }"
THROUGH_A_POWER = "(float[3] x) => (float[3] y) { e = Exp(x)  y = Log(e) }"  # float16 ends at e ** 11.09.


@pytest.mark.parametrize(
    ("graph", "given", "found", "precision", "answer"),
    [
        (unary("Neg"), floats(1, 2, 3), floats(-1, -2, -3), "float32", "right"),
        (unary("Neg"), floats(1, 2, 3), floats(-1, -2, -3)[None], "float32", "right"),
        (unary("Neg"), floats(1, 2, 3), floats(-1, -2, -3.06), "float32", "wrong"),
        (unary("Neg"), floats(1, 2, 3), floats(-1, -2, -3.06), "float16", "right"),
        (unary("Neg"), floats(1, 2, 3), floats(-1), "float16", "wrong"),
        (unary("Neg"), floats(1, 2, 3), floats(-1, -2, np.nan), "float32", "wrong"),
        (unary("Sqrt"), floats(-1, 4, 9), floats(0, 2, 3), "float32", "right"),
        (unary("Relu"), floats(-1, -2, -3), floats(0, 0, 0), "float32", "undecided"),
        (unary("Exp"), floats(0, 1, 12), floats(1, 2.718, np.inf), "float16", "undecided"),
        (unary("Exp"), floats(0, 1, 12), floats(1, 2.718, np.inf), "float32", "wrong"),
        (unary("Floor"), floats(0.5, 1.9999, 3.5), floats(0, 2, 3), "float16", "undecided"),
        (unary("Floor"), floats(0.5, 1.9, 3.5), floats(0, 2, 3), "float16", "wrong"),
        (unary("Floor"), floats(0.7, 1.7, 90.5), floats(0.7, 1.7, 90.5), "float16", "wrong"),
        (LARGEST, floats(1, 5, 5), np.array([2]), "float32", "undecided"),
        (LARGEST, floats(1, 5, 4), np.array([2]), "float32", "wrong"),
        (unary("RandomUniformLike"), floats(1, 2, 3), floats(0.5, 0.25, 0.75), "float32", "undecided"),
        (SOFTPLUS, floats(0, 0, 8), floats(-0.693, -0.693, -7.6), "float16", "undecided"),
        (SOFTPLUS, floats(0, 0, 8), floats(-0.693, -1.5, -8), "float16", "wrong"),
        (THROUGH_A_POWER, floats(1, 2, 14), floats(1, 2, 11.09), "float16", "undecided"),
        (THROUGH_A_POWER, floats(1, 2, 14), floats(1, 2, 11.09), "float32", "wrong"),
        # ONNX Runtime has no Tan in float64.
        (unary("Tan").replace("float", "double"), np.ones(3), np.tan(np.ones(3)), "float32", "right"),
        (unary("Tan").replace("float", "double"), np.ones(3), np.ones(3), "float32", "wrong"),
    ],
)
def test_only_a_difference_that_nothing_else_explains_is_wrong(
    tmp_path, cpu, graph, given, found, precision, answer
):
    with closing(Reference(cpu, write(tmp_path, graph), {"x": given})) as reference:
        assert reference.judge({"y": found}, precision) == answer


def test_inputs_that_do_not_suit_the_model_give_no_reference(tmp_path, cpu):
    path = write(tmp_path, "(float[3] x, int64 i) => (float y) { y = Gather(x, i) }")
    with pytest.raises(RuntimeFailure):
        Reference(cpu, path, {"x": floats(1, 2, 3), "i": np.array(7)})


CHAIN = "(float[{}] x) => (y) {{ a = Relu(x)  b = Sin(a)  y = Relu(b) }}"
WRONG_SIN = "ops: [Relu, Sin]\nfailures: {Sin: {wrong_answer: true}}\n"


@pytest.mark.parametrize(("kind", "partitions"), [("runtime", None), ("delegate", 1)])
def test_a_wrong_answer_blocks_and_does_not_fall_back(tmp_path, kind, partitions):
    result = judge(write(tmp_path, CHAIN.format(3)), f"{WRONG_SIN}kind: {kind}")
    (issue,) = result.issues
    assert (result.verdict, result.partitions) == ("blocked", partitions)
    assert (issue.code, issue.effect, issue.op_type) == ("wrong_answer", "blocks", "Sin")
    assert issue.reason == "Sin loads, but gives wrong answers."


def test_a_node_that_a_delegate_does_not_take_is_not_computed_wrongly(tmp_path):
    result = judge(write(tmp_path, CHAIN.format("n")), f"{WRONG_SIN}kind: delegate\ndynamic_shapes: false")
    assert result.verdict == "partial"
    assert {issue.code for issue in result.issues} == {"dynamic_shape", "once_fixed"}
