"""Recordings are read, paired and searched with no PyTorch. These are written with numpy."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

from onnxray.samples import Samples, SamplesError, describe_samples
from onnxray.samples.recording import INPUT, Recording, Step, sketch

X = np.random.default_rng(0).normal(size=(4, 50)).astype(np.float32)


def step(function, module, sources, array, **more):
    return Step(function, module, sources, array.size, sketch(array).tobytes(), **more)


def recorded(**outputs):
    """Of a module that takes a tanh and doubles it."""
    hidden = np.tanh(X)
    steps = [
        step(INPUT, "", [], X),
        step("tanh", "body.act", [0], hidden),
        step("mul", "body.scale", [1], 2 * hidden, line="net.py:7"),
    ]
    outputs = {**outputs, "result_0": 2 * hidden}
    return Samples({"unused": np.int64([1]), "image": X}, outputs, Recording(steps, [2] * len(outputs)))


def scaled(factor):
    return onnx.parser.parse_model(
        f"""<ir_version: 8, opset_import: ["": 17]> main (float[n,50] x) => (float[n,50] y) <float k = {{{factor}}}> {{
            [act] h = Tanh(x)
            [scale] y = Mul(h, k)
        }}"""
    )


@pytest.mark.parametrize("place", [0, 12_345, 99_999])
def test_sketches_are_as_far_apart_as_their_arrays_even_in_one_element(place):
    array = np.random.default_rng(1).normal(size=100_000).astype(np.float32)
    changed = array.copy()
    changed[place] += 3
    assert np.linalg.norm(sketch(changed) - sketch(array)) == pytest.approx(3, rel=1e-3)
    assert np.linalg.norm(sketch(array)) == pytest.approx(np.linalg.norm(array), rel=0.2)


def test_a_sketch_is_what_stored_recordings_hold():
    """The first four raw values of PCG64(0) weigh the only row."""
    weights = (
        np.array([11749869230777074271, 4976686463289251617, 755828109848996024, 304881062738325533]) / 2**63
        - 1
    )
    row = np.arange(31.0)
    assert np.allclose(sketch(row), np.outer(weights / np.linalg.norm(weights), row).ravel())


def test_every_way_to_write_a_mask_has_one_sketch():
    assert np.array_equal(sketch(np.float32([0, -np.inf])), sketch(np.float32([0, np.finfo(np.float32).min])))


def test_arrays_that_the_export_dropped_are_passed_over(run_of, tmp_path):
    recorded(count=np.int64([3])).save(tmp_path / "case.npz")
    expected = run_of(scaled(2), samples=tmp_path / "case.npz").expected
    assert [output.name for output in expected.outputs] == ["y"]
    assert expected.relative_error < 1e-6 and expected.suspects == []


def test_the_command_names_the_module_without_importing_pytorch(tmp_path):
    recorded().save(tmp_path / "case.npz")
    onnx.save(scaled(3), tmp_path / "net.onnx")
    program = "import sys; sys.modules['torch'] = None; from onnxray.cli.main import main; main()"
    command = [sys.executable, "-c", program, "run", "net.onnx", "--samples", "case.npz"]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert ended.returncode == 1, ended.stderr
    assert (
        'body.scale (mul at net.py:7), Mul node "scale": its result is 1.5 times PyTorch\'s' in ended.stdout
    )


@pytest.mark.parametrize(
    "recording",
    [
        Recording([step("add", "", [0], X)], [0]),
        Recording([step(INPUT, "", [], X)], [1]),
        Recording([Step(INPUT, "", [], 3, b"abc")], [0]),
        "no recording",
    ],
    ids=["reads itself", "no such step", "short sketch", "another type"],
)
def test_a_damaged_recording_is_refused(tmp_path, recording):
    Samples({"x": X}, {"y": X}, recording).save(tmp_path / "case.npz")
    with pytest.raises(SamplesError, match="recording in the samples is damaged"):
        describe_samples(tmp_path / "case.npz")
