"""Whether the node that an engine gets wrong is named, and whether its reproducer shows the fault.

The faults are real: ONNX's node tests that an engine answers wrongly, one for each operator. Each is put in the
middle of 54 other nodes. The test's own expected output says that the answer is wrong.
"""

import os
import subprocess
import sys
from collections import Counter
from copy import deepcopy
from pathlib import Path

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from benchmarks.harness import Row, scratch
from onnxray.running import RunLimits, RuntimeProcess, open_model, run_model
from onnxray.running.runtimes.base import LoadOptions, RuntimeFailure
from tests.running.node_samples import passes_in_onnx_runtime
from tests.support.node_cases import node_cases

_FAULTS_PER_ENGINE = 10
_BLOCKS = 9


def rows() -> list[Row]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    cases = [
        case for case in list(node_cases())[::3] if _can_be_buried(case) and passes_in_onnx_runtime(case)
    ]
    return [_row(runtime, cases) for runtime in ("mnn", "opencv", "ncnn")]


def _can_be_buried(case) -> bool:
    inputs, outputs = case.data_sets[0]
    arrays = [*inputs, *outputs]
    if (
        len(case.model.graph.node) != 1
        or not inputs
        or not all(isinstance(each, np.ndarray) for each in arrays)
    ):
        return False
    has_opset = any(not each.domain and each.version >= 7 for each in case.model.opset_import)
    ends = (inputs[0], outputs[0])
    return has_opset and all(
        each.dtype == np.float32 and each.size and np.isfinite(each).all() for each in ends
    )


def _detour(source: str, target: str, prefix: str) -> list[NodeProto]:
    """Adds and subtracts a Tanh again and again, which leaves the value as it was."""
    names = [source, *(f"{prefix}{index}" for index in range(1, _BLOCKS)), target]
    nodes = []
    for index in range(_BLOCKS):
        tanh, total = f"{prefix}{index}_tanh", f"{prefix}{index}_sum"
        nodes.append(helper.make_node("Tanh", [names[index]], [tanh]))
        nodes.append(helper.make_node("Add", [names[index], tanh], [total]))
        nodes.append(helper.make_node("Sub", [total, tanh], [names[index + 1]]))
    return nodes


def _model(case, *, buried: bool) -> ModelProto:
    """The test's first input and output stay, as "start" and "end". Its other inputs become weights."""
    graph, (inputs, outputs) = case.model.graph, case.data_sets[0]
    node = deepcopy(graph.node[0])
    node.name, first, last = "culprit", graph.input[0].name, graph.output[0].name
    if buried:
        nodes = [*_detour("start", first, "before"), node, *_detour(last, "end", "after")]
    else:
        nodes = [node]
        node.input[:] = ["start" if name == first else name for name in node.input]
        node.output[:] = ["end" if name == last else name for name in node.output]
    ports = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, array.shape)]
        for name, array in (("start", inputs[0]), ("end", outputs[0]))
    ]
    weights = [
        numpy_helper.from_array(array, port.name) for port, array in zip(graph.input, inputs, strict=True)
    ]
    whole = helper.make_graph(nodes, "main", *ports, weights[1:])
    return helper.make_model(
        whole, opset_imports=case.model.opset_import, ir_version=max(case.model.ir_version, 4)
    )


def _is_wrong(case, process: RuntimeProcess, folder: Path, *, buried: bool) -> bool:
    inputs, outputs = case.data_sets[0]
    onnx.save(_model(case, buried=buried), folder / "model.onnx")
    options = LoadOptions(full_precision=True, outputs=[("end", "float32")])
    process.deadline = float("inf")
    try:
        with process.load(folder / "model.onnx", options) as session:
            answer = session.run({"start": inputs[0]})["end"]
    except RuntimeFailure:
        return False
    right = outputs[0]
    return (
        answer.shape != right.shape
        or not np.linalg.norm(answer - right) <= 0.02 * np.linalg.norm(right) + 1e-4
    )


def _row(runtime: str, cases: list) -> Row:
    results: dict[str, str] = {}
    with RuntimeProcess(runtime, RunLimits(seconds=120)) as process:
        for case in cases:
            operator = case.model.graph.node[0].op_type
            if operator in results or len(results) == _FAULTS_PER_ENGINE:
                continue
            with scratch() as folder:
                if all(_is_wrong(case, process, folder, buried=buried) for buried in (False, True)):
                    results[operator] = _result(case, process, folder)
                    print(runtime, case.name, results[operator], file=sys.stderr)
    counts = Counter(results.values())
    details = ", ".join(f"{count} {result}" for result, count in counts.most_common())
    found = counts["named and reproduced"]
    return Row(
        f"Faults named on {runtime}",
        str(found),
        str(len(results)),
        details,
        "90%",
        found >= 0.9 * len(results),
    )


def _result(case, process: RuntimeProcess, folder: Path) -> str:
    np.savez(folder / "case.npz", start=case.data_sets[0][0][0])
    model = open_model(folder / "model.onnx", folder)
    run = run_model(model, samples=folder / "case.npz", process=process, reproducer=folder / "report").run
    suspects = [each.node for each in run.reference.suspects] if run.reference else []
    if suspects[:1] != ["culprit"]:
        print(suspects, [each.message for each in run.findings], file=sys.stderr)
        return "another node first" if suspects else "not named"
    shown = subprocess.run(
        [sys.executable, folder / "report" / "reproduce.py"], capture_output=True, text=True
    )
    return "named and reproduced" if "WRONG" in shown.stdout else "named, not reproduced"
