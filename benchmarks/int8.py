"""What `fix --int8` keeps of four real models' decisions on unseen inputs, beside other quantizers.

The inputs, and each tool's model and answers, are kept between runs. Those of onnxray are made anew.
"""

import json
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.fixing import fix_command
from benchmarks.harness import ROOT, Row, environment, model_path
from benchmarks.runs_models import MODELS, exported, optimum_python

FOLDER = MODELS / "int8"
TOOLS = ROOT / "benchmarks" / "int8_tools.py"
_MODELS = {"classes": "resnet50-hf", "detections": "detr", "text": "wav2vec2", "neighbours": "minilm"}
_PEERS = ("ort", "ort-by-channel", "nncf")


def rows() -> Iterator[Row]:
    for task, name in _MODELS.items():
        original = model_path(name) if name == "minilm" else exported(name) / "model.onnx"
        for tool in ("onnxray", *_PEERS):
            quantize_and_answer(tool, task, original)
    yield from judged()


def judged() -> Iterator[Row]:
    tools = ("onnxray", *_PEERS)
    counts = count_kept([(task, tool) for task in _MODELS for tool in tools])
    lost = dict.fromkeys(tools, 0.0)
    for task, name in _MODELS.items():
        original = model_path(name) if name == "minilm" else exported(name) / "model.onnx"
        shares, sizes, texts = {}, {}, {}
        for tool in tools:
            kept, total = counts[task, tool]
            shares[tool] = kept / total
            sizes[tool] = (FOLDER / task / tool / "model.onnx").stat().st_size / original.stat().st_size
            texts[tool] = f"{kept} of {total} at {sizes[tool]:.0%} of the size"
            lost[tool] += (1 - shares[tool]) / len(_MODELS)
        beside = "; ".join(f"{tool}: {texts[tool]}" for tool in _PEERS)
        is_met = shares["onnxray"] >= 0.9 and sizes["onnxray"] <= 0.6
        yield Row(name, texts["onnxray"], beside, f"{shares['onnxray']:.1%} kept", "90% at 60%", is_met)
    best = min(lost[tool] for tool in _PEERS)
    beside = "; ".join(f"{tool}: {lost[tool]:.1%}" for tool in _PEERS)
    ratio = lost["onnxray"] / best
    yield Row(
        "Mean share lost", f"{lost['onnxray']:.1%}", beside, f"{ratio:.2f} of the best", "0.5", ratio <= 0.5
    )


def tools_python() -> Path:
    return environment("nncf", "nncf==3.4.0", "onnx==1.24.0", "onnxruntime==1.32.0")


def quantize_and_answer(tool: str, task: str, original: Path) -> Path:
    """Returns the tool's model. Its answers to the unseen inputs lie beside it, as do the original's."""
    cases, folder = FOLDER / task, FOLDER / task / tool
    if not (cases / "unseen").exists():
        _peer("inputs", FOLDER)
    if not (cases / "base").exists():
        _answer(original, cases / "unseen", cases / "base")
    model = folder / "model.onnx"
    if tool == "onnxray" or not (folder / "head").exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        (folder / "base").symlink_to("../base")
        ours = fix_command(original, model, "--int8", "--samples", cases / "samples")
        theirs = [tools_python(), "-P", TOOLS, tool, original, cases / "samples", model]
        subprocess.run(ours if tool == "onnxray" else theirs, check=True, stdout=sys.stderr)
        _answer(model, cases / "unseen", folder / "head")
    return model


def count_kept(pairs: list[tuple[str, str]]) -> dict[tuple[str, str], list[int]]:
    """Returns the decisions kept, and their total, for each task and tool."""
    counts = json.loads(_peer("count", *(f"{task}={FOLDER / task / tool}" for task, tool in pairs)))
    return dict(zip(pairs, counts, strict=True))


def _answer(model: Path, cases: Path, out: Path) -> None:
    subprocess.run([tools_python(), "-P", TOOLS, "run", model, cases, out], check=True)


def _peer(*arguments: str | Path) -> bytes:
    return subprocess.check_output([optimum_python(), "-m", "benchmarks.int8_peer", *arguments], cwd=ROOT)
