"""Loads probes in an installed runtime, whose process is reused until a model kills it."""

import hashlib
import json
import re
import tempfile
import time
from copy import deepcopy
from pathlib import Path
from typing import NamedTuple, Protocol

from onnx import ModelProto, helper, shape_inference

from onnxray.analysis import analyze
from onnxray.probing.learning import ANY_PROBED_RUNTIME
from onnxray.report.compatibility import OperatorUse
from onnxray.running.runtimes.base import LoadOptions, RuntimeFailure
from onnxray.running.session.client import OutOfTimeError, RuntimeProcess
from onnxray.targets.catalog import ort_cpu_targets, ort_release
from onnxray.targets.judging.census import Census
from onnxray.targets.spec import Target

_SECONDS = 60  # A load that takes longer counts as a hang.


class UndecidedError(Exception):
    """A load failed for a reason that says nothing of the model, such as a missing driver. It is not cached."""


class Loader(Protocol):
    """All that probing needs of a runtime."""

    @property
    def identity(self) -> str:
        """Names the runtime, its release and whatever else decides what loads."""

    def refusal(self, path: Path) -> str | None:
        """Returns why the model does not load, or None if it does. May raise UndecidedError."""


class CachedLoader:
    def __init__(self, loader: Loader, folder: Path) -> None:
        self._loader = loader
        folder.mkdir(parents=True, exist_ok=True)
        name = re.sub(r"[^\w.-]+", "-", loader.identity)
        if "=" in loader.identity:  # A provider's options may be long, or differ only in punctuation.
            name = f"{name[:50]}-{hashlib.sha256(loader.identity.encode()).hexdigest()[:16]}"
        self._file = folder / f"{name}.jsonl"
        self._known: dict[str, str | None] = {}
        for line in self._file.read_text().splitlines() if self._file.exists() else ():
            try:
                key, refusal = json.loads(line)
            except (ValueError, TypeError):
                continue  # The line was cut short.
            self._known[key] = refusal

    def refusal(self, model: ModelProto) -> str | None:
        content = model.SerializeToString()
        key = hashlib.sha256(content).hexdigest()[:32]
        if key not in self._known:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "probe.onnx")
                path.write_bytes(content)
                self._known[key] = self._loader.refusal(path)
            with self._file.open("a") as file:
                file.write("\n" + json.dumps([key, self._known[key]]))
        return self._known[key]


class RuntimeLoader:
    def __init__(self, process: RuntimeProcess, seconds: float = _SECONDS) -> None:
        """Raises RuntimeFailure if the runtime or its provider is not installed."""
        self._process = process
        self._seconds = seconds
        self.runtime = process.identify()
        self.identity = self.runtime.in_words

    def refusal(self, path: Path) -> str | None:
        """Returns why the model does not load or, with a provider, why that does not take all of it."""
        self._process.deadline = time.monotonic() + self._seconds
        try:
            with self._process.load(path, LoadOptions(full_precision=True)) as session:
                placed = session.facts().placed if self.runtime.provider else None
        except OutOfTimeError:
            return f"It did not load within {self._seconds:g} s."
        except RuntimeFailure as failure:
            if failure.cause == "unsupported":
                raise UndecidedError(failure.message) from None
            return failure.message[:500]
        if placed == []:
            raise UndecidedError("No node was left for the provider to take.")
        return "A node stayed on the CPU." if placed and not all(node.is_taken for node in placed) else None

    def blank_target(self) -> Target:
        """Returns a target for this runtime with no facts yet, so that every operator is unknown."""
        runtime = self.runtime
        fallback = _cpu_target(runtime.version).id if runtime.provider else None
        return Target(
            id="probed",
            title=runtime.in_words,
            kind="delegate" if fallback else "runtime",
            version=runtime.version,
            basis="measured",
            caveats=("The probes had fixed shapes and mostly one node, and were loaded but not run.",),
            fallback=fallback,
            complete=False,
        )


def _cpu_target(version: str) -> Target:
    """Returns the built-in target of that release of ONNX Runtime, or else of the nearest older one."""
    release = ort_release(".".join(version.split(".")[:2]))
    older = [target for target in ort_cpu_targets() if ort_release(target.id) <= release]
    return older[-1] if older else ort_cpu_targets()[0]


class Observation(NamedTuple):
    """A probe's outcome, beside what a target would see of the model."""

    refusal: str | None  # None if the model loaded.
    uses: list[OperatorUse]  # Those that a target judges.
    last: OperatorUse | None  # Of the main graph's last node, unless targets do not see that node.
    input_types: frozenset[str | None]
    output_types: frozenset[str | None]


def observe(model: ModelProto, loader: CachedLoader) -> Observation:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "probe.onnx")
        path.write_bytes(model.SerializeToString())
        report = analyze(path)
    judged = Census(report).view(ANY_PROBED_RUNTIME, fixed=False).judged_by(ANY_PROBED_RUNTIME)
    node_id = report.graphs[0].nodes[-1]
    # A loop within a branch is likelier to be at fault than the If that holds it.
    inner = [report.node(each) for graph in report.graphs if graph.parent == node_id for each in graph.nodes]
    node_id = next((node.id for node in inner if node.op_type in ("Loop", "Scan")), node_id)
    last = report.operator_uses.by_node[node_id]
    return Observation(
        loader.refusal(model),
        list(judged.values()),
        judged.get(last),
        frozenset(port.dtype for port in report.summary.inputs),
        frozenset(port.dtype for port in report.summary.outputs),
    )


def first_failure(model: ModelProto, loader: CachedLoader) -> list[Observation]:
    """Bisects a refused graph. Returns its longest beginning that loads, if any, and that with one more node."""
    inferred = shape_inference.infer_shapes(model)
    loading, failing = 0, len(model.graph.node)
    while failing - loading > 1:
        middle = (loading + failing) // 2
        if loader.refusal(_beginning(inferred, middle)) is None:
            loading = middle
        else:
            failing = middle
    return [observe(_beginning(inferred, count), loader) for count in (loading, failing) if count]


def _beginning(model: ModelProto, count: int) -> ModelProto:
    """Returns the first nodes as a model, whose outputs are the values that none of them reads."""
    cut = deepcopy(model)
    graph = cut.graph
    declared = {value.name: value for value in (*model.graph.value_info, *model.graph.output)}
    del graph.node[count:], graph.output[:], graph.value_info[:]
    read = {name for node in graph.node for name in node.input}
    for node in graph.node:
        if node.op_type != "Constant" or node is graph.node[-1]:
            unread = [name for name in node.output if name and name not in read]
            graph.output.extend(
                declared.get(name, helper.make_empty_tensor_value_info(name)) for name in unread
            )
    if not graph.output:
        graph.output.append(helper.make_empty_tensor_value_info(graph.node[-1].output[0]))
    return cut
