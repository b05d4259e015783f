"""Diffs to 4-bit weights, and of a model whose names alone changed."""

import numpy as np
from onnx import helper

from onnxray.compare import diff
from onnxray.render.diff import diff_markdown
from tests.compare.reports import diff_of, report_of
from tests.support.builders import graph, model, parsed, tensor, value, weight
from tests.support.checked import codes, finding
from tests.support.scramble import scrambled


def packed(bits):
    return parsed(
        f"""g (float[1, 64] x) => (float[1, 8] y) {{
            product = com.microsoft.MatMulNBits<K = 64, N = 8, bits = {bits}, block_size = 32>(x, w_Q, scales)
            y = Relu(product) }}""",
        tensor("w_Q", np.ones((8, 2, 32 * bits // 8)), "uint8"),
        weight("scales", 8, 2),
        imports=', "com.microsoft" : 1',
    )


def test_packed_weights_are_named_by_their_bits():
    floats = parsed(
        "g (float[1, 64] x) => (float[1, 8] y) { product = MatMul(x, w)  y = Relu(product) }",
        weight("w", 64, 8),
    )
    changes = diff_of(floats, packed(4))
    assert "from float32 to uint4" in changes.headline
    assert "uint8" not in diff_markdown(changes)
    assert "from uint8 to uint4" in diff_of(packed(8), packed(4)).headline


def test_weights_that_were_fused_as_they_were_quantized_are_given_as_a_share():
    halves = parsed(
        """g (float[1, 64] x) => (float[1, 8] y) {
            a = MatMul(x, left)  b = MatMul(x, right)  product = Concat<axis = 1>(a, b)  y = Relu(product) }""",
        weight("left", 64, 4),
        weight("right", 64, 4),
    )
    # 256 packed bytes beside 64 of scales.
    assert "80% of the weights' bytes are now uint4" in diff_of(halves, packed(4)).headline


def blocks(extra):
    """Five residual blocks, of which the third also holds the operators in `extra`."""
    nodes, weights, flowing = [], [], "x"
    for block in range(5):
        start = flowing
        weights.append(weight(f"w{block}", 4, 4))
        for op_type in ("MatMul", "Relu", *(extra if block == 2 else ()), "Tanh", "Add"):
            others = {"MatMul": [f"w{block}"], "Add": [start]}.get(op_type, [])
            name = f"/blocks.{block}/{op_type}"
            nodes.append(helper.make_node(op_type, [flowing, *others], [name], name))
            flowing = name
    nodes.append(helper.make_node("Softmax", [flowing], ["y"], "/head/Softmax"))
    return model(graph(nodes, [value("x", [1, 4])], [value("y", [1, 4])], weights))


def test_an_odd_block_is_found_without_names():
    report = report_of(scrambled(blocks(["Floor"])))
    (place,) = finding(report, "odd_block").places
    assert report.nodes[place.node_id].op_type == "Floor"
    assert "odd_block" not in codes(report_of(scrambled(blocks([]))))


def test_a_rename_does_not_mend_an_odd_block():
    for extra in (["Floor"], ["Floor", "Abs"]):
        named = report_of(blocks(extra))
        assert "odd_block" in codes(named)
        changes = diff(named, report_of(scrambled(blocks(extra))))
        assert (changes.identical, changes.findings.removed, changes.findings.changed) == (True, [], [])
