"""A rewrite in a branch that no input takes is verified by forcing the branch, or is not made."""

import numpy as np
import pytest

from onnxray.targets.rewrites import REWRITES
from tests.fixing.models import assert_same, lacking, operators, parsed, reasons

FAR = "top = ReduceMax<keepdims=0>(x)  go = Greater(top, far)"
BRANCH = """y = If(go) <then_branch = t () => (float[2,4] r) {{ {} }},
    else_branch = e () => (float[2,4] s) {{ s = Relu(x) }}>"""
LOOP = """y = Loop(two, go, x) <body = l (int64 i, bool c, float[2,4] last) => (bool on, float[2,4] next) {
    on = Identity(c)  [rare] next = Neg(last) }>"""


def rarely(call):
    constants = "<float far = {1000}, int64 two = {2}>"
    return parsed(f"(float[2,4] x) => (float[2,4] y) {constants} {{ {FAR} {call} }}", w=(2, 2, 4))


@pytest.mark.parametrize("call", [BRANCH.format("[rare] r = Neg(x)"), LOOP], ids=["If", "Loop"])
def test_a_right_rewrite_is_written_and_a_wrong_one_is_not(fix, monkeypatch, call):
    model = rarely(call)
    result = fix(model, lacking("Neg"))
    assert_same(model, result, {"x": np.full((2, 4), 2000, np.float32)})
    assert "Neg" not in operators(result.path)

    doubling = REWRITES["Neg"][0]._replace(replacement=lambda site: site.op("Mul", site.inputs[0], -2))
    monkeypatch.setitem(REWRITES, "Neg", [doubling])
    result = fix(model, lacking("Neg"))
    assert "In a branch that no input takes" in reasons(result) and result.fix.obstacles[0].nodes == ["rare"]


def test_a_branch_that_fails_when_forced_stays_unchanged(fix):
    """Its index is in range only for the inputs that take it."""
    model = rarely(BRANCH.format("d = Sub(top, far)  i = Cast<to=7>(d)  g = Gather(w, i)  [rare] r = Neg(g)"))
    obstacle = fix(model, lacking("Neg")).fix.obstacles[0]
    assert (obstacle.nodes, obstacle.advice) == (["rare"], "Give samples that take that branch.")
    delegate = {"kind": "delegate", "fallback": "ort-cpu-1.32", "ops": ["If", "Mul", "Relu", "Gather"]}
    assert "Neg" in operators(fix(model, delegate).path)
