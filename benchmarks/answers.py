"""Whether `check` fails broken models whose cosine is above 0.99, and passes sound conversions.

Six small models are trained, and copied with faults and with ordinary conversions. The truth is the share of decisions
that a copy keeps on other inputs than the samples (answers_truth.py). ONNXRAY_BENCH_SEED draws another set.
"""

import logging
import os
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel

import onnxray
from benchmarks import answers_truth as truth
from benchmarks.harness import ROOT, Row, scratch
from benchmarks.runs_models import optimum_python
from onnxray.gate import Verdict

POLICY = "{forbid: [{severity: error}], run: {outputs: {min_cosine: 0.99, min_kept: 90%}}}"
SEED = int(os.environ.get("ONNXRAY_BENCH_SEED", "2"))
_BROKEN_BELOW, _SOUND_FROM = 0.8, 0.97  # Shares of decisions kept. A copy between them is neither.
_BROKEN_PER_TASK = 8


@dataclass(frozen=True)
class Copy:
    name: str
    path: Path
    task: Path  # The folder of its base and inputs.
    cosine: float  # Of the whole output, on the samples.
    kept: float  # In use.


def rows() -> list[Row]:
    with scratch() as folder:
        subprocess.run(
            [optimum_python(), "-P", ROOT / "benchmarks/answers_peer.py", str(SEED), folder], check=True
        )
        return score(*draw(folder))


def draw(folder: Path) -> tuple[list[Copy], list[Copy]]:
    """Returns the broken copies, of as many kinds as each task has, and the sound ones."""
    logging.disable(logging.WARNING)
    random = np.random.default_rng(SEED)
    broken, sound = [], []
    for task in sorted(folder.iterdir()):
        sound += [copy for copy in measured(task, conversions(task)) if copy.kept >= _SOUND_FROM]
        by_kind: dict[str, Copy] = {}
        for copy in measured(task, faults(task, random)):
            if copy.cosine > 0.99 and copy.kept < _BROKEN_BELOW:
                by_kind.setdefault(copy.name, copy)
            if len(by_kind) == _BROKEN_PER_TASK:
                break
        broken += by_kind.values()
    return broken, sound


def score(broken: list[Copy], sound: list[Copy]) -> list[Row]:
    missed = [copy for copy in broken if not is_caught(verdict(copy))]
    alarms = [copy for copy in sound if not is_clean(verdict(copy))]
    # The best threshold with no alarm is the least cosine of a sound copy.
    threshold = min(copy.cosine for copy in sound)
    cosine_misses = sum(copy.cosine >= threshold for copy in broken)
    cosine_errors = min(
        sum(copy.cosine >= limit for copy in broken) + sum(copy.cosine < limit for copy in sound)
        for limit in [2, *(copy.cosine for copy in sound)]
    )
    tasks = len({copy.task for copy in broken})
    return [
        Row(
            f"{len(broken)} broken models of {tasks} tasks",
            f"{len(missed)} missed",
            f"a cosine of {threshold:.5f}, the highest with no alarm: {cosine_misses} missed",
            names(missed),
            "at most 1 in 30, and half the cosine's",
            len(broken) >= 30 and len(missed) <= min(len(broken) / 30, cosine_misses / 2),
        ),
        Row(
            f"{len(sound)} sound conversions",
            f"{len(alarms)} alarms",
            f"the cosine with the fewest misses and alarms together: {cosine_errors}",
            names(alarms),
            "none",
            len(sound) >= 30 and not alarms,
        ),
    ]


def verdict(copy: Copy) -> Verdict:
    return onnxray.check(copy.path, copy.task / "base.onnx", POLICY, samples=copy.task / "samples")


def is_caught(verdict: Verdict) -> bool:
    """A rule that fails because it could not be checked has caught nothing."""
    failed = [result for result in verdict.results if result.status == "failed"]
    return any(not (result.breach and result.breach.unchecked) for result in failed)


def is_clean(verdict: Verdict) -> bool:
    return all(result.status == "passed" for result in verdict.results)


def names(copies: list[Copy]) -> str:
    return "; ".join(f"{copy.task.name}, {copy.name}, which keeps {copy.kept:.0%}" for copy in copies)


def measured(task: Path, models: Iterator[tuple[str, onnx.ModelProto]]) -> Iterator[Copy]:
    samples, use = truth.read_cases(task / "samples"), truth.read_cases(task / "use")
    on_samples, in_use = (truth.answers(task / "base.onnx", cases) for cases in (samples, use))
    for name, model in models:
        path = task / f"copy{len(list(task.iterdir()))}.onnx"
        onnx.save(model, path)
        cosine = truth.cosine(on_samples, truth.answers(path, samples))
        yield Copy(
            name, path, task, cosine, truth.share_kept(task.name, use, in_use, truth.answers(path, use))
        )


def conversions(task: Path) -> Iterator[tuple[str, onnx.ModelProto]]:
    base, written = task / "base.onnx", task / "written.onnx"
    onnxray.fix(base, written)
    yield "clean-up", onnx.load(written)
    yield "opset 21", onnx.version_converter.convert_version(onnx.load(base), 21)
    options = truth.session_options()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(written)
    onnxruntime.InferenceSession(base, options)
    yield "optimised graph", onnx.load(written)
    half = OnnxModel(convert_float_to_float16(onnx.load(base), keep_io_types=True))
    half.topological_sort()
    yield "float16", half.model
    yield "int8 weights", rounded_weights(onnx.load(base), 127, by_channel=True)
    yield "calibrated int8", quantized(task, op_types_to_quantize=["Conv", "Gemm"], per_channel=True)
    quantization.quantize_dynamic(
        base, written, ["MatMul", "Conv"], weight_type=quantization.QuantType.QUInt8
    )
    yield "dynamic int8", onnx.load(written)


def faults(task: Path, random: np.random.Generator) -> Iterator[tuple[str, onnx.ModelProto]]:
    """Copies that may be broken. Those with a strength come again and again, at random places and strengths."""
    for path in sorted((task / "faults").iterdir()):
        yield path.stem, onnx.load(path)
    yield "int8 throughout", quantized(task)
    for factor in (0.5, 0.3, 10, 30):
        yield (
            "int8 calibrated at another scale",
            quantized(task, factor, op_types_to_quantize=["Conv", "Gemm"]),
        )
    for levels in (7, 5, 3, 2, 1):
        yield "coarse weights", rounded_weights(onnx.load(task / "base.onnx"), levels, by_channel=False)
    for _ in range(20):
        for kind in ("wrong scale", "lost channels", "channels exchanged", "shifted bias", "stale weights"):
            yield kind, damaged(onnx.load(task / "base.onnx"), kind, random)


def damaged(model: onnx.ModelProto, kind: str, random: np.random.Generator) -> onnx.ModelProto:
    tensors = [
        tensor for tensor in model.graph.initializer if (len(tensor.dims) == 1) == (kind == "shifted bias")
    ]
    tensor = tensors[random.integers(len(tensors))]
    values, strength = numpy_helper.to_array(tensor).copy(), random.uniform(0.1, 1)
    channels = random.permutation(len(values))[: max(2, int(strength * len(values) / 3))]
    match kind:
        case "wrong scale":
            values *= 2 ** (strength * random.choice([-2, 2]))
        case "lost channels":
            values[channels] = 0
        case "channels exchanged":
            values[channels] = values[np.roll(channels, 1)]
        case "shifted bias":
            values[channels] += 4 * strength * random.normal(size=len(channels))
        case "stale weights":
            values += strength * values.std() * random.normal(size=values.shape)
    tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    return model


def rounded_weights(model: onnx.ModelProto, levels: int, by_channel: bool) -> onnx.ModelProto:
    """Stores each matrix and filter as integers up to `levels`, behind a DequantizeLinear."""
    for tensor in [tensor for tensor in model.graph.initializer if len(tensor.dims) > 1]:
        name, values = tensor.name, numpy_helper.to_array(tensor)
        scale = np.abs(values).reshape(len(values), -1).max(1 if by_channel else None) / np.float32(levels)
        integers = np.round(values.T / scale).T.astype(np.int8)
        tensor.CopyFrom(numpy_helper.from_array(integers, f"{name}.int8"))
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(scale), f"{name}.scale"))
        inputs = [f"{name}.int8", f"{name}.scale"]
        model.graph.node.insert(0, onnx.helper.make_node("DequantizeLinear", inputs, [name], axis=0))
    return model


def quantized(task: Path, factor: float = 1, **options: object) -> onnx.ModelProto:
    """ONNX Runtime's static int8, calibrated on images that are multiplied by `factor`."""

    class Reader(quantization.CalibrationDataReader):
        cases = iter(truth.read_cases(task / "calibration"))

        def get_next(self) -> dict[str, np.ndarray] | None:
            case = next(self.cases, None)
            return {"image": case["image"] * np.float32(factor)} if case and "image" in case else case

    quantization.quantize_static(task / "base.onnx", task / "written.onnx", Reader(), **options)
    return onnx.load(task / "written.onnx")
