"""Plant a wrong attribute in a real model. From final outputs alone, does a run name it and a fix repair it?

A draw is repeated if the faulty model does not run, or if its outputs move by less than 0.01%. A repair is
judged against the sound model, on inputs of other sizes that it never saw.
"""

import random
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from benchmarks.harness import Row, model_path, scratch
from benchmarks.runs_models import analysed, exported
from onnxray.fixing import fix_model
from onnxray.report.fixes import FixOptions
from onnxray.running import RunLimits, run_model, timing

_TRIALS, _VISIBLE = 20, 1e-4
# The shape of the sample, and that of the unseen inputs.
_SHAPES = {
    "minilm": ((1, 12), (2, 21)),
    "dinov2": ((1, 3, 56, 70), (2, 3, 98, 84)),
    "detr": ((1, 3, 64, 96), (1, 3, 131, 101)),
    "swin-dynamo": ((1, 3, 224, 224), (2, 3, 224, 224)),
}
_TURNS = ["minilm", "dinov2", "detr", "swin-dynamo", "dinov2", "detr", "minilm"]
_WRONG_VALUES = {
    ("Softmax", "axis"): [1, 2],
    ("ReduceMean", "axes"): [[1]],
    ("LayerNormalization", "epsilon"): [1e-3, 1e-5, 1e-6, 1e-12],
    ("Add", "epsilon"): [1e-3, 1e-5],
    ("Gelu", "approximate"): ["tanh"],
    ("Resize", "mode"): ["nearest", "linear", "cubic"],
    ("Resize", "coordinate_transformation_mode"): ["align_corners", "asymmetric", "half_pixel"],
    ("MaxPool", "ceil_mode"): [1],
    ("MaxPool", "pads"): [[0, 0, 1, 1]],
    ("Conv", "pads"): [[0, 0, 1, 1], [0, 0, 2, 2]],
    ("CumSum", "exclusive"): [1],
    ("CumSum", "reverse"): [1],
}
_REPEATED = 0.25  # The share of faults that are planted in every node of their kind.


def rows() -> Iterator[Row]:
    timing._LATENCY_SECONDS = 0  # No latency is read here.
    onnxruntime.set_default_logger_severity(4)
    named, repaired, both, wrong = 0, 0, 0, 0
    for seed in range(_TRIALS):
        with scratch() as folder:
            is_named, is_written, is_right = _trial(seed, _TURNS[seed % len(_TURNS)], folder)
        named, repaired = named + is_named, repaired + is_right
        both, wrong = both + (is_named and is_right), wrong + (is_written and not is_right)
    detail = f"{named} named, {repaired} repaired"
    yield Row("A wrong attribute, named and repaired", f"{both} of {_TRIALS}", "", detail, "18", both >= 18)
    yield Row("Repairs that are wrong on unseen inputs", str(wrong), "", "", "0", wrong == 0)


def _trial(seed: int, name: str, folder: Path) -> tuple[bool, bool, bool]:
    path = exported(name) / "model.onnx" if name in ("dinov2", "detr") else model_path(name)
    chooser, numbers = random.Random(seed), np.random.default_rng(seed)
    sample, unseen = (_inputs(name, shape, numbers) for shape in _SHAPES[name])
    expected, unseen_expected = _outputs(path, sample, unseen)
    np.savez(folder / "sample.npz", **sample, **expected)
    faulty = folder / "faulty.onnx"
    while True:
        proto = onnx.load(path)
        nodes, fault = _plant(proto, chooser)
        onnx.save(proto, faulty)
        try:
            error = _error(*_outputs(faulty, sample), expected)
        except Exception:
            error = 0
        if error > _VISIBLE:
            break
        print(f"   drawn again: {fault}, error {error:.1e}", file=sys.stderr)

    model, start = analysed(faulty), time.monotonic()
    suspects = run_model(model, samples=folder / "sample.npz", limits=RunLimits(900)).run.expected.suspects
    ran = time.monotonic()
    result = fix_model(model, FixOptions(repair=True), folder, name="out.onnx", samples=folder / "sample.npz")
    seconds = f"run {ran - start:.0f} s, fix {time.monotonic() - ran:.0f} s"
    left = _error(*_outputs(result.path, unseen), unseen_expected) if result.path else None
    is_named, is_right = bool(suspects) and suspects[0].node in nodes, left is not None and left <= _VISIBLE
    said = [each.change for each in suspects[:1]] + [each.reason for each in result.fix.obstacles]
    print(seed, name, fault, f"{error:.1e}", is_named, is_right, left, said, seconds, file=sys.stderr)
    return is_named, result.path is not None, is_right


def _plant(proto: onnx.ModelProto, chooser: random.Random) -> tuple[list[str], str]:
    """Gives one node a wrong value, or all of its kind. Returns their names, and the fault in words."""
    before_roots = {node.input[0] for node in proto.graph.node if node.op_type == "Sqrt"}
    by_type: dict[str, list[onnx.NodeProto]] = {}
    for node in proto.graph.node:
        is_padded = any(each.name == "pads" and any(each.ints) for each in node.attribute)
        has_axes = any(each.name == "axes" for each in node.attribute)
        serves = {"Add": node.output[0] in before_roots, "Conv": is_padded, "ReduceMean": has_axes}
        if serves.get(node.op_type, True):
            by_type.setdefault(node.op_type, []).append(node)
    op_type, attribute = chooser.choice([kind for kind in _WRONG_VALUES if kind[0] in by_type])
    value = chooser.choice(_WRONG_VALUES[op_type, attribute])
    nodes = by_type[op_type] if chooser.random() < _REPEATED else [chooser.choice(by_type[op_type])]
    for node in nodes:
        if op_type == "Add":
            node.input[1] = f"{node.name}_epsilon"
            proto.graph.initializer.append(numpy_helper.from_array(np.float32(value), node.input[1]))
            continue
        kept = [each for each in node.attribute if each.name != attribute]
        del node.attribute[:]
        node.attribute.extend([*kept, helper.make_attribute(attribute, value)])
    return [node.name for node in nodes], f"{attribute}={value} in {len(nodes)} {op_type}"


def _inputs(name: str, shape: tuple[int, ...], numbers: np.random.Generator) -> dict[str, np.ndarray]:
    if name == "minilm":
        ids = numbers.integers(1000, 20000, shape)
        return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    return {"image" if name == "swin-dynamo" else "pixel_values": numbers.standard_normal(shape, np.float32)}


def _outputs(path: Path, *feeds: dict[str, np.ndarray]) -> list[dict[str, np.ndarray]]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    names = [port.name for port in session.get_outputs()]
    return [dict(zip(names, session.run(None, feed), strict=True)) for feed in feeds]


def _error(outputs: dict[str, np.ndarray], expected: dict[str, np.ndarray]) -> float:
    if any(outputs[name].shape != array.shape for name, array in expected.items()):
        return np.inf
    errors = [
        np.linalg.norm(outputs[name] - array) / np.linalg.norm(array) for name, array in expected.items()
    ]
    return float(np.nan_to_num(np.max(errors), nan=np.inf))
