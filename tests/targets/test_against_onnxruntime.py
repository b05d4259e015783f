"""Verdicts against real InferenceSessions. benchmarks/target_agreement.py runs the whole corpus."""

import json
import random

import onnx
import pytest
from onnxruntime.quantization import quantize_dynamic

from onnxray.analysis import analyze
from onnxray.targets import oldest_ort_version, ort_versions
from onnxray.targets.catalog import DATA
from scripts.generate_ort_target import target_facts
from tests.support.real_models import REAL_MODELS, real_model
from tests.targets.agreement import compare_with_loads
from tests.targets.corpus import GROUPS, variants
from tests.targets.models import write

RELEASES = ("1.20", "1.32")


@pytest.mark.parametrize("group", GROUPS)
def test_a_sample_of_the_node_tests(tmp_path, wheel, group):
    sample = random.Random(4).sample([each for each in variants() if each.group == group], 400)
    outcomes = compare_with_loads(
        [each.save(tmp_path) for each in sample], {each: wheel(each) for each in RELEASES}
    )
    for results in outcomes.values():
        assert 0 < sum(result.error is None for result in results) < len(results)
        assert [result for result in results if result.falsely_blocked] == []
        misses = [result for result in results if not result.agrees]
        assert len(misses) <= len(results) * (0.005 if group == "original" else 0.01), misses


def test_a_dynamically_quantized_conv_needs_a_new_runtime(tmp_path, wheel):
    graph = "(float[1,3,8,8] x) => (float[1,4,6,6] y) { y = Conv(x, w) }"
    path = tmp_path / "int8.onnx"
    quantize_dynamic(write(tmp_path, graph, weights={"w": (4, 3, 3, 3)}), path)
    outcomes = compare_with_loads([path], {release: wheel(release) for release in ("1.16", *RELEASES)})
    assert [(result.verdict, result.agrees) for (result,) in outcomes.values()] == [
        ("blocked", True),
        ("blocked", True),
        ("runs", True),
    ]
    compatibility = analyze(path).compatibility
    assert (ort_versions(compatibility)[:3], oldest_ort_version(compatibility)) == (
        ["1.30", "1.31", "1.32"],
        "1.30",
    )
    (issue,) = compatibility[0].issues
    assert issue.op_type == "ConvInteger"
    assert "QUInt8" in issue.advice and "1.30" in issue.advice


@pytest.mark.parametrize("name", [name for name in REAL_MODELS if name != "piper-john"])
def test_real_models(wheel, name):
    for (result,) in compare_with_loads(
        [real_model(name)], {each: wheel(each) for each in RELEASES}
    ).values():
        assert result.agrees, result


PORTS = "(float[2] x) => (float[2] y)"
ODD_MODELS = {
    "dead node without a kernel": "(float[2] x, int16[2] n) => (float[2] y) { y = Relu(x)  unused = Relu(n) }",
    "constant without a kernel": PORTS
    + " <int16[2] n = {1, 2}> { k = Relu(n)  f = Cast <to=1> (k)  y = Add(x, f) }",
    "untaken branch without a kernel": """(float[2] x, int16[2] n) => (float[2] y) <bool c = {1}> {
        y = If <then_branch = t () => (p) { p = Relu(x) },
                else_branch = e () => (q) { k = Relu(n)  q = Cast <to=1> (k) }> (c) }""",
    "custom operator": PORTS + " { y = our.Op(x) }",
    "contrib operator": PORTS + " { y = com.microsoft.Gelu(x) }",
    "contrib operator in float16": "(float16[2] x) => (float16[2] y) { y = com.microsoft.QuickGelu(x) }",
    "contrib operator of another type": "(int32[2] x) => (int32[2] y) { y = com.microsoft.Gelu(x) }",
    "domain not imported": PORTS + " { y = ai.onnx.ml.Binarizer(x) }",
    "operator newer than the opset": PORTS + " { y = Mish(x) }",
    "undefined input": PORTS + " { y = Add(x, nothing) }",
    "unsorted": PORTS + " { y = Relu(a)  a = Neg(x) }",
    "repeated node name": PORTS + " { [n] a = Neg(x)  [n] y = Relu(a) }",
    "value defined twice": PORTS + " { a = Neg(x)  a = Abs(x)  y = Relu(a) }",
    "mixed types": "(float[2] x, double[2] z) => (float[2] y) { y = Add(x, z) }",
    "output of another type": "(float[2] x) => (double[2] y) { y = Relu(x) }",
    "shapes that do not fit": "(float[2] x, float[3] z) => (float[2] y) { y = Add(x, z) }",
    "shapes that fit at other sizes": "(float[N,K] x, float[3,3] z) => (float[N,3] y) { y = MatMul(x, z) }",
    "unknown attribute": PORTS + " { y = Relu <slope=1.0> (x) }",
}


def test_odd_models(tmp_path, wheel):
    imports = ', "our": 1, "com.microsoft": 1'
    paths = [write(tmp_path, graph, imports=imports, name=name) for name, graph in ODD_MODELS.items()]
    for field in ("opset_import", "ir_version"):
        model = onnx.load(write(tmp_path, PORTS + " { y = Relu(x) }"))
        model.ClearField(field)
        paths.append(tmp_path / f"no {field}.onnx")
        onnx.save(model, paths[-1])
    for results in compare_with_loads(paths, {release: wheel(release) for release in RELEASES}).values():
        assert [result for result in results if not result.agrees] == []


def test_the_generator_reproduces_a_stored_target(wheel):
    old = wheel("1.20")
    assert target_facts("1.20", old, old.registry()) == json.loads((DATA / "ort-cpu-1.20.json").read_text())
