"""The speed of a complete analysis, beside onnx-tool's load, shape inference and profile."""

import gzip
import json
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from benchmarks.harness import ROOT, Row, model_path, onnx_tool_command, scratch

_EXPORTERS = ("script", "dynamo")
_VISION, _LANGUAGE = ("resnet50", "mobilenetv2", "vit", "swin"), ("gpt2", "llama")
_MODELS = {
    "minilm": {"batch_size": 1, "sequence_length": 128},
    **{f"{name}-{exporter}": {"batch": 1} for name in _VISION for exporter in _EXPORTERS},
    **{f"{name}-{exporter}": {"batch": 1, "seq": 128} for name in _LANGUAGE for exporter in _EXPORTERS},
}
_OUR_SERVER = (
    "from benchmarks.first_sight import serve; from onnxray.analysis import analyze, warm_up;"
    "warm_up(); serve(analyze)"
)
_PEER_WARM_UP = ROOT / "tests" / "analysis" / "exports" / "tiny_cnn-script.onnx.gz"
_ROUNDS = 9
_MEAN_GOAL = 4
_MODEL_GOAL = 2

# From a model and its sizes to the seconds that it took, or to the name of the error that it gave.
Timer = Callable[[Path, dict[str, int]], float | str]


def rows() -> list[Row]:
    found, ratios = [], []
    with scratch() as folder:
        small = folder / "small.onnx"
        small.write_bytes(gzip.decompress(_PEER_WARM_UP.read_bytes()))
        with (
            _timer([sys.executable, "-c", _OUR_SERVER]) as onnxray,
            _timer([*onnx_tool_command(small), "--serve"]) as onnx_tool,
        ):
            for name, dims in _MODELS.items():
                ours, theirs = _side_by_side(onnxray, onnx_tool, model_path(name), dims)
                found.append(_model_row(name, ours, theirs))
                if isinstance(theirs, float):
                    ratios.append(theirs / ours)
    mean = statistics.geometric_mean(ratios)
    what = f"Geometric mean of the {len(ratios)} that onnx-tool profiles"
    return [*found, Row(what, "", "", f"{mean:.2f} times as fast", f"{_MEAN_GOAL} times", mean >= _MEAN_GOAL)]


@contextmanager
def _timer(command: Sequence[str | Path]) -> Iterator[Timer]:
    """Start a process that serves as first_sight.py describes."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, cwd=ROOT, text=True, **pipes) as process:

        def time_one(path: Path, dims: dict[str, int]) -> float | str:
            print(json.dumps([str(path), dims]), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield time_one


def _side_by_side(
    onnxray: Timer, onnx_tool: Timer, path: Path, dims: dict[str, int]
) -> tuple[float, float | str]:
    """Return each side's median over alternating rounds, or onnx-tool's error in place of its time."""
    # This round does not count: it brings the file into the page cache.
    if isinstance(error := onnxray(path, dims), str):
        raise RuntimeError(f"The analysis of {path} failed with {error}")
    if isinstance(error := onnx_tool(path, dims), str):
        return statistics.median(onnxray(path, dims) for _ in range(_ROUNDS)), error
    ours, theirs = zip(*[(onnxray(path, dims), onnx_tool(path, dims)) for _ in range(_ROUNDS)], strict=True)
    return statistics.median(ours), statistics.median(theirs)


def _model_row(name: str, ours: float, theirs: float | str) -> Row:
    what, our_time = f"`analyze()` at first sight, {name}", f"{ours * 1e3:.0f} ms"
    if isinstance(theirs, str):
        return Row(what, our_time, f"onnx-tool fails with {theirs}", "", "", None)
    result = f"{theirs / ours:.2f} times as fast"
    return Row(
        what,
        our_time,
        f"onnx-tool {theirs * 1e3:.0f} ms",
        result,
        f"{_MODEL_GOAL} times",
        theirs >= _MODEL_GOAL * ours,
    )
