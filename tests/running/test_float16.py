"""A float16 model is judged as float16 hardware computes it. numpy's float16 is the reference."""

import numpy as np
import pytest
from onnx import parser

from tests.running.models import alarms, finding, model

# 2,048 + x is a multiple of 2 in float16, so adding and subtracting it rounds x.
SHIFT = "far = Add(v, offset) OUT = Sub(far, offset)"
SQUARE = "far = Mul(v, offset) OUT = Div(far, offset)"
PLACES = {
    "main graph": lambda body: body.replace("OUT", "u"),
    "branch": lambda body: (
        f"u = If(yes) <then_branch = a () => (TYPE[8] b) {{ {body.replace('OUT', 'b')} }},"
        " else_branch = c () => (TYPE[8] d) { d = Identity(v) }>"
    ),
    "loop": lambda body: (
        "u = Loop(once, yes, v) <body = a (int64 i, bool go, TYPE[8] s) => (bool on, TYPE[8] b)"
        f" {{ on = Identity(go) {body.replace('OUT', 'b')} }}>"
    ),
    "function": lambda body: "u = local.Step(v, offset)",
}
X = np.linspace(33, 40, 8, dtype=np.float32)


def shifted(place, body=SHIFT, dtype="float16"):
    code = {"float16": 10, "float": 1}[dtype]
    text = (
        f"(float[8] x) => (float[8] y) {{ v = Cast<to={code}>(x) {PLACES[place](body)} y = Cast<to=1>(u) }}"
    )
    offset = np.array(2048, "float32" if dtype == "float" else dtype)
    proto = model(
        text.replace("TYPE", dtype), imports=', "local": 1', offset=offset, yes=True, once=np.int64(1)
    )
    if place == "function":
        header = '<domain: "local", opset_import: ["": 17]> Step (v, offset) => (b)'
        proto.functions.append(parser.parse_function(f"{header} {{ {body.replace('OUT', 'b')} }}"))
    return proto


@pytest.mark.parametrize("place", PLACES)
def test_each_value_is_rounded_against_a_baseline_and_expected_outputs(run_of, place):
    real = (X.astype(np.float16) + np.float16(2048) - np.float16(2048)).astype(np.float32)
    error = np.linalg.norm(real - X) / np.linalg.norm(X)
    run = run_of(shifted(place), shifted(place, dtype="float"), {"x": X, "y": X})
    assert error > 0.01
    assert run.against.relative_error == pytest.approx(error, rel=1e-4)
    assert run.expected.relative_error == pytest.approx(error, rel=1e-4)
    assert run.latency_ms and run.against.latency_ratio


def test_a_float16_baseline_is_rounded_too(run_of):
    assert run_of(shifted("branch"), shifted("main graph"), {"x": X}).against.relative_error == 0


@pytest.mark.parametrize("place", PLACES)
def test_an_overflow_that_a_cpu_hides_is_found(run_of, place):
    run = run_of(shifted(place, SQUARE), shifted(place, SQUARE, "float"), {"x": X})
    assert alarms(run) == {"non_finite_output": "error", "activation_overflow": "warning"}
    assert "It begins at" in finding(run, "non_finite_output").message
    assert run.outputs[0].non_finite == 8


@pytest.mark.parametrize("place", PLACES)
def test_an_overflow_that_a_division_swallows_is_found_at_its_node(run_of, place):
    body = 'near = Add(v, v) ["huge"] far = Mul(near, offset) ratio = Div(offset, far) OUT = Add(ratio, v)'
    run = run_of(shifted(place, body), samples={"x": X})
    assert alarms(run) == {"activation_overflow": "warning"}
    assert finding(run, "activation_overflow").places[0].name.endswith("huge")
