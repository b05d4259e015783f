"""The partitions that `ort-qnn` predicts for real exports, beside those that the provider makes.

python -m benchmarks.target_partitions [--form FORM] [--misses] [MODEL...]

Each export is tried as it is, quantized, and with fixed sizes in float32 and in three quantized forms.
"""

import argparse
import logging
import os
import time
from collections import Counter
from pathlib import Path

import numpy as np
import onnx

from benchmarks.harness import HOME, model_path
from benchmarks.runs_models import exported
from onnxray.analysis import analyze
from onnxray.report.compatibility import Compatibility
from onnxray.report.graph import Port
from onnxray.running.runtimes.base import LoadOptions, PlacedNode, RuntimeFailure
from onnxray.running.session.client import RuntimeProcess

# Rules were mended in the light of all these, so name others for a fair score.
_EXPORTS = (
    *("minilm", "minilm-int8", "resnet50-hf", "detr", "dinov2", "wav2vec2"),
    *(f"{name}-script" for name in "mobilenetv2 efficientnet squeezenet shufflenet convnext lraspp".split()),
    *(
        f"{name}-script"
        for name in "googlenet densenet swin vit gpt2 llama bert distilbert opt t5 recurrent".split()
    ),
    *(f"{name}-dynamo" for name in "efficientnet squeezenet shufflenet convnext lraspp googlenet".split()),
    *(f"{name}-dynamo" for name in "swin gpt2 llama bert distilbert opt recurrent".split()),
)
_FROM_OPTIMUM = ("resnet50-hf", "detr", "dinov2", "wav2vec2")
_FORMS = ("dynamic", "fixed", "uint8", "int8", "uint16", "dynamic-uint8")
# The sizes of an input's dynamic axes, by its name.
_SIZES = {"pixel_values": (1, 3, 224, 224), "input_values": (1, 4000)}
_USUAL_SIZES = (1, 16)


def in_form(name: str, form: str) -> Path:
    source = exported(name) / "model.onnx" if name in _FROM_OPTIMUM else model_path(name)
    path = HOME / "forms" / f"{name}-{form}.onnx"
    if form == "dynamic":
        return source
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        if form == "fixed":
            _fix_sizes(source, path)
        else:
            fixed = in_form(name, "fixed")
            _quantize(source if form == "dynamic-uint8" else fixed, path, form, analyze(fixed).summary.inputs)
    return path


def _fix_sizes(source: Path, path: Path) -> None:
    model = onnx.load(source)
    for port in model.graph.input:
        for dim, size in zip(
            port.type.tensor_type.shape.dim, _SIZES.get(port.name, _USUAL_SIZES), strict=False
        ):
            dim.dim_value = dim.dim_value or size
    onnx.save(model, path)


def _quantize(source: Path, path: Path, form: str, inputs: list[Port]) -> None:
    """uint8 and int8, by channel, are ONNX Runtime's usual static quantizations, and uint16 its recipe for QNN."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from onnxruntime import quantization
    from onnxruntime.quantization.execution_providers.qnn import get_qnn_qdq_config

    feed = {}
    for port in inputs:
        is_float = port.dtype == "float32"
        values = np.random.default_rng(0).normal(size=port.shape) if is_float else np.ones(port.shape)
        feed[port.name] = values.astype(port.dtype)

    class Feeds(quantization.CalibrationDataReader):
        feeds = iter([feed])

        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(self.feeds, None)

    logging.disable(logging.WARNING)
    types = quantization.QuantType
    with np.errstate(invalid="raise"):  # An attention mask of -inf would get an infinite scale.
        if form == "int8":
            quantization.quantize_static(source, path, Feeds(), per_channel=True)
        elif form.endswith("uint8"):
            quantization.quantize_static(source, path, Feeds(), activation_type=types.QUInt8)
        else:
            recipe = get_qnn_qdq_config(source, Feeds(), activation_type=types.QUInt16)
            quantization.quantize(source, path, recipe)


def real_placement(process: RuntimeProcess, path: Path) -> list[PlacedNode]:
    process.deadline = time.monotonic() + 600
    with process.load(path, LoadOptions()) as session:
        return session.facts().placed or []


def expectation(predicted: Compatibility) -> str:
    """A model that is blocked only for a wrong answer loads, and has partitions."""
    is_refused = any(issue.effect == "blocks" and issue.code != "wrong_answer" for issue in predicted.issues)
    return "refused" if is_refused else str(predicted.partitions)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--form", action="append", choices=_FORMS)
    parser.add_argument("--misses", action="store_true", help="also say what each side leaves on the CPU")
    arguments = parser.parse_args()
    right: dict[str, list[bool]] = {form: [] for form in arguments.form or _FORMS}
    print("| Model | Form | Predicted | Real |\n| --- | --- | ---: | ---: |")
    with RuntimeProcess("onnxruntime", provider="QNN") as process:
        for name in arguments.models or _EXPORTS:
            for form in right:
                if name.endswith("-int8") and "int" in form:
                    continue
                try:
                    path = in_form(name, form)
                except Exception as error:  # The quantizer raises errors of many kinds.
                    print(f"| {name} | {form} | | not made: {str(error)[:80]!r} |")
                    continue
                predicted = next(each for each in analyze(path).compatibility if each.target == "ort-qnn")
                try:
                    placed = real_placement(process, path)
                    real = str(len({node.partition for node in placed} - {None}))
                except RuntimeFailure as failure:
                    placed, real = [], f"refused: {failure.message[:80]}"
                expected = expectation(predicted)
                right[form].append(expected == real.partition(":")[0])
                print(f"| {name} | {form} | {expected} | {real} |", flush=True)
                if arguments.misses and form != "dynamic":
                    for issue in predicted.issues:
                        print(f"    predicted: {issue.node_count} x {issue.reason}")
                    if on_cpu := Counter(node.op_type for node in placed if not node.is_taken):
                        print(f"    real: {dict(on_cpu)}")
    for form, results in right.items():
        print(f"{form}: {sum(results)} of {len(results)} have the real count.")


if __name__ == "__main__":
    main()
