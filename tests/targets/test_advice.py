"""Advice names only what the target supports, and following it works."""

import random
import re

import pytest

from onnxray.analysis import analyze
from tests.support.real_models import real_model
from tests.targets.corpus import variants
from tests.targets.models import judge, write

NO_REMEDY = "Split the model around these nodes"
NORM = "(float[1,4] x) => (float[1,4] y) { y = LayerNormalization(x, w) }"
POOL = "(float[1,1,4,4] x) => (float[1,1,2,2] y) { y = MaxPool <kernel_shape=[2,2], strides=[2,2]> (x) }"
GATHER = "(float[4,3] x) => (float[2,3] y) <int64[2] i = {0, 2}> { y = Gather(x, i) }"


def test_an_operator_is_decomposed_only_into_what_the_target_has(tmp_path):
    path = write(tmp_path, NORM, weights={"w": (4,)})
    assert judge(path, "ort-nnapi").issues[0].advice.startswith("Decompose it into ReduceMean, Sub")
    assert judge(path, "ort-xnnpack").issues[0].advice.startswith("Leave them: XNNPACK works on the CPU")


@pytest.mark.parametrize(("ops", "word"), [("Slice, Concat", "Slice"), ("MatMul", "MatMul"), ("Relu", None)])
def test_a_gather_by_constant_indices(tmp_path, ops, word):
    advice = judge(write(tmp_path, GATHER), f"ops: [{ops}]").issues[0].advice
    assert word in advice if word else advice.startswith(NO_REMEDY)


def test_a_gather_by_computed_indices_has_no_rewrite(tmp_path):
    path = write(tmp_path, "(float[4,3] x, int64[2] i) => (float[2,3] y) { y = Gather(x, i) }")
    assert judge(path, "ops: [Slice, Concat, MatMul]").issues[0].advice.startswith(NO_REMEDY)


def test_an_embedding_on_nnapi_needs_narrower_indices(tmp_path):
    graph = "({}[2] i) => (float[2,3] y) {{ y = Gather(w, i) }}"
    wide = judge(write(tmp_path, graph.format("int64"), weights={"w": (4, 3)}), "ort-nnapi")
    assert "int64 tensors to int32" in wide.issues[0].advice
    assert judge(write(tmp_path, graph.format("int32"), weights={"w": (4, 3)}), "ort-nnapi").verdict == "runs"


def test_the_opset_at_which_a_kernel_exists(tmp_path):
    result = judge(write(tmp_path, POOL, opset=22, ir=10), "ort-cuda")
    assert result.verdict == "partial"
    assert result.issues[0].advice.endswith("to 21.")
    assert judge(write(tmp_path, POOL, opset=21, ir=10), "ort-cuda").verdict == "runs"


def test_no_opset_is_offered_that_another_operator_rules_out(tmp_path):
    graph = "(float[1,4] x) => (float[1,4] y) { a = Relu(x)  y = LayerNormalization(a, w) }"
    path = write(tmp_path, graph, weights={"w": (4,)})
    assert (
        judge(path, "ops: {LayerNormalization: {}, Relu: {opsets: [6, 13]}}")
        .issues[0]
        .advice.startswith(NO_REMEDY)
    )


def test_a_model_that_is_too_new_gets_both_ways_out(tmp_path):
    issues = judge(write(tmp_path, POOL, opset=23, ir=11), "ort-cpu-1.20").issues
    assert [issue.code for issue in issues] == ["ir_version", "opset"]
    assert "opset 21 or lower" in issues[1].advice
    assert all("ONNX Runtime 1.23" in issue.advice and issue.node_id is None for issue in issues)


@pytest.mark.parametrize(
    ("types", "advice"), [("int32", "to int32"), ("float32", "to float32"), ("uint8", None)]
)
def test_a_cast_only_to_a_type_that_is_accepted(tmp_path, types, advice):
    path = write(tmp_path, "(int64[2] x) => (int64[2] y) { y = Add(x, x) }")
    given = judge(path, f"ops: {{Add: {{types: [{types}]}}}}").issues[0].advice
    assert advice in given if advice else given.startswith(NO_REMEDY)


def without_advice(path):
    entries = analyze(path).compatibility
    return [(entry.target, issue.reason) for entry in entries for issue in entry.issues if not issue.advice]


@pytest.mark.parametrize("name", ["minilm-int8", "piper-ljspeech", "kokoro-int8"])
def test_every_issue_of_a_real_model_has_advice(name):
    assert without_advice(real_model(name)) == []


def test_every_issue_of_the_node_tests_has_advice(tmp_path):
    sample = random.Random(9).sample(list(variants()), 500)
    assert [each for variant in sample for each in without_advice(variant.save(tmp_path))] == []


def test_integer_arithmetic_on_a_target_without_quantization(tmp_path):
    path = write(
        tmp_path, "(uint8[1,2] x) => (int32[1,1] y) <int8[2,1] w = {1, 2}> { y = MatMulInteger(x, w) }"
    )
    assert judge(path, "ort-coreml").issues[0].advice.startswith("Deploy the float or float16 model")


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("a = Relu(x)  y = Det(a)", "Leave them on the CPU"),
        ("a = Relu(x)  b = Det(a)  y = Relu(b)", "1 node of these would lie between accelerated ones"),
        ("a = RandomNormalLike(x)  y = Relu(a)", "Draw the random numbers in the caller"),
    ],
)
def test_advice_on_a_fallback_depends_on_its_place_and_purpose(tmp_path, body, words):
    path = write(tmp_path, f"(float[2,2] x) => (y) {{ {body} }}")
    assert words in judge(path, "{kind: delegate, ops: [Relu]}").issues[0].advice


def test_a_provider_for_the_same_devices_is_offered_if_it_takes_the_node(tmp_path):
    path = write(tmp_path, "(float[2,2] x) => (float[2,2] y) { y = MatMul(x, x) }")
    assert "Or try ort-coreml, which" in judge(path, "ort-coreml-nn").issues[0].advice


@pytest.mark.parametrize(("dtype", "can_be_fixed"), [("uint32", True), ("uint64", False)])
def test_the_fix_is_named_only_for_a_cast_that_it_makes(tmp_path, dtype, can_be_fixed):
    path = write(tmp_path, f"({dtype}[3] x) => (y) {{ y = Add(x, x) }}")
    (issue,) = judge(path, "ops: {Add: {types: [int64]}}").issues
    assert f"Cast the {dtype} tensors to int64" in issue.advice
    assert ("onnxray fix" in issue.advice) == can_be_fixed
    assert issue.fix == ("rewrite" if can_be_fixed else "none")


def test_no_fix_is_named_if_onnx_runtime_cannot_run_the_original(tmp_path):
    path = write(tmp_path, "(double[1,1,4,4] x, double[1,1,3,3] w) => (y) { y = Conv(x, w) }")
    (issue,) = judge(path, "ops: {Conv: {types: [float32]}}").issues
    assert "to float32" in issue.advice and "onnxray fix" not in issue.advice and issue.fix == "none"


def test_a_cast_that_lifts_another_limit_says_so(tmp_path):
    lookup = "(%s[3] i) => (float[3,4] y) { y = Gather(w, i) }"
    (issue,) = judge(write(tmp_path, lookup % "int64", weights={"w": (6, 4)}), "ort-nnapi").issues
    assert issue.reason == "Gather needs input 1 to be constant."
    assert "to int32, if their values fit: the target has no such limit for that type." in issue.advice
    assert "Or run `onnxray fix " in issue.advice
    assert judge(write(tmp_path, lookup % "int32", weights={"w": (6, 4)}), "ort-nnapi").issues == []


def test_a_further_remedy_reads_as_a_sentence():
    report = analyze(real_model("minilm-int8"))
    advice = [issue.advice for entry in report.compatibility for issue in entry.issues]
    advice += [finding.advice for finding in report.findings]
    assert any(" Or run `onnxray fix " in each for each in advice)
    assert [each for each in advice if re.search(r"\bOr(:| [A-Z]| each| its| the)", each)] == []
