"""Loads and runs probes in an installed runtime, whose process is reused until a model kills it."""

import hashlib
import json
import re
import tempfile
import time
from collections.abc import Iterable
from contextlib import closing
from copy import deepcopy
from pathlib import Path
from typing import NamedTuple, Protocol

from onnx import ModelProto, helper, shape_inference

from onnxray.analysis import analyze
from onnxray.probing.answers import Answer, Reference, inputs_for, narrowest_float
from onnxray.probing.learning import ANY_PROBED_RUNTIME
from onnxray.probing.seeds import Seed
from onnxray.report.compatibility import OperatorUse
from onnxray.running.runtimes.base import Feed, LoadOptions, RuntimeFailure
from onnxray.running.runtimes.ports import read_ports
from onnxray.running.session.client import MachineError, OutOfTimeError, RemoteSession, RuntimeProcess
from onnxray.targets.catalog import ort_cpu_targets, ort_release
from onnxray.targets.judging.census import Census
from onnxray.targets.judging.kernels import converter_refusal
from onnxray.targets.runtimes import target_of
from onnxray.targets.spec import Target

_SECONDS = 60  # A load or a run that takes longer counts as a hang.
_UNPASSABLE = ("bfloat16", "float8")
SUBJECT = "subject"  # The name of the node that a probe is about, if its others only surround it.


class UndecidedError(Exception):
    """A load failed for a reason that says nothing of the model, such as a missing driver. It is not cached."""


class NothingLeftError(UndecidedError):
    """ONNX Runtime folded every node before it asked the provider."""


class Outcome(NamedTuple):
    refusal: str | None = None  # Why the model does not load, or fails on inputs that suit it.
    answer: Answer = "undecided"
    fell_back: bool = False  # The model loads, and `refusal` says that a provider did not take all of it.

    @property
    def is_failure(self) -> bool:
        return self.refusal is not None or self.answer == "wrong"


class Loader(Protocol):
    """All that probing needs of a runtime."""

    @property
    def identity(self) -> str:
        """Names the runtime, its release and whatever else decides what loads."""

    def outcome(self, path: Path, inputs: Feed | None) -> Outcome:
        """Loads the model and, with inputs, runs it. May raise UndecidedError."""


class CachedLoader:
    def __init__(
        self, loader: Loader, folder: Path, seeds: Iterable[Seed] = (), converter_runtime: str | None = None
    ) -> None:
        """A model that was varied from one of the `seeds` is run on that seed's values. Others are only loaded."""
        self.converter_runtime = converter_runtime  # What this refuses is known, and is not probed.
        self._loader = loader
        self.fallback = loader.fallback if isinstance(loader, RuntimeLoader) else None
        self._seeds = {seed.model.graph.name: seed for seed in seeds}
        folder.mkdir(parents=True, exist_ok=True)
        name = re.sub(r"[^\w.-]+", "-", loader.identity)
        if "=" in loader.identity:  # A provider's options may be long, or differ only in punctuation.
            name = f"{name[:50]}-{hashlib.sha256(loader.identity.encode()).hexdigest()[:16]}"
        self._file = folder / f"{name}.jsonl"
        self._known: dict[str, Outcome] = {}
        for line in self._file.read_text().splitlines() if self._file.exists() else ():
            try:
                key, refusal, answer, *more = json.loads(line)
            except (ValueError, TypeError):
                continue  # The line was cut short.
            self._known[key] = Outcome(refusal, answer, *more)

    def add_seeds(self, seeds: Iterable[Seed]) -> None:
        self._seeds |= {seed.model.graph.name: seed for seed in seeds}

    def outcome(self, model: ModelProto) -> Outcome:
        content = model.SerializeToString()
        seed = self._seeds.get(model.graph.name)
        fed = b"".join(value.SerializeToString() for value in seed.values.values()) if seed else b""
        key = hashlib.sha256(content + fed).hexdigest()[:32] + ("+run" if seed else "")
        if key not in self._known:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "probe.onnx")
                path.write_bytes(content)
                self._known[key] = self._loader.outcome(path, inputs_for(model, seed) if seed else None)
            with self._file.open("a") as file:
                file.write("\n" + json.dumps([key, *self._known[key]]))
        return self._known[key]


class RuntimeLoader:
    def __init__(self, process: RuntimeProcess, seconds: float = _SECONDS) -> None:
        """Raises RuntimeFailure if the runtime or its provider is not installed."""
        self._process = process
        self._seconds = seconds
        self.runtime = process.identify()
        self.identity = self.runtime.in_words
        self.fallback = _cpu_target(self.runtime.version).id if self.runtime.provider else None
        # A runtime cannot be passed bfloat16 or float8. These need not be, so their answers can be judged.
        self._holds_only_float32 = target_of(self.runtime) in ("ncnn", "opencv-4")

    def refusal(self, path: Path) -> str | None:
        """Returns why the model does not load or, with a provider, why that does not take all of it."""
        return self.outcome(path, None).refusal

    def outcome(self, path: Path, inputs: Feed | None) -> Outcome:
        self._process.deadline = time.monotonic() + self._seconds
        try:
            with self._process.load(path, _load_options(path, inputs, self._holds_only_float32)) as session:
                facts = session.facts()
                if self.runtime.provider and facts.placed == []:
                    raise NothingLeftError("No node was left for the provider to take.")
                taken = [node.is_taken for node in facts.placed or ()] if self.runtime.provider else []
                answer: Answer = "undecided"
                if inputs is not None and not self._process.is_reference and (any(taken) or not taken):
                    # Providers do not say, and most accelerators keep no more bits than float16 has.
                    computed_in = "float16" if self.runtime.provider else facts.precision
                    answer = self._answer(session, path, inputs, computed_in)
                if not all(taken) and answer != "wrong":
                    return Outcome("A node stayed on the CPU.", fell_back=True)
                return Outcome(None, answer)
        except OutOfTimeError:
            return Outcome(f"It did not finish within {self._seconds:g} s.")
        except RuntimeFailure as failure:
            if failure.cause == "unsupported":
                raise UndecidedError(failure.message) from None
            return Outcome(failure.message[:500])

    def _answer(self, session: RemoteSession, path: Path, inputs: Feed, computed_in: str | None) -> Answer:
        """Raises RuntimeFailure if the runtime fails on inputs that ONNX Runtime has no objection to."""
        try:
            reference = Reference(self._process.on_cpu(), path, inputs)
        except MachineError:
            raise
        except RuntimeFailure as failure:
            if failure.cause == "unsupported" and self._holds_only_float32:
                self._outputs(session, inputs)  # The inputs are not at fault, so a failure counts.
            return "undecided"
        with closing(reference):
            outputs = self._outputs(session, inputs)
            if outputs is None:
                return "undecided"
            return reference.judge(outputs, narrowest_float(computed_in, inputs, outputs))

    def _outputs(self, session: RemoteSession, inputs: Feed) -> Feed | None:
        """Returns None if the model has a type that we cannot pass."""
        try:
            return session.run(_widened(inputs) if self._holds_only_float32 else inputs)
        except RuntimeFailure as failure:
            if failure.cause != "unsupported" or isinstance(failure, MachineError | OutOfTimeError):
                raise
            return None

    def blank_target(self) -> Target:
        """Returns a target for this runtime with no facts yet, so that every operator is unknown."""
        runtime = self.runtime
        return Target(
            id="probed",
            title=runtime.in_words,
            kind="delegate" if self.fallback else "runtime",
            version=runtime.provider_version or runtime.version,
            basis="measured",
            caveats=("The probes had fixed shapes and mostly one node, and each ran on one set of inputs.",),
            fallback=self.fallback,
            complete=False,
        )


def _widened(inputs: Feed) -> Feed:
    return {
        name: each.astype("float32") if each.dtype.name.startswith(_UNPASSABLE) else each
        for name, each in inputs.items()
    }


def _load_options(path: Path, inputs: Feed | None, widens: bool) -> LoadOptions:
    if inputs is None:
        return LoadOptions(full_precision=True)
    ports = read_ports(str(path))
    return LoadOptions(
        full_precision=True,
        inputs=[port.name for port in ports.inputs],
        outputs=[
            (port.name, "float32" if widens and (port.dtype or "").startswith(_UNPASSABLE) else port.dtype)
            for port in ports.outputs
        ],
        input_shapes=[(name, array.shape) for name, array in inputs.items()],
    )


def _cpu_target(version: str) -> Target:
    """Returns the built-in target of that release of ONNX Runtime, or else of the nearest older one."""
    release = ort_release(".".join(version.split(".")[:2]))
    older = [target for target in ort_cpu_targets() if ort_release(target.id) <= release]
    return older[-1] if older else ort_cpu_targets()[0]


class Observation(NamedTuple):
    """A probe's outcome, beside what a target would see of the model."""

    outcome: Outcome
    uses: list[OperatorUse]  # Those that a target judges.
    last: OperatorUse | None  # Of the main graph's last node, unless targets do not see that node.
    input_types: frozenset[str | None]
    output_types: frozenset[str | None]
    is_cpu_able: bool = False  # Set for a delegate: the CPU provider would load the model.
    constant_attributes: frozenset[str] = frozenset()  # Those that its Constant nodes set.

    @property
    def is_taken(self) -> bool:
        """A delegate that leaves nothing to a willing CPU, and then fails, has taken the node."""
        return self.outcome.refusal is None or (self.is_cpu_able and not self.outcome.fell_back)

    @property
    def refusal(self) -> str | None:
        return self.outcome.refusal


def observe(model: ModelProto, loader: CachedLoader) -> Observation:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "probe.onnx")
        path.write_bytes(model.SerializeToString())
        report = analyze(path)
    judged = Census(report).view(ANY_PROBED_RUNTIME, fixed=False).judged_by(ANY_PROBED_RUNTIME)
    runtime_id, uses = loader.converter_runtime, report.operator_uses.uses
    if runtime_id and any(converter_refusal(use, runtime_id, uses) for use in judged.values()):
        raise UndecidedError("The ONNX Runtime in its converter refuses it.")
    node_id = report.graphs[0].nodes[-1]
    # A loop within a branch is likelier to be at fault than the If that holds it.
    inner = [report.node(each) for graph in report.graphs if graph.parent == node_id for each in graph.nodes]
    node_id = next((node.id for node in inner if node.op_type in ("Loop", "Scan")), node_id)
    last = report.operator_uses.by_node[node_id]
    if subject := next((node for node in report.nodes if node.name == SUBJECT), None):
        last = report.operator_uses.by_node[subject.id]
        judged = {last: judged[last]}
    return Observation(
        loader.outcome(model),
        list(judged.values()),
        judged.get(last),
        frozenset(port.dtype for port in report.summary.inputs),
        frozenset(port.dtype for port in report.summary.outputs),
        any(each.target == loader.fallback and each.verdict == "runs" for each in report.compatibility),
        frozenset(name for node in report.nodes if node.is_constant_node for name in node.attributes),
    )


def first_failure(model: ModelProto, loader: CachedLoader) -> list[Observation]:
    """Bisects a graph that fails. Returns its longest beginning that does not, if any, and that with one more node."""
    inferred = shape_inference.infer_shapes(model)
    loading, failing = 0, len(model.graph.node)
    while failing - loading > 1:
        middle = (loading + failing) // 2
        if not loader.outcome(_beginning(inferred, middle)).is_failure:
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
