"""Whether the share of decisions that an int8 copy keeps is what the model's usual post-processing gives."""

import json
import logging
import os
import subprocess
from pathlib import Path

import numpy as np

from benchmarks.harness import ROOT, Row, model_path, scratch
from benchmarks.runs_models import analysed, exported, optimum_python, photos
from onnxray.running import RunLimits, run_model

# Each model's task, and the operator that ONNX Runtime's dynamic quantizer is given.
_MODELS = {
    "resnet50-hf": ("classes", "Conv"),
    "detr": ("detections", "MatMul"),
    "wav2vec2": ("text", "MatMul"),
    "smollm2": ("tokens", "MatMul"),
    "minilm": ("neighbours", "MatMul"),
}


def rows() -> list[Row]:
    return [row(name) for name in _MODELS]


def row(name: str) -> Row:
    """The float model's outputs are the samples' expected ones. onnxray is not told the task."""
    task, operator = _MODELS[name]
    original = model_path(name) if name == "minilm" else exported(name) / "model.onnx"
    with scratch() as folder:
        np.save(folder / "photos.npy", photos())
        _peer("inputs", task, folder)
        quantized = _quantize(original, folder / "int8.onnx", operator)
        _save_answers(original, folder / "inputs", folder / "base")
        _save_answers(quantized, folder / "inputs", folder / "head")
        kept, total = json.loads(_peer("count", task, folder))
        run = run_model(analysed(quantized), samples=folder / "base", limits=RunLimits(seconds=900)).run
    assert run.expected, run.error
    ours = run.expected.decisions
    counted = f"{ours.task}: {ours.kept} of {ours.total}" if ours else "no task"
    is_equal = ours is not None and (ours.task, ours.kept, ours.total) == (task, kept, total)
    return Row(name, counted, f"{kept} of {total}", f"cosine {run.expected.cosine:.4f}", "equal", is_equal)


def _peer(step: str, task: str, folder: Path) -> bytes:
    return subprocess.check_output(
        [optimum_python(), "-P", ROOT / "benchmarks" / "decisions_peer.py", step, task, folder]
    )


def _quantize(original: Path, path: Path, operator: str) -> Path:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from onnxruntime.quantization import QuantType, quantize_dynamic

    logging.disable(logging.WARNING)
    quantize_dynamic(original, path, op_types_to_quantize=[operator], weight_type=QuantType.QUInt8)
    return path


def _save_answers(model: Path, inputs: Path, folder: Path) -> None:
    """Saves each case's inputs with the model's outputs."""
    import onnxruntime

    session = onnxruntime.InferenceSession(model)
    names = [output.name for output in session.get_outputs()]
    folder.mkdir()
    for case in inputs.iterdir():
        given = np.load(case)
        feed = {port.name: given[port.name] for port in session.get_inputs()}
        np.savez(folder / case.name, **feed, **dict(zip(names, session.run(None, feed), strict=True)))
