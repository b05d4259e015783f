"""The finding for outputs that are not those which the samples expect."""

import numpy as np
import pytest

from tests.running.models import alarms, finding, model

X = np.linspace(1, 2, 40, dtype=np.float32).reshape(20, 2)
CODE = "differs_from_expected"
BODIES = {
    "float32": "y = Identity(x)",
    "float16": "h = Cast<to = 10>(x) y = Cast<to = 1>(h)",
    "int8": "s = Constant<value_float = 0.01>() q = QuantizeLinear(x, s) y = DequantizeLinear(q, s)",
}


def copying(precision):
    return model(f"(float[n, 2] x) => (float[n, 2] y) {{ {BODIES[precision]} }}")


@pytest.mark.parametrize(
    ("precision", "error", "severity"),
    [
        ("float32", 0.0005, None),
        ("float32", 0.005, "warning"),
        ("float32", 0.02, "error"),
        ("float16", 0.01, None),
        ("float16", 0.05, "warning"),
        ("float16", 0.2, "error"),
        ("int8", 0.3, None),
        ("int8", 0.4, "warning"),
        ("int8", 0.6, "error"),
    ],
)
def test_the_limits_follow_the_precision(run_of, precision, error, severity):
    run = run_of(copying(precision), samples={"x": X, "y": X / (1 + error)})
    assert alarms(run).get(CODE) == severity


def test_another_shape_is_an_error_that_names_both(run_of):
    found = finding(run_of(copying("float32"), samples={"x": X, "y": X.T}), CODE)
    assert found.severity == "error" and "[20, 2] where [2, 20] was expected" in found.message


def test_the_rounding_of_the_expected_outputs_is_allowed_for(run_of):
    assert alarms(run_of(copying("float32"), samples={"x": X, "y": (X * 1.002).astype("f2")})) == {}


@pytest.mark.parametrize(("wrong", "severity"), [(0, None), (1, "warning"), (10, "error")])
def test_indices_are_judged_by_how_many_differ(run_of, wrong, severity):
    best = model("(float[n, 2] x) => (int64[n] y) { y = ArgMax<axis = 1, keepdims = 0>(x) }")
    expected = (np.arange(20) >= wrong).astype(np.int64)
    assert alarms(run_of(best, samples={"x": X, "y": expected})).get(CODE) == severity


@pytest.mark.parametrize("short", [[1, 1, 0, 0], [0, 0, 1, 1]])
def test_padded_positions_are_not_expected_to_match(run_of, short):
    embedding = model(
        "(int64[b, t] input_ids, int64[b, t] attention_mask) => (float[b, t, 2] y) { y = Gather(table, input_ids) }",
        table=X,
    )
    ids, mask = np.arange(8).reshape(2, 4), np.int64([[1] * 4, short])
    noise = np.random.default_rng(0).normal(size=(2, 4, 2)).astype(np.float32)
    samples = {"input_ids": ids, "attention_mask": mask, "y": np.where(mask[..., None], X[ids], noise)}
    assert run_of(embedding, samples=samples).expected.relative_error == 0


def test_a_stack_is_compared_item_by_item(run_of):
    negated = model("(float[1, 2] x) => (float[1, 2] y) { y = Neg(x) }")
    run = run_of(negated, samples={"x": X, "y": -X})
    assert (run.case_count, run.expected.relative_error, alarms(run)) == (20, 0, {})
