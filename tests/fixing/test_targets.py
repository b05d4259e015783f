"""Fixing for a target: versions, types, nested nodes, delegates, and what stays in the way."""

import numpy as np
import onnx
import pytest
from msgspec.structs import replace

from onnxray.fixing.verify.drawbacks import drawbacks_of
from onnxray.render.fix import fix_blocks, headline
from onnxray.report.fixes import Fix, FixFigures, FixOptions
from onnxray.text.blocks import Title
from tests.fixing.models import assert_same, codes, lacking, operators, parsed, reasons, unseen_inputs


def test_a_model_that_is_too_new_gets_an_older_opset_and_ir_version(fix):
    graph = "(float[n,4] x) => (float[n,4] y) { a = Gelu(x)  y = RMSNormalization(a, w) }"
    model = parsed(graph, opset=23, ir=11, w=(4,))
    result = fix(model, "ort-cpu-1.16")
    assert_same(model, result)
    written = onnx.load(result.path)
    assert (written.ir_version, written.opset_import[0].version) == (9, 19)
    onnx.checker.check_model(written, full_check=True)


def test_constant_inputs_become_the_attributes_that_they_were(fix):
    graph = """(float[n,5] x) => (float[n,1,1] y, float[n,2] c) <int64[1] last = {-1}> {
        a, c = Split<axis=1, num_outputs=2>(x)  s = Softmax(a)  m = ReduceMax(s, last)  y = Unsqueeze(m, last) }"""
    model = parsed(graph, opset=18)
    result = fix(model, {"extends": "ort-cpu-1.32", "opset_range": [7, 11]})
    assert_same(model, result)
    assert result.fix.after.opset == 11
    onnx.checker.check_model(result.path, full_check=True)


def test_a_node_with_no_older_form_is_named(fix):
    graph = '(float[1,1,4,4] x) => (float[1,1,2,2] y) <float[4] s = {1, 1, 0.5, 0.5}> { [shrink] y = Resize<mode="linear", antialias=1>(x, , s) }'  # noqa: E501
    result = fix(parsed(graph, opset=18), {"extends": "ort-cpu-1.32", "opset_range": [7, 17]})
    assert result.path is None
    assert result.fix.obstacles[0].nodes == ["shrink"]


def test_nodes_in_branches_loops_and_functions_are_rewritten(fix):
    graph = """(float[2,4] x, bool flag) => (float[2,4] y) <int64 trips = {3}> {
        a = If(flag) <then_branch = t () => (float[2,4] r) { r = Neg(x) },
                      else_branch = e () => (float[2,4] r) { r = own.Flip(x) }>
        y = Loop(trips, , a) <body = b (int64 i, bool go, float[2,4] s) => (bool again, float[2,4] n) {
            again = Identity(go)  n = Neg(s) }>
    }
    <domain: "own", opset_import: ["": 17]> Flip (p) => (q) { t = Neg(p)  q = Relu(t) }"""
    model = parsed(graph, imports=', "own": 1')
    result = fix(model, lacking("Neg"))
    for flag in (False, True):
        assert_same(model, result, unseen_inputs(model) | {"flag": np.array(flag)})
    assert "Neg" not in operators(result.path)


def test_a_rewrite_may_need_another(fix):
    model = parsed("(float[n,4] x) => (float[n,4] y) { y = LayerNormalization(x, w) }", w=(4,))
    result = fix(model, lacking("LayerNormalization", "Sub"))
    assert_same(model, result)
    assert "Sub" not in operators(result.path)


def test_indices_are_narrowed_and_the_interface_stays(fix):
    model = parsed("(int64[2] i) => (float[2,3] y) { y = Gather(w, i) }", w=(4, 3))
    result = fix(model, "ops: {Cast: {}, Gather: {types: {Tind: [int32]}}}")
    assert_same(model, result)
    assert (operators(result.path), "retyped" in codes(result)) == (["Cast", "Gather"], True)


def test_a_delegate_keeps_the_compute_in_one_partition(fix):
    graph = "(float[n,4] x) => (float[n,4] y) { a = MatMul(x, w)  b = LayerNormalization(a, g)  y = MatMul(b, w) }"
    model = parsed(graph, w=(4, 4), g=(4,))
    result = fix(model, "ort-nnapi", dims={"n": 3})
    assert_same(model, result)
    assert (result.fix.before.verdict, result.fix.after.verdict, result.fix.after.partitions) == (
        "partial",
        "runs",
        1,
    )


def test_what_stays_in_the_way_is_named_by_the_originals_nodes(fix):
    graph = "(float[4] x) => (float[4] y) { [flip] a = Neg(x)  [wave] b = Sin(a)  y = Sin(b) }"
    result = fix(parsed(graph), lacking("Neg", "Sin"))
    (obstacle,) = result.fix.obstacles
    assert (result.path, result.fix.outcome, result.fix.after) == (None, "not_fixed", None)
    assert (obstacle.op_type, obstacle.node_ids, obstacle.nodes[0]) == ("Sin", [1, 2], "wave")


def test_an_approximation_is_held_to_the_least_cosine(fix):
    model = parsed("(float[64] x) => (float[64] y) { y = Erf(x) }")
    assert fix(model, lacking("Erf")).fix.changes[-1].approximates
    assert "cosine" in reasons(fix(model, lacking("Erf"), min_cosine=1))


def test_a_replacement_that_is_wrong_at_another_size_is_not_written(fix, monkeypatch):
    from onnxray.targets.rewrites import REWRITES

    def mean_over_batch(site):
        return site.op("ReduceMean", site.op("Mul", site.inputs[0], -1), axes=[0])

    monkeypatch.setitem(REWRITES, "Neg", [REWRITES["Neg"][0]._replace(replacement=mean_over_batch)])
    result = fix(parsed("(float[batch,4] x) => (float[batch,4] y) { y = Neg(x) }"), lacking("Neg"))
    assert "[1, 4] where [2, 4] was expected" in reasons(result)


@pytest.mark.parametrize("poison", [np.inf, np.nan])
def test_a_table_that_is_not_finite_is_not_multiplied(fix, poison):
    table = np.ones((600, 2), np.float32)
    table[599] = poison
    model = parsed("(int64[1] i) => (float[1,2] y) { y = Gather(w, i) }", w=table)
    assert fix(model, lacking("Gather", "GatherND")).fix.obstacles[0].op_type == "Gather"


def test_a_lookup_stays_on_the_cpu_rather_than_become_a_large_product(fix):
    model = parsed("(int64[2] i) => (float[2,3] y) { e = Gather(w, i)  y = Relu(e) }", w=(4, 3))
    ops = "ops: [Reshape, Equal, Cast, Add, MatMul, Relu]"
    assert "MatMul" in operators(fix(model, ops).path)
    delegated = fix(model, f"{ops}\nkind: delegate\nfallback: ort-cpu-1.32")
    assert (operators(delegated.path), delegated.fix.after.verdict) == (["Gather", "Relu"], "partial")


@pytest.mark.parametrize("target", ["openvino", "tract", "mnn"])
def test_local_functions_are_inlined_for_a_target_that_reads_none(fix, target):
    graph = """(float[2,4] x) => (float[2,4] y) { y = ours.Block(x) }
        <domain: "ours", opset_import: ["": 17]> Block (a) => (b) { c = Relu(a)  b = Add(c, a) }"""
    model = parsed(graph, imports=', "ours": 1')
    result = fix(model, target)
    assert_same(model, result)
    assert (result.fix.before.verdict, result.fix.after.verdict) == ("blocked", "runs")
    assert operators(result.path) == ["Relu", "Add"]


def test_a_failed_fix_does_not_advise_a_fix(fix):
    """Its rewrite is on offer, and does not apply to this exponent."""
    model = parsed("(float[4] x) => (float[4] y) <float e = {0.3}> { y = Pow(x, e) }")
    (obstacle,) = fix(model, lacking("Pow")).fix.obstacles
    assert obstacle.op_type == "Pow" and "onnxray fix" not in obstacle.advice


def test_a_delegate_that_takes_nothing_is_in_the_headline(fix):
    model = parsed("(float[2,4] x) => (float[2,4] y) { y = MatMul(x, w) }", w=(4, 4))
    answer = fix(model, {"kind": "delegate", "fallback": "ort-cpu-1.32", "ops": ["Relu"]}).fix
    assert headline(answer).startswith("Fixed and verified, but ours takes none of its nodes")


@pytest.mark.parametrize(
    ("options", "size", "milliseconds", "ending"),
    [
        ({"float16": True}, 500, 12.6, ", but it takes 1.26 times as long on ONNX Runtime's CPU"),
        ({"float16": True}, 500, 10.5, ""),
        ({"int8": True}, 1100, 5, ", but it is no smaller"),
        ({"int8": True}, 990, 5, ", but it is hardly smaller"),
        ({}, 1000, 10, ", but it is no smaller"),
        ({"dims": {"n": 1}}, 1100, 10, ""),
    ],
)
def test_a_result_that_did_not_help_says_so(options, size, milliseconds, ending):
    before = FixFigures(file_bytes=1000, node_count=5, opset=17, ir_version=8, latency_ms=10)
    after = replace(before, file_bytes=size, latency_ms=milliseconds)
    answer = Fix(options=FixOptions(**options), outcome="fixed", before=before, after=after)
    answer.drawbacks = list(drawbacks_of(answer))
    assert headline(answer) == f"Fixed and verified{ending}"
    assert fix_blocks(answer, "in", "out")[0] == Title(f"Wrote out{ending}")
