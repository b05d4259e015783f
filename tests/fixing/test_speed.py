"""The ways in which a fix saves time must never change its answer."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

from onnxray.fixing import job
from onnxray.fixing.verify.sameness import read_program
from onnxray.fixing.verify.timing import is_settled
from onnxray.running.session import client
from tests.fixing.models import assert_same, parsed

WEIGHT = np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32)
CAPPED = """(float[n,64] x) => (float[n,64] y) <float cap = {50}> {
    same = Identity(x)  capped = Min(same, cap)  y = MatMul(capped, w) }"""


@pytest.fixture(params=["in one process", "in two"])
def processes(request, monkeypatch):
    if request.param == "in two":
        monkeypatch.setattr(client, "_SIZES_LOADED_APART", range(10**6))


def test_a_result_that_is_optimised_to_the_same_program_needs_no_probe_or_timing(fix, processes):
    model = parsed(CAPPED, w=WEIGHT)
    result = fix(model)
    assert_same(model, result, {"x": 100 * WEIGHT})
    assert any("the same graph with the same weights" in note for note in result.fix.notes)
    assert result.fix.case_count > 1 and result.fix.probes == [] and result.fix.after.latency_ms is None


def test_a_clean_up_that_is_wrong_only_on_a_probe_is_refused(fix, processes, monkeypatch):
    def raise_the_cap(draft, clean=job.clean):
        draft.model.graph.initializers["cap"].const_value = draft.weights.tensor(np.array(60, np.float32))
        return clean(draft)

    monkeypatch.setattr(job, "clean", raise_the_cap)
    result = fix(parsed(CAPPED, w=WEIGHT))
    assert result.path is None and "on huge values" in result.fix.obstacles[0].reason


def test_a_lower_precision_is_probed_and_timed(fix, processes):
    answer = fix(parsed(CAPPED, w=WEIGHT), int8=True).fix
    assert answer.outcome == "fixed" and "zeros" in answer.probes
    assert answer.before.latency_ms > 0 and answer.after.latency_ms > 0


@pytest.mark.parametrize("options", [{}, {"int8": True}])
def test_an_original_that_does_not_run_is_named_as_the_cause(fix, processes, options):
    graph = """(float[1,64] x) => (float[1,64] y) {
        wide = Exp(x)  shifted = Add(wide, far)  rows = Cast<to=7>(shifted)  picked = GatherElements<axis=1>(x, rows)
        y = MatMul(picked, w) }"""
    answer = fix(parsed(graph, w=WEIGHT, far=np.array(1000, np.float32)), **options).fix
    assert answer.obstacles[0].reason.startswith("The original does not run on generated inputs")
    assert answer.runtime is not None


@pytest.mark.parametrize(
    ("old", "new", "is_same"),
    [
        ("left", "renamed", True),
        ("left = Elu<alpha=1.0>(x)  right = Add(x, w)", "right = Add(x, w)  left = Elu<alpha=1.0>(x)", True),
        ("alpha=1.0", "alpha=2.0", False),
        ("Add", "Mul", False),
        ("(left, right)", "(right, left)", False),
        ("float[n,64] x", "float[64,64] x", False),
        ("float[n,64] y", "float[m,64] y", False),
        ("y = ", "unread = Neg(x)  y = ", False),
        ("w)", "other)", False),
    ],
)
def test_programs_are_the_same_only_if_just_inner_names_and_order_differ(tmp_path, old, new, is_same):
    graph = """(float[n,64] x) => (float[n,64] y) {
        left = Elu<alpha=1.0>(x)  right = Add(x, w)  y = Sub(left, right) }"""
    other = WEIGHT.copy()
    other[-1, -1] = np.nextafter(other[-1, -1], np.float32(9))
    programs = []
    for name, text in (("first", graph), ("second", graph.replace(old, new))):
        model = parsed(text, w=WEIGHT, other=other)
        onnx.save(model, tmp_path / name, save_as_external_data=True, location=f"{name}.data")
        programs.append(read_program(tmp_path / name))
    assert (programs[0] == programs[1]) is is_same


@pytest.mark.parametrize(
    ("after", "settled"), [([0.09, 0.1, 0.105], True), ([0.14, 0.15, 0.2], True), ([0.1, 0.1, 0.12], False)]
)
def test_timing_ends_only_when_every_pair_agrees_on_being_slower(after, settled):
    assert is_settled([0.1, 0.11, 0.12], after) is settled


def test_sympy_is_imported_only_when_onnx_ir_computes_with_it():
    script = """
import sys, onnxray.fixing.job, onnx_ir
assert "sympy" not in sys.modules
assert (onnx_ir.SymbolicDim("max(n, 3)") + 1).evaluate({"n": 5}) == 6
import sympy
assert isinstance(sympy.Max, type)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
