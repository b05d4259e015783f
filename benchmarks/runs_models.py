"""The models that runs are measured on, whether each runs with nothing given, and whether its clean-up passes."""

import json
import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx

from benchmarks.harness import HOME, ROOT, Row, environment, model_path, scratch
from onnxray.analysis import analyze, local_data_files
from onnxray.report.input_sizes import InputSizes
from onnxray.running import Model, RunLimits, run_model

MODELS = HOME / "models"
# Each export's folder, with its repository on Hugging Face and optimum's task.
_EXPORTS = {
    "whisper-tiny": ("openai/whisper-tiny", "automatic-speech-recognition-with-past"),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", "text-generation-with-past"),
    "resnet50-hf": ("microsoft/resnet-50", "image-classification"),
    "vit-hf": ("google/vit-base-patch16-224", "image-classification"),
    "detr": ("facebook/detr-resnet-50", "object-detection"),
    "dinov2": ("facebook/dinov2-small", "feature-extraction"),
    "wav2vec2": ("facebook/wav2vec2-base-960h", "automatic-speech-recognition"),
}
_CALIBRATION_CROPS = 28  # Those of the first seven photos. The samples come from the other four.


def rows() -> list[Row]:
    return [row(name, path) for name, path in real_models().items() for row in (run_row, clean_up_row)]


def real_models() -> dict[str, Path]:
    names = "minilm minilm-int8 piper-ljspeech kokoro kokoro-int8 mobilenetv2-script swin-dynamo".split()
    paths = {name: model_path(name) for name in names}
    for folder in _EXPORTS:
        paths |= {f"{folder}/{path.stem}": path for path in sorted(exported(folder).glob("*.onnx"))}
    return paths


def run_row(name: str, path: Path) -> Row:
    run = run_model(analysed(path), limits=RunLimits(seconds=600)).run
    alarms = [finding.code for finding in run.findings if finding.severity != "info"]
    sizes = InputSizes(run.dims).describe() or "its fixed sizes"
    is_sound = run.outcome == "ran" and not alarms
    return Row(name, f"{run.outcome} at {sizes}", "", ", ".join(alarms) or "no alarm", "runs", is_sound)


def clean_up_row(name: str, path: Path) -> Row:
    """Whether what `onnxray fix` makes of the model passes the default policy, with the model as its baseline."""
    what = f"{name}, cleaned up"
    with scratch() as folder:
        cleaned = folder / "cleaned.onnx"
        fix = command("fix", path, "--output", cleaned)
        if not cleaned.exists():
            return Row(what, "not written", "", " ".join((fix.stdout + fix.stderr).split()), "passes", False)
        verdict = json.loads(
            command("check", cleaned, "--baseline", path, "--timeout", "900", "--json").stdout
        )
    alarms = [finding["code"] for finding in verdict["findings"]]
    alarms += [result["message"] for result in verdict["results"] if result["status"] != "passed"]
    result = ", ".join(alarms) or "no alarm"
    return Row(what, verdict["headline"], "", result, "passes", verdict["passed"] and not alarms)


def command(*arguments: str | Path) -> subprocess.CompletedProcess[str]:
    program = Path(sys.executable).with_name("onnxray")
    return subprocess.run([program, *arguments], capture_output=True, text=True, check=False)


def analysed(path: Path) -> Model:
    return Model(path, local_data_files(path), analyze(path), path.name)


def exported(folder: str) -> Path:
    if not any((MODELS / folder).glob("*.onnx")):
        repository, task = _EXPORTS[folder]
        command = [
            optimum_python().with_name("optimum-cli"),
            "export",
            "onnx",
            "--model",
            repository,
            "--task",
            task,
        ]
        subprocess.run(
            [*command, MODELS / folder], check=True, env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
        )
    return MODELS / folder


def resnet50(variant: str) -> Path:
    """Returns "float", "qdq", or "qdq-badly-calibrated", which saw pixels from 0 to 255."""
    path = MODELS / f"resnet50-{variant}.onnx"
    if path.exists():
        return path
    if variant == "float":
        return Path(shutil.copyfile(exported("resnet50-hf") / "model.onnx", path))
    images = photos()[:_CALIBRATION_CROPS]
    if variant == "qdq-badly-calibrated":
        spread, mean = np.float32([[0.229, 0.224, 0.225], [0.485, 0.456, 0.406]])[:, :, None, None]
        images = (images * spread + mean) * 255
    _quantize(resnet50("float"), path, images)
    return path


def resnet50_samples() -> Path:
    path = MODELS / "resnet50-samples.npz"
    if not path.exists():
        np.savez(path, pixel_values=photos()[_CALIBRATION_CROPS::2])
    return path


def optimum_python() -> Path:
    return environment("optimum", "torch==2.14.1", "optimum-onnx[onnxruntime]==0.1.0", "scikit-image", "timm")


def photos() -> np.ndarray:
    path = MODELS / "photos.npy"
    if not path.exists():
        subprocess.run([optimum_python(), "-P", ROOT / "benchmarks" / "runs_photos.py", path], check=True)
    return np.load(path)


def _quantize(source: Path, path: Path, images: np.ndarray) -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

    class Images(CalibrationDataReader):
        feeds = iter([{"pixel_values": image[None]} for image in images])

        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(self.feeds, None)

    logging.disable(logging.WARNING)
    model = onnx.version_converter.convert_version(onnx.load(source), 18)
    quantize_static(
        model, path, Images(), per_channel=True, activation_type=QuantType.QUInt8, reduce_range=True
    )
