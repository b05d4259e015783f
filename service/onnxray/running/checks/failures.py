"""Say why a model does not load or run, and at which node."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace

from onnxray.analysis.tracing.binding import bind_inputs
from onnxray.modelfile.editing import set_nodes
from onnxray.report import Report
from onnxray.report.dimensions import given_dims
from onnxray.report.findings import Finding
from onnxray.report.graph import Node
from onnxray.report.input_sizes import InputSizes, format_settings
from onnxray.report.runs import RunError
from onnxray.running.findings import as_sentence, bounded, run_finding
from onnxray.running.inputs.trials import Trial
from onnxray.running.node_names import node_in_words, node_place
from onnxray.running.runtimes.base import BUILT_IN_DOMAINS, LoadOptions, RuntimeFailure
from onnxray.running.session.slicing import Bisection
from onnxray.running.session.staging import StagedModel

# Error findings of the analysis which mean that no input can work.
_PROOFS = {"shape_error", "dangling_input", "invalid_tensor", "cyclic_graph"}
_LISTED_DIMS = 6


@dataclass(frozen=True)
class Fault:
    message: str
    node: Node | None
    input: str | None = None  # The model's input that a refusal blames, if it blames no node.
    is_of_file: bool = False  # The runtime refuses it even with no nodes, so no cut says more.
    advice: str = ""  # On reporting it to the engine's makers.

    def as_error(self) -> RunError:
        return RunError(bounded(self.message), self.node.id if self.node else None)

    def in_words(self) -> str:
        return as_sentence(
            f" at {node_in_words(self.node)}: {self.message}" if self.node else f": {self.message}"
        )


def read_failure(model: StagedModel, failure: RuntimeFailure) -> Fault:
    """Returns the failure with the model's own names, and without our scratch paths."""
    found = (model.names.find(name, failure.op_type) for name in failure.names)
    message = model.names.without_given(failure.message)
    for folder in (model.folder.resolve(), model.folder):
        message = re.sub(rf"{re.escape(str(folder))}/?", "", message)
    return Fault(
        re.sub(r"onnxray-(model|edited)\.onnx", "the model", message), next(filter(None, found), None)
    )


def repeats(message: str, complaint: str) -> bool:
    """Returns whether a runtime says of a cut only what it said of the whole, where it may have listed more.

    Numbers do not count, since they are sizes and positions.
    """
    words, allowed = (set(re.findall(r"[^\W\d]+", text)) for text in (message, complaint))
    return words <= allowed


def locate_refusal(model: StagedModel, failure: RuntimeFailure) -> Fault:
    """If the runtime names no node, loads ever shorter beginnings of the graph to find the one that it refuses."""
    fault = read_failure(model, failure)
    node_ids = model.report.graphs[0].nodes
    if fault.node or not node_ids:
        return fault
    for port in model.report.summary.inputs:
        if port.name in failure.names:  # Bisecting would blame the first node that reads it.
            return Fault(fault.message, None, port.name)
    try:
        if not _is_refused(model, len(node_ids), failure):
            return fault
        if _is_refused(model, 0, failure):
            return replace(fault, is_of_file=True)
        first = Bisection().first(len(node_ids) - 1, lambda last: _is_refused(model, last + 1, failure))
    except (RuntimeFailure, OSError, UnicodeError):
        return fault
    return Fault(fault.message, model.report.node(node_ids[first]))


def _is_refused(model: StagedModel, node_count: int, original: RuntimeFailure) -> bool:
    """Returns whether the first nodes alone are refused for the same reason as the whole."""
    proto = model.editable()
    graph = proto.graph
    set_nodes(graph, graph.node[:node_count])
    del graph.output[:]
    for name in graph.node[-1].output if graph.node else ():
        if name:
            graph.output.add(name=name)
    try:
        model.load_edited(proto).close()
    except RuntimeFailure as failure:
        if failure.cause != "model":
            raise
        said, complaint = (read_failure(model, each).message for each in (failure, original))
        # Other engines list every operator that they lack, of which a beginning has only some.
        return said == complaint if model.process.is_reference or not node_count else repeats(said, complaint)
    return False


def needs_custom_library(model: StagedModel, fault: Fault) -> bool:
    """Returns whether the refused node is of a team's own domain, and no call of a local function."""
    node = fault.node
    if node is None or node.domain in BUILT_IN_DOMAINS:
        return False
    return not any(graph.kind == "function" and graph.parent == node.id for graph in model.report.graphs)


def shapes_that_load(model: StagedModel) -> dict[str, list[int]]:
    """Returns the dynamic inputs' shapes in the analysis, if a copy that declares them loads."""
    summary = model.report.summary
    bound = bind_inputs(summary.inputs, summary.dims, {}).shapes
    shapes = {
        port.name: [size or 1 for size in bound.get(port.name) or ()]
        for port in summary.inputs
        if not all(isinstance(size, int) for size in port.shape or ())
    }
    if not shapes:
        return {}
    try:
        proto = model.editable()
        for value in [*proto.graph.input, *proto.graph.value_info, *proto.graph.output]:
            dims = value.type.tensor_type.shape.dim
            for dim in dims:
                if dim.dim_param in summary.dims:
                    dim.dim_value = summary.dims[dim.dim_param]
                elif dim.dim_value <= 0:
                    dim.Clear()
            for dim, size in zip(dims, shapes.get(value.name, ()), strict=False):
                dim.dim_value = size
        model.load_edited(proto, LoadOptions()).close()
    except (RuntimeFailure, OSError, UnicodeError):
        return {}
    return shapes


def refusal_finding(fault: Fault, runtime: str, loading_shapes: Mapping[str, list[int]]) -> Finding:
    advice = "Mend what the message names, or export the model again."
    if loading_shapes:
        listed = list(loading_shapes.items())[:_LISTED_DIMS]
        options = [f"--shape {shlex.quote(name)}={','.join(map(str, shape))}" for name, shape in listed]
        more = " …" if len(listed) < len(loading_shapes) else ""
        advice = bounded(
            "It does load once its dynamic dimensions are fixed. Give the runtime the input shapes when you load it, "
            f"or fix them at the sizes that you use, as in `onnxray fix {' '.join(options)}{more}`."
        )
    elif fault.input:
        advice = "If that input's shape is not fixed, declare it with `onnxray fix --shape`."
    return run_finding(
        "does_not_load",
        f"{runtime} does not load the model{_joined(fault)}",
        f"{advice} {fault.advice}".strip(),
        [node_place(fault.node)] if fault.node else [],
    )


def failure_finding(
    fault: Fault, trial: Trial, report: Report, has_samples: bool, base: str | None
) -> Finding:
    """`base` is the name of a model that ran on the same inputs."""
    is_proven = _is_proven(report, trial)
    advice = "Mend what the message names, or export the model again."
    if base:
        advice = "Look at what changed in this node and before it."
    elif not has_samples and not is_proven:
        advice = "The generated inputs may not suit it. Give samples of real inputs to settle that."
    ran = f" {base} runs on the same inputs." if base else ""
    return run_finding(
        "fails_to_run",
        f"On {inputs_in_words(trial, has_samples)}, the model fails{fault.in_words()}{ran}",
        f"{advice} {fault.advice}".strip(),
        [node_place(fault.node)] if fault.node else [],
        "error" if has_samples or base or is_proven else "warning",
    )


def _is_proven(report: Report, trial: Trial) -> bool:
    """An analysis at given sizes proves something only of those sizes."""
    given = given_dims(report.summary)
    at_same_sizes = all(trial.sizes.dims.get(name) == size for name, size in given.items())
    return at_same_sizes and any(
        each.severity == "error" and each.code in _PROOFS for each in report.findings
    )


def inputs_in_words(trial: Trial, has_samples: bool) -> str:
    if has_samples:
        return f"the sample {trial.name}" if trial.name else "the samples"
    chosen = [InputSizes(trial.sizes.dims).describe(_LISTED_DIMS), *format_settings(trial.flags)]
    details = ", ".join(filter(None, chosen))
    return f"generated inputs ({details})" if details else "generated inputs"


def _joined(fault: Fault) -> str:
    if fault.input:
        return f'. It stops at the input "{fault.input}"{fault.in_words()}'
    return f". It stops{fault.in_words()}" if fault.node else fault.in_words()
