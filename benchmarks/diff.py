"""A diff beside the two analyses that it follows, how it grows with the graph, and beside an earlier commit."""

import os
import statistics
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import onnx

from benchmarks.harness import RELEASE, Row, median_seconds, model_path, release_source, scratch
from benchmarks.synthetic import chain_model
from onnxray.analysis import analyze
from onnxray.compare import diff
from tests.compare.edits import retrain
from tests.support.scramble import scrambled

_SMALL, _LARGE = 6_000, 100_000
_ROUNDS = 3
# Analyses two models. Then, for each line of input, it prints a diff's seconds and its counts of nodes.
_TIMER = """
import pathlib, sys, time
from onnxray.analysis import analyze
from onnxray.compare import diff
reports = [analyze(pathlib.Path(path)) for path in sys.argv[1:]]
for _ in sys.stdin:
    start = time.perf_counter()
    nodes = diff(*reports).nodes
    print(time.perf_counter() - start, len(nodes.added), len(nodes.removed), len(nodes.changed), flush=True)
"""


def rows() -> list[Row]:
    with scratch() as folder:
        voice = folder / "voice.onnx"
        onnx.save(scrambled(onnx.load(model_path("piper-john"))), voice)
        result = [_beside_analysis("two Piper voices, 6,423 nodes", model_path("piper-ljspeech"), voice)]
        small = _hard_pair(folder, _SMALL)
        result.append(_beside_analysis(f"{_SMALL:,} nodes, every block edited", *small))
        small_seconds, _ = _today_and_release(*small, added=_SMALL // 10)
        seconds, release = _today_and_release(*_hard_pair(folder, _LARGE), added=_LARGE // 10)
    what, ours = f"Diff of {_LARGE:,} nodes, every block edited", f"{seconds:.2f} s"
    share, growth = seconds / release, (seconds / _LARGE) / (small_seconds / _SMALL)
    return [
        *result,
        Row(what, ours, f"commit {RELEASE}: {release:.2f} s", f"{share:.2f}×", "at most 1.1×", share <= 1.1),
        Row(
            what,
            ours,
            f"{small_seconds:.2f} s at {_SMALL:,}",
            f"{growth:.2f}× a node",
            "under 2×",
            growth < 2,
        ),
    ]


def _beside_analysis(what: str, base: Path, head: Path) -> Row:
    analysis = median_seconds(lambda: (analyze(base), analyze(head)))
    reports = analyze(base), analyze(head)
    ours = median_seconds(lambda: diff(*reports))
    beside = f"{analysis:.2f} s to analyse both"
    return Row(
        f"Diff of {what}", f"{ours:.2f} s", beside, f"{ours / analysis:.2f}×", "under 1×", ours < analysis
    )


def _today_and_release(base: Path, head: Path, added: int) -> tuple[float, float]:
    """Returns the median seconds of the two, which take turns, each in its own process and on its own reports."""
    command = [sys.executable, "-c", _TIMER, base, head]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        timers = [
            stack.enter_context(subprocess.Popen(command, env=os.environ | source, **pipes))
            for source in ({}, release_source())
        ]
        rounds = [[_time_once(timer, added) for timer in timers] for _ in range(1 + _ROUNDS)]
    today, release = zip(*rounds[1:], strict=True)  # In the first round, the other may still be analysing.
    return statistics.median(today), statistics.median(release)


def _time_once(timer: subprocess.Popen[str], added: int) -> float:
    print(file=timer.stdin, flush=True)
    seconds, *counts = timer.stdout.readline().split()
    if list(map(int, counts)) != [added, 0, 0]:
        raise AssertionError(f"The diff is wrong: it should list {added} added nodes and nothing else.")
    return float(seconds)


def _hard_pair(folder: Path, nodes: int) -> tuple[Path, Path]:
    base = chain_model(folder / "base.onnx", nodes)
    return base, _edit_every_block(base, folder / "head.onnx")


def _edit_every_block(source: Path, path: Path) -> Path:
    """The hard case: no name, weight or long stretch of the graph is left to anchor on."""
    model = onnx.load(source)
    for node in [node for node in model.graph.node if node.op_type == "Softmax"]:
        model.graph.node.append(onnx.helper.make_node("Relu", [f"{node.output[0]}_before"], node.output))
        node.output[0] += "_before"
    retrain(model)
    onnx.save(scrambled(model), path)
    return path
