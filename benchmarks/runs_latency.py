"""The latency ratio while other work loads every core, and what a run costs beside a bare script."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx

from benchmarks.harness import Row, model_path, scratch, timed
from benchmarks.runs_models import analysed
from benchmarks.service_uploads import curl, forget
from onnxray.report.input_sizes import InputSizes
from onnxray.report.runs import Ratio
from onnxray.running import Model, run_model
from tests.running.models import layers
from tests.support.stack import Stack

_TRIALS = 20
_BUSY = "import numpy as np\na = np.ones((700, 700))\nwhile True: a @ a"
_BARE_SCRIPT = """
import sys, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
feed = {port.name: numpy.ones((1, 32), numpy.int64) for port in session.get_inputs()}
for _ in range(int(sys.argv[2])):
    session.run(None, feed)
"""


def rows() -> Iterator[Row]:
    yield _from_post()
    with scratch() as folder, busy_cores():
        copy = onnx.load(model_path("minilm"))
        copy.doc_string = "Other bytes, so that the comparison is really made."
        same = _ratios(_saved(copy, folder / "copy.onnx"), analysed(model_path("minilm")))
        yield _row("MiniLM against itself", same, 0.95, 1.05, truth=1)
        deeper, base = (_saved(layers(count, 256), folder / f"{count}.onnx") for count in (13, 10))
        yield _row("13 layers against 10", _ratios(deeper, base, N=128), 1.2, 1.4, truth=1.3)


def _from_post() -> Row:
    path, ours, bare = model_path("minilm"), [], []
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
    with scratch() as folder, Stack(folder, run=None) as stack:
        stack.upload("warm-up", layers().SerializeToString())
        stack.get("/models/warm-up/versions/1/runs/latest", wait=60)
        stack.request("DELETE", "/models/warm-up")
        for _ in range(7):
            start = time.perf_counter()
            curl(stack, path, query="wait=60")
            run = stack.get("/models/bench/versions/1/runs/latest", wait=60)
            ours.append(time.perf_counter() - start)
            assert run["outcome"] == "ran"
            forget(stack)
            command = [sys.executable, "-c", _BARE_SCRIPT, path, str(run["inference_count"])]
            bare.append(timed(lambda command=command: subprocess.run(command, check=True, env=environment)))
    ours, bare = statistics.median(ours), statistics.median(bare)
    what, ratio = "MiniLM from POST to an ended run", f"{ours / bare:.2f} times"
    return Row(what, f"{ours:.2f} s", f"bare script: {bare:.2f} s", ratio, "at most twice", ours <= 2 * bare)


def _ratios(head: Model, base: Model, **dims: int) -> list[Ratio]:
    return [
        run_model(head, against=base, sizes=InputSizes(dims)).run.against.latency_ratio
        for _ in range(_TRIALS)
    ]


def _row(what: str, ratios: list[Ratio], low: float, high: float, truth: float) -> Row:
    values = [ratio.value for ratio in ratios]
    within = sum(low <= value <= high for value in values)
    covered = sum(ratio.low <= truth <= ratio.high for ratio in ratios)
    return Row(
        f"{what}, with every core busy",
        f"{min(values):.3f} to {max(values):.3f}",
        f"the interval holds {truth} in {covered} of {_TRIALS}",
        f"{within} of {_TRIALS}",
        f"always {low} to {high}",
        within == _TRIALS,
    )


def _saved(proto: onnx.ModelProto, path: Path) -> Model:
    onnx.save(proto, path)
    return analysed(path)


@contextmanager
def busy_cores() -> Iterator[None]:
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    loads = [subprocess.Popen([sys.executable, "-c", _BUSY], env=environment) for _ in range(os.cpu_count())]
    try:
        yield
    finally:
        for load in loads:
            load.kill()
            load.wait()
