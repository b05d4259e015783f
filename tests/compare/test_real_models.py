"""Published models, with every internal name scrambled and the nodes in another order."""

from collections import Counter
from functools import cache

import onnx
import pytest

from onnxray.analysis import analyze
from onnxray.compare import diff
from onnxray.compare.records import Change
from onnxray.render.diff import diff_markdown
from tests.compare import edits
from tests.compare.reports import node_edits, report_of, weight_edits
from tests.support.real_models import real_model
from tests.support.scramble import scrambled

pytestmark = pytest.mark.slow

NO_NODES = ([], [], [])


@cache
def published(name):
    return analyze(real_model(name))


def diff_from(name, model):
    return diff(published(name), report_of(scrambled(model)))


def in_layer_3(model, op_type):
    return next(node for node in model.graph.node if node.op_type == op_type and "layer.3" in node.name)


@pytest.fixture
def minilm():
    return onnx.load(real_model("minilm"))


@pytest.mark.parametrize("name", ["minilm", "minilm-int8", "piper-ljspeech", "kokoro-int8"])
def test_a_rename_is_identical(name):
    changes = diff_from(name, onnx.load(real_model(name)))
    assert changes.identical
    assert changes.nodes.unchanged == published(name).summary.node_count
    assert changes.modules == []


def test_one_attribute(minilm):
    softmax = in_layer_3(minilm, "Softmax")
    before, softmax.attribute[0].i = softmax.attribute[0].i, 2
    changes = diff_from("minilm", minilm)
    assert node_edits(changes) == ([], [], ["Softmax"])
    [node] = changes.nodes.changed
    assert (node.base_name, node.attributes) == (softmax.name, {"axis": Change(before, 2)})


def test_one_inserted_node(minilm):
    edits.insert_after(minilm.graph, in_layer_3(minilm, "Softmax"), "Softmax")
    changes = diff_from("minilm", minilm)
    assert node_edits(changes) == (["Softmax"], [], [])
    assert changes.nodes.unchanged == 637
    assert changes.modules[-1].path.startswith("encoder/layer.3/")


def test_one_removed_node(minilm):
    name = in_layer_3(minilm, "Erf").name
    edits.remove(minilm.graph, in_layer_3(minilm, "Erf"))
    changes = diff_from("minilm", minilm)
    assert node_edits(changes) == ([], ["Erf"], [])
    assert changes.nodes.removed[0].name == name


def test_one_weight(minilm):
    name = in_layer_3(minilm, "MatMul").input[1]
    edits.scale_weight(next(tensor for tensor in minilm.graph.initializer if tensor.name == name), 1.5)
    changes = diff_from("minilm", minilm)
    assert (node_edits(changes), weight_edits(changes)) == (NO_NODES, (0, 0, 1))
    assert changes.weights.changed[0].base.name == name


def test_every_weight(minilm):
    count = edits.retrain(minilm)
    changes = diff_from("minilm", minilm)
    assert (node_edits(changes), weight_edits(changes)) == (NO_NODES, (0, 0, count))
    assert (
        changes.headline == f"Same architecture; {count} of {len(minilm.graph.initializer)} weights changed."
    )


def test_two_voices_of_one_architecture():
    changes = diff_from("piper-ljspeech", onnx.load(real_model("piper-john")))
    assert node_edits(changes) == NO_NODES
    assert changes.nodes.unchanged == 6423
    assert changes.weights.changed


@pytest.mark.parametrize("rename", [False, True])
def test_a_quantization_reads_as_one(rename):
    float_model, int8 = onnx.load(real_model("minilm")), onnx.load(real_model("minilm-int8"))
    changes = diff(published("minilm"), report_of(scrambled(int8) if rename else int8))
    before, after = (Counter(node.op_type for node in model.graph.node) for model in (float_model, int8))
    added, removed, changed = node_edits(changes)
    assert (Counter(added), Counter(removed), changed) == (after - before, before - after, [])
    stored = {tensor.name for tensor in int8.graph.initializer}
    quantized = {t.name for t in float_model.graph.initializer if f"{t.name}_quantized" in stored}
    assert {weight.base.name for weight in changes.weights.changed} == quantized

    markdown = diff_markdown(changes)
    assert changes.headline.startswith(f"Quantized (dynamic): {len(quantized)} weights went from float32 to")
    assert len(markdown.splitlines()) <= 45
    rows = [line for line in markdown.splitlines() if "float32 →" in line]
    assert any("embeddings" in row for row in rows)
    assert any("encoder/layer.N/attention" in row for row in rows)


@pytest.mark.parametrize("retrained", [False, True])
def test_a_whole_layer_removed(minilm, retrained):
    layer = [node for node in minilm.graph.node if node.name.startswith("/encoder/layer.3/")]
    expected = Counter(node.op_type for node in layer if node.op_type != "Constant")
    last, before = (f"/encoder/layer.{n}/output/LayerNorm/Add_1_output_0" for n in (3, 2))
    for node in layer:
        minilm.graph.node.remove(node)
    for node in minilm.graph.node:
        node.input[:] = [before if name == last else name for name in node.input]
    if retrained:
        edits.retrain(minilm)
    changes = diff_from("minilm", minilm)
    added, removed, changed = node_edits(changes)
    assert (added, Counter(removed), changed) == ([], expected, [])
    assert retrained or not changes.weights.changed
