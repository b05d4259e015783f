import io
import json
import pickle
import zipfile

import numpy as np
import pytest
from onnx import TensorProto, helper

from onnxray.analysis import Limits, analyze
from onnxray.report import ModelError
from tests.support.builders import delimited, graph, model, parsed, value, weight
from tests.support.checked import codes

WHOLE = parsed(
    "g (float[32] x) => (float[32] y) { y = MatMul(x, w) }", weight("w", 32, 32)
).SerializeToString()


def torch_checkpoint():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}))
        archive.writestr("archive/data/0", bytes(64))
    return buffer.getvalue()


def safetensors():
    header = json.dumps({"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}).encode()
    return len(header).to_bytes(8, "little") + header + bytes(4)


def refusal(report_of, content, **options):
    with pytest.raises(ModelError) as raised:
        report_of(content, **options)
    return raised.value


@pytest.mark.parametrize(
    ("content", "looks_like"),
    [
        (b"\xef\xbb\xbf<!doctype html><html>", "a web page"),
        (b'{"error": "Not found"}', "JSON"),
        (b"Entry not found", "a text file"),
        (torch_checkpoint(), "PyTorch"),
        (pickle.dumps({"weights": [1.0]}), "PyTorch"),
        (safetensors(), "safetensors"),
        (b"GGUF\x03\x00\x00\x00" + bytes(64), "GGUF"),
        (b"\x1c\x00\x00\x00TFL3" + bytes(64), "TFLite"),
        (b"\x14\x00\x00\x00ORTM" + bytes(64), ".ort"),
        (weight("w", 64, 64).SerializeToString(), "a lone tensor"),
        (weight("w").SerializeToString(), "a lone tensor"),
        (
            graph([helper.make_node("Relu", ["x"], ["y"])], [], [value("y", [])]).SerializeToString(),
            "a bare graph",
        ),
        (bytes(1000), "do not parse"),
        (np.random.default_rng(0).bytes(1000), "do not parse"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_another_format_is_named(report_of, content, looks_like):
    error = refusal(report_of, content)
    assert error.code == "not_onnx"
    assert looks_like in error.message


def test_a_cut_anywhere_in_the_graph_is_truncated(report_of):
    graph_end = WHOLE.rindex(b"\x42\x04\x0a\x00")  # The opset import follows the graph.
    for length in [*range(1, 80), *range(80, graph_end, 211), graph_end - 1]:
        assert refusal(report_of, WHOLE[:length]).code == "truncated", length
    assert "checker_error" in codes(report_of(WHOLE[:graph_end]))


def test_a_missing_file_is_an_os_error(tmp_path):
    with pytest.raises(FileNotFoundError):
        analyze(tmp_path / "absent.onnx")


def nested_ifs(depth):
    inner = graph([helper.make_node("Identity", ["x"], ["y"])], [], [value("y", [1])])
    for level in range(depth):
        other = graph([], [], [value("x", [1])])
        branch = helper.make_node("If", ["flag"], [f"y{level}"], then_branch=inner, else_branch=other)
        inner = graph([branch], [], [value(f"y{level}", [1])])
    inner.input.extend([value("x", [1]), value("flag", [], TensorProto.BOOL)])
    return model(inner)


def test_subgraph_depth_is_limited(report_of):
    assert max(each.depth for each in report_of(nested_ifs(30)).structure.subgraphs) == 30
    assert "more than 4 deep" in refusal(report_of, nested_ifs(5), limits=Limits(max_depth=4)).message


@pytest.mark.parametrize("depth", [31, 33, 5000])
def test_nesting_beyond_protobufs_depth_is_refused(report_of, depth):
    nested = b""
    for _ in range(depth):
        nested = delimited(1, delimited(5, b"\xa0\x01\x05" + delimited(6, nested)))
    assert refusal(report_of, b"\x08\x08" + delimited(7, nested)).code == "limit_exceeded"


def test_node_count_is_limited(report_of):
    proto = parsed("g (float x) => (float c) { a = Relu(x) b = Relu(a) c = Relu(b) }")
    assert report_of(proto, limits=Limits(max_nodes=3)).summary.node_count == 3
    assert refusal(report_of, proto, limits=Limits(max_nodes=2)).code == "limit_exceeded"


def test_functions_that_expand_without_bound_are_refused(report_of):
    header = '<domain: "f", opset_import: ["" : 18, "f" : 1]>'
    text = f"g (float x) => (float y) {{ y = f.F40(x) }} {header} F0 (a) => (b) {{ b = Relu(a) }}"
    text += "".join(f"{header} F{n + 1} (a) => (c) {{ b = f.F{n}(a) c = f.F{n}(b) }}" for n in range(40))
    assert "1,000,000 nodes" in refusal(report_of, parsed(text, imports=', "f" : 1')).message


def test_an_attribute_that_onnx_cannot_build_a_function_for(report_of):
    report = report_of(parsed("g (uint8[2, 3] x) => (uint8[?, ?] y) { y = Pack<bits = -2>(x) }", opset=29))
    assert "shape_error" in codes(report)


def test_a_classifier_without_labels(report_of):
    text = "g (float[2, 3] x) => (int64[2] y, float[2, ?] z) { y, z = ai.onnx.ml.SVMClassifier(x) }"
    assert "shape_error" in codes(report_of(parsed(text, imports=', "ai.onnx.ml" : 1')))


def test_text_and_numbers_that_databases_refuse_are_cleaned(report_of):
    node = helper.make_node(
        "Odd", ["x"], ["y"], "a\x00b??", domain="own", limit=float("inf"), scales=[float("nan")]
    )
    proto = model(graph([node], [value("x", [2**62, 2**62])], [value("y", None)]), {"": 17, "own": 1})
    report = report_of(proto.SerializeToString().replace(b"??", b"\xff\xfe"))
    assert report.nodes[0].name == "a\\x00b\\xff\\xfe"
    assert report.nodes[0].attributes == {"limit": "Infinity", "scales": ["NaN"]}
    assert report.summary.peak_activation_bytes == 2**63 - 1
