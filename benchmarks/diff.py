"""A diff beside the two analyses that it follows, and how it grows with the graph."""

from pathlib import Path

import onnx

from benchmarks.harness import Row, median_seconds, model_path, scratch
from benchmarks.synthetic import chain_model
from onnxray.analysis import analyze
from onnxray.compare import diff
from tests.compare.edits import retrain
from tests.support.scramble import scrambled

_SIZES = (6_000, 25_000, 100_000)


def rows() -> list[Row]:
    with scratch() as folder:
        voice = folder / "voice.onnx"
        onnx.save(scrambled(onnx.load(model_path("piper-john"))), voice)
        result = [_beside_analysis("two Piper voices, 6,423 nodes", model_path("piper-ljspeech"), voice)]
        seconds = {}
        for size in _SIZES:
            base = chain_model(folder / "base.onnx", size)
            head = _edit_every_block(base, folder / "head.onnx")
            if size == _SIZES[0]:
                result.append(_beside_analysis(f"{size:,} nodes, every block edited", base, head))
            seconds[size] = _diff_seconds(base, head, added=size // 10)
    smallest, largest = _SIZES[0], _SIZES[-1]
    growth = seconds[largest] / largest / (seconds[smallest] / smallest)
    others = ", ".join(f"{seconds[size]:.2f} s at {size:,}" for size in _SIZES[:-1])
    what = f"Diff of {largest:,} nodes, every block edited"
    return [
        *result,
        Row(what, f"{seconds[largest]:.2f} s", others, f"{growth:.2f}× a node", "under 2×", growth < 2),
    ]


def _beside_analysis(what: str, base: Path, head: Path) -> Row:
    analysis = median_seconds(lambda: (analyze(base), analyze(head)))
    reports = analyze(base), analyze(head)
    ours = median_seconds(lambda: diff(*reports))
    beside = f"{analysis:.2f} s to analyse both"
    return Row(
        f"Diff of {what}", f"{ours:.2f} s", beside, f"{ours / analysis:.2f}×", "under 1×", ours < analysis
    )


def _diff_seconds(base: Path, head: Path, added: int) -> float:
    reports = analyze(base), analyze(head)
    nodes = diff(*reports).nodes
    if (len(nodes.added), nodes.removed, nodes.changed) != (added, [], []):
        raise AssertionError(f"The diff is wrong: it should list {added} added nodes and nothing else.")
    return median_seconds(lambda: diff(*reports), runs=3)


def _edit_every_block(source: Path, path: Path) -> Path:
    """The hard case: no name, weight or long stretch of the graph is left to anchor on."""
    model = onnx.load(source)
    for node in [node for node in model.graph.node if node.op_type == "Softmax"]:
        model.graph.node.append(onnx.helper.make_node("Relu", [f"{node.output[0]}_before"], node.output))
        node.output[0] += "_before"
    retrain(model)
    onnx.save(scrambled(model), path)
    return path
