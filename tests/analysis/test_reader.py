"""The reader is held to `onnx.load`, which shares none of its code."""

import os
import tracemalloc

import numpy as np
import onnx
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

from onnxray.analysis import analyze, analyze_files, local_data_files
from onnxray.report.dtypes import DTYPES_BY_CODE
from tests.support.builders import (
    constant,
    external,
    graph,
    model,
    noise,
    parsed,
    raw,
    tensor,
    value,
    varint,
    weight,
    with_encoded_initializer,
)
from tests.support.checked import checked_report, codes, finding

DTYPES = sorted(helper.get_all_tensor_dtypes())
SUB_BYTE_BITS = {
    "int4": 4,
    "uint4": 4,
    "float4_e2m1fn": 4,
    "int2": 2,
    "uint2": 2,
    "float6_e2m3fn": 6,
    "float6_e3m2fn": 6,
}


def random_array(code, shape, seed):
    rng, dtype = np.random.default_rng(seed), helper.tensor_dtype_to_np_dtype(code)
    count = int(np.prod(shape))
    if code == TensorProto.STRING:
        return np.array(["é" * size for size in rng.integers(0, 5, count)], object).reshape(shape)
    if dtype.itemsize == 1:
        top = 2 if code == TensorProto.BOOL else 2 ** SUB_BYTE_BITS.get(dtype.name, 8)
        return rng.integers(0, top, shape, np.uint8).view(dtype)
    if dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)
    return np.asarray(rng.normal(rng.choice([0, 100]), 1, shape) * (rng.random(shape) > 0.2)).astype(dtype)


def as_typed(array, code, name):
    if array.itemsize == 1 and "float" in array.dtype.name and array.dtype.name not in SUB_BYTE_BITS:
        return TensorProto(
            name=name, data_type=code, dims=array.shape, int32_data=array.view(np.uint8).ravel()
        )
    return helper.make_tensor(name, code, array.shape, array.ravel())


@st.composite
def stored_tensors(draw):
    code = draw(st.sampled_from(DTYPES))
    shape = draw(st.sampled_from([(), (0,), (1,), (3,), (5, 7), (3, 0, 2), (41, 53), (2051,)]))
    array = random_array(code, shape, draw(st.integers(0, 99)))
    where = draw(st.sampled_from(["initializer", "constant", "subgraph", "function"]))
    return code, array, draw(st.booleans()), where


def model_holding(specs):
    nodes, initializers, functions = [], [], []
    for index, (code, array, is_typed, where) in enumerate(specs):
        name = f"t{index}"
        proto = as_typed(array, code, name) if is_typed else numpy_helper.from_array(array, name)
        if where == "initializer":
            initializers.append(proto)
        elif where == "constant":
            nodes.append(constant(proto))
        elif where == "function":
            functions.append(
                helper.make_function(
                    "own", name, [], [name], [constant(proto)], [helper.make_opsetid("", 21)]
                )
            )
        else:
            branch = graph([], [], [value(name, None, code)], [proto])
            other = graph([], [], [value("flag", [], TensorProto.BOOL)])
            nodes.append(
                helper.make_node("If", ["flag"], [f"{name}_out"], then_branch=branch, else_branch=other)
            )
    flag = value("flag", [], TensorProto.BOOL)
    return model(graph(nodes, [flag], [flag], initializers), {"": 21, "own": 1}, 10, functions)


def loaded_tensors(path):
    loaded = onnx.load(path)
    nodes = [*loaded.graph.node, *(node for function in loaded.functions for node in function.node)]
    protos = [*loaded.graph.initializer]
    for attribute in (attribute for node in nodes for attribute in node.attribute):
        protos += [attribute.t] if attribute.HasField("t") else attribute.g.initializer
    return {proto.name: numpy_helper.to_array(proto) for proto in protos}


def assert_describes(record, array):
    assert (record.shape, record.parameters) == (list(array.shape), array.size)
    assert record.hash is not None
    if array.dtype.kind in "OU":
        assert (record.dtype, record.bytes) == ("string", sum(len(text.encode()) for text in array.flat))
        return
    bits = SUB_BYTE_BITS.get(array.dtype.name, 8 * array.itemsize)
    assert (record.dtype, record.bytes) == (array.dtype.name, -(-array.size * bits // 8))
    if not array.size:
        assert record.statistics is None
        return
    wide = (np.abs(array) if array.dtype.kind == "c" else array).astype(np.float64).ravel()
    finite, found = wide[np.isfinite(wide)], record.statistics
    assert (found.nan_count, found.inf_count) == (np.isnan(wide).sum(), np.isinf(wide).sum())
    assert found.zero_share == (wide == 0).mean()
    if finite.size:
        assert (found.min, found.max) == (finite.min(), finite.max())
        assert found.std == pytest.approx(finite.std(), rel=1e-4)
        assert found.mean == pytest.approx(finite.mean(), rel=1e-5, abs=1e-5 * finite.std())
    else:
        assert (found.min, found.max, found.mean, found.std) == (None,) * 4
    assert {number for number in record.sample if number is not None} <= set(finite)


@settings(
    max_examples=150, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
@given(specs=st.lists(stored_tensors(), min_size=1, max_size=5), is_external=st.booleans())
def test_every_tensor_reads_as_onnx_loads_it(specs, is_external, tmp_path_factory):
    path = tmp_path_factory.mktemp("generated") / "model.onnx"
    options = {"location": "data", "size_threshold": 64, "convert_attribute": True}
    onnx.save(model_holding(specs), path, save_as_external_data=is_external, **options)
    records, arrays = {record.name: record for record in checked_report(path).tensors}, loaded_tensors(path)
    assert records.keys() == arrays.keys()
    for name, array in arrays.items():
        assert_describes(records[name], array)


@pytest.mark.parametrize("code", DTYPES, ids=TensorProto.DataType.Name)
def test_equal_values_hash_equal_in_any_encoding_across_chunks(code, report_of):
    array = random_array(
        code, (800_003 if "int4" in str(helper.tensor_dtype_to_np_dtype(code)) else 120_001,), 0
    )
    other = array.copy()
    other[-1] = next(item for item in array if str(item) != str(array[-1]))
    stored = [
        numpy_helper.from_array(array, "raw"),
        as_typed(array, code, "typed"),
        numpy_helper.from_array(other, "other"),
    ]
    first, second, third = report_of(parsed("g (float x) => (float x) {}", *stored)).tensors
    assert first.hash == second.hash != third.hash
    assert first.sample == second.sample
    assert_describes(second, array)


def test_sparse_external_and_unpacked_tensors_hash_like_the_dense_one(report_of):
    dense = np.zeros((300, 400), np.float32)
    dense[[0, 170, 299], [5, 0, 399]] = [1, 2, 3]
    proto = parsed(
        "g (float x) => (float x) {}",
        numpy_helper.from_array(dense, "dense"),
        external("outside", dense.shape, location="w"),
    )
    for name, where in (("flat", [5, 68000, 119999]), ("coordinates", [[0, 5], [170, 0], [299, 399]])):
        sparse = helper.make_sparse_tensor(
            tensor(name, [1, 2, 3], "float32"), tensor("", where, "int64"), dense.shape
        )
        proto.graph.sparse_initializer.append(sparse)
    unpacked = TensorProto(name="unpacked", data_type=TensorProto.FLOAT, dims=dense.shape).SerializeToString()
    unpacked += b"".join(varint(4 << 3 | 5) + number.tobytes() for number in dense.flat)
    report = report_of(with_encoded_initializer(proto, unpacked), files={"w": dense.tobytes()})
    assert [each.encoding for each in report.tensors] == ["raw", "external", "typed", "sparse", "sparse"]
    assert len({each.hash for each in report.tensors} - {None}) == 1
    assert {each.statistics.zero_share for each in report.tensors} == {1 - 3 / 120_000}


def test_weights_are_never_held_in_memory(tmp_path):
    onnx.save(
        parsed("g (float x) => (float y) { y = Add(x, w) }", weight("w", 4096, 4096)), tmp_path / "model.onnx"
    )
    analyze(tmp_path / "model.onnx")
    tracemalloc.start()
    report = analyze(tmp_path / "model.onnx")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert report.summary.weight_bytes == 64 * 2**20
    assert peak < 4 * 2**20


@pytest.mark.parametrize("count", [3, 3000])
@pytest.mark.parametrize("surplus", [-1, 1])
def test_data_that_does_not_fit_its_shape_is_a_finding(report_of, count, surplus):
    report = report_of(
        parsed(
            "g (float x) => (float y) { y = Add(x, w) }", raw("w", 1, [count], bytes(4 * (count + surplus)))
        )
    )
    assert f"{count:,} elements" in finding(report, "invalid_tensor").message
    assert (report.tensors[0].hash, report.tensors[0].statistics) == (None, None)


def test_a_type_newer_than_onnx_is_unknown_and_its_bytes_still_count(report_of):
    report = report_of(
        parsed("g (float x) => (float y) { y = Add(x, w) }", raw("w", 77, [4000], bytes(3000)))
    )
    assert (report.tensors[0].dtype, report.size.by_dtype) == (None, {"unknown": 3000})


def test_the_graph_file_is_the_model_without_large_weights(tmp_path):
    proto = parsed(
        "g (float[64] x) => (float[64] y) { h = MatMul(x, w) y = Add(h, b) }",
        weight("w", 64, 64),
        weight("b", 64),
    )
    onnx.save(proto, tmp_path / "model.onnx")
    slim = onnx.ModelProto.FromString(analyze_files(tmp_path / "model.onnx", {}).graph)
    large, small = slim.graph.initializer
    assert (slim.graph.node, small) == (proto.graph.node, proto.graph.initializer[1])
    assert (large.dims, large.raw_data, [entry.key for entry in large.external_data]) == (
        [64, 64],
        b"",
        ["location"],
    )


def with_data_at(location):
    return parsed("g (float[4] x) => (float[4] y) { y = Add(x, w) }", external("w", [4], location=location))


@pytest.mark.parametrize(
    "location", ["../secret", "a/../../secret", "..\\secret", "{folder}/secret", "link", "up/secret"]
)
def test_a_location_never_leads_out_of_the_models_folder(location, tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    (tmp_path / "secret").write_bytes(noise("secret", 4).tobytes())
    (folder / "link").symlink_to(tmp_path / "secret")
    (folder / "up").symlink_to(tmp_path)
    onnx.save(with_data_at(location.format(folder=tmp_path)), folder / "model.onnx")
    report = checked_report(folder / "model.onnx")
    assert "missing_external_data" in codes(report)
    assert (report.tensors[0].hash, report.size.data_files, local_data_files(folder / "model.onnx")) == (
        None,
        [],
        {},
    )


def test_a_pipe_named_as_a_data_file_is_not_opened(tmp_path):
    os.mkfifo(tmp_path / "w")
    (tmp_path / "model.onnx").write_bytes(with_data_at("w").SerializeToString())
    assert "missing_external_data" in codes(checked_report(tmp_path / "model.onnx"))


def test_a_hugging_face_cache_folder_works(tmp_path):
    repository = tmp_path / "models--team--net"
    folder = repository / "snapshots" / "abc" / "onnx"
    folder.mkdir(parents=True)
    (repository / "blobs").mkdir()
    for name, blob, content in (
        ("model.onnx", "1", with_data_at("w").SerializeToString()),
        ("w", "2", np.ones(4, "f4").tobytes()),
    ):
        (repository / "blobs" / blob).write_bytes(content)
        (folder / name).symlink_to(f"../../../blobs/{blob}")
    assert checked_report(folder / "model.onnx").tensors[0].statistics.mean == 1


@pytest.mark.parametrize(
    ("locations", "uploaded", "found"),
    [
        (["weights\\a.bin"], "weights/a.bin", [True]),
        (["./a.bin"], "a.bin", [True]),
        (["weights/a.bin"], "a.bin", [True]),
        (["one/a.bin", "two/a.bin"], "a.bin", [False, False]),
        (["one/a.bin", "two/a.bin"], "two\\a.bin", [False, True]),
    ],
)
def test_uploaded_names_match_locations(locations, uploaded, found, tmp_path):
    stored = [external(f"w{index}", [4], location=location) for index, location in enumerate(locations)]
    (tmp_path / "model").write_bytes(parsed("g (float x) => (float x) {}", *stored).SerializeToString())
    (tmp_path / "blob").write_bytes(bytes(16))
    report = analyze_files(tmp_path / "model", {uploaded: tmp_path / "blob"}).report
    assert [each.hash is not None for each in report.tensors] == found


def test_a_data_file_that_is_cut_short_is_a_finding(report_of):
    report = report_of(with_data_at("w"), files={"w": bytes(10)})
    assert "cut short at 10 bytes" in finding(report, "missing_external_data").message


def test_a_data_file_that_is_a_git_lfs_pointer_is_said_to_be_one(report_of):
    proto = parsed("g (float x) => (float x) {}", external("w", [1000], location="w"))
    report = report_of(proto, files={"w": b"version https://git-lfs.github.com/spec/v1\n"})
    assert "git lfs pull" in finding(report, "missing_external_data").message


@pytest.mark.parametrize("code", DTYPES, ids=TensorProto.DataType.Name)
def test_the_table_of_types_agrees_with_onnx(code):
    dtype, numpy = DTYPES_BY_CODE[code], helper.tensor_dtype_to_np_dtype(code)
    assert (dtype.name, dtype.numpy) == (numpy.name.replace("object", "string"), numpy)
    if dtype.name != "string":
        assert len(numpy_helper.from_array(np.zeros(8, numpy)).raw_data) == dtype.bits
