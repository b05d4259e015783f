"""Reading samples, and fitting them to a model."""

import gzip
import io
import pickle
import shutil
import subprocess
import sys
import tarfile
import zipfile

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper

from onnxray.report.graph import Port
from onnxray.samples import (
    MAX_CASES,
    MAX_SAMPLES_BYTES,
    SamplesError,
    check_fit,
    describe_samples,
    first_input_shapes,
    fit_case,
    read_samples,
)

X = np.arange(6, dtype=np.float32).reshape(2, 3)
INPUTS, OUTPUTS = [Port("x", "float32", ["batch", 3])], [Port("y", "float32", ["batch", 3])]


def npz_bytes(**arrays):
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **arrays)
    return buffer.getvalue()


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def npz(tmp_path, **arrays):
    return write(tmp_path, {"blob": npz_bytes(**arrays)}) / "blob"


def fitted(path, inputs=INPUTS, outputs=OUTPUTS):
    notes = check_fit(describe_samples(path), inputs, outputs)
    return notes, [each for case in read_samples(path) for each in fit_case(case, inputs, outputs)]


def test_an_npz_under_any_name_is_one_case(tmp_path):
    path = npz(tmp_path, x=X, y=X + 1)
    summary = describe_samples(path)
    assert summary.case_count == 1
    assert [(each.name, each.dtype, each.shape) for each in summary.cases[0].arrays] == [
        ("x", "float32", [2, 3]),
        ("y", "float32", [2, 3]),
    ]
    notes, [case] = fitted(path)
    assert notes == []
    assert np.array_equal(case.inputs["x"], X) and np.array_equal(case.expected["y"], X + 1)


def test_keys_may_look_like_paths(tmp_path):
    path = npz(tmp_path, **{"/encoder/x:0": X, ".hidden": X})
    assert [each.name for each in describe_samples(path).cases[0].arrays] == ["/encoder/x:0", ".hidden"]


@pytest.mark.parametrize("packing", ["folder", "zip", "tar", "gztar"])
@pytest.mark.parametrize("form", ["npz", "pb"])
def test_several_cases_come_in_their_natural_order(tmp_path, packing, form):
    files = {"README.md": b"Samples.", "__MACOSX/._a.npz": b"litter"}
    for number in (10, 2, 1):
        if form == "npz":
            files[f"case{number}.npz"] = npz_bytes(x=X * number)
        else:
            files[f"test_data_set_{number}/input_0.pb"] = numpy_helper.from_array(
                X * number
            ).SerializeToString()
    path = write(tmp_path / "cases", files)
    if packing != "folder":
        path = tmp_path / shutil.make_archive(tmp_path / "packed", packing, path)
    _, cases = fitted(path)
    assert [case.inputs["x"][0, 1] for case in cases] == [1, 2, 10]


def test_a_gzipped_npz_is_read(tmp_path):
    (tmp_path / "blob").write_bytes(gzip.compress(npz_bytes(x=X)))
    assert np.array_equal(fitted(tmp_path / "blob")[1][0].inputs["x"], X)


@pytest.mark.parametrize("array", [np.asfortranarray(X), X.astype(">f4"), np.float32(3), np.zeros((0, 3))])
def test_every_layout_of_an_array_is_read(tmp_path, array):
    [case] = read_samples(npz(tmp_path, x=array))
    assert np.array_equal(case.items[0], array)
    assert case.items[0].dtype.isnative and case.items[0].flags.c_contiguous


@pytest.mark.parametrize("typed", [False, True])
@pytest.mark.parametrize(
    "dtype",
    [
        *"f2 f4 f8 i1 i2 i4 i8 u1 u8 bool c8".split(),
        ml_dtypes.bfloat16,
        ml_dtypes.int4,
        ml_dtypes.float6_e2m3fn,
    ],
)
def test_a_tensor_file_is_read_as_onnx_wrote_it(tmp_path, dtype, typed):
    array = np.array([[-7, 0, 1], [2, 3, 7], [-1, 5, 4]]).astype(dtype)
    proto = numpy_helper.from_array(array, "x")
    if typed:
        proto = helper.make_tensor("x", proto.data_type, array.shape, array)
    [case] = read_samples(write(tmp_path, {"input_0.pb": proto.SerializeToString()}))
    assert case.items[0].dtype == array.dtype and np.array_equal(case.items[0], array)


def test_strings_sequences_and_optionals(tmp_path):
    words = np.array(["é", "b"], object)
    protos = [
        numpy_helper.from_array(words),
        numpy_helper.from_list([X, X + 1], "many"),
        numpy_helper.from_optional(X, "maybe"),
    ]
    write(tmp_path, {f"input_{n}.pb": proto.SerializeToString() for n, proto in enumerate(protos)})
    ports = [
        Port("w", "string", [2]),
        Port("many", "seq(float32)", None),
        Port("maybe", "optional(float32)", None),
    ]
    _, [case] = fitted(tmp_path, ports)
    assert case.inputs["w"].tolist() == ["é", "b"]
    assert np.array_equal(case.inputs["many"], [X, X + 1]) and np.array_equal(case.inputs["maybe"], X)


@pytest.mark.parametrize(
    ("array", "dtype"),
    [(X.astype("f8"), "float32"), (X, "float16"), (X.astype("i4"), "int64"), (X.astype("i8"), "int32")],
)
def test_what_converts_without_surprise_gets_a_note(tmp_path, array, dtype):
    notes, [case] = fitted(npz(tmp_path, x=array), [Port("x", dtype, [2, 3])])
    assert notes == [f'The samples of "x" are converted from {array.dtype} to {dtype}.']
    assert case.inputs["x"].dtype == dtype and np.array_equal(case.inputs["x"], X)


@pytest.mark.parametrize(
    ("arrays", "dtype", "message"),
    [
        ({"xs": X}, "float32", r'"xs", which is neither an input \(x\) .* Did you mean x\?'),
        ({"y": X}, "float32", r'nothing for the input "x", which takes float32 \[batch, 3\]'),
        ({"x": X.T}, "float32", r'float32 \[3, 2\] for the input "x", which takes float32 \[batch, 3\]'),
        ({"x": X[:, 0]}, "float32", r"float32 \[2\] for the input"),
        ({"x": X.astype("u1")}, "float32", r"uint8 \[2, 3\] for the input"),
        ({"x": X}, "int64", "which takes int64"),
        ({"x": X * 1e5}, "float16", "beyond the range of float16"),
        ({"x": X.astype("i8") << 40}, "int32", "beyond the range of int32"),
    ],
)
def test_a_misfit_names_the_input_and_what_it_takes(tmp_path, arrays, dtype, message):
    with pytest.raises(SamplesError, match=message):
        fitted(npz(tmp_path, **arrays), [Port("x", dtype, ["batch", 3])])


def ports(**shapes):
    return [Port(name, "float32", shape) for name, shape in shapes.items()]


STACK = np.arange(12, dtype=np.float32).reshape(4, 3)


@pytest.mark.parametrize("save", [np.save, np.savez])
def test_an_array_with_no_name_goes_to_the_only_input(tmp_path, save):
    with (tmp_path / "blob").open("wb") as file:
        save(file, X)
    notes, [case] = fitted(tmp_path / "blob")
    assert notes == [] and np.array_equal(case.inputs["x"], X) and case.expected == {}


def test_arrays_with_no_name_go_where_they_alone_fit(tmp_path):
    path = npz(tmp_path, arr_0=X[:, :2], arr_1=X[:, :1], arr_2=X)
    _, [case] = fitted(path, ports(a=["n", 3], b=["n", 2]), ports(y=["n", 1]))
    assert (case.inputs["a"].shape, case.inputs["b"].shape, case.expected["y"].shape) == (
        (2, 3),
        (2, 2),
        (2, 1),
    )


def test_numbered_files_are_a_case_each(tmp_path):
    for number in (10, 2, 1):
        np.save(tmp_path / f"photo{number}.npy", X * number)
    _, cases = fitted(tmp_path)
    assert [(case.name, case.inputs["x"][0, 1]) for case in cases] == [
        ("photo1", 1),
        ("photo2", 2),
        ("photo10", 10),
    ]
    assert first_input_shapes(describe_samples(tmp_path), INPUTS) == {"x": [2, 3]}


@pytest.mark.parametrize("batch", [1, "batch", None])
def test_an_item_and_its_answer_are_given_their_batch_axis(tmp_path, batch):
    path, inputs = npz(tmp_path, x=X[0], y=X[1], labels=2), ports(x=[batch, 3])
    notes, [case] = fitted(path, inputs, ports(y=[batch, 3]))
    assert notes == ['The samples of "x" are given a batch axis of 1.']
    assert (case.inputs["x"].tolist(), case.expected["y"].tolist()) == ([[0, 1, 2]], [[3, 4, 5]])
    assert case.labels.tolist() == [2]
    assert first_input_shapes(describe_samples(path), inputs) == {"x": [1, 3]}


@pytest.mark.parametrize("stack", [STACK, STACK[:, None]])
def test_a_stack_is_a_case_for_each_item_and_shares_what_is_not_stacked(tmp_path, stack):
    path = npz(tmp_path, x=stack, rate=np.float32(7), y=-stack, labels=np.arange(4))
    _, cases = fitted(path, ports(x=[1, 3], rate=[]), ports(y=[1, 3]))
    assert [case.inputs["x"].tolist() for case in cases] == STACK[:, None].tolist()
    assert [case.expected["y"].tolist() for case in cases] == (-STACK[:, None]).tolist()
    assert [(case.inputs["rate"], case.labels.tolist()) for case in cases] == [(7, [n]) for n in range(4)]


@pytest.mark.parametrize(
    ("arrays", "inputs", "cause"),
    [
        (
            {"arr_0": X, "arr_1": X},
            {"a": [2, 3], "b": [2, 3]},
            'any of the input "a", the input "b". Name each',
        ),
        ({"arr_0": X, "arr_1": X}, {"x": [2, 3]}, 'any of the input "x", the output "y". Name each'),
        ({"arr_0": X.T}, {"x": [2, 3]}, r'float32 \[3, 2\] for the input "x"'),
        ({"x": X}, {"x": ["time", "batch", 3]}, "the input's first is not its batch"),
        ({"x": X[:, :1]}, {"x": [1, "length"]}, "2 items, or one with its axes in another order"),
        ({"a": STACK, "b": X}, {"a": [1, 3], "b": [1, 3]}, r'a stack of 4 .* but float32 \[2, 3\] for "b"'),
        ({"x": STACK, "y": X}, {"x": [1, 3]}, r'a stack of 4 .* but float32 \[2, 3\] for "y"'),
        ({"a": STACK, "b": STACK}, {"a": [1, 3], "b": ["n", 3]}, '"b" may hold a row for each'),
        ({"x": np.zeros((MAX_CASES + 1, 3))}, {"x": [1, 3]}, "more than 1,000 cases, since"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_cause(tmp_path, arrays, inputs, cause):
    with pytest.raises(SamplesError, match=cause):
        fitted(npz(tmp_path, **arrays), ports(**inputs))


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_nothing_is_unpickled(tmp_path):
    trap = Trap(tmp_path / "sprung")
    with pytest.raises(SamplesError, match="pickled"):
        read_samples(npz(tmp_path, x=np.array([trap], object)))
    (tmp_path / "blob").write_bytes(pickle.dumps(trap))
    with pytest.raises(SamplesError, match="holds no samples"):
        read_samples(tmp_path / "blob")
    assert not trap.path.exists()


def test_a_header_that_claims_too_much_is_refused_unread(tmp_path):
    with zipfile.ZipFile(tmp_path / "blob", "w") as archive, archive.open("x.npy", "w") as member:
        header = {"descr": "|u1", "fortran_order": False, "shape": (MAX_SAMPLES_BYTES + 1,)}
        np.lib.format.write_array_header_1_0(member, header)
    with pytest.raises(SamplesError, match="larger than the limit"):
        describe_samples(tmp_path / "blob")


def test_too_many_cases(tmp_path):
    content = numpy_helper.from_array(X).SerializeToString()
    with tarfile.open(tmp_path / "blob", "w") as archive:
        for number in range(MAX_CASES + 1):
            entry = tarfile.TarInfo(f"test_data_set_{number}/input_0.pb")
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    with pytest.raises(SamplesError, match="more than 1,000 cases"):
        describe_samples(tmp_path / "blob")


@settings(max_examples=150, deadline=None, derandomize=True)
@given(form=st.sampled_from(["input_0.pb", "x.npy", "a.npz"]), data=st.data())
def test_damage_gives_a_samples_error_or_arrays(tmp_path_factory, form, data):
    plain = io.BytesIO()
    np.save(plain, X)
    tensor = helper.make_tensor("x", 7, [2, 3], range(-3, 3)).SerializeToString()
    content = bytearray({"input_0.pb": tensor, "x.npy": plain.getvalue(), "a.npz": npz_bytes(x=X)}[form])
    for _ in range(3):
        content[data.draw(st.integers(0, len(content) - 1))] = data.draw(st.integers(0, 255))
    try:
        assert describe_samples(write(tmp_path_factory.mktemp("damaged"), {form: content})).case_count == 1
    except SamplesError as error:
        assert str(error)


def test_the_package_does_not_import_onnx():
    check = "import sys, onnxray.samples; sys.exit('onnx' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
