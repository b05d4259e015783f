"""The size of the clean-up's result beside onnxslim's, and its memory on a model of more than 2 GB."""

import subprocess
from collections.abc import Iterator
from pathlib import Path

from benchmarks.fixing import fix_command
from benchmarks.harness import Row, environment, model_path, peak_memory, scratch
from benchmarks.synthetic import heavy_model

MODELS = ["minilm", "minilm-int8", "piper-ljspeech", "swin-script", "resnet50-script"]


def rows() -> Iterator[Row]:
    yield _in_little_memory()
    yield from _beside_onnxslim()


def onnxslim_program() -> Path:
    return environment("onnxslim", "onnxslim==0.1.98", "onnxruntime").with_name("onnxslim")


def _beside_onnxslim() -> Iterator[Row]:
    for name in MODELS:
        model = model_path(name)
        with scratch() as folder:
            ours, theirs = folder / "ours.onnx", folder / "theirs.onnx"
            for command in (fix_command(model, ours), [onnxslim_program(), model, theirs]):
                subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            our_size, their_size = ours.stat().st_size, theirs.stat().st_size
        yield Row(
            f"Clean {name}, {model.stat().st_size / 1e6:.2f} MB",
            f"{our_size / 1e6:.2f} MB",
            f"{their_size / 1e6:.2f} MB",
            f"size {our_size / their_size - 1:+.2%}",
            "at most +1%",
            our_size <= 1.01 * their_size,
        )


def _in_little_memory() -> Row:
    with scratch() as folder:
        model = heavy_model(folder / "heavy.onnx", 2.5, external=True)
        size = model.with_suffix(".data").stat().st_size
        own, resident = peak_memory(fix_command(model, folder / "fixed.onnx"))
    return Row(
        f"Clean and verify {size / 1e9:.1f} GB",
        f"{resident / 1e6:.0f} MB resident",
        f"{own / 1e6:.0f} MB without mapped files",
        f"{resident / size:.0%} of its size",
        "under a quarter",
        resident < size / 4,
    )
