"""Small files that model analysers get wrong, with answers worked out by arithmetic.

`CASES[name]()` gives a Case. Its `expect` maps paths in a version's JSON to values, and leaves out any that would
be debatable. `findings` lists every code of EXACT_FINDINGS that applies, so another one is a false alarm.
"""

import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, helper
from onnx.helper import make_node as node

from tests.support.builders import (
    Shape,
    constant,
    delimited,
    external,
    graph,
    model,
    noise,
    raw,
    tensor,
    value,
    varint,
    weight,
    with_encoded_initializer,
)

EXACT_FINDINGS = {
    "unused_initializer",
    "duplicate_weights",
    "non_finite_weights",
    "dead_node",
    "unsorted_graph",
    "missing_external_data",
    "dangling_input",
    "custom_operator",
}


@dataclass(frozen=True)
class Case:
    about: str
    content: bytes
    expect: dict[str, Any]
    files: Mapping[str, bytes] = field(default_factory=dict)

    def write(self, folder: Path) -> Path:
        """Write model.onnx and its data files, and return the model's path."""
        for relative, content in {"model.onnx": self.content, **self.files}.items():
            (folder / relative).parent.mkdir(parents=True, exist_ok=True)
            (folder / relative).write_bytes(content)
        return folder / "model.onnx"


CASES: dict[str, Callable[[], Case]] = {}


def case(build: Callable[[], Case]) -> Callable[[], Case]:
    """Register a case under the name of its function."""
    CASES[build.__name__] = build
    return build


# --- Expectations ---


def succeeds(
    about: str,
    source: ModelProto | bytes,
    *,
    findings: Sequence[str] = (),
    files: Mapping[str, bytes] | None = None,
    **summary: object,
) -> Case:
    expect: dict[str, Any] = {"status": "succeeded"}
    expect |= {f"summary.{key}": figure for key, figure in summary.items()}
    if findings:
        expect["findings"] = list(findings)
    content = source if isinstance(source, bytes) else source.SerializeToString()
    return Case(about, content, expect, files or {})


def fails(about: str, content: bytes, code: str) -> Case:
    return Case(about, content, {"status": "failed", "error.code": code})


def port(name: str, shape: Shape, dtype: str = "float32") -> dict[str, Any]:
    """One expected entry of summary.inputs or summary.outputs."""
    return {"name": name, "dtype": dtype, "shape": shape}


# --- Where weights are kept ---


@case
def constant_node_weights() -> Case:
    nodes = [
        constant(weight("w", 6, 4)),
        constant(weight("b", 4)),
        node("Gemm", ["x", "w", "b"], ["y"]),
    ]
    return succeeds(
        "Every weight is in a Constant node and the initializer list is empty.",
        model(graph(nodes, [value("x", [1, 6])], [value("y", [1, 4])])),
        node_count=3,
        parameter_count=6 * 4 + 4,
        weight_bytes=(6 * 4 + 4) * 4,
        macs=1 * 6 * 4,
        opset=17,
        ir_version=8,
        inputs=[port("x", [1, 6])],
        outputs=[port("y", [1, 4])],
    )


@case
def nested_subgraphs() -> Case:
    body = graph(
        [node("Identity", ["go"], ["again"]), node("MatMul", ["state", "step_w"], ["next"])],
        [
            value("i", [], TensorProto.INT64),
            value("go", [], TensorProto.BOOL),
            value("state", [1, 4]),
        ],
        [value("again", [], TensorProto.BOOL), value("next", [1, 4])],
        [weight("step_w", 4, 4)],
    )
    loop = node("Loop", ["trips", "", "x"], ["looped"], body=body)
    slow = graph([constant(tensor("trips", 3, "int64")), loop], [], [value("looped", [1, 4])])
    dense = node("Gemm", ["x", "outer_w", "bias"], ["direct"])
    fast = graph([dense], [], [value("direct", [1, 4])], [weight("bias", 4)])
    branch = node("If", ["flag"], ["y"], then_branch=fast, else_branch=slow)
    inputs = [value("x", [1, 4]), value("flag", [], TensorProto.BOOL)]
    return succeeds(
        "A Loop inside an If, with weights at each level; only a branch uses the top-level one.",
        model(graph([branch], inputs, [value("y", [1, 4])], [weight("outer_w", 4, 4)])),
        node_count=1 + 1 + 2 + 2,  # main, then, else, loop body
        parameter_count=16 + 4 + 1 + 16,
        weight_bytes=(16 + 4 + 16) * 4 + 8,
        inputs=[port("x", [1, 4]), port("flag", [], "bool")],
    )


@case
def local_functions() -> Case:
    opsets = {"": 17, "layers": 1}
    imports = [helper.make_opsetid(*pair) for pair in opsets.items()]
    dense = [node("MatMul", ["a", "w"], ["p"]), node("Relu", ["p"], ["out"])]
    block = [
        node("Dense", ["a", "u"], ["mid"], domain="layers"),
        node("Dense", ["mid", "v"], ["out"], domain="layers"),
    ]
    functions = [
        helper.make_function("layers", "Dense", ["a", "w"], ["out"], dense, imports),
        helper.make_function("layers", "Block", ["a", "u", "v"], ["out"], block, imports),
    ]
    nodes = [
        node("Block", ["x", "w1", "w2"], ["h"], domain="layers"),
        node("Dense", ["h", "w3"], ["y"], domain="layers"),
    ]
    weights = [weight("w1", 8, 6), weight("w2", 6, 5), weight("w3", 5, 3)]
    main_graph = graph(nodes, [value("x", [2, 8])], [value("y", [2, 3])], weights)
    return succeeds(
        "All the arithmetic is in local functions, one calling the other at different shapes.",
        model(main_graph, opsets, functions=functions),
        node_count=2,
        parameter_count=48 + 30 + 15,
        weight_bytes=(48 + 30 + 15) * 4,
        macs=2 * (48 + 30 + 15),
    )


@case
def sparse_initializer() -> Case:
    nodes = [node("MatMul", ["x", "w"], ["h"]), node("Add", ["h", "b"], ["y"])]
    main_graph = graph(nodes, [value("x", [1, 16])], [value("y", [1, 8])], [weight("b", 8)])
    where = tensor("where", [[0, 1], [2, 7], [5, 0], [9, 3], [15, 6]], "int64")
    main_graph.sparse_initializer.append(helper.make_sparse_tensor(weight("w", 5), where, [16, 8]))
    return succeeds(
        "A 16x8 matrix stored as five values and their coordinates.",
        model(main_graph),
        node_count=2,
        parameter_count=5 + 8,
        weight_bytes=5 * 4 + 5 * 2 * 8 + 8 * 4,
        inputs=[port("x", [1, 16])],
    )


@case
def tied_and_duplicate_weights() -> Case:
    nodes = [
        node("Gather", ["table", "ids"], ["embedded"]),
        node("Gemm", ["embedded", "table"], ["logits"], transB=1),
        node("MatMul", ["logits", "table_copy"], ["y"]),
    ]
    tables = [tensor(name, noise("table", 128, 32), "float32") for name in ("table", "table_copy")]
    return succeeds(
        "One table is used by two nodes (counts once) and is also stored again (counts again).",
        model(graph(nodes, [value("ids", [3], TensorProto.INT64)], [value("y", [3, 32])], tables)),
        findings=["duplicate_weights"],
        node_count=3,
        parameter_count=2 * 128 * 32,
        weight_bytes=2 * 128 * 32 * 4,
        macs=3 * 32 * 128 + 3 * 128 * 32,
    )


@case
def external_data_in_subfolder() -> Case:
    first, second = noise("w1", 8, 6), noise("w2", 6, 3)
    second[-1, -1] = np.nan
    location = "weights/part0.bin"
    weights = [
        external("w1", [8, 6], location=location, offset=0, length=192),
        external("w2", [6, 3], location=location, offset=4096, length=72),
    ]
    nodes = [node("MatMul", ["x", "w1"], ["h"]), node("MatMul", ["h", "w2"], ["y"])]
    return succeeds(
        "Two tensors share a padded file in a sub-folder; the second ends in a NaN.",
        model(graph(nodes, [value("x", [1, 8])], [value("y", [1, 3])], weights)),
        files={location: first.tobytes().ljust(4096, b"\0") + second.tobytes()},
        findings=["non_finite_weights"],
        node_count=2,
        parameter_count=48 + 18,
        weight_bytes=(48 + 18) * 4,
        macs=48 + 18,
    )


@case
def external_data_missing() -> Case:
    absent = external("w", [2048, 1000], location="model.onnx_data", offset=0, length=8_192_000)
    nodes = [node("Gemm", ["x", "w", "b"], ["y"])]
    weights = [absent, weight("b", 1000)]
    return succeeds(
        "The data file did not come with the model; the declared shapes still give every count.",
        model(graph(nodes, [value("x", [1, 2048])], [value("y", [1, 1000])], weights)),
        findings=["missing_external_data"],
        node_count=1,
        parameter_count=2048 * 1000 + 1000,
        weight_bytes=(2048 * 1000 + 1000) * 4,
        macs=2048 * 1000,
    )


# --- How tensors are encoded ---


@case
def typed_and_unpacked_fields() -> Case:
    typed = [
        helper.make_tensor("half", TensorProto.FLOAT16, [3], [0.5, -1.0, 2.0]),
        helper.make_tensor("brain", TensorProto.BFLOAT16, [3], [0.25, -3.0, 8.0]),
        helper.make_tensor("signed", TensorProto.INT8, [3], [-128, -1, 127]),
    ]
    nodes = [node("Cast", [t.name], [f"{t.name}32"], to=TensorProto.FLOAT) for t in typed]
    nodes += [
        node("MatMul", ["x", "w"], ["h"]),
        node("Sum", ["h", "half32", "brain32", "signed32"], ["y"]),
    ]
    # The reverse of what the onnx package writes: dims packed, one tag for each float.
    float_tag = varint(TensorProto.FLOAT_DATA_FIELD_NUMBER << 3 | 5)
    encoded = delimited(TensorProto.DIMS_FIELD_NUMBER, varint(4) + varint(3))
    encoded += TensorProto(name="w", data_type=TensorProto.FLOAT).SerializeToString()
    encoded += b"".join(float_tag + struct.pack("<f", number) for number in noise("w", 12))
    proto = model(graph(nodes, [value("x", [1, 4])], [value("y", [1, 3])], typed))
    return succeeds(
        "No raw_data: float16, bfloat16 and int8 are in int32_data, and float_data is unpacked.",
        with_encoded_initializer(proto, encoded),
        node_count=5,
        parameter_count=3 + 3 + 3 + 12,
        weight_bytes=3 * 2 + 3 * 2 + 3 * 1 + 12 * 4,
        macs=1 * 4 * 3,
    )


@case
def narrow_dtypes() -> Case:
    stored = [
        raw("i4", TensorProto.INT4, [3, 5], bytes.fromhex("21436587a9cbed0f")),
        raw("u4", TensorProto.UINT4, [5], bytes.fromhex("1f2e03")),
        raw("f4", TensorProto.FLOAT4E2M1, [5], bytes.fromhex("214305")),
        raw("f8", TensorProto.FLOAT8E4M3FN, [5], bytes.fromhex("3038404448")),
    ]
    names = ["x", "i4", "u4", "f4", "f8"]
    nodes = [node("Cast", [name], [f"{name}_wide"], to=TensorProto.FLOAT) for name in names]
    nodes += [
        node("MatMul", ["x_wide", "i4_wide"], ["h"]),
        node("Sum", ["h", "u4_wide", "f4_wide", "f8_wide"], ["y"]),
    ]
    inputs = [value("x", [2, 3], TensorProto.BFLOAT16)]
    return succeeds(
        "Four-bit tensors of odd length, a float8 tensor and a bfloat16 input.",
        model(graph(nodes, inputs, [value("y", [2, 5])], stored), {"": 23}, ir_version=11),
        node_count=7,
        parameter_count=15 + 5 + 5 + 5,
        weight_bytes=8 + 3 + 3 + 5,
        macs=2 * 3 * 5,
        inputs=[port("x", [2, 3], "bfloat16")],
    )


@case
def strings_and_encodings() -> Case:
    words = [word.encode() for word in ("cat", "", "猫", "café")]
    labels = TensorProto(name="词表", data_type=TensorProto.STRING, dims=[4], string_data=words)
    nodes = [node("Gather", ["词表", "索引"], ["ラベル"], name="查找")]
    inputs = [value("索引", [1], TensorProto.INT64)]
    proto = model(graph(nodes, inputs, [value("ラベル", [1], TensorProto.STRING)], [labels]))
    proto.doc_string = "mod?le"
    return succeeds(
        "A string tensor, CJK names, and a doc string in Latin-1 that is not valid UTF-8.",
        proto.SerializeToString().replace(b"mod?le", "modèle".encode("latin-1")),
        node_count=1,
        parameter_count=4,
        weight_bytes=3 + 0 + 3 + 5,
        inputs=[port("索引", [1], "int64")],
        outputs=[port("ラベル", [1], "string")],
    )


@case
def scalars_and_omitted_inputs() -> Case:
    nodes = [
        node("Resize", ["x", "roi", "", "sizes"], ["big"]),
        node("Clip", ["big", "", "ceiling"], ["y"]),
    ]
    stored = [
        tensor("roi", [], "float32"),
        tensor("sizes", [1, 1, 4, 4], "int64"),
        tensor("ceiling", 6, "float32"),
    ]
    return succeeds(
        "A scalar has one element, a zero-size tensor none, and an empty input name is no fault.",
        model(graph(nodes, [value("x", [1, 1, 2, 2])], [value("y", [1, 1, 4, 4])], stored)),
        node_count=2,
        parameter_count=0 + 4 + 1,
        weight_bytes=0 + 4 * 8 + 4,
        macs=0,
    )


# --- Inputs, outputs and versions ---


@case
def initializers_listed_as_inputs() -> Case:
    inputs = [value("w", [4, 3, 3, 3]), value("image", [1, 3, 8, 8]), value("b", [4])]
    nodes = [node("Conv", ["image", "w", "b"], ["y"], kernel_shape=[3, 3])]
    weights = [weight("w", 4, 3, 3, 3), weight("b", 4)]
    return succeeds(
        "IR 3 lists every weight as a graph input; the only real input is not the first.",
        model(graph(nodes, inputs, [value("y", [1, 4, 6, 6])], weights), {"": 8}, ir_version=3),
        node_count=1,
        parameter_count=108 + 4,
        weight_bytes=(108 + 4) * 4,
        macs=(4 * 6 * 6) * (3 * 3 * 3),
        opset=8,
        ir_version=3,
        inputs=[port("image", [1, 3, 8, 8])],
    )


@case
def unusual_dimensions() -> Case:
    inputs = [
        value("negative", [-1, 3]),
        value("symbolic", ["batch", None]),
        value("zero", [0, 4]),
        value("scalar", []),
        value("unranked", None),
    ]
    nodes = [node("Size", [item.name], [f"{item.name}_size"]) for item in inputs]
    outputs = [value(f"{item.name}_size", [], TensorProto.INT64) for item in inputs]
    return succeeds(
        "Dimensions that are -1, named, unset or 0, and a scalar beside an input of unknown rank.",
        model(graph(nodes, inputs, outputs)),
        node_count=5,
        parameter_count=0,
        inputs=[
            port("negative", [None, 3]),
            port("symbolic", ["batch", None]),
            port("zero", [0, 4]),
            port("scalar", []),
            port("unranked", None),
        ],
        outputs=[port(item.name, [], "int64") for item in outputs],
    )


@case
def tree_ensemble_with_zipmap() -> Case:
    shared: dict[str, Any] = {"domain": "ai.onnx.ml", "classlabels_strings": ["no", "yes"]}
    stump: dict[str, Any] = {
        "nodes_treeids": [0, 0, 0],
        "nodes_nodeids": [0, 1, 2],
        "nodes_featureids": [1, 0, 0],
        "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
        "nodes_values": [0.5, 0.0, 0.0],
        "nodes_truenodeids": [1, 0, 0],
        "nodes_falsenodeids": [2, 0, 0],
        "class_treeids": [0, 0],
        "class_nodeids": [1, 2],
        "class_ids": [0, 1],
        "class_weights": [1.0, 1.0],
    }
    nodes = [
        node("TreeEnsembleClassifier", ["x"], ["label", "scores"], **shared, **stump),
        node("ZipMap", ["scores"], ["by_class"], **shared),
    ]
    score = helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    rows = helper.make_sequence_type_proto(helper.make_map_type_proto(TensorProto.STRING, score))
    outputs = [value("label", ["n"], TensorProto.STRING), helper.make_value_info("by_class", rows)]
    return succeeds(
        "A classifier that imports no default domain, stores no tensor and outputs a list of maps.",
        model(graph(nodes, [value("x", ["n", 2])], outputs), {"ai.onnx.ml": 1}),
        node_count=2,
        parameter_count=0,
        weight_bytes=0,
        opset=None,
        inputs=[port("x", ["n", 2])],
    )


@case
def default_domain_spelled_out() -> Case:
    nodes = [
        node("MatMul", ["x", "w"], ["h"], domain="ai.onnx"),
        node("Relu", ["h"], ["y"]),
    ]
    main_graph = graph(nodes, [value("x", [2, 4])], [value("y", [2, 3])], [weight("w", 4, 3)])
    return succeeds(
        "The default domain is imported second, as 'ai.onnx', and nodes use both spellings.",
        model(main_graph, {"ai.onnx.ml": 2, "ai.onnx": 15}),
        node_count=2,
        parameter_count=12,
        macs=2 * 4 * 3,
        opset=15,
    )


@case
def future_versions() -> Case:
    nodes = [node("Add", ["x", "b"], ["y"])]
    main_graph = graph(nodes, [value("x", [1, 7])], [value("y", [1, 7])], [weight("b", 7)])
    return succeeds(
        "IR and opset versions newer than any library knows, plus a field it has never seen.",
        model(main_graph, {"": 99}, ir_version=42).SerializeToString() + delimited(90, b"new"),
        node_count=1,
        parameter_count=7,
        weight_bytes=7 * 4,
        opset=99,
        ir_version=42,
        inputs=[port("x", [1, 7])],
        outputs=[port("y", [1, 7])],
    )


# --- Readable graphs with something to report ---


@case
def custom_operator() -> Case:
    nodes = [
        node("Warp", ["x", "grid"], ["h"], domain="com.example"),
        node("Relu", ["h"], ["y"]),
    ]
    main_graph = graph(nodes, [value("x", [1, 5])], [value("y", [1, 5])], [weight("grid", 5, 2)])
    return succeeds(
        "A vendor operator with no schema; its weights still count.",
        model(main_graph, {"com.example": 1, "": 17}),
        findings=["custom_operator"],
        node_count=2,
        parameter_count=10,
        weight_bytes=10 * 4,
        opset=17,
    )


@case
def unsorted_and_unnamed_nodes() -> Case:
    nodes = [
        node("MatMul", ["c", "w2"], ["y"], name="dense"),
        node("Tanh", ["b"], ["c"]),
        node("Relu", ["a"], ["b"]),
        node("MatMul", ["x", "w1"], ["a"], name="dense"),
    ]
    weights = [weight("w1", 4, 6), weight("w2", 6, 2)]
    return succeeds(
        "Nodes are listed last to first; two have no name and two share one.",
        model(graph(nodes, [value("x", [3, 4])], [value("y", [3, 2])], weights)),
        findings=["unsorted_graph"],
        node_count=4,
        parameter_count=24 + 12,
        macs=3 * 4 * 6 + 3 * 6 * 2,
    )


@case
def hand_edited_graph() -> Case:
    nodes = [
        node("Add", ["x", "deleted"], ["h"]),
        node("Mul", ["h", "gain"], ["y"]),
        node("Sigmoid", ["x"], ["ignored"]),
    ]
    weights = [weight("gain", 4), weight("old_head", 4, 10)]
    return succeeds(
        "An edit left an input nothing produces, a node nothing reads and a weight nothing uses.",
        model(graph(nodes, [value("x", [1, 4])], [value("y", [1, 4])], weights)),
        findings=["dangling_input", "dead_node", "unused_initializer"],
        node_count=3,
        parameter_count=4 + 40,
        weight_bytes=(4 + 40) * 4,
        inputs=[port("x", [1, 4])],
    )


# --- Multiply-accumulates ---


@case
def grouped_and_transposed_conv() -> Case:
    nodes = [
        node("Conv", ["x", "grouped", "bias"], ["a"], group=2, pads=[1, 1, 1, 1]),  # 1x6x9x9
        node("Conv", ["a", "depthwise"], ["b"], group=6, strides=[2, 2]),  # 1x6x4x4
        node("ConvTranspose", ["b", "up"], ["y"], strides=[2, 2]),
    ]
    weights = [
        weight("grouped", 6, 2, 3, 3),
        weight("bias", 6),
        weight("depthwise", 6, 1, 3, 3),
        weight("up", 6, 5, 2, 2),
    ]
    return succeeds(
        "Grouped, depthwise and strided transposed convolutions, none with kernel_shape set.",
        model(graph(nodes, [value("x", [1, 4, 9, 9])], [value("y", [1, 5, 8, 8])], weights)),
        node_count=3,
        parameter_count=108 + 6 + 54 + 120,
        macs=(6 * 9 * 9) * (2 * 9) + (6 * 4 * 4) * (1 * 9) + (6 * 4 * 4) * 5 * (2 * 2),
    )


@case
def matrix_products() -> Case:
    nodes = [
        node("Gemm", ["x", "w", "bias"], ["a"], transA=1, transB=1),  # 2x3
        node("MatMul", ["a", "stack"], ["b"]),  # 4x2x5
        node("Einsum", ["b", "mix"], ["c"], equation="bij,kj->bik"),  # 4x2x6
        node("MatMul", ["c", "vector"], ["y"]),
    ]
    weights = [
        weight("w", 3, 7),
        weight("bias", 3),
        weight("stack", 4, 3, 5),
        weight("mix", 6, 5),
        weight("vector", 6),
    ]
    return succeeds(
        "Gemm with both transposes, MatMul batched on the right, Einsum, and MatMul by a vector.",
        model(graph(nodes, [value("x", [7, 2])], [value("y", [4, 2])], weights)),
        node_count=4,
        parameter_count=21 + 3 + 60 + 30 + 6,
        macs=2 * 7 * 3 + 4 * 2 * 3 * 5 + 4 * 2 * 5 * 6 + 4 * 2 * 6,
    )


@case
def lstm_then_attention() -> Case:
    steps, batch, width, hidden = 7, 2, 3, 4
    nodes = [
        node("LSTM", ["x", "w", "r", "b"], ["states"], hidden_size=hidden),
        node("Transpose", ["states"], ["q"], perm=[2, 1, 0, 3]),  # batch, 1 head, steps, hidden
        node("Attention", ["q", "q", "q"], ["y"]),
    ]
    weights = [weight("w", 1, 16, width), weight("r", 1, 16, hidden), weight("b", 1, 32)]
    inputs, outputs = [value("x", [steps, batch, width])], [value("y", [batch, 1, steps, hidden])]
    lstm = steps * batch * 4 * hidden * (width + hidden)
    attention = 2 * batch * steps * steps * hidden  # the scores, then the weighted sum
    return succeeds(
        "An LSTM works once for every time step; Attention multiplies without having weights.",
        model(graph(nodes, inputs, outputs, weights), {"": 23}, ir_version=11),
        node_count=3,
        parameter_count=48 + 64 + 32,
        macs=lstm + attention,
    )


@case
def quantized_operators() -> Case:
    affine = ["scale", "zero"]
    four_bit: dict[str, Any] = {"K": 32, "N": 3, "bits": 4, "block_size": 16}
    nodes = [
        node("QLinearConv", ["x", *affine, "kernel", *affine, *affine], ["a"]),  # 1x4x3x3
        node("Flatten", ["a"], ["b"]),  # 1x36
        node("MatMulInteger", ["b", "dense"], ["c"]),  # 1x32
        node("Cast", ["c"], ["d"], to=TensorProto.FLOAT),
        node("MatMulNBits", ["d", "packed", "scales"], ["y"], domain="com.microsoft", **four_bit),
    ]
    stored = [
        tensor("scale", 0.05, "float32"),
        tensor("zero", 128, "uint8"),
        tensor("kernel", noise("kernel", 4, 2, 3, 3) * 100 + 128, "uint8"),
        tensor("dense", noise("dense", 36, 32) * 100 + 128, "uint8"),
        tensor("packed", noise("packed", 3, 2, 8) * 100 + 128, "uint8"),
        weight("scales", 3, 2),
    ]
    main_graph = graph(nodes, [value("x", [1, 2, 5, 5], TensorProto.UINT8)], [value("y", [1, 3])], stored)
    return succeeds(
        "QLinearConv takes its kernel as fourth input; MatMulNBits has its sizes in attributes.",
        model(main_graph, {"": 17, "com.microsoft": 1}),
        node_count=5,
        weight_bytes=4 + 1 + 72 + 36 * 32 + 48 + 6 * 4,
        macs=(4 * 3 * 3) * (2 * 3 * 3) + 36 * 32 + 32 * 3,
        inputs=[port("x", [1, 2, 5, 5], "uint8")],
    )


# --- Files that are not a usable model ---


@case
def git_lfs_pointer() -> Case:
    text = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'5e' * 32}\nsize 48213907\n"
    return fails("What a clone without Git LFS leaves behind.", text.encode(), "git_lfs_pointer")


@case
def html_page() -> Case:
    page = b"\n\n<!DOCTYPE html>\n<html><title>model.onnx</title><p>Download</p></html>\n"
    return fails("The web page about a model, saved in place of the model.", page, "not_onnx")


@case
def truncated_download() -> Case:
    nodes = [node("MatMul", ["x", "w"], ["y"])]
    main_graph = graph(nodes, [value("x", [1, 32])], [value("y", [1, 32])], [weight("w", 32, 32)])
    whole = model(main_graph).SerializeToString()
    return fails("A download that stopped halfway.", whole[: len(whole) // 2], "truncated")


@case
def empty_file() -> Case:
    return fails("Zero bytes, which protobuf accepts as an empty message.", b"", "empty_file")
