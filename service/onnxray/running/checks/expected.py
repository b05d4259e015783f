"""Say whether a model's outputs are further from the samples' own than its precision explains."""

from typing import NamedTuple

from onnxray.report.findings import Finding, Place, Severity
from onnxray.report.runs import OutputComparison, Run
from onnxray.running.checks.consistency import NEGLIGIBLE
from onnxray.running.dataflow import Dataflow
from onnxray.running.findings import bounded, run_finding
from onnxray.running.items import arrays_in
from onnxray.running.runtimes.base import Feed
from onnxray.text.units import format_share


class Tolerance(NamedTuple):
    """The relative errors above which a difference is a warning, and an error."""

    warning: float
    error: float
    precision: str


_FLOAT32 = Tolerance(0.001, 0.01, "float32")
_HALF = {"float16": Tolerance(0.02, 0.1, "float16"), "bfloat16": Tolerance(0.05, 0.25, "bfloat16")}
# ONNX Runtime's dynamic quantizer, with its defaults, moves MiniLM's states by up to a third.
_QUANTIZED = Tolerance(0.35, 0.5, "quantization")
_FLIPPED_BY_TIES = 0.1  # A share of indices or labels that may differ with no fault.


def expected_finding(run: Run, flow: Dataflow, expected: Feed, *, on_reference: bool) -> Finding | None:
    """Judges `run.expected`. `expected` is one case's expected outputs, whose own rounding counts too."""
    if run.expected is None:
        return None
    tolerance = _tolerance(run, flow, expected, on_reference)
    dtypes = {output.name: output.dtype or "" for output in run.outputs}
    # NaN has a finding of its own, which names the node.
    non_finite = {output.name for output in run.outputs if output.non_finite}
    judged = [
        (difference, output)
        for output in run.expected.outputs
        if not output.random and not (output.mismatch == "non_finite" and output.name in non_finite)
        if (difference := _difference(output, dtypes[output.name], tolerance))
    ]
    if not judged:
        return None
    worst, output = max(judged, key=lambda pair: (pair[0].severity == "error", pair[0].size))
    # Rounding changes what a threshold lets through, and then rows come and go.
    has_threshold = any(gap.reason == "data_dependent" for gap in flow.report.structure.shapes.gaps)
    others = f" {len(judged) - 1:,} more differ." if len(judged) > 1 else ""
    return run_finding(
        "differs_from_expected",
        f'The output "{output.name}" is not what the samples expect: it {worst.words}.{others}',
        "Check that the samples were made with these weights, in evaluation mode. If so, the export is wrong.",
        [Place(each.name) for _, each in judged],
        "warning" if has_threshold and tolerance is not _FLOAT32 else worst.severity,
        named=[Place(output.name)],
    )


def name_first_suspect(run: Run) -> None:
    """Adds the likeliest cause to the finding, once the searches for one have ended."""
    for finding in run.findings:
        if finding.code == "differs_from_expected" and run.expected and run.expected.suspects:
            finding.message = bounded(
                f"{finding.message} The first suspect is {run.expected.suspects[0].in_words}."
            )
            finding.advice = "Correct that node, or the code that exports it."


class _Difference(NamedTuple):
    severity: Severity
    size: float
    words: str


def _difference(output: OutputComparison, dtype: str, tolerance: Tolerance) -> _Difference | None:
    if output.mismatch:
        return _Difference("error", float("inf"), f"has {output.detail}")
    error = output.relative_error or 0
    if "float" in dtype or "complex" in dtype:
        if error <= tolerance.warning or (output.max_error or 0) <= NEGLIGIBLE:
            return None
        explained = f"{tolerance.precision} explains at most {format_share(tolerance.warning)}"
        words = f"has a relative error of {format_share(error)}, where {explained}"
        return _Difference("error" if error > tolerance.error else "warning", error, words)
    differing = 1 - (1 if output.agreement is None else output.agreement)
    # Bytes may be pixels or quantized values, of which many are off by one.
    size = min(differing, error) if dtype in ("int8", "uint8") else differing
    if size <= tolerance.warning:
        return None
    severity: Severity = "error" if size > max(tolerance.error, _FLIPPED_BY_TIES) else "warning"
    return _Difference(severity, size, f"differs in {format_share(differing)} of its values")


def explained_error(run: Run, flow: Dataflow, expected: Feed) -> float | None:
    """Returns the relative error that a precision narrower than float32 explains on ONNX Runtime's CPU."""
    tolerance = _tolerance(run, flow, expected, on_reference=True)
    return None if tolerance is _FLOAT32 else tolerance.warning


def _tolerance(run: Run, flow: Dataflow, expected: Feed, on_reference: bool) -> Tolerance:
    """Returns that of the narrowest type in the model, the runtime or the expected outputs."""
    if flow.report.structure.quantization.scheme:
        return _QUANTIZED
    dtypes = {value.dtype for node in flow.nodes for value in (*node.inputs, *node.outputs)}
    dtypes |= {array.dtype.name for item in expected.values() for array in arrays_in(item)}
    if not on_reference:
        dtypes.add(run.precision or "float16")  # A runtime that does not say may well use it.
    if any(dtype and dtype.startswith(("float8", "float6", "float4")) for dtype in dtypes):
        return _QUANTIZED
    return max([_FLOAT32, *(tolerance for dtype, tolerance in _HALF.items() if dtype in dtypes)])
