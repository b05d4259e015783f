"""What stops a model as a whole: its IR version, its opsets, and a broken graph."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from onnxray.report.base import DEFAULT_DOMAIN
from onnxray.report.compatibility import Effect, FixKind, Issue
from onnxray.targets.catalog import ort_cpu_targets
from onnxray.targets.judging.census import Census
from onnxray.targets.judging.faults import fault_issues
from onnxray.targets.spec import Target, within


def model_issues(census: Census, target: Target) -> list[Issue]:
    """Returns the issues that belong to no single node."""
    return [
        *_version_issues(census, target),
        *_port_issues(census, target),
        *_function_issues(census, target),
        *fault_issues(census, target),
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
