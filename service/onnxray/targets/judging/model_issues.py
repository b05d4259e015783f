"""What stops a model as a whole: its IR version, its opsets, and the faults that its findings record."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator

from onnxray.report import Report
from onnxray.report.base import DEFAULT_DOMAIN
from onnxray.report.compatibility import Effect, FixKind, Issue, OperatorUse
from onnxray.report.dtypes import DTYPES
from onnxray.report.findings import CLEANED_UP, Finding
from onnxray.targets.catalog import ort_cpu_targets
from onnxray.targets.judging.census import Census
from onnxray.targets.spec import Target, within
from onnxray.text.units import plural

_BROKEN_GRAPH = ("cyclic_graph", "dangling_input", "invalid_tensor")
# Objections of onnx.checker that ONNX Runtime is known to overlook. Any other may stop a load.
_OVERLOOKED = re.compile(
    r"Field 'name' of '(graph|init)' is required(?!.*Bad node spec)"  # It does refuse a nameless subgraph.
    r"|Field 'shape' of 'type' is required"
    r"|duplicate keys in metadata_props"
    r"|initializer name is not unique"
    r"|in initializer but not in graph input"
    r"|IR version < 3"
    r"|requires IR version >="
    r"|should contain one and only one value field"
    r"|No opset import for domain"
    r"|is not compatible with the version imported by model"
    r"|for operator Constant\b"
)
_MISSING_TYPE = "Field 'type' of 'value_info' is required"
_DEFINED_TWICE = re.compile(r"single static assignment.*?however '(.*)' has been used as (output|graph)")
# ONNX Runtime's own list of operators settles these.
_ABOUT_THE_OPERATOR = re.compile(r"No Op registered for|is deprecated in domain_version")


def model_issues(census: Census, target: Target) -> list[Issue]:
    """Returns the issues that belong to no single node."""
    return [
        *_version_issues(census, target),
        *_port_issues(census, target),
        *_constant_issues(census, target),
        *_constant_node_issues(census, target),
        *_sliced_shape_issues(census, target),
        *_folded_vector_issues(census, target),
        *_function_issues(census, target),
        *_fault_issues(census, target),
    ]


def _issue(code: str, reason: str, advice: str | None, effect: Effect = "blocks") -> Issue:
    fix: FixKind = "convert" if code in ("opset", "ir_version", "local_function") else "none"
    return Issue.of_model(code, reason, advice, effect, fix)


def _version_issues(census: Census, target: Target) -> Iterator[Issue]:
    summary = census.report.summary
    ir_version, opset = summary.ir_version or 0, summary.opset
    if target.max_ir_version is not None and ir_version > target.max_ir_version:
        yield _issue(
            "ir_version",
            f"The model has IR version {ir_version}; the highest that loads is {target.max_ir_version}.",
            f"Set the model's ir_version to {target.max_ir_version}, which is safe unless it uses a newer "
            "element type." + _newer_runtime(target, lambda newer: ir_version <= (newer.max_ir_version or 0)),
        )
    if target.onnx_runtime and not (ir_version and census.report.structure.metadata.opsets):
        missing = "opset" if ir_version else "IR version"
        yield _issue(
            "invalid", f"The model states no {missing}.", "Export it again, or set it with the onnx package."
        )
    if opset is not None:
        yield from _opset_issues(census, target, opset)
    for domain, version in census.report.structure.metadata.opsets.items():
        highest = target.max_domain_opsets.get(domain)
        if domain != DEFAULT_DOMAIN and highest is not None and version > highest:
            yield _issue(
                "opset",
                f"The model imports {domain} opset {version}; the highest that loads is {highest}.",
                f"Export with {domain} opset {highest} or lower.",
            )


def _function_issues(census: Census, target: Target) -> Iterator[Issue]:
    """A function that is named after one of the target's operators is read as that operator."""
    if target.local_functions:
        return
    uses = (census.uses[index] for index in sorted(census.calls))
    if call := next((use for use in uses if use.operator not in target.ops), None):
        reason = f'The target does not read local functions, and the model calls "{call.op_type}".'
        yield _issue("local_function", reason, "Inline them with onnx.inliner.inline_local_functions.")


def _port_issues(census: Census, target: Target) -> Iterator[Issue]:
    summary = census.report.summary
    sides = (
        ("input", summary.inputs, target.refused_input_types),
        ("output", summary.outputs, target.refused_output_types),
    )
    for side, ports, refused in sides:
        names = defaultdict(list)
        for port in ports:
            if port.dtype in refused:
                names[port.dtype].append(port.name)
        for dtype, (first, *others) in names.items():
            reason = f'The target takes no {dtype} as a model\'s {side}, which "{first}" is'
            reason += f", like {len(others):,} more." if others else "."
            yield _issue("dtype", reason, _port_advice(side, dtype))


def _constant_issues(census: Census, target: Target) -> Iterator[Issue]:
    """A runtime that reads every stored tensor first refuses the file for one, even if its node would fold."""
    if not target.refused_constant_types:
        return
    names: dict[str, str] = {}
    for index, node_ids in census.node_ids.items():
        if any(each and each.dtype in target.refused_constant_types for each in census.uses[index].inputs):
            for value in (value for node_id in node_ids for value in census.report.node(node_id).inputs):
                if value.tensor is not None and value.dtype and value.dtype in target.refused_constant_types:
                    names.setdefault(value.dtype, value.name)
    for dtype, name in names.items():
        reason = f'The target reads no stored tensor of type {dtype}, which "{name}" is.'
        yield _issue("dtype", reason, f"Store such tensors as {'int32' if 'int' in dtype else 'float32'}.")


def _constant_node_issues(census: Census, target: Target) -> Iterator[Issue]:
    refused = target.refused_constant_attributes
    for node in census.report.nodes if refused else ():
        if node.is_constant_node and (names := refused & node.attributes.keys()):
            reason = f'The target reads no Constant with {min(names)}, which "{node.outputs[0].name}" is.'
            yield _issue(
                "attribute", reason, "Store such constants as initializers, or as tensors in `value`."
            )
            return


def _sliced_shape_issues(census: Census, target: Target) -> Iterator[Issue]:
    """A converter folds such a node, so that it fails only at some later one."""
    if target.slices_shapes:
        return
    for index, node_ids in census.node_ids.items():
        use = census.uses[index]
        if use.op_type == "Shape" and not use.dead and _leaves_out_an_axis(use):
            name = census.report.node(node_ids[0]).outputs[0].name
            reason = f'The target ignores the start and end of a Shape, such as the one that gives "{name}".'
            yield _cured_by_folding(
                "attribute", reason, census, ", or export at opset 14, which has a Slice for it"
            )
            return


def _folded_vector_issues(census: Census, target: Target) -> Iterator[Issue]:
    if target.folds_vectors:
        return
    for index, node_ids in census.node_ids.items():
        use = census.uses[index]
        is_folded = use.folds != "never" and not use.dead
        if is_folded and use.op_type != "Gemm" and use.has_trait("vector_among_matrices"):
            name = census.report.node(node_ids[0]).outputs[0].name
            reason = (
                "The target takes a vector for a column when it computes on constants, so it fails or gives "
                f'wrong answers for the {use.op_type} that gives "{name}".'
            )
            yield _cured_by_folding("wrong_answer", reason, census)
            return


def _cured_by_folding(code: str, reason: str, census: Census, otherwise: str = "") -> Issue:
    cure = "Fix the input sizes" if census.has_free_dims else "Clean up the model"
    fix: FixKind = "dims" if census.has_free_dims else "cleanup"
    return Issue.of_model(code, reason, f"{cure}, so that it is folded{otherwise}.", "blocks", fix)


def _leaves_out_an_axis(shape: OperatorUse) -> bool:
    start, end, data = shape.attributes.get("start"), shape.attributes.get("end"), shape.operand(0)
    if not (isinstance(start, int | None) and isinstance(end, int | None)) or data is None:
        return False
    if data.rank is None:
        return bool(start) or end is not None
    return len(range(data.rank)[start:end]) < data.rank


def _port_advice(side: str, dtype: str) -> str:
    if dtype.startswith("seq(map"):
        return "Export without ZipMap (`zipmap=False` in skl2onnx), so that the probabilities are a tensor."
    if "(" in dtype:
        return f"Give the model a plain tensor as an {side} for each item."
    if dtype == "string":
        return "Turn text into numbers, and back, outside the model."
    return f"Make the {side} {'int32' if 'int' in dtype else 'float32'}, and convert it outside the model."


def _opset_issues(census: Census, target: Target, opset: int) -> Iterator[Issue]:
    low, high = target.opset_range or (None, None)
    if high is not None and opset > high:
        newest = census.newest_operator
        advice = f"Export at opset {high} or lower."
        if newest and (newest.first_opset or 0) > high:
            advice += (
                f" {newest.op_type} exists only from opset {newest.first_opset}, so it must be decomposed."
            )
        advice += _newer_runtime(target, lambda newer: within(opset, newer.opset_range))
        yield _issue("opset", f"The model has opset {opset}; the highest that loads is {high}.", advice)
    elif low is not None and opset < low:
        reason = f"The model has opset {opset}; the lowest that is supported is {low}."
        yield _issue(
            "opset", reason, f"Export at opset {low} or higher, or convert with onnx.version_converter."
        )
    elif target.tested_opset_range and not within(opset, target.tested_opset_range):
        tested = opsets_text(*target.tested_opset_range)
        reason = f"The model has opset {opset}; its makers test {tested}."
        yield _issue("opset", reason, f"Prefer {tested}.", "warning")


def opsets_text(low: int | None, high: int | None) -> str:
    if low == high:
        return f"opset {low}"
    if high is None:
        return f"opset {low} or higher"
    return f"opset {high} or lower" if low is None else f"opsets {low} to {high}"


def _newer_runtime(target: Target, suffices: Callable[[Target], bool]) -> str:
    newer = next(filter(suffices, ort_cpu_targets()), None) if target.onnx_runtime else None
    return f" Or move to ONNX Runtime {newer.release} or later." if newer else ""


def _fault_issues(census: Census, target: Target) -> Iterator[Issue]:
    """Yields the issues of a broken model. One blocks only where the refusal is certain."""
    report = census.report
    view = census.view(target, fixed=False)
    judged_uses = view.judged_by(target)
    # An invalid node gets an issue of its own, which names the cause better than a finding does.
    has_invalid_node = any(use.invalid for use in judged_uses.values())
    for finding in report.findings:
        if finding.code in _BROKEN_GRAPH:
            yield _finding_issue(finding, _effect_of_break(report, finding, target))
        elif target.onnx_runtime and _defines_a_value_twice(finding):
            yield _finding_issue(finding, _effect_of_redefinition(report, finding.message))
        elif target.onnx_runtime and finding.code == "unsorted_graph" and _is_in_a_subgraph(report, finding):
            yield _finding_issue(finding, "blocks")  # It sorts only the main graph.
        elif finding.code == "missing_external_data":
            reason = f"{finding.message} The verdict assumes that the files are deployed with the model."
            yield Issue.of_model("invalid", reason, finding.advice, "warning")
        elif finding.code == "shape_error" and not has_invalid_node:
            yield _shape_issue(census, finding)
        elif finding.code == "checker_error" and not has_invalid_node and _may_stop(report, finding, target):
            yield _finding_issue(finding, "unknown")
    if target.onnx_runtime and (issue := _mistyped_output(report) or _mistyped_value(report)):
        yield issue
    if target.onnx_runtime and (nodes := census.nodes_with_duplicate_names):
        reason = f'Names are shared between {plural(len(nodes), "node")}, such as "{nodes[0].name}".'
        yield Issue.of_model("invalid", reason, "Give each node its own name, or none.", "blocks")


def unregistered_operator_issues(report: Report) -> list[Issue]:
    """Returns the objection to an operator that the model's opset does not have, if there is one.

    ONNX Runtime refuses such a node before it asks any provider, so a delegate's kernel does not help.
    """
    return [
        _finding_issue(finding, "unknown")
        for finding in report.findings
        if finding.code == "checker_error" and _ABOUT_THE_OPERATOR.search(finding.message)
    ]


def _finding_issue(finding: Finding, effect: Effect) -> Issue:
    fix: FixKind = "cleanup" if finding.code in CLEANED_UP else "none"
    return Issue.of_model("invalid", finding.message, finding.advice, effect, fix)


def _defines_a_value_twice(finding: Finding) -> bool:
    return finding.code == "checker_error" and "single static assignment" in finding.message


def _effect_of_redefinition(report: Report, objection: str) -> Effect:
    """Returns what the checker's objection to a value that is defined twice means for the load."""
    found = _DEFINED_TWICE.search(objection)
    if found is None:
        return "unknown"
    name, role = found.groups()
    if role == "graph":  # An input is listed twice.
        return "blocks"
    nodes = (*report.nodes, *report.function_nodes)
    definers = [node for node in nodes if any(value.name == name for value in node.outputs)]
    if not definers or any(node.is_constant_node and node.graph != 0 for node in definers):
        return "unknown"  # It is in a function that nothing calls, or the releases differ.
    # ONNX Runtime turns Constant nodes into initializers before it looks.
    return "warning" if all(node.is_constant_node for node in definers) else "blocks"


def _is_in_a_subgraph(report: Report, finding: Finding) -> bool:
    node_ids = [place.node_id for place in finding.places if place.node_id is not None]
    return any(node_id < len(report.nodes) and report.node(node_id).graph != 0 for node_id in node_ids)


def _effect_of_break(report: Report, finding: Finding, target: Target) -> Effect:
    """ONNX Runtime drops an unused tensor unread, but checks every node. Others may drop dead nodes too."""
    if finding.code == "invalid_tensor":
        tensors = [report.tensors[place.tensor_id] for place in finding.places if place.tensor_id is not None]
        outputs = {value.tensor for graph in report.graphs for value in graph.outputs}
        if any(tensor.id in outputs for tensor in tensors):
            return "blocks"
        node_ids: list[int | None] = [user for tensor in tensors for user in tensor.users]
        if not node_ids:
            all_are_listed = len(tensors) == finding.count
            return "warning" if target.onnx_runtime and all_are_listed else "unknown"
    else:
        node_ids = [place.node_id for place in finding.places]
    are_dead = all(node_id is not None and report.node(node_id).dead for node_id in node_ids)
    return "unknown" if are_dead and not target.onnx_runtime else "blocks"


def _shape_issue(census: Census, finding: Finding) -> Issue:
    """A runtime may meet the error as it loads the model, or only when it runs it at these sizes."""
    # ONNX's inference is stricter about types than runtimes are, and they are judged node by node.
    if "unsupported type" in finding.message and not any(use.invalid for use in census.uses):
        return _finding_issue(finding, "warning")
    summary = census.report.summary
    # The graph holds together at a pinned dimension's own size, so the size that was given is to blame.
    if any(summary.dims.get(name, size) != size for name, size in summary.pinned_dims.items()):
        return _finding_issue(finding, "warning")
    return _finding_issue(finding, "unknown")


def _may_stop(report: Report, objection: Finding, target: Target) -> bool:
    if _MISSING_TYPE in objection.message:
        # An output's type can be inferred.
        return any(port.dtype is None for port in report.summary.inputs)
    if target.onnx_runtime and _ABOUT_THE_OPERATOR.search(objection.message):
        return False
    return not _OVERLOOKED.search(objection.message)


def _mistyped_output(report: Report) -> Issue | None:
    for declared, inferred in zip(report.summary.outputs, report.graphs[0].outputs, strict=False):
        is_computed = inferred.producer is not None and not report.node(inferred.producer).is_constant_node
        if is_computed and _are_different_types(declared.dtype, inferred.dtype):
            reason = f'The output "{declared.name}" is declared {declared.dtype} but is {inferred.dtype}.'
            return Issue.of_model(
                "invalid", reason, "Declare the type that the node gives, or add a Cast.", "blocks"
            )
    return None


def _mistyped_value(report: Report) -> Issue | None:
    """ONNX Runtime forgives a stale shape in value_info, but not a stale type."""
    finding = next((each for each in report.findings if each.code == "shape_mismatch"), None)
    if finding is None or not finding.places:
        return None
    types, node_id = finding.dtypes or _dtypes_in_old_report(finding), finding.places[0].node_id
    if types is None or node_id is None or not _are_different_types(*types):
        return None
    node = report.node(node_id)
    in_function = node_id >= len(report.nodes)
    if in_function or node.domain != DEFAULT_DOMAIN or node.op_type == "Constant":
        return None
    return _finding_issue(finding, "blocks")


def _dtypes_in_old_report(finding: Finding) -> tuple[str, str] | None:
    """Reports of 0.2.0 and earlier have the declared type only in the message, which is never written again."""
    found = re.search(r" is declared as (\w+) .* but comes out as (\w+) ", finding.message)
    return (found[1], found[2]) if found else None


def _are_different_types(first: str | None, second: str | None) -> bool:
    return first in DTYPES and second in DTYPES and first != second
