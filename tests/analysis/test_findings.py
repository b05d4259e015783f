import re
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto

from onnxray.analysis import analyze, analyze_files
from onnxray.analysis.findings.registry import CHECKS
from onnxray.report.findings import FINDING_SEVERITIES
from tests.bundles.parts import reading
from tests.compare.reports import report_of
from tests.support.builders import parsed, tensor, varint, weight
from tests.support.checked import codes, finding, places


def with_body(body, *stored, inputs=""):
    return parsed(f"g (float[4, 4] x{inputs}) => (float[4, 4] y) {{ {body} }}", *stored)


def filled(name, fill, shape=(4, 4)):
    return tensor(name, np.full(shape, fill), "float32")


FAULTS = {
    "unused_input": (with_body("y = Relu(x)", inputs=", float idle"), ["idle"]),
    "initializer_as_input": (with_body("y = Add(x, w)", weight("w", 4), inputs=", float[4] w"), ["w"]),
    "duplicate_node_name": (with_body("[same] h = Relu(x) [same] y = Relu(h)"), ["same", "same"]),
    "float16_overflow": (with_body("y = Add(x, w)", filled("w", -70000)), ["w"]),
    "all_zero_weights": (with_body("y = MatMul(x, w)", filled("w", 0)), ["w"]),
    "non_finite_weights": (with_body("y = Mul(x, w)", filled("w", np.inf, ())), ["w"]),
    "float64_compute": (with_body("[up] h = Cast<to = 11>(x) y = Cast<to = 1>(h)"), ["up"]),
    "training_leftover": (with_body('[drop] y = Dropout(x, "", on)', tensor("on", True, "bool")), ["drop"]),
    "checker_error": (with_body("[external] y = Relu<slope = 2>(x)"), ["external"]),
    "shape_mismatch": (with_body("y = MatMul(x, w)", weight("w", 4, 5)), ["y"]),
    "shape_error": (with_body("[sum] y = Add(x, w)", weight("w", 3)), ["sum"]),
    "cyclic_graph": (with_body("[a] h = Add(x, y) [b] y = Relu(h)"), ["a", "b"]),
    "dangling_input": (parsed("g (float x) => (float x, float gone) {}"), ["gone"]),
    "dead_node": (with_body("[a] h = Relu(x) [b] k = Relu(h) y = Relu(x)"), ["a", "b"]),
}


@pytest.mark.parametrize("code", FAULTS)
def test_a_fault_raises_its_finding_alone_and_names_its_place(report_of, code):
    proto, names = FAULTS[code]
    report = report_of(proto)
    assert (codes(report), places(report, code)) == ({code}, names)
    assert finding(report, code).advice


@pytest.mark.parametrize(
    "proto",
    [
        with_body("y = Gemm(x, w, bias)", weight("w", 4, 4), filled("bias", 0)),
        with_body("y = Add(x, mask)", tensor("mask", np.triu(np.full((4, 4), -np.inf), 1), "float32")),
        with_body('y = Clip(x, "", top)', filled("top", np.inf, ())),
        with_body('y = Dropout(x, "", off)', tensor("off", False, "bool")),
        with_body("y = SimplifiedLayerNormalization(x, gain)", weight("gain", 4)),
        with_body("m = Identity(mask) y = Add(x, m)", tensor("mask", [0, -np.inf, 0, 0], "float32")),
        with_body("y = Min(x, top)", tensor("top", [1, np.inf, 2, 3], "float32")),
        with_body("low = Less(x, x) y = Where(low, gap, x)", filled("gap", np.nan, ())),
        with_body(
            "zero = Cast<to = 1>(bias) y = Gemm(x, w, zero)",
            weight("w", 4, 4),
            tensor("bias", np.zeros((4, 4)), "float16"),
        ),
    ],
    ids=[
        "zero bias",
        "attention mask",
        "open bound",
        "idle dropout",
        "optimised by the runtime",
        "shared mask",
        "vector bound",
        "NaN fill",
        "zero bias behind a cast",
    ],
)
def test_what_healthy_models_do_raises_nothing(report_of, proto):
    assert report_of(proto).findings == []


@pytest.mark.parametrize("op_type", ["Add", "MatMul", "Min"])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_one_bad_element_among_real_weights_is_found_unless_it_is_a_bound(report_of, op_type, bad):
    report = report_of(with_body(f"y = {op_type}(x, w)", tensor("w", [[1, 2, 3, bad]] * 4, "float32")))
    assert ("non_finite_weights" in codes(report)) == (op_type != "Min" or np.isnan(bad))


def test_repeats_are_one_finding(report_of):
    report = report_of(with_body("y = Relu(x)", *(weight(f"w{index}", 2) for index in range(500))))
    (found,) = report.findings
    assert (found.count, len(found.places)) == (500, 100)
    assert "500 initializers (4.00 kB)" in found.message


@pytest.mark.parametrize(
    ("text", "leaks"),
    [
        ('File "train.py", line 3, in forward', True),
        ("/home/build/net.py(12): forward", True),
        ("C:\\Users\\build\\best.pt", True),
        ("Trained on images/labels, see https://example.com/docs/var", False),
    ],
)
def test_paths_left_in_metadata(report_of, text, leaks):
    in_model, in_node = with_body("y = Relu(x)"), with_body("y = Relu(x)")
    in_model.metadata_props.add(key="about", value=text)
    in_node.graph.node[0].doc_string = text
    assert [codes(report_of(proto)) for proto in (in_model, in_node)] == [
        {"leaked_paths"} if leaks else set()
    ] * 2


def test_a_newer_model_is_said_to_be_so(report_of):
    report = report_of(parsed("g (float x) => (float y) { y = NotYetInvented(x) }", opset=99))
    assert codes(report) == {"newer_than_analyser"}


def test_a_data_file_counts_only_if_the_model_names_it(tmp_path):
    content = reading("w.bin")  # Its one weight has 128 bytes.
    files = {"model": content, "w.bin": bytes(128 + 2**21), "tokenizer.json": bytes(10)}
    for name, written in files.items():
        (tmp_path / name).write_bytes(written)
    data = {name: tmp_path / name for name in ("w.bin", "tokenizer.json")}
    report = analyze_files(tmp_path / "model", data).report
    assert (places(report, "unreferenced_data"), report.size.by_category["unreferenced"]) == (
        ["w.bin"],
        2**21,
    )
    assert report.summary.file_bytes == len(content) + 128 + 2**21


def test_a_file_near_protobufs_limit(tmp_path):
    size = 2_000_000_000
    head = TensorProto(name="w", data_type=99, dims=[size]).SerializeToString() + b"\x4a" + varint(size)
    # An initializer, in a second graph field that protobuf merges with the first.
    for tag in (
        b"\x2a",
        b"\x3a",
    ):
        head = tag + varint(len(head) + size) + head
    with (tmp_path / "model.onnx").open("wb") as file:
        file.write(with_body("y = Add(x, w)").SerializeToString() + head)
        file.truncate(file.tell() + size)  # A hole, which takes no room.
    assert "2.00 GB, close to" in finding(analyze(tmp_path / "model.onnx"), "near_protobuf_limit").message


def test_every_code_has_a_check_and_is_documented_with_its_severity():
    manual = (Path(__file__).parents[2] / "docs" / "figures.md").read_text()
    documented = dict(re.findall(r"^\| `(\w+)` \| (error|warning|info) \|", manual, re.MULTILINE))
    assert CHECKS.keys() == FINDING_SEVERITIES.keys()
    assert documented == FINDING_SEVERITIES


def test_constant_nodes_may_share_a_name():
    constants = "[n] a = Constant<value_float = 1.0>()  [n] b = Constant<value_float = 2.0>()"
    assert "duplicate_node_name" not in codes(report_of(with_body(f"{constants} [n] y = Sum(x, a, b)")))
    report = report_of(with_body(f"{constants} [n] h = Sum(x, a, b)  [n] y = Relu(h)"))
    assert finding(report, "duplicate_node_name").count == 2
